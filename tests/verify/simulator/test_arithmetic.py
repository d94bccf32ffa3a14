"""Simulated code gives the bits that native code gives."""

import random

import numpy as np
import pytest
from gemm_support import BF16, random_quantized, worst_row
from lang.generated import kernel_of, load_source, numpy_dtype, seeds
from lang.random_programs import LOG_SIZE, ProgramWriter
from passes.random_tiles import random_kernel

import terrazzo as tz
from terrazzo.formats.dtypes import DTYPES
from terrazzo.targets.cpu.host import host_target

HOST = host_target().name
INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
COUNT = 4096


def random_bits(rng, dtype):
    """Three rows: any bits, mixed with small numbers and with the type's edges."""
    kind = numpy_dtype(dtype)
    edges = [0, 1, dtype.max, dtype.min, dtype.bits]
    edges += [-0.0, np.inf, -np.inf, np.nan, 0.5, 2.5, -1.5, 2.0**31, 2.0**-140] if dtype.is_float else []
    with np.errstate(all="ignore"):
        choices = [
            rng.integers(0, 256, (3, COUNT * kind.itemsize), np.uint8).view(kind),
            (rng.standard_normal((3, COUNT)) * 9).astype(np.float64 if dtype.is_float else int).astype(kind),
            np.array(edges, np.float64 if dtype.is_float else kind).astype(kind)[
                rng.integers(0, len(edges), (3, COUNT))
            ],
        ]
    return np.take_along_axis(np.array(choices), rng.integers(0, 3, (1, 3, COUNT)), axis=0)[0]


def assert_same_bits(folder, expressions, x, dtype):
    lines = ["at = tz.lanes(tz.program_id(0) * 4, 4)", "a, b, c = x[0, at], x[1, at], x[2, at]"]
    lines += [f"out[{row}, at] = {each}" for row, each in enumerate(expressions)]
    launch = kernel_of(folder, "x, out", "\n".join(lines))[COUNT // 4]
    native, simulated = np.zeros((2, len(expressions), COUNT), dtype)
    launch(x, native)
    with tz.simulate(HOST):
        launch(x, simulated)
    for expression, expected, got in zip(expressions, native, simulated, strict=True):
        bits = f"u{got.itemsize}"
        agree = (got.view(bits) == expected.view(bits)) | ((got != got) & (expected != expected))
        assert agree.all(), f"{expression} of {x[:, agree.argmin()]}"


ON_ANY = [f"a {symbol} b" for symbol in ("+", "-", "*", "//", "%", "<", "<=", ">", ">=", "==", "!=")]
ON_ANY += ["-a", "abs(a)", "tz.minimum(a, b)", "tz.maximum(a, b)", "tz.where(a < b, c, a)", "tz.sum(a)"]
ON_ANY += [
    "tz.permute(a, (7, 0, 2, 2), b)",
    "tz.concat(a[1::2], b[:2])",
    "tz.vector([a[3], b[0], c[1], a[0]])",
]
ON_ANY += [
    "a[tz.program_id(0) % 4]",
    "tz.concat(a, b).bitcast(tz.uint16)[:2 * a.dtype.itemsize].bitcast(a.dtype)",
]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype, tmp_path):
    expressions = [*ON_ANY, "a & b", "a | b", "a ^ b", "~a", "a << b", "a >> b"]
    assert_same_bits(tmp_path, expressions, random_bits(np.random.default_rng(1), dtype), dtype.name)


@pytest.mark.parametrize("dtype", [tz.float32, tz.float64], ids=str)
def test_floats(dtype, tmp_path):
    functions = ["sqrt", "rsqrt", "floor", "ceil", "rint", "isnan"]
    functions += ["exp", "exp2", "log", "log2", "tanh", "sigmoid"] if dtype is tz.float32 else []
    expressions = [*ON_ANY, "a / b", "tz.fma(a, b, c)", "tz.fma(a, b, -a * b)"]
    expressions += [f"tz.{name}(a)" for name in functions]
    assert_same_bits(tmp_path, expressions, random_bits(np.random.default_rng(2), dtype), dtype.name)


@tz.kernel
def fuse(x, out):
    out[0] = tz.fma(x[0], x[1], x[2])


def test_fma_rounds_once():
    """The product is a tie in float32, which the addend breaks, though float64 has no room for it."""
    out = np.zeros(1, np.float32)
    for addend, expected in ((2.0**-80, 1 + 2.0**-11 + 2.0**-23), (-(2.0**-80), 1 + 2.0**-11)):
        with tz.simulate("avx2"):
            fuse[1](np.array([1 + 2.0**-12, 1 + 2.0**-12, addend], np.float32), out)
        assert out[0] == expected


@pytest.mark.parametrize("dtype", [each for each in DTYPES.values() if each is not tz.bool_], ids=str)
def test_conversions(dtype, tmp_path):
    x = random_bits(np.random.default_rng(3), dtype)
    floats = [f"a.to(tz.{name})" for name, each in DTYPES.items() if each.is_float]
    assert_same_bits(tmp_path, floats, x, np.float64)
    assert_same_bits(tmp_path, ["a.to(tz.bool_)", *(f"a.to(tz.{each})" for each in INTEGERS)], x, np.int64)


def outcome(launch, memory, scalars):
    arrays, error = [np.array(each) for each in memory], None
    try:
        launch(scalars[0], *arrays, *scalars[1:])
    except (ValueError, IndexError, ZeroDivisionError, AssertionError) as raised:
        error = repr(raised)
    return error, [repr(each.tolist()) for each in arrays]


@pytest.mark.parametrize("seed", seeds(1))
def test_random_programs(seed, tmp_path):
    launch, inputs = load_source(tmp_path, ProgramWriter(seed).module(2))["run"][1], random.Random(seed)
    for which in [0, 1] * 15:
        memory = [inputs.randint(-20, 20) for _ in range(8)], [0] * LOG_SIZE, [0.0, 0.0]
        scalars = [which, *(inputs.randint(-9, 9) for _ in range(3)), inputs.random(), -inputs.random()]
        with tz.simulate(HOST):
            simulated = outcome(launch, memory, scalars)
        assert simulated == outcome(launch, memory, scalars), f"{scalars} in {tmp_path}"


@pytest.mark.parametrize("seed", seeds(1))
def test_random_tile_programs(seed, tmp_path):
    launch = random_kernel(seed, tmp_path, "int32", 1)[0][1]
    numbers = np.random.default_rng(seed)
    x, y = numbers.integers(-4, 5, (37, 41), np.int32), numbers.integers(-4, 5, (70, 39), np.int32)[::-2].T
    native, simulated = np.full((2, 3, 40, 38), 99, np.int32)
    launch(x, y, native[0], native[1], native[2].T, 3)
    with tz.simulate(HOST):
        launch(x, y, simulated[0], simulated[1], simulated[2].T, 3)
    np.testing.assert_array_equal(simulated, native)


@pytest.mark.parametrize("path", ["avx512", "amx", "neon"])
def test_linear_on_any_cpu_path(path):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((17, 130)).astype(BF16), random_quantized(rng, (35, 130))
    with tz.simulate(path):
        y = tz.ops.linear(x, w, out_dtype=tz.float32)
    assert worst_row(y, x, w) < 1e-5
