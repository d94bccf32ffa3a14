import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from tiers import slow

from terrazzo.bench import packages
from terrazzo.bench.harness import Options
from terrazzo.bench.operators import roofline
from terrazzo.bench.operators.benchmark import Contender
from terrazzo.bench.operators.linear import LINEAR
from terrazzo.bench.operators.suite import measure, parse_settings
from terrazzo.runtime import get_num_threads

pytestmark = pytest.mark.usefixtures("quick_bench")

OURS = LINEAR.contenders[0]


def tiny(**options):
    # Neither size is a multiple of the block.
    defaults = {"shape": "136x200", "m": "1", "threads": "1", "seconds": 0.001, "probes": False}
    return parse_settings(Options(**defaults | options))


def run_linear_with(*contenders):
    suite = replace(LINEAR, contenders=contenders)
    return measure(replace(tiny(), benchmarks=[suite], peers={contender.name for contender in contenders}))


def with_calls(wrap):
    """Our own contender, with each call replaced by `wrap(call)`."""

    def prepare(problem, threads):
        entry = OURS.prepare(problem, threads)
        return replace(entry, trials=[replace(trial, call=wrap(trial.call)) for trial in entry.trials])

    return prepare


def broken(*arguments):
    raise RuntimeError("no kernel\nand a long explanation")


@slow
def test_every_contender_is_correct_or_has_a_reason_not_to_run():
    threads_before = get_num_threads()
    settings = tiny(m="1,3,64", threads="1,all")
    report = measure(settings)

    ran = {(one.operator, one.contender) for one in report.data["measurements"]}
    skipped = {(note.operator, note.contender) for note in report.data["skipped"]}
    assert ran | skipped == {
        (suite.name, one.name) for suite in settings.benchmarks for one in suite.contenders
    }
    assert ran == {(note.operator, note.contender) for note in report.data["setups"]}
    assert [
        note for note in report.data["skipped"] if "Error" in note.text and note.contender != "torch-fp8"
    ] == []
    assert all(one.correct and one.out_of_cache for one in report.data["measurements"])
    assert {one.m for one in report.data["measurements"] if one.contender == "terrazzo-fast"} == {64}
    assert {one.ratio for one in report.data["measurements"] if one.contender == "terrazzo"} == {1}
    assert get_num_threads() == threads_before


@pytest.mark.parametrize("spoil", [np.zeros_like, lambda y: y * np.nan, lambda y: y[:, ::-1], np.transpose])
def test_a_wrong_peer_gets_no_ratio_and_judges_no_goal(spoil):
    wrong = Contender("torch-f32", with_calls(lambda call: lambda: spoil(call())), 1e-2, "numpy")
    report = run_linear_with(OURS, wrong)

    _, peer = report.data["measurements"]
    assert not peer.correct and peer.ratio is None and report.is_correct
    assert next(goal for goal in report.goals if "torch f32" in goal.target).met is None
    json.loads(report.to_json(), parse_constant=pytest.fail)


def test_our_wrong_result_meets_no_goal():
    report = run_linear_with(replace(OURS, prepare=with_calls(lambda call: lambda: -call())))
    assert not report.is_correct
    assert {goal.met for goal in report.goals} == {False}


def test_absent_and_failing_peers_are_listed_with_the_reason():
    report = run_linear_with(
        OURS,
        Contender("absent", OURS.prepare, 1e-2, "no_such_package"),
        Contender("fails-early", broken, 1e-2, "numpy"),
        Contender("fails-late", with_calls(lambda call: broken), 1e-2, "numpy"),
    )
    assert [one.contender for one in report.data["measurements"]] == ["terrazzo"]
    assert {note.contender: note.text for note in report.data["skipped"]} == {
        "absent": "no_such_package is not installed: pip install no_such_package",
        "fails-early": "RuntimeError: no kernel",
        "fails-late": "RuntimeError: no kernel",
    }


@pytest.mark.parametrize("prepare", [broken, with_calls(lambda call: broken)])
def test_our_own_failure_is_not_hidden(prepare):
    with pytest.raises(RuntimeError, match="no kernel"):
        run_linear_with(replace(OURS, prepare=prepare))


def test_runs_with_no_optional_package(monkeypatch):
    monkeypatch.setattr(packages, "is_installed", lambda package: package == "numpy")
    report = measure(tiny())
    assert {"terrazzo", "numpy"} <= {one.contender for one in report.data["measurements"]}
    assert {"torch-f32", "openvino-fp8", "numkong-fp8"} <= {note.contender for note in report.data["skipped"]}


def test_the_roofline_is_the_best_of_its_samples(monkeypatch):
    monkeypatch.setattr(roofline, "read_bandwidth", iter([20e9, 10e9]).__next__)
    monkeypatch.setattr(roofline, "fma_peak", iter([50e9, 90e9]).__next__)
    report = run_linear_with(OURS)

    [roof], [ours] = report.data["rooflines"], report.data["measurements"]
    assert (roof.read_bandwidth, roof.fma_peak, roof.samples) == (20e9, 90e9, 2)
    assert ours.fma_share == pytest.approx(2 * 136 * 200 / ours.median / 90e9)


@pytest.mark.skipif(not packages.is_installed("openvino"), reason="needs openvino")
def test_openvino_is_loaded_without_its_telemetry():
    script = (
        "import sys; from terrazzo.bench.packages import load; load('openvino');"
        "print([name for name in sys.modules if 'telemetry' in name or name.startswith('openvino.tools')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
