"""AITER's shuffles of weights and scales."""

import torch
from torch import Tensor

from terrazzo.compat.adapters import adapter, as_rows, check_axes, one_of, refusal, reshape_to
from terrazzo.compat.shuffles import GFX950_SCALES, WEIGHTS, Shuffle, gate_up_shuffle, padded, weight_shuffle
from terrazzo.compat.weights import mark_shuffled

# `shuffle_scale` pads the rows to a multiple of this.
SCALE_ROW_MULTIPLE = 256
_E8M0_ONE = 127
# By `arch`: the name of the MoE scales' layout, and the values of `scale_kwidth` that it has.
_MOE_LAYOUTS = {
    None: ("CDNA4_SCALE", [8]),
    "gfx942": None,
    "gfx950": ("CDNA4_SCALE", [8]),
    "gfx1250": ("GFX1250_SCALE", [4, 8]),
}
# By `intype`: MXFP4 and NVFP4.
_GFX1250_SCALES = {7: Shuffle((32,), (4,), (0, 2, 1, 3)), 8: Shuffle((32,), (8,), (0, 2, 1, 3))}


@adapter()
def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Shuffle each matrix into contiguous tiles of `layout[0]` rows by 16 bytes.

    As in AITER, `gate_up` matters only with `is_guinterleave`.
    """
    *_, rows, K = check_axes(x, "x", "...", "N", "K")
    if len(layout) != 2 or min(layout) < 1:
        raise refusal("layout", layout, "two positive sizes")
    if pad_k_to < 0 or (pad_k_to and (use_int4 or is_guinterleave)):
        raise refusal("pad_k_to", pad_k_to, "0, or positive without use_int4 and is_guinterleave")
    if pad_k_to:
        x = padded(x, rows, K + -K % pad_k_to)
    if x.shape[-1] % (2 * layout[1]):
        raise ValueError(f"x has shape {tuple(x.shape)}; K should be a multiple of {2 * layout[1]}")
    width = 32 * x.itemsize if use_int4 else 16
    if is_guinterleave:
        one_of(tuple(layout), "layout, with is_guinterleave,", [(16, 16)])
        one_of(use_int4, "use_int4, with is_guinterleave,", [False])
        one_of(x.itemsize, "the size of an element of x, with is_guinterleave,", [1])
        x = gate_up_shuffle(rows, K).apply(x, "x") if gate_up else x
    order = weight_shuffle(layout[0], width)
    return mark_shuffled(order.apply(x, "x"), bool(is_guinterleave and gate_up), order == WEIGHTS)


@adapter()
def shuffle_scale(
    src: Tensor | None, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """Pad one-byte scales, and shuffle them into gfx950's order. float32 scales are not shuffled."""
    if src is None or src.dtype == torch.float32:
        return src
    one_of(src.itemsize, "the size of an element of src", [1])
    rows, columns = check_axes(src, "src", "rows", "K / 32")
    if not is_guinterleave:
        gate_up = False
    elif not experts_cnt or rows % (32 * experts_cnt):
        raise refusal("experts_cnt", experts_cnt, f"a number that splits {rows} rows into multiples of 32")
    elif gate_up:
        src = gate_up_shuffle(rows // experts_cnt, columns).apply(src, "src")
    shape = GFX950_SCALES.padded_shape(rows, columns, 1 if is_guinterleave else SCALE_ROW_MULTIPLE)
    return mark_shuffled(GFX950_SCALES.apply(padded(src, *shape, _E8M0_ONE), "src"), gate_up)


@adapter()
def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    return shuffle_weight(src, (one_of(NLane, "NLane", [16]), 16), is_guinterleave=True, gate_up=gate_up)


@adapter()
def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor | None:
    return shuffle_scale(src, experts_cnt, is_guinterleave=True, gate_up=gate_up)


@adapter(scheduling="experts_cnt")
def moe_shuffle_weight(
    src: Tensor,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    layout: tuple[int, int] = (16, 16),
) -> Tensor:
    """Shuffle experts into the order that `fused_moe` reads, which is gfx950's."""
    return shuffle_weight(src, layout, is_guinterleave=is_guinterleave, gate_up=gate_up)


@adapter()
def moe_shuffle_scale(
    src: Tensor, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """`shuffle_scale`, where the experts may have an axis of their own."""
    rows = src if src.dtype == torch.float32 else as_rows(src, "src")
    return shuffle_scale(rows, experts_cnt, is_guinterleave, gate_up)


@adapter(refuses="preshuffle_factor", allows={"arch": _MOE_LAYOUTS})
def shuffle_scale_moe(
    data: Tensor,
    arch: str | None = None,
    preshuffle_factor: int = 32,
    scale_kwidth: int = 8,
    return_layout: bool = False,
) -> Tensor | tuple[Tensor, str | None]:
    """Swizzle scales [E, K / 32, N] for the `moe_gemm_*` functions, into [E, K, N / 32]."""
    if (swizzle := _MOE_LAYOUTS[arch]) is None:
        return (data, None) if return_layout else data
    E, groups, N = check_axes(data, "data", "E", "K / 32", "N")
    one_of(data.itemsize, "the size of an element of data", [1])
    layout, widths = swizzle
    one_of(scale_kwidth, f"scale_kwidth, for {layout},", widths)
    order = moe_scale_order(layout, scale_kwidth)
    scale = order.apply(data.mT, "data").view(E, N // 32, groups * 32).mT
    vars(scale.untyped_storage())["swizzle"] = order
    return (scale, layout) if return_layout else scale


def moe_scale_order(layout: str, width: int) -> Shuffle:
    return GFX950_SCALES if layout == "CDNA4_SCALE" else weight_shuffle(32, width)


@adapter()
def moe_weight_decode_view(w: Tensor) -> Tensor:
    """View shuffled experts [E, N, K] as the bytes [E, K * 16, N / 16] that `moe_gemm_*` take."""
    E, N, K = check_axes(w, "w", "E", "N", "K")
    return reshape_to(w.view(torch.uint8).flatten(1), "w", E, N // 16, K * 16).mT


@adapter()
def e8m0_shuffle(scale: Tensor | None) -> Tensor | None:
    return shuffle_scale(scale)


@adapter()
def shuffle_scale_f4(src: Tensor, intype: int = 7) -> Tensor:
    """Shuffle scales into gfx1250's order. The GEMM adapters read only gfx950's."""
    one_of(src.itemsize, "the size of an element of src", [1])
    order = _GFX1250_SCALES[one_of(intype, "intype", _GFX1250_SCALES)]
    return mark_shuffled(order.apply(src, "src"), is_readable=False)
