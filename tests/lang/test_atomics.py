"""Atomics on tiles and vectors, against NumPy's unbuffered `ufunc.at`."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_support import running
from lang.test_selection import EVERY_WAY

import terrazzo as tz

UFUNCS = (np.add, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
ATOMICS = (tz.atomic_add, tz.atomic_max, tz.atomic_min, tz.atomic_and, tz.atomic_or, tz.atomic_xor)


@tz.kernel
def combine(x, bins, out, count: tz.Const[int]):
    at = tz.span(tz.program_id(0) * 128, 128)
    values, where = x[at], bins[at]
    for number, atomic in enumerate(ATOMICS[:count]):
        atomic(out, (number, where), values, mask=(values != 2) & (at < x.shape[0]), order="relaxed")


def assert_combines(way, dtype):
    numbers, count = np.random.default_rng(0), 6 if np.issubdtype(dtype, np.integer) else 3
    x, bins = numbers.integers(-3, 4, 200).astype(dtype), numbers.integers(-2, 43, 200)
    out = numbers.integers(-3, 4, (count, 41)).astype(dtype)
    expected, kept = out.copy(), (x != 2) & (bins >= 0) & (bins < 41)
    for row, ufunc in zip(expected, UFUNCS, strict=False):
        ufunc.at(row, bins[kept], x[kept])
    with running(way):
        combine[2](x, bins, out, count)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("dtype", [np.int32, ml_dtypes.bfloat16])
def test_repeated_indices_all_count(way, dtype):
    assert_combines(way, dtype)


@tiers.slow
@pytest.mark.parametrize(
    "way",
    [None, "simulated sm_90", "emulated gfx950", "emulated gfx1201", "emulated gfx1100", "emulated sm_80"],
)
@pytest.mark.parametrize("dtype", [np.uint32, np.int64, np.float16, np.float32, np.float64])
def test_other_dtypes(way, dtype):
    assert_combines(way, dtype)


@tz.kernel
def accumulate(x, out, start):
    rows, columns = tz.span(0, 16), tz.span(0, 32)
    tz.atomic_add(out, (rows, columns + start), x[tz.program_id(0), rows, columns], order="relaxed")


@pytest.mark.parametrize("way", EVERY_WAY)
def test_halves_leave_their_neighbours_alone(way):
    x = np.random.default_rng(1).integers(-9, 9, (3, 16, 32)).astype(np.float16)
    for left, right, start in ((0, 30, 0), (1, 31, 0), (2, 29, -1)):
        memory = np.full((14, 40), 0x7C01, np.uint16)  # a signalling NaN, which adding 0 would change
        expected = memory.copy()
        out = memory.view(np.float16)[:13, left:right]
        out[:] = 1
        expected.view(np.float16)[:13, left:right] = 1 + x.sum(0)[:13, -start : right - left - start]
        with running(way):
            accumulate[3](x, out, start)
        np.testing.assert_array_equal(memory, expected)


@tz.kernel
def old_values(keys, counts, cells, out):
    at = tz.span(0, 32)  # fewer elements than threads
    local = tz.shared(4, tz.int32)
    local[tz.span(0, 4)] = 0
    tickets = tz.atomic_add(local, keys[at], 1)
    counts[tz.span(0, 4)] = local[tz.span(0, 4)]
    out[0, at] = tickets + tz.sum(tickets)
    out[1, at] = tz.atomic_compare_exchange(cells, at, keys[at], at + 10, order="relaxed")
    out[2, at] = tz.atomic_exchange(cells, 29 - at, 7, mask=at % 2 == 0, order="acquire", scope="workgroup")
    out[3, tz.lanes(0, 4)] = tz.atomic_add(cells, tz.vector((0, 0, 1, 30)), 100, order="relaxed")


@pytest.mark.parametrize("way", EVERY_WAY)
def test_old_values(way):
    keys, cells = np.random.default_rng(2).integers(0, 4, (2, 32), np.int32)
    cells, counts, out = cells[:30], np.zeros(4, np.int32), np.zeros((4, 32), np.int32)
    before = cells.copy()
    with running(way):
        old_values[1](keys, counts, cells, out)
    assert counts.tolist() == np.bincount(keys).tolist()
    for key, count in enumerate(counts):
        assert sorted(out[0, keys == key] - sum(counts * (counts - 1) // 2)) == list(range(count))
    assert out[1].tolist() == [*before, 0, 0]
    after = np.where(before == keys[:30], np.arange(10, 40), before)
    assert out[2].tolist() == [after[29 - n] if n % 2 == 0 and n < 30 else 0 for n in range(32)]
    assert out[3, :4].tolist() == [after[0], after[0] + 100, 7, 0]
    assert cells.tolist() == [after[0] + 200, 107, *np.where(np.arange(30) % 2, 7, after)[2:]]


@tz.kernel
def in_shared_memory(x, out):
    local, rows, columns = tz.shared((3, 16), x.dtype), tz.span(0, 8), tz.span(0, 16)
    tile, zero = x[rows, columns], rows[:, None] * 0
    local[tz.span(0, 4), columns] = 0
    tz.barrier()
    tz.atomic_add(local, (rows * 0, columns), tile, order="relaxed")
    tz.atomic_max(local, (zero + 1, columns[None, :]), tile, order="relaxed")
    tz.atomic_exchange(local, (2, 1), x[0, 0], order="relaxed")
    tz.atomic_min(local, (2, 2), x[0, 1] - 9)
    out[tz.span(0, 4), columns] = local[tz.span(0, 4), columns]


@tiers.slow
@pytest.mark.parametrize(
    "way", [None, "simulated sm_90", "emulated gfx942", "emulated gfx1100", "emulated gfx1250"]
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_floats_in_shared_memory(way, dtype):
    x, out = np.random.default_rng(4).integers(-9, 9, (8, 16)).astype(dtype), np.zeros((3, 16), dtype)
    with running(way):
        in_shared_memory[1](x, out)
    np.testing.assert_array_equal(out, [x.sum(0), x.max(0).clip(0), [0, x[0, 0], x[0, 1] - 9, *[0] * 13]])


@tz.kernel
def add_under_lock(x, total, lock, take: tz.Const[str], give: tz.Const[str], scope: tz.Const[str]):
    at = tz.span(0, 512)
    while tz.atomic_compare_exchange(lock, 0, 0, 1, order=take, scope=scope) != 0:
        pass
    total[at] = total[at] + x[tz.program_id(0), at]
    tz.atomic_exchange(lock, 0, 0, order=give, scope=scope)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_lock_guards_tiles(way):
    x, total = np.random.default_rng(3).integers(-9, 9, (5, 500), np.int32), np.zeros(500, np.int32)
    with running(way):
        add_under_lock[5](x, total, np.zeros(1, np.int32), "acquire", "release", "device")
    np.testing.assert_array_equal(total, x.sum(0))


@pytest.mark.parametrize(
    "options",
    [("relaxed", "release", "device"), ("acquire", "acquire", "system"), ("acquire", "release", "workgroup")],
)
def test_a_lock_that_is_too_weak_is_a_race(options):
    x = np.ones((2, 500), np.int32)
    with (
        pytest.raises(tz.verify.SimulationError, match="nothing orders two workgroups"),
        tz.simulate("gfx942"),
    ):
        add_under_lock[2](x, x[0].copy(), np.zeros(1, np.int32), *options)
