"""Rings between roles, filled by TMA, by gathers and by stores, against NumPy."""

import numpy as np
import pytest
import tiers
from gpu_support import TMA_WAYS, running
from verify.simulator.support import aligned

import terrazzo as tz

every_way = pytest.mark.parametrize("way", TMA_WAYS)


def signed(seed, *shape, dtype=np.float16):
    return aligned(np.random.default_rng(seed).integers(-100, 100, shape).astype(dtype))


@tz.function
def whole(view):
    return tuple([tz.span(0, size) for size in view.shape])


@tz.function
def fill(ring, tiles, maps, x, picks, scales):
    for turn in range(tiles.turns):
        m, n = tiles[turn]
        by_tma, gathered, by_stores = ring.acquire()
        maps.load(by_tma, (1, 0, n * 128), ring.barrier)
        tz.RowGather(x, (16, 128), picks[m * 16 :]).load(gathered, n * 128, ring.barrier)
        by_stores[tz.span(0, 16)] = scales[tz.span(m * 16, 16)]
        ring.commit()


@tz.function
def combine(ring, tiles, out, sums):
    for turn in range(tiles.turns):
        m, n = tiles[turn]
        a, b, scale = ring.wait()
        tile = a[whole(a)] + b[whole(b)] * scale[whole(scale)][:, None]
        ring.release()
        out.store((m * 16, n * 128), tile)
        tz.atomic_add(sums, 0, tz.sum(tile.to(tz.int32)) * tz.target().threads)


@tz.kernel
def mixed(w, x, picks, scales, out, sums):
    tz.set_workgroup(384, cluster=(2,))
    maps = tz.TensorMap(w, (16, 128), multicast=0)
    ring = tz.Ring(maps, ((16, 128), x.dtype), ((16,), tz.float32), stages=3)
    tiles = tz.TileScheduler(tz.cdiv(out.shape[0], 16), tz.cdiv(out.shape[1], 128), group=4)
    tz.run_roles(
        tz.Role(fill, ring, tiles, maps, x, picks, scales, threads=64, registers=56),
        tz.Role(combine, ring, tiles, tz.TensorMap(out, (16, 128)), sums, threads=256, registers=216),
    )


@every_way
def test_a_ring_carries_tiles_rows_and_scales_across_a_persistent_loop(way):
    """Each edge is ragged, a cluster's last tile lies outside, and the ring goes round twice."""
    w, x, scales = signed(0, 2, 13, 200), signed(1, 30, 200), signed(2, 70, dtype=np.float32)
    picks = np.random.default_rng(3).integers(-3, 33, 70).astype(np.int32)
    out, sums = aligned(np.full((70, 200), np.nan, np.float32)), np.zeros(1, np.int32)
    with running(way):
        mixed[2](w, x, picks, scales, out, sums)
    rows = np.where(((picks >= 0) & (picks < 30))[:, None], x[picks % 30], 0) * scales[:, None]
    wanted = np.tile(np.pad(w[1], ((0, 3), (0, 0))), (6, 1)) + np.pad(rows, ((0, 26), (0, 0)))
    np.testing.assert_array_equal(out, wanted[:70])
    assert sums[0] == np.int64(wanted.sum(dtype=np.float64) * 256).astype(np.int32)


@tz.kernel
def copy_tile(x, out, row: int, column: int, shape: tz.Const[tuple]):
    tz.set_workgroup(32)
    source, buffer, full = tz.TensorMap(x, shape), tz.swizzled_shared(shape, x.dtype), tz.mbarriers(1)[0]
    source.load(buffer, (row, column), full)
    full.arrive()
    full.wait(0)
    out[0][whole(buffer)] = buffer[whole(buffer)]
    tz.TensorMap(out[1], shape).store((0,) * len(shape), buffer)


SHAPES = [
    ((8, 16), np.int8),
    ((24, 16), np.int16),
    ((8, 48), np.int32),
    ((512, 8), np.int64),
    ((64,), np.int32),
]


@every_way
@pytest.mark.parametrize(
    ("shape", "dtype"), [SHAPES[2], *(pytest.param(*s, marks=tiers.slow) for s in SHAPES if s != SHAPES[2])]
)
def test_tiles_of_each_swizzle_have_zeros_outside_their_source(way, shape, dtype):
    width = 16 // np.dtype(dtype).itemsize
    for x, row, column in (
        (signed(0, 300, 64, dtype=dtype)[:, :35], -3 if len(shape) > 1 else 7, -width),
        (signed(1, 5, 32, dtype=dtype), 1 << 32, 0),
        (signed(2, 5, 32, dtype=dtype)[:0], 0, 0),
        (signed(2, 5, 33, dtype=dtype)[:, 1:][:0], 0, 0),
    ):
        out = aligned(np.ones((2, *shape), dtype))
        with running(way):
            copy_tile[1](x, out, row, column, shape)
        padded = np.pad(x, 600)[min(600 + row, 620) :, 600 + column :]
        wanted = padded[: shape[0], : shape[1]] if len(shape) > 1 else padded[0, : shape[0]]
        np.testing.assert_array_equal(out, [wanted, wanted])


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (signed(0, 8, 49, dtype=np.int32), "rows should start at multiples of 16 bytes"),
        (signed(0, 8, 64, dtype=np.int32)[:, 1:], "rows should start at multiples of 16 bytes"),
        (signed(0, 8, 64, dtype=np.int32)[::-1], "strides from 0"),
    ],
)
def test_the_program_refuses_a_source_that_no_map_can_have(x, problem):
    out = aligned(np.ones((2, 8, 48), np.int32))
    with tz.simulate("sm_90"):
        copy_tile[0](x, out, 0, 0, (8, 48))
        with pytest.raises(ValueError, match=f"(?s){problem}.*source.load"):
            copy_tile[1](x, out, 0, 0, (8, 48))
    assert (out == 1).all()


def test_ptxas_gives_roles_their_registers_without_spills():
    halves, floats, words = (np.zeros((2, 2), dtype) for dtype in (np.float16, np.float32, np.int32))
    (kernel,) = mixed.report("sm_90")(halves[None], halves, words[0], floats[0], floats, words[0]).kernels
    assert (kernel.binary.resources.vector_registers, kernel.binary.resources.spilled_registers) == (168, 0)
    for text in ("setmaxnreg.dec.sync.aligned.u32 56", "setmaxnreg.inc.sync.aligned.u32 216", "multicast"):
        assert text in kernel.binary.assembly
    assert kernel.tensor_maps == kernel.binary.assembly.count(".param .align 64 .b8") == 2


@tiers.slow
def test_each_workgroup_loads_its_own_tiles_where_tma_cannot_multicast():
    halves, floats, words = (np.zeros((2, 2), dtype) for dtype in (np.float16, np.float32, np.int32))
    (kernel,) = mixed.report("sm_120")(halves[None], halves, words[0], floats[0], floats, words[0]).kernels
    assert "shared::cluster" not in kernel.binary.assembly and b"__cuda_syscall" not in kernel.binary.code


@tz.function
def load_rows(ring, count):
    for row in range(count):
        ring.put((tz.program_id(0), row, 0))


@tz.function
def subtract_neighbours(rows, differences, count):
    """Holds two stages at a time, and fills a second ring."""
    (last,) = rows.wait()
    for _ in range(count - 1):
        (this,) = rows.wait()
        differences.put(this[whole(this)] - last[whole(last)])
        rows.release()
        last = this
    rows.release()


@tz.function
def total_up(ring, count, power, partial, done, out):
    """The last workgroup to finish adds up what they all found."""
    total, columns = tz.zeros(64, tz.int32), tz.span(0, 64)
    for _ in range(count - 1):
        (stage,) = ring.wait()
        total += stage[columns] * (stage[columns] if power else 1)
        ring.release()
    partial[power, tz.program_id(0), columns] = total
    if tz.atomic_add(done, power, 1) == 1:
        out[power, columns] = tz.sum(partial[power, tz.span(0, 2), columns], axis=0)


@tz.kernel
def chain(x, partial, done, out):
    tz.set_workgroup(256)
    rows, count = tz.Ring(tz.TensorMap(x, (64,)), stages=3), x.shape[1]
    differences = tz.Ring(((64,), tz.int32))
    tz.run_roles(
        tz.Role(load_rows, rows, count, threads=32),
        tz.Role(subtract_neighbours, rows, differences, count, threads=64),
        *[tz.Role(total_up, differences, count, n, partial, done, out, threads=32 << n) for n in (0, 1)],
    )


@tiers.slow
@every_way
def test_roles_hold_stages_share_a_ring_and_order_global_memory(way):
    x, out = signed(0, 2, 9, 64, dtype=np.int32), np.zeros((2, 64), np.int32)
    with running(way):
        chain[2](x, np.zeros((2, 2, 64), np.int32), np.zeros(2, np.int32), out)
    np.testing.assert_array_equal(out, [(np.diff(x, axis=1) ** n).sum(axis=(0, 1)) for n in (1, 2)])


@tz.kernel
def copy_by_tma(x, out):
    tz.set_workgroup(32)
    ring = tz.Ring(tz.TensorMap(x, (8, 8)), stages=1)
    ring.put((0, 0, 0))
    (tile,) = ring.wait()
    out[whole(tile)] = tile[whole(tile)]


@tz.program
def copy_first_tile(x, out):
    if tz.can_map(x):
        copy_by_tma[1](x, out)


def test_can_map_tells_a_program_which_tensors_a_map_takes():
    x = signed(0, 2, 9, 24)
    repeated = np.broadcast_to(x[0], ((1 << 30) + 1, 9, 24))
    skewed = np.lib.stride_tricks.as_strided(x, (2, 8, 24), (8, 48, 2))
    taken = [x, x[1:, 1:, 8:], repeated[1:]]
    refused = [x[..., 1:17], x[..., :12], x[..., ::3], x[::-1], x[:, ::-1], skewed, repeated]
    for number, view in enumerate([*taken, *refused]):
        out = np.zeros((8, 8), np.float16)
        with running("simulated sm_90"):
            copy_first_tile(view, out)
        np.testing.assert_array_equal(out, view[0, :8, :8] * (number < len(taken)), str(number))
