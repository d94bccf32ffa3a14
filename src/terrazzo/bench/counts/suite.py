"""The examples' part of `--gpus`: counts beside Triton's, as tables and goals. Nothing runs on a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import geometric_mean
from typing import Any

import terrazzo as tz
from terrazzo.bench.counts.cases import CASES, TOLERANCE, Case
from terrazzo.bench.counts.measure import Count, count_ours, count_triton
from terrazzo.bench.harness import Progress
from terrazzo.bench.report import WRONG, Goal, Report, Table
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.verify.binaries import can_emulate

WORST_RATIO, MEAN_RATIO = 1.1, 1.0


@dataclass(frozen=True)
class Row:
    """One kernel on one chip."""

    target: str
    kernel: str
    fast_math: bool
    ours: Count
    without_fast_math: Count | None  # of a kernel that has it, on a chip that is emulated
    triton: Count | None

    def ratio(self, *, is_exact: bool = False) -> float | None:
        """Our instructions over Triton's, if both results were right. `is_exact` drops fast_math."""
        ours, theirs = (is_exact and self.without_fast_math) or self.ours, self.triton
        if theirs and ours.instructions and theirs.instructions and _is_right(ours, theirs):
            return ours.instructions / theirs.instructions
        return None


def _mean_ratio(rows: Sequence[Row], *, is_exact: bool = False) -> float | None:
    ratios = [ratio for row in rows if (ratio := row.ratio(is_exact=is_exact))]
    return geometric_mean(ratios) if len(ratios) == len(rows) else None


def _is_right(*counts: Count | None) -> bool:
    return all(each is None or each.error is None or each.error <= TOLERANCE for each in counts)


def _measure(case: Case, target: GpuTarget, has_peer: bool) -> Row:
    kernel = case.kernel()
    ours, exact = count_ours(case, kernel, target), None
    if kernel.fast_math and can_emulate(target):
        exact = count_ours(case, tz.kernel(kernel.python), target)
    peer = count_triton(case, target, ours.threads) if has_peer else None
    return Row(target.name, case.name, kernel.fast_math, ours, exact, peer)


def measure(names: Sequence[str], target: GpuTarget, has_peer: bool, progress: Progress) -> Iterator[Row]:
    _measure(CASES["softmax"], target, has_peer)  # loads both compilers; no cache keeps its binaries
    for name in names:
        progress(f"{target.name}: {name}")
        yield _measure(CASES[name], target, has_peer)


def judge(rows: Sequence[Row]) -> Iterator[Goal]:
    """Judge one chip's rows. A goal that names Triton is undecided without it."""
    chip, pairs = rows[0].target, [(row, row.triton) for row in rows if row.triton]

    def none_of(name: str, target: str, failing: list[str], is_decided: bool = True) -> Goal:
        measured = f"missed by {', '.join(failing) or 'no kernel'}" if is_decided else ""
        return Goal(name, chip, target, len(failing), measured, not failing if is_decided else None)

    if rows[0].ours.instructions is not None:
        worst, mean = max(rows, key=lambda row: row.ratio() or 0), _mean_ratio(rows)
        for target, limit, value, whose in (
            (f"at most {WORST_RATIO}x in each", WORST_RATIO, mean and worst.ratio(), f" ({worst.kernel})"),
            (f"at most {MEAN_RATIO}x in the geometric mean", MEAN_RATIO, mean, ""),
        ):
            measured, met = (f"{value:.2f}x{whose}", value <= limit) if value else ("", None)
            yield Goal("Instructions over Triton's", chip, target, value, measured, met)
    if rows[0].ours.findings is not None:
        yield none_of("Checker's findings", "none", [row.kernel for row in rows if row.ours.findings])
    spilling = [row.kernel for row, peer in pairs if row.ours.spills and not peer.spills]
    yield none_of("Examples' spills", "none where Triton has none", spilling, bool(pairs))
    slower = [row.kernel for row, peer in pairs if row.ours.seconds > peer.seconds]
    yield none_of("Examples' compile time", "at most Triton's", slower, bool(pairs))


def _instructions(count: Count | None) -> str | None:
    if count is None or count.instructions is None:
        return None
    return f"{count.instructions:,}" if _is_right(count) else WRONG


def _rounded(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}"


def _count_cells(rows: Sequence[Row]) -> Iterator[tuple[Any, ...]]:
    """The table's rows for one chip."""
    for row in rows:
        counts = _instructions(row.ours), _instructions(row.triton), _rounded(row.ratio())
        exact = _instructions(row.without_fast_math), _rounded(row.ratio(is_exact=True))
        yield row.target, row.kernel, "yes" if row.fast_math else "no", *counts, *exact
    if mean := _mean_ratio(rows):
        means = _rounded(mean), None, _rounded(_mean_ratio(rows, is_exact=True))
        yield rows[0].target, "Geometric mean", None, None, None, *means


def _binary_cells(row: Row) -> tuple[Any, ...]:
    both = [each for each in (row.ours, row.triton) if each]
    fields = ("{0.registers}", "{0.spills}", "{0.seconds:.2f}")
    return *(" / ".join(map(field.format, both)) for field in fields), row.ours.findings


def report(rows: Sequence[Row]) -> Report:
    by_chip = [list(group) for _, group in groupby(rows, lambda row: row.target)]
    goals = [goal for chip in by_chip for goal in judge(chip)]
    counts = Table(
        "Instructions executed in the emulator: counts, not times",
        ("Target", "Kernel", "fast_math", "Ours", "Triton's", "Ratio", "Ours, exact", "Ratio"),
        [cells for chip in by_chip if chip[0].ours.instructions is not None for cells in _count_cells(chip)],
        labels=3,
        is_grouped=True,
        caption="The kernels of examples/, with the same inputs, tiles and threads. Exact: no fast_math.",
    )
    binaries = Table(
        "The examples' binaries: ours / Triton's",
        ("Target", "Kernel", "Registers", "Spills", "Seconds to compile", "Our findings"),
        [(row.target, row.kernel, *_binary_cells(row)) for row in rows],
        labels=2,
        is_grouped=True,
    )
    is_correct = all(_is_right(row.ours, row.without_fast_math) for row in rows)
    return Report(goals, {"counts": rows}, [counts, binaries], is_correct)
