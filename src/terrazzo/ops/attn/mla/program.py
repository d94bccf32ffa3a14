"""The programs of the MLA operators, which differ only in how they find each query's keys."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.host.binder import flat_signature
from terrazzo.ops.attn.mla import cpu, gpu, prefetching, warpgroups
from terrazzo.ops.attn.mla.kv_cache import (
    SCALE_GROUP,
    VALUE_WIDTH,
    BlockTableKV,
    Caches,
    PagedKV,
    Rows,
    Shard,
    SparseKV,
    padded_widths,
    rows_of,
)
from terrazzo.ops.attn.softmax import LOG2_E, Scales, SplitKVEpilogue, merge_splits
from terrazzo.ops.gemm.operands import OptionalTensor

MAX_SPLITS = 64


class PackedRows(NamedTuple):
    """Queries or a KV cache of MLA in FP8: rows of 512 values, with a power-of-two scale for each 32.

    Give `rope`, `scales` or both.

    Attributes:
        codes: [..., 512], in FP8 or as bytes.
        rope: For DeepSeek-V4's layout, the last 64 values of each row, [..., 64] in bfloat16. A row of
            `codes` then holds 448 codes, 14 E8M0 scales and 50 bytes of padding.
        scales: [..., 16], in E8M0 or as bytes. All 512 bytes of a row of `codes` are then codes. Beside
            `rope` it is [..., 8], as in FlashMLA: a scale for each 64 of the 448 codes, and a spare byte.
    """

    codes: Any
    rope: Any = None
    scales: Any = None


class Keys(NamedTuple):
    """A KV cache, and the rows or the pages of it that each query sees, in CSR form if there is `indptr`."""

    kv: PackedRows
    indices: Any
    indptr: Any
    is_paged: bool = False
    # These are only for pages.
    query_indptr: Any = None
    last_page_lens: Any = None
    causal: bool = False
    shard: Shard | None = None

    @tz.function
    def paged(self) -> PagedKV:
        lists = self.indices, self.indptr, self.query_indptr, self.last_page_lens
        return PagedKV(rows_of(*self.kv), *lists, self.causal, self.shard)

    @tz.function
    def cache(self) -> SparseKV | PagedKV:
        return self.paged() if self.is_paged else SparseKV(rows_of(*self.kv), self.indices, self.indptr)


@tz.function
def _launch(
    queries: Rows,
    caches: Caches,
    outputs: tuple[tz.Tensor, OptionalTensor, OptionalTensor],
    scales: Scales,
    splits: tz.Index,
    stored_widths: tuple[int, int],
    group: int,
) -> None:
    """Check the caches on a CPU, and attend. `outputs` are `out`, `lse` and `sink`."""
    tokens, heads, _ = queries.data.shape
    widths = padded_widths(*stored_widths, gpu.FLOAT_BLOCK_K if tz.target().is_gpu else SCALE_GROUP)
    if tz.target().is_gpu:
        dtype = gpu.product_dtype(queries, caches[0].pool)
        kernel = prefetching if prefetching.suits(dtype) else gpu
        config, has_roles = kernel.config_for(group, dtype), warpgroups.suits(dtype, widths)
        group, workgroups, min_keys = config.heads, config.split_kv_workgroups, gpu.MIN_SPLIT_KEYS
        if has_roles:
            group, workgroups = warpgroups.HEADS, warpgroups.SPLIT_KV_WORKGROUPS
    else:
        workgroups, min_keys = cpu.SPLIT_KV_WORKGROUPS, cpu.MIN_SPLIT_KEYS
        for cache, prefix in zip(caches, ("", "extra's "), strict=False):
            cache.check(tokens, prefix)
    if tokens == 0 or heads == 0:
        return
    groups = tz.cdiv(heads, group)
    if splits == 0:  # the splits fix the order of the sums, so they depend on the shapes alone
        length = sum(cache.mean_length(tokens) for cache in caches)
        splits = tz.clamp(min(workgroups // (tokens * groups), length // min_keys), 1, MAX_SPLITS)
    shape = splits if splits > 1 else 0, tokens, heads
    partials = tz.workspace((*shape, widths.value), tz.float32), tz.workspace(shape, tz.float32)
    epilogue = SplitKVEpilogue(*outputs, *partials)
    if tz.target().is_gpu:
        if has_roles and warpgroups.can_attend(queries, caches):
            warpgroups.launch(queries, caches, scales, epilogue, splits, widths)
        else:
            grid = tokens, tz.cdiv(heads, config.heads), splits
            kernel.attend[grid](queries, caches, scales, epilogue, widths, config)
    else:
        share = cpu.heads_per_workgroup(heads, group, tokens * groups * splits)
        cpu.attend[tokens, tz.cdiv(heads, share), splits](
            queries, caches, scales, epilogue, widths, group, share
        )
    if splits > 1:
        merge_splits[tokens, heads](epilogue, widths.value)


@tz.function
def _scales(score: Any, value: Any, q_scale: OptionalTensor, kv_scale: OptionalTensor) -> Scales:
    return Scales((score * LOG2_E).to(tz.float32), value.to(tz.float32), q_scale, kv_scale)


@tz.program
@flat_signature("""
    q=q.codes, q_rope=q.rope, q_scales=q.scales,
    kv=keys.kv.codes, kv_rope=keys.kv.rope, kv_scales=keys.kv.scales,
    indices=keys.indices, indptr=keys.indptr, out, lse, sink, score_factor, value_factor, q_scale, kv_scale,
    splits, width, group, extra=extra.kv.codes, extra_rope=extra.kv.rope, extra_scales=extra.kv.scales,
    extra_indices=extra.indices, extra_indptr=extra.indptr, is_paged: constant = keys.is_paged,
    query_indptr=keys.query_indptr, last_page_lens=keys.last_page_lens, causal: bool = keys.causal
""")
def mla_program(
    q: PackedRows,
    keys: Keys,
    out: tz.Tensor,
    lse: tz.Tensor | None,
    sink: tz.Tensor | None,
    score_factor: float,
    value_factor: float,
    q_scale: tz.Tensor | None,
    kv_scale: tz.Tensor | None,
    splits: int,
    width: tz.Const[int | tuple[int, int]],
    group: tz.Const[int],
    extra: Keys | None,
) -> None:
    """The operators have checked the shapes. Rows of floats come as the `codes` of a PackedRows.

    `width` is that of a row; or that and the value's, if the value is not VALUE_WIDTH wide. `group` is the
    most heads that a workgroup may take. With `splits` 0, the program chooses the split-KV.
    """
    caches = tuple(each.cache() for each in (keys, extra) if each is not None)
    widths = width if isinstance(width, tuple) else (width, VALUE_WIDTH)
    scales = _scales(score_factor, value_factor, q_scale, kv_scale)
    _launch(rows_of(*q), caches, (out, lse, sink), scales, splits, widths, group)


@tz.program
def sharded_mla_program(
    q: PackedRows,
    keys: Keys,
    outputs: tuple[tz.Tensor, OptionalTensor, OptionalTensor],
    factors: tuple[float, float, OptionalTensor, OptionalTensor],
    splits: int,
    widths: tz.Const[tuple[int, int]],
    group: tz.Const[int],
) -> None:
    """`mla_program` for keys with a `shard`, for which its C function has no parameters."""
    _launch(rows_of(*q), (keys.paged(),), outputs, _scales(*factors), splits, widths, group)


@tz.program
def varlen_mla_program(
    q: tz.Tensor,
    tokens: tuple[tz.Tensor, tz.Tensor],
    paged: tuple[tz.Tensor, tz.Tensor, int],
    extra: tuple[OptionalTensor, OptionalTensor, OptionalTensor, int],
    out: tz.Tensor,
    sink: tz.Tensor | None,
    factors: tuple[float, float],
    widths: tz.Const[tuple[int, int]],
    group: tz.Const[int],
) -> None:
    """`tokens` are the sequence ids and the indices. The operator has checked the shapes."""
    (kv, table, window), (extra_kv, extra_rows, extra_table, ratio) = paged, extra
    caches: Caches = (BlockTableKV(Rows(kv, None, None), table, *tokens, 1, window),)
    if extra_rows is not None:
        caches = (*caches, SparseKV(Rows(extra_kv, None, None), extra_rows, None))
    elif extra_table is not None:
        caches = (*caches, BlockTableKV(Rows(extra_kv, None, None), extra_table, *tokens, ratio, 0))
    _launch(Rows(q, None, None), caches, (out, None, sink), _scales(*factors, None, None), 0, widths, group)
