import json
import os
from collections import Counter
from pathlib import Path

import pytest
from amd_assembly import assemble
from typer.testing import CliRunner

from terrazzo.cli import app

KINDS, USES = ("b32", "u8", "i8", "u16"), ("mov", "not", "bfrev")
BODIES = {
    "clean": "v_mov_b32 v1, 0",
    "faulty": "ds_read_b32 v1, v0\nv_mov_b32 v2, v1\n" * 12,
    "unknown": ".long 0xffffffff",
    "late": "ds_read_b32 v1, v0\ns_nop 15\ns_nop 15\nv_mov_b32 v2, v1\n" * 12,
    "rebuilt": "s_nop 0\n" + "ds_read_b32 v5, v0\nv_mov_b32 v2, v5\n" * 12,
    "worse": "ds_read_b32 v1, v0\nv_mov_b32 v2, v1\n" * 13,
    "varied": "".join(f"ds_read_{kind} v1, v0\nv_{use}_b32 v2, v1\n" for kind in KINDS for use in USES),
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
    assert lines[6].startswith("    rank: high (0 cycles apart")
    assert lines[8].startswith("    repeats: 11 more, at 0x")
    assert lines[9:] == ["Findings: 12 high, 0 medium, 0 low; of 1 cause"]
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
        "rank",
        "cycles",
        "cause",
        "site",
    }
    assert [kernel["verdict"] for kernel in report["kernels"]] == ["findings", "could not decide", "clean"]
    assert [entry["file"] for entry in report["undecided"] + report["errors"]] == ["unknown", "cut"]


def statuses(check, expected):
    return {line: check(line).exit_code for line in expected}


def test_a_rule_shows_ten_causes(check):
    output = check("varied").stdout
    assert (output.count("fix:"), output.splitlines()[-2]) == (10, "  load-in-flight: 2 more")


def test_fail_on(check):
    expected = {"late": 1, "late --fail-on medium": 1, "late --fail-on high": 0, "faulty --fail-on high": 1}
    expected |= {"faulty --fail-on never": 0, "late unknown --fail-on high": 3, "cut --fail-on never": 2}
    expected |= {"clean --fail-on some": 2, "clean --json --sarif": 2}
    assert statuses(check, expected) == expected


def test_a_baseline_accepts_old_findings_but_no_further_or_likelier_one(check):
    Path("old").write_text(check("--json faulty").stdout)
    Path("windows").write_text(check("--json late unknown").stdout, encoding="utf-16", newline="\r\n")
    Path("again").write_text(check("--json faulty --baseline old").stdout)
    Path("two").write_text(check("--json faulty rebuilt clean").stdout)
    expected = {f"{name} --baseline old": 0 for name in ("faulty", "rebuilt", "late")}
    expected |= {"worse --baseline old": 1, "unknown --baseline old": 3, "faulty --baseline again": 0}
    expected |= {"late unknown --baseline windows": 0, "faulty --baseline windows": 1}
    assert statuses(check, expected) == expected
    report = json.loads(check("--json worse --baseline old").stdout)
    assert (len(report["findings"]), len(report["accepted"])) == (1, 12)
    for name in ("clean", "faulty"):  # One file's entries excuse nothing in another.
        Path(name).write_bytes(Path("worse").read_bytes())
        assert check(f"{name} --baseline two").exit_code == 1


def test_a_moved_file_is_held_to_the_findings_of_one_file_in_the_baseline(check):
    Path("old").write_text(check("--json faulty rebuilt clean").stdout)
    Path("build").mkdir()
    for name, contents in (("faulty", "worse"), ("clean", "faulty"), ("rebuilt", "late"), ("new", "rebuilt")):
        Path("build", name).write_bytes(Path(contents).read_bytes())
    expected = {"build/faulty": 1, "build/clean": 1, "worse": 1, "build/rebuilt": 0, "build/new": 0}
    assert {name: check(f"{name} --baseline old").exit_code for name in expected} == expected


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"kernels": [1]}', "[" * 100_000, "\x7fELF"], ids=len)
def test_a_bad_baseline_names_the_remedy(check, text):
    Path("bad").write_text(text)
    result = check("clean --baseline bad")
    assert (result.exit_code, "terrazzo check --json" in result.stderr) == (2, True)


def test_a_baseline_with_an_unknown_rank_names_it(check):
    Path("edited").write_text(check("--json faulty").stdout.replace('"high"', '"High"'))
    assert "a rank is 'High'" in check("faulty --baseline edited").stderr


def test_suppressed_sites(check):
    first, second, *rest = json.loads(check("--json faulty").stdout)["findings"]
    listed = "".join(f"{finding['site'].upper()}\tseen, and harmless\n\n" for finding in rest)
    Path("sites").write_text(f"# Reviewed\n{listed}", encoding="utf-8-sig", newline="\r\n")
    line = f"faulty --suppress-file sites --suppress {first['site']}"
    report = json.loads(check(f"{line} --json").stdout)
    assert report["findings"] == [second]
    assert report["accepted"][-1]["justification"] == "seen, and harmless"
    assert check(f"{line} --suppress {second['second']['address']:#07x}").exit_code == 0
    assert "no finding has the suppressed site 0x4" in check("clean --suppress 0x4").stderr
    assert "should have a finding's site" in check("clean --suppress load-in-flight").stderr


def test_sarif_has_every_finding_doubt_and_bad_file(check):
    Path("late").rename("la#te")
    Path("old").write_text(check("--json faulty").stdout)
    result = check("--sarif worse la#te varied unknown cut --baseline old")
    (run,) = json.loads(result.stdout)["runs"]
    seen = Counter(
        (
            each["locations"][0]["physicalLocation"]["artifactLocation"]["uri"],
            each["level"],
            each["baselineState"],
            len(each["suppressions"]),
        )
        for each in run["results"]
    )
    assert seen == {
        ("worse", "error", "new", 0): 1,
        ("worse", "error", "unchanged", 1): 12,
        ("la%23te", "warning", "unchanged", 1): 12,
        ("varied", "error", "new", 0): 11,
        ("varied", "error", "unchanged", 1): 1,
        ("unknown", "warning", "new", 0): 1,
    }
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["load-in-flight", "undecided"]
    assert (result.exit_code, run["invocations"][0]["executionSuccessful"]) == (2, False)


def test_sarif_is_valid(check):
    jsonschema = pytest.importorskip("jsonschema")
    if not (schema := os.environ.get("TERRAZZO_SARIF_SCHEMA")):
        pytest.skip("TERRAZZO_SARIF_SCHEMA does not name OASIS's sarif-schema-2.1.0.json")
    schema = json.loads(Path(schema).read_bytes())
    Path("old").write_text(check("--json faulty").stdout)
    for line in ("clean", f"worse unknown cut {Path('late').absolute()} --baseline old"):
        jsonschema.validate(json.loads(check(f"--sarif {line}").stdout), schema)
