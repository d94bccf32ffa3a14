"""`tz.ops.sparse_mla` and `tz.ops.paged_mla`: multi-head latent attention over listed rows, or over pages."""

from numbers import Integral, Real
from typing import Any, TypeAlias

import terrazzo as tz
from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e8m0fnu, float32, uint8
from terrazzo.host.operands import FLOATS, Operand, as_operand, surely
from terrazzo.ops.attn.mla.kv_cache import ROPE_WIDTH, SCALE_GROUP, VALUE_WIDTH, WIDTHS
from terrazzo.ops.attn.mla.program import MAX_SPLITS, Keys, PackedRows, mla_program
from terrazzo.ops.checks import (
    INDICES,
    check_optional,
    finite_number,
    flag,
    one_element,
    warn_of_strided_cache,
)

FP8 = (float8_e4m3fn, float8_e4m3fnuz)
MAX_HEADS = 4096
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
) -> Operand | tuple[Operand, Operand]:
    """Multi-head latent attention in which each token sees the rows of the KV cache that it lists.

    All heads share a row, which is W = 512 or 576 wide. The row is the key, and its first 512 are the value.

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
        out: Where to write the result. It may be `q[..., :512]` itself, but share no other memory with an
            argument.
        return_lse: Whether to return the log of the softmax's denominator too.

    Returns:
        [T, H, 512], in q's dtype, or bfloat16 if q is FP8. With `return_lse`, the pair of that and a float32
        tensor [T, H].
    """
    q = _check_queries(q)
    keys, second = _listed_keys(q, kv, indices, indptr, ""), None
    if extra is not None:
        if not isinstance(extra, tuple) or len(extra) != 3:
            kind = type(extra.given if isinstance(extra, Operand) else extra).__name__
            raise TypeError(f"extra is a {kind}; it should be a tuple (kv, indices, indptr)")
        second = _listed_keys(q, *extra, "extra's ")
        if _format(second.kv) != _format(keys.kv):
            raise TypeError(f"extra's kv is {_format(second.kv)}; it should be {_format(keys.kv)}, as kv is")
    return _attend(q, keys, second, sink, (scale, q_scale, kv_scale), splits, out, return_lse)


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
        out: Where to write the result. It may be `q[..., :512]` itself, but share no other memory with an
            argument.
        return_lse: Whether to return the log of the softmax's denominator too.

    Returns:
        [T, H, 512], in q's dtype, or bfloat16 if q is FP8. With `return_lse`, the pair of that and a float32
        tensor [T, H].
    """
    q = _check_queries(q)
    cache, T = _check_cache(kv, "kv", q), q.codes.shape[0]
    B = indptr.check("sequences + 1", dtypes=INDICES).shape[0] - 1
    if surely(B < 0) or (surely(B != T) and (query_indptr is None or surely(B == 0))):
        wanted = f"[{T + 1}], without query_indptr" if query_indptr is None else "[sequences + 1]"
        raise ValueError(f"indptr has shape {indptr.shape}; for {T} queries it should be {wanted}")
    indices.check("pages", dtypes=INDICES)
    check_optional(query_indptr, B + 1, dtypes=INDICES)
    check_optional(last_page_lens, B, dtypes=INDICES)
    keys = Keys(cache, indices, indptr, True, query_indptr, last_page_lens, flag(causal, "causal"))
    return _attend(q, keys, None, sink, (scale, q_scale, kv_scale), splits, out, return_lse)


def _attend(
    q: PackedRows,
    keys: Keys,
    extra: Keys | None,
    sink: Operand | None,
    scales: tuple[Any, Any, Any],
    splits: int | None,
    out: Operand | None,
    return_lse: bool,
) -> Operand | tuple[Operand, Operand]:
    """Check the arguments that both operators take, and call their program."""
    (T, H, W), dtype = q.codes.shape, q.codes.dtype
    if surely(H > MAX_HEADS):
        raise ValueError(f"q has {H} heads; it should have at most {MAX_HEADS}")
    check_optional(sink, H)
    scale = W**-0.5 if scales[0] is None else finite_number(scales[0], "scale")
    (q_factor, q_scale), (kv_factor, kv_scale) = _factor(scales[1], "q_scale"), _factor(scales[2], "kv_scale")
    is_in_range = q.codes.is_fake or (isinstance(splits, Integral) and 1 <= splits <= MAX_SPLITS)
    if splits is not None and not is_in_range:
        raise ValueError(f"splits is {splits!r:.80}; it should be None, or an integer from 1 to {MAX_SPLITS}")
    check_optional(out, T, H, VALUE_WIDTH)
    out = out or q.codes.empty((T, H, VALUE_WIDTH), dtype if dtype in FLOATS else bfloat16)
    lse = q.codes.empty((T, H), float32) if flag(return_lse, "return_lse") else None
    group = next((each for each in _HEAD_GROUPS if surely(each >= H)), _HEAD_GROUPS[-1])
    factors = scale * q_factor, kv_factor, q_scale, kv_scale
    mla_program(q, keys, out, lse, sink, *factors, 0 if splits is None else splits, W, group, extra)
    return out if lse is None else (out, lse)


def _check_rows(given: Any, name: str) -> PackedRows:
    """Check queries or a cache. A plain tensor becomes the `codes` of a PackedRows with nothing else."""
    if not (isinstance(given, tuple) and len(given) in (2, 3)):
        return PackedRows(as_operand(given, name).check(..., dtypes=(*FLOATS, *FP8)))
    codes, rope, scales = PackedRows(*given)
    if (rope is None) == (scales is None):
        raise ValueError(f"{name} should have either rope or scales beside its codes")
    codes = as_operand(codes, f"{name}.codes")
    leading = codes.shape[:-1]
    codes.check(*leading, VALUE_WIDTH, dtypes=(*FP8, uint8))
    if rope is not None:
        rope = as_operand(rope, f"{name}.rope").check(*leading, ROPE_WIDTH, dtypes=(bfloat16,))
    else:
        scales = as_operand(scales, f"{name}.scales")
        scales.check(*leading, VALUE_WIDTH // SCALE_GROUP, dtypes=(float8_e8m0fnu, uint8))
    return PackedRows(codes, rope, scales)


def _check_queries(given: Any) -> PackedRows:
    q = _check_rows(given, "q")
    shape = q.codes.check("tokens", "heads", "width", dtypes=None).shape
    if all(surely(shape[2] != width) for width in WIDTHS):
        raise ValueError(f"q has shape {shape}; its rows should be 512 or 576 wide")
    return q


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
