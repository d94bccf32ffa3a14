"""What `fast_math=True` changes, and where it reaches."""

import numpy as np
import pytest
from gpu_support import running

import terrazzo as tz


@tz.function
def larger(a, b):
    return tz.maximum(a, b)


def drop_nan(x, out, size: tz.Const[int] = 4):
    out[tz.span(0, size)] = larger(x[tz.span(0, size)], 1.0)


def larger_than_one(kernel, dtype=np.float32):
    out = np.zeros(4, dtype)
    kernel[1](np.array([np.nan, -2, 3, np.inf], dtype), out)
    return out


@pytest.mark.parametrize("way", [None, "simulated sm_90"])
def test_it_reaches_helpers_and_is_part_of_the_cache_key(way):
    with running(way):
        for fast_math, first in ((False, np.nan), (True, 1), (False, np.nan)):
            kernel = tz.kernel(fast_math=fast_math)(drop_nan)
            np.testing.assert_array_equal(larger_than_one(kernel), [first, 1, 3, np.inf])


def test_float64_stays_exact():
    assert np.isnan(larger_than_one(tz.kernel(drop_nan, fast_math=True), np.float64)[0])


def test_a_tuned_kernel_keeps_it():
    tuned = tz.autotune({"size": [4]}, progress=False)(tz.kernel(drop_nan, fast_math=True))
    assert larger_than_one(tuned)[0] == 1


def test_it_is_true_or_false():
    with pytest.raises(TypeError, match="fast_math is 'yes'; it should be True or False"):
        tz.kernel(fast_math="yes")


@tz.kernel(fast_math=True)
def combine(halves, singles, out):
    for start in range(0, 1024, 4 * tz.target().threads):
        span = tz.span(start, 4 * tz.target().threads)
        h, x, y = halves.unchecked()[span], singles.unchecked()[0, span], singles.unchecked()[1, span]
        for row, result in enumerate((h * x + y, h * x - y, y - h * x, x * y - h, x / y, x / singles[1, 0])):
            out.unchecked()[row, span] = result


@pytest.mark.parametrize("way", [None, "simulated sm_90", "emulated gfx942"])
def test_multiply_adds_and_quotients(way):
    random = np.random.default_rng(0)
    halves, singles = random.normal(size=1024).astype(np.float16), random.normal(size=(2, 1024)).astype("f4")
    out, h, (x, y) = np.zeros((6, 1024), np.float32), halves.astype(np.float64), singles.astype(np.float64)
    with running(way):
        combine[1](halves, singles, out)
    np.testing.assert_allclose(out[:4], [h * x + y, h * x - y, y - h * x, x * y - h], rtol=0, atol=1e-6)
    np.testing.assert_allclose(out[4:], [x / y, x / y[0]], rtol=3 * 2.0**-24)


def test_nvidia_takes_the_approximate_instructions():
    @tz.kernel(fast_math=True)
    def each(x):
        value = x[0]
        x[0] = tz.exp(value) + tz.log(value) + tz.sqrt(value) + tz.rsqrt(value) + 3 / value

    report = each.report("sm_90")(np.zeros(1, np.float32))
    ptx = report.target.backend.translate(report.llvm_ir)["asm"]
    for name in ("ex2", "lg2", "sqrt", "rsqrt", "rcp"):
        assert f"\t{name}.approx.ftz.f32" in ptx
