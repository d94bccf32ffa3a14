"""A case for each operator: one call, checked against the float64 reference. Its keywords are the options."""

from typing import Any

import numpy as np
import torch

from terrazzo.bundle.library.operands import (
    check,
    check_equal,
    dtype_of,
    floats,
    indices,
    operand,
    stored,
    values,
)
from terrazzo.formats import SCHEMES
from terrazzo.ops.attn.gqa import reference as gqa
from terrazzo.ops.attn.indexer import reference as indexer
from terrazzo.ops.attn.mla import reference as mla
from terrazzo.ops.fused_moe import reference as experts
from terrazzo.ops.gemm import reference as gemm
from terrazzo.ops.gemm.gpu.configs import CONFIGS
from terrazzo.ops.rowwise.activations import reference as activations
from terrazzo.ops.rowwise.norms import reference as norms
from terrazzo.ops.rowwise.rotary import reference as rotary
from terrazzo.ops.rowwise.tokens import reference as tokens
from terrazzo.targets.gpu.chips import CHIPS

# What docs/operators.md allows attention and MoE.
_LOOSE = 1e-2


def _weights(bundle: Any, kind: str, packed: bool, *shape: int) -> tuple[Any, Any]:
    weights, exact = operand(bundle, kind, *shape)
    return weights.packed() if packed and hasattr(weights, "packed") else weights, exact


def _scheme(name: str) -> str | None:
    return None if name == "none" else name


def _token_counts(target: str, x: str) -> tuple[int, ...]:
    """The fewest that reach each of the GEMM's schedules, since simulating takes seconds."""
    if target not in CHIPS:
        return 1, 9
    limits = [each.max_tokens for each in CONFIGS[(target, *(1 if x in SCHEMES else 2,) * 3)]]
    return 1, *(limit + 1 for limit in limits if limit)


def linear(bundle: Any, x: str, weight: str, packed: bool, bias: str, out_dtype: str, precision: str) -> None:
    (weights, exact), offsets = _weights(bundle, weight, packed, 10, 256), floats(bias, 10)
    options = {"out_dtype": None if out_dtype == "default" else dtype_of(out_dtype), "precision": precision}
    for count in _token_counts(bundle.target(), x):
        inputs, given = operand(bundle, x, count, 256)
        result = bundle.linear(inputs, weights, None, offsets, **options)
        check(result, gemm.linear(given, exact, values(offsets)), _LOOSE if precision == "fast" else None)


def batched_linear(bundle: Any, x: str, weight: str, packed: bool, bias: str) -> None:
    (inputs, given), (weights, exact) = (
        operand(bundle, x, 2, 3, 256),
        _weights(bundle, weight, packed, 2, 24, 256),
    )
    offsets = floats(bias, 2, 24)
    check(bundle.batched_linear(inputs, weights, offsets), gemm.batched_linear(given, exact, values(offsets)))


def grouped_linear(bundle: Any, x: str, weight: str, packed: bool, bias: str, ids: str) -> None:
    (inputs, given), (weights, exact) = (
        operand(bundle, x, 3, 256),
        _weights(bundle, weight, packed, 2, 24, 256),
    )
    offsets, sizes = floats(bias, 2, 24), indices(ids, 1, 2)
    expected = gemm.grouped_linear(given, exact, sizes.numpy(), values(offsets))
    check(bundle.grouped_linear(inputs, weights, sizes, offsets), expected)


def moe(bundle: Any, x: str, weight: str, packed: bool, activation: str, scores: str, ids: str) -> None:
    (w1, first), (w2, second) = (_weights(bundle, weight, packed, 2, rows, 128) for rows in (256, 128))
    inputs, weights, chosen = floats(x, 2, 128), floats(scores, 2, 2), indices(ids, [0, 1], [1, -1])
    expected = experts.moe(
        values(inputs), first, second, values(weights), chosen.numpy(), activation=activation
    )
    check(bundle.moe(inputs, w1, w2, weights, chosen, activation=activation), expected, _LOOSE)


def moe_route(bundle: Any, logits: str, score: str, bias: str, shape: str) -> None:
    count, groups, k = map(int, shape.split("x"))
    given, offsets = floats(logits, 2, count), floats(bias, count)
    options: Any = {"score": score, "groups": groups, "top_groups": -(-groups // 2)}
    weights, ids = bundle.moe_route(given, k, bias=offsets, **options)
    expected = experts.route(values(given), k, bias=values(offsets), **options)
    check(weights, expected[0])
    check_equal(ids, expected[1])


def moe_sort(bundle: Any, scores: str, ids: str) -> None:
    weights, chosen = floats(scores, 3, 2), indices(ids, [0, 3], [3, 1], [-1, 0])
    results = bundle.moe_sort(weights, chosen, 4, block_size=4)
    references: Any = experts.sort(values(weights), chosen.numpy(), 4)
    for result, expected in zip(results, references, strict=False):
        check_equal(result[: len(expected)], expected)


def sparse_mla(bundle: Any, q: str, kv: str, width: int, heads: int, ids: str) -> None:
    queries, pool, listed = floats(q, 1, heads, width), floats(kv, 9, width), indices(ids, [7, 2, -1, 4, 8])
    expected, _ = mla.attention(values(queries), mla.listed_rows(values(pool), listed.numpy()))
    check(bundle.sparse_mla(queries, pool, listed), expected, _LOOSE)


def paged_mla(bundle: Any, q: str, kv: str, width: int, heads: int, ids: str) -> None:
    queries, pool = floats(q, 1, heads, width), floats(kv, 3, 4, width)
    pages, offsets, last = indices(ids, 2, 0), indices(ids, 0, 2), indices(ids, 3)
    rows = mla.paged_rows(values(pool), pages.numpy(), offsets.numpy(), np.arange(2), last.numpy(), True)
    result = bundle.paged_mla(queries, pool, pages, offsets, last_page_lens=last)
    check(result, mla.attention(values(queries), rows)[0], _LOOSE)


def attention(bundle: Any, q: str, width: int, group: int, page_size: int, ids: str) -> None:
    count = page_size or 5
    queries, (k, v), lengths = (
        floats(q, 1, 2, group, width),
        floats(q, 2, 1, count, 1, width),
        indices(ids, count),
    )
    result = bundle.attention(
        queries, k, v, lengths=lengths, page_table=indices(ids, [0]) if page_size else None
    )
    check(result, gqa.attention(values(queries), values(k), values(v), lengths.numpy()), _LOOSE)


def append_kv(bundle: Any, x: str, paged: bool, ids: str) -> None:
    caches, new = floats(x, 2, 1, 4, 2, 16), floats(x, 2, 1, 2, 2, 16)
    expected = torch.cat([caches[:, :, :1], new, caches[:, :, 3:]], 2)
    bundle.append_kv(*caches, *new, indices(ids, 1), page_table=indices(ids, [0]) if paged else None)
    check(caches, values(expected))


def indexer_logits(bundle: Any, q: str, width: int, ids: str) -> None:
    given = floats(q, 2, 4, width), floats(q, 9, width), torch.rand(9) + 0.5, floats("f32", 2, 4)
    starts, ends = indices(ids, 0, 0), indices(ids, 9, 9)
    expected = indexer.logits(*map(values, given), starts.numpy(), ends.numpy())  # type: ignore[call-arg]
    check(bundle.indexer_logits(*given, starts=starts, ends=ends), expected, _LOOSE)


def paged_indexer_logits(bundle: Any, q: str, width: int, ids: str) -> None:
    given = floats(q, 1, 1, 4, width), floats(q, 3, 4, width), torch.rand(3, 4) + 0.5, floats("f32", 1, 4)
    table, lengths = indices(ids, [2, 0]), indices(ids, 8)
    expected = indexer.paged_logits(*map(values, given), table.numpy(), lengths.numpy())  # type: ignore[call-arg]
    check(bundle.paged_indexer_logits(*given, table, lengths), expected, _LOOSE)


def top_k_indices(bundle: Any, logits: str, ids: str) -> None:
    given, starts, ends = floats(logits, 1, 40), indices(ids, 3), indices(ids, 37)
    expected = indexer.top_k_indices(values(given), 5, starts.numpy(), ends.numpy())
    check_equal(bundle.top_k_indices(given, 5, starts=starts, ends=ends), expected)


def quantize(bundle: Any, x: str, scheme: str, axes: int) -> None:
    given = floats(x, *(1,) * (axes - 2), 3, 256)
    check(bundle.quantize(given, scheme), values(given))


def dequantize(bundle: Any, scheme: str, axes: int) -> None:
    given, exact = operand(bundle, scheme, *(1,) * (axes - 2), 3, 256)
    check(given.dequantize(), exact)
    np.testing.assert_array_equal(*(stored(each.data).view(np.uint8) for each in (given.packed(), given)))


def rms_norm(bundle: Any, x: str, residual: bool, scheme: str) -> None:
    given, weight, addend = floats(x, 2, 256), floats(x, 256), floats(x if residual else "none", 2, 256)
    result = bundle.rms_norm(given, weight, residual=addend, scheme=_scheme(scheme))
    total = norms.residual_sum(stored(given), stored(addend)) if residual else stored(given)
    check(result[0] if residual else result, norms.rms_norm(total, values(weight)))
    if residual:
        check(result[1], total.astype(np.float64))


def silu_mul(bundle: Any, x: str, scheme: str) -> None:
    gate, up = floats(x, 2, 2, 256)
    check(bundle.silu_mul(gate, up, scheme=_scheme(scheme)), activations.silu_mul(values(gate), values(up)))


def rope(bundle: Any, x: str, tables: str, interleaved: bool, ids: str) -> None:
    given, positions = (floats(x, 2, 3, 48), *floats(tables, 2, 5, 16)), indices(ids, 4, 1)
    rows, cos, sin = map(values, given)
    expected = rotary.rope(rows, cos, sin, positions.numpy(), interleaved=interleaved)
    check(bundle.rope(*given, positions, interleaved=interleaved), expected)


def gather_scale(bundle: Any, x: str, scores: str, scheme: str, ids: str) -> None:
    given, picks, factors = floats(x, 3, 256), indices(ids, 2, 0), floats(scores, 2)
    expected = tokens.gather_scale(values(given), picks.numpy(), values(factors))
    check(bundle.gather_scale(given, picks, factors, scheme=_scheme(scheme)), expected)


def scatter_add(bundle: Any, x: str, ids: str) -> None:
    out, given, picks = floats(x, 2, 64), floats(x, 3, 64), indices(ids, 1, -1, 1)
    expected = tokens.scatter_add(values(out), values(given), picks.numpy())
    bundle.scatter_add(out, given, picks)
    check(out, expected)
