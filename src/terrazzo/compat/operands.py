"""Conversions between other libraries' (codes, scales) pairs and `QuantizedTensor`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from terrazzo import ops
from terrazzo.compat.adapters import FP8, as_rows, check_axes, one_of, reshape_to
from terrazzo.compat.shuffles import Shuffle, as_bytes
from terrazzo.compat.weights import unshuffled
from terrazzo.formats import get_scheme
from terrazzo.ops import QuantizedTensor

# Codes, and their scales.
Quantized = tuple[Tensor, Tensor]

FP4_PAIRS = getattr(torch, "float4_e2m1fn_x2", torch.uint8)
E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)

# Blocks that have a scheme of their own in FP8. None spans the axis.
_FP8_SCHEMES = {(1, 128): "fp8-group128", (128, 128): "fp8-block128", (None, None): "fp8-tensor"}


def row_scheme(codes: Tensor, name: str) -> str:
    return "fp8-row" if one_of(codes.dtype, f"the dtype of {name}", (*FP8, torch.int8)) in FP8 else "int8-row"


def scale_of(codes: Tensor, scale: Tensor, scheme: str, name: str) -> Tensor:
    """View a scale in the scheme's shape and dtype. One scale may stand for all rows."""
    found = get_scheme(scheme)
    shape = found.scale_shape((*codes.shape[:-1], codes.shape[-1] * found.codes_per_byte))
    if scale.dtype == torch.uint8:
        scale = scale.view(FP8[0] if scheme == "nvfp4" else E8M0)
    if found.block == (1, None) and scale.numel() == 1:
        return scale.reshape(1).expand(shape)
    return reshape_to(scale, name, *shape)


def operand(codes: Tensor, scale: Tensor, scheme: str, name: str) -> QuantizedTensor:
    """Wrap codes and their scale, whose argument is called `name`, as a `QuantizedTensor`."""
    check_axes(codes, f"the tensor that {name} scales", "...", "rows", "K")
    return QuantizedTensor(codes, scale_of(codes, scale, scheme, name), scheme)


def plain_weights(WQ: Tensor, w_scale: Tensor, scheme: str, *batch: str) -> QuantizedTensor:
    """Wrap a GEMM's unshuffled weights, which have the named `batch` axes."""
    check_axes(WQ, "WQ", *batch, "N", "K")
    return operand(unshuffled(WQ, "WQ"), w_scale, scheme, "w_scale")


def linear(x: Tensor, x_scale: Tensor, scheme: str, w: Any, bias: Tensor | None, dtype: Any) -> Tensor:
    """Compute `x @ w.T + bias` for quantised x, keeping its leading axes."""
    offsets = None if bias is None else reshape_to(bias, "bias", w.shape[0])
    result: Tensor = ops.linear(operand(as_rows(x, "XQ"), x_scale, scheme, "x_scale"), w, offsets, dtype)
    return result if x.ndim == 2 else result.view(*x.shape[:-1], result.shape[1])


def unshuffled_scale(
    scale: Tensor, name: str, rows: int, columns: int, how: Shuffle, row_multiple: int = 1
) -> Tensor:
    """Undo a shuffle of one-byte scales, and drop its padding, including that of rows to `row_multiple`."""
    one_of(scale.itemsize, f"the size of an element of {name}", [1])
    whole = reshape_to(scale, f"{name}, shuffled,", *how.padded_shape(rows, columns, row_multiple))
    return how.undo(as_bytes(whole), name)[:rows, :columns]


def format_of(dtype: Any, name: str, choices: tuple[Any, ...] = (*FP8, torch.int8)) -> dict[str, Any]:
    """The options of `tz.quantize` for codes of this dtype. AITER truncates integers."""
    is_float = one_of(dtype, name, choices) in FP8
    return {"code_dtype": dtype} if is_float else {"code_rounding": "toward-zero"}


def divided(x: Tensor, scale: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """`x / scale` in `dtype`, for a scale of one element that stays on its device. 8-bit codes saturate."""
    rows, divisor = as_rows(x, "x"), reshape_to(scale, name, 1, 1)
    if dtype.itemsize == 1:
        options = format_of(dtype, "the dtype of the result")
        return quantize_blocks(x, (None, None), scale=divisor, **options)[0]
    return weighted(rows, divisor[0].reciprocal().expand(len(rows)), dtype).view(x.shape)


def weighted(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply each row of a matrix by its factor."""
    result: Tensor = ops.gather_scale(x, torch.arange(len(x), device=x.device), factors, out_dtype=dtype)
    return result


def quantize_blocks(x: Tensor, block: tuple[int | None, int | None], **options: Any) -> Quantized:
    """Quantise x in any block shape, to codes of x's shape and a matrix of scales. See `format_of`."""
    matrix, is_fp8 = as_rows(x, "x"), "code_dtype" in options
    scheme = "fp8-row" if is_fp8 else "int8-row"
    if block == (1, None) or (is_fp8 and block in _FP8_SCHEMES):
        result = ops.quantize(matrix, _FP8_SCHEMES.get(block, scheme), **options)
        return result.data.view(x.shape), result.scale
    # Any other block becomes a row of its own.
    rows, columns = matrix.shape
    height, width = block[0] or max(rows, 1), block[1] or max(columns, 1)
    down, across = -(-rows // height), -(-columns // width)
    if rows % height or columns % width:
        matrix = pad(matrix, (0, -columns % width, 0, -rows % height))
    blocks = matrix.reshape(down, height, across, width).transpose(1, 2)
    result = ops.quantize(blocks.reshape(down * across, height * width), scheme, **options)
    codes = result.data.view(blocks.shape).transpose(1, 2).reshape(matrix.shape)[:rows, :columns]
    return codes.contiguous().view(x.shape), result.scale.view(down, across)
