"""Low-precision operators, each written in the kernel language."""

from terrazzo.ops.experts.dispatch import moe_route, moe_sort
from terrazzo.ops.gemm.operator import linear
from terrazzo.ops.quantization.operator import quantize
from terrazzo.ops.quantized_tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "linear", "moe_route", "moe_sort", "quantize"]
