"""Norms, activations, quantisers, shuffles, RoPE and cache writes, against AITER's references.

A reference is given float32 copies of bfloat16 inputs where it would otherwise round its own intermediates.
"""

import pytest
import torch
from compat.references.checkout import triton_test, upstream
from compat.references.tensors import (
    F32,
    FP8,
    TIGHT,
    close,
    empty,
    exponents,
    fp4,
    interleaved,
    ints,
    randn,
    same,
    same_codes,
    scales,
    values,
)
from tiers import slow

from terrazzo.compat import aiter

pytestmark = slow


def floats(*tensors):
    return [each.float() for each in tensors]


def test_norms():
    reference = upstream("op_tests.test_rmsnorm2d").run_torch
    (x, residual), (w, b), (out, total) = randn(2, 5, 256), randn(2, 256), empty(2, 5, 256)
    close(aiter.rms_norm(x, w, 1e-5), reference(*floats(x, w), 1e-5)[0])
    aiter.rmsnorm2d_fwd_with_add(out, x, residual, total, w, 1e-5)
    same(total, reference(x, w, 1e-5, residual)[1])
    close(out, reference(*floats(total, w), 1e-5)[0])
    wanted, _ = upstream("op_tests.test_layernorm2d").run_torch(*floats(x, w, b), 1e-5)
    close(aiter.layernorm2d_fwd(x, w, b, 1e-5), wanted)
    wanted = triton_test("normalization.test_fused_add_rmsnorm_pad").run_torch(
        *floats(x, w), 1e-5, residual, 96
    )
    for pair in zip(aiter.fused_add_rmsnorm_pad(x, w, 1e-5, residual, 96), wanted, strict=True):
        close(*pair)


def test_quantising_norms():
    reference = upstream("op_tests.test_rmsnorm2dFusedAddQuant").run_torch
    (x, residual, k), (w, b) = randn(3, 8, 256, dtype=F32), randn(2, 256, dtype=F32)
    total, new_k = empty(2, 8, 256, dtype=F32)
    for dtype in (FP8, torch.int8):
        found = empty(8, 256, dtype=dtype), empty(8, 1, dtype=F32)
        aiter.rmsnorm2d_fwd_with_add_dynamicquant(found[0], x, residual, total, found[1], w, 1e-5)
        same_codes(found, reference(x, w, 1e-5, residual, q_dtype=dtype)[:3:2])
    found = empty(8, 256, dtype=FP8), empty(8, 2, dtype=F32)
    aiter.fused_qk_rmsnorm_group_quant(*found, x, w, 1e-5, None, new_k, total, k, b, 0.5, residual)
    reference = upstream("op_tests.test_fused_qk_rmsnorm_group_quant").run_torch_ref
    wanted, _, *others = reference(x, w, 1e-5, k, b, 0.5, 128, residual, False)
    same_codes(found, wanted)
    close(torch.stack([new_k, total]), torch.stack(others), TIGHT)
    found, *rest = aiter.fused_rms_fp8_group_quant(x, w, 1e-5, k, b, 0.5, 128, FP8, residual, True)
    reference = triton_test("quant.test_fused_fp8_quant").run_torch_rms_fp8_group_quant
    wanted, *others = reference(x, w, 1e-5, k, b, 0.5, residual, FP8, 128)
    same_codes(found, wanted)
    close(torch.stack(rest), torch.stack(others), TIGHT)


@pytest.mark.parametrize(("is_first", "activation"), [(True, "silu"), (False, "silu"), (False, "sigmoid")])
def test_gated_norm(is_first, activation):
    reference = triton_test("quant.test_fused_rms_gated_fp8_group_quant").ref_rmsnorm_quant
    (x, z), (w, b) = randn(2, 8, 256, dtype=F32), randn(2, 256, dtype=F32)
    options = {"norm_before_gate": is_first, "activation": activation, "group_size": 128}
    found = aiter.fused_rms_gated_fp8_group_quant(x, w, b, z, 1e-5, **options)
    if not is_first:  # the reference then forgets the gate, which AITER's kernel applies to x
        x = x * getattr(torch.nn.functional, activation)(z)
    same_codes(found, reference(x, w, b, z, 1e-5, is_first, activation, -448, 448, 128))


@pytest.mark.parametrize("limit", [0.0, 2.0])
def test_activations(limit):
    x, out = randn(3, 512) * 3, empty(3, 256)
    aiter.silu_and_mul(out, x, limit)
    close(out, upstream("op_tests.test_activation").torch_silu_and_mul(x.float(), limit))
    wanted = triton_test("fusions.test_fused_clamp_act_mul")._torch_reference(x.float(), limit, None, None)
    close(aiter.fused_clamp_act_mul(x, swiglu_limit=limit), wanted)


def test_quantisers():
    reference, x = upstream("aiter.ops.quant"), randn(64, 256)
    calls = [
        (name, {"quant_dtype": dtype})
        for name in ("pertoken_quant", "per_tensor_quant")
        for dtype in (FP8, torch.int8)
    ]
    calls += [("per_1x32_f4_quant", {"round_mode": mode}) for mode in range(4)]
    for name, options in calls:
        for pair in zip(*(getattr(each, name)(x, **options) for each in (aiter, reference)), strict=True):
            same(*pair)
    wanted = triton_test("quant.test_quant_mxfp4").torch_dynamic_mxfp4_quant(x)
    for pair in zip(aiter.triton_dynamic_mxfp4_quant(x), wanted, strict=True):
        same(*pair)
    wanted = triton_test("quant.test_quant_mxfp8").torch_mxfp8_quant_from_fp32(x.float())
    for pair in zip(aiter.dynamic_mxfp8_quant(x), wanted, strict=True):
        same(*pair)


def test_shuffles():
    reference, (w, scale) = upstream("aiter.ops.shuffle"), fp4(2, 64, 256)
    same(aiter.shuffle_weight(w), reference.shuffle_weight(w))
    same(aiter.shuffle_scale(rows := exponents(256, 16)), reference.shuffle_scale(rows))
    for gate_up in (True, False):
        same(*(each.shuffle_weight_a16w4(w, 16, gate_up) for each in (aiter, reference)))
        same(*(each.shuffle_scale_a16w4(scale.flatten(0, 1), 2, gate_up) for each in (aiter, reference)))
    reference = upstream("aiter.ops.triton.utils.shuffle")
    for chip, width in (("gfx950", 8), ("gfx1250", 4), ("gfx1250", 8)):
        same(*(each.shuffle_scale_moe(scale.mT, chip, 32, width) for each in (aiter, reference)))
    same(aiter.moe_weight_decode_view(w), reference.moe_weight_decode_view(w))


def test_hyper_connections():
    reference, streams, x, out = upstream("op_tests.test_mhc"), randn(3, 4, 64), randn(3, 64), empty(3, 4, 64)
    given = (
        streams,
        randn(24, 256, dtype=F32) / 16,
        scales(3),
        randn(24, dtype=F32),
        1e-6,
        1e-6,
        1e-6,
        2.0,
        20,
    )
    found, wanted = aiter.mhc_pre(*given), reference.mhc_pre_ref(*given)
    for *pair, tolerance in zip(found, wanted, (TIGHT, TIGHT, 4e-3), strict=True):
        close(*pair, tolerance)
    aiter.mhc_post(out, x, streams, *found[:2])
    close(out, reference.mhc_post_ref(x, streams, *found[:2]))


@pytest.mark.parametrize("style", [0, 1])
@pytest.mark.parametrize("nope_first", [False, True])
def test_rope(style, nope_first):
    reference, angles, (x, y) = (
        upstream("op_tests.test_rope"),
        torch.randn(5, 1, 1, 16),
        randn(2, 5, 2, 3, 64),
    )
    wanted = reference.ref_rope_sbhd_fwd(x.float(), angles, reference.RotateStyle(style), True, nope_first)
    aiter.rope_cached_2c_fwd_inplace(x, y, angles.cos(), angles.sin(), style, True, nope_first)
    close(x, wanted)


def test_inverse_rope():
    reference, places = upstream("op_tests.test_inverse_rope_group_quant"), torch.tensor([4, 0, 7])
    given = randn(3, 4, 128), places, *randn(2, 9, 32), 2
    codes, powers = aiter.inverse_rope_group_quant(*given)
    wanted, wanted_powers = reference.run_torch(*given, 128, 64)
    same(powers, wanted_powers)
    close(values(codes, powers), wanted, TIGHT)


@pytest.mark.parametrize("is_asm", [False, True])
def test_cache_writes(is_asm):
    reference, (k, v), slots = (
        upstream("op_tests.test_kvcache"),
        randn(2, 1, 3, 2, 128),
        torch.tensor([40, 3, 17]),
    )
    caches = interleaved(*randn(2, 3, 16, 2, 128), is_asm)
    wanted = reference.run_torch(k, v, *(each.clone() for each in caches), slots, 16, 8, is_asm)
    aiter.reshape_and_cache(k[0], v[0], *caches, slots, "auto", asm_layout=is_asm)
    for pair in zip(caches, wanted, strict=False):
        same(*pair)


def test_latent_cache():
    reference = upstream("op_tests.test_concat_cache_mla").run_torch_concat
    rows, slots, scale, cache = (
        randn(3, 576).split(512, 1),
        torch.tensor([5, 2, 3]),
        scales(1),
        empty(4, 2, 576, dtype=FP8),
    )
    aiter.concat_and_cache_mla(*rows, cache, slots, "fp8", scale)
    same(cache, reference(*rows, empty(4, 2, 576), slots, "fp8", scale, FP8))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_gather_kv_b_proj(is_shuffled):
    reference, w, w_scale = triton_test("test_gather_kv_b_proj"), randn(512, 512, dtype=FP8), scales(4, 4)
    given = randn(4, 2, 576, dtype=FP8), torch.tensor([0.5]), ints(0, 1, 3), ints(2, 0, 3), ints(0, 2, 5)
    found = empty(5, 2, 192), empty(5, 2, 128)
    aiter.gather_kv_b_proj(
        *given, aiter.shuffle_weight(w) if is_shuffled else w, w_scale, *found, is_shuffled
    )
    for each, wanted in zip(found, reference.ref_gather_kv_b_proj(*given, w, w_scale), strict=True):
        close(each, wanted.view(each.shape))
