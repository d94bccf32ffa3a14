import numpy as np
import pytest
import torch
from rows_support import GFX942, SM_90, assert_close, run, signed

import terrazzo as tz
from terrazzo.ops.rowwise import reference


def tables(pairs):
    angles = np.arange(50)[:, None] * 10000.0 ** (-np.arange(pairs) / pairs)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


@pytest.mark.parametrize(
    ("way", "interleaved"), [("natively", True), ("natively", False), (GFX942, False), (SM_90, True)]
)
def test_whole_and_partial_rotations(way, interleaved):
    for shape, pairs in (((2, 2, 9, 128), 64), ((3, 2, 81), 21), ((0, 2, 8), 4)):
        x, positions = signed(shape), np.random.default_rng(0).integers(0, 50, shape[:-2])
        with run(way):
            result = tz.ops.rope(x, *tables(pairs), positions, interleaved=interleaved)
        assert_close(result, reference.rope(x, *tables(pairs), positions, interleaved=interleaved))


def test_against_llamas_formula_on_a_transposed_tensor():
    x = torch.randn(2, 3, 5, 16, generator=torch.Generator().manual_seed(0))
    cos, sin = map(torch.from_numpy, tables(8))
    turned = torch.cat([-x[..., 8:], x[..., :8]], -1)
    expected = x * cos[:5].repeat(1, 2) + turned * sin[:5].repeat(1, 2)
    result = tz.ops.rope(x.transpose(1, 2), cos, sin, torch.arange(5).expand(2, 5))
    torch.testing.assert_close(result.transpose(1, 2), expected)


@pytest.mark.parametrize(
    ("pairs", "positions", "message"),
    [
        (4, [0, 50], "positions holds 50; cos and sin have 50 rows"),
        (4, [-1, 0], "positions holds -1"),
        (5, [0, 0], "only 4 pairs"),
        (4, [0], r"positions has shape \(1,\); it should be \[2\]"),
    ],
)
def test_bad_arguments_are_named(pairs, positions, message):
    with pytest.raises(ValueError, match=message):
        tz.ops.rope(signed((2, 1, 8)), *tables(pairs), np.array(positions))
