import inspect
import json
from importlib.util import find_spec

import pytest
from rich.console import Console

from terrazzo.bench.harness import SUITES, Options, run_suite
from terrazzo.bench.report import Goal, Report, Table
from terrazzo.cli.bench import bench


def test_the_command_has_the_options_and_defaults_of_the_harness():
    assert {name: each.default for name, each in inspect.signature(bench).parameters.items()} == vars(
        Options()
    )


@pytest.mark.parametrize("name", list(SUITES)[1:])
def test_a_suite_is_chosen_by_its_option_and_refuses_those_of_the_operators(name):
    assert find_spec(f"terrazzo.bench.{SUITES[name].module}")
    with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} has .*leave out (--op and )?--shape"):
        run_suite(Options(op="linear", shape="1x1", **{name: "all"}))


def test_a_report_groups_its_goals_and_prints_no_markup_or_nan():
    goals = [Goal(name, "[red]", "1x", float("nan"), "", None) for name in ("first", "second", "first")]
    report = Report(goals, {"threads": 2}, [Table("Empty", ["Column"], [])])
    console = Console(width=100)
    with console.capture() as captured:
        console.print(report.render())
    text = captured.get()
    assert (text.count("first: 1x"), text.count("[red]"), text.count("Empty")) == (1, 3, 0)
    printed = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert printed["threads"] == 2 and printed["goals"][0]["value"] is None
