import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from amd_assembly import assemble
from typer.testing import CliRunner

from terrazzo.cli import app


def built(between, name="kernel"):
    return assemble(f"ds_read_b32 v1, v0\n{between}\nv_mov_b32 v2, v1", "gfx950", name)


def test_exit_statuses_and_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, between in {
        "right": "s_waitcnt lgkmcnt(0)",
        "wrong": "",
        "unknown": ".long 0xffffffff",
    }.items():
        (tmp_path / name).write_bytes(built(between))

    def diff(line):
        return CliRunner().invoke(app, ["diff", *line.split()], catch_exceptions=False)

    expected = {
        "wrong right": 0,
        "wrong wrong": 0,
        "right wrong": 1,
        "right absent": 2,
        "right": 2,
        "right unknown": 3,
    }
    assert {line: diff(line).exit_code for line in expected} == expected
    (kernel,) = json.loads(diff("--json right wrong").stdout)["kernels"]
    assert kernel["waits_and_barriers"][0]["old"]["text"] == "s_waitcnt lgkmcnt(0)"
    assert kernel["findings_gained"][0]["rule"] == "load-in-flight"


@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_as_gits_driver(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path, env=environment, text=True)

    git("init", "--quiet")
    git("config", "diff.terrazzo.command", f"{shlex.quote(sys.executable)} -m terrazzo diff --")
    (tmp_path / ".gitattributes").write_text("*.co diff=terrazzo\n")
    (tmp_path / "-gemm.co").write_bytes(built("s_waitcnt lgkmcnt(0)"))
    git("add", ".")
    before = git("write-tree").strip()
    (tmp_path / "-gemm.co").rename(tmp_path / "moved.co")
    (tmp_path / "moved.co").write_bytes(built("s_nop 0"))
    (tmp_path / "broken.co").write_bytes(b"no binary")
    (tmp_path / "new.co").write_bytes(assemble("", "gfx1201", "fresh"))
    git("add", ".")

    broken, moved, new = git("diff", "--cached", "-M20%", before).split("diff --terrazzo ")[1:]
    assert "Cannot compare" in broken
    assert moved.startswith("a/-gemm.co b/moved.co\nkernel (gfx950): changed")
    assert "Findings gained (1):\n  load-in-flight" in moved
    assert "fresh (gfx1201): added" in new
