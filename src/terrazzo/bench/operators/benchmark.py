"""What an operator supplies to be benchmarked, what is measured of it, and the kinds of goal."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from terrazzo.bench.report import OURS, Goal, count_threads
from terrazzo.bench.timing import Trial

Problem = TypeVar("Problem")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    """One contender with its operands converted, packed and copied."""

    setup: str
    trials: Sequence[Trial]
    copies: int
    out_of_cache: bool
    close: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Contender(Generic[Problem]):
    name: str
    prepare: Callable[[Problem, int], Entry]  # takes the problem and a thread count
    tolerance: float  # a larger error marks the result as wrong
    package: str | None = None  # what a peer needs installed; None for Terrazzo itself

    @property
    def is_peer(self) -> bool:
        return self.package is not None


@dataclass(frozen=True)
class Measurement:
    """One contender's times, in seconds, on one problem at one batch size and thread count."""

    operator: str
    problem: str
    threads: int
    m: int | None
    contender: str
    median: float
    best: float
    calls: int
    error: float
    correct: bool
    ratio: float | None  # this median over Terrazzo's; None if either result is wrong
    bandwidth_share: float
    fma_share: float
    copies: int
    out_of_cache: bool

    @property
    def case(self) -> str:
        return f"{self.problem}, {count_threads(self.threads)}"


def by_problem(measurements: Iterable[Measurement]) -> dict[str, list[Measurement]]:
    """Group measurements that share an operator, a problem and a thread count, under a title."""
    groups: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        groups.setdefault(f"{measurement.operator} {measurement.case}", []).append(measurement)
    return groups


@dataclass(frozen=True)
class Benchmark(Generic[Problem]):
    """An operator's benchmark. Ratios are taken against the first contender."""

    name: str
    dimensions: tuple[str, ...]
    shapes: Sequence[Shape]
    problems: Callable[[Shape, Sequence[int]], Mapping[str, Problem]]  # by label, for a shape and batch sizes
    contenders: Sequence[Contender[Problem]]
    # Judges the measurements of one problem at one thread count.
    goals: Callable[[Sequence[Measurement]], Iterable[Goal]] = lambda measurements: ()
    # Measures what is not a steady-state time, given the shapes and batch sizes.
    probes: Callable[[Sequence[Shape], Sequence[int]], Iterable[Goal]] | None = None
    # An operator with batch sizes of its own takes --shape and -m only when --op names it.
    batches: Sequence[int] | None = None


@dataclass(frozen=True)
class Speedup:
    """A goal: at each of `batches`, `ours` is `factor` times as fast as the fastest of `rivals`."""

    name: str
    batches: Collection[int] | None  # None for all
    ours: str
    factor: float
    rivals: Collection[str]
    rivals_name: str


def bandwidth_goal(name: str, ours: Measurement, wanted: float) -> Goal:
    """Judge a share of the read bandwidth, which only operands that are out of cache can decide."""
    share = ours.bandwidth_share
    goal = Goal(name, ours.case, f"{wanted:.0%} of read bandwidth", share, f"{share:.0%}", share >= wanted)
    if not ours.out_of_cache:
        goal = replace(goal, value=None, measured="the operands fit in cache", met=None)
    return failed_if_wrong(goal, [ours])


def speed_goals(
    measurements: Sequence[Measurement], speedups: Sequence[Speedup], gemv_bandwidth: float | None = None
) -> Iterator[Goal]:
    """Judge the share of read bandwidth at M = 1, if one is wanted, and the speedups that ran."""
    for one in measurements:
        if gemv_bandwidth is not None and one.contender == OURS and one.m == 1:
            yield bandwidth_goal("M = 1", one, gemv_bandwidth)
    for speedup in speedups:
        ours = [one for one in measurements if one.contender == speedup.ours]
        if ours := [one for one in ours if speedup.batches is None or one.m in speedup.batches]:
            yield failed_if_wrong(_judge_speedup(speedup, ours, measurements), ours)


def _judge_speedup(
    speedup: Speedup, ours: Sequence[Measurement], measurements: Sequence[Measurement]
) -> Goal:
    case, target = ours[0].case, f"{speedup.factor:g}x {speedup.rivals_name}"
    rivals = [one for one in measurements if one.contender in speedup.rivals and one.correct]
    pairs = [(own, rival) for own in ours for rival in rivals if rival.m == own.m]
    if {own.m for own, _ in pairs} != {own.m for own in ours}:
        return Goal(speedup.name, case, target, None, "no such peer ran", None)
    own, rival = min(pairs, key=lambda pair: pair[1].median / pair[0].median)
    ratio = rival.median / own.median
    where = f" at M = {own.m}" if len(ours) > 1 else ""
    return Goal(
        speedup.name, case, target, ratio, f"{ratio:.2f}x {rival.contender}{where}", ratio >= speedup.factor
    )


def failed_if_wrong(goal: Goal, ours: Sequence[Measurement]) -> Goal:
    if all(one.correct for one in ours):
        return goal
    return replace(goal, value=None, measured="wrong result", met=False)
