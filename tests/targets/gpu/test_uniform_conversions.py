"""Conversions of values that all threads share, which LLVM keeps in scalar registers where it can."""

import numpy as np
import pytest
from gpu_support import AMD_CHIPS, emulated
from lang.generated import numpy_dtype

import terrazzo as tz
from terrazzo.formats.dtypes import DTYPES

TYPES = tuple(DTYPES.values())
UNSIGNED = {8: tz.uint8, 16: tz.uint16, 32: tz.uint32, 64: tz.uint64}
# With ties of the narrow floats, subnormals, and numbers past the range of most types.
NUMBERS = (0.0, -0.0, 1, -1, 0.3, -2.75, 17, -100, 200, 257, -2049, 2051, 7e4, -3e9, 1e-6, -np.inf, np.nan)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@tz.kernel
def convert_every_pair(x, out):
    tz.set_workgroup(64)
    case = tz.program_id(0)
    for i, source in enumerate(TYPES):
        word = x.unchecked()[case, i]
        value = word != 0 if source is tz.bool_ else word.to(UNSIGNED[source.bits]).bitcast(source)
        for j, result in enumerate(TYPES):
            new = value.to(result)
            out.unchecked()[case, i, j] = new if result is tz.bool_ else new.bitcast(UNSIGNED[result.bits])


def converted(x, dtype):
    """The documented conversion, from NumPy's and ml_dtypes'."""
    is_float = x.dtype.kind not in "biu"
    if dtype.is_integer and is_float:
        exact = [0 if np.isnan(each) else min(max(each, dtype.min), dtype.max) for each in map(float, x)]
        return np.array([int(each) for each in exact], dtype.name)
    if dtype.is_float:
        x = x.astype(np.float64)
        if not dtype.has_infinity:
            x = np.minimum(x, dtype.max) if dtype.is_power_of_two else np.clip(x, dtype.min, dtype.max)
    return x.astype(numpy_dtype(dtype))


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_every_pair_of_types(chip):
    sources = [converted(np.array(NUMBERS), dtype) for dtype in TYPES]
    x = np.stack([each.view(f"u{each.itemsize}").astype(np.uint64) for each in sources], 1)
    out = np.zeros((len(NUMBERS), len(TYPES), len(TYPES)), np.uint64)
    with emulated(chip):
        convert_every_pair[len(NUMBERS)](x, out)
    for i, source in enumerate(sources):
        for j, dtype in enumerate(TYPES):
            got = out[:, i, j].astype(f"u{dtype.itemsize}").view(numpy_dtype(dtype))
            assert_same(got, converted(source, dtype), f"{source.dtype} to {dtype}")


def assert_same(got, expected, what):
    is_nan = np.isnan(expected.astype(np.float64))
    assert np.isnan(got[is_nan].astype(np.float64)).all(), what
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes(), f"{what}: {got} for {expected}"


@tz.kernel
def reduce_and_fill(x, sums, products, fills, copies):
    row = tz.program_id(0)
    sums[row] = tz.sum(x[row, tz.span(0, 256)])
    products[row] = x[row, 0] * x[row, 1]
    fills[row, tz.lanes(0, 8)] = tz.splat((row - 2049).to(fills.dtype), 8)
    copies[row, tz.lanes(0, 8)] = x[row, tz.lanes(0, 8)]


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_sums_products_and_vectors_as_float16(chip):
    x = np.random.default_rng(0).integers(-999, 999, (3, 200)).astype(np.float32)
    x[0, :2] = -0.0, 3
    (sums, products), (fills, copies) = np.ones((2, 3), np.float16), np.ones((2, 3, 8), np.float16)
    with emulated(chip):
        reduce_and_fill[3](x, sums, products, fills, copies)
    assert_same(sums, x.sum(1).astype(np.float16), "sums")
    assert_same(products, (x[:, 0] * x[:, 1]).astype(np.float16), "products")
    assert_same(fills, np.repeat(np.arange(3)[:, None] - 2049, 8, 1).astype(np.float16), "splats")
    assert_same(copies, x[:, :8].astype(np.float16), "vectors")
