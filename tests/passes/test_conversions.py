"""Every narrow float's code, and every tie between two, against ml_dtypes and exact arithmetic."""

import numpy as np
import pytest
from lang.generated import numpy_dtype

import terrazzo as tz

NARROW = (tz.float8_e4m3fn, tz.float8_e5m2, tz.float16, tz.bfloat16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@tz.kernel
def convert_to_each(x, a, b, c, d, e, lanes: tz.Const[int]):
    for start in range(0, len(x), lanes):
        index = tz.lanes(start, lanes) if lanes > 1 else start
        for out in (a, b, c, d, e):
            out[index] = x[index].to(out.dtype)


def converted(x, dtypes=(*NARROW, tz.float32), lanes=64):
    outs = [np.zeros(len(x), numpy_dtype(dtype)) for dtype in dtypes]
    convert_to_each[1](x, *outs, lanes)
    return dict(zip(dtypes, outs, strict=True))


def every_code(dtype):
    return np.arange(2**dtype.bits).astype(f"uint{dtype.bits}").view(numpy_dtype(dtype))


def assert_same_numbers(got, expected):
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def assert_converts_as_ml_dtypes(x, lanes=64):
    for dtype, got in converted(x, lanes=lanes).items():
        wide = x.astype(np.float32)
        wide = np.clip(wide, -448, 448) if dtype is tz.float8_e4m3fn else wide
        assert_same_numbers(got, wide.astype(got.dtype))


def ladder(dtype):
    """The format's finite values from zero up, and the points halfway between them."""
    values = every_code(dtype).astype(np.float64)[: 2 ** (dtype.bits - 1)]
    values = values[np.isfinite(values)]
    return values, (values[:-1] + values[1:]) / 2


def ties_and_specials():
    ties = np.concatenate([*(ladder(dtype)[1] for dtype in NARROW), [464, 61440, 65520]]).astype(np.float32)
    specials = np.array([0, 1, 0x7F7F8000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF], np.uint32)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), specials.view(np.float32)])
    return np.concatenate([x, -x])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_converts_to_every_format(dtype, cpu_path):
    assert_converts_as_ml_dtypes(every_code(dtype))


def test_ties_round_to_even(cpu_path):
    assert_converts_as_ml_dtypes(ties_and_specials())


def test_scalars_convert_as_vectors_do():
    for x in (ties_and_specials(), *map(every_code, NARROW)):
        assert_converts_as_ml_dtypes(x, lanes=1)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_float64_rounds_once(dtype):
    values, ties = ladder(dtype)
    x = np.concatenate([np.nextafter(ties, 0), -np.nextafter(ties, np.inf), [np.nan, 1e300, -1e-300]])
    largest = np.inf if dtype.has_infinity else 448
    expected = np.concatenate([values[:-1], -values[1:], [np.nan, largest, -0.0]])
    assert_same_numbers(converted(x, lanes=4)[dtype], expected)


@pytest.mark.parametrize("source", ["int32", "int64", "uint64"])
def test_wide_integers_round_once(source):
    unit = 2 ** (np.iinfo(source).bits - 9)
    signs = (1,) if source == "uint64" else (1, -1)
    x = [sign * (step * unit + unit // 2 + nudge) for sign in signs for step, nudge in ((128, 1), (129, -1))]
    got = converted(np.array(x, source), lanes=4)[tz.bfloat16]
    assert got.astype(np.float64).tolist() == [sign * 129 * unit for sign in signs for _ in range(2)]


def test_constants_round_once():
    @tz.kernel
    def store(out):
        out[0] = 1 + 2**-8 + 2**-40

    out = np.zeros(1, numpy_dtype(tz.bfloat16))
    store[1](out)
    assert float(out[0]) == 1 + 2**-7


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_truncate_and_saturate_to_integers(source):
    x = np.array([0.9, -0.9, -1.5, 127.9, 128, -129, 255.5, 2**31, -(2**31), 2**63, 2**64, -1e30], source)
    integers = (tz.int8, tz.uint8, tz.int32, tz.int64, tz.uint64)
    for dtype, got in converted(np.append(x, np.array([np.nan, np.inf], source)), integers, 4).items():
        info = np.iinfo(dtype.name)
        assert got.tolist() == [*(min(max(int(each), info.min), info.max) for each in x), 0, info.max]
