"""`tz.ops.sparse_mla` and `tz.ops.paged_mla`. They check shapes and allocate; the program does the rest."""

from typing import Any, NamedTuple

from terrazzo.formats.dtypes import bfloat16, float32
from terrazzo.ops.arguments import FLOATS
from terrazzo.ops.attn.mla.arguments import RowsInput, read_factor, read_pool, read_queries, read_splits
from terrazzo.ops.attn.mla.program import mla_program
from terrazzo.ops.attn.mla.rows import VALUE_WIDTH
from terrazzo.ops.inputs import INDICES, Input, finite_number, flag
from terrazzo.ops.writing import prepare_writes

# The most heads that a workgroup may take. Each has its own compiled code.
_HEAD_GROUPS = (16, 32, 128)
MAX_HEADS = 4096
_SOURCE_NAMES = ("kv", "kv.rope", "kv.scales", "indices", "indptr")
# The program's optional arguments that are not tensors.
_FLAGS = ("is_paged", "causal")


class _Options(NamedTuple):
    sink: Any
    scale: Any
    q_scale: Any
    kv_scale: Any
    splits: Any
    out: Any
    return_lse: Any


def sparse_mla(
    q: Any,
    kv: Any,
    indices: Any,
    indptr: Any = None,
    *,
    extra: tuple[Any, Any, Any] | None = None,
    sink: Any = None,
    scale: float | None = None,
    q_scale: Any = None,
    kv_scale: Any = None,
    splits: int | None = None,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    """Attention of q, [T, H, W], in which each token sees the rows of `kv` that it names. Gives [T, H, 512].

    Token t names `indices[indptr[t]:indptr[t + 1]]`, or `indices[t]` without `indptr`. Negative indices are
    skipped. `extra` is a second `(kv, indices, indptr)`, whose rows join the same softmax.

    W is 512 or 576, and a row's first 512 values are also its value. `q` and `kv` are tensors or PackedRows.
    `sink`, [H], is each head's logit for a key with no value. `scale` is `W ** -0.5` by default. `q_scale`
    and `kv_scale` multiply what is stored. `splits` shares each token's keys among that many workgroups.
    With `return_lse`, the log of the softmax's denominator, [T, H], is a second result.
    `out` may be `q[..., :512]` itself; it shares no other memory with an argument.
    """
    queries = read_queries(q)
    pool, tokens = read_pool(kv, "kv", queries), queries.data.shape[0]
    source = [*pool.tensors(), *_read_lists(indices, indptr, tokens, "")]
    second = {}
    if extra is not None:
        if not isinstance(extra, tuple) or len(extra) != 3:
            raise TypeError(f"extra is a {type(extra).__name__}; it should be a tuple (kv, indices, indptr)")
        other = read_pool(extra[0], "extra's kv", queries)
        if other.describe() != pool.describe():
            raise TypeError(f"extra's kv is {other.describe()}; it should be {pool.describe()}, as kv is")
        names = "extra", "extra_rope", "extra_scales", "extra_indices", "extra_indptr"
        second = dict(zip(names, other.tensors() + _read_lists(*extra[1:], tokens, "extra's "), strict=True))
    return _run(queries, source, _Options(sink, scale, q_scale, kv_scale, splits, out, return_lse), **second)


def paged_mla(
    q: Any,
    kv: Any,
    indices: Any,
    indptr: Any,
    *,
    query_indptr: Any = None,
    last_page_lens: Any = None,
    causal: bool = True,
    sink: Any = None,
    scale: float | None = None,
    q_scale: Any = None,
    kv_scale: Any = None,
    splits: int | None = None,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    """Attention of q, [T, H, W], over sequences in a paged cache: decode and prefill. Gives [T, H, 512].

    Sequence b has the pages `indices[indptr[b]:indptr[b + 1]]` of `kv`, with `last_page_lens[b]` keys in the
    last; and the queries `query_indptr[b]` to `query_indptr[b + 1]`. By default pages are full, and each
    sequence has one query. If `causal`, its queries are its last keys, and see none after themselves.
    The rest is as in `sparse_mla`.
    """
    queries = read_queries(q)
    pool, tokens = read_pool(kv, "kv", queries), queries.data.shape[0]
    offsets = Input(indptr, "indptr", INDICES).with_shape("sequences + 1")
    sequences = offsets.shape[0] - 1
    if sequences < min(tokens, 1) or (query_indptr is None and sequences != tokens):
        wanted = f"[{tokens + 1}], without query_indptr" if query_indptr is None else "[sequences + 1]"
        raise ValueError(f"indptr has shape {offsets.shape}; for {tokens} queries it should be {wanted}")
    return _run(
        queries,
        [*pool.tensors(), _indices(indices, "indices", "pages"), offsets.tensor],
        _Options(sink, scale, q_scale, kv_scale, splits, out, return_lse),
        is_paged=True,
        query_indptr=None if query_indptr is None else _indices(query_indptr, "query_indptr", sequences + 1),
        last_page_lens=None
        if last_page_lens is None
        else _indices(last_page_lens, "last_page_lens", sequences),
        causal=flag(causal, "causal"),
    )


def _indices(given: Any, name: str, *shape: int | str) -> Any:
    return Input(given, name, INDICES).with_shape(*shape).tensor


def _read_lists(indices: Any, indptr: Any, tokens: int, prefix: str) -> list[Any]:
    if indptr is None:
        return [_indices(indices, f"{prefix}indices, without indptr,", tokens, "keys"), None]
    offsets = Input(indptr, f"{prefix}indptr", INDICES)
    if len(offsets.shape) != 1 or offsets.shape[0] <= tokens:
        offsets.with_shape(tokens + 1)
    return [_indices(indices, f"{prefix}indices", "keys of all tokens"), offsets.tensor]


def _run(queries: RowsInput, source: list[Any], options: _Options, **more: Any) -> Any:
    q = queries.data
    tokens, heads, width = q.shape
    if heads > MAX_HEADS:
        raise ValueError(f"q has {heads} heads; it should have at most {MAX_HEADS}")
    sink = (
        None
        if options.sink is None
        else Input(options.sink, "sink").with_shape(heads).without_gradient().tensor
    )
    scale = width**-0.5 if options.scale is None else finite_number(options.scale, "scale")
    q_factor, q_scale = read_factor(options.q_scale, "q_scale")
    kv_factor, kv_scale = read_factor(options.kv_scale, "kv_scale")
    splits = read_splits(options.splits)

    shape = tokens, heads, VALUE_WIDTH
    if options.out is None:
        out = q.empty(shape, q.dtype if q.dtype in FLOATS else bfloat16)
    else:
        given = Input(options.out, "out").with_shape(*shape)
        read = {**dict(zip(_SOURCE_NAMES, source, strict=True)), **more}
        read |= {"q.rope": queries.tensors()[1], "q.scales": queries.tensors()[2]}
        read |= {"sink": sink, "q_scale": q_scale, "kv_scale": kv_scale}
        # A workgroup has read all its queries before it writes their results, so they may replace q.
        read["q"] = None if given.is_prefix_of(q) else q.tensor
        prepare_writes(
            {"out": options.out}, {name: each for name, each in read.items() if name not in _FLAGS}
        )
        out = given.tensor
    lse = q.empty(shape[:2], float32) if flag(options.return_lse, "return_lse") else None
    group = next((each for each in _HEAD_GROUPS if heads <= each), _HEAD_GROUPS[-1])
    factors = scale * q_factor, kv_factor, q_scale, kv_scale
    mla_program(*queries.tensors(), *source, out, lse, sink, *factors, splits, width, group, **more)
    result = q.result(out) if options.out is None else options.out
    return result if lse is None else (result, q.result(lse))
