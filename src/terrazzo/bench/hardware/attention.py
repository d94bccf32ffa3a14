"""The problems of attention, of MLA and of its indexer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from terrazzo import ops
from terrazzo.bench.hardware.problem import Call, Judge, Problem, bytes_of, direct, lineup, sampled_rows
from terrazzo.bench.operands import Array, sample
from terrazzo.ops.attn.gqa import reference as gqa
from terrazzo.ops.attn.indexer import reference as indexer
from terrazzo.ops.attn.mla import reference as mla
from terrazzo.ops.gemm.reference import relative_row_error

_HEAD, _LATENT, _ROW, _PAGE = 128, 512, 576, 64
_SPARSE_PREFILL_FLOPS = 600e12
_TOLERANCE = 1e-2


def attention(half: torch.dtype, batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> Problem:
    """Make a causal prefill if there are as many queries as keys, or a decode if there is one query."""

    def sdpa(*operands: Any) -> Any:
        q, k, v = (each.transpose(1, 2) for each in operands)
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)
        return out.transpose(1, 2)

    def judge(q: Array, k: Array, v: Array) -> Judge:
        places = [(b, t) for b in sample(batch, 1) for t in sample(queries, 4)]
        expected = [
            gqa.attention(q[b, t][None, None], k[b, None], v[b, None], np.array([keys - queries + t + 1]))
            for b, t in places
        ]
        return lambda result: relative_row_error(
            np.stack([result[place] for place in places]), np.concatenate(expected)[:, 0]
        )

    q = torch.randn(batch, queries, heads, _HEAD, dtype=half)
    k, v = torch.randn(2, batch, keys, kv_heads, _HEAD, dtype=half)
    contenders = lineup(direct(ops.attention), direct(sdpa), "attention")
    flops = 4 * q.numel() * (keys - queries // 2)
    return Problem((q, k, v), judge, contenders, bytes_of(q, q, k, v), flops, _TOLERANCE)


def varlen_attention(
    half: torch.dtype, batch: int, chunk: int, keys: int, heads: int, kv_heads: int
) -> Problem:
    """Make a step in which the first sequence has `chunk` tokens, and the others have one."""

    def sdpa(q: Any, k: Any, v: Any, indptr: Any, lengths: Any, table: Any) -> Any:
        k, v = (each[table].flatten(1, 2).transpose(1, 2) for each in (k, v))
        attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
        mask = torch.ones(chunk, keys, dtype=torch.bool, device=q.device).tril(keys - chunk)
        prefill = attend(q[None, :chunk].transpose(1, 2), k[:1], v[:1], mask)[0].transpose(0, 1)
        return torch.cat([prefill, attend(q[chunk:, :, None], k[1:], v[1:])[:, :, 0]])

    def judge(q: Array, k: Array, v: Array, indptr: Array, lengths: Array, table: Array) -> Judge:
        def expected(at: Array) -> Array:
            seen, owners = np.minimum(keys - chunk + 1 + at, keys), np.maximum(at - chunk + 1, 0)
            return gqa.varlen_attention(q[at], k, v, np.arange(len(at) + 1), seen, table[owners])

        return sampled_rows(len(q), expected)

    q = torch.randn(chunk + batch - 1, heads, _HEAD, dtype=half)
    k, v = torch.randn(2, batch * keys // _PAGE, _PAGE, kv_heads, _HEAD, dtype=half)
    indptr = torch.tensor([0, *range(chunk, len(q) + 1)], dtype=torch.int32)
    operands = q, k, v, indptr, torch.full((batch,), keys, dtype=torch.int32), _page_table(batch, keys)
    contenders = lineup(direct(ops.varlen_attention), direct(sdpa), None)
    flops = 4 * heads * _HEAD * (len(q) * keys - chunk * chunk // 2)
    return Problem(operands, judge, contenders, bytes_of(q, q, k, v), flops, _TOLERANCE)


def store_kv(half: torch.dtype, tokens: int, kv_heads: int) -> Problem:
    def ours(pool: Any, rows: Any, slots: Any) -> Any:
        ops.store_kv(pool, rows, slots)
        return pool

    def eager(pool: Any, rows: Any, slots: Any) -> Any:
        pool.flatten(0, 1)[slots] = rows
        return pool

    def judge(pool: Array, rows: Array, slots: Array) -> Judge:
        expected = pool.copy()
        expected[slots // _PAGE, slots % _PAGE] = rows
        return lambda result: float(result.tobytes() != expected.tobytes())

    pool = torch.zeros(tokens // _PAGE + 2, _PAGE, kv_heads, _HEAD, dtype=half)
    rows, slots = torch.randn(tokens, kv_heads, _HEAD, dtype=half), torch.randperm(len(pool) * _PAGE)[:tokens]
    contenders = lineup(direct(ours), direct(eager), None)
    return Problem((pool, rows, slots), judge, contenders, 2 * rows.nbytes, tolerance=0)


def append_kv(half: torch.dtype, batch: int, tokens: int, kv_heads: int) -> Problem:
    def ours(k_cache: Any, v_cache: Any, k: Any, v: Any, starts: Any) -> Any:
        ops.append_kv(k_cache, v_cache, k, v, starts)
        return k_cache, v_cache

    def eager(k_cache: Any, v_cache: Any, k: Any, v: Any, starts: Any) -> Any:
        sequences = torch.arange(batch, device=k.device)[:, None]
        places = starts[:, None] + torch.arange(tokens, device=k.device)
        k_cache[sequences, places], v_cache[sequences, places] = k, v
        return k_cache, v_cache

    def judge(k_cache: Array, v_cache: Array, k: Array, v: Array, starts: Array) -> Judge:
        expected = np.stack([k_cache, v_cache])
        for b, start in enumerate(starts):
            expected[:, b, start : start + tokens] = k[b], v[b]
        return lambda *caches: float(np.stack(caches).tobytes() != expected.tobytes())

    caches = torch.zeros(2, batch, 2 * tokens, kv_heads, _HEAD, dtype=half)
    new = torch.randn(2, batch, tokens, kv_heads, _HEAD, dtype=half)
    operands = (*caches, *new, torch.randint(tokens, (batch,), dtype=torch.int32))
    contenders = lineup(direct(ours), direct(eager), "append_kv")
    return Problem(operands, judge, contenders, 2 * new.nbytes, tolerance=0)


def _mla(q: torch.Tensor, kv: torch.Tensor, table: torch.Tensor, ours: Any) -> Problem:
    """Make an MLA problem. `kv` is [pages, page size, width], and `table` has each token's pages."""

    def eager(q: Any, kv: Any, table: Any, indptr: Any) -> Any:
        rows = kv[table].flatten(1, 2)
        scores = torch.bmm(q, rows.mT).float() * _ROW**-0.5
        return torch.bmm(scores.softmax(2).to(q.dtype), rows[..., :_LATENT])

    def judge(q: Array, kv: Array, table: Array, indptr: Array) -> Judge:
        return sampled_rows(
            len(q), lambda at: mla.attention(q[at], [kv[each].reshape(-1, _ROW) for each in table[at]])[0]
        )

    contenders = lineup(ours, direct(eager), "mla")
    seen = table.numel() * kv.shape[1]
    nbytes = 2 * q.nbytes + min(kv.nbytes, 2 * seen * _ROW)
    flops = 2 * seen * q.shape[1] * (_ROW + _LATENT)
    indptr = torch.arange(len(q) + 1, dtype=torch.int32) * table.shape[1]
    return Problem((q, kv, table, indptr), judge, contenders, nbytes, flops, _TOLERANCE)


def _page_table(batch: int, keys: int) -> torch.Tensor:
    return torch.randperm(batch * keys // _PAGE, dtype=torch.int32).view(batch, -1)


def paged_mla(half: torch.dtype, batch: int, keys: int, heads: int) -> Problem:
    def ours(q: Any, kv: Any, table: Any, indptr: Any) -> Call:
        return partial(ops.paged_mla, q, kv, table.view(-1), indptr)

    table = _page_table(batch, keys)
    q, kv = torch.randn(batch, heads, _ROW, dtype=half), torch.randn(table.numel(), _PAGE, _ROW, dtype=half)
    return _mla(q, kv, table, ours)


def sparse_mla(half: torch.dtype, tokens: int, keys: int, chosen: int, heads: int) -> Problem:
    def ours(q: Any, kv: Any, table: Any, indptr: Any) -> Call:
        return partial(ops.sparse_mla, q, kv.view(-1, _ROW), table)

    table = torch.rand(tokens, keys).topk(chosen).indices.int()
    q, kv = torch.randn(tokens, heads, _ROW, dtype=half), torch.randn(keys, 1, _ROW, dtype=half)
    return replace(_mla(q, kv, table, ours), flops_goal=_SPARSE_PREFILL_FLOPS)


def _fp8(*shape: int) -> torch.Tensor:
    return torch.randn(shape).to(torch.float8_e4m3fn)


def _eager_logits(q: Any, keys: Any, key_scale: Any, weights: Any) -> Any:
    """Compute the indexer's logits. Keys and scales are shared by all queries, or have their axis."""
    products = (q @ keys.mT).relu_()
    return (weights[:, None].to(q.dtype) @ products).squeeze(1) * key_scale


def indexer_logits(half: torch.dtype, queries: int, keys: int, heads: int) -> Problem:
    def eager(q: Any, k: Any, scale: Any, weights: Any) -> Call:
        return partial(_eager_logits, q.to(half), k.to(half), scale, weights)

    def judge(q: Array, k: Array, scale: Array, weights: Array) -> Judge:
        return sampled_rows(
            queries, lambda at: indexer.logits(q[at], k, scale, weights[at], 0 * at, 0 * at + keys)
        )

    q, weights = _fp8(queries, heads, _HEAD), torch.randn(queries, heads)
    operands = (q, _fp8(keys, _HEAD), torch.rand(keys) + 0.5, weights)
    contenders = lineup(direct(ops.indexer_logits), eager, "indexer")
    nbytes = bytes_of(*operands) + 4 * queries * keys
    return Problem(operands, judge, contenders, nbytes, 2 * q.numel() * keys, tolerance=1e-4)


def paged_indexer_logits(half: torch.dtype, batch: int, keys: int, heads: int) -> Problem:
    def eager(q: Any, k: Any, scale: Any, weights: Any, table: Any, lengths: Any) -> Call:
        q, k = q[:, 0].to(half), k.to(half)
        return lambda: _eager_logits(q, k[table].flatten(1, 2), scale[table].flatten(1), weights)

    def judge(q: Array, k: Array, scale: Array, weights: Array, table: Array, lengths: Array) -> Judge:
        return sampled_rows(
            batch, lambda at: indexer.paged_logits(q[at], k, scale, weights[at], table[at], lengths[at])
        )

    q, table = _fp8(batch, 1, heads, _HEAD), _page_table(batch, keys)
    cache = _fp8(table.numel(), _PAGE, _HEAD), torch.rand(table.numel(), _PAGE) + 0.5
    operands = (q, *cache, torch.randn(batch, heads), table, torch.full((batch,), keys, dtype=torch.int32))
    contenders = lineup(direct(ops.paged_indexer_logits), eager, "indexer")
    nbytes = bytes_of(*operands) + 4 * batch * keys
    return Problem(operands, judge, contenders, nbytes, 2 * q.numel() * keys, tolerance=1e-4)


def top_k_indices(half: torch.dtype, rows: int, columns: int, k: int) -> Problem:
    def judge(logits: Array) -> Judge:
        expected = np.sort(logits, axis=1)[:, -k:]  # values, since peers may break ties otherwise
        return lambda result: float(np.any(np.sort(np.take_along_axis(logits, result, 1)) != expected))

    contenders = lineup(
        direct(ops.top_k_indices, k=k), direct(lambda logits: logits.topk(k, sorted=False).indices), None
    )
    return Problem((torch.randn(rows, columns),), judge, contenders, 4 * rows * (columns + k), tolerance=0)
