import pytest
import torch
from compat.support import E2M1, FP8, nibbles, powers, randn, raw, scales, spread
from tiers import slow

from terrazzo.compat import aiter, fbgemm
from terrazzo.compat.aiter import QuantType

X = (randn(6, 256) * scales(6, 8).repeat_interleave(32, 1) * 64).bfloat16()
X[2] = 0
BOUND = torch.tensor([3.0])


def quantized(block, least=0.0, most=None, dtype=FP8):
    """Codes and scales, in float32 as the libraries have them."""
    amax = torch.nn.functional.max_pool2d(X.float().abs()[None], block, ceil_mode=True)[0].clamp(least, most)
    limit = 448 if dtype == FP8 else 127
    scale = torch.where(amax == 0, 1, amax / limit)
    return (X.float() / spread(scale, X, block).float()).clamp(-limit, limit).to(dtype), scale


def check(found, wanted, shape):
    assert found[0].dtype == wanted[0].dtype and torch.equal(
        raw(found[0]), raw(wanted[0]).view(found[0].shape)
    )
    assert found[1].shape == shape and torch.equal(found[1].flatten(), wanted[1].flatten())


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_aiters_scales_in_float32(dtype):
    by_rows, by_groups, whole = (quantized(each, dtype=dtype) for each in ((1, 256), (1, 128), (6, 256)))
    check(aiter.pertoken_quant(X.view(2, 3, 256), quant_dtype=dtype), by_rows, (2, 3, 1))
    check(aiter.per_token_quant_hip(X, quant_dtype=dtype), by_rows, (6, 1))
    check(aiter.per_tensor_quant(X, quant_dtype=dtype), whole, (1,))
    for look_up in (aiter.get_torch_quant, aiter.get_triton_quant):
        check(look_up(QuantType.per_1x128)(X, quant_dtype=dtype), by_groups, (6, 2))
    check(aiter.get_hip_quant(QuantType.per_Tensor)(X, quant_dtype=dtype), whole, (1,))
    assert aiter.get_hip_quant(QuantType.No)(X, quant_dtype=dtype) == (X, None)


def test_aiter_truncates_integers_and_takes_a_scale():
    codes, scale = aiter.pertoken_quant(torch.tensor([[254, 1.8, -1.8, 3.2]]).bfloat16(), torch.tensor([2.0]))
    assert codes.tolist() == [[127, 0, 0, 1]] and scale.tolist() == [2]


def test_aiters_groups():
    codes, scale = quantized((1, 32), 1e-10)
    check(aiter.per_1x32_mx_quant_hip(X, quant_dtype=FP8), (codes, scale), (6, 8))
    check(aiter.per_group_quant_hip(X, None, FP8, 32, transpose_scale=True), (codes, scale.T), (6, 8))
    wanted = scale.double().log2().ceil().exp2()
    for codes, found in (
        aiter.per_group_quant_hip(X, None, FP8, 32, scale_type=aiter.dtypes.fp8_e8m0),
        aiter.per_1x32_mx_quant_hip(X, quant_dtype=FP8, scale_type=aiter.dtypes.fp8_e8m0),
    ):
        assert torch.equal(powers(found), wanted)
        assert torch.equal(raw(codes), raw((X / spread(wanted, X, (1, 32))).float().to(FP8)))


EXPONENTS = [
    lambda amax: amax.log2().floor() - 2,
    lambda amax: (amax / 6).log2().ceil(),
    lambda amax: (amax / 1.75).log2().floor() - 1,
    lambda amax: amax.log2().ceil() - 2,
]


@pytest.mark.parametrize("mode", range(4))
def test_aiters_fp4(mode):
    codes, scale = aiter.per_1x32_f4_quant(X, round_mode=mode)
    assert (codes.dtype, scale.dtype) == (aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0)
    amax = X.double().view(6, 8, 32).abs().amax(-1)
    assert torch.equal(raw(scale).double(), (EXPONENTS[mode](amax) + 127).clamp(min=0))
    exact = X / spread(powers(scale), X, (1, 32))
    assert torch.equal((E2M1[nibbles(codes)] - exact).abs(), (E2M1 - exact[..., None]).abs().amin(-1))
    if mode == 1:
        down, down_scale = aiter.per_1x32_f4_quant(X.T.contiguous(), pack_dim=0)
        assert torch.equal(raw(down).T, raw(codes)) and torch.equal(raw(down_scale).T, raw(scale))
        assert raw(aiter.per_1x32_mx_quant_hip(X)[1])[2].tolist() == [92] * 8
    if mode == 2:
        _, shuffled = aiter.per_1x32_f4_quant_triton(X, shuffle=True)
        assert torch.equal(raw(shuffled), aiter.shuffle_scale(raw(scale)))


def test_fbgemms_operators():
    check(fbgemm.quantize_fp8_per_row(X.view(2, 3, 256), None, BOUND), quantized((1, 256), 1 / 512, 3), (6,))
    check(fbgemm.quantize_fp8_per_col(X), quantized((6, 1), 1 / 512), (256,))
    check(fbgemm.quantize_fp8_per_tensor(X), quantized((6, 256)), ())
    first_row = float(X[0].abs().max())
    assert first_row < X.abs().max()
    check(fbgemm.quantize_fp8_per_tensor(X, torch.tensor([1])), quantized((6, 256), 0, first_row), ())


def test_mslks_functions():
    check(fbgemm.quantize_fp8_row(X.view(2, 3, 256), BOUND), quantized((1, 256), 1 / 512, 3), (2, 3))
    check(fbgemm.quantize_fp8_row(X, use_triton=False), quantized((1, 256), 1e-12), (6,))
    check(fbgemm.quantize_fp8_block(X), quantized((256, 256)), (1, 1))
    check(fbgemm.quantize_fp8_block(X, 4, 96), quantized((4, 96)), (2, 3))
    codes, scale = quantized((1, 128), 1e-12)
    check(fbgemm.quantize_fp8_group(X, k_major=False), (codes, scale.T), (2, 6))
    check(fbgemm.quantize_fp8_tensor(X), quantized((6, 256)), ())


def test_no_rows():
    assert [each.shape for each in aiter.per_group_quant_hip(X[:0], None, FP8, 32)] == [(0, 256), (0, 8)]
    assert [each.shape for each in aiter.per_1x32_f4_quant(X[:0], shuffle=True)] == [(0, 128), (0, 8)]
    assert [each.shape for each in fbgemm.quantize_fp8_block(X[:0])] == [(0, 256), (0, 1)]


@slow
def test_the_gated_norms_fnuz_codes_reach_224():
    (x, z), w, fnuz = randn(2, 3, 256), randn(256), torch.float8_e4m3fnuz
    x[:, 0], z[:, 0], w[0] = -1e-9, 1, 1  # rounds to -0, whose bits are NaN in e4m3fnuz
    codes, found = aiter.fused_rms_gated_fp8_group_quant(x, w, None, z, 1e-5, out_dtype=fnuz, group_size=128)
    y = (torch.rms_norm(x.double(), [256], w.double(), 1e-5) * z * z.sigmoid()).view(3, 2, 128)
    wanted = y.abs().amax(2) / 224
    torch.testing.assert_close(found, wanted.float())
    assert codes.dtype == fnuz and torch.equal(raw(codes), raw((y / wanted[..., None]).to(fnuz).flatten(1)))
