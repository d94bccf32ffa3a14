"""The indexer of DeepSeek's sparse attention: its logits, dense or paged, and the top-k of them."""

import terrazzo as tz
from terrazzo.formats.dtypes import DType, float32, int32
from terrazzo.host.operands import FLOATS, Operand, refuse_gradient, surely
from terrazzo.ops.attn.indexer.program import (
    indexer_logits_program,
    paged_indexer_logits_program,
    top_k_rows_program,
)
from terrazzo.ops.attn.indexer.top_k import top_k_indices_program
from terrazzo.ops.attn.mla.operator import FP8, MAX_INDEX, check_flat_batch
from terrazzo.ops.checks import INDICES, check_optional, flag, warn_of_strided_cache, whole_number

_DTYPES = (*FP8, *FLOATS)
MAX_WIDTH = 256


@tz.operator(mutates="out")
def indexer_logits(
    q: Operand,
    keys: Operand,
    key_scale: Operand,
    weights: Operand,
    *,
    starts: Operand | None = None,
    ends: Operand | None = None,
    out: Operand | None = None,
) -> Operand:
    """The indexer's logits: the sum over heads h of `weights[m, h] * relu(key_scale[n] * q[m, h] @ keys[n])`.

    Args:
        q: [M, H, D], in FP8 or a float type. D is at most 256.
        keys: [N, D], in q's dtype.
        key_scale: [N], in float32.
        weights: [M, H], in a float type.
        starts: The first key of each row, [M], in int32 or int64; by default 0.
        ends: The key after each row's last, [M]; by default N.
        out: Where to write the result. It may share no memory with another argument.

    Returns:
        Float32 [M, N], in which row m is -inf outside `starts[m] <= n < ends[m]`.
    """
    M, H, D = _check_queries(q, "M", "H", "D")
    (N,) = _check_keys(keys.check("N", D, dtypes=(q.dtype,)), key_scale)
    weights.check(M, H)
    _check_ranges(starts, ends, M)
    out = _output(out, q, (M, N), float32)
    indexer_logits_program(q, keys, key_scale, weights, starts, ends, out, D)
    return out


@tz.operator(mutates="out")
def paged_indexer_logits(
    q: Operand,
    keys: Operand,
    key_scale: Operand,
    weights: Operand,
    block_table: Operand,
    context_lens: Operand,
    *,
    max_len: int | None = None,
    out: Operand | None = None,
) -> Operand:
    """`indexer_logits` over a paged cache. The queries of a sequence are its last n keys.

    Args:
        q: [B, n, H, D], in FP8 or a float type. D is at most 256.
        keys: [pages, page size, D], in q's dtype.
        key_scale: [pages, page size], in float32.
        weights: [B * n, H], in a float type.
        block_table: The pages of each sequence, [B, pages of a sequence], in int32 or int64.
        context_lens: The number of keys in each sequence, [B], in int32 or int64.
        max_len: The width of the result; by default that of `out`, or else all that the table can hold.
        out: Where to write the result. It may share no memory with another argument.

    Returns:
        Float32 [B * n, max_len], in which each query's row is -inf after the query's own key.
    """
    B, n, H, D = _check_queries(q, "B", "n", "H", "D")
    _, page_size = _check_keys(keys.check("pages", "page size", D, dtypes=(q.dtype,)), key_scale)
    weights.check(B * n, H)
    block_table.check(B, "pages", dtypes=INDICES)
    context_lens.check(B, dtypes=INDICES)
    if max_len is not None:
        width = whole_number(max_len, "max_len", 0, MAX_INDEX)
    else:
        width = block_table.shape[1] * page_size if out is None else out.check(B * n, "max_len").shape[1]
    out = _output(out, q, (B * n, width), float32)
    paged_indexer_logits_program(q, keys, key_scale, weights, block_table, context_lens, out, D)
    return out


@tz.operator(mutates="out values", ignores_gradient="logits")
def top_k_indices(
    logits: Operand,
    k: int,
    *,
    starts: Operand | None = None,
    ends: Operand | None = None,
    relative: bool = False,
    out: Operand | None = None,
    values: Operand | None = None,
) -> Operand:
    """The columns of the k largest logits in each row.

    -inf is never chosen. Ties go to the lower column, and NaN is the largest.

    Args:
        logits: [M, N], in float32, bfloat16 or float16.
        k: How many columns to choose.
        starts: The first column to consider in each row, [M], in int32 or int64; by default 0.
        ends: The column after each row's last, [M]; by default N.
        relative: Whether the result counts from each row's start.
        out: Where to write the result.
        values: Float32 [M, k], to fill with the chosen logits, and -inf for padding. Neither this nor `out`
            may share memory with another argument.

    Returns:
        Int32 [M, k], in ascending order. -1 pads a row that has too few logits to choose from.
    """
    M, N = logits.check("M", "N").shape
    k = whole_number(k, "k", 0, MAX_INDEX)
    if surely(MAX_INDEX < N):
        raise ValueError(f"logits has {N} columns; it should have at most {MAX_INDEX}")
    out = _output(out, logits, (M, k), int32)
    if values is not None:  # columns alone have no gradient to lose
        refuse_gradient(logits, "logits")
        values.check(M, k, dtypes=(float32,))
    _check_ranges(starts, ends, M)
    top_k_indices_program(logits, starts, ends, flag(relative, "relative"), out, values)
    return out


@tz.operator
def top_k_rows(
    q: Operand,
    keys: Operand,
    weights: Operand,
    table: Operand,
    sequence_ids: Operand,
    indices: Operand,
    k: int,
    ratio: int = 1,
) -> Operand:
    """The whole indexer for a flat batch: score each token's keys, and give the rows of the best k.

    The logits are those of `indexer_logits`, and are kept for only a few tokens at a time. Ties go to the
    earlier key.

    Args:
        q: [T, H, D], in a float type. D is at most 256.
        keys: [pages, page size, D], in q's dtype or FP8.
        weights: [T, H], in a float type.
        table: The pages of each sequence, [B, pages of a sequence].
        sequence_ids: The sequence of each token, [T].
        indices: How many tokens of its sequence precede each token, [T].
        k: How many keys to choose. No more are chosen than the table holds for a sequence.
        ratio: The tokens for each key: token i sees `(i + 1) // ratio` of them.

    Returns:
        Int32 [T, k], as `sparse_mla` takes them: rows counted through the pool, and -1 for padding.
    """
    T, H, D = _check_queries(q.check(...), "T", "H", "D")
    pages, page_size, _ = keys.check("pages", "page size", D, dtypes=(q.dtype, *FP8)).shape
    if surely(pages * page_size > MAX_INDEX):
        raise ValueError(f"keys has shape {keys.shape}; it should have at most {MAX_INDEX} rows")
    warn_of_strided_cache(keys)
    weights.check(T, H)
    check_flat_batch(table, sequence_ids, indices, T)
    k, ratio = whole_number(k, "k", 0, MAX_INDEX), whole_number(ratio, "ratio", 1, MAX_INDEX)
    out = q.empty((T, min(k, table.shape[1] * page_size)), int32)
    top_k_rows_program(q, keys, weights, table, sequence_ids, indices, ratio, out, D)
    return out


def _check_queries(q: Operand, *axes: str) -> tuple[int, ...]:
    D = q.check(*axes, dtypes=_DTYPES).shape[-1]
    if surely(D < 1) or surely(D > MAX_WIDTH):
        raise ValueError(f"q has shape {q.shape}; its last axis should be from 1 to {MAX_WIDTH}")
    return q.shape


def _check_keys(keys: Operand, key_scale: Operand) -> tuple[int, ...]:
    """Check that each key has a scale, and return the shape of the scales."""
    warn_of_strided_cache(keys)
    return key_scale.check(*keys.shape[:-1], dtypes=(float32,)).shape


def _check_ranges(starts: Operand | None, ends: Operand | None, rows: int) -> None:
    check_optional(starts, rows, dtypes=INDICES)
    check_optional(ends, rows, dtypes=INDICES)


def _output(given: Operand | None, beside: Operand, shape: tuple[int, int], dtype: DType) -> Operand:
    return beside.empty(shape, dtype) if given is None else given.check(*shape, dtypes=(dtype,))
