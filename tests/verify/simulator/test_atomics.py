"""Atomics: their results, the order that they give, and loops that wait on them."""

import itertools

import numpy as np
import pytest
from lang.generated import seeds
from verify.simulator.support import findings, marks, only_finding

import terrazzo as tz
from terrazzo.verify.simulator import launches


@tz.kernel
def tally(x, counts, highest, tickets):
    n = tz.program_id(0) * tz.target().threads + tz.thread_id()
    tickets[n] = tz.atomic_add(counts, x[n] % 7, 1)
    tz.atomic_max(highest, x[n] % 7, x[n] / 2)


@pytest.mark.parametrize(("target", "workgroups"), [("gfx942", 4), ("neon", 1024)])
def test_atomics_lose_no_update_and_do_not_race(target, workgroups):
    x = np.random.default_rng(0).integers(-1000, 1000, 1024)
    counts, highest, tickets = np.zeros(7, np.int32), np.full(7, -np.inf, np.float32), np.zeros_like(x)
    assert not findings(target, tally[workgroups], x, counts, highest, tickets)
    for bucket in range(7):
        assert sorted(tickets[x % 7 == bucket]) == list(range(counts[bucket]))
        assert highest[bucket] == x[x % 7 == bucket].max() / 2


@tz.kernel
def peek(counter, out, mended: tz.Const[bool]):
    tz.atomic_add(counter, 0, 1)  # atomic
    if mended:
        tz.barrier()
    out[tz.thread_id()] = counter[0]  # read


def test_a_plain_access_races_with_an_atomic():
    counter, out = np.zeros(1, int), np.zeros(256, int)
    assert not findings("sm_90", peek[1], counter, out, True)
    assert (out == 256).all()
    assert marks(only_finding("sm_90", peek[1], counter, out, False)) == ("race", "read", "atomic")


@tz.kernel
def last_one_adds(parts, counter, out, before: tz.Const[str], after: tz.Const[str]):
    group, me, is_last = tz.program_id(0), tz.thread_id(), tz.shared(1, tz.bool_)
    parts[group, me] = group + me  # write
    tz.barrier(memory=before)
    if me == 0:
        is_last[0] = tz.atomic_add(counter, 0, 1) == tz.num_programs(0) - 1
    tz.barrier(memory=after)
    if is_last[0]:
        total = 0
        for other in range(tz.num_programs(0)):
            total += parts[other, me]  # read
        out[me] = total
        if me == 0:
            counter[0] = 0


@pytest.mark.parametrize("workgroups", [3, 70])
def test_the_last_workgroup_to_count_may_read_the_others_parts(workgroups):
    parts, counter, out = np.zeros((workgroups, 256), int), np.zeros(1, int), np.zeros(256, int)
    launch = last_one_adds[workgroups]
    assert not findings("gfx950", launch, parts, counter, out, "all", "all")
    np.testing.assert_array_equal(out, sum(range(workgroups)) + workgroups * np.arange(256))
    for memories in (("shared", "all"), ("all", "shared")):
        assert marks(only_finding("gfx950", launch, parts, counter, out, *memories)) == (
            "race",
            "read",
            "write",
        )


@tz.kernel
def without_looking(x, counter, out):
    x[tz.program_id(0)] = 1  # write
    tz.atomic_add(counter, 0, 1)
    if tz.program_id(0) == 1:
        out[0] = x[0]  # read


def test_an_atomic_whose_result_is_ignored_acquires_nothing():
    finding = only_finding("avx2", without_looking[2], np.zeros(2, int), *np.zeros((2, 1), int))
    assert marks(finding) == ("race", "read", "write")


@tz.kernel
def chain(flags, sums, step: int, too_soon: tz.Const[bool]):
    """Each workgroup waits for its neighbour's sums."""
    group, me = tz.program_id(0), tz.thread_id()
    neighbour, total = group + step, me
    if 0 <= neighbour < len(flags):
        if me == 0:
            while tz.atomic_add(flags, neighbour, 0) == 0:  # spin
                pass
        tz.barrier()
        total += sums[neighbour, me]  # read
    if not too_soon:
        sums[group, me] = total
    tz.barrier()
    if me == 0:
        tz.atomic_exchange(flags, group, 1)
    if too_soon:
        sums[group, me] = total  # write


@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize(("target", "size"), [("gfx1250", 256), ("amx", 1)])
def test_a_workgroup_may_spin_on_anothers_flag(target, size, step):
    sums = np.zeros((40, size), int)
    assert not findings(target, chain[40], np.zeros(40, int), sums, step, False)
    np.testing.assert_array_equal(sums[::-step], np.outer(range(1, 41), range(size)))
    finding = only_finding(target, chain[4], np.zeros(4, int), sums, step, True)
    assert sorted(marks(finding)) == ["race", "read", "write"]


def test_waiting_for_a_workgroup_that_has_not_started(monkeypatch):
    monkeypatch.setattr(launches, "POLLING_BATCH_THREADS", 512)
    sums = np.zeros((5, 256), int)
    assert not findings("gfx950", chain[5], np.zeros(5, int), sums, -1, False)
    finding = only_finding("gfx950", chain[5], np.zeros(5, int), sums, 1, False)
    assert marks(finding) == ("endless-loop", "spin")
    assert "only 2 of the 5 run at once" in finding.message


@tz.kernel
def count_under_lock(lock, count, out, locks: int):
    tz.set_workgroup(32)
    mine = tz.thread_id() % locks
    while tz.atomic_compare_exchange(lock, mine, 0, 1) != 0:
        pass
    count[0] += 1  # bump
    tz.atomic_exchange(lock, mine, 0)
    out[tz.program_id(0), tz.thread_id()] = tz.wave_shuffle(tz.thread_id(), 31 - tz.thread_id())


def test_a_lock_orders_those_who_take_it():
    lock, count, out = np.zeros(2, np.int32), np.zeros(1, int), np.zeros((2, 32), int)
    assert not findings("sm_90", count_under_lock[2], lock, count, out, 1)
    assert count[0] == 64 and (out == 31 - np.arange(32)).all()
    assert marks(only_finding("sm_90", count_under_lock[2], lock, count, out, 2)) == ("race", "bump", "bump")


@tz.kernel
def spin_on_plain_flag(flag):
    if tz.program_id(0) == 0:
        while flag[0] == 0:  # read
            pass
    else:
        flag[0] = 1  # write


def test_a_flag_that_is_not_atomic_is_a_race():
    found = findings("avx2", spin_on_plain_flag[2], np.zeros(1, int))
    assert [marks(each) for each in found] == [("race", "write", "read")]


@tz.kernel
def count_polls(words):
    if tz.program_id(0) == 0:
        while tz.atomic_add(words, 0, 0) == 0:
            tz.atomic_add(words, 1, 1)
    else:
        tz.atomic_exchange(words, 0, 1)


def test_a_polling_loop_that_writes_still_gives_way():
    words = np.zeros(2, int)
    assert not findings("avx2", count_polls[2], words)
    assert words[0] == 1 and 0 < words[1] < 100


STEPS, WORKGROUPS, ACTORS = 8, 3, 2
NOTHING, WRITE, RELEASE, ACQUIRE = range(4)
NO_BARRIER, FOR_SHARED, FOR_ALL = range(3)


@tz.kernel
def follow_script(script, barriers, words, x, sink):
    tz.set_workgroup(32)
    group, me = tz.program_id(0), tz.thread_id()
    for step in range(STEPS):
        if me < ACTORS:
            action, word = script[step, group, me, 0], script[step, group, me, 1]
            if action == WRITE:
                x[0] = step + 1
            elif action == RELEASE:
                tz.atomic_add(words, word, 1)
            elif action == ACQUIRE:
                sink[group, me] = tz.atomic_add(words, word, 1)
        if barriers[step, group] == FOR_SHARED:
            tz.barrier(memory="shared")
        elif barriers[step, group] == FOR_ALL:
            tz.barrier()


def news_reaches_second_writer(script, barriers):
    """Follows who has heard of the first write, forwards, in the order in which the simulator runs."""
    informed_threads, informed_words = set(), set()
    for step, action in itertools.product(range(STEPS), (WRITE, RELEASE, ACQUIRE)):
        for thread in map(tuple, np.argwhere(script[step, ..., 0] == action).tolist()):
            word = script[step][thread][1]
            if action == WRITE and informed_threads:
                return thread in informed_threads
            if action == WRITE or (action == ACQUIRE and word in informed_words):
                informed_threads.add(thread)
            if action != WRITE and thread in informed_threads:
                informed_words.add(word)
        if action == ACQUIRE:
            meeting = {group for group, _ in informed_threads if barriers[step, group] == FOR_ALL}
            informed_threads.update(itertools.product(meeting, range(ACTORS)))


@pytest.mark.parametrize("seed", seeds(1))
def test_random_chains_of_atomics_and_barriers(seed):
    rng, verdicts = np.random.default_rng(seed), []
    for _ in range(60):
        shape = STEPS, WORKGROUPS, ACTORS
        script = np.stack([rng.choice([NOTHING, RELEASE, ACQUIRE], shape), rng.integers(0, 5, shape)], axis=3)
        for step in (rng.integers(0, 3), rng.integers(4, STEPS)):
            script[step, rng.integers(WORKGROUPS), rng.integers(ACTORS), 0] = WRITE
        barriers, sink = rng.integers(0, 3, shape[:2]), np.zeros(shape[1:], int)
        found = findings("sm_90", follow_script[WORKGROUPS], script, barriers, *np.zeros((2, 5), int), sink)
        verdicts.append(not found)
        assert verdicts[-1] == news_reaches_second_writer(script, barriers), (script, barriers)
    assert 5 < sum(verdicts) < 55
