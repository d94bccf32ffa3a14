"""Loads in loops that the compiler fetches an iteration early. The simulator and the emulator check order."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_support import running

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

QUICK = ("simulated sm_90", "emulated gfx950")
EVERYWHERE = [
    pytest.param(place, marks=() if place in QUICK else tiers.slow)
    for place in (f"{how} {chip}" for how in ("simulated", "emulated") for chip in CHIPS)
    if not place.startswith("emulated sm_")
]
B = 64


def integers(*shape, dtype=np.float16):
    """Small enough that every product and sum is exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def wide(x):
    return x.astype(np.float64)


def remarks(kernel, chip, *args):
    function = kernel.report(chip)(*args).kernels[0].specialized.function
    return [each.text for each in function.remarks if each.kind == "pipelining"]


@tz.kernel
def matmul(a, b, out, a_is_transposed: tz.Const[bool], b_is_transposed: tz.Const[bool], size: tz.Const[int]):
    rows, cols = tz.span(tz.program_id(0) * size, size), tz.span(0, size)
    acc = tz.zeros((size, size), out.dtype)
    for k in range(0, a.shape[0 if a_is_transposed else 1], B):
        ks = tz.span(k, B)
        left = a[ks, rows].T if a_is_transposed else a[rows, ks]
        acc = tz.dot(left, b[cols, ks].T if b_is_transposed else b[ks, cols], acc)
    out[rows, cols] = acc


def assert_multiplies(m, n, k, dtype, transposed, size=B):
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype)
    out = np.full((m, n), 7, np.int32 if dtype is np.int8 else np.float32)
    stored = (np.ascontiguousarray(x.T) if flag else x for x, flag in zip((a, b), transposed, strict=True))
    matmul[tz.cdiv(m, size)](*stored, out, *transposed, size)
    np.testing.assert_array_equal(out, wide(a) @ wide(b))


@pytest.mark.parametrize("place", EVERYWHERE)
def test_tiles_that_move_across_and_down_have_no_bank_conflicts(place):
    with running(place) as run:
        assert_multiplies(72, 48, 208, np.float16, (False, False))
    in_loop = [each for each in getattr(run, "bank_conflicts", ()) if each.is_in_loop]
    # With xpu's 16 banks, the arrangement of the fewest instructions leaves conflicts among the writes.
    assert not [each for each in in_loop if not (each.is_write and "xpu" in place)]


@tiers.slow
@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8, ml_dtypes.float8_e4m3fn, np.float32])
def test_every_order_of_every_type(place, dtype):
    with running(place):
        assert_multiplies(80, 48, 208, dtype, (True, False))
        assert_multiplies(80, 16, 16, dtype, (False, True), 32)


@tiers.slow
@pytest.mark.parametrize("place", EVERYWHERE)
def test_rows_that_are_not_aligned(place):
    with running(place):
        assert_multiplies(70, 33, 131, np.float16, (False, False))


@tz.kernel
def paged(q, pages, table, bias, out, count: int):
    """The loop ends on a page below 0, between two loads, or else after `count` pages."""
    whole, n = tz.span(0, B), 0
    acc, queries = tz.zeros((B, B)), q[whole, whole]
    while n < count:
        acc += bias[tz.span(n * B, B)][None, :]
        page = table[n]
        if page < 0:
            break
        acc = tz.dot(queries, pages[page, whole, whole].T, acc)
        n += 1
    out[whole, whole] = acc


@pytest.mark.parametrize("place", EVERYWHERE)
def test_a_fetch_reads_nothing_that_the_loop_would_not(place):
    q, pages, bias = integers(B, B), integers(3, B, B), integers(4 * B, dtype=np.float32)
    out, biases = np.empty((B, B), np.float32), wide(bias).reshape(4, B)
    with running(place):
        for table, count, used in (([2, 0], 2, 2), ([1, -1, 99], 3, 1), ([99], 0, 0)):
            paged[1](q, pages, np.array(table), bias, out, count)
            products = sum(wide(q) @ wide(pages[page]).T for page in table[:used])
            expected = np.zeros((B, B)) + products + biases[: min(count, used + 1)].sum(0)
            np.testing.assert_array_equal(out, expected)
        with pytest.raises(IndexError, match="index 3 is outside axis 0"):
            paged[1](q, pages, np.array([0, 3]), bias, out, 2)


def test_a_fetch_waits_for_the_test_that_ends_the_iteration():
    @tz.kernel
    def gram(a, out):
        whole, k, acc = tz.span(0, 16), 0, tz.zeros((16, 16))
        while True:
            tile = a.unchecked()[tz.span(k, 16), whole]
            k += 16
            acc = tz.dot(tile.T, tile, acc)
            if k == len(a):
                break
        out[whole, whole] = acc

    a, out = integers(32, 16), np.empty((16, 16), np.float32)
    with running("simulated gfx942"):
        gram[1](a, out)
    np.testing.assert_array_equal(out, wide(a).T @ wide(a))
    assert remarks(gram, "gfx942", a, out) == ["fetched an iteration ahead, through registers"]


@tz.kernel
def gathered_twice(a, picks, b, out):
    """Two loops in a third share their buffers. One tile serves as both of a dot's operands."""
    whole = tz.span(0, B)
    for top in range(0, len(picks), B):
        rows, acc = picks[tz.span(top, B)], tz.zeros((B, B))
        for k in range(0, a.shape[1], B):
            acc = tz.dot(a[rows, tz.span(k, B)], b[tz.span(k, B), whole], acc)
        for k in range(0, b.shape[0], B):
            tile = b[tz.span(k, B), whole]
            acc = tz.dot(tile.T, tile, acc)
        out[tz.span(top, B), whole] = acc


@tiers.slow
@pytest.mark.parametrize("place", EVERYWHERE)
def test_loops_that_follow_each_other(place):
    a, b, picks = integers(9, 144), integers(144, B), np.random.default_rng(0).integers(0, 9, 2 * B)
    out = np.empty((2 * B, B), np.float32)
    with running(place):
        gathered_twice[1](a, picks, b, out)
    np.testing.assert_array_equal(out, wide(a)[picks] @ wide(b) + np.tile(wide(b).T @ wide(b), (2, 1)))


@tz.kernel
def gathered_rows(q, table, picks, out):
    whole, acc = tz.span(0, B), tz.zeros((B, B))
    queries = q[whole, whole]
    for top in range(0, len(picks), B):
        acc = tz.dot(queries, table[picks.load(tz.span(top, B), -1), whole], acc)
    out[whole, whole] = acc


@pytest.mark.parametrize("place", ["emulated sm_90", *EVERYWHERE])
def test_gathered_rows_are_zeros_outside_their_view(place):
    q, table, picks = integers(B, B), integers(9, 48), np.random.default_rng(0).integers(-2, 11, 150)
    out, rows = np.empty((B, B), np.float32), np.zeros((3 * B, B))
    with running(place):
        gathered_rows[1](q, table, picks, out)
    rows[:150, :48] = wide(table)[picks % 9] * ((picks >= 0) & (picks < 9))[:, None]
    np.testing.assert_array_equal(out, wide(q) @ rows.reshape(3, B, B).sum(0))
    if place == "emulated sm_90":
        found = remarks(gathered_rows, "sm_90", q, table, picks, out)
        assert found == ["fetched an iteration ahead, through cp.async"]


@tz.kernel
def recurrence(x, w):
    whole = tz.span(0, B)
    for n in range(1, len(x)):
        x[n, whole, whole] = tz.dot(x[n - 1, whole, whole], w[n, whole, whole])


def test_a_tensor_that_the_loop_writes_is_read_in_turn():
    x, w = integers(4, B, B), np.eye(B, dtype=np.float16)[np.random.default_rng(0).integers(0, B, (4, B))]
    with running("simulated gfx950"):
        recurrence[1](x, w)
    np.testing.assert_array_equal(x[3], wide(x[0]) @ w[1] @ w[2] @ w[3])
    assert remarks(recurrence, "gfx950", x, w) == [
        "not pipelined: the loop writes to a tensor that it reads",
        "fetched an iteration ahead, through buffer_load_dwordx4_lds",
    ]


def test_an_operand_made_of_indices_can_be_kept_in_shared_memory(monkeypatch):
    @tz.kernel
    def running_sums(x, out):
        whole = tz.span(0, 16)
        triangle = (whole[:, None] >= whole).to(x.dtype)
        for n in range(len(x)):
            out[n, whole, whole] = triangle @ x[n, whole, whole]

    monkeypatch.setattr("terrazzo.passes.pipelining.resident._WORKING_REGISTERS", 1024)
    x, out = integers(2, 16, 16), np.empty((2, 16, 16), np.float32)
    with running("simulated gfx942"):
        running_sums[1](x, out)
    np.testing.assert_array_equal(out, wide(x).cumsum(1))
    assert "kept in shared memory, for lack of registers" in remarks(running_sums, "gfx942", x, out)


def test_a_kernel_that_needs_all_of_shared_memory_is_not_pipelined(monkeypatch):
    monkeypatch.setattr("terrazzo.passes.pipelining.loops._SPARE_BYTES", -(1 << 20))
    with running("simulated gfx942"):
        assert_multiplies(16, 16, 16, np.float32, (False, True), 256)
