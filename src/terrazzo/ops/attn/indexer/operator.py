"""The indexer of DeepSeek's sparse attention: its logits, dense or paged, and the top-k of them."""

import terrazzo as tz
from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float8_e4m3fnuz, float32, int32
from terrazzo.host.operands import Operand, refuse_gradient, surely
from terrazzo.ops.attn.indexer.program import indexer_logits_program, paged_indexer_logits_program
from terrazzo.ops.attn.indexer.top_k import top_k_indices_program
from terrazzo.ops.checks import INDICES, check_optional, flag, warn_of_strided_cache, whole_number

_DTYPES = (float8_e4m3fn, float8_e4m3fnuz, bfloat16)
_HEAD_WIDTHS = (32, 64, 128)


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
        q: [M, H, D], in FP8 or bfloat16. D is 32, 64 or 128.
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
        q: [B, n, H, D], in FP8 or bfloat16. D is 32, 64 or 128.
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
        width = whole_number(max_len, "max_len", 0, int(int32.max))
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
    k = whole_number(k, "k", 0, int(int32.max))
    if surely(int32.max < N):
        raise ValueError(f"logits has {N} columns; it should have at most {int32.max}")
    out = _output(out, logits, (M, k), int32)
    if values is not None:  # columns alone have no gradient to lose
        refuse_gradient(logits, "logits")
        values.check(M, k, dtypes=(float32,))
    _check_ranges(starts, ends, M)
    top_k_indices_program(logits, starts, ends, flag(relative, "relative"), out, values)
    return out


def _check_queries(q: Operand, *axes: str) -> tuple[int, ...]:
    if all(surely(q.check(*axes, dtypes=_DTYPES).shape[-1] != width) for width in _HEAD_WIDTHS):
        raise ValueError(f"q has shape {q.shape}; its last axis should be one of {_HEAD_WIDTHS}")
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
