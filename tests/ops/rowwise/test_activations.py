import numpy as np
import pytest
import torch
from gemm_support import BF16
from rows_support import GFX950, SM_90, assert_close, assert_same_quantized, run, signed

import terrazzo as tz
from terrazzo.ops.rowwise import reference


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_halves_of_one_tensor(dtype):
    for shape in ((1, 2), (2, 3, 262), (70, 2048), (1030,), (0, 8), (3, 0)):
        gate, up = np.split(signed(shape, dtype), 2, axis=-1)
        assert_close(tz.ops.silu_mul(gate, up), reference.silu_mul(gate, up))


def test_each_element_is_accurate():
    gate = np.linspace(-80, 80, 100_001, dtype=np.float32)
    ones = np.ones_like(gate)
    np.testing.assert_allclose(tz.ops.silu_mul(gate, ones), reference.silu_mul(gate, ones), rtol=2e-6)
    gate = np.array([-3e38, -200, 200, 3e38, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(tz.ops.silu_mul(gate, ones[:6]), [0, 0, *gate[2:]])


def test_against_torch_on_transposed_tensors():
    gate, up = torch.randn(2, 40, 9, generator=torch.Generator().manual_seed(0)).half().transpose(1, 2)
    expected = torch.nn.functional.silu(gate.float()) * up.float()
    torch.testing.assert_close(tz.ops.silu_mul(gate, up, out_dtype=torch.float32), expected)


@pytest.mark.parametrize(
    ("scheme", "way"),
    [
        *((scheme, "natively") for scheme in ("fp8-group128", "fp8-row", "nvfp4")),
        ("fp8-row", GFX950),
        ("fp8-group128", SM_90),
    ],
)
def test_fused_quantisation_is_that_of_the_float32_result(scheme, way):
    gate, up = signed((2, 40 if way == "natively" else 2, 1100))
    values = tz.ops.silu_mul(gate, up, out_dtype="float32")
    assert_close(values, reference.silu_mul(gate, up))
    with run(way):
        result = tz.ops.silu_mul(gate, up, scheme=scheme)
    assert_same_quantized(result, tz.quantize(values, scheme))


def test_bad_arguments_are_named():
    x = np.ones((2, 2, 4), np.float32)
    with pytest.raises(ValueError, match=r"up has shape \(2, 4\); it should be \[2, 2, 4\]"):
        tz.ops.silu_mul(x, x[0])
    with pytest.raises(ValueError, match="max_amax is given, but there is no scheme"):
        tz.ops.silu_mul(x, x, max_amax=1)
    with pytest.raises(ValueError, match="out_dtype is given, but so is scheme"):
        tz.ops.silu_mul(x, x, scheme="fp8-row", out_dtype="float32")
    with pytest.raises(ValueError, match="scales span rows"):
        tz.ops.silu_mul(x, x, scheme="fp8-tensor")
    with pytest.raises(ValueError, match="gate requires a gradient"):
        tz.ops.silu_mul(torch.ones(2, requires_grad=True), torch.ones(2))
