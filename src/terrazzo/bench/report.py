"""The results of a run, as plain data. Times are in seconds."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Roofline:
    threads: int
    read_bandwidth: float  # bytes a second
    fma_peak: float  # f32 FLOP a second
    samples: int


@dataclass(frozen=True)
class Measurement:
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


@dataclass(frozen=True)
class Note:
    """How a contender was set up, or why it did not run."""

    operator: str
    contender: str
    text: str


@dataclass(frozen=True)
class Goal:
    name: str
    case: str
    target: str
    value: float | None
    measured: str
    met: bool | None  # None if this run could not decide


@dataclass(frozen=True)
class Report:
    environment: dict[str, Any]
    last_level_cache: int
    rooflines: list[Roofline]
    measurements: list[Measurement]
    setups: list[Note]
    skipped: list[Note]
    goals: list[Goal]
    terrazzo_correct: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self, dict_factory=without_non_finite), indent=2, default=str)


def by_problem(measurements: Iterable[Measurement]) -> dict[str, list[Measurement]]:
    """Groups measurements that share an operator, a problem and a thread count, under a title."""
    groups: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        groups.setdefault(f"{measurement.operator} {case_name(measurement)}", []).append(measurement)
    return groups


def case_name(measurement: Measurement) -> str:
    return f"{measurement.problem}, {count_threads(measurement.threads)}"


def count_threads(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def without_non_finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    # A wrong kernel's error can be NaN, which JSON cannot spell.
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields
    }
