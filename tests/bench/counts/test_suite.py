import json
from dataclasses import replace

import pytest
import tiers
from gpu_builds import with_tools
from rich.console import Console
from typer.testing import CliRunner

from terrazzo.bench.counts.cases import CASES
from terrazzo.bench.counts.measure import Count, count_ours
from terrazzo.bench.counts.suite import Row, judge, report
from terrazzo.cli import app
from terrazzo.targets.llvm import codegen

LEVEL = Count(1000, 1e-4, spills=0, registers=64, threads=256, shared_bytes=0, seconds=1.0, findings=0)


def row(kernel="one", triton=LEVEL, **changes):
    return Row("gfx950", kernel, False, replace(LEVEL, **changes), None, triton)


def test_the_timed_compilation_builds_one_binary_from_nothing(monkeypatch):
    """Whatever ran before, and the launcher aside."""
    case, target, built = CASES["softmax"], with_tools("sm_90"), []
    count_ours(case, case.kernel(), target)
    generate = codegen.generate
    monkeypatch.setattr(codegen, "generate", lambda *request: built.append(request[1]) or generate(*request))
    count_ours(case, case.kernel(), target)
    assert [machine.cpu for machine in built] == ["sm_90a"]


@tiers.slow
def test_one_kernel_beside_triton():
    pytest.importorskip("triton")
    with_tools("gfx950")
    result = CliRunner().invoke(app, ["bench", "--gpus", "gfx950", "--op", "softmax", "--json"])
    assert result.exit_code == 0, result.output
    data = json.loads(result.stdout)
    (counted,) = data["counts"]
    ours, theirs = counted["ours"], counted["triton"]
    assert data["figures"] == [] and "assembly" not in ours and ours["findings"] == 0
    assert max(ours["error"], theirs["error"]) < 1e-3 and ours["threads"] == theirs["threads"]
    assert counted["fast_math"] and counted["without_fast_math"]["instructions"] > ours["instructions"]
    assert data["goals"][0]["value"] == ours["instructions"] / theirs["instructions"]


# The goals are: each ratio, their mean, findings, spills and compile time.
@pytest.mark.parametrize(
    ("rows", "verdicts"),
    [
        ([row(instructions=1100), row("two", instructions=900)], [True] * 5),
        ([row(instructions=1101), row("two", instructions=500)], [False, True, True, True, True]),
        ([row(instructions=1050), row("two", findings=1)], [True, False, False, True, True]),
        ([row(spills=1, seconds=1.1)], [True, True, True, False, False]),
        ([row(spills=9, triton=replace(LEVEL, spills=1))], [True] * 5),
        ([row(triton=None)], [None, None, True, None, None]),
        ([row(), row("two", triton=replace(LEVEL, error=0.5))], [None, None, True, True, True]),
        ([row(instructions=None, error=None, findings=None)], [True, True]),
    ],
)
def test_goals(rows, verdicts):
    assert [goal.met for goal in judge(rows)] == verdicts


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_a_wrong_result_has_no_count(error):
    console, made = Console(width=120), report([row(error=error, instructions=1234)])
    with console.capture() as captured:
        console.print(made.render())
    assert not made.is_correct
    assert "counts, not times" in captured.get() and "WRONG" in captured.get() and "234" not in captured.get()
