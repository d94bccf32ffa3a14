"""FBGEMM's GEMMs. Each is `X @ W.T` in bfloat16."""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, as_rows, check_axes, copy_out, one_of, refusal, reshape_to
from terrazzo.compat.operands import linear, operand, plain_weights, scale_of, unshuffled_scale
from terrazzo.compat.shuffles import NVIDIA_SCALES, WEIGHTS
from terrazzo.compat.weights import converted, from_shuffled, mark_shuffled, unshuffled
from terrazzo.diagnostics import warn_once
from terrazzo.ops import QuantizedTensor

_BF16 = torch.bfloat16
_GROUP = 128


@adapter(scheduling="use_fast_accum")
def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    return linear(XQ, x_scale, "fp8-row", plain_weights(WQ, w_scale, "fp8-row"), bias, _BF16)


@adapter(scheduling="use_fast_accum", writes="output")
def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    copy_out(output, "output", f8f8bf16_rowwise(XQ, WQ, x_scale, w_scale, bias))


@adapter(refuses="NXdl")
def ck_preshuffle(src: Tensor, NXdl: int = 16) -> Tensor:
    """Shuffle FP8 weights for `f8f8bf16_rowwise_preshuffle`."""
    one_of(src.itemsize, "the size of an element of src", [1])
    return mark_shuffled(WEIGHTS.apply(src, "src"))


@adapter(scheduling="use_fast_accum")
def f8f8bf16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    check_axes(WQ, "WQ", "N", "K")
    weights = converted(from_shuffled, WQ, scale_of(WQ, w_scale, "fp8-row", "w_scale"), "fp8-row", "WQ")
    return linear(XQ, x_scale, "fp8-row", weights, bias, _BF16)


@adapter(scheduling="use_fast_accum", writes="output")
def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    tokens, weights = operand(XQ, x_scale, "fp8-row", "x_scale"), plain_weights(WQ, w_scale, "fp8-row", "B")
    return copy_out(output, "output", ops.batched_linear(tokens, weights, bias, out_dtype=_BF16))


@adapter()
def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`M_sizes` are counts of rows, not offsets."""
    tokens, weights = operand(XQ, x_scale, "fp8-row", "x_scale"), plain_weights(WQ, w_scale, "fp8-row", "G")
    result: Tensor = ops.grouped_linear(tokens, weights, M_sizes, out_dtype=_BF16)
    return result


@adapter(scheduling="num_sms", writes="out")
def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    return copy_out(out, "out", ops.grouped_linear(X, unshuffled(W, "W"), M_sizes, out_dtype=_BF16))


@adapter(refuses="block_n block_k")
def f8f8bf16_blockwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 128,
) -> Tensor:
    scheme = "fp8-group128" if one_of(block_m, "block_m", (128, 1)) == 1 else "fp8-block128"
    return linear(XQ, x_scale, scheme, plain_weights(WQ, w_scale, "fp8-block128"), None, _BF16)


@adapter()
def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """Both scales have K outermost: [K / 128, M] and [K / 128, N / 128]."""
    rows, K = check_axes(WQ, "WQ", "N", "K")
    blocks = -(-K // _GROUP)
    weights = plain_weights(WQ, reshape_to(w_scale, "w_scale", blocks, -(-rows // _GROUP)).T, "fp8-block128")
    scale = reshape_to(x_scale, "x_scale", blocks, len(as_rows(XQ, "XQ"))).T
    return linear(XQ, scale, "fp8-group128", weights, None, _BF16)


def _int4_weights(codes: Tensor, scale: Tensor, zero: Tensor, names: tuple[str, str]) -> QuantizedTensor:
    """`scale` and `zero` are [groups, N]. The weight is `code * scale + zero`."""
    rows, pairs = check_axes(codes, "the weights", "N", "K / 2")
    groups = check_axes(scale, names[0], "groups", "N")[0]
    repeats, rest = divmod(2 * pairs, max(groups, 1) * _GROUP)
    if rest or not repeats:
        raise refusal(
            f"the number of groups in {names[0]}", groups, f"K, {2 * pairs}, over a multiple of 128"
        )
    scale, zero = (
        reshape_to(each, name, groups, rows).T for each, name in zip((scale, zero), names, strict=True)
    )
    if repeats > 1:
        warn_once(
            "%s and %s are expanded on every call, since their groups are wider than %d", *names, _GROUP
        )
        scale, zero = (each.repeat_interleave(repeats, 1) for each in (scale, zero))
    return QuantizedTensor(unshuffled(codes, "the matrix of weights"), scale, "int4-group128", offset=zero)


@adapter()
def bf16i4bf16_rowwise(X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor) -> Tensor:
    weights = _int4_weights(W, w_scale_group, w_zero_group, ("w_scale_group", "w_zero_group"))
    result: Tensor = ops.linear(X, weights, out_dtype=_BF16)
    return result


@adapter()
def f8i4bf16_rowwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    return linear(XQ, x_scale, "fp8-row", _int4_weights(WQ, w_scale, w_zp, ("w_scale", "w_zp")), None, _BF16)


def _fp4_operand(
    codes: Tensor, scale: Tensor, name: str, scheme: str, tensor_scale: Any = None
) -> QuantizedTensor:
    rows, pairs = check_axes(codes, f"the tensor that {name} scales", "rows", "K / 2")
    if scheme == "nvfp4" or scale.ndim != 2:
        groups = -(-pairs // (8 if scheme == "nvfp4" else 16))
        if name == "w_scale":
            warn_once("f4f4bf16 unshuffles w_scale on every call; tz.ops.linear on packed weights does not")
        scale = unshuffled_scale(scale.reshape(-1), name, rows, groups, NVIDIA_SCALES)
    return QuantizedTensor(codes, scale_of(codes, scale, scheme, name), scheme, tensor_scale=tensor_scale)


@adapter(refuses="mxfp4_block_size", writes="output")
def f4f4bf16(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
    mxfp4_block_size: int = 32,
) -> Tensor:
    """NVFP4 with `global_scale`, in CUDA's scale order. Else MXFP4, in ROCm's if a scale has two axes."""
    scheme = "mxfp4" if global_scale is None else "nvfp4"
    gain = None if global_scale is None else reshape_to(global_scale, "global_scale", 1, 1)
    tokens, weights = (
        _fp4_operand(XQ, x_scale, "x_scale", scheme),
        _fp4_operand(unshuffled(WQ, "WQ"), w_scale, "w_scale", scheme, gain),
    )
    return copy_out(output, "output", ops.linear(tokens, weights, out_dtype=_BF16))


@adapter(scheduling="split_k")
def i8i8bf16_dynamic(XQ: Tensor, WQ: Tensor, scale: Tensor, split_k: int = 1) -> Tensor:
    weights = plain_weights(WQ, WQ.new_ones(1, dtype=torch.float32), "int8-row")
    return linear(XQ, reshape_to(scale, "scale", 1), "int8-row", weights, None, _BF16)


@adapter(scheduling="split_k")
def i8i8bf16(XQ: Tensor, WQ: Tensor, scale: float, split_k: int = 1) -> Tensor:
    return i8i8bf16_dynamic(XQ, WQ, XQ.new_tensor([scale], dtype=torch.float32))
