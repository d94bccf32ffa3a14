import pytest
from rows_support import GFX942, SM_90, assert_close, assert_same_bits, assert_same_quantized, run, signed
from tiers import slow

import terrazzo as tz
from terrazzo.ops.rowwise import reference


@slow
@pytest.mark.parametrize("way", [GFX942, SM_90])
@pytest.mark.parametrize("columns", [2048, 3000, 9000])
def test_a_gpu_fits_its_workgroups_to_long_rows(way, columns):
    (x, residual), weight = signed((2, 2, columns)), signed((columns,))
    schemes = "fp8-group128", "fp8-row", "nvfp4"
    with run(way):
        (result, total), product = tz.ops.rms_norm(x, weight, residual=residual), tz.ops.silu_mul(x, residual)
        quantized = [tz.quantize(x, scheme) for scheme in schemes]
    assert_same_bits(total, reference.residual_sum(x, residual))
    assert_close(result, reference.rms_norm(total, weight))
    assert_close(product, reference.silu_mul(x, residual))
    for each, scheme in zip(quantized, schemes, strict=True):
        assert_same_quantized(each, tz.quantize(x, scheme))
