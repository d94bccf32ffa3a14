import pytest

from terrazzo.bench.harness import Options
from terrazzo.bench.operators.mla import MLA
from terrazzo.bench.operators.suite import measure, parse_settings


def test_every_contender_is_right_and_each_goal_is_judged(quick_bench):
    pytest.importorskip("torch")
    report = measure(parse_settings(Options(op="mla", shape="3x70", m="2", threads="1", seconds=0.001)))
    assert not report.data["skipped"]
    assert [one.correct for one in report.data["measurements"]] == [True] * 6
    assert [goal.met is None for goal in report.goals] == [False] * 4


def test_it_keeps_its_own_sizes_unless_it_is_named():
    assert parse_settings(Options()).batches_of(MLA) == [64]
    assert parse_settings(Options(op="mla", m="2")).batches_of(MLA) == [2]
    for options in Options(shape="7168x2048"), Options(m="512"):
        assert MLA not in parse_settings(options).benchmarks
