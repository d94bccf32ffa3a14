"""`terrazzo bench --estimates`: the estimated time of each row of a table, beside its measured one."""

from pathlib import PurePosixPath
from typing import Any

from terrazzo.bench.estimates.table import errors_of, profile_rows, read_table
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.report import Goal, Report, Table
from terrazzo.diagnostics import printable
from terrazzo.verify.amd.timing.model import estimate_profile

_GOALS = {"Median error": 0.10, "Error at the 90th percentile": 0.25}
_CAPTION = (
    "Times are estimates. The model was fitted to AITER's tuned tables, so its error on their rows is no "
    "validation: python -m terrazzo.bench.estimates.fit gives that."
)


def _errors(rows: list[dict[str, Any]]) -> tuple[float, ...]:
    pairs = [(row["estimated_us"], row["measured_us"]) for row in rows if row["measured_us"]]
    return errors_of(*zip(*pairs, strict=True)) if pairs else ()


def run(options: Options, progress: Progress) -> Report:
    assert options.estimates is not None
    if options.binaries is None or not options.binaries.is_dir():
        raise ValueError("--estimates needs --binaries, the folder from which each binary_path starts")
    table, measured = read_table(options.estimates)
    rows: list[dict[str, Any]] = [
        row._asdict() | {"measured_us": each} for row, each in zip(table, measured, strict=True)
    ]
    for index, profiled in profile_rows(table, options.binaries, progress):
        estimate = estimate_profile(profiled.profile, profiled.is_warm)
        clearing = profiled.clearing_microseconds()
        rows[index] |= {
            "estimated_us": estimate.microseconds + clearing,
            "clearing_us": clearing,
            "bound": estimate.bound,
            "label": estimate.label,
        }
    goals = [
        Goal(name, "all rows", f"at most {most:.0%}", error, f"{error:.1%}", error <= most)
        for (name, most), error in zip(_GOALS.items(), _errors(rows), strict=False)
    ]
    cells = [
        [
            printable(PurePosixPath(row["binary_path"]).stem),
            row["bound"],
            "{M}x{N}x{K}".format(**row),
            f"{row['estimated_us']:,.1f}",
            row["measured_us"] and f"{row['measured_us']:,.1f}",
        ]
        for row in rows
    ]
    header = ("Binary", "Bound", "MxNxK", "Estimated us", "Measured us")
    return Report(goals, {"rows": rows}, [Table("Estimates", header, cells, labels=2, caption=_CAPTION)])
