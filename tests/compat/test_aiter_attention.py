import pytest
import torch
from compat.support import assert_rows_close, fp8, integers, powers, randn, raw, scales, values
from tiers import slow
from vectors_support import with_vectors

from terrazzo.compat import aiter


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def attend(q, rows, scale, sink=None):
    """One token's heads."""
    scores = q.double() @ rows.double().T * scale
    sinks = torch.full((len(q),), -torch.inf) if sink is None else sink
    return torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1] @ rows.double()[:, :512]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("fp8", ["mla_sparse_prefill_v4", "mla_sparse_prefill_fp8_asm", "pa_sparse_prefill_fp8_opus"]),
        ("bf16", ["mla_sparse_prefill", "pa_prefill_sparse", "pa_sparse_prefill_opus"]),
    ],
)
@with_vectors
def test_sparse_prefill_against_aiters(kind, names, vectors):
    given = vectors(f"mla_sparse_prefill_{kind}")
    wanted, given["softmax_scale"] = given.pop("expected"), 512**-0.5
    for name in names:
        assert_rows_close(found := getattr(aiter, name)(**given), wanted, 1e-2)
    out = torch.empty_like(found)
    assert getattr(aiter, f"{names[-1]}_fwd")(out=out, **given) is None and torch.equal(out, found)
    with pytest.raises(ValueError, match="backend is 'ck'"):
        getattr(aiter, names[0])(**given, backend="ck")


def test_sparse_rows_with_separate_scales():
    (q, q_scale), (kv, kv_scale) = (
        (fp8(*each, 512), integers(122, 127, *each, 16)) for each in [(1, 16), (9,)]
    )
    lists = ints(4, -1, 2), ints(0, 3)
    found = aiter.mla_sparse_prefill_v41(
        q, q_scale, kv, kv_scale, *lists, kv[5:], kv_scale[5:], ints(1), ints(0, 1), None, 0.05
    )
    queries, rows = values(q, powers(q_scale), (1, 32)), values(kv, powers(kv_scale), (1, 32))
    assert_rows_close(found[0], attend(queries[0], rows[[4, 2, 6]], 0.05), 1e-2)


def test_sparse_decode():
    q, kv, sink = randn(1, 16, 576).bfloat16(), randn(3, 4, 1, 576).bfloat16(), randn(16)
    out, rows = torch.empty(1, 16, 512, dtype=torch.bfloat16), kv.view(12, 576)
    aiter.unified_attention_sparse_mla(q, kv, out, None, 1, None, 12, 0.1, ints(9, -1, 2)[None], None, 512)
    assert_rows_close(out[0], attend(q[0], rows[[9, 2]], 0.1), 1e-2)
    found = aiter.pa_decode_sparse(q[..., :512], rows[:, :512], ints(9, -1, 2), ints(0, 3), sink, 0.1)
    assert_rows_close(found[0], attend(q[0, :, :512], rows[[9, 2], :512], 0.1, sink), 1e-2)


@with_vectors
def test_v3_decode_and_prefill_against_aiters(vectors):
    given = vectors("mla_decode_v3")
    wanted, wanted_lse = given.pop("expected"), given.pop("expected_lse")
    given["max_seqlen_q"] = 2
    sizes = aiter.get_mla_metadata_info_v1(4, 2, 16, torch.bfloat16, torch.bfloat16, False)
    work = [torch.empty(shape, dtype=dtype) for shape, dtype in sizes]
    aiter.get_mla_metadata_v1(
        given["qo_indptr"], given["kv_indptr"], given["kv_last_page_lens"], 16, 1, True, *work
    )
    first, second = torch.empty(2, 8, 16, 512, dtype=torch.bfloat16)
    _, lse = aiter.mla_decode_fwd(**given, o=first, work_meta_data=work[0], return_lse=True)
    assert_rows_close(first, wanted, 1e-2)
    torch.testing.assert_close(lse, wanted_lse, rtol=0, atol=1e-3)
    out, split_lse = aiter.mla_prefill_fwd(**given, o=second)
    assert out is second and torch.equal(first, second) and torch.equal(split_lse, lse.view(8, 1, 16, 1))
    for options in ({"logit_cap": 30.0}, {"page_size": 16}):
        with pytest.raises(ValueError, match=next(iter(options))):
            aiter.mla_decode_fwd(**given, o=first, **options)


def test_bad_shards_and_packed_caches_are_named():
    q, out, lists = randn(1, 16, 512).bfloat16(), torch.empty(1, 16, 512), (ints(0, 1), ints(0, 1), ints(0))
    for options, message in (({}, "global_indptr should be given"), ({"cp_rank": 2}, "^rank is 2")):
        with pytest.raises(ValueError, match=message):
            aiter.mla_decode_fwd(q, q[0, :, None, None], out, *lists, None, 1, cp_world_size=2, **options)
    with pytest.raises(ValueError, match="bytes of a row of unified_kv is 576"):
        aiter.pa_decode_sparse(q, integers(0, 9, 1, 4, 576), ints(0), ints(0, 1), None, 0.1)
    with pytest.raises(ValueError, match=r"dtype of unified_kv is torch\.float8_e4m3fnuz"):
        cache = integers(0, 9, 1, 4, 584).view(torch.float8_e4m3fnuz)
        aiter.pa_decode_sparse(q, cache, ints(0), ints(0, 1), None, 0.1)
    with pytest.raises(ValueError, match="extra_cache should be too"):
        aiter.pa_decode_sparse(q, q[0], ints(0), ints(0, 1), None, 0.1, extra_indices=ints(0))


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("divisor", [None, 0.25])
def test_paged_decode_touches_only_the_rows_of_its_sequences(divisor, dtype):
    """The other rows are prefills. The end of the last sequence lies just past the slice that vLLM passes."""
    q, (k, v), out = randn(5, 2, 64).bfloat16(), randn(2, 2, 640, 1, 64).bfloat16(), torch.ones(5, 2, 64)
    ends, lengths, out = ints(1, 2, 3, 5), ints(600, 9), out.to(dtype)
    first, last = (out, None, q, k, v, 0.2, ints(0, 1)[:, None]), (lengths, 600, None, "auto", "NHD", 0.0)
    aiter.paged_attention_v1(*first, ends[:2], *last, None, None, divisor and torch.tensor([divisor]))
    for b, length in enumerate(lengths):
        weights = (q[1 + b].double() @ k[b, :length, 0].double().T * 0.2).softmax(1)
        assert_rows_close(out[1 + b].float() * (divisor or 1), weights @ v[b, :length, 0].double(), 5e-2)
    assert out.float()[[0, 3, 4]].eq(1).all()
    with pytest.raises(ValueError, match=r"^cu_query_lens has 2 elements"):
        aiter.paged_attention_v1(*first, ends[:2].clone(), *last, None, None)


@slow
def test_paged_attention_without_queries_or_keys():
    (k, v), table = randn(2, 2, 640, 1, 64).bfloat16(), ints(0, 1)[:, None]
    for q, ends in ((randn(0, 2, 64), ints(0, 0, 0)), (randn(2, 2, 64), ints(0, 2, 2))):
        out, last = torch.ones_like(q).bfloat16(), (0, None, "auto", "NHD", 0.0, None, None)
        aiter.paged_attention_v1(out, None, q.bfloat16(), k, v, 0.2, table, ends, ints(0, 7), *last)
        assert not out.any()


def test_v3_pages_of_fp8():
    q, kv, out = fp8(2, 16, 576), fp8(3, 4, 1, 576), torch.empty(2, 16, 512, dtype=torch.bfloat16)
    options = {"q_scale": torch.tensor([0.25]), "kv_scale": torch.tensor([0.5]), "causal": False}
    _, lse = aiter.mla_decode_fwd(q, kv, out, ints(0, 2), ints(0, 2), ints(2, 0), ints(3), 2, 4, **options)
    rows = kv.double().view(12, 576)[[8, 9, 10, 11, 0, 1, 2]] / 2
    assert lse is None
    assert_rows_close(out, torch.stack([attend(each / 4, rows, 576**-0.5) for each in q.double()]), 1e-2)


@slow
def test_scales_beside_unquantised_tensors_are_ignored():
    """Engines pass the cache's scale for the queries too, whatever their dtype."""
    q, codes, half = randn(1, 16, 576).bfloat16(), fp8(5, 1, 1, 576), torch.tensor([0.5])
    out, lists = torch.empty(1, 16, 512, dtype=torch.bfloat16), (ints(0, 1), ints(0, 3), ints(4, 0, 2), None)
    for kv, factor in ((codes, 0.5), (codes.bfloat16(), 1)):
        aiter.mla_decode_fwd(q, kv, out, *lists, 1, q_scale=half, kv_scale=half)
        assert_rows_close(out[0], attend(q[0], kv.double()[[4, 0, 2], 0, 0] * factor, 576**-0.5), 1e-2)
    q, kv = q[None, ..., :128], randn(1, 7, 1, 128).bfloat16()
    found = aiter.flash_attn_with_kvcache(q, kv, kv, q_descale=half, k_descale=half, v_descale=half)
    assert_rows_close(found[0, 0], attend(q[0, 0], kv[0, :, 0], 128**-0.5), 1e-2)


@slow
@pytest.mark.parametrize("tokens", [1, 3])
def test_the_gluon_window_counts_from_after_the_last_key(tokens):
    q, rows, length, window = randn(tokens, 4, 128).bfloat16(), randn(16, 128).bfloat16(), 13, 6
    caches, out = (rows.view(1, 1, 16, 16, 8).transpose(2, 3), rows.T[None, None]), torch.empty_like(q)
    given = out, q, *(each.contiguous() for each in caches), ints(length), ints(0)[None], 0.1, tokens, 1
    aiter.pa_decode_gluon(*given, sliding_window=window)
    for at in range(tokens):
        seen = [key for key in range(length - tokens + at + 1) if length + at - key < window]
        assert_rows_close(out[at], attend(q[at], rows[seen], 0.1), 1e-2)
    with pytest.raises(ValueError, match=r"^sliding_window is"):
        aiter.pa_decode_gluon(*given, sliding_window=tokens)


def test_v4_decode():
    def packed(*shape):
        codes, exponents, rope = (
            fp8(*shape, 512),
            integers(122, 127, *shape, 14),
            randn(*shape, 64).bfloat16(),
        )
        exact = torch.cat([values(codes[..., :448], powers(exponents), (1, 32)), rope], -1)
        raw(codes)[..., 448:462] = exponents
        return codes, rope, exact

    (*q, queries), (*kv, rows), sink = packed(2, 16), packed(5, 1, 1), randn(16) + 2
    out, rows = torch.empty(2, 16, 512, dtype=torch.bfloat16), rows.view(5, 512)[[3, 0, 4]]
    arguments = *q, *kv, out, ints(0, 2), ints(0, 3), ints(3, 0, 4)
    logits, lse = aiter.mla_decode_fwd_v4_nm(*arguments, 2, sink=sink)
    assert logits.shape == (2, 1, 16, 512) and lse.shape == (2, 1, 16, 1)
    assert_rows_close(out, torch.stack([attend(each, rows, 512**-0.5, sink) for each in queries]), 1e-2)
    with pytest.raises(ValueError, match="sm_scale"):
        aiter.mla_decode_fwd_v4_nm(*arguments, 2, sink=sink, sm_scale=0.1)
    aiter.mla_v40_decode_fwd(*arguments, ints(1), 2, *[None] * 5, sm_scale=0.1, attn_sink=sink)
    assert_rows_close(out, torch.stack([attend(queries[n], rows[: 2 + n], 0.1, sink) for n in (0, 1)]), 1e-2)


@with_vectors
def test_indexer_against_aiters(vectors):
    given = vectors("fp8_mqa_logits")
    wanted = given.pop("expected")
    found = aiter.fp8_mqa_logits(**given)
    assert torch.equal(found.isinf(), wanted.isinf())
    assert_rows_close(found.nan_to_num(neginf=0), wanted.nan_to_num(neginf=0), 1e-5)

    starts, ends, indices = given["cu_starts"], given["cu_ends"], torch.empty(13, 4, dtype=torch.int32)
    aiter.top_k_per_row_prefill(wanted, starts, ends, indices, None, 13, *wanted.stride(), k=4)
    for row, chosen in zip(wanted, indices.tolist(), strict=True):
        best = sorted(n for n in row.topk(4).indices.tolist() if row[n].isfinite())
        assert chosen == best + [-1] * (4 - len(best))


def test_paged_indexer():
    q, keys, key_scale, weights = fp8(1, 2, 32, 128), fp8(3, 4, 128), scales(3, 4), randn(2, 32)
    cache = torch.cat([raw(keys).flatten(1), raw(key_scale)], 1).view(3, 4, 1, 132)
    logits, indices = torch.empty(2, 8), torch.empty(2, 7, dtype=torch.int32)
    aiter.deepgemm_fp8_paged_mqa_logits(
        q, cache, weights, logits, ints(7), ints(2, 0)[None], 8, KVBlockSize=4
    )
    rows = (keys.double() * key_scale[..., None])[[2, 0]].flatten(0, 1)
    wanted = ((q[0].double() @ rows.T).relu() * weights[..., None]).sum(1)
    is_seen = torch.arange(8) < ints(6, 7)[:, None]
    assert torch.equal(logits.isfinite(), is_seen)
    assert_rows_close(logits.nan_to_num(neginf=0), wanted * is_seen, 1e-5)

    aiter.top_k_per_row_decode(wanted.float(), 2, ints(7), indices, 2, 8, 1, k=7)
    assert indices.tolist() == [[*range(6), -1], [*range(7)]]
    with pytest.raises(ValueError, match="stride0 is 9"):
        aiter.top_k_per_row_decode(logits, 2, ints(7), indices, 2, 9, 1, k=7)
