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


def test_estimates_of_the_main_loop_and_of_a_launch(tmp_path):
    product = "v_mfma_f32_32x32x8_f16 v[16:31], v[2:3], v[4:5], v[16:31]\n"
    count = "s_load_dword s20, s[0:1], 8\ns_waitcnt lgkmcnt(0)\ntop:\n"
    end = "s_sub_u32 s20, s20, 1\ns_cmp_gt_i32 s20, 0\ns_cbranch_scc1 top"
    for name, products in (("old", 8), ("new", 4)):
        binary = assemble(count + product * products + end, "gfx942", directives={"kernarg_size": 16})
        (tmp_path / name).write_bytes(binary)
    command = ["diff", str(tmp_path / "old"), str(tmp_path / "new")]
    assert "main loop: 256 -> 128 (an estimate)" in CliRunner().invoke(app, command).stdout
    command += ["--grid", "2,2", "--workgroup-size", "256", "--json", "--args"]
    old, new = json.loads(CliRunner().invoke(app, [*command, "f16[8,8] i32=1000"]).stdout)[
        "estimates"
    ].values()
    assert old["microseconds"] - new["microseconds"] == pytest.approx(1000 * 128 / 2100, rel=0.02)
    for wrong in ("f16[8,", "i8=300", "x9=1"):
        result = CliRunner().invoke(app, [*command, wrong])
        assert result.exit_code == 2 and "--args" in result.stderr
