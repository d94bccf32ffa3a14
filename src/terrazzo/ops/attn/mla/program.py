"""The program of both attention operators, which have checked the shapes. They differ in their sources."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.attn.mla import cpu, gpu
from terrazzo.ops.attn.mla.rows import VALUE_WIDTH, Rows, rows_of
from terrazzo.ops.attn.mla.softmax import LOG2_E, Results, Scales, merge_splits
from terrazzo.ops.attn.mla.sources import ListedRows, PagedRows

MAX_SPLITS = 64


@tz.function
def _check_gpu_dtypes(q: Rows, kv: Rows) -> None:
    wide = [dtype for dtype in (q.dtype(), kv.dtype()) if dtype.bits > 8]
    if tz.float32 in wide or (len(wide) == 2 and wide[0] is not wide[1]):
        raise ValueError(
            f"q holds {q.dtype()} and kv {kv.dtype()}; on a GPU, those that are not FP8 should be "
            "both bfloat16 or both float16"
        )


@tz.function
def _attend(q: Rows, sources: Any, scales: Scales, outputs: Any, splits: Any, form: Any) -> None:
    (tokens, heads, _), (out, lse, sink), (width, group) = q.data.shape, outputs, form
    if tz.target().wave_size > 1:
        _check_gpu_dtypes(q, sources[0].pool)
        kernel, setting = gpu.attend, gpu.config_for(group)
        group, workgroups, least = setting.heads, setting.workgroups, gpu.MIN_SPLIT_KEYS
    else:
        kernel, setting, workgroups, least = cpu.attend, group, cpu.WORKGROUPS, cpu.MIN_SPLIT_KEYS
        for source, prefix in zip(sources, ("", "extra's "), strict=False):
            source.check(tokens, prefix)
    if tokens == 0 or heads == 0:
        return
    groups = tz.cdiv(heads, group)
    if splits == 0:  # from the shapes alone, since the order of the sums follows from it
        length = sum(source.typical_length(tokens) for source in sources)
        splits = tz.clamp(min(workgroups // (tokens * groups), length // least), 1, MAX_SPLITS)
    parts = splits if splits > 1 else 0
    results = Results(
        out,
        lse,
        sink,
        tz.workspace((parts, tokens, heads, VALUE_WIDTH), tz.float32),
        tz.workspace((parts, tokens, heads), tz.float32),
    )
    scales = Scales((scales.score * LOG2_E).to(tz.float32), scales.value.to(tz.float32), *scales[2:])
    kernel[tokens, groups, splits](q, sources, scales, results, width, setting)
    if splits > 1:
        merge_splits[tokens, heads](results)


@tz.program
def mla_program(
    q: tz.Tensor,
    q_rope: tz.Tensor | None,
    q_scales: tz.Tensor | None,
    kv: tz.Tensor,
    kv_rope: tz.Tensor | None,
    kv_scales: tz.Tensor | None,
    indices: tz.Tensor,
    indptr: tz.Tensor | None,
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
    extra: tz.Tensor | None = None,
    extra_rope: tz.Tensor | None = None,
    extra_scales: tz.Tensor | None = None,
    extra_indices: tz.Tensor | None = None,
    extra_indptr: tz.Tensor | None = None,
    is_paged: tz.Const[bool] = False,
    query_indptr: tz.Tensor | None = None,
    last_page_lens: tz.Tensor | None = None,
    causal: bool = False,
) -> None:
    """`group` is the most heads that a workgroup may take. With `splits` 0, the program chooses."""
    pool = rows_of(kv, kv_rope, kv_scales)
    sources: tuple[Any, ...] = (ListedRows(pool, indices, indptr),)
    if is_paged:
        sources = (PagedRows(pool, indices, indptr, query_indptr, last_page_lens, causal),)
    if extra is not None:
        sources += (ListedRows(rows_of(extra, extra_rope, extra_scales), extra_indices, extra_indptr),)
    scales = Scales(score_factor, value_factor, q_scale, kv_scale)
    _attend(rows_of(q, q_rope, q_scales), sources, scales, (out, lse, sink), splits, (width, group))
