"""A bundle on disk: it is reproducible, any damage is found, and a build that dies leaves it whole."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from bundle_support import contents, edit, terrazzo
from tiers import slow

from terrazzo.bundle.store import folder as folders
from terrazzo.bundle.store import manifest
from terrazzo.bundle.store.folder import check_files


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = tmp_path_factory.mktemp("starter") / "demo"
    terrazzo("build", "--init", project)
    edit(project / "cases.py", "(torch.float32, torch.bfloat16)", "[torch.float32]")
    edit(project / "build.toml", '["host"]', '["host", "gfx942", "sm_90"]')
    terrazzo("build", project, "-o", project / "bundle")
    return project


@pytest.fixture
def bundle(built, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(built, tmp_path / "elsewhere", copy_function=shutil.copy))
    return Path("bundle")


def in_a_process(*arguments, **settings):
    command = [sys.executable, "-m", "terrazzo", *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)


def findings(*options):
    found = json.loads(terrazzo("verify", "bundle", "--json", *options, status=1).stdout)["findings"]
    return {(each["problem"], each["subject"].rpartition("/")[2]) for each in found}


@slow
def test_another_folder_process_and_cache_give_the_same_bytes(bundle, tmp_path):
    settings = {"TERRAZZO_CACHE": str(tmp_path / "cache"), "PYTHONHASHSEED": "7"}
    result = in_a_process("build", "-o", "again", "-j", "1", **settings)
    assert result.returncode == 0, result.stderr
    assert contents(Path("again")) == contents(bundle)


def test_the_manifest_says_how_each_binary_was_verified(bundle):
    builds = {each["target"]: each for each in manifest.read(bundle)["builds"]}
    amd, nvidia = (builds.pop(name)["variants"][0] for name in ("gfx942", "sm_90"))
    assert (amd["verified"], nvidia["verified"]) == ("emulated", "emulated")
    (host,) = builds.values()
    assert host["variants"][-1]["verified"] == "run natively" and "llvm" in host["toolchain"]
    for binary in amd["binaries"]:
        assert manifest.sha256((bundle / "build" / binary["file"]).read_bytes()) == binary["sha256"]
    assert amd["binaries"][1]["resources"]["threads"] > 0


def test_only_what_changed_is_built_again(built):
    before = contents(built)
    assert "3 of 3 jobs were up to date" in terrazzo("build", built, "-o", built / "bundle").stderr
    assert "already exists" in terrazzo("build", "--init", built, status=2).stderr
    assert contents(built) == before


def test_verify_finds_changed_missing_and_extra_files(bundle):
    package = bundle / "build/torch-universal"
    binary = next(package.rglob("*.co"))
    binary.write_bytes(binary.read_bytes()[:-1] + b"\1")
    (package / "layers.py").unlink()
    (package / "notes.txt").write_text("mine")
    assert findings() == {("changed", binary.name), ("missing", "layers.py"), ("extra", "notes.txt")}
    assert "notes.txt, which is no part of a bundle" in terrazzo("build", "-o", bundle, status=2).stderr
    edit(bundle / "build/manifest.json", '"emulated"', '"run natively"')
    assert findings() == {("changed", "manifest.json")}
    edit(bundle / "build/manifest.json", '"format_version": 1', '"format_version": 2')
    assert "has format version 2" in terrazzo("verify", bundle, status=2).stderr


def test_verify_shows_control_characters_in_a_name_as_escapes(bundle):
    (bundle / "build/notes\r.txt").touch()
    assert terrazzo("verify", bundle, status=1).stdout == "extra: build/notes\\r.txt\n"


@slow
def test_a_rebuild_matches(bundle):
    assert "and a rebuild" in terrazzo("verify", bundle, "--rebuild").stdout


def test_a_rebuild_tells_which_binaries_do_not_come_from_the_source(bundle):
    terrazzo("build", "-o", bundle, "--targets", "sm_90")
    edit(Path("operators.py"), "x[row, columns] * scale[row]", "scale[row] * x[row, columns]")
    assert findings("--rebuild") == {
        ("not reproduced", "scale_rows_kernel for sm_90"),
        ("source differs", "operators.py"),
    }


def test_a_build_that_is_killed_leaves_the_bundle_whole_and_unlocked(bundle):
    before = contents(bundle)
    kill = "import multiprocessing, os; os.kill(multiprocessing.parent_process().pid, 9)\n    for dtype"
    edit(Path("cases.py"), "for dtype", kill)
    assert in_a_process("build", "-o", bundle, "-j", "1").returncode == -signal.SIGKILL
    assert contents(bundle) == before
    with folders.locked(bundle):  # its worker has ended, or it would hold the lock
        pass


def next_version(bundle):
    """A small bundle, so that it takes few steps to write."""
    found = manifest.read(bundle)
    found["version"] += 1
    return found, {"torch-universal/version": str(found["version"]).encode()}


def replace_until_killed(bundle, step):
    """Whether it ended first. Its steps are those that Python audits: opening, renaming and removing."""
    arguments, steps = next_version(bundle), count()
    if not (child := os.fork()):
        sys.addaudithook(lambda *_: next(steps) == step and os.kill(os.getpid(), signal.SIGKILL))
        try:
            folders.replace_bundle(bundle, *arguments)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("can_exchange", [True, pytest.param(False, marks=slow)])
def test_a_kill_at_any_step_of_writing_leaves_one_version_or_the_other(can_exchange, bundle, monkeypatch):
    folders.replace_bundle(bundle, *next_version(bundle))
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    for step in count(step=3):
        has_ended = replace_until_killed(bundle, step)
        assert not can_exchange or check_files(bundle)[1] == []
        with folders.locked(bundle):
            assert check_files(bundle)[1] == [] and os.listdir(bundle) == ["build"]
        if has_ended:
            break
    assert step > 10 and manifest.read(bundle)["version"] > 3


@pytest.mark.parametrize(("owner", "name"), [(Path, "write_bytes"), (os, "fsync")])
def test_a_full_disk_leaves_the_bundle_as_it_was(owner, name, built, monkeypatch):
    bundle = built / "bundle"
    before, real, calls = contents(bundle), getattr(owner, name), count()

    def fill_up(*arguments):
        if (bundle / ".terrazzo-next").exists() and next(calls) > 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(owner, name, fill_up)
    result = terrazzo("build", built, "-o", bundle, "--targets", "host", status=2)
    assert "is as it was: [Errno 28] No space left" in result.stderr
    assert contents(bundle) == before


def test_one_command_changes_a_bundle_at_a_time(bundle):
    with folders.locked(bundle):
        assert "another command is changing" in terrazzo("build", "-o", bundle, status=2).stderr
