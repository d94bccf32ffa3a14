"""A report as tables for the terminal."""

import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from terrazzo.bench.report import Goal, Measurement, Note, Report, by_problem, count_threads

_VERDICTS = {True: Text("met", "green"), False: Text("not met", "bold red"), None: Text("undecided", "dim")}
_LEGEND = (
    "Ratio: the median over terrazzo's, so above 1 terrazzo is faster. "
    "Read, FMA: shares of the roofline. Error: the worst sampled row, against float64."
)


def report_tables(report: Report) -> RenderableType:
    parts: list[RenderableType] = [_machine(report), Text(_LEGEND)]
    parts += [_times(title, group) for title, group in by_problem(report.measurements).items()]
    parts.append(_notes("Set-ups", report.setups))
    if report.skipped:
        parts.append(_notes("Peers that did not run", report.skipped))
    if report.goals:
        parts.append(goals_table(report.goals))
    return Group(*itertools.chain.from_iterable((part, "") for part in parts))


def titled_table(title: str, *columns: Column | str) -> Table:
    return Table(
        *columns,
        title=Text(title, "bold"),
        title_justify="left",
        box=box.HORIZONTALS,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def _machine(report: Report) -> Text:
    facts = report.environment
    lines = [
        f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}, "
        f"{report.last_level_cache >> 20} MiB last-level cache",
        f"Pool: {facts['pool']}",
    ]
    lines += [
        f"Roofline, {count_threads(roof.threads)}: reads {roof.read_bandwidth / 1e9:.1f} GB/s, "
        f"f32 FMA {roof.fma_peak / 1e9:.0f} GFLOP/s (best of {roof.samples})"
        for roof in report.rooflines
    ]
    return Text("\n".join(lines))


def _times(title: str, measurements: Sequence[Measurement]) -> Table:
    figures = ("Median ms", "Best ms", "Ratio", "Read", "FMA", "Error", "Calls")
    table = titled_table(
        title,
        Column("M", justify="right"),
        Column("Contender", no_wrap=True),
        *(Column(name, justify="right") for name in figures),
    )
    for m, rows in itertools.groupby(measurements, key=lambda one: one.m):
        for index, one in enumerate(rows):
            ratio = "" if one.ratio is None else f"{one.ratio:.2f}"
            table.add_row(
                str(m) if m and index == 0 else "",
                one.contender + ("" if one.out_of_cache else "*"),
                _milliseconds(one.median),
                _milliseconds(one.best),
                ratio if one.correct else Text("WRONG", "bold red"),
                f"{one.bandwidth_share:.0%}",
                f"{one.fma_share:.0%}" if one.fma_share else "",
                f"{one.error:.0e}",
                str(one.calls),
                style="bold" if index == 0 else None,
            )
        table.add_section()
    if not all(one.out_of_cache for one in measurements):
        table.caption = "* too small to rotate out of cache"
    return table


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _notes(title: str, notes: Sequence[Note]) -> Table:
    table = titled_table(title, "Operator", Column("Contender", no_wrap=True), "")
    for note in notes:
        table.add_row(note.operator, note.contender, Text(note.text))
    return table


def goals_table(goals: Sequence[Goal]) -> Table:
    table = titled_table("Goals", "Goal", "Case", "Measured", Column("", no_wrap=True))
    sections: dict[str, list[Goal]] = {}
    for goal in goals:
        sections.setdefault(f"{goal.name}: {goal.target}", []).append(goal)
    for heading, section in sections.items():
        for index, goal in enumerate(section):
            table.add_row("" if index else heading, goal.case, goal.measured, _VERDICTS[goal.met])
        table.add_section()
    return table
