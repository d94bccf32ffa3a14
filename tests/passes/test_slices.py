"""Slices, joins and gathers of tiles, and sizes that are no power of two, against NumPy."""

import numpy as np
import pytest
import tiers
from gpu_support import WAYS, running
from lang.generated import kernel_of

import terrazzo as tz

QUICK_WAYS = (None, "simulated gfx942")
EVERY_WAY = [way if way in QUICK_WAYS else pytest.param(way, marks=tiers.slow) for way in (None, *WAYS)]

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
        "t.reshape(t.shape[1], len(t))",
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
@pytest.mark.parametrize("shape", [(16, 32), pytest.param((12, 48), marks=tiers.slow)], ids=str)
@pytest.mark.parametrize("kind", EXPRESSIONS)
def test_rearrangements(kind, shape, way, tmp_path):
    assert_matches_numpy(tmp_path, way, EXPRESSIONS[kind], shape)


PRODUCTS = {
    "uneven": ((48, 40), (40, 24)),
    "a batch": ((4, 16, 32), (4, 32, 16)),
    "broadcast batches": ((3, 1, 16, 16), (2, 16, 32)),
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


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize(
    "dtype", ["float16", *(pytest.param(each, marks=tiers.slow) for each in ("int8", "float64"))]
)
@pytest.mark.parametrize(
    "case", [each if n < 2 else pytest.param(each, marks=tiers.slow) for n, each in enumerate(PRODUCTS)]
)
def test_products(case, dtype, way):
    numbers = np.random.default_rng(0)
    a, b = (numbers.integers(-9, 10, shape) for shape in PRODUCTS[case])
    start = numbers.integers(-9, 10, (a @ b).shape)
    out = start.astype({"float16": "float32", "int8": "int32"}.get(dtype, dtype))
    with running(way):
        accumulate_products[1](a.astype(dtype), b.astype(dtype), out, (a.shape, b.shape, out.shape), 2)
    np.testing.assert_array_equal(out, start + 2 * a @ b)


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
