"""AITER's GEMMs. Each is `XQ @ WQ.T`."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, as_rows, check_axes, copy_out, one_of, reshape_to
from terrazzo.compat.aiter.layouts import SCALE_ROW_MULTIPLE
from terrazzo.compat.operands import linear, operand, plain_weights, row_scheme, scale_of, unshuffled_scale
from terrazzo.compat.shuffles import GFX950_SCALES, WEIGHTS
from terrazzo.compat.weights import check_order, converted, from_shuffled, shuffle_flag, unshuffled
from terrazzo.diagnostics import warn_once
from terrazzo.ops import QuantizedTensor


def shuffled_fp8(WQ: Tensor, w_scale: Tensor, scheme: str, K: int | None = None) -> QuantizedTensor:
    check_axes(WQ, "WQ", "N", "K")
    one_of(WQ.dtype, "the dtype of WQ", FP8)
    return from_shuffled(WQ, scale_of(WQ, w_scale, scheme, "w_scale"), scheme, "WQ", K)


def _with_row_scales(WQ: Tensor, w_scale: Tensor, rows: int, is_shuffled: bool) -> QuantizedTensor:
    N, K = WQ.shape
    scale = reshape_to(w_scale.view(torch.uint8), "w_scale", -(-N // rows), -(-K // 32))
    scale = scale.repeat_interleave(rows, 0)[:N]
    if is_shuffled:
        return shuffled_fp8(WQ, scale, "mxfp8")
    return plain_weights(WQ, scale, "mxfp8").packed()


def mxfp8_weights(WQ: Tensor, w_scale: Tensor, rows: int, is_shuffled: bool) -> QuantizedTensor:
    """Wrap weights that have a plain E8M0 scale for each `rows` x 32."""
    check_axes(WQ, "WQ", "N", "K")
    one_of(unshuffled(w_scale, "w_scale").itemsize, "the size of an element of w_scale", [1])
    if rows == 1 and not is_shuffled:
        return plain_weights(WQ, w_scale, "mxfp8")
    weights: QuantizedTensor = converted(_with_row_scales, WQ, w_scale, rows, is_shuffled)
    return weights


def _has_groups_of_32(XQ: Tensor, x_scale: Tensor) -> bool:
    return x_scale.itemsize == 1 and XQ.shape[-1] > 32 and x_scale.shape[-1:] == (XQ.shape[-1] // 32,)


def _mxfp8_gemm(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: Any, is_shuffled: bool
) -> Tensor:
    weights = mxfp8_weights(WQ, w_scale, 1 if len(w_scale) == len(WQ) else 32, is_shuffled)
    return linear(XQ, unshuffled(x_scale, "x_scale"), "mxfp8", weights, None, dtype)


@adapter()
def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:
    """With `isBpreshuffled`, `x_scale` is column-major, as in all of AITER's kernels for shuffled weights.

    E8M0 scales may instead be for 1 x 32 of XQ, and 1 x 32 or 32 x 32 of WQ. Those are always row-major.
    """
    if _has_groups_of_32(XQ, x_scale):
        return _mxfp8_gemm(XQ, WQ, x_scale, w_scale, dtype, bool(isBpreshuffled))
    if isBpreshuffled:
        return gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype)
    return linear(XQ, x_scale, "fp8-group128", plain_weights(WQ, w_scale, "fp8-block128"), None, dtype)


@adapter(writes="out")
def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """`x_scale` has the shape [M, K / 128], but is stored column by column whatever its strides claim."""
    if _has_groups_of_32(XQ, x_scale):
        return copy_out(out, "out", _mxfp8_gemm(XQ, WQ, x_scale, w_scale, dtype, True))
    tokens, blocks = check_axes(x_scale, "x_scale", "M", "K / 128")
    if x_scale.is_contiguous():
        x_scale = x_scale.view(blocks, tokens).T
    elif not x_scale.T.is_contiguous():
        raise ValueError(f"x_scale has strides {x_scale.stride()}; it should be contiguous, or its transpose")
    weights = converted(shuffled_fp8, WQ, w_scale, "fp8-block128")
    return copy_out(out, "out", linear(XQ, x_scale, "fp8-group128", weights, None, dtype))


@adapter(scheduling="splitK")
def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    return linear(
        XQ, x_scale, row_scheme(XQ, "XQ"), plain_weights(WQ, w_scale, row_scheme(WQ, "WQ")), bias, dtype
    )


@adapter(scheduling="splitK")
def gemm_a8w8_CK(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    return gemm_a8w8(XQ, WQ, x_scale, w_scale, bias, dtype)


@adapter(scheduling="splitK", fills="Out")
def gemm_a8w8_ck(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    bias: Tensor | None = None,
    splitK: int = 0,
) -> Tensor:
    return copy_out(Out, "Out", gemm_a8w8(XQ, WQ, x_scale, w_scale, bias, Out.dtype))


@adapter(refuses="scale_c")
def tuned_mm(
    inp: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
) -> Tensor:
    """`tgemm.mm`: floats, or 8-bit codes with both scales. Weights that are marked as shuffled are so."""
    return _product(inp, weights, bias, otype, (scale_a, scale_b), bool(shuffle_flag(weights)))


tgemm = SimpleNamespace(mm=tuned_mm)


@adapter(refuses="scaleOut", allows={"use_gelu": (None, False)}, scheduling="solution_index")
def hipb_mm(
    mat1: Tensor,
    mat2: Tensor,
    solution_index: int,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scaleA: Tensor | None = None,
    scaleB: Tensor | None = None,
    scaleOut: Tensor | None = None,
    bpreshuffle: bool | None = None,
    use_gelu: bool | None = None,
) -> Tensor:
    """`mat1 @ mat2`, where `mat2` is the weights' transpose."""
    check_axes(mat2, "mat2", "K", "N")
    return _product(mat1, mat2.T, bias, out_dtype, (scaleA, scaleB), bool(bpreshuffle))


def _product(
    x: Tensor, w: Tensor, bias: Tensor | None, dtype: Any, scales: tuple[Any, Any], is_shuffled: bool
) -> Tensor:
    if any((each is None) == (w.itemsize == 1) for each in scales):
        raise ValueError(
            f"the weights are {w.dtype}; both scales should be given for 8-bit ones, else neither"
        )
    if w.itemsize == 1:
        gemm = gemm_a8w8_bpreshuffle if is_shuffled else gemm_a8w8
        return gemm(x, w, *scales, bias, dtype or torch.bfloat16)
    if is_shuffled:
        check_order(w, "the weights", False)
    plain = converted(WEIGHTS.undo, w, "the weights") if is_shuffled else unshuffled(w, "the weights")
    result: Tensor = ops.linear(x, plain, bias, dtype)
    return result


@adapter()
def batched_gemm_a8w8_mxscale(
    x: Tensor, wo_a: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """x is [M, G, K] and the result [M, G, N]. The scales are E8M0, for 1 x 128 and for 128 x 128."""
    M, G, K = check_axes(x, "x", "M", "G", "K")
    scale = reshape_to(x_scale, "x_scale", M, G, -(-K // 128)).transpose(0, 1)
    rows = operand(x.transpose(0, 1), scale, "fp8-group128", "x_scale")
    result: Tensor = ops.batched_linear(rows, plain_weights(wo_a, w_scale, "fp8-block128", "G"), None, dtype)
    return result.transpose(0, 1).contiguous()


@adapter(refuses="check")
def gemm_a8w8_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    check: bool = False,
) -> Tensor:
    """The rows of `WQ` may be padded beyond those of `XQ`."""
    weights = converted(shuffled_fp8, WQ, w_scale, "fp8-row", check_axes(XQ, "XQ", "...", "K")[-1])
    return linear(XQ, x_scale, row_scheme(XQ, "XQ"), weights, bias, dtype)


def _scale_shape(codes: Tensor) -> tuple[int, int]:
    return codes.shape[0], -(-codes.shape[1] // 16)


def _mx_scale(codes: Tensor, scale: Tensor, name: str) -> Tensor:
    check_order(scale, name, False)
    return unshuffled_scale(scale, name, *_scale_shape(codes), GFX950_SCALES, SCALE_ROW_MULTIPLE)


def _shuffled_fp4(B: Tensor, B_scale: Tensor) -> QuantizedTensor:
    return from_shuffled(B, _mx_scale(B, B_scale, "B_scale"), "mxfp4", "B")


@adapter(refuses="bias alpha beta apreshuffle global_A_scale global_B_scale")
def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
    apreshuffle: bool = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
) -> Tensor:
    """`B` and both scales are shuffled as for gfx950. Without `bpreshuffle`, the scales need not be."""
    check_axes(B, "B", "N", "K / 2")
    pairs = (as_rows(A, "A"), A_scale), (B, B_scale)
    has_plain_scales = not bpreshuffle and all(
        scale.shape == _scale_shape(codes) and not shuffle_flag(scale) for codes, scale in pairs
    )
    if bpreshuffle:
        weights = converted(_shuffled_fp4, B, B_scale)
    elif shuffle_flag(B):
        raise ValueError("bpreshuffle is False, but B is shuffled")
    else:
        if not has_plain_scales:
            warn_once(
                "gemm_a4w4 unshuffles B_scale on every call; shuffle B too, and both are converted once"
            )
        weights = operand(
            B, B_scale if has_plain_scales else _mx_scale(B, B_scale, "B_scale"), "mxfp4", "B_scale"
        )
    scale = A_scale if has_plain_scales else _mx_scale(*pairs[0], "A_scale")
    return linear(A, scale, "mxfp4", weights, None, dtype)
