from itertools import groupby

import pytest

from terrazzo.bench import timing
from terrazzo.bench.timing import Trial


class Clock:
    """Stands in for the `time` module. Other threads spin until `busy_until`."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.calls = []

    def perf_counter(self):
        return self.now

    def process_time(self):
        return min(self.now, self.busy_until)

    def sleep(self, seconds):
        self.now += seconds

    def trial(self, name, seconds, first_call=None, spins=0.0):
        def call():
            is_first = all(caller != name for caller, _ in self.calls)
            self.calls.append((name, self.now < self.busy_until))
            self.now += first_call if first_call and is_first else seconds
            if spins:
                self.busy_until = self.now + spins

        return [Trial(1, call, lambda result: 0.0, nbytes=1, flops=1)]


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_contenders_take_turns(clock):
    timing.race({"a": clock.trial("a", 0.001), "b": clock.trial("b", 0.002)}, 0.1, may_fail=())
    assert [name for name, _ in groupby(name for name, _ in clock.calls)] == ["a", "b"] * (1 + timing.ROUNDS)


def test_nobody_is_timed_while_another_pool_spins(clock):
    timing.race(
        {"quiet": clock.trial("quiet", 0.001), "spins": clock.trial("spins", 0.001, spins=0.1)}, 0.1, ()
    )
    assert ("quiet", True) not in clock.calls


def test_a_pool_that_never_rests_does_not_hang_the_run(clock):
    clock.busy_until = float("inf")
    timing.settle()
    assert clock.now == pytest.approx(timing.LONGEST_SETTLE, abs=2 * timing.QUIET_SPELL)


def test_only_a_contender_far_behind_gets_few_calls(clock):
    trials = {
        "compiles": clock.trial("compiles", 0.2, first_call=5.0),
        "close": clock.trial("close", 0.3),
        "slow": clock.trial("slow", 3.0),
    }
    timings = timing.race(trials, 0.1, may_fail=()).timings
    assert timings["compiles"][0].times == pytest.approx([0.2] * timing.ROUNDS)
    assert len(timings["close"][0].times) == timing.ROUNDS
    assert len(timings["slow"][0].times) == 1
