import numpy as np
import pytest
import torch
from gemm_support import BF16
from rows_support import (
    GFX1250,
    SM_90,
    assert_close,
    assert_same_bits,
    assert_same_quantized,
    run,
    signed,
)
from tiers import slow

import terrazzo as tz
from terrazzo.ops.rowwise import reference
from terrazzo.ops.rowwise.norms import decoder_norm


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_any_shape(dtype):
    for shape in ((1, 1), (2, 3, 131), (7, 43, 128), (40, 7168), (600,), (0, 8)):
        x, weight = signed(shape, dtype), signed(shape[-1:], dtype, seed=1)
        assert_close(tz.ops.rms_norm(x, weight, eps=0.01), reference.rms_norm(x, weight, 0.01))
    assert tz.ops.rms_norm(np.ones((3, 0), dtype), np.ones(0, dtype)).shape == (3, 0)


def test_against_torch_without_a_weight():
    x = torch.randn(200, 5, generator=torch.Generator().manual_seed(0)).T
    x[1] = 0
    torch.testing.assert_close(tz.ops.rms_norm(x), torch.nn.functional.rms_norm(x, [200], eps=1e-6))


@pytest.mark.parametrize("way", ["natively", GFX1250, SM_90])
def test_residual(way):
    (x, residual), weight = signed((2, 3, 700)), signed((700,), np.float32)
    with run(way):
        result, total = tz.ops.rms_norm(x, weight, residual=residual)
    assert_same_bits(total, reference.residual_sum(x, residual))
    assert_close(result, reference.rms_norm(total, weight))


@pytest.mark.parametrize("scheme", ["fp8-group128", "int8-row"])
def test_fused_quantisation_is_that_of_the_float32_result(scheme):
    (x, residual), weight = signed((2, 3, 20, 700)), signed((700,))
    values, total = tz.ops.rms_norm(x, weight, residual=residual, out_dtype="float32")
    result, same_total = tz.ops.rms_norm(x, weight, residual=residual, scheme=scheme, max_amax=9)
    assert_same_quantized(result, tz.quantize(values, scheme, max_amax=9))
    assert_same_bits(total, same_total)


@pytest.mark.parametrize(
    "way", ["natively", pytest.param(GFX1250, marks=slow), pytest.param(SM_90, marks=slow)]
)
@pytest.mark.parametrize("columns", [100, 700])
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_rows_whose_squares_leave_float32(way, columns, eps):
    sizes = np.float32([1e19, 1, 1e-19, 1e36, 1e-25, 1e15, 1e-35])[:, None]
    x, weight = signed((7, columns), np.float32) * sizes, signed((columns,), np.float32)
    with run(way):
        assert_close(tz.ops.rms_norm(x, weight, eps=eps), reference.rms_norm(x, weight, eps))


def test_large_rows_with_a_residual_and_fused_quantisation():
    (x, residual), weight = signed((2, 3, 20, 700)) * BF16(1e19), signed((700,))
    result, total = tz.ops.rms_norm(x, weight, residual=residual, scheme="int8-row", max_amax=9)
    expected = np.clip(reference.rms_norm(total, weight), -9, 9)
    assert np.all(abs(result.dequantize() - expected) <= 0.501 * result.scale)


def test_bad_arguments_are_named():
    x = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match=r"weight has shape \(2,\); it should be \[4\]"):
        tz.ops.rms_norm(x, x[:, 0])
    with pytest.raises(ValueError, match="residual has shape"):
        tz.ops.rms_norm(x, residual=x[0])
    with pytest.raises(ValueError, match="eps is -1"):
        tz.ops.rms_norm(x, eps=-1)
    with pytest.raises(TypeError, match="dtype of x is float64"):
        tz.ops.rms_norm(np.ones(4))


@pytest.mark.parametrize(
    "way", ["natively", pytest.param(GFX1250, marks=slow), pytest.param(SM_90, marks=slow)]
)
def test_an_offset_on_the_gains_and_a_scaled_branch(way):
    for width in (32, 700):
        (x, residual), weight = signed((2, 3, width), np.float32), signed((width,), np.float32)
        with run(way):
            alone = decoder_norm(x, weight, 1e-6, 1.0)
            result, total = decoder_norm(x, weight, 1e-6, 1.0, residual, 0.22)
        assert_close(alone, reference.rms_norm(x, 1 + weight))
        assert_same_bits(total, x * np.float32(0.22) + residual)
        assert_close(result, reference.rms_norm(total, 1 + weight))
