import json

import pytest
from amd_assembly import assemble
from typer.testing import CliRunner

from terrazzo.cli import app

BODIES = {
    "clean": "v_mov_b32 v1, 0",
    "faulty": "ds_read_b32 v1, v0\nv_mov_b32 v2, v1\n" * 12,
    "unknown": ".long 0xffffffff",
}


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, body in BODIES.items():
        (tmp_path / name).write_bytes(assemble(body, "gfx942"))
    (tmp_path / "cut").write_bytes(assemble("", "gfx942")[:900])
    return lambda line: CliRunner().invoke(app, ["check", *line.split()], catch_exceptions=False)


def test_exit_statuses(check):
    expected = {
        "clean": 0,
        "faulty": 1,
        "cut": 2,
        "absent": 2,
        "unknown": 3,
        "clean unknown": 3,
        "unknown faulty": 1,
    }
    expected |= {"faulty --ignore load-in-flight": 0, "faulty --ignore waits": 2, "clean --kernel other": 2}
    assert {line: check(line).exit_code for line in expected} == expected


def test_a_finding_gives_both_instructions_the_rule_and_the_fix(check):
    lines = check("faulty").stdout.splitlines()
    assert lines[:2] == [
        "faulty: kernel (gfx942, 25 instructions): 12 findings",
        "  load-in-flight: v1 may still be loading",
    ]
    assert [line.split()[1] for line in lines[2:4]] == ["ds_read_b32", "v_mov_b32_e32"]
    assert lines[4] == "    fix: insert `s_waitcnt lgkmcnt(0)` before the second"
    assert "SIInsertWaitcnts" in lines[5]
    assert lines[-1] == "  load-in-flight: 2 more"
    assert check("faulty --all").stdout.count("fix:") == 12


def test_json_lists_findings_doubts_and_bad_files(check):
    result = check("--json cut faulty unknown clean")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], len(report["findings"])) == (2, "bad input", 12)
    assert "cut: the ELF file is truncated" in result.stderr
    assert set(report["findings"][0]) == {
        "file",
        "kernel",
        "chip",
        "rule",
        "message",
        "first",
        "second",
        "fix",
        "source",
    }
    assert [kernel["verdict"] for kernel in report["kernels"]] == ["findings", "could not decide", "clean"]
    assert [entry["file"] for entry in report["undecided"] + report["errors"]] == ["unknown", "cut"]
