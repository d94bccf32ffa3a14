"""Each math function against float64, within its documented ulps."""

import math

import numpy as np
import pytest
import tiers
from gpu_support import AMD_CHIPS, emulated

import terrazzo as tz
from terrazzo.targets.registry import CHIPS
from terrazzo.verify.simulator import arithmetic

# Each function's reference, and its largest error in units in the last place of float32.
FUNCTIONS = {
    tz.exp: (np.exp, 2),
    tz.exp2: (np.exp2, 2),
    tz.log: (np.log, 2),
    tz.log2: (np.log2, 3),
    tz.tanh: (np.tanh, 3),
    tz.sigmoid: (lambda x: 1 / (1 + np.exp(-x)), 3),
    tz.sqrt: (np.sqrt, 0.5),
    tz.rsqrt: (lambda x: 1 / np.sqrt(x), 2),
    tz.expm1: (np.expm1, 3),
    tz.log1p: (np.log1p, 3),
    tz.erf: (np.vectorize(math.erf), 2),
    tz.sin: (np.sin, 2),
    tz.cos: (np.cos, 2),
    tz.tan: (np.tan, 4),
    tz.asin: (np.arcsin, 3),
    tz.acos: (np.arccos, 2),
    tz.atan: (np.arctan, 2),
    tz.abs: (np.abs, 0),
}
UNARY = tuple(FUNCTIONS)
SPECIALS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, 128.0, -103.9, -149.0, -150.0]
NEAREST_RIGHT_ANGLES = [252.89821, 52516.434, 16367173 * 2.0**72]
LANES, BLOCK = 2, 512
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@tz.function
def apply_each(x, out):
    for start in range(tz.thread_id() * LANES, BLOCK, tz.target().threads * LANES):
        lanes = tz.lanes(tz.program_id(0) * BLOCK + start, LANES)
        for row, function in enumerate(UNARY):
            out.unchecked()[row, lanes] = function(x.unchecked()[lanes])


@tz.kernel
def evaluate(x, out):
    apply_each(x, out)


@tz.kernel(fast_math=True)
def evaluate_fast(x, out):
    apply_each(x, out)


def results(x, kernel=evaluate):
    out = np.zeros((len(FUNCTIONS), tz.cdiv(len(x), BLOCK) * BLOCK), x.dtype)
    kernel[out.shape[1] // BLOCK](np.resize(x, out.shape[1]), out)
    return zip(FUNCTIONS, out[:, : len(x)], strict=True)


def sweep(count):
    """Special values, bit patterns of every size, and dense runs where the functions change fastest."""
    spread = np.arange(0, 2**32, 2**30 // count + 1).astype(np.uint32).view(np.float32)
    dense = [np.linspace(-limit, limit, count + 1) for limit in (2, 20, 160)]
    right_angles = np.geomspace(1, 2**18, count // 2).round() * np.pi / 2
    return np.concatenate([SPECIALS, NEAREST_RIGHT_ANGLES, spread, *dense, right_angles]).astype(np.float32)


def errors(got, exact, name):
    """The errors in ulps. Infinities, NaNs and signs have to match exactly."""
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
    assert (np.signbit(got) == np.signbit(rounded))[finite].all(), name
    return np.where(finite, abs(got - exact) / np.spacing(np.minimum(abs(rounded), np.float32(2e38))), 0)


def check_accurate(x):
    for function, got in results(x):
        reference, ulps = FUNCTIONS[function]
        error = errors(got, reference(x.astype(np.float64)), function.__name__)
        judged = ~(x <= -88) if function is tz.sigmoid else True  # below that, it may flush to zero
        assert error.max(where=judged, initial=0) <= ulps, (function.__name__, x[error.argmax()])


def check_fast(x):
    x = x[~(abs(x) < 2.0**-126) | (x == 0)]
    for function, got in results(x, evaluate_fast):
        exact = FUNCTIONS[function][0](x.astype(np.float64))
        error = errors(got, exact, function.__name__)
        ulps = {tz.exp: 4 + 1.25 * abs(x), tz.sigmoid: 7 + 1.25 * abs(x)}.get(function, 4)
        is_flushed = (got == 0) & (abs(exact) < 2.0**-125)
        assert ((error <= ulps) | is_flushed | np.isnan(x)).all(), function.__name__


def test_float32_is_within_its_ulps(cpu_path):
    check_accurate(sweep(100_000))
    check_pairs(10_000)


def test_fast_math_is_within_its_ulps():
    check_fast(sweep(100_000))


@pytest.mark.parametrize("chip", ["gfx942", pytest.param("sm_90", marks=tiers.slow)])
@pytest.mark.parametrize("direction", [pytest.param(-1, marks=tiers.slow), 1])
def test_the_ulps_hold_on_the_worst_chip_that_its_manual_allows(chip, direction, monkeypatch):
    def worst(op):
        name = op.attrs["function"]
        function = (lambda x: 1 / np.sqrt(x)) if name == "rsqrt" else getattr(np, name)
        ulps = min(CHIPS[chip].approximations[name], 2)

        def compute(x):
            exact = function(arithmetic._flushed(x).astype(np.float64))
            step = 2.0 ** (np.floor(np.log2(abs(exact))) - 23)
            farthest = direction * np.floor(direction * exact / step + ulps) * step
            is_plain = ~np.isfinite(farthest) | (abs(np.frexp(exact)[0]) == 0.5)
            return arithmetic._flushed(np.where(is_plain, exact, farthest).astype(np.float32))

        return compute

    monkeypatch.setitem(arithmetic._MAKERS, "approximate", worst)
    with tz.simulate(chip):
        check_accurate(sweep(10_000))
        check_fast(sweep(10_000))
        check_pairs(500)


@tiers.slow
@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_the_binaries_are_within_the_ulps(chip):
    with emulated(chip):
        check_accurate(sweep(1000))
        check_fast(sweep(1000))
        check_pairs(500)


@tz.kernel
def evaluate_pairs(x, y, out):
    size = tz.target().threads * LANES
    for start in range(0, BLOCK, size):
        span = tz.span(tz.program_id(0) * BLOCK + start, size)
        out[0, span], out[1, span] = x[span] ** y[span], tz.atan2(x[span], y[span])


def check_pairs(count, dtype=np.float32):
    special = [0, 1, 2, 3, 0.5, 2.5, 2**24 - 1, 2**24, 1e-45, 1e-39, 3e38, np.inf, np.nan]
    signed = np.concatenate([special, np.negative(special)])
    random = np.random.default_rng(0)
    any_size = random.integers(0, 2**32, (2, count), np.uint32).view(np.float32)
    bases = np.float32([abs(any_size[0]), 1 + any_size[1] % 1e-3, random.uniform(0.5, 2, count)]).ravel()
    in_range = bases, random.uniform(-155, 130, len(bases)) / np.log2(bases)
    whole = random.normal(0, 3, count), random.integers(-40, 40, count)
    parts = np.reshape(np.meshgrid(signed, signed), (2, -1)), any_size, in_range, whole
    x, y = np.concatenate([*parts, random.normal(size=(2, count))], axis=1).astype(np.float32).astype(dtype)
    x, y = (np.where(np.isnan(each), np.nan, each) for each in (x, y))  # C treats signalling NaNs apart
    out = np.zeros((2, len(x)), dtype)
    evaluate_pairs[tz.cdiv(len(x), BLOCK)](x, y, out)
    for got, function, ulps in zip(out, (np.power, np.arctan2), (1, 3), strict=True):
        exact = function(x.astype(np.float64), y.astype(np.float64))
        if dtype is np.float64:
            np.testing.assert_allclose(got, exact, rtol=1e-15, atol=1e-320)
        else:
            assert errors(got, exact, function.__name__).max() <= ulps, function.__name__


def test_float64_matches_numpy():
    check_pairs(100, np.float64)
    x = np.concatenate([SPECIALS, np.linspace(-30, 30, 1001)])
    for function, got in results(x):
        np.testing.assert_allclose(got, FUNCTIONS[function][0](x), rtol=1e-15, err_msg=function.__name__)
