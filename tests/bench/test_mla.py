import pytest

from terrazzo.bench.mla import MLA
from terrazzo.bench.run import run
from terrazzo.bench.settings import parse_settings


def test_every_contender_is_right_and_each_goal_is_judged(quick_bench):
    pytest.importorskip("torch")
    report = run(parse_settings(operators="mla", shapes="3x70", batches="2", threads="1", seconds=0.001))
    assert not report.skipped
    assert [one.correct for one in report.measurements] == [True] * 6
    assert [goal.met is None for goal in report.goals] == [False] * 4


def test_it_keeps_its_own_sizes_unless_it_is_named():
    assert parse_settings().batches_of(MLA) == [64]
    assert parse_settings(operators="mla", batches="2").batches_of(MLA) == [2]
    assert MLA not in parse_settings(shapes="7168x2048").suites + parse_settings(batches="512").suites
