"""The program of `sparse_mla` and `paged_mla`, which differ only in how they find each query's keys."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.host.binder import flat_signature
from terrazzo.ops.attn.mla import cpu, gpu
from terrazzo.ops.attn.mla.kv_cache import VALUE_WIDTH, PagedKV, Rows, SparseKV, rows_of
from terrazzo.ops.attn.softmax import LOG2_E, Scales, SplitKVEpilogue, merge_splits

MAX_SPLITS = 64


class PackedRows(NamedTuple):
    """Queries or a KV cache of MLA in FP8: rows of 512 values, with a power-of-two scale for each 32.

    Give either `rope` or `scales`.

    Attributes:
        codes: [..., 512], in FP8 or as bytes.
        rope: For DeepSeek-V4's layout, the last 64 values of each row, [..., 64] in bfloat16. A row of
            `codes` then holds 448 codes, 14 E8M0 scales and 50 bytes of padding.
        scales: [..., 16], in E8M0 or as bytes. All 512 bytes of a row of `codes` are then codes.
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

    @tz.function
    def cache(self) -> SparseKV | PagedKV:
        listed = rows_of(*self.kv), self.indices, self.indptr
        if self.is_paged:
            return PagedKV(*listed, self.query_indptr, self.last_page_lens, self.causal)
        return SparseKV(*listed)


@tz.function
def _check_gpu_dtypes(q: Rows, kv: Rows) -> None:
    wide = [dtype for dtype in (q.dtype(), kv.dtype()) if dtype.bits > 8]
    if tz.float32 in wide or (len(wide) == 2 and wide[0] is not wide[1]):
        raise ValueError(
            f"q holds {q.dtype()} and kv {kv.dtype()}; on a GPU, those that are not FP8 should be "
            "both bfloat16 or both float16"
        )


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
    width: tz.Const[int],
    group: tz.Const[int],
    extra: Keys | None,
) -> None:
    """The operators have checked the shapes. Rows of floats come as the `codes` of a PackedRows.

    `group` is the most heads that a workgroup may take. With `splits` 0, the program chooses the split-KV.
    """
    queries, (tokens, heads, _) = rows_of(*q), q.codes.shape
    caches = tuple(each.cache() for each in (keys, extra) if each is not None)
    if tz.target().is_gpu:
        _check_gpu_dtypes(queries, caches[0].pool)
        kernel, config = gpu.attend, gpu.config_for(group)
        group, workgroups, min_keys = config.heads, config.split_kv_workgroups, gpu.MIN_SPLIT_KEYS
    else:
        kernel, workgroups, min_keys = cpu.attend, cpu.SPLIT_KV_WORKGROUPS, cpu.MIN_SPLIT_KEYS
        for cache, prefix in zip(caches, ("", "extra's "), strict=False):
            cache.check(tokens, prefix)
    if tokens == 0 or heads == 0:
        return
    groups = tz.cdiv(heads, group)
    if splits == 0:  # the splits fix the order of the sums, so they depend on the shapes alone
        length = sum(cache.mean_length(tokens) for cache in caches)
        splits = tz.clamp(min(workgroups // (tokens * groups), length // min_keys), 1, MAX_SPLITS)
    shape = splits if splits > 1 else 0, tokens, heads
    partials = tz.workspace((*shape, VALUE_WIDTH), tz.float32), tz.workspace(shape, tz.float32)
    epilogue = SplitKVEpilogue(out, lse, sink, *partials)
    factors: Any = score_factor * LOG2_E, value_factor  # run-time scalars
    scales = Scales(factors[0].to(tz.float32), factors[1].to(tz.float32), q_scale, kv_scale)
    tile = config if tz.target().is_gpu else group
    kernel[tokens, groups, splits](queries, caches, scales, epilogue, width, tile)
    if splits > 1:
        merge_splits[tokens, heads](epilogue, VALUE_WIDTH)
