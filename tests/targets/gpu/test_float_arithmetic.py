"""Cheaper instruction sequences for float32 arithmetic, which have to keep every bit of the result."""

import numpy as np
import pytest
import tiers
from gpu_support import AMD_CHIPS, emulated

import terrazzo as tz

CHIPS = [pytest.param(chip, marks=() if chip == "gfx942" else tiers.slow) for chip in AMD_CHIPS]
SPECIALS = [0.0, -0.0, 1, -1, 6, -98, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 2.0**-126, 3.4e38, 2 - 2.0**-23]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def numbers(shape, dtype, seed):
    """Any bit patterns, and special values."""
    random, size = np.random.default_rng(seed), np.dtype(dtype).itemsize
    patterns = random.integers(0, 256**size, shape, f"u{size}").view(dtype)
    return np.where(random.random(shape) < 0.3, random.choice(SPECIALS, shape).astype(dtype), patterns)


def assert_same_bits(got, expected):
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@tz.kernel
def divide_rows(x, divisors, out):
    tz.set_workgroup(64)
    rows, columns = tz.span(tz.program_id(0) * 64, 64), tz.span(0, 8)
    values = x.unchecked()[rows, columns]
    out.unchecked()[0, rows, columns] = values / divisors.unchecked()[rows][:, None]
    out.unchecked()[1, rows, columns] = values / divisors[tz.program_id(0)]


@pytest.mark.parametrize("chip", [*CHIPS, "sm_90"])
def test_division_by_a_shared_divisor_is_correctly_rounded(chip):
    x, divisors = numbers((4096, 8), np.float32, 0), numbers(4096, np.float32, 1)
    divisors[:64] = np.arange(2, 130, 2)  # with quotients halfway between two subnormals
    x[:64] = divisors[:64, None] * (np.arange(8) + 0.5) * 2.0**-149
    # Whole rows of ordinary sizes, and about the limits of the quick path; then with zeros of either sign.
    random = np.random.default_rng(2)
    exponents = random.choice([-61, -60, -59, -3, 0, 59, 60], (2, 3072))
    x[1024:] = np.ldexp(
        random.uniform(1, 2, (3072, 8)) * random.choice([-1, 1], (3072, 8)), exponents[0, :, None]
    )
    divisors[1024:] = np.ldexp(random.uniform(1, 2, 3072), exponents[1])
    x[3072:, :2], divisors[1024::7], divisors[1025::7] = (0.0, -0.0), 2 - 2.0**-23, -3
    out = np.zeros((2, *x.shape), np.float32)
    with emulated(chip):
        divide_rows[64](x, divisors, out)
    assert_same_bits(out, np.array([x / divisors[:, None], x / divisors[:64].repeat(64)[:, None]]))
    if chip == "gfx942":
        assert "v_div_fixup_f32" not in divide_rows.report(chip)(x, divisors, out).assembly


@tz.kernel
def combine(halves, singles, out):
    lanes = tz.lanes(tz.thread_id() * 4, 4)
    h, x, y = halves.unchecked()[lanes], singles.unchecked()[0, lanes], singles.unchecked()[1, lanes]
    for row, result in enumerate(
        (h + x, h - x, x - h, h * x, h * x + y, x - y, 1 - x, (h * x).to(tz.float16))
    ):
        out.unchecked()[row, lanes] = result


@pytest.mark.parametrize("chip", CHIPS)
def test_sums_and_products_as_multiply_adds(chip):
    h, singles = numbers(1024, np.float16, 0), numbers((2, 1024), np.float32, 1)
    out, (x, y) = np.zeros((8, 1024), np.float32), singles
    with emulated(chip):
        combine[1](h, singles, out)
    assert_same_bits(
        out, np.array([h + x, h - x, x - h, h * x, h * x + y, x - y, 1 - x, (h * x).astype(np.float16)])
    )
    assembly = combine.report(chip)(h, singles, out).assembly
    assert "v_fma_mix_f32" in assembly
    assert "v_sub_f32" not in assembly or chip.startswith(("gfx11", "gfx12"))


@tz.kernel
def unpack(words, out):
    thread, order = tz.thread_id(), tz.vector((0, 4, 1, 5, 2, 6, 3, 7), tz.int32)
    for row, shifts in enumerate((order * 4, order * 4 + 4, order * 2)):
        codes = tz.splat(words.unchecked()[thread], 8) >> shifts & 15
        out.unchecked()[row, thread, tz.lanes(0, 8)] = codes.to(tz.float32)


@pytest.mark.parametrize("chip", CHIPS)
def test_nibbles_as_floats(chip):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 256, np.int32)
    out, order = np.zeros((3, 256, 8), np.float32), np.array([0, 4, 1, 5, 2, 6, 3, 7])
    with emulated(chip):
        unpack[1](words, out)
    shifts = np.array([order * 4, order * 4 + 4, order * 2])
    np.testing.assert_array_equal(out, words[:, None].astype(np.int64) >> shifts[:, None] & 15)
    assert "v_cvt_f32_ubyte3" in unpack.report(chip)(words, out).assembly
