"""Slices, joins and gathers of tiles, and sizes that are no power of two, against NumPy."""

import re

import numpy as np
import pytest
import tiers
from gpu_support import WAYS, running
from lang.generated import kernel_of, numpy_dtype

import terrazzo as tz

QUICK_WAYS = (None, "simulated gfx942")
EVERY_WAY = [way if way in QUICK_WAYS else pytest.param(way, marks=tiers.slow) for way in (None, *WAYS)]
SOME_WAYS = (None, "simulated sm_90", "emulated gfx942", "emulated gfx1250")

# Each is NumPy too. t is a matrix, `rows` and `columns` are 1-D indices into it, and n is 3 at run time.
EXPRESSIONS = {
    "slices": (
        "t[4:8]",
        "t[:, ::2] - t[:, 1::2]",
        "t[..., 16:]",
        "t[::-1, 3:11]",
        "t[1:, None, -5::-3]",
        "t[5] + t[n] * t[-1]",
        "t[:, n] + t[n, 7] - t[2, -1]",
        "tz.flip(t)",
    ),
    "joins": (
        "tz.concatenate(tz.split(t, 2, axis=1)[::-1], 1) + t",
        "tz.stack([t, t * 2], axis=1).reshape(2 * len(t), t.shape[1])",
        "tz.stack((t, -t, t + 1), -1)",
        "tz.concatenate([t[:1], t, t[2:6]])",
        "tz.split(t, (2, 4))[1]",
        "t.reshape(-1, len(t))",
    ),
    "gathers": (
        "t[rows]",
        "t[:, columns]",
        "t[rows[:, None], columns]",
        "t.reshape(2, len(t) // 2, t.shape[1])[1, :, columns]",
        "tz.take_along_axis(t, (rows[:, None] + columns) % t.shape[1], 1)",
        "tz.take_along_axis(t, rows[:, None], axis=1)",
        "tz.take_along_axis(t, (rows[:, None] * columns) % len(t), 0)",
    ),
}


def assert_matches_numpy(folder, way, expressions, shape, dtype=np.float32):
    """Runs all the expressions in one kernel, and stores each result in an array of its own."""
    numbers = np.random.default_rng(0)
    x = numbers.integers(-99, 100, shape).astype(dtype)
    r, c = (numbers.integers(0, size, size) for size in shape)
    names = {"tz": np, "t": x, "rows": r, "columns": c, "n": 3}
    expected = [eval(each, names) for each in expressions]
    body = f"""
        i, j = tz.span(0, {shape[0]}), tz.span(0, {shape[1]})
        t, rows, columns = x[i, j], r[i], c[j]"""
    for number, (text, result) in enumerate(zip(expressions, expected, strict=True)):
        body += f"""
        result = {text}
        assert result.shape == {result.shape}
        out{number}[{", ".join(f"tz.span(0, {size})" for size in result.shape)}] = result"""
    outs = [np.zeros([size + 1 for size in each.shape], each.dtype) for each in expected]
    kernel = kernel_of(folder, ", ".join(["x, r, c, n", *(f"out{n}" for n in range(len(outs)))]), body)
    with running(way):
        kernel[1](x, r, c, 3, *outs)
    for text, out, result in zip(expressions, outs, expected, strict=True):
        np.testing.assert_array_equal(out, np.pad(result, (0, 1)), err_msg=text)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_common_rearrangements(way, tmp_path):
    common = [each for group in EXPRESSIONS.values() for each in group[:2]]
    assert_matches_numpy(tmp_path, way, [*common, "t[n] + tz.sum(t[:, 4:], 1)[1]"], (8, 16))


@tiers.slow
@pytest.mark.parametrize("way", SOME_WAYS)
@pytest.mark.parametrize("shape", [(16, 32), (12, 48)], ids=str)
@pytest.mark.parametrize("kind", EXPRESSIONS)
def test_rearrangements(kind, shape, way, tmp_path):
    assert_matches_numpy(tmp_path, way, EXPRESSIONS[kind], shape)


@tiers.slow
@pytest.mark.parametrize("way", SOME_WAYS)
@pytest.mark.parametrize("dtype", [tz.bool_, tz.int8, tz.float8_e4m3fn, tz.float16, tz.int64], ids=str)
def test_rearrangements_keep_each_dtype(dtype, way, tmp_path):
    expressions = "tz.stack([t[n], t[17]], 1)", "t[::-1]", "t[:, columns]", "tz.concatenate([t[1::2], t])"
    assert_matches_numpy(tmp_path, way, expressions, (32, 16), numpy_dtype(dtype))


@tiers.slow
@pytest.mark.parametrize("way", SOME_WAYS)
def test_gathers_from_a_large_tile(way, tmp_path):
    expressions = "t[rows]", "t[:, columns]", "t[:, ::-1]", "t[64:66]"
    assert_matches_numpy(tmp_path, way, expressions, (128, 64))


@tiers.slow
@pytest.mark.parametrize("way", SOME_WAYS)
def test_other_operations_on_uneven_sizes(way, tmp_path):
    expressions = "tz.cumsum(t, 1)", "tz.argmax(t, 1)", "tz.sort(t, 1)", "tz.max(t.T, 0) + tz.sum(t)"
    assert_matches_numpy(tmp_path, way, expressions, (3, 96))


@tz.kernel
def reach_outside(x, out, n):
    t = x[tz.span(0, 6)]
    out[0, tz.span(0, 12)] = t[tz.span(-2, 12) * n]
    out[1, tz.span(0, 4)] = t[tz.span(n + 2, 4)]
    out[1, 4] = t[n]


@pytest.mark.parametrize("way", EVERY_WAY)
def test_indices_outside_a_tile(way):
    x, out = np.arange(1, 9), np.full((2, 12), -1)
    with running(way):
        reach_outside[1](x, out, 1)
    assert out[0].tolist() == [0, 0, 1, 2, 3, 4, 5, 6, 0, 0, 0, 0]
    assert out[1, :5].tolist() == [4, 5, 6, 0, 2]
    with pytest.raises(IndexError, match="index 6 is outside axis 0, of size 6"), running(way):
        reach_outside[1](x, out, 6)


@tz.kernel
def add_lower_triangle(x, out):
    rows, columns = tz.span(0, 3), tz.span(0, 6)
    is_lower = columns <= rows[:, None]
    old = tz.atomic_add(out, (rows, columns), x.load((rows, columns), mask=is_lower), mask=is_lower)
    x.store((rows, columns), old, mask=is_lower)
    tz.print(old)


@tiers.slow
@pytest.mark.parametrize("way", SOME_WAYS)
def test_masks_atomics_and_printing_of_uneven_tiles(way, capsys):
    before = np.random.default_rng(0).integers(-9, 10, (2, 3, 6), np.int32)
    x, out = before.copy()
    with running(way):
        add_lower_triangle[1](x, out)
    np.testing.assert_array_equal(out, before[1] + np.tril(before[0]))
    np.testing.assert_array_equal(x, np.tril(before[1]) + np.triu(before[0], 1))
    assert (
        list(map(int, re.findall(r"-?\d+", capsys.readouterr().out))) == np.tril(before[1]).ravel().tolist()
    )


@tz.kernel
def rotate(x, cos, sin, width: tz.Const[int]):
    rows, half = tz.span(0, 32), tz.span(0, width // 2)
    a, b = tz.split(x[rows, tz.span(0, width)], 2, axis=1)
    c, s = cos[rows, half], sin[rows, half]
    x[rows, tz.span(0, width)] = tz.concatenate([a * c - b * s, b * c + a * s], axis=1)


def test_rotated_halves_stay_in_registers():
    x = np.zeros((64, 128), np.float16)
    report = rotate.report("gfx942")(x, x, x, 96)
    assert report.conversions == report.scratch_bytes == 0 and "shuffle" not in report.thread_ir


@tz.kernel
def gate(a, b, out, is_gated: tz.Const[bool]):
    rows, inner = tz.span(0, 128), tz.span(0, 16)
    total = a[rows, inner] @ b[inner, tz.span(0, 128)]
    if is_gated:
        first, second = tz.split(total[:, ::2] * total[:, 1::2], 2, axis=1)
        total = first + second
    out[rows, tz.span(0, total.shape[1])] = total


def test_slices_of_a_product_need_no_conversion():
    x = np.zeros((64, 64), np.float16)
    plain, gated = (gate.report("gfx942")(x, x, x, is_gated).conversions for is_gated in (False, True))
    assert gated == plain


PRODUCTS = {
    "uneven": ((16, 24), (24, 48)),
    "a batch": ((4, 16, 32), (4, 32, 16)),
    "broadcast batches": ((3, 1, 16, 16), (2, 16, 32)),
    "ragged edges": ((48, 40), (40, 24)),
    "one b": ((2, 8, 16), (16, 16)),
    "no atom fits": ((2, 3, 5), (2, 5, 6)),
}


@tz.function
def whole(shape):
    return tuple(tz.span(0, size) for size in shape)


@tz.kernel
def accumulate_products(a, b, out, shapes: tz.Const[tuple], steps):
    total = out[whole(shapes[2])]
    for _ in range(steps):
        total = tz.dot(a[whole(shapes[0])], b[whole(shapes[1])], total)
    out[whole(shapes[2])] = total


def assert_multiplies(case, dtype, way):
    numbers = np.random.default_rng(0)
    a, b = (numbers.integers(-9, 10, shape) for shape in PRODUCTS[case])
    start = numbers.integers(-9, 10, (a @ b).shape)
    out = start.astype({"float16": "float32", "int8": "int32"}.get(dtype, dtype))
    with running(way):
        accumulate_products[1](a.astype(dtype), b.astype(dtype), out, (a.shape, b.shape, out.shape), 2)
    np.testing.assert_array_equal(out, start + 2 * a @ b)


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("case", ["uneven", "a batch"])
def test_products(case, way):
    assert_multiplies(case, "float16", way)


@tiers.slow
@pytest.mark.parametrize("way", SOME_WAYS)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "float16") for case in [*PRODUCTS][2:]), ("ragged edges", "int8"), ("a batch", "float64")],
)
def test_products_of_other_shapes(case, dtype, way):
    assert_multiplies(case, dtype, way)


@tz.function
def swap_and_add(a, b):
    return a[::-1] + b


@tz.function
def unpack(word, scale):
    return (word[0] >> tz.vector((0, 8, 16, 24), tz.int32)).to(tz.int8) * scale[0]


PAIRS = (tz.int32, 2)
LLVM = """%s = shufflevector <2 x i32> %0, <2 x i32> %0, <2 x i32> <i32 1, i32 0>
%r = add <2 x i32> %s, %1
ret <2 x i32> %r"""
SWAP_AND_ADD = tz.Atom("swap_and_add", (PAIRS, PAIRS), PAIRS, swap_and_add, llvm=LLVM)
UNPACK = tz.Atom("unpack", ((tz.int32, 1), (tz.float32, 1)), (tz.float32, 4), unpack)


@tz.kernel
def apply_atoms(x, scales, sums, unpacked):
    rows, columns = tz.span(0, 8), tz.span(0, 24)
    t = x[rows, columns]
    sums[rows, columns] = SWAP_AND_ADD(SWAP_AND_ADD(t, 5), columns.to(tz.int32))
    unpacked[rows, tz.span(0, 96)] = UNPACK(t, scales[rows][:, None])


@pytest.mark.parametrize("way", EVERY_WAY)
def test_atoms_on_tiles(way):
    numbers = np.random.default_rng(0)
    x, scales = (
        numbers.integers(-(2**30), 2**30, (8, 24), np.int32),
        numbers.normal(size=8).astype(np.float32),
    )
    sums, unpacked = np.zeros_like(x), np.zeros((8, 96), np.float32)
    with running(way):
        apply_atoms[1](x, scales, sums, unpacked)
    np.testing.assert_array_equal(sums, x + 5 + np.arange(24))
    np.testing.assert_array_equal(unpacked, x.view(np.int8) * scales[:, None])


def test_matrix_instructions_are_in_proportion_to_the_sizes():
    def products(k, n):
        shapes, x = ((64, k), (k, n), (64, n)), np.zeros((8, 8), np.float16)
        return accumulate_products.report("sm_89")(x, x, x.astype(np.float32), shapes, 1).thread_ir.count(
            "= atom "
        )

    assert products(48, 96) == 9 * products(16, 32) > 0


@tz.function
def add_own_thread(a):
    return a + tz.thread_id().to(tz.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("PAIR(t[:3], 1)", "one whole number of calls"),
        ("PAIR(t, t[:2])", "one whole number of calls"),
        ("PAIR(t, t.to(tz.int8))", "a tile or a scalar of int32"),
        ("PAIR(t)", "takes 2 operands"),
        ("THREAD(t)", "involves other threads"),
    ],
)
def test_refused_atoms_on_tiles(call, message, tmp_path):
    atoms = """from passes.test_slices import PAIRS, SWAP_AND_ADD as PAIR, add_own_thread
THREAD = tz.Atom("thread", (PAIRS,), PAIRS, add_own_thread)"""
    kernel = kernel_of(tmp_path, "x", f"t = x[tz.span(0, 4)]\n{call}", atoms)
    with pytest.raises(tz.CompileError, match=message):
        kernel.report("gfx942")(np.zeros(4, np.int32))


@tz.kernel
def scaled_products(a, b, row_scales, column_scales, out):
    m, n, k, blocks = whole((48, 16, 384, 12))
    left, right, by_row, by_column = a[m, k], b[k, n], row_scales[m, blocks], column_scales[n, blocks]
    out[0, m, n] = tz.dot_mx(left, by_row, right, by_column)
    out[1, m, n] = tz.dot(left, right, scales=(by_row[:, 0], by_column[:, 0]))
    out[2, m, n] = tz.dot(left[:, :40], right[:40], scales=(by_row[:, 0].to(tz.float32), 0.5))


@tiers.slow
@pytest.mark.parametrize("way", [None, "simulated sm_90", "emulated gfx950"])
def test_scaled_products_of_uneven_sizes(way):
    numbers = np.random.default_rng(0)
    a, b = numbers.integers(-4, 5, (48, 384)), numbers.integers(-4, 5, (384, 16))
    rows, columns = (2.0 ** numbers.integers(-2, 3, (size, 12)) for size in (48, 16))
    codes = [each.astype(numpy_dtype(tz.float8_e4m3fn)) for each in (a, b)]
    scales = [each.astype(numpy_dtype(tz.float8_e8m0fnu)) for each in (rows, columns)]
    out = np.zeros((3, 48, 16), np.float32)
    with running(way):
        scaled_products[1](*codes, *scales, out)
    np.testing.assert_array_equal(out[0], (a * rows.repeat(32, 1)) @ (b * columns.repeat(32, 1).T))
    np.testing.assert_array_equal(out[1], a @ b * rows[:, :1] * columns[:, 0])
    np.testing.assert_array_equal(out[2], a[:, :40] @ b[:40] * rows[:, :1] / 2)
