"""Calls of AITER's functions, checked against float64. The bundle holds the variants that they reach.

A variant is one set of dtypes and head sizes. Set those of your model here, or add calls.
"""

from itertools import accumulate, pairwise

import torch
from torch.nn.functional import gelu, layer_norm, silu, softplus

FLOAT, HEAD = torch.bfloat16, 128
FP8, F32 = torch.float8_e4m3fn, torch.float32
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# The worst row's relative error: of a float result, of one with roundings inside it, and of 8-bit codes.
EXACT, LOOSE, CODES = 4e-3, 1e-2, 5e-2


def randn(*shape, dtype=FLOAT):
    return torch.randn(shape).to(dtype)


def empty(*shape, dtype=FLOAT):
    return torch.zeros(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def scales(*shape):
    return torch.randn(shape).exp2() / 4


def exponents(*shape):
    return torch.randint(122, 128, shape, dtype=torch.uint8)


def fp4(*shape):
    return torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8), exponents(
        *shape[:-1], shape[-1] // 32
    )


def values(codes, scale, rows=1):
    """Dequantise FP8, int8 or pairs of FP4, whose scales each span `rows` rows and equally many columns."""
    if codes.dtype not in (FP8, torch.int8):
        pairs = codes.view(torch.uint8).long()
        codes = torch.tensor(E2M1)[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]
    scale = (scale.view(torch.uint8).double() - 127).exp2() if scale.itemsize == 1 else scale.double()
    scale = scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    return codes.double() * (scale if rows == 1 else scale.repeat_interleave(rows, -2))


def close(found, wanted, tolerance=EXACT):
    assert found.shape == wanted.shape, (found.shape, wanted.shape)
    errors = (found.double() - wanted).norm(dim=-1) / wanted.double().norm(dim=-1).clamp(min=1e-30)
    assert errors.max() <= tolerance, errors.max()


def same(found, wanted):
    assert found.shape == wanted.shape and torch.equal(
        *(t.contiguous().view(torch.uint8) for t in (found, wanted))
    )


def check_codes(codes, scale, wanted):
    """The values are near, and each scale is its block's amax over the format's."""
    close(values(codes, scale), wanted, CODES)
    amax = wanted.unflatten(-1, (scale.shape[-1], -1)).abs().amax(-1)
    close(scale, amax / (448 if codes.dtype == FP8 else 127), LOOSE)


def norm(x, gains, eps=1e-5):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt() * gains.double()


def test_norms(bundle):
    aiter, (x, residual), (w, b) = bundle.package(), randn(2, 3, 256), randn(2, 256)
    for function in (aiter.rms_norm, aiter.rmsnorm2d_fwd):
        close(function(x, w, 1e-5), norm(x, w))
    out, total = x.clone(), residual.clone()
    aiter.rmsnorm2d_fwd_with_add(out, out, total, total, w, 1e-5)
    same(total, x + residual)
    close(out, norm(total, w))
    padded, total = aiter.fused_add_rmsnorm_pad(x, w, 1e-5, residual, 96)
    close(padded, torch.cat([norm(total, w), empty(3, 32)], 1))
    for found, gains in zip(
        aiter.fused_qk_rmsnorm_into(None, x, w, 1e-5, out, x, b, 1e-5), (w, b), strict=True
    ):
        close(found, norm(x, gains))
    aiter.fused_qk_rmsnorm(
        out, q=x, q_weight=b, q_epsilon=1e-5, k_out=total, k=residual, k_weight=w, k_epsilon=1.0
    )
    close(out, norm(x, b))
    close(total, norm(residual, w, 1.0))


def test_other_norms(bundle):
    aiter, (x, residual), (w, b), (out, total) = (
        bundle.package(),
        randn(2, 3, 256),
        randn(2, 256),
        empty(2, 3, 256),
    )
    aiter.rmsnorm2d_fwd_with_add(out, x, residual, total, w, 1e-5, gemma_norm=True)
    close(out, norm(x + residual, w.double() + 1))
    found = aiter.fused_rmsnorm_add_rmsnorm(x, residual, w, b, 0.5, 1e-5, total)
    close(total, norm(x, w.double() + 1, 0.5) + residual, LOOSE)
    close(found, norm(total, b.double() + 1))
    close(aiter.layernorm2d_fwd(x, w, b, 0.5), layer_norm(x.double(), [256], w.double(), b.double(), 0.5))


def test_quantising_norms(bundle):
    aiter, (x, residual, k), (w, b) = bundle.package(), randn(3, 3, 256), randn(2, 256)
    total, new_k = empty(2, 3, 256)
    for dtype, groups in ((FP8, 1), (FP8, 2), (torch.int8, 1)):
        out, scale, size = empty(3, 256, dtype=dtype), empty(3, groups, dtype=F32), 128 * (groups - 1)
        aiter.rmsnorm2d_fwd_with_dynamicquant(out, x, scale, w, 1e-5, group_size=size)
        check_codes(out, scale, norm(x, w))
        aiter.rmsnorm2d_fwd_with_add_dynamicquant(out, x, residual, total, scale, w, 1e-5, group_size=size)
        same(total, x + residual)
        check_codes(out, scale, norm(total, w))
    out, scale = empty(3, 256, dtype=FP8), empty(3, 1, dtype=F32)
    aiter.fused_qk_rmsnorm_per_token_quant(
        out, scale, x, w, 1e-5, k_out=new_k, k=k, k_weight=b, k_epsilon=1.0
    )
    check_codes(out, scale, norm(x, w))
    close(new_k, norm(k, b, 1.0))
    for scale in (empty(3, 2, dtype=F32), empty(2, 3, dtype=F32).T):
        aiter.fused_qk_rmsnorm_group_quant(out, scale, x, w, 1e-5, transpose_scale=True)
        check_codes(out, scale.as_strided((3, 2), (1, 3)), norm(x, w))
    results = aiter.fused_rms_fp8_group_quant(x, w, 1e-5, k, b, 1.0, 128, FP8, residual, True, True)
    (codes, scale), first, second, total = results
    check_codes(codes, scale.view(2, 3).T, norm(x + residual, w))
    close(torch.stack([first, second]), torch.stack([norm(total, w), norm(k, b, 1.0)]))
    for addend in (None, residual):
        static = torch.tensor([0.03])
        codes, _, _, total = aiter.fused_rms_fp8_per_tensor_static_quant(x, w, 1e-5, static, res1=addend)
        close(values(codes, static), norm(x if addend is None else total, w), CODES)
    for name, gate in (("silu", silu), ("sigmoid", torch.sigmoid)):
        found = aiter.fused_rms_gated_fp8_group_quant(x, w, b, k, 1e-5, activation=name, group_size=128)
        check_codes(*found, (norm(x, w) + b) * gate(k.double()))
    found = aiter.fused_rms_gated_fp8_group_quant(x, w, b, k, 1e-5, norm_before_gate=False, group_size=128)
    check_codes(*found, norm(x * silu(k.double()), w) + b)


def test_activations(bundle):
    aiter, x, out = bundle.package(), randn(3, 512) * 2, empty(3, 256)
    gate, up = x.double().chunk(2, 1)
    clamped = silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)
    for limit, wanted in ((0.0, silu(gate) * up), (1.5, clamped)):
        aiter.silu_and_mul(out, x, limit)
        close(out, wanted)
        close(aiter.fused_clamp_act_mul(x, swiglu_limit=limit), wanted)
    aiter.gelu_tanh_and_mul(out, x)
    close(out, gelu(gate, approximate="tanh") * up)
    close(aiter.fused_sigmoid_mul(*x.chunk(2, 1)), gate * up.sigmoid())
    check_codes(*aiter.act_mul_and_fp8_group_quant(x, "silu", 128), silu(gate) * up)
    codes, scale = aiter.fused_clamp_act_mul(x, swiglu_limit=1.5, dtype_quant=FP8, transpose_scale=True)
    check_codes(codes, scale.view(2, 3).T, clamped)
    options = {"dtype_quant": FP8, "scale_dtype_fmt": "ue8m0", "quant_block_size": 32}
    close(values(*aiter.fused_clamp_act_mul(x, swiglu_limit=1.5, **options)), clamped, CODES)


def test_quantisers(bundle):
    aiter, x, out = bundle.package(), randn(3, 256), empty(3, 256, dtype=FP8)
    one, rows, groups, exact = empty(1, dtype=F32), empty(3, 1, dtype=F32), empty(3, 2, dtype=F32), x.double()
    aiter.dynamic_per_tensor_quant(out, x, one)
    check_codes(out.flatten(), one, exact.flatten())
    aiter.static_per_tensor_quant(out, x, one * 2)
    same(out, (x.float() / (one * 2)).to(FP8))
    same(aiter.downcast_to_static_fp8(x, one * 2), out)
    aiter.dynamic_per_token_scaled_quant(out, x, rows)
    check_codes(out, rows, exact)
    aiter.dynamic_per_group_scaled_quant(out, x, groups, 128)
    check_codes(out, groups.view(2, 3).T, exact)
    aiter.dynamic_per_group_scaled_quant(out, x, powers := exponents(3, 8), shuffle_scale=False)
    close(values(out, powers), exact, CODES)
    close(values(*aiter.dynamic_mxfp8_quant(x)), exact, CODES)
    check_codes(*aiter.get_hip_quant(aiter.QuantType.per_1x128)(x, quant_dtype=FP8), exact)
    check_codes(*aiter.fused_flatten_fp8_group_quant(x.view(3, 2, 128), 128, FP8, True), exact)
    amax = exact.view(3, 8, 32).abs().amax(-1)
    for function, wanted in (
        (aiter.per_1x32_f4_quant_hip, (amax / 6).log2().ceil()),
        (aiter.dynamic_mxfp4_quant, (amax / 1.75).log2().floor() - 1),
        (aiter.mxfp4_quant, (amax / 1.75).log2().floor() - 1),
    ):
        codes, scale = function(x)
        same(scale, (wanted + 127).to(torch.uint8))
        close(values(codes, scale), exact, 0.2)
    rotation = torch.ones(1, 1, dtype=torch.float64)
    while len(rotation) < 32:
        rotation = torch.tensor([[1, 1], [1, -1]]).kron(rotation) / 2**0.5
    wanted = aiter.per_1x32_f4_quant_hip((exact.view(-1, 32) @ rotation).view(x.shape).to(FLOAT))
    close(values(*aiter.per_1x32_f4_quant_hip(x, hadamard_rotate=True)), values(*wanted))


def test_float_gemms(bundle):
    aiter, x, w, bias = bundle.package(), randn(2, 3, 256), randn(2, 32, 256), randn(32)
    wanted = x.double() @ w.double().mT
    close(aiter.gemm_a16w16(x[0], w[0], bias, y=empty(3, 32)), wanted[0] + bias)
    close(aiter.gemm_a16w16(x[0], w[0], dtype=F32, skip_reduce=True), wanted[0], 1e-5)
    for weights in (w[0], aiter.shuffle_weight(w[0])):
        close(aiter.tgemm.mm(x[0], weights), wanted[0])
    close(aiter.triton_batched_gemm_bf16(x, w, YQ=empty(3, 2, 32).transpose(0, 1)), wanted)


def test_fp8_gemms(bundle):
    aiter, x, w = bundle.package(), randn(3, 256, dtype=FP8), randn(128, 256, dtype=FP8)
    shuffled, xs, ws = aiter.shuffle_weight(w), scales(3, 1), scales(128, 1)
    wanted = values(x, xs) @ values(w, ws).T
    close(aiter.gemm_a8w8_CK(x, w, xs, ws), wanted)
    close(aiter.gemm_a8w8_ck(x, w, xs, ws, empty(3, 128)), wanted)
    close(aiter.triton_gemm_a8w8(x, w, xs[:, 0], ws[:, 0]), wanted)
    close(aiter.hipb_mm(x, shuffled.T, -1, None, FLOAT, xs, ws.T, bpreshuffle=True), wanted)
    xs, ws = scales(3, 2), scales(1, 2)
    wanted = values(x, xs) @ values(w, ws, 128).T
    close(aiter.triton_gemm_a8w8_blockscale(x, w, xs, ws), wanted)
    for is_transposed, scale in ((False, xs), (True, xs.T.contiguous().view(3, 2))):
        found = aiter.gemm_a8w8_blockscale_preshuffle(
            x, shuffled.view(8, -1), scale, ws, is_x_scale_tranposed=is_transposed
        )
        close(found, wanted)


def test_mx_gemms(bundle):
    aiter, x, w, xs = bundle.package(), randn(3, 256, dtype=FP8), randn(128, 256, dtype=FP8), exponents(3, 8)
    for rows, columns in ((128, 128), (32, 32), (1, 32)):
        ws = exponents(128 // rows, 256 // columns)
        found = aiter.gemm_afp8wfp8(x, w, xs, ws, w_scale_group_size=(rows, columns))
        close(found, wanted := values(x, xs) @ values(w, ws, rows).T)
        if columns == 32:
            close(aiter.gemm_a8w8_blockscale(x, w, xs, ws), wanted)
            close(aiter.gemm_a8w8_blockscale_bpreshuffle(x, aiter.shuffle_weight(w), xs, ws), wanted)
    (w, ws), row_scales, floats = fp4(32, 256), scales(3, 1), randn(3, 256)
    weights, shuffled, swizzled = values(w, ws).T, aiter.shuffle_weight(w), aiter.shuffle_scale(ws)
    close(aiter.gemm_a8wfp4(x, w, empty(3, 32), row_scales, ws), values(x, row_scales) @ weights)
    close(aiter.gemm_afp4wfp4_pre_quant(floats, w, ws), values(*aiter.mxfp4_quant(floats)) @ weights)
    for x, xs in (fp4(3, 256), fp4(33, 256)):
        wanted, scale = values(x, xs) @ weights, aiter.shuffle_scale(xs)
        close(aiter.gemm_afp4wfp4(x, w, xs, ws), wanted)
        close(aiter.gemm_a4w4(x, shuffled, scale, swizzled), wanted)
        scale = scale.view(8, -1) if len(x) >= 32 else xs
        close(aiter.gemm_afp4wfp4_preshuffle(x, shuffled.view(2, -1), scale, swizzled.view(8, -1)), wanted)


def test_batched_gemms(bundle):
    aiter, x, (w, ws), one = bundle.package(), randn(2, 3, 256), fp4(2, 32, 256), torch.tensor([0.3])
    wanted = (values(*aiter.mxfp4_quant(x.flatten(0, 1))).view(x.shape) @ values(w, ws).mT).transpose(0, 1)
    close(aiter.batched_gemm_a16wfp4(x, w, ws, transpose_bm=True), wanted)
    for dtype, tolerance in ((FLOAT, EXACT), (FP8, CODES)):
        close(
            aiter.batched_gemm_a16wfp4(x, w, ws, dtype, transpose_bm=True, y_scale=one),
            wanted / one,
            tolerance,
        )
    w, function = (
        randn(2, 128, 256, dtype=FP8),
        aiter.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant,
    )
    wanted = values(*aiter.per_group_quant_hip(x, quant_dtype=FP8)) @ values(w, one).mT
    close(function(x.transpose(0, 1), w, one, transpose_bm_in=True), wanted)
    x, xs, ws = randn(3, 2, 256, dtype=FP8), exponents(3, 2, 2), exponents(2, 1, 2)
    close(
        aiter.batched_gemm_a8w8_mxscale(x, w, xs, ws),
        torch.einsum("mgk,gnk->mgn", values(x, xs), values(w, ws, 128)),
    )


def rotated(x, cos, sin, is_interleaved):
    """RoPE on all of x, [T, H, R], by each token's angles."""
    a, b = (x[..., ::2], x[..., 1::2]) if is_interleaved else x.chunk(2, -1)
    z = torch.complex(a.double(), b.double()) * torch.complex(cos.double(), sin.double())[:, None]
    return torch.view_as_real(z).flatten(-2) if is_interleaved else torch.cat([z.real, z.imag], -1)


def test_rope(bundle):
    aiter, q, k, (cos, sin) = bundle.package(), randn(3, 4, HEAD), randn(3, 2, HEAD), randn(2, 9, 16)
    places, offsets = torch.tensor([4, 0, 7]), torch.tensor([1, 2, 1])

    def check(found, at, style, is_last=False):
        for each, x in zip(found, (q, k), strict=True):
            wanted, part = x.double(), slice(-32, None) if is_last else slice(32)
            wanted[..., part] = rotated(x[..., part], cos[at], sin[at], style)
            close(each.view(x.shape), wanted)

    for style in (0, 1):
        check(
            aiter.rope_cached_thd_positions_2c_fwd(q, k, cos, sin, places, style, True, True),
            places,
            style,
            True,
        )
        pair = q.clone(), k.clone()
        aiter.rope_cached_thd_positions_offsets_2c_fwd_inplace(
            *pair, cos, sin, places, offsets, style, True, False
        )
        check(pair, places + offsets, style)
        pair, tables = (q[:, None].clone(), k[:, None].clone()), (cos[:, None, None], sin[:, None, None])
        aiter.rope_cached_2c_fwd_inplace(*pair, *tables, style, True, False)
        check(pair, slice(3), style)
        pair = q[None].clone(), k[None].clone()
        aiter.rope_cached_positions_2c_fwd_inplace(*pair, *tables, places[None], style, True, False)
        check(pair, places, style)
    wanted = torch.cat([q[..., :-32], rotated(q[..., -32:], cos[places], -sin[places], True)], -1)
    close(values(*aiter.inverse_rope_group_quant(q, places, cos, sin, 2)), wanted.view(3, 2, -1), CODES)


def interleaved(k, v, is_asm):
    """Caches [blocks, size, H, D] in the layouts of `reshape_and_cache`."""
    x = 16 // k.itemsize
    v = v.unflatten(1, (-1, x)).permute(0, 3, 1, 4, 2) if is_asm else v.permute(0, 2, 3, 1)
    return k.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4).contiguous(), v.contiguous()


def test_cache_writes(bundle):
    aiter, (q, k, v), slots, factors = (
        bundle.package(),
        randn(3, 3, 2, HEAD),
        torch.tensor([57, -1, 3]),
        scales(2, 1),
    )
    for dtype, name in ((FLOAT, "auto"), (FP8, "fp8")):
        before = randn(2, 3, 32, 2, HEAD, dtype=F32)
        after = before.clone()
        after.flatten(1, 2)[:, [57, 3]] = (
            torch.stack([k, v]) / (factors[..., None, None] if dtype == FP8 else 1)
        )[:, ::2].float()
        before, after = before.to(dtype), after.to(dtype)
        for is_asm in (False, True):
            caches = interleaved(*before, is_asm)
            aiter.reshape_and_cache(k, v, *caches, slots, name, *factors, is_asm)
            for pair in zip(caches, interleaved(*after, is_asm), strict=True):
                same(*pair)
        aiter.reshape_and_cache_flash(k, v, *before, slots, name, *factors)
        same(before, after)
    (cos, sin), places, caches = (
        randn(2, 9, HEAD // 2),
        torch.tensor([4, 0, 7]),
        empty(2, 3, 32, 2, HEAD, dtype=FP8),
    )
    wanted = [rotated(each, cos[places], sin[places], False) for each in (q, k)]
    aiter.fused_qk_rope_reshape_and_cache(
        q, k, v, *caches, slots, places, cos, sin, *factors, True, True, q_out=q, k_out=k
    )
    close(torch.stack([q, k]), torch.stack(wanted))
    stored = caches.double().flatten(1, 2)[:, [57, 3]] * factors[..., None, None]
    close(stored, torch.stack([wanted[1], v])[:, ::2], CODES)


def test_latent_cache(bundle):
    aiter, slots, places, (cos, sin) = (
        bundle.package(),
        torch.tensor([5, 2, 3]),
        torch.tensor([4, 0, 7]),
        randn(2, 9, 32),
    )
    (q_nope, q_pe), (kv_c, k_pe) = randn(3, 2, 576).split(512, -1), randn(3, 576).split(512, -1)
    k_scale, q_scale, w = *scales(2, 1), randn(2 * 48, 512)
    for dtype, name, tolerance in ((FLOAT, "auto", EXACT), (FP8, "fp8", CODES)):
        cache, q = empty(4, 2, 576, dtype=dtype), empty(3, 2, 576, dtype=dtype)
        k_factor, q_factor = (k_scale, q_scale) if dtype == FP8 else (1, 1)
        aiter.concat_and_cache_mla(kv_c, k_pe, cache, slots, name, k_scale)
        close(cache.double().view(8, -1)[slots] * k_factor, torch.cat([kv_c, k_pe], 1), tolerance)
        given = q_nope, q_pe, kv_c, k_pe, cache, q, slots, k_scale, q_scale, places, cos, sin
        aiter.fused_qk_rope_concat_and_cache_mla(*given, True, True)
        rows = cache.double().view(8, -1)[slots] * k_factor
        close(
            rows,
            torch.cat([kv_c, rotated(k_pe[:, None], cos[places], sin[places], False)[:, 0]], 1),
            tolerance,
        )
        close(
            q.double() * q_factor,
            torch.cat([q_nope, rotated(q_pe, cos[places], sin[places], False)], -1),
            tolerance,
        )
        k, v = empty(3, 2, 96), empty(3, 2, 16)
        cache = torch.stack([cache[1], cache[2].view(torch.uint8).flip(0).view(dtype)])
        aiter.gather_kv_b_proj(cache, k_scale, ints(0, 1, 2), ints(1, 0), ints(0, 1, 3), w, None, k, v)
        heads = (rows[:, :512] @ w.double().T).view(3, 2, 48)
        close(k, torch.cat([heads[..., :32], rows[:, None, 512:].expand(3, 2, 64)], -1))
        close(v, heads[..., 32:])


def attention(q, k, v, left=-1, right=-1, scale=HEAD**-0.5, cap=0.0, sinks=None, slopes=None):
    """One sequence's output, and its log-sum-exp as [H, T]."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("thd,shd->hts", q.double(), k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    lag = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    scores = scores if slopes is None else scores - slopes[:, None, None] * lag.abs()
    scores = scores.masked_fill((lag > left) & (left >= 0) | (-lag > right) & (right >= 0), -torch.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks.double()[:, None])
    return torch.einsum("hts,shd->thd", (scores - lse[..., None]).exp().nan_to_num(), v), lse


def ragged(q, queries, keys, values, **options):
    spans = pairwise(queries.tolist())
    results = [attention(q[a:b], k, v, **options) for (a, b), k, v in zip(spans, keys, values, strict=True)]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def test_varlen_attention(bundle):
    aiter, q, (k, v), sizes = bundle.package(), randn(45, 4, HEAD) * 2, randn(2, 83, 2, HEAD), [70, 3, 2, 8]
    batch = ints(0, 37, 37, 42, 45), ints(0, *accumulate(sizes)), 37, 70
    for causal, (left, right) in ((False, (-1, -1)), (True, (-1, -1)), (True, (9, 5)), (False, (2, 5))):
        found, lse = aiter.flash_attn_varlen_func(
            q, k, v, *batch, causal=causal, window_size=(left, right), return_lse=True
        )
        wanted = ragged(q, batch[0], k.split(sizes), v.split(sizes), left=left, right=0 if causal else right)
        close(found, wanted[0], LOOSE)
        torch.testing.assert_close(lse.double(), wanted[1], rtol=0, atol=1e-3)
    slopes = scales(4)
    found, _ = aiter.flash_attn_varlen_func(q, k, v, *batch, alibi_slopes=slopes, return_lse=True)
    close(found, ragged(q, batch[0], k.split(sizes), v.split(sizes), slopes=slopes)[0], LOOSE)
    firsts = ints(5, 0, 80, 1, 83)
    found = aiter.mha_varlen_fwd(
        q, k, v, *batch, 0, 0.0, 0.1, 0.0, False, False, -1, -1, 0, True, False, cu_seqlens_k_padded=firsts
    )
    parts = [
        [each[at : at + size] for at, size in zip(firsts.tolist(), sizes, strict=False)] for each in (k, v)
    ]
    close(found[0], ragged(q, batch[0], *parts, scale=0.1)[0], LOOSE)


def test_flash_attention(bundle):
    aiter, q, (k, v), factors = (
        bundle.package(),
        randn(2, 5, 4, HEAD),
        randn(2, 2, 40, 2, HEAD),
        scales(3, 1) * 2,
    )
    queries, flat = ints(0, 5, 10), q.flatten(0, 1)
    wanted, wanted_lse = ragged(flat, queries, k, v, right=0)
    close(aiter.flash_attn_func(q, k, v, causal=True), wanted.view(q.shape), LOOSE)
    found, lse = aiter.flash_attn_func(q, k, v, causal=True, return_lse=True)
    close(found, wanted.view(q.shape), LOOSE)
    close(lse, wanted_lse.view(4, 2, 5).transpose(0, 1))
    rows = flat, k.flatten(0, 1), v.flatten(0, 1)
    close(
        aiter.flash_attn_varlen_func(*rows, queries, queries * 8, 5, 40, causal=True, out=empty(10, 4, HEAD)),
        wanted,
        LOOSE,
    )
    codes = [each.to(FP8) for each in (q, k, v)]
    exact = [each.double() * factor for each, factor in zip(codes, factors, strict=True)]
    wanted, _ = ragged(exact[0].flatten(0, 1), queries, *exact[1:])
    close(aiter.flash_attn_fp8_pertensor_func(*codes, *factors), wanted.view(q.shape), LOOSE)
    rows = [each.flatten(0, 1) for each in codes]
    close(
        aiter.flash_attn_varlen_fp8_pertensor_func(*rows, *factors, queries, queries * 8, 5, 40),
        wanted,
        LOOSE,
    )


def test_planned_prefill(bundle):
    aiter, (q, k), v = bundle.package(), randn(2, 7, 2, 192, dtype=FP8), randn(7, 2, 128, dtype=FP8)
    indptr, rows, one, out = ints(0, 3, 7), ints(6, 5, 4, 3, 2, 1, 0), torch.ones(()), empty(7, 2, 128)
    sizes = aiter.get_ps_metadata_info_v1(2, 2, 4)
    plan = [torch.ones(shape, dtype=torch.int64).to(dtype) for shape, dtype in sizes]
    aiter.get_ps_metadata_v1(indptr, indptr, indptr.diff(), 1, 2, *plan, 1, 4, block_size=1, need_lse=True)
    scratch, lse = empty(int(plan[3][-1]) * 4, 2, dtype=F32), empty(7, 2, dtype=F32)
    aiter.mla_prefill_ps_asm_fwd(
        q, k, v, indptr, indptr, rows, *plan[1:3], 4, 0.1, True, None, scratch, out, one, one, one
    )
    aiter.mla_reduce_v1(None, scratch, *plan[3:], 4, 0, out, lse)
    keys, contents = (each.double().flip(0).split([3, 4]) for each in (k, v))
    wanted = ragged(q, indptr, keys, contents, right=0, scale=0.1)
    close(out, wanted[0], LOOSE)
    close(lse.T, wanted[1])


def paged(dtype):
    """Caches of 16-token pages, a table, lengths, and a function from a cache to each sequence's rows."""
    table, lengths, pages = ints([4, 1, 2], [3, -7, 99]), ints(37, 5), randn(2, 5, 16, 2, HEAD, dtype=F32)
    pages[:, 0] = pages[:, 2, 5:] = pages[:, 3, 5:] = torch.nan
    return pages.to(dtype), table, lengths, lambda each: [each[[4, 1, 2]].flatten(0, 1)[:37], each[3, :5]]


def test_paged_attention(bundle):
    aiter, q, queries, sinks = bundle.package(), randn(4, 4, HEAD) * 2, ints(0, 2, 4), randn(4, dtype=F32) + 2
    for dtype, name in ((FLOAT, "auto"), (FP8, "fp8")):
        (caches, table, lengths, rows_of), factors = (
            paged(dtype),
            scales(2, 1) * 2 if dtype == FP8 else [None] * 2,
        )
        exact = [
            rows_of(each.double() * (1 if s is None else s)) for each, s in zip(caches, factors, strict=True)
        ]
        wanted, _ = ragged(q, queries, *exact, right=0, scale=0.1)
        descales, out = {"k_descale": factors[0], "v_descale": factors[1]}, empty(4, 4, HEAD)
        given = q, *caches, out, queries, 2, lengths, 48, 0.1, True
        close(aiter.unified_attention(*given, (-1, -1), table, 0, None, *factors), wanted, LOOSE)
        aiter.unified_attention(*given, (20, 0), table, 3.0, None, *factors, sinks=sinks)
        close(out, ragged(q, queries, *exact, left=20, right=0, scale=0.1, cap=3.0, sinks=sinks)[0], LOOSE)
        found = aiter.flash_attn_with_kvcache(
            q.view(2, 2, 4, -1),
            *caches,
            cache_seqlens=lengths,
            softmax_scale=0.1,
            page_table=table,
            **descales,
        )
        close(found.flatten(0, 1), wanted, LOOSE)
        lists, last = (ints(0, 3, 4), ints(4, 1, 2, 3)), ints(5, 5)
        found = aiter.mha_batch_prefill_func(
            q, *caches, queries, *lists, 2, 37, 0.0, 0.1, 0.0, True, kv_last_page_lens=last, **descales
        )
        close(found, wanted, LOOSE)
        aiter.paged_attention_ragged(
            out, None, q, *caches, 0.1, *lists, last, 16, 1, None, name, "NHD", 0.0, *factors, mtp=2
        )
        close(out, wanted, LOOSE)
        for slopes in (None, scales(4)):
            wanted, _ = ragged(q, queries, *exact, left=20, right=0, scale=0.1, slopes=slopes)
            given = out, None, q, *caches, 0.1, table, queries[:2], lengths, 48, slopes
            aiter.paged_attention_v1(*given, name, "NHD", 0.0, *factors, sliding_window=21)
            close(out, wanted, LOOSE)
        codes, divisor = empty(4, 4, HEAD, dtype=FP8), torch.tensor([0.02])
        given = (
            q,
            *interleaved(*caches, True),
            codes,
            queries,
            2,
            lengths,
            48,
            0.1,
            True,
            (20, 0),
            table,
            0,
            None,
        )
        options = {"alibi_slopes": slopes, "output_scale": divisor, "shuffled_kv_cache": True}
        close(values(aiter.unified_attention(*given, *factors, **options), divisor), wanted, CODES)


def test_options_of_attention(bundle):
    """Each of these is a variant. They are what vLLM's backends pass, with ALiBi or sinks or neither."""
    aiter, q, (k, v), queries, out = (
        bundle.package(),
        randn(4, 4, HEAD),
        randn(2, 4, 2, HEAD),
        ints(0, 2, 4),
        empty(4, 4, HEAD),
    )
    for slopes, sinks in ((None, None), (scales(4), None), (None, randn(4, dtype=F32))):
        options = {"right": 0, "slopes": slopes, "sinks": sinks}
        aiter.flash_attn_varlen_func(
            q, k, v, queries, queries, 2, 2, causal=True, alibi_slopes=slopes, out=out, sink_ptr=sinks
        )
        close(out, ragged(q, queries, k.split(2), v.split(2), **options)[0], LOOSE)
        for q_dtype, dtype, count in ((FLOAT, FLOAT, 0), (FLOAT, FLOAT, 2), (FLOAT, FP8, 2), (FP8, FP8, 3)):
            (caches, table, lengths, rows_of), rows = paged(dtype), q.to(q_dtype)
            given = rows, *caches, out, queries, 2, lengths, 48, HEAD**-0.5, True, (-1, -1), table, 0
            descales = [None] * (3 - count) + [torch.ones(())] * count
            aiter.unified_attention(*given, *descales, alibi_slopes=slopes, sinks=sinks)
            close(out, ragged(rows, queries, *map(rows_of, caches.double()), **options)[0], LOOSE)


def test_attention_on_interleaved_caches(bundle):
    aiter, q, queries, out = bundle.package(), randn(2, 4, HEAD) * 2, ints(0, 1, 2), empty(2, 4, HEAD)
    for dtype in (FLOAT, FP8):
        (caches, table, lengths, rows_of), factors = paged(dtype), scales(2, 5, 2, 16) * 2
        exact = [rows_of(each) for each in caches.double() * (factors.mT[..., None] if dtype == FP8 else 1)]
        asm = interleaved(*caches, True)
        close(aiter.pa_fwd_asm(q, *asm, table, lengths, 3, 1, *factors), ragged(q, queries, *exact)[0], LOOSE)
        aiter.paged_attention_common(
            q, *asm, None, None, None, table, lengths, 3, 0.05, 1, 48, None, None, *factors, out
        )
        close(out, ragged(q, queries, *exact, scale=0.05)[0], LOOSE)
        options = {
            "key_scale": factors[0][..., None],
            "value_scale": factors[1][..., None],
            "sliding_window": 9,
        }
        aiter.pa_decode_gluon(out, q, *interleaved(*caches, False), lengths, table, 0.1, 1, 1, **options)
        close(out, ragged(q, queries, *exact, left=7, scale=0.1)[0], LOOSE)


def test_latent_attention(bundle):
    aiter, pages, out, one = bundle.package(), ints(7, 2, 4, 8, 0), empty(2, 16, 512), torch.ones(())
    for dtype in (FLOAT, FP8):
        q, cache = randn(2, 16, 576, dtype=dtype), randn(9, 1, 1, 576, dtype=dtype)
        given = q, cache, out, ints(0, 1, 2), ints(0, 3, 5), pages, None, 1
        aiter.mla_decode_fwd(*given, sm_scale=0.05, q_scale=one, kv_scale=one)
        keys = cache.double()[pages, 0].split([3, 2])
        close(out, ragged(q, ints(0, 1, 2), keys, [each[..., :512] for each in keys], scale=0.05)[0], LOOSE)


def test_context_parallelism(bundle):
    """Three ranks share sequences of 9 and 4 keys. Their results merge into that of the whole."""
    aiter, q, cache = bundle.package(), randn(7, 16, 576, dtype=FP8), randn(13, 1, 1, 576, dtype=FP8)
    queries, ends, outs, lses, one = ints(0, 3, 7), ints(0, 9, 13), empty(3, 7, 16, 512), [], torch.ones(())
    for rank in range(3):
        rows = [torch.arange(a + rank, b, 3, dtype=torch.int32) for a, b in pairwise(ends.tolist())]
        lists = queries, ints(0, *accumulate(map(len, rows))), torch.cat(rows), None
        options = {"g_kv_indptr": ends, "cp_world_size": 3, "cp_rank": rank, "q_scale": one, "kv_scale": one}
        lses += [
            aiter.mla_decode_fwd(q, cache, outs[rank], *lists, 4, sm_scale=0.05, return_lse=True, **options)[
                1
            ]
        ]
    keys = cache.double()[:, 0].split([9, 4])
    wanted, _ = ragged(q, queries, keys, [each[..., :512] for each in keys], right=0, scale=0.05)
    close((torch.stack(lses).softmax(0)[..., None] * outs).sum(0), wanted, LOOSE)


def packed_cache(blocks, size):
    """DeepSeek-V4's cache of 584 bytes a token, with padding after each block, and its rows."""
    codes, rope = randn(blocks, size, 448, dtype=FP8), randn(blocks, size, 64)
    powers, data = (
        exponents(blocks, size, 8),
        torch.cat([each.view(torch.uint8) for each in (codes, rope)], 2),
    )
    cache = torch.cat([data.flatten(1), powers.flatten(1), exponents(blocks, 48)], 1)[:, :-48]
    rows = torch.cat([values(codes, powers[..., :7]), rope], 2)
    return cache.view(blocks, size, 584), rows.view(-1, 1, 512)


def test_sparse_decode(bundle):
    aiter, q, sinks = bundle.package(), randn(2, 16, 512), randn(16, dtype=F32)
    (cache, rows), (extra, more) = packed_cache(3, 4), packed_cache(4, 2)
    given, keys = (q, cache, ints(9, -1, 2, 11, 4), ints(0, 3, 5), sinks, 0.1), [rows[[9, 2]], rows[[11, 4]]]
    close(
        aiter.pa_decode_sparse(*given), ragged(q, ints(0, 1, 2), keys, keys, scale=0.1, sinks=sinks)[0], LOOSE
    )
    options = {"extra_cache": extra, "extra_indices": ints(7, 0), "extra_indptr": ints(0, 2, 2)}
    keys[0] = torch.cat([keys[0], more[[7, 0]]])
    found = aiter.pa_decode_sparse(*given, skip_reduce=True, **options)
    close(found, ragged(q, ints(0, 1, 2), keys, keys, scale=0.1, sinks=sinks)[0], LOOSE)


def test_indexer(bundle):
    aiter, q, weights = bundle.package(), randn(2, 1, 4, 128, dtype=FP8), randn(2, 4, dtype=F32)
    keys, factors, table, lengths = (
        randn(7, 16, 128, dtype=FP8),
        scales(7, 16),
        ints([5, 2], [1, 99]),
        ints(20, 9),
    )
    wanted = torch.einsum(
        "mhd,nd->mhn", q[:, 0].double(), values(keys, factors[..., None]).flatten(0, 1)
    ).relu()
    wanted = (wanted * weights[..., None]).sum(1)
    found = aiter.flydsl_fp8_mqa_logits(
        q[:, 0], keys.flatten(0, 1), factors.flatten(), weights, ints(0, 0), ints(112, 112)
    )
    close(found, wanted)
    wanted = wanted.view(2, 7, 16)
    for is_shuffled, blocks in ((False, 7), (True, 7), (True, 6)):
        codes, logits = aiter.shuffle_weight(keys) if is_shuffled else keys, empty(2, 32, dtype=F32)
        cache = torch.cat([each.view(torch.uint8).flatten(1) for each in (codes, factors)], 1).view(
            7, 16, 1, 132
        )
        listed = table if blocks == 7 else torch.cat([table, table], 1)
        logits = logits if blocks == 7 else empty(2, 64, dtype=F32)
        aiter.deepgemm_fp8_paged_mqa_logits(
            q, cache[:blocks], weights, logits, lengths, listed, logits.shape[1], is_shuffled, 16
        )
        close(logits[0, :20], wanted[0, [5, 2]].flatten()[:20])
        close(logits[1, :9], wanted[1, 1, :9])
    indices, best = empty(2, 4, dtype=torch.int32), empty(2, 4, dtype=F32)
    aiter.top_k_per_row_decode(logits, 1, lengths, indices, 2, *logits.stride(), 4, values=best)
    same(best, logits.gather(1, indices.long()))
    same(best.sort(descending=True).values, logits.topk(4).values)


def test_routers(bundle):
    aiter, logits, weights = bundle.package(), randn(3, 10, dtype=F32), empty(3, 4, dtype=F32)
    (ids, sources), shared = empty(2, 3, 2, dtype=torch.int32), logits[:, 8:].double().sigmoid()
    best = logits[:, :8].double().softmax(1).topk(2)
    aiter.topk_softmax(weights, ids, sources, logits, False, 2, "sigmoid")
    close(weights, torch.cat([best.values, shared], 1))
    same(ids, best.indices.int())
    aiter.topk_gating(weights, ids, logits, None, False, 2.5, "softmax", num_shared_experts=2)
    close(weights, torch.cat([best.values * 2.5, shared], 1))
    logits, bias, weights = randn(3, 256, dtype=F32), randn(256, dtype=F32), empty(3, 2, dtype=F32)
    aiter.biased_grouped_topk(logits, bias, weights, ids, 8, 4, False)
    close(weights, logits.double().sigmoid().gather(1, ids.long()))
    assert torch.equal(ids[:, 0], (logits.sigmoid() + bias).argmax(1).int())


def mixture(x, w1, w2, weights, ids, requantize=lambda each: each):
    gate, up = torch.einsum("td,tkid->tki", requantize(x.double()), w1[ids]).chunk(2, -1)
    hidden = requantize((silu(gate) * up).to(FLOAT).double())
    return torch.einsum("tki,tkdi,tk->td", hidden, w2[ids], weights.double())


def as_fp8(x, group, is_mx=False):
    scale = x.unflatten(-1, (-1, group)).abs().amax(-1).clamp(min=1e-30) / 448
    scale = (scale.log2().ceil().exp2() if is_mx else scale).repeat_interleave(group, -1)
    return (x / scale).to(FP8).double() * scale


def test_fused_moe(bundle):
    aiter, x, weights, ids = bundle.package(), randn(3, 256) / 8, scales(3, 2), ints([0, 2], [1, 0], [2, 1])
    fused_moe, w1, w2 = (
        aiter.fused_moe.fused_moe,
        randn(3, 256, 256, dtype=FP8),
        randn(3, 256, 128, dtype=FP8),
    )
    s1, s2, shuffled = scales(3, 2, 2), scales(3, 2, 1), (aiter.shuffle_weight(w1), aiter.shuffle_weight(w2))
    wanted = mixture(
        x, values(w1, s1, 128), values(w2, s2, 128), weights, ids, lambda each: as_fp8(each, 128)
    )
    close(
        fused_moe(x, *shuffled, weights, ids, quant_type=aiter.QuantType.per_1x128, w1_scale=s1, w2_scale=s2),
        wanted,
        2 * LOOSE,
    )
    s1, s2 = scales(3, 256, 1), scales(3, 256, 1)
    same(
        aiter.asm_moe_tkw1(x, *shuffled, weights, ids, s1, s2),
        fused_moe(x, *shuffled, weights, ids, None, 0, aiter.QuantType.per_Token, True, s1, s2),
    )


def test_static_moe(bundle):
    aiter, x, weights, ids = bundle.package(), randn(3, 256) / 8, scales(3, 2), ints([0, 2], [1, 0], [2, 1])
    w1, w2, (s1, s2) = randn(3, 256, 256, dtype=FP8), randn(3, 256, 128, dtype=FP8), scales(2, 3, 1, 1) * 4
    static = {256: torch.tensor([0.003]), 128: torch.tensor([0.002])}  # the second saturates

    def requantize(each):
        return (each / static[each.shape[-1]]).clamp(-448, 448).to(FP8).double() * static[each.shape[-1]]

    given = (
        x,
        aiter.shuffle_weight(w1),
        aiter.shuffle_weight(w2),
        weights,
        ids,
        None,
        0,
        aiter.QuantType.per_Tensor,
    )
    found = aiter.fused_moe.fused_moe(*given, False, s1, s2, *static.values())
    close(found, mixture(x, values(w1, s1), values(w2, s2), weights, ids, requantize), LOOSE)


def test_fp4_moe(bundle):
    aiter, x, weights, ids = bundle.package(), randn(3, 256) / 8, scales(3, 2), ints([0, 2], [1, 0], [2, 1])
    (w1, s1), (w2, s2), out = fp4(3, 512, 256), fp4(3, 256, 256), empty(3, 256)
    w1[..., -32:] = w1[:, 224:256] = w1[:, -32:] = w2[:, -64:] = w2[..., -16:] = 0
    given = x, aiter.shuffle_weight_a16w4(w1, 16, True), aiter.moe_shuffle_weight(w2), weights, ids
    options = {
        "quant_type": aiter.QuantType.per_1x32,
        "gate_mode": aiter.GateMode.INTERLEAVE.value,
        "output": out,
    }
    options |= {
        "w1_scale": aiter.shuffle_scale_a16w4(s1.flatten(0, 1), 3, True),
        "w2_scale": aiter.moe_shuffle_scale(s2, 3),
    }
    for dtype, requantize in ((None, lambda each: each), (FP8, lambda each: as_fp8(each, 32, True))):
        assert (
            aiter.fused_moe.fused_moe(
                *given, hidden_pad=64, intermediate_pad=32, quant_dtype_a=dtype, **options
            )
            is out
        )
        close(out, mixture(x, values(w1, s1), values(w2, s2), weights, ids, requantize), LOOSE)
    (v1, t1), (v2, t2) = ((randn(1, rows, 256, dtype=FP8), exponents(rows, 8)) for rows in (512, 256))
    options |= {
        "shared_w1": aiter.shuffle_weight_a16w4(v1, 16, True),
        "shared_w2": aiter.shuffle_weight_a16w4(v2, 16, False),
        "shared_w1_scale": aiter.shuffle_scale_a16w4(t1, 1, True),
        "shared_w2_scale": aiter.shuffle_scale(t2),
    }
    layers = torch.cat([values(w1, s1)[:2], values(v1, t1)]), torch.cat([values(w2, s2)[:2], values(v2, t2)])
    close(
        aiter.fused_moe.fused_moe(*given, shared_expert_id=2, **options),
        mixture(x, *layers, weights, ids, requantize),
        LOOSE,
    )


def test_triton_routers(bundle):
    aiter, logits, bias, table = (
        bundle.package(),
        randn(5, 8, dtype=F32),
        randn(8, dtype=F32),
        ints([6, 1], [0, 6]),
    )
    tokens, scores = ints(1, 0, 0, 1, 1), softplus(logits.double()).sqrt()
    top, biased = (each.topk(2).indices.sort().values for each in (logits, scores + bias))
    for (data, gather, scatter), ids, gates, total in (
        (aiter.routing(logits, 2), top, logits.double().exp(), 1),
        (aiter.routing(logits, 2, sm_first=True), top, logits.double().softmax(1), None),
        (
            aiter.routing(logits, 2, score_mode="sqrtsoftplus", bias=bias, routed_scaling_factor=3),
            biased,
            scores,
            3,
        ),
        (
            aiter.routing_from_hash(logits, table, tokens, 2, 16, routed_scaling_factor=2),
            table[tokens].long(),
            scores,
            2,
        ),
        (
            aiter.routing_from_hash(logits, table, tokens, 2, 16, renorm=False),
            table[tokens].long(),
            scores,
            None,
        ),
    ):
        order, gates = ids.flatten().argsort(stable=True), gates.gather(1, ids)
        close(
            data.gate_scal, (gates * total / gates.sum(1, keepdim=True) if total else gates).flatten()[order]
        )
        same(torch.stack([gather, scatter]), torch.stack([order, order.argsort()]).int())
        same(data.topk_ids, ids.int())
        same(data.expt_hist, ids.flatten().bincount(minlength=8).int())


def test_triton_moe(bundle):
    aiter, logits, x, bias = (
        bundle.package(),
        randn(5, 4, dtype=F32),
        randn(5, 256) / 4,
        randn(4, 64, dtype=F32),
    )
    (data, gather, scatter), (w, ws), (first, second) = (
        aiter.routing(logits, 2),
        fp4(4, 64, 256),
        scales(2, 1),
    )
    tokens, experts = gather // 2, torch.arange(4).repeat_interleave(data.expt_hist)
    up = {"bias": bias, "routing_data": data, "gather_indx": gather}
    gated = up | {"apply_swiglu": True, "alpha": 1.7, "limit": 3.0}

    def product(rows, weights=None):
        return torch.einsum(
            "mk,mnk->mn", rows.double(), (values(w, ws) if weights is None else weights)[experts]
        )

    def hidden(rows):
        gate, linear = (product(rows[tokens]) + bias[experts]).unflatten(1, (-1, 2)).unbind(2)
        return gate.clamp(max=3) * (1.7 * gate.clamp(max=3)).sigmoid() * (linear.clamp(-3, 3) + 1)

    for arch, width in (("gfx942", 8), ("gfx950", 8), ("gfx1250", 4)):
        scale, layout = aiter.shuffle_scale_moe(ws.mT, arch, 32, width, return_layout=True)
        close(aiter.moe_gemm_a16w4(x, w.mT, None, scale, swizzle_mx_scale=layout, **gated), hidden(x))
    rows = randn(10, 256)
    found = aiter.moe_gemm_a16w4(
        rows, w.mT, None, ws.mT, routing_data=data, scatter_indx=scatter, gammas=data.gate_scal
    )
    close(found, empty(5, 64).double().index_add(0, tokens, product(rows) * data.gate_scal[:, None]))
    expert_map, held = ints(1, -1, -1, 0), (w[[3, 0]].mT, None, ws[[3, 0]].mT, None, None, bias[[3, 0]], data)
    is_here, local = expert_map[experts, None] >= 0, {"expert_map": expert_map}
    close(aiter.moe_gemm_a16w4(x, *held, gather, **local), (product(x[tokens]) + bias[experts]) * is_here)
    valid = (data.topk_ids == 3).int()
    found = aiter.moe_gemm_a16w4(rows, *held, None, scatter, gate_valid=valid, **local)
    close(
        found, empty(5, 64).double().index_add(0, tokens, (product(rows) + bias[3]) * (experts[:, None] == 3))
    )
    codes = aiter.downcast_to_static_fp8(x, first)
    found = aiter.moe_gemm_a8w4(codes, w.mT, None, ws.mT, first, second, out_dtype=FP8, **gated)
    close(values(found, second), hidden(values(codes, first)), 1.3 * CODES)
    codes, powers = aiter.dynamic_mxfp8_quant(x)
    found = aiter.moe_gemm_a8w4(codes, w.mT, powers, ws.mT, out_mx_quant=True, **gated)
    close(values(*found), hidden(values(codes, powers)), 1.3 * CODES)
    w8 = randn(4, 64, 256, dtype=FP8)
    found = aiter.moe_gemm_a8w8(codes, w8.mT, powers, ws.mT, **up)
    close(found, product(values(codes, powers)[tokens], values(w8, ws)) + bias[experts])
    (codes, powers), view = aiter.mxfp4_quant(x), aiter.moe_weight_decode_view(aiter.shuffle_weight(w))
    found = aiter.moe_gemm_a4w4(
        codes, view, powers, scale, swizzle_mx_scale=layout, preshuffle_weights=True, **gated
    )
    close(found, hidden(values(codes, powers)))


def test_hyper_connections(bundle):
    aiter, streams, x, gains = bundle.package(), randn(3, 4, 64), randn(3, 64), randn(64)
    fn, scale, base = randn(24, 256, dtype=F32) / 16, scales(3) * 2, randn(24, dtype=F32)

    def check(found, streams, gains):
        logits = norm(streams.flatten(1), torch.ones(1), 1e-3) @ fn.double().T
        read, post, comb = (logits * scale.repeat_interleave(ints(4, 4, 16)) + base).split([4, 4, 16], 1)
        comb = comb.view(3, 4, 4).softmax(-1) + 1e-6
        for axis in (1, 2, 1, 2, 1):
            comb = comb / (comb.sum(axis, keepdim=True) + 1e-6)
        mixed = (streams * (read.sigmoid() + 1e-6)[..., None]).sum(1)
        close(found[0], 1.5 * post.sigmoid()[..., None])
        close(found[1], comb)
        close(found[2], mixed if gains is None else norm(mixed, gains, 0.5), LOOSE)

    numbers, out = (1e-3, 1e-6, 1e-6, 1.5, 3), empty(3, 4, 64)
    post, comb, _ = found = aiter.mhc_pre(streams, fn, scale, base, *numbers)
    check(found, streams, None)
    aiter.mhc_post(out, x, streams, post, comb)
    close(out, x[:, None] * post.double() + comb.double().mT @ streams.double())
    found = aiter.mhc_fused_post_pre(x, streams, post, comb, fn, scale, base, *numbers, gains, 0.5)
    same(found[3], out)
    check(found, out, gains)
