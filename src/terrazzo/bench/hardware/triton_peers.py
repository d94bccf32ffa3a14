"""Launches of the Triton kernels. Each shape has one configuration, chosen by rule and not tuned."""

import math
from typing import Any

import torch
import triton

from terrazzo.bench import triton_kernels as kernels
from terrazzo.bench.hardware.gemms import sort_by_expert
from terrazzo.bench.operands import BLOCK

_LOG2_E = math.log2(math.e)


def _block_m(rows: int) -> int:
    return int(min(max(triton.next_power_of_2(rows), 16), 128))


def linear_w8a8(x: Any, x_scale: Any, w: Any, w_scale: Any) -> Any:
    (m, k), n = x.shape, len(w)
    out, block_m = x.new_empty((m, n), dtype=torch.bfloat16), max(_block_m(m), 64)  # wgmma needs 64 rows
    kernels.block_scaled_gemm[triton.cdiv(m, block_m), n // BLOCK](
        x, w, x_scale, w_scale, out, m, n, k, k // BLOCK, block_m, BLOCK, False,
        num_warps=block_m // 16, num_stages=4,
    )  # fmt: skip
    return out


def _gemm(
    x: Any, w: Any, scale: Any, m: int, ends: Any = None, x_rows: Any = None, out_rows: Any = None
) -> Any:
    """Launch the grouped GEMM, for groups of at most `m` rows."""
    groups, n, k = w.shape
    out = x.new_empty((len(x if x_rows is None else x_rows), n))
    block_m = _block_m(len(out) // groups)
    # Few rows make it memory-bound, so narrow tiles give every SM a share of the weights.
    block_n, block_k, warps = (128, 64, 8) if block_m == 128 else (64, 128, 4)
    kernels.grouped_gemm[n // block_n, triton.cdiv(m, block_m), groups](
        x, w, scale, out, ends, x_rows, out_rows, m, n, k, block_m, block_n, block_k,
        num_warps=warps, num_stages=4,
    )  # fmt: skip
    return out


def linear(x: Any, w: Any, scale: Any = None) -> Any:
    return _gemm(x, w[None], scale, len(x))


def batched_linear(x: Any, w: Any) -> Any:
    return _gemm(x.flatten(0, 1), w, None, x.shape[1]).unflatten(0, x.shape[:2])


def grouped_linear(x: Any, w: Any, sizes: Any) -> Any:
    return _gemm(x, w, None, len(x), sizes.cumsum(0, dtype=torch.int32))


def moe(x: Any, w1: Any, scale1: Any, w2: Any, scale2: Any, weights: Any, ids: Any) -> Any:
    """Run the experts' GEMMs in Triton; PyTorch sorts the choices and sums the results."""
    order, ends = sort_by_expert(ids, len(w1))
    gate, up = _gemm(x, w1, scale1, len(x), ends, x_rows=order // ids.shape[1]).chunk(2, 1)
    rows = _gemm(silu_mul(gate, up), w2, scale2, len(x), ends, out_rows=order)
    return torch.bmm(weights[:, None].to(x.dtype), rows.unflatten(0, ids.shape)).squeeze(1)


def moe_route(logits: Any, k: int) -> Any:
    tokens, experts = logits.shape
    weights, ids = logits.new_empty((tokens, k)), logits.new_empty((tokens, k), dtype=torch.int32)
    kernels.route[(tokens,)](logits, weights, ids, experts, k, num_warps=1)
    return weights, ids


def attention(q: Any, k: Any, v: Any) -> Any:
    (batch, queries, heads, width), (keys, kv_heads) = q.shape, k.shape[1:3]
    out, group = torch.empty_like(q), heads // kv_heads
    block_m = _block_m(queries * group)
    kernels.flash_attention[triton.cdiv(queries * group, block_m), kv_heads, batch](
        q, k, v, out, queries, keys, width**-0.5 * _LOG2_E, kv_heads, group, width, block_m, 64,
        num_warps=8 if block_m == 128 else 4, num_stages=3,
    )  # fmt: skip
    return out


def append_kv(k_cache: Any, v_cache: Any, k: Any, v: Any, starts: Any) -> Any:
    batch, tokens, heads, width = k.shape
    kernels.append_kv[tokens, batch](k_cache, v_cache, k, v, starts, k_cache.shape[1], heads * width)
    return k_cache, v_cache


def mla(q: Any, kv: Any, table: Any, indptr: Any) -> Any:
    (tokens, heads, width), page = q.shape, kv.shape[1]
    out, block_h = q.new_empty((tokens, heads, 512)), min(heads, 64)
    kernels.mla[heads // block_h, tokens](
        q, kv, table, out, width**-0.5 * _LOG2_E, table.shape[1] * page, page, block_h, 32,
        num_warps=8, num_stages=2,
    )  # fmt: skip
    return out


def indexer(q: Any, k: Any, scale: Any, weights: Any, table: Any = None, lengths: Any = None) -> Any:
    keys, page = (len(k), 1) if table is None else (table.shape[1] * k.shape[1], k.shape[1])
    out, span = weights.new_empty((len(q), keys)), min(keys, 1024)
    kernels.indexer[keys // span, len(q)](
        q, k, scale, weights, table, out, keys, page, *q.shape[-2:], span, 128, num_stages=3
    )
    return out


def quantize(x: Any) -> Any:
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), x.shape[1] // BLOCK), dtype=torch.float32)
    groups = math.gcd(scales.numel(), 32)
    kernels.quantize[(scales.numel() // groups,)](x, codes, scales, groups)
    return codes, scales


def rms_norm(x: Any, weight: Any) -> Any:
    out, width = torch.empty_like(x), len(weight)
    kernels.rms_norm[(len(x),)](x, weight, out, width, triton.next_power_of_2(width), num_warps=8)
    return out


def _by_rows(kernel: Any, rows: Any, *arguments: Any) -> None:
    """Launch a kernel whose programs each take a piece of one row of `rows`."""
    count, width = rows.shape
    block = math.gcd(width, 1024)
    kernel[width // block, count](*arguments, width, block)


def silu_mul(gate: Any, up: Any) -> Any:
    out = gate.new_empty(gate.shape)
    _by_rows(kernels.silu_mul, out, gate, up, out, gate.stride(0))
    return out


def rope(x: Any, cos: Any, sin: Any, positions: Any) -> Any:
    out = torch.empty_like(x)
    kernels.rope[(len(x),)](x, cos, sin, positions, out, x.shape[1], cos.shape[1])
    return out


def gather_scale(x: Any, indices: Any, scores: Any) -> Any:
    out = x.new_empty((len(indices), x.shape[1]))
    _by_rows(kernels.gather_scale, out, x, indices, scores, out)
    return out


def scatter_add(out: Any, x: Any, indices: Any) -> Any:
    _by_rows(kernels.scatter_add, x, out, x, indices)
    return out
