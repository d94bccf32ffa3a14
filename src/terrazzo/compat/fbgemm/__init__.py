"""FBGEMM GenAI's and MSLK's functions, under their own names and layouts."""

import inspect
from typing import Any

import torch

from terrazzo.compat.adapters import one_of
from terrazzo.compat.fbgemm.gemms import (
    bf16bf16bf16_grouped_stacked,
    bf16i4bf16_rowwise,
    ck_preshuffle,
    f4f4bf16,
    f8f8bf16_blockwise,
    f8f8bf16_groupwise,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped_stacked,
    f8f8bf16_rowwise_out,
    f8f8bf16_rowwise_preshuffle,
    f8i4bf16_rowwise,
    i8i8bf16,
    i8i8bf16_dynamic,
)
from terrazzo.compat.fbgemm.moe import (
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
    index_shuffling,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
    silu_mul,
    silu_mul_quant,
)
from terrazzo.compat.fbgemm.quantizers import (
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_per_col,
    quantize_fp8_per_row,
    quantize_fp8_per_tensor,
    quantize_fp8_row,
    quantize_fp8_tensor,
)
from terrazzo.compat.weights import forget_weights

__all__ = [
    "bf16bf16bf16_grouped_stacked",
    "bf16i4bf16_rowwise",
    "ck_preshuffle",
    "f4f4bf16",
    "f8f8bf16_blockwise",
    "f8f8bf16_groupwise",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16_rowwise_out",
    "f8f8bf16_rowwise_preshuffle",
    "f8i4bf16_rowwise",
    "forget_weights",
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "i8i8bf16",
    "i8i8bf16_dynamic",
    "index_shuffling",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_per_col",
    "quantize_fp8_per_row",
    "quantize_fp8_per_tensor",
    "quantize_fp8_row",
    "quantize_fp8_tensor",
    "register_torch_ops",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
    "silu_mul",
    "silu_mul_quant",
]

# Upstream these are Python functions, not operators.
_PYTHON_ONLY = ("ck_preshuffle", *(f"quantize_fp8_{each}" for each in ("row", "block", "group", "tensor")))

# A registration lasts as long as its library does.
_libraries: dict[str, Any] = {}


def register_torch_ops(namespace: str = "fbgemm") -> None:
    """Define `torch.ops.fbgemm.*`, or `torch.ops.mslk.*`, for CPU tensors, unless they exist already."""
    if one_of(namespace, "namespace", ("fbgemm", "mslk")) in _libraries:
        return
    adapters = [name for name in __all__ if hasattr(globals()[name], "refuses")]
    operators = {name: globals()[name] for name in adapters if name not in _PYTHON_ONLY}
    if taken := [name for name in operators if hasattr(getattr(torch.ops, namespace), name)]:
        raise RuntimeError(
            f"torch.ops.{namespace}.{taken[0]} is already defined; call terrazzo.compat.fbgemm's functions"
        )
    library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    _libraries[namespace] = library
    for name, function in operators.items():
        written = vars(function)["writes"]
        library.define(name + torch.library.infer_schema(inspect.unwrap(function), mutates_args=written))
        library.impl(name, function, "CPU")
