"""Slices, joins and gathers of tiles, and sizes that are no power of two, against NumPy."""

import numpy as np
import pytest
import tiers
from gpu_support import WAYS, running
from lang.generated import kernel_of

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
