"""Divergence, barriers, fences and copies: what is ordered runs, and what is not is reported."""

import numpy as np
import pytest
from verify.nvidia.support import fault, run

OWN = "mov.u32 %r1, tile; mad.lo.u32 %r2, %t, 16, %r1; mad.wide.u32 %at, %t, 4, %x0;"


def exchange(distance, between):
    """Each thread stores its number, and then reads that of the thread `distance` away."""
    return f"""{OWN} xor.b32 %r3, %t, {distance}; mad.lo.u32 %r3, %r3, 16, %r1;
        st.shared.b32 [%r2], %t;
        {between}
        ld.shared.b32 %r4, [%r3];
        st.global.b32 [%at], %r4;"""


@pytest.mark.parametrize(
    ("distance", "between"),
    [
        (32, "bar.sync 0;"),
        (32, "shr.u32 %r5, %t, 6; bar.sync %r5, 64;"),
        (32, "setp.lt.u32 %p0, %t, 7; @%p0 bra few; barrier.sync 3; bra on; few: barrier.sync 3; on:"),
        (1, "bar.warp.sync -1;"),
        (1, "and.b32 %r5, %t, 1; setp.eq.u32 %p0, %r5, 0; @%p0 bar.warp.sync -1; @!%p0 bar.warp.sync -1;"),
    ],
)
def test_a_barrier_orders_those_that_take_part(distance, between):
    out = np.zeros(128, np.int32)
    run(exchange(distance, between), out, threads=128)
    np.testing.assert_array_equal(out, np.arange(128) ^ distance)


@pytest.mark.parametrize(
    ("distance", "between", "remedy"),
    [
        (32, "", "a barrier"),
        (32, "bar.warp.sync -1;", "a barrier"),
        (32, "membar.gl;", "a barrier"),
        (64, "shr.u32 %r5, %t, 6; bar.sync %r5, 64;", "a barrier"),
        (1, "", "bar.warp.sync"),
    ],
)
def test_a_missing_barrier_is_a_race(distance, between, remedy):
    out = np.zeros(128, np.int32)
    error = fault(exchange(distance, between), out, threads=128)
    assert error.kind == "shared race" and f"they need {remedy}" in str(error)
    assert {error.address, error.earlier_address} == {11, 13}
    run(exchange(distance, between), out, threads=128, races=False)


def test_an_arrival_releases_but_does_not_acquire():
    def body(writer, reader):
        return f"""setp.lt.u32 %p0, %t, 32; @%p0 st.shared.b32 [tile], 5; @%p0 bar.{writer} 1, 64;
            @!%p0 bar.{reader} 1, 64; @!%p0 ld.shared.b32 %r0, [tile]; @!%p0 st.global.b32 [%x0], %r0;"""

    out = np.zeros(1, np.int32)
    run(body("arrive", "sync"), out, threads=64)
    assert out[0] == 5 and fault(body("sync", "arrive"), out, threads=64).kind == "shared race"


def test_a_barrier_counts_votes_and_does_not_wait_for_threads_that_have_exited():
    out = np.zeros(1, np.int32)
    body = """setp.ge.u32 %p0, %t, 70; @%p0 exit; setp.ge.u32 %p1, %t, 20; bar.red.popc.u32 %r0, 0, %p1;
        bar.red.and.pred %p2, 0, !%p0; @%p2 st.global.b32 [%x0], %r0;"""
    run(body, out, threads=128)
    assert out[0] == 50


def test_neighbouring_bytes_and_equal_values_do_not_race():
    run("mov.u32 %r1, tile; add.u32 %r1, %r1, %t; st.shared.b8 [%r1], %t;", threads=64)
    run("st.shared.b32 [tile], 7;", threads=64)
    assert fault("st.shared.b32 [tile], %t;").kind == "shared race"


COPIES = f"""{OWN} mad.wide.u32 %d0, %t, 16, %x1;
    cp.async.cg.shared.global [%r2], [%d0], 16, 6; cp.async.commit_group;
    cp.async.ca.shared.global [%r2+2048], [%d0], 8; cp.async.commit_group;"""


def test_a_copy_fills_with_zeros_and_needs_its_wait():
    out, source = np.zeros(64, np.uint32), np.random.default_rng(0).integers(0, 1 << 32, (64, 4), np.uint32)
    read = "ld.shared.b32 %r0, [%r2+4]; st.global.b32 [%at], %r0;"
    run(f"{COPIES} cp.async.wait_group 1; {read}", out, source, threads=64)
    np.testing.assert_array_equal(out, source[:, 1] & 0xFFFF)
    error = fault(f"{COPIES} cp.async.wait_group 2; bar.sync 0; {read}", out, source, threads=64)
    assert error.kind == "missing wait" and "it needs cp.async.wait_group 1" in str(error)
    assert error.earlier_instruction.startswith("cp.async.cg")
    swapped = f"{COPIES} bar.sync 0; cp.async.wait_all; ld.shared.b32 %r0, [tile];"
    assert fault(swapped, out, source, threads=64).kind == "shared race"


def locked(acquire, release):
    return f"""spin: atom{acquire}.global.cas.b32 %r0, [%x0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.global.b32 %r1, [%x1]; add.u32 %r1, %r1, 1; st.global.b32 [%x1], %r1;
        {release}"""


@pytest.mark.parametrize(
    "release",
    ["st.release.gpu.global.b32 [%x0], 0;", "fence.acq_rel.gpu; atom.global.exch.b32 %r0, [%x0], 0;"],
)
def test_every_lane_gets_a_spin_lock_in_turn(release):
    lock, count = np.zeros(1, np.int32), np.zeros(1, np.int32)
    run(locked(".acquire", release), lock, count, threads=64, grid=3)
    assert count[0] == 192


@pytest.mark.parametrize(
    ("acquire", "release"),
    [
        ("", "st.release.gpu.global.b32 [%x0], 0;"),
        (".acquire", "st.relaxed.gpu.global.b32 [%x0], 0;"),
        (".acquire", "membar.cta; st.volatile.global.b32 [%x0], 0;"),
        (".acquire.cta", "st.release.cta.global.b32 [%x0], 0;"),
    ],
)
def test_a_lock_without_its_order_or_its_scope_is_a_race(acquire, release):
    error = fault(locked(acquire, release), np.zeros(1, np.int32), np.zeros(1, np.int32), threads=1, grid=2)
    assert error.kind == "global race" and "CTA (0, 0, 0)" in str(error) and "CTA (1, 0, 0)" in str(error)


def test_a_cta_may_poll_for_a_later_one():
    body = """setp.eq.u32 %p0, %c, 1; @%p0 st.volatile.global.b32 [%x0], 9;
        spin: ld.volatile.global.b32 %r0, [%x0]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;
        red.global.add.u32 [%x0+4], %r0;"""
    words = np.zeros(2, np.int32)
    run(body, words, threads=1, grid=2)
    assert words[1] == 18


def test_views_of_one_array_race_with_each_other():
    x = np.zeros(40, np.int32)
    error = fault("ld.global.b32 %r0, [%x0+32]; st.global.b32 [%x1], %c;", x[:20], x[8:], threads=1, grid=2)
    assert error.kind == "global race"


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("shr.u32 %r0, %t, 5; bar.sync %r0;", "deadlock", "warps 0, 1 at line 10"),
        ("setp.eq.u32 %p0, %t, 0; @%p0 bar.warp.sync -1;\nbar.sync 0;", "deadlock", "0 at line 10 and 11"),
        ("and.b32 %r0, %t, 32; add.u32 %r0, %r0, 64; bar.sync 0, %r0;", "barrier", "expects 96 threads"),
        ("bar.sync 0, 48;", "barrier", "48 threads"),
        ("bar.sync 16;", "barrier", "no barrier 16"),
        ("bar.sync 0; again: bra again;", "endless loop", "max_instructions"),
        ("vote.sync.any.pred %p0, %p1, 1;", "divergence", "own member mask"),
        (
            "setp.eq.u32 %p0, %t, 3; @%p0 exit; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t;",
            "divergence",
            "3",
        ),
        ("ld.global.b32 %r0, [%x0+64];", "wild address", "offset 64 in args[0], of 64 bytes"),
        ("st.b32 [%x0], 1; bar.sync 0; ld.global.nc.b32 %r0, [%x0];", "global race", "noncoherent"),
        ("st.b32 [0], 1;", "wild address", "far from every buffer"),
        ("st.param.b32 [x0], 1;", "wild address", "x0, which is read-only"),
        ("ld.shared.b32 %r0, [tile+4096];", "wild address", "from 0x400 to 0x1400"),
        (".local .b32 own; ld.local.b32 %r0, [own+16];", "wild address", "local memory"),
        ("ld.shared.v2.b32 {%r0, %r1}, [tile+4];", "misaligned address", "no multiple of 8"),
    ],
)
def test_faults(body, kind, message):
    error = fault(body, np.zeros(16, np.int32), threads=64, max_instructions=10_000)
    assert error.kind == kind and message in str(error)
