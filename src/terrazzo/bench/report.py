"""What every suite returns, and its two printed forms: JSON, and tables for the terminal."""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.console import Group, RenderableType
from rich.text import Text

OURS, WRONG = "terrazzo", "WRONG"

_VERDICTS = {True: "met", False: "not met", None: "undecided"}
_STYLES = {"met": "green", "not met": "bold red", "undecided": "dim", WRONG: "bold red"}
_LONGEST_UNWRAPPED = 20


@dataclass(frozen=True)
class Goal:
    """A target, and how a run compares with it."""

    name: str
    case: str
    target: str
    value: float | None
    measured: str
    met: bool | None  # None if this run could not decide


@dataclass(frozen=True)
class Table:
    """Rows of cells, of which the first `labels` are text and the rest figures. A cell of None is blank.

    If the table `is_grouped`, neighbouring rows with the same first cell form a section that shows it once.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    labels: int = 1
    is_grouped: bool = False
    caption: str | None = None

    def render(self) -> RenderableType:
        rows = [["" if cell is None else str(cell) for cell in row] for row in self.rows]
        table = rich.table.Table(
            title=Text(self.title, "bold"),
            title_justify="left",
            caption=self.caption,
            box=box.HORIZONTALS,
            show_edge=False,
            pad_edge=False,
            collapse_padding=True,
        )
        for index, name in enumerate(self.header):
            is_label, is_short = (
                index < self.labels,
                all(len(row[index]) <= _LONGEST_UNWRAPPED for row in rows),
            )
            table.add_column(name, justify="left" if is_label else "right", no_wrap=is_label and is_short)
        for _, section in itertools.groupby(rows, key=lambda row: self.is_grouped and row[0]):
            for index, (first, *rest) in enumerate(section):
                cells = ["" if self.is_grouped and index else first, *rest]
                style = "bold" if OURS in cells else None
                table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in cells), style=style)
            table.add_section()
        return table


@dataclass(frozen=True)
class Report:
    """A suite's results: `data` goes into the JSON, `sections` to the terminal, and `goals` to both."""

    goals: Sequence[Goal]
    data: Mapping[str, Any] = field(default_factory=dict)
    sections: Sequence[Table | str] = ()
    is_correct: bool = True  # whether Terrazzo's own results were right; speed does not count
    save_plot: Callable[[Path], None] | None = None

    def to_json(self) -> str:
        return json.dumps({**self.data, "goals": self.goals}, indent=2, default=_as_json)

    def render(self) -> RenderableType:
        parts = [
            Text(each) if isinstance(each, str) else each.render()
            for each in (*self.sections, _goals_table(self.goals))
            if isinstance(each, str) or each.rows
        ]
        return Group(*itertools.chain.from_iterable((part, "") for part in parts))


def count_threads(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def _as_json(value: object) -> object:
    if not is_dataclass(value):
        return str(value)
    # A wrong kernel's error can be NaN, which JSON cannot spell.
    named = {each.name: getattr(value, each.name) for each in fields(value) if each.repr}
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in named.items()}


def _goals_table(goals: Sequence[Goal]) -> Table:
    rows = [(f"{goal.name}: {goal.target}", goal.case, goal.measured, _VERDICTS[goal.met]) for goal in goals]
    headings = [row[0] for row in rows]
    rows.sort(key=lambda row: headings.index(row[0]))
    return Table("Goals", ("Goal", "Case", "Measured", ""), rows, labels=4, is_grouped=True)
