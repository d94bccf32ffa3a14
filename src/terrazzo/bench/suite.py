"""What an operator supplies to be benchmarked: problems, contenders and goals."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from terrazzo.bench.report import Goal, Measurement

Problem = TypeVar("Problem")
Shape = tuple[int, ...]


class Unavailable(Exception):
    """A peer cannot run here; the message says why."""


@dataclass(frozen=True)
class Trial:
    """One contender at one batch size, ready to be timed."""

    m: int | None  # None for an operator without a batch size
    call: Callable[[], Any]
    error: Callable[[Any], float]  # of a result of `call`, against float64
    nbytes: int  # the traffic to memory that a call cannot avoid
    flops: int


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
class Suite(Generic[Problem]):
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
    # For an operator that the usual shapes and batch sizes do not suit. Others need --op to name it.
    batches: Sequence[int] | None = None
