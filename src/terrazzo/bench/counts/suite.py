"""The examples' part of `--gpus`: counts beside Triton's, as tables and goals. Nothing runs on a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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

    @property
    def ratio(self) -> float | None:
        """Our instructions over Triton's, if both were counted and both results were right."""
        if self.triton and self.ours.instructions and self.triton.instructions:
            return (
                self.ours.instructions / self.triton.instructions
                if _is_right(self.ours, self.triton)
                else None
            )
        return None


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
        measured = f"not {', '.join(failing)}" if failing else "every kernel" if is_decided else ""
        return Goal(name, chip, target, len(failing), measured, not failing if is_decided else None)

    if rows[0].ours.instructions is not None:
        ratios = {row.kernel: row.ratio for row in rows if row.ratio}
        worst, mean = max(ratios, key=ratios.__getitem__, default=""), None
        if len(ratios) == len(rows):
            mean = geometric_mean(ratios.values())
        for target, limit, value, whose in (
            (f"at most {WORST_RATIO}x Triton's in each", WORST_RATIO, mean and ratios[worst], f" ({worst})"),
            (f"at most {MEAN_RATIO}x in the geometric mean", MEAN_RATIO, mean, ""),
        ):
            measured, met = (f"{value:.2f}x{whose}", value <= limit) if value else ("", None)
            yield Goal("Instructions executed", chip, target, value, measured, met)
        yield none_of("Checker's findings", "none", [row.kernel for row in rows if row.ours.findings])
    spilling = [row.kernel for row, peer in pairs if row.ours.spills and not peer.spills]
    yield none_of("Examples' spills", "none where Triton has none", spilling, bool(pairs))
    slower = [row.kernel for row, peer in pairs if row.ours.seconds > peer.seconds]
    yield none_of("Examples' compile time", "at most Triton's", slower, bool(pairs))


def _instructions(count: Count | None) -> str | None:
    if count is None or count.instructions is None:
        return None
    return f"{count.instructions:,}" if _is_right(count) else WRONG


def _count_cells(row: Row) -> tuple[Any, ...]:
    counts = map(_instructions, (row.ours, row.triton))
    exact = _instructions(row.without_fast_math)
    return "yes" if row.fast_math else "no", *counts, row.ratio and f"{row.ratio:.2f}", exact


def _binary_cells(row: Row) -> tuple[Any, ...]:
    both = [each for each in (row.ours, row.triton) if each]
    fields = ("{0.registers}", "{0.spills}", "{0.seconds:.2f}")
    return *(" / ".join(map(field.format, both)) for field in fields), row.ours.findings


def report(rows: Sequence[Row]) -> Report:
    chips = dict.fromkeys(row.target for row in rows)
    goals = [goal for chip in chips for goal in judge([row for row in rows if row.target == chip])]
    counts = Table(
        "Instructions executed in the emulator: counts, not times",
        ("Target", "Kernel", "fast_math", "Ours", "Triton's", "Ratio", "Ours without"),
        [(row.target, row.kernel, *_count_cells(row)) for row in rows if row.ours.instructions is not None],
        labels=3,
        is_grouped=True,
        caption="The kernels of examples/ in float16, with the same inputs, tiles and threads for both.",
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
