import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from terrazzo.bench import memory, timing
from terrazzo.bench.operators import plot, roofline
from terrazzo.bench.operators.suite import BENCHMARKS
from terrazzo.cli import app

TINY = ["--shape", "136x200", "-m", "1,2", "--threads", "all", "--seconds", "0.001", "--no-probes"]


@pytest.fixture(autouse=True)
def quick_bench(monkeypatch):
    monkeypatch.setattr(memory, "last_level_cache", lambda: 32 << 10)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(roofline, "read_bandwidth", lambda: 30e9)
    monkeypatch.setattr(roofline, "fma_peak", lambda: 100e9)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *TINY, *arguments], catch_exceptions=False)


def test_tables_end_with_the_goals():
    result = bench("--peers", "numpy")
    assert result.exit_code == 0
    landmarks = ["Roofline", "linear 136x200", "numpy-f32", "quantize 136x200", "Set-ups", "Goals"]
    assert sorted(landmarks, key=result.stdout.index) == landmarks


def test_json_has_stdout_to_itself():
    result = bench("--json", "--op", "linear", "--peers", "none")
    report = json.loads(result.stdout)
    assert {one["m"] for one in report["measurements"]} == {1, 2}
    assert all(one["contender"].startswith("terrazzo") for one in report["measurements"])
    assert "timing M = 1, 2" in result.stderr
    released = "environment last_level_cache rooflines measurements setups skipped goals terrazzo_correct"
    assert set(report) == set(released.split())


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    assert bench("--peers", "numpy", "--plot", str(tmp_path / "times.svg")).exit_code == 0
    assert "numpy-f32" in (tmp_path / "times.svg").read_text()


@pytest.mark.parametrize(
    ("installed", "name", "message"),
    [
        (False, "times.png", 'pip install ".[plot]"'),
        (True, "times.txt", ".png"),
        (True, "absent/times.png", "folder that exists"),
    ],
)
def test_an_impossible_plot_is_refused_before_the_run(monkeypatch, tmp_path, installed, name, message):
    monkeypatch.setattr(plot, "is_installed", lambda package: installed)
    result = bench("--plot", str(tmp_path / name))
    assert result.exit_code == 2
    assert message in result.stderr and "preparing" not in result.stderr


def test_a_bad_option_is_named():
    result = bench("--peers", "blas")
    assert result.exit_code == 2 and "--peers has 'blas'" in result.stderr


def test_a_wrong_result_of_ours_is_a_finding(monkeypatch):
    suite = BENCHMARKS["quantize"]
    too_strict = replace(suite, contenders=[replace(suite.contenders[0], tolerance=-1.0)])
    monkeypatch.setitem(BENCHMARKS, "quantize", too_strict)
    result = bench("--op", "quantize")
    assert result.exit_code == 1 and "WRONG" in result.stdout
