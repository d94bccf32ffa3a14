from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from runtime.streams.random_programs import Runner, expected, has_race, ordered_program, without_a_wait

import terrazzo as tz


def is_right(seed, length=150):
    runner, steps = Runner(), ordered_program(seed, length)
    runner.queue(steps)
    return np.array_equal(runner.results(), expected(steps))


def test_ordered_programs_from_four_threads_with_random_delays():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(16)))


def test_the_checker_finds_no_fault_in_them():
    with tz.check_streams(), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(4)))


def test_the_checker_reports_just_the_missing_waits_that_matter():
    verdicts = []
    for seed in range(60):
        runner, steps = Runner(), without_a_wait(ordered_program(seed, 20), seed)
        verdicts.append(has_race(steps))
        with pytest.raises(tz.RaceError) if verdicts[-1] else nullcontext(), tz.check_streams():
            runner.queue(steps)
    assert 10 < sum(verdicts) < 50


@pytest.mark.parametrize("seed", range(3))
def test_as_graphs(seed):
    runner, steps = Runner(), ordered_program(seed, 80)
    with tz.Graph().record() as graph:
        runner.queue(steps)
    graph.replay()
    with runner.streams[1]:
        graph.replay()
    assert np.array_equal(runner.results(), expected(steps, times=3))


@pytest.mark.parametrize("device", [tz.simulate, tz.emulate])
def test_on_a_simulated_or_emulated_gpu(device):
    if device is tz.emulate:
        pytest.importorskip("ziglang")
    with device("gfx950"), tz.check_streams():
        assert is_right(0, length=30)
