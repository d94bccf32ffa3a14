"""Each path compiles on any host, and its schedule gives the right product."""

import re

import ml_dtypes
import numpy as np
import pytest

import terrazzo as tz

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@tz.kernel
def matmul(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor):
    rows, columns, total = tz.span(0, 32), tz.span(0, 32), tz.zeros((32, 32), out.dtype)
    for start in range(0, a.shape[1], 64):
        depth = tz.span(start, 64)
        total = tz.dot(a[rows, depth], b[depth, columns], total)
    out[rows, columns] = total


@tz.kernel
def widen(codes: tz.Tensor, out: tz.Tensor):
    out[tz.lanes(0, 64)] = codes[tz.lanes(0, 64)].to(tz.bfloat16)


def operands(dtype):
    """Small integers, so that each sum is exact in any order and with any rounding."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-8, 9, shape).astype(dtype) for shape in ((29, 131), (131, 31)))
    return a, b, np.zeros((29, 31), np.int32 if dtype is np.int8 else np.float32)


@pytest.mark.parametrize(
    ("path", "dtype", "pattern"),
    [
        ("generic", np.float32, r"\bmulps\s.*xmm"),
        ("avx2", np.float32, r"vfmadd\d+ps\s.*ymm"),
        ("avx2", np.int8, r"vpmaddwd\s.*ymm"),
        ("avx512", np.float32, r"vfmadd\d+ps\s.*zmm"),
        ("avx512", np.int8, r"vpmaddwd\s.*zmm"),
        ("avx512-bf16", BF16, r"vdpbf16ps\s.*zmm"),
        ("avx512-bf16", np.int8, r"vpdpwssd\s.*zmm"),
        ("amx", BF16, r"ldtilecfg[\s\S]*tdpbf16ps[\s\S]*tilerelease"),
        ("neon", np.float32, r"fmla\s+v\d+\.4s"),
        ("neon", BF16, r"bfdot\s+v\d+\.4s"),
    ],
)
def test_a_product_shows_the_instructions_of_its_path(path, dtype, pattern):
    assert re.search(pattern, matmul.report(path)(*operands(dtype)).assembly)


def test_fp8_is_widened_by_table_look_ups():
    report = widen.report("avx512-bf16")(np.zeros(64, E4M3), np.zeros(64, BF16))
    assert re.search(r"vperm[it]2b", report.assembly)


@pytest.mark.parametrize("dtype", [BF16, np.int8])
def test_a_ragged_product_is_exact(cpu_path, dtype):
    a, b, out = operands(dtype)
    matmul[1](a, b, out)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b.astype(np.float64))


def test_an_unknown_path():
    with pytest.raises(ValueError, match=r"target is 'sse'.*avx2"):
        matmul.report("sse")(*operands(BF16))
