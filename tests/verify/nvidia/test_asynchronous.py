"""mbarriers, bulk copies, clusters, registers and tensor memory: their results, and their faults."""

import ml_dtypes
import numpy as np
import pytest
from verify.nvidia.support import aligned, fault, kernel, run

import terrazzo as tz
from terrazzo.verify.emulation.launches import aligned_zeros

BARRIER, COMPLETES = "tile+4088", "mbarrier::complete_tx::bytes"
FIRST = "setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 32; mov.u32 %r1, tile; mad.lo.u32 %r2, %t, 4, %r1;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
ARRIVE = f"mbarrier.arrive.shared.b64 _, [{BARRIER}];"
FENCE = "fence.proxy.async;"
STORED = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def start(arrivals=1, sync="bar.sync 0;"):
    return f"{FIRST} @%p0 mbarrier.init.shared.b64 [{BARRIER}], {arrivals}; {sync}"


def wait(parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p9, [{BARRIER}], {parity}; @!%p9 bra again; }}"


def expect(size):
    return f"@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {size};"


def numbers(*shape, dtype=np.int32):
    return aligned(np.random.default_rng(0).integers(-99, 99, shape).astype(dtype))


def by_warp(first, second):
    return f"@!%p1 bra second; {first} exit; second: {second}"


OUTPUT = "mad.lo.u32 %r9, %c, 32, %laneid; mad.wide.u32 %at, %r9, 4, %x0; st.b32 [%at], %r3;"


def test_an_mbarrier_hands_data_from_warp_to_warp():
    def body(middle):
        reads = f"{middle} ld.shared.b32 %r3, [%r2+128]; {OUTPUT}"
        return start(32) + by_warp(reads, f"st.shared.b32 [%r2], %t; {ARRIVE}")

    run(body(wait()), out := numbers(32), threads=64)
    assert out.tolist() == list(range(32, 64))
    assert fault(body(wait(1)), out, threads=64).kind in ("shared race", "phase overrun")


def test_tokens_counts_and_dropped_arrivals():
    body = f"""{start(3)} @!%p0 exit; mbarrier.arrive.shared.b64 %d1, [{BARRIER}], 2;
    mbarrier.test_wait.shared.b64 %p2, [{BARRIER}], %d1; mbarrier.arrive_drop.shared.b64 _, [{BARRIER}];
    mbarrier.test_wait.shared.b64 %p3, [{BARRIER}], %d1; mbarrier.arrive.shared.b64 %d1, [{BARRIER}], 2;
    mbarrier.test_wait.shared.b64 %p4, [{BARRIER}], %d1;
    selp.b32 %r3, 1, 0, %p2; selp.b32 %r4, 1, 0, %p3; selp.b32 %r5, 1, 0, %p4;
    st.v4.b32 [%x0], {{%r3, %r4, %r5, 9}};"""
    run(body, out := numbers(4))
    assert out.tolist() == [0, 1, 1, 9]


ONCE = f"elect.sync _|%p2, -1; @%p2 {ARRIVE}"


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (
            start() + by_warp(wait(), f"{ONCE} {wait()} {ONCE}"),
            "phase overrun: this completes a phase while warp 0",
        ),
        (start() + by_warp(ONCE, ONCE), "phase overrun: it may count towards phase 1"),
        (
            start() + by_warp(f"{ONCE} {wait()} {ONCE}", wait(1)),
            "phase overrun: the wait for phase 1 may pass",
        ),
        (start() + wait(), "deadlock.* phase 0 of the mbarrier at shared byte 0xff8, which lacks 1 arrivals"),
        (start(sync="") + by_warp("", ONCE), "shared race: nothing orders this after the mbarrier's init"),
        (start() + f"@%p0 mbarrier.arrive.shared.b64 _, [{BARRIER}], 2;", "mbarrier: .* out of range, to -1"),
        (start() + f"@%p0 st.shared.b64 [{BARRIER}], 7; {ONCE}", "mbarrier: there is no mbarrier at 0x13f8"),
        (start() + f"@%p0 mbarrier.inval.shared.b64 [{BARRIER}]; {ONCE}", "mbarrier: there is no mbarrier"),
        (start(0), "mbarrier: its count is 0"),
        ("mbarrier.init.shared.b64 [tile+4], 1;", "misaligned address"),
        (
            f"{FIRST} mad.lo.u32 %r3, %t, 24, %r1; "
            + "".join(f"mbarrier.init.shared.b64 [%r3+{at}], 1;" for at in (0, 8, 16)),
            "over 128",
        ),
    ],
)
def test_a_misused_mbarrier_is_reported(body, report):
    with pytest.raises(tz.verify.EmulationError, match=report):
        run(body, threads=64)


@pytest.mark.parametrize("granule", [0, 1, 17, 31, 32])
@pytest.mark.parametrize("copier", [0, 1])
def test_a_copy_races_with_a_read_of_any_one_of_its_granules(granule, copier):
    """The first copy gives 33 granules one history, and the second overwrites all but the last."""

    def copy(size):
        source = f"[tile], [%x0], {size}, [{BARRIER}];"
        return f"{expect(size)} @%p0 cp.async.bulk.shared::cta.global.{COMPLETES} {source}"

    read, rest = f"ld.shared.b32 %r3, [tile+{16 * granule}];", f"{copy(512)} {wait(1)}"
    body = f"{start()} {copy(528)} {wait()} bar.sync 0; setp.eq.u32 %p0, %t, {32 * copier};"
    body += by_warp(read, rest) if copier else by_warp(rest, read)
    if granule == 32:
        run(body, source := numbers(132), threads=64)
        assert np.array_equal(source, numbers(132))
    else:
        assert f"shared byte {16 * granule:#x}" in str(fault(body, numbers(132), threads=64))


def test_an_arrival_can_follow_cp_async():
    def body(arrival):
        copies = f"mad.wide.u32 %at, %laneid, 4, %x1; cp.async.ca.shared.global [%r2], [%at], 4; {arrival}"
        return start(32) + by_warp(f"{wait()} ld.shared.b32 %r3, [%r2+128]; {OUTPUT}", copies)

    out, x = aligned_zeros(128).view(np.int32), numbers(32)
    run(body(f"cp.async.mbarrier.arrive.noinc.shared.b64 [{BARRIER}];"), out, x, threads=64)
    np.testing.assert_array_equal(out, x)
    run(body(f"cp.async.mbarrier.arrive.shared.b64 [{BARRIER}]; {ARRIVE}"), out, x, threads=64)
    assert "cp.async.wait_group" in str(fault(body(ARRIVE), out, x, threads=64))


def with_map(body, tensor_map, *arrays, target="sm_90a", grid=1, **options):
    """The body finds the map's address in %d0."""
    text = kernel(f"mov.u64 %d0, map; cvta.param.u64 %d0, %d0; {body}", len(arrays), target).decode()
    text = text.replace("kernel(", f"kernel(.param .align 64 .b8 map[128]{', ' * bool(arrays)}")
    return tz.verify.run_ptx(text.encode(), None, grid, 32, [tensor_map, *arrays], **options)


def load_box(corner, size, mode="2d", at=0):
    """Loads a box, and copies the shared bytes out as they are."""
    return f"""{start()} {expect(size)}
    @%p0 cp.async.bulk.tensor.{mode}.shared::cluster.global.{COMPLETES}
        [tile+{at}], [%d0, {{{corner}}}], [{BARRIER}];
    {wait()} @%p0 cp.async.bulk.global.shared::cta.bulk_group [%x0], [tile+{at}], {size}; {STORED}"""


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_box_is_swizzled_and_filled_outside_its_tensor(swizzle, fill):
    x, width = numbers(3, 7, 24, dtype=np.float16)[..., :19], (swizzle or 48) // 2
    out = aligned_zeros(16 * width * 2).view(np.float16)
    made = tz.verify.tensor_map(x, (2, 8, width), swizzle=swizzle, fill_nan=fill != 0)
    with_map(load_box("8, -2, 2", out.nbytes, "3d"), made, out)
    expected = np.pad(x, ((0, 1), (2, 0), (0, 64)), constant_values=fill)[2:, :8, 8 : 8 + width]
    at = np.arange(out.size)
    np.testing.assert_array_equal(out[at ^ at // 64 % max(swizzle // 16, 1) * 8], expected.ravel())


def test_four_rows_are_gathered():
    x, out = numbers(9, 16), numbers(4, 8)
    with_map(
        load_box("4, 7, 0, 9, 3", 128, "2d.tile::gather4"),
        tz.verify.tensor_map(x, (1, 8)),
        out,
        target="sm_100a",
    )
    np.testing.assert_array_equal(out, np.pad(x, ((0, 1), (0, 0)))[[7, 0, 9, 3], 4:12])


def store_box(opcode, corner="4, 1", fence=FENCE, after=STORED):
    return f"""{FIRST} mad.wide.u32 %at, %t, 4, %x0; ld.b32 %r3, [%at]; st.shared.b32 [%r2], %r3;
    {fence} bar.sync 0; @%p0 {opcode}.bulk_group [%d0, {{{corner}}}], [tile]; {after}"""


STORE = "cp.async.bulk.tensor.2d.global.shared::cta"


@pytest.mark.parametrize(
    ("name", "dtype", "combine"),
    [
        ("", np.int32, lambda _, new: new),
        ("add", np.float32, np.add),
        ("add", np.int64, np.add),
        ("min", np.int32, np.minimum),
        ("max", ml_dtypes.bfloat16, np.maximum),
        ("xor", np.uint32, np.bitwise_xor),
    ],
)
def test_stores_and_reductions_stop_at_the_tensors_edge(name, dtype, combine):
    size = np.dtype(dtype).itemsize
    whole, tile = numbers(5, 48 // size, dtype=dtype), numbers(4, 32 // size, dtype=dtype)
    expected, left, right = whole.copy(), 16 // size, 48 // size - 1
    expected[1:4, left:right] = combine(whole[1:4, left:right], tile[:3, : right - left])
    opcode = f"cp.reduce.async.bulk.tensor.2d.global.shared::cta.{name}" if name else STORE
    with_map(store_box(opcode, f"{left}, 1"), tz.verify.tensor_map(whole[:4, :right], tile.shape), tile)
    np.testing.assert_array_equal(whole, expected)


def test_a_reduction_has_up_to_five_axes():
    whole, tile = numbers(3, 3, 3, 3, 8), numbers(2, 2, 2, 1, 4)
    expected = whole.copy()
    expected[1:, :2, 2:, 1:2, 4:] += tile[:, :, :1]
    body = store_box("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add", "4, 1, 2, 0, 1")
    with_map(body, tz.verify.tensor_map(whole, tile.shape), tile)
    np.testing.assert_array_equal(whole, expected)


def test_ctas_may_reduce_into_the_same_bytes():
    body = f"""{FIRST} st.shared.b32 [%r2], %t; {FENCE} bar.sync 0;
    @%p0 cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%x0], [tile], 128; {STORED}"""
    run(body, out := numbers(32), grid=3)
    np.testing.assert_array_equal(out, numbers(32) + 3 * np.arange(32))


READ_OUT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.sync 0;"


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (store_box(STORE, fence=""), "missing proxy fence: the async proxy uses shared byte 0x0"),
        (store_box(STORE, fence="fence.proxy.async.global;"), "missing proxy fence"),
        (
            store_box(STORE, after="st.shared.b32 [%r2], 1;"),
            "needs a commit and cp.async.bulk.wait_group.read 0",
        ),
        (store_box(STORE, after=f"{READ_OUT} ld.b32 %r3, [%x1+80];"), "needs cp.async.bulk.wait_group 0"),
        (store_box(STORE, "4, -1"), "wild address: a store starts at the coordinate -1"),
        (store_box(STORE, "3, 0"), "misaligned address: the innermost coordinate, 3,"),
        (store_box(STORE.replace("2d", "3d"), "0, 0, 0"), "descriptor: the tensor map has 2 axes"),
        (
            store_box("cp.reduce.async.bulk.tensor.2d.global.shared::cta.inc"),
            "descriptor: .* .inc does not take",
        ),
        (load_box("0, 0", 128, at=64), "misaligned address: the box is at 0x440"),
        (load_box("0, 0", 128, at=4096), "wild address"),
        (load_box("0, 0", 128).replace(wait(), ""), "missing wait: .* phase 0 of the mbarrier"),
        (load_box("0, 0", 128).replace("[%d0,", "[%x1,"), "descriptor|unsupported"),
        (f"st.b32 [%x1], 1; {load_box('0, 0', 128)}", "missing proxy fence: .* byte 0 of"),
        (f"ld.shared.b32 %r3, [tile+4]; {load_box('0, 0', 128)}", "missing proxy fence: .* read;"),
    ],
)
def test_a_misused_copy_is_reported(body, report):
    x = numbers(8, 16)
    with pytest.raises(tz.verify.EmulationError, match=report):
        with_map(body, tz.verify.tensor_map(x, (4, 8)), numbers(32), x)


@pytest.mark.parametrize(
    ("tensor", "box", "options", "report"),
    [
        (numbers(4, 8)[:, 1:], (4, 4), {}, "an address that is a multiple of 16"),
        (numbers(4, 6), (4, 4), {}, "strides that are multiples of 16"),
        (numbers(4, 8).T, (4, 4), {}, "last axis should be contiguous"),
        (numbers(4, 8), (4, 3), {}, "rows are a multiple of 16 bytes"),
        (numbers(4, 8), (257, 4), {}, "a box with sizes from 1 to 256"),
        (numbers(4, 8), (4,), {}, "each with a size in the box"),
        (numbers(4, 8), (4, 16), {"swizzle": 32}, "no longer than its swizzle"),
        (numbers(4, 8), (4, 4), {"swizzle": 16}, "a swizzle of 0, 32, 64 or 128"),
        (numbers(4, 8), (4, 4), {"fill_nan": True}, "a float type"),
        (numbers(4, 8)[:0], (4, 4), {}, "sizes from 1"),
        ([1, 2], (4,), {}, "should be a NumPy array"),
        (numbers(8), 4, {}, "should be a tuple"),
    ],
)
def test_a_map_that_the_driver_would_refuse_is_refused(tensor, box, options, report):
    with pytest.raises((TypeError, ValueError), match=report):
        tz.verify.tensor_map(tensor, box, **options)


PEER = """xor.b32 %r4, %cluster_ctarank, 1;
mapa.shared::cluster.u32 %r5, %r2, %r4; mapa.shared::cluster.u32 %r6, %r1, %r4;"""
PAIRS = {"grid": 4, "cluster": 2}


def test_a_cta_reads_its_peers_shared_memory():
    def body(before=CLUSTER_SYNC, after=CLUSTER_SYNC):
        return f"""{FIRST} {PEER} st.shared.b32 [%r2], %c; {before}
        ld.shared::cluster.b32 %r3, [%r5]; {OUTPUT} {after}"""

    run(body(), out := numbers(4, 32), **PAIRS)
    assert out.tolist() == [[cta] * 32 for cta in (1, 0, 3, 2)]
    assert fault(body(before=""), out, **PAIRS).kind == "shared race"
    assert (
        fault(body(before=CLUSTER_SYNC.replace("arrive", "arrive.relaxed")), out, **PAIRS).kind
        == "shared race"
    )
    assert fault(body(after=""), out, **PAIRS).kind == "cluster race"
    assert fault(body(after="barrier.cluster.arrive;" * 2), out, **PAIRS).kind == "barrier"
    assert "no CTA of rank 1" in str(fault(body(), out))


@pytest.mark.parametrize(
    "send",
    [
        f"st.async.shared::cluster.{COMPLETES}.b32 [%r5+128], %c, [%r6+4088];",
        f"""st.shared.b32 [%r2], %c; {FENCE} bar.sync 0;
        @%p0 cp.async.bulk.shared::cluster.shared::cta.{COMPLETES} [%r6+128], [tile], 128, [%r6+4088];""",
        """st.shared::cluster.b32 [%r5+128], %c; mbarrier.complete_tx.shared::cluster.b64 [%r6+4088], 4;""",
    ],
    ids=["st.async", "bulk", "st"],
)
def test_a_cta_sends_to_its_peer(send):
    sync = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
    body = f"""{start(1, sync)} {PEER} {expect(128)} {send} {wait()}
    ld.shared.b32 %r3, [%r2+128]; {OUTPUT} {CLUSTER_SYNC}"""
    run(body, out := numbers(4, 32), **PAIRS)
    assert out.tolist() == [[cta] * 32 for cta in (1, 0, 3, 2)]


def test_each_cta_multicasts_its_half():
    def body(sync=CLUSTER_SYNC, mask=3):
        return f"""{start(1, sync)} {expect(256)} mad.lo.u32 %r4, %cluster_ctarank, 128, %r1;
        @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.{COMPLETES}.multicast::cluster
            [%r4], [%d0, {{0, %c}}], [{BARRIER}], {mask};
        {wait()} ld.shared.b32 %r3, [%r2]; ld.shared.b32 %r4, [%r2+128]; sub.s32 %r3, %r3, %r4; {OUTPUT}"""

    x, out = numbers(4, 32), numbers(4, 32)
    made = tz.verify.tensor_map(x, (1, 32))
    with_map(body(), made, out, **PAIRS)
    np.testing.assert_array_equal(out, (x[::2] - x[1::2]).repeat(2, 0))
    for wrong, report in (body(sync="bar.sync 0;"), "mbarrier"), (body(mask=5), "CTAs 0b101 are not"):
        with pytest.raises(tz.verify.EmulationError, match=report):
            with_map(wrong, made, out, **PAIRS)


def test_registers_come_from_those_that_other_warps_gave_up():
    def launch(few, many, givers=128):
        body = f"""setp.lt.u32 %p0, %t, 256; @%p0 setmaxnreg.inc.sync.aligned.u32 {many};
        setp.ge.u32 %p0, %t, {384 - givers}; @%p0 setmaxnreg.dec.sync.aligned.u32 {few};"""
        return tz.verify.run_ptx(
            kernel(body).replace(b"kernel()", b"kernel() .maxntid 384"), None, 1, 384, []
        )

    assert launch(40, 232).instructions
    for arguments, report in (
        ((48, 232), "deadlock"),
        ((40, 232, 32), "deadlock"),
        ((40, 160), "8 more than 160"),
    ):
        with pytest.raises(tz.verify.EmulationError, match=report):
            launch(*arguments)


def wgmma(descriptor="%d1", a="%d1"):
    return f"""wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
    {{%r10, %r11, %r12, %r13}}, {a}, {descriptor}, 0, 1, 1, 0{", 0" * (a == "%d1")};
    wgmma.commit_group.sync.aligned;"""


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (f"{wgmma()} add.f32 %r3, %r10, %r11;", "missing wait: %r10 is used .* wgmma.wait_group 0"),
        (wgmma(a="{%r4, %r5, %r6, %r7}") + "add.s32 %r5, %t, 1;", "missing wait: %r5"),
        (f"{wgmma()} @%p0 st.shared.b32 [tile], 0;", "missing wait: shared byte 0x0"),
        (f"st.shared.b32 [%r2], 0; bar.sync 0; {wgmma()}", "missing proxy fence"),
        (f"{FENCE} st.shared.b32 [%r2], 0; bar.sync 0; {wgmma()}", "missing proxy fence"),
        (wgmma(64 + 8 | 1 << 62), "misaligned address: a descriptor starts at 0x480"),
        (wgmma(64 + 7 | 1 << 62), "misaligned address: .* leave the swizzle's row"),
        (wgmma(64 | 300 << 16), "wild address"),
        (f"@%p1 exit; {wgmma()}", "divergence: warps 0 and 1 did not run the same wgmmas"),
        (wgmma().replace("wgmma.fence.sync.aligned;", ""), "missing fence"),
        (f"cvt.u64.u32 %d2, %t; {wgmma('%d2')}", "divergence: lane 1 has another descriptor"),
    ],
)
def test_a_misused_wgmma_is_reported(body, report):
    with pytest.raises(tz.verify.EmulationError, match=report):
        run(f"{FIRST} mov.b64 %d1, {64 | 8 << 16 | 16 << 32}; {body}", threads=128)


def allocate(columns=32):
    return f"""tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [tile], {columns};
    ld.shared.b32 %r3, [tile];"""


def multiply(bits, descriptor=64 | 1 << 46):
    return (
        f"{allocate()} @%p0 tcgen05.mma.cta_group::1.kind::f16 [%r3], {descriptor}, {descriptor}, {bits}, 0;"
    )


LOAD, SHAPE = "tcgen05.ld.sync.aligned.32x32b.x1.b32 %r4,", 1 << 4 | 1 << 17 | 8 << 24
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r3, 32;"


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (
            f"{multiply(SHAPE)} {LOAD} [%r3];",
            "missing wait: lane 0, column 480 of tensor memory .* tcgen05.commit",
        ),
        (f"{allocate()} {LOAD} [%r3]; {FREE}", "missing wait: .* tcgen05.wait::ld"),
        (f"{allocate()} {FREE} {LOAD} [%r3];", "wild address: not all columns"),
        (f"{allocate()} {LOAD} [%r3+{32 << 16}];", "wild address: .* cannot start at lane 32"),
        (allocate(), "tensor memory: the CTA exits with columns allocated"),
        (allocate(48), "tensor memory: 48 columns"),
        (allocate(512) + allocate(), "deadlock"),
        (f"tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {allocate()}", "relinquished"),
        (multiply(SHAPE, 64), "descriptor: bits 46 to 48"),
        (multiply(SHAPE | 1 << 24), "descriptor: .* M = 144"),
        (multiply(SHAPE | 5 << 7), "descriptor: .* gives A the type 5"),
        (multiply(SHAPE | 8 << 17), "wild address: not all columns"),
        (allocate().replace("group::1", "group::2"), "tensor memory: the cluster is not made of pairs"),
    ],
)
def test_misused_tensor_memory_is_reported(body, report):
    with pytest.raises(tz.verify.EmulationError, match=report):
        run(f"{FIRST} {body}", target="sm_100a")
