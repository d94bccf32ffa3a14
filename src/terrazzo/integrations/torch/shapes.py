"""Each operator's arguments, and its results as empty tensors: all that PyTorch knows without running it.

These check nothing. The operators do, when they run.
"""

from typing import Any

import torch
from torch import Tensor

from terrazzo.formats import get_scheme
from terrazzo.integrations.torch.arguments import (
    DTypeOrNone,
    Factor,
    FloatsOrNone,
    Operand,
    Rows,
    SchemeName,
    SchemeOrNone,
    Source,
    Written,
)
from terrazzo.integrations.torch.parts import Parts, empty_parts, parts_of
from terrazzo.ops.attn.mla.rows import VALUE_WIDTH


def _product(x: Any, shape: tuple[int, ...], out_dtype: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x.new_empty(shape, dtype=out_dtype)
    return parts_of(x)[0].new_empty(shape, dtype=out_dtype or torch.bfloat16)


def _values(x: Tensor, shape: Any, out_dtype: Any, scheme: str | None, options: dict[str, Any]) -> Any:
    if scheme is None:
        return x.new_empty(shape, dtype=out_dtype)
    given, code_dtype = options["scale"], options["code_dtype"]
    has_extra = get_scheme(scheme).extra == "tensor_scale" and given is None
    data, scale, extra = parts_of(empty_parts(tuple(shape), scheme, x.device, has_extra))[:3]
    if code_dtype is not None and data.is_floating_point():
        data = torch.empty_like(data, dtype=code_dtype)
    return Parts(data, scale if given is None else given, extra, scheme)


def _attended(q: Any, out_dtype: Any, return_lse: bool) -> Any:
    codes = q if isinstance(q, Tensor) else q.codes
    dtype = out_dtype or (torch.bfloat16 if codes.itemsize == 1 else codes.dtype)
    out = codes.new_empty((*codes.shape[:2], VALUE_WIDTH), dtype=dtype)
    return (out, out.new_empty(out.shape[:2], dtype=torch.float32)) if return_lse else out


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    out_dtype: DTypeOrNone = None,
    precision: str = "exact",
) -> Tensor:
    return _product(x, (*x.shape[:-1], w.shape[0]), out_dtype)


def linear_transposed(x: Tensor, w: Operand, out_dtype: DTypeOrNone = None) -> Tensor:
    return _product(x, (*x.shape[:-1], w.shape[1]), out_dtype)


def batched_linear(
    x: Operand, w: Operand, bias: Tensor | None = None, out_dtype: DTypeOrNone = None
) -> Tensor:
    return _product(x, (*x.shape[:-1], w.shape[1]), out_dtype)


def grouped_linear(
    x: Operand, w: Operand, group_sizes: Tensor, bias: Tensor | None = None, out_dtype: DTypeOrNone = None
) -> Tensor:
    return _product(x, (*x.shape[:-1], w.shape[1]), out_dtype)


def quantize(weight: Tensor, scheme: SchemeName, **options: Any) -> Any:
    return _values(weight, weight.shape, None, scheme, options)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    out_dtype: DTypeOrNone = None,
    scheme: SchemeOrNone = None,
    **options: Any,
) -> Any:
    result = _values(x, x.shape, out_dtype, scheme, options)
    return result if residual is None else (result, residual.new_empty(x.shape))


def silu_mul(
    gate: Tensor, up: Tensor, out_dtype: DTypeOrNone = None, scheme: SchemeOrNone = None, **options: Any
) -> Any:
    return _values(gate, gate.shape, out_dtype, scheme, options)


def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool = False) -> Tensor:
    return x.new_empty(x.shape)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def append_kv(
    k_cache: Written, v_cache: Written, k: Tensor, v: Tensor, starts: Tensor, page_table: Tensor | None = None
) -> None:
    """It has no result."""


def gather_scale(
    x: Tensor,
    indices: Tensor,
    scores: Tensor | None = None,
    expert_ids: Tensor | None = None,
    live_tokens: Tensor | None = None,
    out_dtype: DTypeOrNone = None,
    scheme: SchemeOrNone = None,
    **options: Any,
) -> Any:
    return _values(x, (*indices.shape, x.shape[-1]), out_dtype, scheme, options)


def scatter_add(out: Written, x: Tensor, indices: Tensor, live_tokens: Tensor | None = None) -> None:
    """It has no result."""


def moe(
    x: Operand,
    w1: Operand,
    w2: Operand,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    softcaps: FloatsOrNone = None,
    quantize_activations: SchemeOrNone = None,
    weigh_first: bool = False,
    out_dtype: DTypeOrNone = None,
) -> Tensor:
    return _product(x, x.shape, out_dtype)


def moe_route(
    logits: Tensor,
    k: int,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def moe_sort(
    topk_weights: Tensor,
    topk_ids: Tensor,
    experts: int,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, slots = topk_ids.shape
    capacity = tokens * slots + experts * block_size - torch.sym_min(slots, experts)  # type: ignore[no-untyped-call]
    entries = topk_ids.new_empty(capacity, dtype=torch.int32)
    weights = entries.new_empty(capacity, dtype=torch.float32)
    return (
        entries,
        weights,
        entries.new_empty((capacity + block_size - 1) // block_size),
        entries.new_empty(2),
    )


def sparse_mla(
    q: Rows,
    kv: Rows,
    indices: Tensor,
    indptr: Tensor | None = None,
    extra: Source = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    q_scale: Factor = None,
    kv_scale: Factor = None,
    splits: int | None = None,
    out_dtype: DTypeOrNone = None,
    return_lse: bool = False,
) -> Any:
    return _attended(q, out_dtype, return_lse)


def paged_mla(
    q: Rows,
    kv: Rows,
    indices: Tensor,
    indptr: Tensor,
    query_indptr: Tensor | None = None,
    last_page_lens: Tensor | None = None,
    causal: bool = True,
    sink: Tensor | None = None,
    scale: float | None = None,
    q_scale: Factor = None,
    kv_scale: Factor = None,
    splits: int | None = None,
    out_dtype: DTypeOrNone = None,
    return_lse: bool = False,
) -> Any:
    return _attended(q, out_dtype, return_lse)


def indexer_logits(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    return q.new_empty((q.shape[0], keys.shape[0]), dtype=torch.float32)


def paged_indexer_logits(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    max_len: int | None = None,
) -> Tensor:
    columns = block_table.shape[1] * keys.shape[1] if max_len is None else max_len
    return q.new_empty((q.shape[0] * q.shape[1], columns), dtype=torch.float32)


def top_k_indices(
    logits: Tensor,
    k: int,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    relative: bool = False,
    return_values: bool = False,
) -> Any:
    columns = logits.new_empty((logits.shape[0], k), dtype=torch.int32)
    return (columns, torch.empty_like(columns, dtype=torch.float32)) if return_values else columns
