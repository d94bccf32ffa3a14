"""Low-precision operators, each written in the kernel language."""

from terrazzo.ops.attn.gqa.operator import append_kv, attention, store_kv, varlen_attention
from terrazzo.ops.attn.indexer.operator import indexer_logits, paged_indexer_logits, top_k_indices
from terrazzo.ops.attn.mla.operator import paged_mla, sparse_mla
from terrazzo.ops.attn.mla.program import PackedRows
from terrazzo.ops.fused_moe.operator import moe, moe_route, moe_sort
from terrazzo.ops.gemm.operator import batched_linear, grouped_linear, linear
from terrazzo.ops.quantization.operator import quantize
from terrazzo.ops.quantized_tensor import QuantizedOperand, QuantizedTensor
from terrazzo.ops.recurrent.conv import short_conv
from terrazzo.ops.recurrent.delta_rule import gated_delta_rule
from terrazzo.ops.rowwise.activations import silu_mul
from terrazzo.ops.rowwise.norms import rms_norm
from terrazzo.ops.rowwise.rotary import rope
from terrazzo.ops.rowwise.tokens import gather_scale, scatter_add
from terrazzo.ops.sampling.draw import sample
from terrazzo.ops.sampling.penalties import penalize

__all__ = [
    "PackedRows",
    "QuantizedOperand",
    "QuantizedTensor",
    "append_kv",
    "attention",
    "batched_linear",
    "gated_delta_rule",
    "gather_scale",
    "grouped_linear",
    "indexer_logits",
    "linear",
    "moe",
    "moe_route",
    "moe_sort",
    "paged_indexer_logits",
    "paged_mla",
    "penalize",
    "quantize",
    "rms_norm",
    "rope",
    "sample",
    "scatter_add",
    "short_conv",
    "silu_mul",
    "sparse_mla",
    "store_kv",
    "top_k_indices",
    "varlen_attention",
]
