"""Threads that part ways: what they compute, the meetings that they miss, and loops without end."""

import random

import numpy as np
import pytest
from verify.simulator.support import every_chip, findings, marks, only_finding, threads

import terrazzo as tz


def wander(n):
    total = n % 5
    for outer in range(n % 7):
        if (n + outer) % 11 == 0:
            return -total
        inner = n
        while inner > 1:
            inner = inner // 2 if inner % 3 else inner - 1
            if inner % 4 == 1:
                continue
            if inner == outer + 5:
                break
            total += inner
        else:
            total ^= outer
            if total % 13 == 0:
                break
    return total


compiled_wander = tz.function(wander)


@tz.kernel
def wander_each(x, out):
    n = tz.program_id(0) * tz.target().threads + tz.thread_id()
    if n >= len(x):
        return
    out[n] = compiled_wander(x[n])
    tz.barrier()


@pytest.mark.parametrize(("target", "size"), [("gfx950", 256), ("neon", 1)])
def test_each_thread_takes_its_own_path(target, size):
    x = np.array(random.Random(0).sample(range(-50, 5000), 700))
    out = np.zeros_like(x)
    assert not findings(target, wander_each[tz.cdiv(700, size)], x, out)
    assert out.tolist() == [wander(n) for n in x.tolist()]


@tz.kernel
def meet(case: tz.Const[str], count: int):
    me = tz.thread_id()
    if case == "some skip it" and me < count:
        tz.barrier()  # barrier
    elif case == "some reach another":
        if me < count:
            tz.barrier()  # barrier
        else:
            tz.barrier()
    elif case == "some loop longer":
        for _ in range(2 if me < count else 1):
            tz.barrier()  # barrier
    elif case == "on different passes":
        for step in range(2):
            if step == (me >= count):
                tz.barrier()  # barrier
    elif case == "some do not arrive":
        if me < count:
            tz.barrier_arrive()  # barrier
        tz.barrier_wait()


@pytest.mark.parametrize(
    "case",
    ["some skip it", "some reach another", "some loop longer", "on different passes", "some do not arrive"],
)
def test_divergent_barriers(case):
    finding = only_finding("gfx942", meet[2], case, 64)
    assert (marks(finding), threads(finding)) == (("divergent-barrier", "barrier", "barrier"), [0, 64])
    assert "only 64 of a workgroup's 256 threads" in finding.message
    assert not findings("gfx942", meet[2], case, 256)


@tz.kernel
def halves(arrivals: int, waits: int):
    for _ in range(arrivals):
        tz.barrier_arrive()  # arrive
    for _ in range(waits):
        tz.barrier_wait()  # wait


def test_a_barriers_halves_take_turns():
    assert marks(only_finding("gfx1250", halves[1], 2, 2)) == ("divergent-barrier", "arrive")
    assert marks(only_finding("gfx1250", halves[1], 1, 2)) == ("divergent-barrier", "wait")
    assert not findings("gfx1250", halves[1], 1, 1)


@tz.kernel
def part_of_a_cluster(count: int):
    tz.set_workgroup(32, (4,))
    if tz.program_id(0) < count:
        tz.barrier("cluster")  # barrier


def test_a_cluster_barrier_needs_each_workgroup():
    finding = only_finding("gfx1250", part_of_a_cluster[8], 6)
    assert (marks(finding), finding.sites[0].workgroup) == (("divergent-barrier", "barrier"), (4, 0, 0))
    assert not findings("gfx1250", part_of_a_cluster[8], 4)


@tz.kernel
def multiply_ones(out, count: int):
    atom = tz.target().matrix_atom(tz.float16)
    if tz.thread_id() < count:
        ones = [tz.splat(1, lanes, dtype) for dtype, lanes in atom.operands]
        out[tz.thread_id()] = atom(*ones)[0] - atom.shape[2]  # atom


@every_chip
def test_a_matrix_atom_needs_its_whole_wave(chip):
    out = np.zeros(256, np.float32)
    finding = only_finding(chip, multiply_ones[1], out, 72)
    assert (marks(finding), finding.sites[1].thread) == (("divergent-wave", "atom", "atom"), 72)
    assert not findings(chip, multiply_ones[1], out, 128)
    assert out.tolist() == [1] * 128 + [0] * 128


@tz.kernel
def swap_lanes(out, count: int):
    if tz.thread_id() < count:
        out[tz.thread_id()] = tz.wave_shuffle(tz.thread_id(), tz.lane_id() ^ 1)  # shuffle


@every_chip
def test_a_shuffle_needs_its_source_and_on_nvidia_the_whole_wave(chip):
    out = np.zeros(256, int)
    finding = only_finding(chip, swap_lanes[1], out, 5)
    assert (marks(finding), finding.sites[1].thread) == (("divergent-wave", "shuffle", "shuffle"), 5)
    assert len(findings(chip, swap_lanes[1], out, 6)) == chip.startswith("sm_")
    assert not findings(chip, swap_lanes[1], out, 64)
    np.testing.assert_array_equal(out[:64], np.arange(64) ^ 1)


@tz.kernel
def count_to(out, step: int):
    n = 0
    while n != 1000 + (tz.thread_id() == 9):  # loop
        n += step
    tz.barrier()
    out[tz.thread_id()] = n


def test_endless_loops():
    out = np.zeros(256, int)
    finding = only_finding("sm_90", count_to[1], out, 2, step_limit=20_000)
    assert (marks(finding), threads(finding)) == (("endless-loop", "loop"), [9])
    assert "after 20,000 steps" in finding.message
    assert "without changing anything" in only_finding("sm_90", count_to[1], out, 0).message
    assert not findings("sm_90", count_to[1], out, 1, step_limit=20_000)
