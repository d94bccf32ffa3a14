"""`tz.ops.indexer_logits`, `paged_indexer_logits` and `top_k_indices`. They check shapes and allocate."""

from numbers import Integral
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float8_e4m3fnuz, float32, int32
from terrazzo.ops.attn.indexer.program import logits_program, paged_logits_program
from terrazzo.ops.attn.indexer.top_k import top_k_program
from terrazzo.ops.inputs import INDICES, Input, flag
from terrazzo.ops.slow_paths import warn_of_strided_cache
from terrazzo.ops.writing import prepare_writes

_OPERANDS = (float8_e4m3fn, float8_e4m3fnuz, bfloat16)
_DEPTHS = (32, 64, 128)


def indexer_logits(
    q: Any, keys: Any, key_scale: Any, weights: Any, *, starts: Any = None, ends: Any = None, out: Any = None
) -> Any:
    """The sum over heads h of `weights[m, h] * relu(key_scale[n] * q[m, h] @ keys[n])`, as float32 [M, N].

    q, [M, H, D], and keys, [N, D], are both FP8 or both bfloat16. Row m is -inf outside
    `starts[m] <= n < ends[m]`.
    """
    queries = _read_queries(q, "M", "H", "D")
    rows, heads, depth = queries.shape
    pool = Input(keys, "keys", (queries.dtype,)).with_shape("N", depth)
    result = _output(out, "out", queries, (rows, pool.shape[0]), float32)
    operands = _operands(queries, pool, key_scale, weights, (rows, heads))
    ranges = _read_ranges(starts, ends, rows)
    prepare_writes({"out": out}, operands | ranges)
    logits_program(*operands.values(), *ranges.values(), result, depth)
    return queries.result(result) if out is None else out


def paged_indexer_logits(
    q: Any,
    keys: Any,
    key_scale: Any,
    weights: Any,
    block_table: Any,
    context_lens: Any,
    *,
    max_len: int | None = None,
    out: Any = None,
) -> Any:
    """`indexer_logits` of q, [B, n, H, D], over a paged cache, as float32 [B * n, max_len].

    keys is [pages, page size, D], key_scale [pages, page size] and weights [B * n, H]. Sequence b has
    `context_lens[b]` keys, in the pages `block_table[b]`. Its queries are the last n of them, and each is
    -inf after itself. By default `max_len` is the width of `out`, or else all that the table can hold.
    """
    queries = _read_queries(q, "B", "n", "H", "D")
    batch, count, heads, depth = queries.shape
    pool = Input(keys, "keys", (queries.dtype,)).with_shape("pages", "page size", depth)
    table = Input(block_table, "block_table", INDICES).with_shape(batch, "pages")
    lengths = Input(context_lens, "context_lens", INDICES).with_shape(batch)
    if max_len is None and out is not None:
        max_len = Input(out, "out").with_shape(batch * count, "max_len").shape[1]
    columns = table.shape[1] * pool.shape[1] if max_len is None else _count(max_len, "max_len")
    result = _output(out, "out", queries, (batch * count, columns), float32)
    operands = _operands(queries, pool, key_scale, weights, (batch * count, heads))
    prepare_writes({"out": out}, operands | {"block_table": block_table, "context_lens": context_lens})
    paged_logits_program(*operands.values(), table.tensor, lengths.tensor, result, depth)
    return queries.result(result) if out is None else out


def top_k_indices(
    logits: Any,
    k: int,
    *,
    starts: Any = None,
    ends: Any = None,
    relative: bool = False,
    out: Any = None,
    values: Any = None,
) -> Any:
    """The columns of the k largest in each row of logits, [M, N], in ascending order, as int32 [M, k].

    Row m chooses within `starts[m] <= n < ends[m]`, and counts from its start if `relative`. -inf is never
    chosen, and -1 pads a row that has too few others. Ties go to the lower column, and NaN is the largest.
    `values`, float32 [M, k], is filled with the chosen logits and -inf.
    """
    scores = Input(logits, "logits").with_shape("M", "N")
    shape = scores.shape[0], _count(k, "k")
    if scores.shape[1] > int32.max:
        raise ValueError(f"logits has {scores.shape[1]} columns; it should have at most {int32.max}")
    result = _output(out, "out", scores, shape, int32)
    if values is not None:  # columns alone have no gradient to lose
        scores.without_gradient()
    chosen = None if values is None else _output(values, "values", scores, shape, float32)
    ranges, relative = _read_ranges(starts, ends, shape[0]), flag(relative, "relative")
    prepare_writes({"out": out, "values": values}, {"logits": logits, **ranges})
    top_k_program(scores.tensor, *ranges.values(), relative, result, chosen)
    return scores.result(result) if out is None else out


def _read_queries(q: Any, *axes: str) -> Input:
    queries = Input(q, "q", _OPERANDS).with_shape(*axes).without_gradient()
    if queries.shape[-1] not in _DEPTHS:
        raise ValueError(f"q has shape {queries.shape}; its last axis should be one of {_DEPTHS}")
    return queries


def _operands(q: Input, keys: Input, key_scale: Any, weights: Any, shape: tuple[int, int]) -> dict[str, Any]:
    warn_of_strided_cache(keys)
    scales = Input(key_scale, "key_scale", (float32,)).with_shape(*keys.shape[:-1])
    return {
        each.name: each.without_gradient().tensor
        for each in (q, keys, scales, Input(weights, "weights").with_shape(*shape))
    }


def _read_ranges(starts: Any, ends: Any, rows: int) -> dict[str, Any]:
    return {
        name: None if given is None else Input(given, name, INDICES).with_shape(rows).tensor
        for name, given in (("starts", starts), ("ends", ends))
    }


def _output(given: Any, name: str, origin: Input, shape: tuple[int, int], dtype: DType) -> Any:
    if given is None:
        return origin.empty(shape, dtype)
    return Input(given, name, (dtype,)).with_shape(*shape).tensor


def _count(given: Any, name: str) -> int:
    if not isinstance(given, Integral) or isinstance(given, bool):
        raise TypeError(f"{name} is {given!r:.80}; it should be an integer")
    if not 0 <= int(given) <= int32.max:
        raise ValueError(f"{name} is {given}; it should be from 0 to {int32.max}")
    return int(given)
