"""Races that barriers do or do not prevent."""

import itertools
import random

import numpy as np
import pytest
from lang.generated import seeds
from verify.simulator.support import every_chip, findings, marks, only_finding, threads

import terrazzo as tz


@tz.kernel
def exchange(out, distance: int, memory: tz.Const[str | None]):
    me, slots = tz.thread_id(), tz.shared(256, tz.int64)
    slots[me] = me  # write
    if memory is not None:
        tz.barrier(memory=memory)
    out[me] = slots[me ^ distance]  # read


@every_chip
@pytest.mark.parametrize("distance", [1, 128], ids=["within a wave", "between waves"])
def test_a_missing_barrier(chip, distance):
    out = np.zeros(256, int)
    finding = only_finding(chip, exchange[1], out, distance, None)
    assert (marks(finding), threads(finding)) == (("race", "read", "write"), [0, distance])
    for memory in ("all", "shared"):
        assert not findings(chip, exchange[1], out, distance, memory)
        np.testing.assert_array_equal(out, np.arange(256) ^ distance)


def test_a_thread_follows_itself():
    assert not findings("gfx950", exchange[1], np.zeros(256, int), 0, None)


@tz.kernel
def reuse(out, mended: tz.Const[bool]):
    me, slots = tz.thread_id(), tz.shared(256, tz.int32)
    for step in range(3):
        slots[me] = 0  # write
        tz.barrier()
        out[step, me] = slots[255 - me]  # read
        if mended:
            tz.barrier()


def test_overwriting_what_others_read_races_even_with_equal_values():
    out = np.ones((3, 256), np.int32)
    assert marks(only_finding("gfx942", reuse[1], out, False)) == ("race", "write", "read")
    assert not findings("gfx942", reuse[1], out, True)


@tz.kernel
def through_global(scratch, out, memory: tz.Const[str]):
    me = tz.thread_id()
    scratch[me] = me  # write
    tz.barrier(memory=memory)
    out[me] = scratch[255 - me]  # read


def test_a_barrier_for_shared_memory_does_not_order_global_memory():
    tensors = np.zeros((2, 256), int)
    assert marks(only_finding("sm_90", through_global[1], *tensors, "shared")) == ("race", "read", "write")
    assert not findings("sm_90", through_global[1], *tensors, "all")


@tz.kernel
def in_halves(out, late: tz.Const[bool], early: tz.Const[bool]):
    me, slots = tz.thread_id(), tz.shared(256, tz.int64)
    slots[me] = me  # write
    tz.barrier_arrive()
    if late:
        slots[me] = -me  # late
    if early:
        out[me] = slots[255 - me]  # early
    tz.barrier_wait()
    out[me] = slots[255 - me]  # read


@every_chip
def test_what_lies_between_a_barriers_halves_is_not_ordered(chip):
    out = np.zeros(256, int)
    assert marks(only_finding(chip, in_halves[1], out, True, False)) == ("race", "read", "late")
    assert marks(only_finding(chip, in_halves[1], out, False, True)) == ("race", "early", "write")
    assert not findings(chip, in_halves[1], out, False, False)


@tz.kernel
def between_workgroups(x, out, other: int):
    if tz.thread_id() == 0:
        x[tz.program_id(0)] = 1  # write
        if tz.program_id(0) == 0:
            out[0] = x[other]  # read


@pytest.mark.parametrize(("target", "other"), [("gfx950", 1), ("gfx950", 99), ("avx512", 5)])
def test_workgroups_are_not_ordered_whichever_ran_first(target, other):
    x, out = np.zeros(100, int), np.zeros(1, int)
    finding = only_finding(target, between_workgroups[100], x, out, other)
    assert sorted(marks(finding)) == ["race", "read", "write"]
    assert sorted(site.workgroup for site in finding.sites) == [(0, 0, 0), (other, 0, 0)]
    assert not findings(target, between_workgroups[100], x, out, 0)


@tz.kernel
def copy_elements(x, out):
    out[tz.program_id(0)] = x[tz.program_id(0)]


def test_tensors_that_overlap_race_with_each_other():
    memory = np.arange(9)
    assert only_finding("avx2", copy_elements[8], memory[1:], memory[:8]).kind == "race"
    assert not findings("avx2", copy_elements[8], memory, memory)
    assert not findings("avx2", copy_elements[4], memory[0:8:2], memory[1:8:2])


@tz.kernel
def store_scalar(out, copies, spread: int, bumps: tz.Const[bool]):
    out[0] = 7 + tz.thread_id() // spread  # write
    if copies is not None:
        copies[tz.thread_id()] = out[0]
    if bumps:
        out[0] += 1  # bump


def test_threads_may_store_one_value_with_one_operation():
    out, copies = np.zeros(1, int), np.zeros(256, int)
    assert not findings("gfx950", store_scalar[100], out, None, 256, False)
    assert not findings("gfx950", store_scalar[1], out, copies, 256, False)
    assert (copies == 7).all()
    assert marks(only_finding("gfx950", store_scalar[1], out, None, 255, False)) == ("race", "write", "write")
    found = findings("gfx950", store_scalar[1], out, None, 256, True)
    assert {marks(each) for each in found} == {("race", "bump", "write"), ("race", "bump", "bump")}


@tz.kernel
def across_a_cluster(x, out, scope: tz.Const[str], partner: int, split: tz.Const[bool]):
    tz.set_workgroup(32, (1, 2))
    across, down, me = tz.program_id(0), tz.program_id(1), tz.thread_id()
    for step in range(3):
        x[step, across, down, me] = 100 * across + 10 * down + step  # write
        if split:
            tz.barrier_arrive(scope)
            tz.barrier_wait(scope)
        elif down % 2:
            tz.barrier(scope)
        else:
            tz.barrier(scope)
        out[step, across, down, me] = x[step, across, down ^ partner, 31 - me]  # read


@pytest.mark.parametrize("split", [False, True])
def test_a_cluster_barrier_orders_only_its_cluster(split):
    x, out = np.zeros((2, 3, 3, 4, 32), int)
    launch = across_a_cluster[3, 4]
    assert not findings("gfx1250", launch, x, out, "cluster", 1, split)
    np.testing.assert_array_equal(out, x[:, :, [1, 0, 3, 2]])
    assert out[2, 1, 2, 0] == 132
    for scope, partner in (("workgroup", 1), ("cluster", 2)):
        finding = only_finding("gfx1250", launch, x, out, scope, partner, split)
        assert sorted(marks(finding)) == ["race", "read", "write"]


NOTHING, READ, WRITE = range(3)
WORKGROUPS, THREADS = 2, 32


@tz.kernel
def follow_script(memory, script, barriers, sink):
    """Each store's value is new, so that none is excused as a repeat."""
    tz.set_workgroup(THREADS)
    group, me = tz.program_id(0), tz.thread_id()
    for step in range(len(script)):
        action, start, size = [script[step, group, me, n] for n in (0, 1, 2)]
        for width in (1, 4, 16):
            if size == width and action == READ:
                sink[group, me] = tz.sum(memory[tz.lanes(start, width)])
            elif size == width and action == WRITE:
                memory[tz.lanes(start, width)] = 1 + step * 16 + group * 8 + me % 8
        if barriers[step, group]:
            tz.barrier()


def has_race(accesses, barriers):
    for first, second in itertools.combinations(accesses, 2):
        (step, group, thread, action, start, size), (later, *who, other_action, other, other_size) = (
            first,
            second,
        )
        overlap = start < other + other_size and other < start + size
        is_ordered = who == [group, thread] or (who[0] == group and barriers[step:later, group].any())
        if overlap and WRITE in (action, other_action) and not is_ordered:
            return True
    return False


@pytest.mark.parametrize("seed", seeds(2))
def test_random_accesses_race_just_when_a_search_of_all_pairs_says_so(seed):
    chance, verdicts = random.Random(seed), []
    for _ in range(60):
        script = np.zeros((6, WORKGROUPS, THREADS, 3), int)
        barriers = np.array([[chance.random() < 0.6 for _ in range(WORKGROUPS)] for _ in script])
        for _ in range(10):
            where = chance.randrange(6), int(chance.random() < 0.1), chance.randrange(3)
            script[where] = (
                chance.choice([READ, READ, READ, WRITE]),
                chance.randrange(24),
                chance.choice([1, 4, 16]),
            )
        accesses = [(*where, *script[tuple(where)]) for where in np.argwhere(script[..., 0]).tolist()]
        memory, sink = np.zeros(40, np.uint8), np.zeros((WORKGROUPS, THREADS), int)
        found = findings("sm_90", follow_script[WORKGROUPS], memory, script, barriers, sink)
        assert bool(found) == has_race(accesses, barriers), (accesses, barriers)
        verdicts.append(bool(found))
    assert 5 < sum(verdicts) < 55
