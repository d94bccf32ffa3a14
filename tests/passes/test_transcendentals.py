import numpy as np
import pytest

import terrazzo as tz

# Each function's reference, and its largest error in units in the last place of float32.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "exp2": (np.exp2, 2),
    "log": (np.log, 2),
    "log2": (np.log2, 3),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
}
SPECIALS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, 128.0, -103.9, -149.0, -150.0]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@tz.kernel
def evaluate(x, out):
    for start in range(0, len(x), 8):
        lanes = tz.lanes(start, 8)
        for row, function in enumerate((tz.exp, tz.exp2, tz.log, tz.log2, tz.tanh, tz.sigmoid)):
            out[row, lanes] = function(x[lanes])


def results(x):
    out = np.zeros((len(FUNCTIONS), len(x)), x.dtype)
    evaluate[1](x, out)
    return zip(FUNCTIONS, out, strict=True)


def test_float32_is_within_its_ulps(cpu_path):
    spread = np.arange(0, 2**32, 9973).astype(np.uint32).view(np.float32)
    dense = [np.linspace(-limit, limit, 100_001) for limit in (2, 160)]
    x = np.concatenate([SPECIALS, spread, *dense]).astype(np.float32)
    for name, got in results(x):
        reference, ulps = FUNCTIONS[name]
        exact = reference(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
        assert (np.signbit(got) == np.signbit(rounded))[finite].all(), name
        judged = finite & (x > -88 if name == "sigmoid" else True)  # below that, it may flush to zero
        assert (abs(got - exact) / np.spacing(abs(rounded)))[judged].max() <= ulps, name


def test_float64_matches_numpy():
    x = np.concatenate([SPECIALS, np.linspace(-30, 30, 1001)])
    for name, got in results(x):
        np.testing.assert_allclose(got, FUNCTIONS[name][0](x), rtol=1e-15, err_msg=name)
