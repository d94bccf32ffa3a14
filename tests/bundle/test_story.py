"""Ship a kernel, have a bad rebuild stopped, ship a good one, and roll it back."""

import json
import shutil

import pytest
from bundle_support import contents, edit, terrazzo

from terrazzo.bundle.store import manifest

KERNELS = """\
import torch
import terrazzo as tz

__all__ = ["flip", "fill"]

@tz.kernel
def fill(out: tz.Tensor):
    out[tz.program_id(0)] = 7

@tz.kernel
def flip_chunks(x: tz.Tensor, out: tz.Tensor):
    tz.set_workgroup(threads=128)
    stage, me = tz.shared(2048, tz.uint8), tz.thread_id()
    atom = [each for each in tz.target().copy_atoms if each.kind == "thread"][0]
    atom(stage[16 * me :], x, 16 * me, 2048)
    tz.commit_copies()
    tz.await_copies()
    tz.barrier()
    out[tz.lanes(16 * me, 16)] = stage[tz.lanes(16 * (127 - me), 16)]

def flip(x):
    out = torch.empty_like(x)
    flip_chunks[1](x, out)
    return out
"""
CASES = """\
import torch

def test_flip(bundle):
    x = torch.randint(256, (2048,), dtype=torch.uint8)
    assert torch.equal(bundle.flip(x), x.view(128, 16).flip(0).flatten())
"""
RECIPE = """\
[bundle]
name = "story"
source = "story.py"
tests = "story_cases.py"
targets = ["gfx1250"]
[variants]
fill = ["out=f32[:]"]
"""


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    for name, text in {"story.py": KERNELS, "story_cases.py": CASES, "build.toml": RECIPE}.items():
        (folder / name).write_text(text)
    terrazzo("build", folder, "-o", folder / "bundle")
    return folder


@pytest.fixture
def source(shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shipped, tmp_path / "project"))
    return tmp_path / "project/story.py"


def package(source):
    return contents(source.parent / "bundle/build/torch-universal")


def roll_back(*options, status=0):
    return terrazzo("rollback", "bundle", "flip_chunks", "--target", "gfx1250", *options, status=status)


def test_the_story(source):
    folder = source.parent / "bundle"
    shutil.copytree(folder, "first")
    whole, first = contents(folder), package(source)
    fill, flip = manifest.read(folder)["builds"]
    assert [each["variants"][0]["verified"] for each in (fill, flip)] == ["only compiled", "emulated"]
    assert flip["variants"][0]["binaries"][1]["hazards"] == "clean"

    edit(source, "tz.await_copies()", "pass")
    stopped = terrazzo("build", "-o", "bundle", status=1).stderr
    assert "flip_chunks for gfx1250: the checker found hazards" in stopped and "is as it was" in stopped
    assert contents(folder) == whole

    edit(source, "pass", "tz.await_copies()\n    tz.set_priority(1)")
    report = json.loads(terrazzo("build", "-o", "bundle", "--json").stdout)
    assert [each["status"] for each in report["builds"]] == ["unchanged", "changed"]
    second = package(source)
    assert second != first
    shown = terrazzo("diff", "first", "bundle").stdout
    assert "flip_chunks for gfx1250: changed" in shown and "s_setprio" in shown
    assert "source story.py: changed" in shown and "1 of 2 builds differ" in shown

    roll_back("--reason", "slower on real chips")
    assert package(source) == first
    assert json.loads(terrazzo("diff", "first", "bundle", "--json").stdout)["builds"] == []
    (record,) = manifest.read(folder)["rollbacks"]
    assert (record["restored"], record["reason"]) == (flip["hash"], "slower on real chips")
    terrazzo("verify", "bundle")

    assert "slower on real chips" in terrazzo("build", "-o", "bundle").stdout
    assert package(source) == first
    assert "no earlier build" in roll_back(status=2).stderr
    assert "in use" in roll_back("--to", flip["hash"], status=2).stderr
    roll_back("--to", record["withdrawn"][:8])
    assert package(source) == second


def test_a_kernel_that_no_test_launches_is_not_called_emulated(source):
    either = "@tz.program\ndef either(x: tz.Tensor, out: tz.Tensor):\n    if len(x) > 1:\n"
    either += "        flip_chunks[1](x, out)\n    else:\n        fill[1](out)\n\ndef flip(x):"
    edit(source, "    flip_chunks[1](x, out)", "    either(x, out)")
    edit(source, "def flip(x):", either)
    assert "are only compiled: 1 of either" in terrazzo("build", "-o", "bundle").stdout
    binaries = manifest.binaries_of(manifest.read(source.parent / "bundle")["builds"][0])
    assert [each["verified"] for each in binaries] == ["emulated", "emulated", "only compiled"]


def test_a_rollback_touches_no_other_kernel(source):
    edit(source, "= 7", "= 8")
    edit(source, "tz.await_copies()", "tz.await_copies()\n    tz.set_priority(1)")
    terrazzo("build", "-o", "bundle")
    before = package(source)
    roll_back()
    changed = {path.split("/")[:2][-1] for path, _ in before.items() ^ package(source).items()}
    assert changed == {"flip_chunks", "index.tsv", "metadata.json"}


def test_a_rollback_refuses_another_calling_convention(source):
    edit(source, "(x: tz.Tensor, out: tz.Tensor)", "(out: tz.Tensor, x: tz.Tensor)")
    edit(source, "[1](x, out)", "[1](out, x)")
    terrazzo("build", "-o", "bundle")
    before = contents(source.parent / "bundle")
    assert "calling convention differs: its parameters" in roll_back(status=2).stderr
    assert contents(source.parent / "bundle") == before
    assert "did you mean flip_chunks?" in terrazzo("rollback", "bundle", "flip", "-t", "x", status=2).stderr


def test_a_wrong_result_stops_the_build(source):
    before = package(source)
    edit(source, "127 - me", "me")
    stopped = terrazzo("build", "-o", "bundle", status=1).stderr
    assert "test_flip failed on gfx1250, emulated" in stopped and "story_cases.py" in stopped
    assert package(source) == before
