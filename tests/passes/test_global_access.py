"""Tiles of global memory on GPUs, at every edge and for every kind of stride, against NumPy."""

import mmap

import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, emulated, running
from numpy.lib.stride_tricks import as_strided

import terrazzo as tz

ROWS, COLUMNS, FILL = 8, 64, 1


@tz.kernel
def move_windows(x: tz.Tensor, seen: tz.Tensor, out: tz.Tensor, top: int, left: int) -> None:
    """Shows a window of x, one of its rows and a gather of them, and stores the window back, into `out`."""
    tz.set_workgroup(64)
    rows, columns = tz.span(0, ROWS), tz.span(0, COLUMNS)
    window = x.load((rows + top, columns + left), fill=FILL)
    seen[0, rows, columns] = window
    seen[1, rows, columns] = x[rows + max(top, 0), columns + max(left, 0)]
    seen[2, rows, columns] = x[rows * 3 + top, columns + left]
    seen[3].reshape(ROWS * COLUMNS)[tz.span(0, 512)] = x[1, tz.span(max(left, 0), 512)]
    out[rows + top, columns + left] = window


def taken(x, rows, columns, fill):
    rows, columns = np.array(rows, object)[:, None], np.array(columns, object)
    inside = ((rows >= 0) & (rows < x.shape[0]) & (columns >= 0) & (columns < x.shape[1])).astype(bool)
    places = tuple(np.broadcast_to(each, inside.shape)[inside].astype(int) for each in (rows, columns))
    result = np.full(inside.shape, fill, x.dtype)
    result[inside] = x[places]
    return result, places


def assert_moves(x, out, corners):
    for top, left in corners:
        seen, out[...] = np.ones((4, ROWS, COLUMNS), x.dtype), 0
        move_windows[1](x, seen, out, top, left)
        window, places = taken(x, range(top, top + ROWS), range(left, left + COLUMNS), FILL)
        down, across = max(top, 0), max(left, 0)
        expected = [
            window,
            taken(x, range(down, down + ROWS), range(across, across + COLUMNS), 0)[0],
            taken(x, range(top, top + 3 * ROWS, 3), range(left, left + COLUMNS), 0)[0],
            taken(x, [1], range(across, across + 512), 0)[0].reshape(ROWS, COLUMNS),
        ]
        np.testing.assert_array_equal(seen, expected, err_msg=f"at {top}, {left} of {x.strides}")
        stored = np.zeros(x.shape, x.dtype)
        stored[places] = x[places]
        np.testing.assert_array_equal(out, stored)


VIEWS = {
    "aligned": lambda base: base[:11, :80],
    "ragged": lambda base: base[:11, 1:78],
    "upside down": lambda base: base[10::-1, :77],
    "strided": lambda base: base[:11, :150:2],
    "transposed": lambda base: base.reshape(160, 16)[:80, :11].T,
}
CORNERS = [
    (0, 0),
    (5, 32),
    (-3, -16),
    (6, 45),
    (-2, -5),
    (11, 80),
    (2**31 - 1, 0),
    (0, 2**31 - 16),
    (-(2**31), 16),
]
FAR_CORNERS = [(2**32, 0), (0, 2**32 + 16), (-(2**62), 2**62)]
QUICK = [
    ("emulated gfx942", "float16", "aligned"),
    ("emulated gfx1250", "float32", "ragged"),
    ("simulated gfx950", "int8", "upside down"),
    ("simulated sm_90", "float16", "ragged"),
]
DTYPES = ("float16", "float32", "int8", "bool", "int64")
SLOW = [
    (way, DTYPES[(row + column) % len(DTYPES)], view)
    for row, way in enumerate((*BEST_WAYS, "simulated gfx942"))
    for column, view in enumerate(VIEWS)
]


@pytest.mark.parametrize(
    ("way", "dtype", "view"),
    [*QUICK, *(pytest.param(*each, marks=tiers.slow) for each in SLOW if each not in QUICK)],
)
def test_windows_at_every_edge(way, dtype, view):
    numbers = np.random.default_rng(0).integers(-99, 99, (16, 160))
    base = (numbers > 0 if dtype == "bool" else numbers).astype(dtype)
    around = np.zeros_like(base)
    is_aligned = view == "aligned"
    corners = [each for each in CORNERS if each[1] % 16 == 0 or not is_aligned]
    with running(way):
        assert_moves(VIEWS[view](base), VIEWS[view](around), corners + FAR_CORNERS * (view == "upside down"))
    VIEWS[view](around)[...] = 0
    assert not around.any()


@tiers.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx1250"])
@pytest.mark.parametrize("stride", [2**26 - 16, 2**26, 2**27, 2**28 + 1, 2**30])
def test_rows_so_far_apart_that_32_bits_would_wrap(chip, stride):
    def sparse():
        memory = mmap.mmap(-1, 6 * stride + 4096, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
        return as_strided(np.frombuffer(memory, np.float16), (3, 72), (2 * stride, 2))

    x = sparse()
    x[...] = np.random.default_rng(1).integers(-99, 99, x.shape)
    with emulated(chip):
        assert_moves(x, sparse(), [(0, 0), (2, 16), (-5, 16)])


@pytest.mark.parametrize("chip", ["gfx942", "gfx1250"])
def test_a_specialised_kernel_masks_with_no_branch(chip):
    pytest.importorskip("amd_assembly")
    x = np.zeros((16, 80), np.float16)
    report = move_windows.report(chip)(x, np.zeros((4, ROWS, COLUMNS), x.dtype), x, 0, 0)
    assembly = report.kernels[0].specialized.binary.assembly
    assert "buffer_load" in assembly and "s_cbranch_exec" not in assembly and "saveexec" not in assembly


@tz.kernel
def add_windows(x: tz.Tensor, out: tz.Tensor, olds: tz.Tensor, down: int, across: int) -> None:
    """Its starts are multiples of the tile's sizes, so they are clamped as unsigned numbers."""
    tz.set_workgroup(64)
    window = tz.span(down * ROWS, ROWS), tz.span(across * COLUMNS, COLUMNS)
    olds[tz.span(0, ROWS), tz.span(0, COLUMNS)] = tz.atomic_add(out, window, x[window])


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        ("simulated gfx942", "float32"),
        *(
            pytest.param(way, dtype, marks=tiers.slow)
            for way in BEST_WAYS
            for dtype in ("int32", "float32", "float16")
        ),
    ],
)
def test_atomics_at_starts_that_wrap_in_32_bits(way, dtype):
    x = np.random.default_rng(2).integers(-99, 99, (11, 80)).astype(dtype)
    for down, across in [
        (0, 0),
        (1, 1),
        (-1, 0),
        (0, -1),
        (2**29, 0),
        (0, 2**26),
        (-(2**29), 1),
        (2**28, 2**25),
    ]:
        out, olds = np.ones_like(x), np.ones((ROWS, COLUMNS), dtype)
        spans = range(down * ROWS, (down + 1) * ROWS), range(across * COLUMNS, (across + 1) * COLUMNS)
        before, places = taken(expected := out.copy(), *spans, 0)
        expected[places] += x[places]
        with running(way):
            add_windows[1](x, out, olds, down, across)
        np.testing.assert_array_equal(out, expected)
        np.testing.assert_array_equal(olds, before)


@tz.kernel
def invert(permutation: tz.Tensor, out: tz.Tensor) -> None:
    places = tz.span(0, 1024)
    out[permutation[places]] = places.to(tz.int32)


def test_a_scatter_of_positions_takes_the_layout_of_its_indices():
    permutation, out = np.random.default_rng(0).permutation(1024).astype(np.int32), np.zeros(1024, np.int32)
    with tz.emulate("sm_90"):
        invert[1](permutation, out)
    np.testing.assert_array_equal(out, permutation.argsort())
    assert invert.report("sm_90")(permutation, out).conversions == 0
