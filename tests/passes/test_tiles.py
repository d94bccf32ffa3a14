"""Matrix products, and the layouts that tiles are given."""

import numpy as np
import pytest
from lang.generated import kernel_of, numpy_dtype

import terrazzo as tz
from terrazzo.formats.dtypes import DTYPES

BY_ROW = "tz.Layout((1, 16), (0, 1))"
BY_COLUMN = "tz.Layout((1, (4, 4)), (0, (4, 1)))"


@tz.kernel
def matmul(a, b, out, block: tz.Const[tuple]):
    rows = tz.span(tz.program_id(0) * block[0], block[0])
    columns = tz.span(tz.program_id(1) * block[1], block[1])
    total = tz.zeros(block[:2], out.dtype)
    for start in range(0, a.shape[1], block[2]):
        depth = tz.span(start, block[2])
        total = tz.dot(a[rows, depth], b[depth, columns], total)
    out[rows, columns] = total


def assert_multiplies(dtype, block):
    numbers = np.random.default_rng(0)
    low, high = (-8, 8) if dtype.is_float else (max(dtype.min, -300), min(dtype.max, 300))
    a, b = (
        numbers.integers(low, high + 1, shape).astype(numpy_dtype(dtype)) for shape in ((19, 45), (45, 37))
    )
    out = np.zeros((19, 37), dtype.name if dtype.bits >= 32 else "float32" if dtype.is_float else "int32")
    matmul[tz.cdiv(19, block[0]), tz.cdiv(37, block[1])](a, b, out, block)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("dtype", [each for each in DTYPES.values() if each.kind != "bool"], ids=str)
def test_dot_of_each_dtype_on_each_path(dtype, cpu_path):
    fills_an_amx_tile = cpu_path.name == "amx" and dtype is tz.bfloat16
    assert_multiplies(dtype, (16, 16, 32) if fills_an_amx_tile else (2, 16, 4))


def test_dot_smaller_than_any_atom(cpu_path):
    assert_multiplies(tz.bfloat16, (1, 1, 1))


def test_only_an_operand_that_the_atom_reorders_is_converted():
    def conversions(dtype):
        a, out = np.zeros((64, 64), numpy_dtype(dtype)), np.zeros((64, 64), np.float32)
        return matmul.report("avx512-bf16")(a, a, out, (8, 32, 8)).conversions

    assert (conversions(tz.float32), conversions(tz.bfloat16)) == (0, 1)


def test_a_named_layout_spreads_round_a_loop(tmp_path):
    body = f"""
        index = tz.span(0, 4), tz.span(0, 4)
        total = tz.convert(x[index], {BY_COLUMN})
        for _ in range(n):
            total = total * 2 + x[index]
        x[index] = total"""
    kernel, x = kernel_of(tmp_path, "x, n", body), np.arange(16).reshape(4, 4)
    report = kernel.report()(x, 2)
    assert report.conversions == 0
    assert "tile<" in report.tile_ir and "tile<" not in report.thread_ir
    kernel[1](x, 2)
    assert x.ravel().tolist() == [7 * n for n in range(16)]


def test_a_tile_that_meets_two_named_layouts_is_converted_once(tmp_path):
    body = f"""
        index = tz.span(0, 4), tz.span(0, 4)
        plain = x[index]
        y[index] = tz.convert(plain, {BY_ROW}) + plain
        x[index] = tz.convert(plain, {BY_COLUMN}) * plain"""
    kernel, x, y = kernel_of(tmp_path, "x, y", body), np.arange(16).reshape(4, 4), np.zeros((4, 4), int)
    assert kernel.report()(x, y).conversions == 1
    kernel[1](x, y)
    assert (x.ravel().tolist(), y.ravel().tolist()) == ([n * n for n in range(16)], [*range(0, 32, 2)])


def test_a_long_chain_of_tile_operations_does_not_recurse(tmp_path):
    body = "t = x[tz.span(0, 4)]\nfor _ in tz.unrolled(2000):\n    t = t + 1\nx[tz.span(0, 4)] = t"
    x = np.arange(4)
    kernel_of(tmp_path, "x", body)[1](x)
    assert x.tolist() == [2000, 2001, 2002, 2003]


def test_reductions_carry_nan_and_infinity(tmp_path):
    body = """
        t, rows = x[tz.span(0, 4), tz.span(0, 128)], tz.span(0, 4)
        out[0, rows], out[1, rows], out[2, rows] = tz.sum(t, -1), tz.max(t, 1), tz.min(t, 1)
        out[3, rows] = tz.all(t, 1)"""
    x, out = np.ones((4, 128), np.float32), np.zeros((4, 4), np.float32)
    x[0, 77], x[1], x[2, 5] = np.nan, -np.inf, 0
    kernel_of(tmp_path, "x, out", body)[1](x, out)
    np.testing.assert_array_equal(out, [x.sum(1), x.max(1), x.min(1), x.all(1)])
