import json

import pytest
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.bench import streams
from terrazzo.cli import app
from terrazzo.host import threads


def bench(*options):
    return CliRunner().invoke(app, ["bench", "--streams", *options])


def test_every_contender_is_checked_and_timed(monkeypatch, quick_bench):
    for name, value in {"EXPERT": (128, 256), "EXPERTS": 3, "BATCHES": [1], "LAUNCHES": 10}.items():
        monkeypatch.setattr(streams, name, value)
    before = tz.get_num_threads()
    with threads.keeping_num_threads():  # the benchmark sets the count
        goals = json.loads(bench("--seconds", "1e-6", "--json").stdout)["goals"]
        assert tz.get_num_threads() == before
    assert [goal["name"] for goal in goals] == ["Double buffering"] * min(2, before) + ["A launch"] * 4
    assert all(goal["value"] > 0 for goal in goals)


@pytest.mark.parametrize(
    ("options", "message"), [(["-m", "4"], "fixed problems"), (["--tensorflow"], "give one")]
)
def test_options_that_it_would_ignore_are_refused(options, message):
    result = bench(*options)
    assert result.exit_code and message in f"{result.output}{result.exception}"
