"""Views, bounds, vectors and scratch memory."""

import itertools
import mmap

import numpy as np
import pytest
from lang.generated import kernel_of

import terrazzo as tz
from terrazzo.layout import Swizzle, SwizzledLayout, logical_divide, row_major

SWIZZLED = SwizzledLayout(Swizzle(2, 1, 2), row_major(4, 8))


def test_slices_clamp_as_in_python(tmp_path):
    body = """
        for row, view in enumerate((x[a:b], x[a:b:3], x[:b][a:], x[-3:], x[a:-1:2])):
            out[row, tz.lanes(0, 8)] = view.load(tz.lanes(0, 8), -1)"""
    kernel, x = kernel_of(tmp_path, "x, out, a, b", body), np.arange(14)[::-2]
    for a, b in itertools.product((-(2**63), -9, -7, -2, 0, 3, 7, 2**63 - 1), repeat=2):
        out = np.zeros((5, 8), int)
        kernel[1](x, out, a, b)
        views = x[a:b], x[a:b:3], x[:b][a:], x[-3:], x[a:-1:2]
        assert out.tolist() == [[*view, *[-1] * (8 - len(view))] for view in views]


@pytest.mark.parametrize("index", ["tz.lanes(n, 4)", "tz.span(n, 4)", "n + tz.vector(range(4))"])
def test_masked_accesses_touch_nothing_outside(index, tmp_path):
    kernel = kernel_of(tmp_path, "x, n", f"x[{index}] += 1")
    for n in (-(2**63), -5, -2, 0, 3, 6, 2**63 - 2):
        memory = np.zeros(22, int)
        kernel[1](memory[8:14], n)
        assert memory.tolist() == [0 <= i < 6 and n <= i < n + 4 for i in range(-8, 14)]


@pytest.mark.parametrize("index", [-1, 3, 2**62])
def test_a_run_time_index_outside_raises(index, tmp_path):
    with pytest.raises(IndexError, match=rf"(?s)index {index} is outside axis 1, of size 3.*x\[0, n\] = 1"):
        kernel_of(tmp_path, "x, n", "x[0, n] = 1")[1](np.zeros((2, 3)), index)


@tz.kernel
def read_three_ways(x, out, layout: tz.Const[object]):
    view, rows, columns = x.with_layout(layout), tz.span(-1, 8), tz.span(-1, 16)
    for row in range(4):
        for column in range(8):
            out[0, row + 1, column + 1] = view[row, column]
        out[1, row + 1, tz.lanes(0, 16)] = view[row][tz.lanes(-1, 16)]
    out[2, rows + 1, columns + 1] = view[rows, columns]


@pytest.mark.parametrize(
    ("layout", "offset"),
    [
        (tz.Layout((4, 8), (1, 4)), lambda r, c: r + 4 * c),
        (tz.Layout(((2, 2), (4, 2)), ((16, 1), (2, 8))), lambda r, c: r % 2 * 16 + r // 2 + c * 2),
        (tz.Layout((4, (2, 4)), (2, (1, 8))), lambda r, c: 2 * r + c % 2 + c // 2 * 8),
        (SWIZZLED, lambda r, c: 8 * r + (c ^ 2 * r)),
    ],
)
def test_layouts_address_alike_at_each_level(layout, offset):
    out, expected = np.zeros((3, 8, 16), int), np.zeros((8, 16), int)
    expected[1:5, 1:9] = 100 + offset(*np.indices((4, 8)))
    read_three_ways[1](np.arange(100, 132), out, layout)
    np.testing.assert_array_equal(out, [expected] * 3)


def test_layout_algebra_on_run_time_values():
    @tz.kernel
    def blocks(x, out, same, width):
        view = x.with_layout(logical_divide(tz.Layout(len(x), 1), tz.Layout(width, 1)))
        out[tz.span(0, 4), tz.span(0, 8)] = view[tz.span(0, 4), tz.span(0, 8)]
        same[0] = tz.Layout(width * 2, 1) == tz.Layout(width + width, 1)
        same[1] = tz.Layout(width, 1) == tz.Layout((2, 2), (1, 2))
        same[2] = x.reshape((width, len(x) // width)).T[1, 0]

    for width in (2, 3, 4):
        x, out, same = np.arange(12), np.zeros((width, 12 // width), int), np.zeros(3, int)
        blocks[1](x, out, same, width)
        np.testing.assert_array_equal(out, x.reshape(-1, width).T)
        assert same.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("view", "n", "error", "message"),
    [
        ("x.reshape(n, 2)", 5, ValueError, "cannot reshape 8 elements to 10"),
        ("x[::2].reshape(n, 2)", 2, ValueError, "only a contiguous view"),
        ("x.with_layout(tz.Layout((2, 2), (n, 1)))", 7, IndexError, "spans 9 elements of 8"),
        ("x.with_layout(tz.Layout((2, 2), (n, 1)))", -1, ValueError, "should not be negative"),
        ("x.with_layout(tz.Layout((5, 2), (n, 1)))", 2**62, IndexError, "more than any memory"),
        ("x.reshape(n, 8)", 2**61 + 1, IndexError, "more than any memory"),
    ],
)
def test_a_view_cannot_outgrow_its_memory(view, n, error, message, tmp_path):
    with pytest.raises(error, match=message):
        kernel_of(tmp_path, "x, n", f"{view}[1, 1] = 1")[1](np.zeros(8), n)


def test_views_swap_round_a_loop(tmp_path):
    body = "for i in range(n):\n    y[i + 1] = x[i] * 2\n    x, y = y, x"
    x, y = np.ones(5, int), np.zeros(10, int)[::2]
    kernel_of(tmp_path, "x, y, n", body)[1](x, y, 4)
    assert (x.tolist(), y.tolist()) == ([1, 1, 4, 1, 16], [0, 2, 0, 8, 0])


def test_offsets_past_two_gibibytes(tmp_path):
    rows, width = 3_728_280, 576
    pool = np.frombuffer(mmap.mmap(-1, rows * width * 2), np.int16).reshape(rows, width)
    body = """
        row = ids[0]
        pool[row, 575] = 1
        pool[row + 1, tz.lanes(572, 4)] = 2
        pool[tz.span(row + 2, 1), tz.span(572, 4)] = 3
        pool[ids[tz.span(0, 1)] + 3, tz.span(572, 8)] = 4
        ids[0] = pool.reshape(len(pool) * 576)[int(row) * 576 + 575]"""
    ids = np.array([3_728_271], np.int32)
    kernel_of(tmp_path, "pool, ids", body)[1](pool, ids)
    assert (pool[3_728_271:3_728_276, 575].tolist(), ids[0]) == ([1, 2, 3, 4, 0], 1)


def test_vector_operations(tmp_path):
    cases = {
        "v[::-2]": [50, 30, 10],
        "tz.concat(v[:2], v[4:], v[1:4])": [10, 20, 50, 20, 30, 40],
        "tz.permute(v, (9, 0, 5), -v)": [-50, 10, -10],
        "tz.vector((n, v[n], v[-1], 7))": [2, 30, 50, 7],
        "tz.vector((tz.sum(v), tz.min(v), tz.max(v), tz.any(v > 40), tz.all(v > 10)))": [150, 10, 50, 1, 0],
        "v[:2].bitcast(tz.int16)": [10, 0, 20, 0],
        "tz.clamp(v, 15, 45)": [15, 20, 30, 40, 45],
        "tz.shuffle(v, tz.thread_id())": [10, 20, 30, 40, 50],
    }
    stores = [f"r = {each}\nout[{row}, tz.lanes(0, len(r))] = r" for row, each in enumerate(cases)]
    kernel = kernel_of(tmp_path, "x, out, n", "\n".join(["v = x[tz.lanes(0, 5)]", *stores]))
    x, out = np.arange(10, 60, 10, dtype=np.int32), np.zeros((len(cases), 6), int)
    kernel[1](x, out, 2)
    assert out.tolist() == [each + [0] * (6 - len(each)) for each in cases.values()]
    with pytest.raises(IndexError, match="lane 5 is outside"):
        kernel[1](x, out, 5)


def test_each_workgroup_has_its_own_scratch_memory():
    @tz.kernel
    def transpose_blocks(x, out):
        staged, counts = tz.shared(SWIZZLED, x.dtype), tz.private(4096, x.dtype)
        block, rows, columns = tz.program_id(), tz.span(0, 4), tz.span(0, 8)
        staged[rows, columns], counts[4095] = x[block, rows, columns], block
        tz.barrier()
        out[block, columns, rows] = staged.T[columns, rows] + counts[4095]

    x, out = np.arange(200 * 32).reshape(200, 4, 8), np.zeros((200, 8, 4), int)
    transpose_blocks[200](x, out)
    np.testing.assert_array_equal(out, x.transpose(0, 2, 1) + np.arange(200)[:, None, None])
    assert transpose_blocks.report()(x, out).scratch_bytes == 4096 * 8


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "float32", "float64"])
def test_atomics_lose_no_update(dtype):
    @tz.kernel
    def race(cells, tickets, lock):
        me = tz.program_id()
        tickets[0, me], tickets[1, me] = tz.atomic_add(cells, 0, 1), tz.atomic_exchange(cells, 1, me + 1)
        tz.atomic_max(cells, 2, me)
        tz.atomic_min(cells, 3, me + 5)
        if tz.atomic_compare_exchange(lock, 0, 0, me + 1) == 0:
            tz.atomic_add(lock, 1, 1)

    count = 20_000
    cells, tickets, lock = np.array([0, 0, 0, 99], dtype), np.zeros((2, count), dtype), np.zeros(2, int)
    race[count](cells, tickets, lock)
    assert sorted(tickets[0]) == [*range(count)]
    assert sorted([*tickets[1], cells[1]]) == [*range(count + 1)]
    assert (cells[2], cells[3], lock[1]) == (count - 1, 5, 1)


def test_a_span_has_every_operator_of_its_tile(tmp_path):
    body = "out[0, tz.span(0, 8)], out[1, tz.span(0, 8)] = divmod(tz.span(2, 8), 3)"
    out = np.zeros((2, 8), int)
    kernel_of(tmp_path, "out", body)[1](out)
    np.testing.assert_array_equal(out, divmod(np.arange(2, 10), 3))
