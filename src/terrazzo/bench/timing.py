"""The timer: contenders run in interleaved rounds, so that the machine's drift falls on all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

ROUNDS = 5
FAR_BEHIND = 4  # a contender this many times slower than the fastest stops when its time is spent
WARM_UP = 0.003
NEEDS_NO_WARM_UP = 0.05  # waking threads is lost in a call this long
QUIET_SPELL = 0.01  # no shorter than the scheduler tick at which other threads' CPU time is counted
LONGEST_SETTLE = 0.5


@dataclass(frozen=True)
class Trial:
    """One contender at one batch size, ready to be timed."""

    m: int | None  # None for an operator without a batch size
    call: Callable[[], Any]
    error: Callable[[Any], float]  # of a result of `call`, against the reference
    nbytes: int = 0  # the memory traffic that a call cannot avoid
    flops: int = 0


@dataclass
class Timing:
    trial: Trial
    error: float
    first_call: float  # may include compilation, so it is never reported
    times: list[float] = field(default_factory=list)

    @property
    def estimate(self) -> float:
        return min([self.first_call, *self.times])

    @property
    def median(self) -> float:
        return statistics.median(self.times)


@dataclass
class Race:
    timings: dict[str, list[Timing]] = field(default_factory=dict)
    failures: dict[str, Exception] = field(default_factory=dict)


def race(trials: Mapping[str, Sequence[Trial]], seconds: float, may_fail: Collection[str] = ()) -> Race:
    """Check, then time, each contender's trials, spending about `seconds` on each batch size."""
    outcome = Race()

    @contextmanager
    def turn(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if name not in may_fail:
                raise
            outcome.failures[name] = failure
            outcome.timings.pop(name, None)

    for name, own_trials in trials.items():
        with turn(name):
            outcome.timings[name] = [_check(trial) for trial in own_trials]

    share = seconds / len(trials)
    with collector_paused():
        for _ in range(ROUNDS):
            for name, timings in list(outcome.timings.items()):
                with turn(name):
                    due = [timing for timing in timings if not _has_had_enough(timing, outcome, share)]
                    _take_turn(due, share / ROUNDS)
    return outcome


def medians(
    calls: Mapping[str, Callable[[], Any]], is_right: Callable[[Any], bool], seconds: float
) -> dict[str, float]:
    """Race calls that must all give the right result, and return their median times."""
    trials = {name: [Trial(None, call, lambda result: not is_right(result))] for name, call in calls.items()}
    timings = race(trials, seconds).timings
    if wrong := [name for name, (timing,) in timings.items() if timing.error]:
        raise RuntimeError(f"{', '.join(wrong)} gave a wrong result")
    return {name: timing.median for name, (timing,) in timings.items()}


def settle() -> None:
    """Wait until no thread of this process is busy: thread pools spin for a while after their call."""
    deadline = time.perf_counter() + LONGEST_SETTLE
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(QUIET_SPELL)
        if time.process_time() - used < QUIET_SPELL / 10:
            return


def burst(call: Callable[[], object], seconds: float) -> list[float]:
    """Time repeated calls, at least one, for about `seconds`."""
    times = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end + times[-1] / 2 >= deadline:
            return times


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check(trial: Trial) -> Timing:
    start = time.perf_counter()
    result = trial.call()
    elapsed = time.perf_counter() - start
    return Timing(trial, trial.error(result), elapsed)


def _has_had_enough(timing: Timing, outcome: Race, share: float) -> bool:
    rivals = (other for timings in outcome.timings.values() for other in timings)
    fastest = min(other.estimate for other in rivals if other.trial.m == timing.trial.m)
    return sum(timing.times) >= share and timing.estimate > FAR_BEHIND * fastest


def _take_turn(timings: Sequence[Timing], seconds: float) -> None:
    if not timings:
        return
    settle()
    if timings[0].estimate < NEEDS_NO_WARM_UP:
        burst(timings[0].trial.call, WARM_UP)
    for timing in timings:
        timing.times += burst(timing.trial.call, seconds)
