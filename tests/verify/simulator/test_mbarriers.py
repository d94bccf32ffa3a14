"""Findings in kernels with roles, mbarriers and TMA. One kernel makes the mistake that it is told to."""

import numpy as np
import pytest
from verify.simulator.support import aligned, findings, marks

import terrazzo as tz

NONE, EARLY_RELEASE, NO_RELEASE, ONE_MORE, LATE_LOAD, NO_AWAIT, NO_BARRIER, ODD_COLUMN, ONE_LANE = range(9)


@tz.function
def produce(ring, source, mistake):
    for step in range(4 + (mistake == ONE_MORE)):
        (buffer,) = ring.acquire()  # acquire
        full = ring.barrier
        if mistake == LATE_LOAD:
            ring.commit()
        source.load(buffer, (16 * step, (mistake == ODD_COLUMN) + 0), full)  # load
        if mistake != LATE_LOAD:
            ring.commit()


@tz.function
def consume(ring, out, sums, mistake):
    me, staged, passed = tz.thread_id(), tz.swizzled_shared((16, 8), tz.int32), tz.shared(64, tz.int32)
    for step in range(4):
        (buffer,) = ring.wait()  # wait
        if mistake == EARLY_RELEASE:
            ring.release()
        value = buffer[me // 4, me % 4]  # read
        if mistake not in (EARLY_RELEASE, NO_RELEASE) and (mistake != ONE_LANE or me == 0):
            ring.release()  # release
        if mistake != NO_AWAIT:
            tz.await_stores()
        staged[me // 4, me % 4], staged[me // 4, me % 4 + 4] = value, -value  # stage
        out.store((tz.program_id(0), 16 * step, 0), staged)  # store
    passed[me] = me  # pass
    if mistake != NO_BARRIER:
        tz.barrier()
    sums[tz.program_id(0), me] = passed[63 - me]  # take


@tz.kernel
def relay(x, out, sums, mistake: int):
    tz.set_workgroup(128, cluster=(2,))
    source = tz.TensorMap(x, (16, 8), multicast=0)
    ring = tz.Ring(source, stages=2)
    tz.run_roles(
        tz.Role(produce, ring, source, mistake, threads=32),
        tz.Role(consume, ring, tz.TensorMap(out, (16, 8)), sums, mistake, threads=64),
    )


def run(mistake):
    x = aligned(np.random.default_rng(0).integers(-99, 99, (64, 8), np.int32))
    out, sums = aligned(np.zeros((2, 64, 8), np.int32)), np.zeros((2, 64), np.int32)
    return [marks(each) for each in findings("sm_90", relay[2], x, out, sums, mistake)], x, out, sums


def test_the_mended_kernel_has_no_findings():
    found, x, out, sums = run(NONE)
    assert found == []
    np.testing.assert_array_equal(out, [np.hstack([x[:, :4], -x[:, :4]])] * 2)
    np.testing.assert_array_equal(sums, [np.arange(64)[::-1]] * 2)


@pytest.mark.parametrize(
    ("mistake", "finding"),
    [
        (EARLY_RELEASE, ("race", "load", "read")),
        (NO_RELEASE, ("deadlock", "acquire", "wait")),
        (ONE_MORE, ("copy-in-flight", "load")),
        (LATE_LOAD, ("copy-in-flight", "read", "load")),
        (NO_AWAIT, ("copy-in-flight", "stage", "store")),
        (NO_BARRIER, ("race", "take", "pass")),
        (ODD_COLUMN, ("misaligned", "load")),
        (ONE_LANE, ("divergent-wave", "release", "release")),
    ],
)
def test_a_mistake_is_found_at_its_lines(mistake, finding):
    assert finding in run(mistake)[0]


@tz.function
def signal(ready, seen):
    ready.arrive()
    seen.wait(0)
    ready.arrive()  # arrive


@tz.function
def listen(ready, seen, is_honest):
    if not is_honest:
        seen.arrive()
    ready.wait(0)  # listen
    if is_honest:
        seen.arrive()


@tz.kernel
def handshake(is_honest: bool):
    tz.set_workgroup(64)
    barriers = tz.mbarriers(2, arrivals=1)
    ready, seen = barriers[0], barriers[1]
    tz.run_roles(
        tz.Role(signal, ready, seen, threads=32), tz.Role(listen, ready, seen, is_honest, threads=32)
    )


def test_a_phase_that_may_pass_unseen_is_found_though_it_was_seen():
    assert findings("sm_90", handshake[1], True) == []
    assert ("phase", "arrive", "listen") in map(marks, findings("sm_90", handshake[1], False))
