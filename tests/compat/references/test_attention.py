"""Flash, paged, latent and sparse attention, and the indexer, against AITER's references."""

import pytest
import torch
from compat.references.checkout import triton_test, upstream
from compat.references.tensors import (
    BF16,
    F32,
    FP8,
    LOOSE,
    TIGHT,
    close,
    empty,
    interleaved,
    ints,
    randn,
    scales,
    values,
)
from tiers import slow

from terrazzo.compat import aiter

pytestmark = slow
TABLE, LENGTHS = ints([4, 1, 2], [3, 0, 0]), ints(37, 5)


def same_lse(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("has_alibi", [False, True])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (True, (7, 0)), (False, (7, 3))]
)
def test_flash(causal, window, has_alibi):
    reference, q, (k, v) = upstream("aiter.test_mha_common"), randn(2, 9, 4, 128), randn(2, 2, 40, 2, 128)
    options, slopes = {"causal": causal, "window_size": window}, scales(2, 4) if has_alibi else None
    # Its causal form differs by a constant in each row, which only the log-sum-exp shows.
    bias = reference.attn_bias_from_alibi_slopes(slopes, 9, 40) if has_alibi else None
    wanted, _, wanted_lse = reference.attention_ref(q.float(), k, v, attn_bias=bias, **options)
    found, lse = aiter.flash_attn_func(q, k, v, alibi_slopes=slopes, return_lse=True, **options)
    close(found, wanted, LOOSE)
    same_lse(lse, wanted_lse)
    rows = [each.flatten(0, 1) for each in (q, k, v)]
    found = aiter.flash_attn_varlen_func(
        *rows, ints(0, 9, 18), ints(0, 40, 80), 9, 40, alibi_slopes=slopes, **options
    )
    close(found, wanted.flatten(0, 1), LOOSE)


def test_batch_prefill():
    reference, q, (k, v) = upstream("op_tests.test_batch_prefill"), randn(9, 2, 128), randn(2, 40, 2, 128)
    rows = torch.randperm(40, dtype=torch.int32)[:30]
    wanted = reference.ref_masked_attention(q.float(), k[rows], v[rows], True, 11, 3.0, True)
    given = q, k, v, ints(0, 9), ints(0, 30), rows, 9, 30, 0.0, None, 3.0, True, (11, 0)
    found, lse = aiter.mha_batch_prefill_func(*given, return_lse=True)
    close(found, wanted[0], LOOSE)
    same_lse(lse, wanted[1])


@pytest.mark.parametrize("dtype", [BF16, FP8])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_unified(dtype, is_shuffled):
    reference, q, caches = (
        triton_test("attention.test_unified_attention"),
        randn(4, 4, 128),
        randn(2, 5, 16, 2, 128, dtype=dtype),
    )
    sinks, factors, divisor = randn(4, dtype=F32), scales(2, 1) * 2, scales(1) / 8
    given = q, *caches, [3, 1], [37, 5], TABLE, 0.1, F32, 21, 3.0, sinks, None, *factors
    caches = reference.shuffle_kv_cache(*caches) if is_shuffled else caches
    for scale, out, tolerance in ((None, BF16, LOOSE), (divisor, BF16, LOOSE), (divisor, FP8, 4e-2)):
        lists = ints(0, 3, 4), 3, LENGTHS, 48, 0.1, True, (20, 0), TABLE, 3.0, None, *factors
        options = {"sinks": sinks, "output_scale": scale, "shuffled_kv_cache": is_shuffled}
        found = aiter.unified_attention(q, *caches, empty(4, 4, 128, dtype=out), *lists, **options)
        close(found, reference.ref_paged_attn(*given, scale), tolerance)


def test_paged_asm():
    reference, q, caches = upstream("op_tests.test_pa"), randn(2, 4, 128), randn(2, 5, 16, 2, 128)
    options = 37, "auto", 2, 128**-0.5, None, torch.ones(2, 80), torch.ones(2, 80), 2, BF16
    wanted = reference.run_native(q, *interleaved(*caches, False), TABLE, LENGTHS, *options)
    close(aiter.pa_fwd_asm(q, *interleaved(*caches, True), TABLE, LENGTHS, 3), wanted, LOOSE)


@pytest.mark.parametrize(("has_alibi", "cap", "window"), [(True, 0.0, 0), (False, 3.0, 0), (True, 0.0, 10)])
def test_paged_v1_and_ragged(has_alibi, cap, window):
    reference, q, caches = upstream("op_tests.test_pa_v1"), randn(2, 4, 128), randn(2, 5, 2, 16, 128)
    slopes, out = scales(4) if has_alibi else None, empty(2, 4, 128)
    options = 37, "auto", 2, 0.1, slopes, cap, None, None, 2, window
    wanted, _ = reference.run_torch(q.float(), *caches.float(), TABLE, LENGTHS, *options)
    given, options = (out, None, q, *caches, 0.1), (slopes, "auto", "HND", cap, None, None)
    close(
        aiter.paged_attention_v1(*given, TABLE, None, LENGTHS, 37, *options, sliding_window=window),
        wanted,
        LOOSE,
    )
    if not window:
        lists = ints(0, 3, 4), ints(4, 1, 2, 3), ints(5, 5), 16, 1
        close(aiter.paged_attention_ragged(out.zero_(), *given[1:], *lists, *options), wanted, LOOSE)


@pytest.mark.parametrize(("tokens", "window"), [(1, 0), (1, 9), (3, 0), (3, 9)])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_gluon(tokens, window, is_quantized):
    reference, q, sinks = triton_test("test_pa_decode_gluon"), randn(2 * tokens, 4, 128), randn(4, dtype=F32)
    (k, v), flat, factors = interleaved(*randn(2, 5, 16, 2, 128), False), (None, None), (None, None)
    if is_quantized:
        k, k_flat, v, v_flat, *factors = reference.quantize_kv_cache_symmetric(k, v, FP8)
        flat = k_flat, v_flat
    wanted = reference.torch_mha_extend(
        q.float(), k, v, TABLE, LENGTHS, ints(0, 1, 2) * tokens, *flat, sinks, window
    )
    options = {"key_scale": factors[0], "value_scale": factors[1], "sinks": sinks, "sliding_window": window}
    for each in (v, reference.shuffle_value_cache_layout(v)):
        out = torch.zeros_like(q)
        aiter.pa_decode_gluon(out, q, k, each, LENGTHS, TABLE, 128**-0.5, tokens, 1, **options)
        close(out, wanted, LOOSE)


def test_gluon_alibi():
    reference, q, slopes = triton_test("test_pa_decode_gluon"), randn(2, 4, 128), scales(2, 2)
    caches, out = interleaved(*randn(2, 5, 16, 2, 128), False), empty(2, 4, 128)
    wanted = reference.torch_mha_extend_flashattn_style(
        q, *caches, TABLE, LENGTHS, 0.1, 1, alibi_slopes=slopes
    )
    aiter.pa_decode_gluon(out, q, *caches, LENGTHS, TABLE, 0.1, 1, 1, alibi_slopes=slopes)
    close(out, wanted, LOOSE)


def test_latent():
    reference, q, cache = upstream("op_tests.test_mla"), randn(5, 16, 576), randn(20, 1, 576)
    lists, out = (
        (ints(0, 2, 5), ints(0, 4, 13), torch.randperm(20, dtype=torch.int32)[:13]),
        empty(5, 16, 512),
    )
    wanted, wanted_lse = reference.torch_mla_extend(q, cache, *lists, 0.05, 512, 64, F32)
    _, lse = aiter.mla_decode_fwd(q, cache[:, None], out, *lists, None, 3, sm_scale=0.05, return_lse=True)
    close(out, wanted, LOOSE)
    same_lse(lse, wanted_lse)


@pytest.mark.parametrize("rank", range(4))
def test_context_parallelism(rank):
    reference = upstream("op_tests.test_mla_persistent_round_robin").torch_mla_extend_round_robin
    q, cache, lengths, out = randn(8, 16, 576), randn(20, 1, 1, 576), ints(0, 4, 13), empty(8, 16, 512)
    indptr, ends = ((lengths + 3 - rank) // 4).cumsum(0).int(), lengths.cumsum(0).int()
    lists = ints(0, 4, 8), indptr, torch.randperm(20, dtype=torch.int32)
    wanted, wanted_lse = reference(q, cache, *lists, ends, 1, 0.05, 512, 64, F32, 4, rank)
    options = {"g_kv_indptr": ends, "cp_world_size": 4, "cp_rank": rank, "return_lse": True}
    _, lse = aiter.mla_decode_fwd(q, cache, out, *lists, None, 4, sm_scale=0.05, **options)
    close(out, wanted, LOOSE)
    same_lse(lse, wanted_lse)


@pytest.mark.parametrize("causal", [False, True])
def test_planned_prefill(causal):
    reference, (q, k), v = (
        upstream("op_tests.test_mla_prefill_ps"),
        randn(2, 7, 2, 192, dtype=FP8),
        randn(7, 2, 128, dtype=FP8),
    )
    wanted, wanted_lse = reference.ref_masked_attention(q.float(), k, v, 0.1, F32, causal)
    plan = [torch.empty(shape, dtype=dtype) for shape, dtype in aiter.get_ps_metadata_info_v1(1, 2, 7)]
    indptr, out, lse = ints(0, 7), empty(7, 2, 128), empty(7, 2, dtype=F32)
    aiter.get_ps_metadata_v1(indptr, indptr, indptr.diff(), 1, 2, *plan, block_size=1, need_lse=True)
    scratch, rows = empty(int(plan[3][-1]) * 256, 2, dtype=F32), torch.arange(7, dtype=torch.int32)
    aiter.mla_prefill_ps_asm_fwd(
        q, k, v, indptr, indptr, rows, *plan[1:3], 7, 0.1, causal, None, scratch, out
    )
    aiter.mla_reduce_v1(None, scratch, *plan[3:], 256, 0, out, lse)
    close(out, wanted, LOOSE)
    same_lse(lse.T, wanted_lse)


def test_v4_decode():
    reference, sink, out = upstream("op_tests.test_mla_v4_nm"), randn(16, dtype=F32), empty(2, 16, 512)
    q, kv = (reference._native_to_2buff_for_asm(randn(*shape, 512)) for shape in ((2, 16), (9, 1, 1)))
    lists = ints(0, 1, 2), ints(0, 3, 5), ints(7, 2, 4, 8, 0)
    wanted = reference._torch_attn_decode_fp8_dequant_ref(*q, *kv, *lists, ints(1, 1), 512**-0.5, sink)
    aiter.mla_decode_fwd_v4_nm(*q, *kv, out, *lists, 1, sink=sink)
    close(out, wanted[0], LOOSE)


def test_sparse_prefill():
    reference = upstream("op_tests.test_pa_sparse_prefill_opus")._ref_pa_sparse_prefill_opus
    pools = randn(9, 512), ints(7, 2, 4, 8), ints(0, 3, 4), randn(3, 512), ints(0, 2, 1), ints(0, 1, 3)
    given = randn(2, 16, 512), *pools, randn(16, dtype=F32), 0.05
    close(aiter.pa_sparse_prefill_opus(*given), reference(*given), LOOSE)


@pytest.mark.parametrize("form", ["bf16", "fp8"])
def test_sparse_decode(form):
    reference, q, sink = (
        triton_test("attention.test_pa_decode_sparse"),
        randn(2, 16, 512),
        randn(16, dtype=F32),
    )
    (cache, rows), (extra, more) = (reference.make_packed_cache(size, 512, form) for size in (600, 256))
    first, second = (ints(599, -1, 2, 300, 4), ints(0, 3, 5)), (ints(255, 0, 7), ints(0, 1, 3))
    options = {
        "extra_cache": extra,
        "extra_indices": second[0],
        "extra_indptr": second[1],
        "skip_reduce": True,
    }
    wanted = reference.two_loop_reference(q.float(), rows, *first, more, *second, sink, 0.05)
    close(aiter.pa_decode_sparse(q, cache, *first, sink, 0.05, **options), wanted, LOOSE)


def same_logits(found, wanted):
    assert torch.equal(found.isinf(), wanted.isinf())
    close(found.nan_to_num(neginf=0), wanted.nan_to_num(neginf=0), TIGHT)


def test_indexer():
    reference = triton_test("attention.test_fp8_mqa_logits").ref_fp8_mqa_logits
    q, weights, keys, factors = (
        randn(2, 32, 128, dtype=FP8),
        randn(2, 32, dtype=F32),
        randn(5, 16, 128, dtype=FP8),
        scales(5, 16),
    )
    exact, bounds = values(keys, factors[..., None]).float(), (ints(0, 9), ints(70, 80))
    found = aiter.fp8_mqa_logits(q, keys.flatten(0, 1), factors.flatten(), weights, *bounds)
    same_logits(found, reference(q, exact.flatten(0, 1), weights, *bounds)[0])
    reference = upstream("op_tests.op_benchmarks.triton.bench_deepgemm_attention").ref_fp8_paged_mqa_logits
    wanted = reference(q[:, None].float(), exact[:, :, None], weights, LENGTHS, TABLE, 48)
    for is_shuffled in (False, True):
        codes, found = aiter.shuffle_weight(keys) if is_shuffled else keys, empty(2, 48, dtype=F32)
        cache = torch.cat([each.view(torch.uint8).flatten(1) for each in (codes, factors)], 1).view(
            5, 16, 1, 132
        )
        aiter.deepgemm_fp8_paged_mqa_logits(
            q[:, None], cache, weights, found, LENGTHS, TABLE, 48, is_shuffled, 16
        )
        same_logits(found, wanted)
