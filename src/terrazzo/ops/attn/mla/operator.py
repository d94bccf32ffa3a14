"""Multi-head latent attention: over listed rows, over lists of pages, or through a batch's block table."""

from numbers import Integral, Real
from typing import Any, TypeAlias

import terrazzo as tz
from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e8m0fnu, float32, uint8
from terrazzo.host.operands import FLOATS, Operand, as_operand, surely
from terrazzo.ops.attn.mla.kv_cache import ROPE_WIDTH, SCALE_GROUP, VALUE_WIDTH, WIDTHS, Shard
from terrazzo.ops.attn.mla.program import (
    MAX_SPLITS,
    Keys,
    PackedRows,
    mla_program,
    sharded_mla_program,
    varlen_mla_program,
)
from terrazzo.ops.checks import (
    INDICES,
    check_optional,
    finite_number,
    flag,
    one_element,
    warn_of_strided_cache,
    whole_number,
)

FP8 = (float8_e4m3fn, float8_e4m3fnuz)
MAX_HEADS, MAX_INDEX = 4096, 2**31 - 1
# The most heads that a workgroup may take. Each has its own compiled code.
_HEAD_GROUPS = (16, 32, 128)

# A tensor, or a PackedRows, or a plain tuple of its fields.
Rows: TypeAlias = Operand | PackedRows | tuple[Any, ...]

# A workgroup has read all its queries before it writes their results, so the results may replace q.
_mla_operator = tz.operator(mutates="out", in_place={"out": "q"})


@_mla_operator
def sparse_mla(
    q: Rows,
    kv: Rows,
    indices: Operand,
    indptr: Operand | None = None,
    *,
    extra: tuple[Rows, Operand, Operand | None] | None = None,
    sink: Operand | None = None,
    scale: float | None = None,
    q_scale: float | Operand | None = None,
    kv_scale: float | Operand | None = None,
    splits: int | None = None,
    out: Operand | None = None,
    return_lse: bool = False,
    value_width: int | None = None,
) -> Operand | tuple[Operand, Operand]:
    """Multi-head latent attention in which each token sees the rows of the KV cache that it lists.

    All heads share a row, which is W wide, at most 576. The row is the key, and its first V are the value.

    Args:
        q: [T, H, W]: a float or FP8 tensor, or a `PackedRows`.
        kv: [rows, W], [pages, page size, W] or [pages, page size, 1, W], in any form that q may have.
        indices: The rows that each token sees, in int32 or int64: [T, n], or flat with `indptr`. Negative
            indices are skipped.
        indptr: [T + 1]. Token t sees the rows `indices[indptr[t]:indptr[t + 1]]`.
        extra: A second `(kv, indices, indptr)`, whose rows join the same softmax.
        sink: Each head's logit for a key that has no value, [H].
        scale: The factor of the scores; by default `W ** -0.5`.
        q_scale: What multiplies the stored q: a number, or a float32 tensor of one element.
        kv_scale: Likewise for kv.
        splits: How many workgroups share each token's keys (split-KV); by default chosen from the shapes.
        out: Where to write the result. It may be `q[..., :V]` itself, but share no other memory with an
            argument.
        return_lse: Whether to return the log of the softmax's denominator too.
        value_width: V, at most 512. By default it is 512, and W is 512 or 576.

    Returns:
        [T, H, V], in q's dtype, or bfloat16 if q is FP8. With `return_lse`, the pair of that and a float32
        tensor [T, H].
    """
    q, V = _check_queries(q, value_width)
    keys, second = _listed_keys(q, kv, indices, indptr, ""), None
    if extra is not None:
        if not isinstance(extra, tuple) or len(extra) != 3:
            kind = type(extra.given if isinstance(extra, Operand) else extra).__name__
            raise TypeError(f"extra is a {kind}; it should be a tuple (kv, indices, indptr)")
        second = _listed_keys(q, *extra, "extra's ")
        if _format(second.kv) != _format(keys.kv):
            raise TypeError(f"extra's kv is {_format(second.kv)}; it should be {_format(keys.kv)}, as kv is")
    return _attend(q, V, keys, second, sink, (scale, q_scale, kv_scale), splits, out, return_lse)


@_mla_operator
def paged_mla(
    q: Rows,
    kv: Rows,
    indices: Operand,
    indptr: Operand,
    *,
    query_indptr: Operand | None = None,
    last_page_lens: Operand | None = None,
    causal: bool = True,
    sink: Operand | None = None,
    scale: float | None = None,
    q_scale: float | Operand | None = None,
    kv_scale: float | Operand | None = None,
    splits: int | None = None,
    out: Operand | None = None,
    return_lse: bool = False,
    value_width: int | None = None,
    global_indptr: Operand | None = None,
    ranks: int = 1,
    rank: int = 0,
) -> Operand | tuple[Operand, Operand]:
    """Multi-head latent attention over sequences in a paged KV cache, for decode and prefill.

    Args:
        q: The queries of all sequences, [T, H, W], in any form that `sparse_mla` takes.
        kv: [pages, page size, W] or [pages, page size, 1, W]; or [rows, W], for pages of one row.
        indices: The pages of all sequences, flat, in int32 or int64.
        indptr: [B + 1]. Sequence b has the pages `indices[indptr[b]:indptr[b + 1]]`.
        query_indptr: [B + 1]. Sequence b has the queries from `query_indptr[b]` to `query_indptr[b + 1]`; by
            default one.
        last_page_lens: The number of keys in each sequence's last page, [B]; by default pages are full.
        causal: Whether a sequence's queries are its last keys, and see none after themselves.
        sink: Each head's logit for a key that has no value, [H].
        scale: The factor of the scores; by default `W ** -0.5`.
        q_scale: What multiplies the stored q: a number, or a float32 tensor of one element.
        kv_scale: Likewise for kv.
        splits: How many workgroups share each token's keys (split-KV); by default chosen from the shapes.
        out: Where to write the result. It may be `q[..., :V]` itself, but share no other memory with an
            argument.
        return_lse: Whether to return the log of the softmax's denominator too.
        value_width: V, at most 512. By default it is 512, and W is 512 or 576.
        global_indptr: For context parallelism, [B + 1]: the keys of each sequence on all ranks together. `kv`
            then holds every `ranks`-th of them, from key `rank` on, and `causal` goes by their global places.
        ranks: The number of ranks that share each sequence's keys.
        rank: Which of them this is.

    Returns:
        [T, H, V], in q's dtype, or bfloat16 if q is FP8. With `return_lse`, the pair of that and a float32
        tensor [T, H].
    """
    q, V = _check_queries(q, value_width)
    cache, T = _check_cache(kv, "kv", q), q.codes.shape[0]
    B = indptr.check("sequences + 1", dtypes=INDICES).shape[0] - 1
    if surely(B < 0) or (surely(B != T) and (query_indptr is None or surely(B == 0))):
        wanted = f"[{T + 1}], without query_indptr" if query_indptr is None else "[sequences + 1]"
        raise ValueError(f"indptr has shape {indptr.shape}; for {T} queries it should be {wanted}")
    indices.check("pages", dtypes=INDICES)
    check_optional(query_indptr, B + 1, dtypes=INDICES)
    check_optional(last_page_lens, B, dtypes=INDICES)
    whole_number(rank, "rank", 0, whole_number(ranks, "ranks", 1, MAX_INDEX) - 1)
    if global_indptr is None and surely(ranks > 1):
        raise ValueError(f"ranks is {ranks}, so global_indptr should be given")
    shard = None if global_indptr is None else Shard(global_indptr.check(B + 1, dtypes=INDICES), ranks, rank)
    keys = Keys(cache, indices, indptr, True, query_indptr, last_page_lens, flag(causal, "causal"), shard)
    return _attend(q, V, keys, None, sink, (scale, q_scale, kv_scale), splits, out, return_lse)


@tz.operator
def varlen_mla(
    q: Operand,
    kv: Operand,
    table: Operand,
    sequence_ids: Operand,
    indices: Operand,
    *,
    window: int | None = None,
    sink: Operand | None = None,
    scale: float | None = None,
    value_width: int | None = None,
    extra_kv: Operand | None = None,
    extra_rows: Operand | None = None,
    extra_table: Operand | None = None,
    extra_ratio: int = 1,
) -> Operand:
    """Causal multi-head latent attention for a flat batch, whose tokens are already in the cache.

    Args:
        q: [T, H, W], in a float type.
        kv: [pages, page size, W], in a float type or FP8.
        table: The pages of each sequence, [B, pages of a sequence].
        sequence_ids: The sequence of each token, [T].
        indices: How many tokens of its sequence precede each token, [T].
        window: If given, a token sees only this many keys, its own included.
        sink: Each head's logit for a key that has no value, [H].
        scale: The factor of the scores; by default `W ** -0.5`.
        value_width: V, as for `sparse_mla`.
        extra_kv: A second pool in kv's dtype, whose rows join the same softmax.
        extra_rows: The rows of `extra_kv` that each token sees, [T, n]. Negative ones are skipped.
        extra_table: Or, the pages of `extra_kv`, of whose rows token i sees `(i + 1) // extra_ratio`.
        extra_ratio: The tokens for each row of `extra_kv`.

    Returns:
        [T, H, V], in q's dtype.
    """
    (T, H, W), (_, V) = q.check("T", "H", "W").shape, _check_queries(q, value_width)
    warn_of_strided_cache(kv.check("pages", "page size", W, dtypes=(*FLOATS, *FP8)))
    B = check_flat_batch(table, sequence_ids, indices, T)
    if (extra_rows is not None) + (extra_table is not None) != (extra_kv is not None):
        raise ValueError("extra_kv should come with either extra_rows or extra_table")
    check_optional(extra_kv, "pages", "page size", W, dtypes=(kv.dtype,))
    check_optional(extra_rows, T, "keys", dtypes=INDICES)
    check_optional(extra_table, B, "pages", dtypes=INDICES)
    check_optional(sink, H)
    paged = kv, table, 0 if window is None else whole_number(window, "window", 1, MAX_INDEX)
    extra = extra_kv, extra_rows, extra_table, whole_number(extra_ratio, "extra_ratio", 1, MAX_INDEX)
    factors = W**-0.5 if scale is None else finite_number(scale, "scale"), 1.0
    out = q.empty((T, H, V))
    varlen_mla_program(q, (sequence_ids, indices), paged, extra, out, sink, factors, (W, V), _head_group(H))
    return out


def check_flat_batch(table: Operand, sequence_ids: Operand, indices: Operand, T: int) -> int:
    """Check a block table and the places of T tokens in it, and return the number of sequences."""
    B = table.check("sequences", "pages", dtypes=INDICES).shape[0]
    if surely(B == 0) and surely(T > 0):
        raise ValueError(f"table has shape {table.shape}; for {T} tokens it should have a sequence")
    sequence_ids.check(T, dtypes=INDICES)
    indices.check(T, dtypes=INDICES)
    return B


def _attend(
    q: PackedRows,
    V: int,
    keys: Keys,
    extra: Keys | None,
    sink: Operand | None,
    scales: tuple[Any, Any, Any],
    splits: int | None,
    out: Operand | None,
    return_lse: bool,
) -> Operand | tuple[Operand, Operand]:
    """Check the arguments that `sparse_mla` and `paged_mla` share, and call their program."""
    (T, H, W), dtype = q.codes.shape, q.codes.dtype
    check_optional(sink, H)
    scale = W**-0.5 if scales[0] is None else finite_number(scales[0], "scale")
    (q_factor, q_scale), (kv_factor, kv_scale) = _factor(scales[1], "q_scale"), _factor(scales[2], "kv_scale")
    is_in_range = q.codes.is_fake or (isinstance(splits, Integral) and 1 <= splits <= MAX_SPLITS)
    if splits is not None and not is_in_range:
        raise ValueError(f"splits is {splits!r:.80}; it should be None, or an integer from 1 to {MAX_SPLITS}")
    check_optional(out, T, H, V)
    out = out or q.codes.empty((T, H, V), dtype if dtype in FLOATS else bfloat16)
    lse = q.codes.empty((T, H), float32) if flag(return_lse, "return_lse") else None
    width = W if V == VALUE_WIDTH else (W, V)
    factors = scale * q_factor, kv_factor, q_scale, kv_scale
    splits, group = 0 if splits is None else splits, _head_group(H)
    if keys.shard is None:
        mla_program(q, keys, out, lse, sink, *factors, splits, width, group, extra)
    else:
        sharded_mla_program(q, keys, (out, lse, sink), factors, splits, (W, V), group)
    return out if lse is None else (out, lse)


def _check_rows(given: Any, name: str) -> PackedRows:
    """Check queries or a cache. A plain tensor becomes the `codes` of a PackedRows with nothing else."""
    if not (isinstance(given, tuple) and len(given) in (2, 3)):
        return PackedRows(as_operand(given, name).check(..., dtypes=(*FLOATS, *FP8)))
    codes, rope, scales = PackedRows(*given)
    if rope is None and scales is None:
        raise ValueError(f"{name} should have either rope or scales beside its codes, or both")
    codes = as_operand(codes, f"{name}.codes")
    leading = codes.shape[:-1]
    codes.check(*leading, VALUE_WIDTH, dtypes=(*FP8, uint8))
    if rope is not None:
        rope = as_operand(rope, f"{name}.rope").check(*leading, ROPE_WIDTH, dtypes=(bfloat16,))
    if scales is not None:
        scales, group = as_operand(scales, f"{name}.scales"), SCALE_GROUP * (1 if rope is None else 2)
        scales.check(*leading, VALUE_WIDTH // group, dtypes=(float8_e8m0fnu, uint8))
    return PackedRows(codes, rope, scales)


def _head_group(heads: int) -> int:
    return next((each for each in _HEAD_GROUPS if surely(each >= heads)), _HEAD_GROUPS[-1])


def _check_queries(given: Any, value_width: int | None) -> tuple[PackedRows, int]:
    """Check the queries, and return them with the width of a value."""
    q = _check_rows(given, "q")
    shape = q.codes.check("tokens", "heads", "width", dtypes=None).shape
    if surely(shape[1] > MAX_HEADS):
        raise ValueError(f"q has {shape[1]} heads; it should have at most {MAX_HEADS}")
    if value_width is None:
        if all(surely(shape[2] != width) for width in WIDTHS):
            raise ValueError(f"q has shape {shape}; without value_width, its rows should be 512 or 576 wide")
        return q, VALUE_WIDTH
    V = whole_number(value_width, "value_width", 1, VALUE_WIDTH)
    if surely(shape[2] < V) or surely(shape[2] > WIDTHS[-1]):
        raise ValueError(f"q has shape {shape}; its rows should be from value_width, {V}, to 576 wide")
    return q, V


def _check_cache(given: Any, name: str, q: PackedRows) -> PackedRows:
    cache, width = _check_rows(given, name), q.codes.shape[2]
    shape = cache.codes.shape
    if len(shape) < 2 or shape[2:-1] not in ((), (1,)) or surely(shape[-1] != width):
        raise ValueError(
            f"{name} has shape {shape}; for this q it should be [rows, {width}], "
            f"[pages, page size, {width}] or [pages, page size, 1, {width}]"
        )
    warn_of_strided_cache(cache.codes)
    return cache


def _listed_keys(q: PackedRows, kv: Any, indices: Any, indptr: Any, prefix: str) -> Keys:
    """Check one `(kv, indices, indptr)` of `sparse_mla`, whose names in errors start with `prefix`."""
    cache, T = _check_cache(kv, f"{prefix}kv", q), q.codes.shape[0]
    if indptr is None:
        indices = as_operand(indices, f"{prefix}indices, without indptr,")
        return Keys(cache, indices.check(T, "keys", dtypes=INDICES), None)
    indptr = as_operand(indptr, f"{prefix}indptr")
    is_long_enough = indptr.ndim == 1 and not surely(indptr.shape[0] <= T)
    indptr.check(... if is_long_enough else T + 1, dtypes=INDICES)
    indices = as_operand(indices, f"{prefix}indices")
    return Keys(cache, indices.check("keys of all tokens", dtypes=INDICES), indptr)


def _format(cache: PackedRows) -> str:
    """All that the two caches of one call have to share, in words."""
    parts = "".join(f" with {name}" for name in ("rope", "scales") if getattr(cache, name))
    return f"{cache.codes.dtype}{parts} in {cache.codes.ndim} axes"


def _factor(given: Any, name: str) -> tuple[float, Operand | None]:
    """Split `q_scale` or `kv_scale` into a number, and a tensor of one element or None."""
    if given is None or isinstance(given, Real):
        return 1.0 if given is None else finite_number(given, name), None
    return 1.0, one_element(as_operand(given, name), (float32,))
