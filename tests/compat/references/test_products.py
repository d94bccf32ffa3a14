"""GEMMs, routers and mixtures of experts, against AITER's references."""

from types import SimpleNamespace

import pytest
import torch
from compat.references.checkout import triton_test, upstream
from compat.references.tensors import (
    BF16,
    F32,
    FP8,
    TIGHT,
    close,
    empty,
    exponents,
    fp4,
    ints,
    randn,
    same,
    scales,
    values,
)
from tiers import slow

from terrazzo.compat import aiter
from terrazzo.compat.aiter import ActivationType, QuantType

pytestmark = slow
FP4 = aiter.dtypes.fp4x2


def test_fp8_gemms():
    reference = upstream("op_tests.test_gemm_a8w8").run_torch
    x, w, bias = randn(3, 256, dtype=FP8), randn(128, 256, dtype=FP8), randn(128, dtype=F32)
    shuffled, rows, blocks = (
        aiter.shuffle_weight(w),
        (scales(3, 1), scales(128, 1)),
        (scales(3, 2), scales(1, 2)),
    )
    close(aiter.gemm_a8w8(x, w, *rows, bias), reference(x, w, *rows, bias, F32))
    close(aiter.gemm_a8w8_bpreshuffle(x, shuffled, *rows), reference(x, w, *rows, None, F32))
    wanted = upstream("op_tests.test_gemm_a8w8_blockscale").run_torch(x, w, *blocks, F32)
    close(aiter.gemm_a8w8_blockscale(x, w, *blocks), wanted)
    close(aiter.gemm_a8w8_blockscale_bpreshuffle(x, shuffled, blocks[0].T.contiguous().T, blocks[1]), wanted)
    wanted = triton_test("gemm.basic.test_gemm_a8w8_blockscale").run_torch(x, w, *blocks, F32)
    close(aiter.triton_gemm_a8w8_blockscale(x, w, *blocks, skip_reduce=True), wanted)


def test_mx_gemms():
    reference, (x, xs), (w, ws) = upstream("op_tests.test_gemm_a4w4").run_torch, fp4(3, 256), fp4(32, 256)
    shuffled = aiter.shuffle_weight(w), aiter.shuffle_scale(xs), aiter.shuffle_scale(ws)
    close(aiter.gemm_a4w4(x, *shuffled), reference(x, w, xs, ws, F32))
    reference = triton_test("gemm.basic.test_gemm_afp4wfp4").run_torch
    close(aiter.gemm_afp4wfp4(x, w, xs, ws), reference(x, w, xs, ws, F32))
    x, rows = randn(3, 256, dtype=FP8), scales(3, 1)
    reference = triton_test("gemm.basic.test_gemm_a8wfp4").run_torch_emulation
    close(aiter.gemm_a8wfp4(x, w, empty(3, 32), rows, ws), reference(x, w, rows, ws, F32))
    given = x, randn(128, 256, dtype=FP8), xs, exponents(1, 2)
    close(
        aiter.gemm_afp8wfp8(*given),
        triton_test("gemm.basic.test_gemm_afp8wfp8").run_torch_gemm_afp8wfp8(*given, F32),
    )


def test_batched_gemms():
    """AITER's kernels quantise x, and its references do not. So x holds values that quantise exactly."""
    reference, (w, ws) = triton_test("gemm.batched.test_batched_gemm_a16wfp4").run_torch, fp4(2, 32, 256)
    x = values(*fp4(2, 3, 256)).to(BF16)
    close(aiter.batched_gemm_a16wfp4(x, w, ws), reference(x, w, ws, F32))
    name = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
    x, w, scale = (
        (randn(2, 3, 256) * 90).to(FP8).to(BF16),
        randn(2, 128, 256, dtype=FP8),
        torch.tensor([0.25]),
    )
    x[..., ::128] = 448
    wanted = triton_test(f"gemm.batched.test_{name}").run_torch(x, w, scale)
    close(getattr(aiter, name)(x, w, scale, transpose_bm=True), wanted)


def same_routes(found, wanted):
    """Weights and ids, [T, k], in any order of their slots."""
    (ids, order), (wanted_ids, wanted_order) = found[1].sort(), wanted[1].sort()
    same(ids, wanted_ids.int())
    close(found[0].gather(1, order), wanted[0].gather(1, wanted_order), TIGHT)


def test_routers():
    reference, logits, bias = upstream("aiter.ops.topk"), randn(9, 32, dtype=F32), randn(32, dtype=F32) / 8
    found = empty(9, 4, dtype=F32), empty(9, 4, dtype=torch.int32)
    aiter.biased_grouped_topk(logits, bias, *found, 4, 2, True)
    same_routes(found, reference.biased_grouped_topk_torch(logits, bias, 4, True, 4, 2))
    aiter.grouped_topk(logits, *found, 4, 2, False)
    same_routes(found, reference.grouped_topk_torch(logits, 4, False, 4, 2))
    reference = upstream("op_tests.test_moe_topk_gating")
    aiter.topk_gating(*found, logits, bias, True, 2.5)
    same_routes(found, reference.ref_softplus(logits, bias, 4, True, 2.5))
    aiter.topk_gating(*found, logits, bias, False, 2.5, "softmax")
    same_routes(found, reference.ref_softmax(logits, bias, 4, 2.5))
    ids, sources = empty(2, 9, 2, dtype=torch.int32)
    aiter.topk_softmax(found[0], ids, sources, logits, True, 2, "sigmoid")
    wanted = upstream("op_tests.test_moeTopkSoftmax").test_nofuse_shared(logits, 2, True, 2)
    close(found[0], wanted[0], TIGHT)
    same(ids, wanted[1].int())


def test_sorting():
    reference, (weights, ids) = upstream("op_tests.test_moe_sorting"), randn(9, 5, dtype=F32).topk(2)
    mask = ints(1, 0, 1, 1, 1)
    entries, gates, owners, counts = reference.run_torch_moe_sorting(ids, weights, 5, 4, mask)
    found, used = aiter.moe_sorting(ids.int(), weights, 5, 8, BF16, 4, mask), int(counts[0])
    is_real = entries[:used] % (1 << 24) < 9
    same(found[3], counts)
    same(found[0][:used], entries[:used])
    same(found[1][:used][is_real], gates[:used][is_real])
    same(found[2][: used // 4], owners[: used // 4])


@pytest.mark.parametrize("renorm", [False, True])
def test_triton_routers(renorm):
    reference, logits, bias = triton_test("moe.test_moe_routing"), randn(9, 8, dtype=F32), randn(8, dtype=F32)
    options = {"score_mode": "sqrtsoftplus", "renorm": renorm, "routed_scaling_factor": 1.5}
    hashed = logits, ints([6, 1], [0, 6], [3, 2]), torch.randint(3, (9,), dtype=torch.int32), 2, 16
    for (data, *found), (counts, *wanted, gates, _) in (
        (
            aiter.routing(logits, 2, bias=bias, **options),
            reference.routing_score_mode_torch(logits, 2, 16, bias=bias, **options),
        ),
        (aiter.routing_from_hash(*hashed, **options), reference.routing_from_hash_torch(*hashed, **options)),
    ):
        same(data.expt_hist, counts)
        same(torch.stack(found), torch.stack(wanted))
        close(data.gate_scal, gates, TIGHT)


def test_triton_moe():
    reference = upstream("aiter.ops.triton.moe.moe_op_gemm_a16w4").moe_gemm_torch
    (w, ws), x, bias = fp4(4, 64, 256), randn(9, 256) / 4, randn(4, 64, dtype=F32)
    data, gather, scatter = aiter.routing(randn(9, 4, dtype=F32), 2)
    given, exact = (bias, data, gather, scatter, data.gate_scal), values(w, ws).mT.float()
    found = aiter.moe_gemm_a16w4(
        x, w.mT, None, ws.mT, None, None, *given, apply_swiglu=True, alpha=1.7, limit=3.0
    )
    close(found, reference(x.float(), exact, *given, True, 1.7, 3.0))
    codes = aiter.dynamic_mxfp8_quant(x)
    found = aiter.moe_gemm_a8w4(codes[0], w.mT, codes[1], ws.mT, None, None, *given)
    reference = upstream("aiter.ops.triton.moe.moe_op_gemm_a8w4").moe_gemm_torch
    close(found, reference(values(*codes).float(), exact, *given))


@pytest.mark.parametrize(
    ("kind", "activation", "static"),
    [
        (QuantType.No, ActivationType.Gelu, None),
        (QuantType.per_Token, ActivationType.Silu, None),
        (QuantType.per_Tensor, ActivationType.Silu, None),
        (QuantType.per_Tensor, ActivationType.Silu, (0.003, 0.05)),
        (QuantType.per_1x128, ActivationType.Silu, None),
        (QuantType.per_1x32, ActivationType.Silu, None),
    ],
)
def test_fused_moe(kind, activation, static):
    reference, quantizers = upstream("aiter.fused_moe"), upstream("aiter.ops.quant")
    x, weights, ids = randn(3, 256) / 8, scales(3, 2), ints([0, 2], [1, 0], [2, 1])
    a1, a2 = (None, None) if static is None else torch.tensor(static)[:, None]

    def layer(rows):
        if kind == QuantType.per_1x32:
            codes, scale = fp4(3, rows, 256)
            return codes.view(FP4), scale.flatten(0, 1)
        if kind == QuantType.No:
            return randn(3, rows, 256), None
        shape = {QuantType.per_Token: (rows, 1), QuantType.per_Tensor: (1, 1)}.get(kind, (rows // 128, 2))
        return randn(3, rows, 256, dtype=FP8), scales(3, *shape)

    def quantize(rows, scale):
        if kind == QuantType.No:
            return rows, None
        if kind == QuantType.per_1x128:
            codes, scale = quantizers.pertoken_quant(rows.view(len(rows), -1, 128), quant_dtype=FP8)
            return codes.view(rows.shape), scale
        return quantizers.get_torch_quant(kind)(rows, scale=scale, quant_dtype=w1.dtype)

    (w1, s1), (w2, s2) = layer(512), layer(256)
    (codes, scale), layers = quantize(x, a1), (w1, w2, weights, ids, BF16)
    codes, scale = quantize(reference.torch_moe_stage1(codes, *layers, activation, kind, scale, s1), a2)
    wanted = reference.torch_moe_stage2(codes, *layers, kind, s2, scale)
    factors = map(aiter.shuffle_scale, (s1, s2)) if kind == QuantType.per_1x32 else (s1, s2)
    shuffled = map(aiter.shuffle_weight, (w1, w2))
    close(
        aiter.fused_moe(x, *shuffled, weights, ids, None, activation, kind, False, *factors, a1, a2), wanted
    )


def test_tkw1():
    """The reference does not quantise x, as the kernel does. So x holds values that quantise exactly."""
    reference = upstream("aiter.fused_moe_bf16_asm").torch_moe_tkw1
    x, routes = (randn(3, 256) * 64).to(FP8).float(), (scales(3, 2), ints([0, 2], [1, 0], [2, 1]))
    x[:, 0] = 448
    x, layers, factors = (
        x / 512,
        (randn(3, 256, 256, dtype=FP8), randn(3, 256, 128, dtype=FP8)),
        scales(2, 3, 256, 1),
    )
    found = aiter.asm_moe_tkw1(x, *map(aiter.shuffle_weight, layers), *routes, *factors)
    close(found, reference(x, *layers, *routes, *factors), TIGHT)


@pytest.mark.parametrize("is_interleaved", [True, False])
def test_shared_expert(is_interleaved):
    """The last routed expert is a dummy, and the shared one has its values in FP8.

    So the routed experts' reference serves for all. The shared one's rounds once more, which tips codes.
    """
    reference, x, weights = upstream("op_tests.test_fhmoe"), randn(3, 256) / 8, scales(3, 3)
    (w1, s1), (w2, s2), ids = fp4(3, 512, 256), fp4(3, 256, 256), ints([0, 1, 2], [1, 0, 2], [0, 1, 2])
    (v1, v2), t1, t2 = (values(each[2:], torch.ones(1)).to(FP8) for each in (w1, w2)), s1[2:], s2[2:]
    raw = SimpleNamespace(raw_routed_w1=w1, raw_routed_s1=s1, raw_routed_w2=w2, raw_routed_s2=s2)
    # With FP4 activations the reference does not round them to bfloat16 first.
    x, kind = (x, "fp8") if is_interleaved else (x.float(), "fp4")
    profile = SimpleNamespace(routed_topk=3, hidden=256)
    wanted = reference._torch_routed_reference(x, weights, ids, raw, profile, kind)
    w1[2] = w2[2] = 0x77
    options = {"gate_mode": "interleave" if is_interleaved else "separated", "swiglu_limit": 10.0}
    for name, codes, scale in (("w1", w1, s1), ("w2", w2, s2), ("shared_w1", v1, t1), ("shared_w2", v2, t2)):
        order = is_interleaved and name.endswith("1")
        options[name] = aiter.shuffle_weight_a16w4(codes, 16, order)
        options[f"{name}_scale"] = aiter.shuffle_scale_a16w4(scale.flatten(0, 1), len(codes), order)
    found = aiter.fused_moe(
        x, topk_weight=weights, topk_ids=ids, quant_type=QuantType.per_1x32, shared_expert_id=2, **options
    )
    close(found, wanted)
