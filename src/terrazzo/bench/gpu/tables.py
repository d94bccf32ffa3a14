"""The GPU benchmark's report as tables for the terminal."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from terrazzo.bench.gpu.figures import FACTS, PROBLEM, Figures, Report
from terrazzo.bench.tables import goals_table, titled_table
from terrazzo.targets.gpu.dialects import CLASSES

_Columns = dict[str, Callable[[Figures], object]]

_KERNELS: _Columns = {
    "Configuration": lambda one: one.configuration,
    "Registers": lambda one: one.resources.vector_registers,
    "Spills": lambda one: one.spills,
    "LDS KiB": lambda one: f"{one.shared_bytes / 1024:.0f}",
    "Conflicts": lambda one: one.bank_conflict_cycles,
}
_SECONDS: _Columns = {
    "Kernel": lambda one: f"{one.kernel_seconds:.2f}",
    "Whole operator": lambda one: one.operator_seconds and f"{one.operator_seconds:.2f}",
}


def _count_of(name: str) -> Callable[[Figures], object]:
    return lambda one: one.main_loop.classes[name]


_LOOPS: _Columns = {
    **{name.capitalize(): _count_of(name) for name in CLASSES},
    "Ratio": lambda one: f"{one.per_matrix_instruction:.2f}",
}


def report_tables(report: Report) -> RenderableType:
    shapes = {one.target: "x".join(map(str, FACTS[one.target].shape)) for one in report.figures}
    lines = [
        "Static figures: read from compiled code and the simulator. Nothing here ran on a GPU.",
        "Block-scaled FP8 GEMM, f32 scales, M = {}, N = {}, K = {}.".format(*PROBLEM),
        "; ".join(f"{name}: {version}" for name, version in report.versions.items()),
        "Ratio: the main loop's instructions for each matrix instruction of the shape "
        + ", ".join(f"{shape} ({target})" for target, shape in shapes.items())
        + ". Conflicts: cycles lost in loops, in a small simulated problem.",
        *report.skipped,
    ]
    titles = {"Kernels": _KERNELS, "Main loop": _LOOPS, "Seconds to compile": _SECONDS}
    tables = [_table(title, columns, report.figures) for title, columns in titles.items()]
    parts: list[RenderableType] = [Text("\n".join(lines)), *tables, goals_table(report.goals)]
    return Group(*chain.from_iterable((part, "") for part in parts))


def _table(title: str, columns: _Columns, figures: Sequence[Figures]) -> Table:
    headings = (Column(name, justify="left" if name == "Configuration" else "right") for name in columns)
    table = titled_table(title, Column("Target", no_wrap=True), "Contender", *headings)
    for target, rows in groupby(figures, key=lambda one: one.target):
        for index, one in enumerate(rows):
            cells = ("" if (cell := read(one)) is None else str(cell) for read in columns.values())
            table.add_row("" if index else target, one.contender, *cells, style=None if index else "bold")
        table.add_section()
    return table
