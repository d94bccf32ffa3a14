"""AITER's manifold-constrained hyper-connections, in which a token has several residual streams."""

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes, fill, one_of, reshape_to
from terrazzo.ops.rowwise.hyper_connections import collapse_streams, expand_streams
from terrazzo.ops.rowwise.pointwise import multiply_add


@adapter(refuses="is_fn_pack_bf16", scheduling="large_m_splitk")
def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float = 1e-6,
    hc_pre_eps: float = 1e-6,
    hc_sinkhorn_eps: float = 1e-6,
    hc_post_mult_value: float = 1.0,
    sinkhorn_repeat: int = 20,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    large_m_splitk: bool = False,
    is_fn_pack_bf16: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `post_mix, comb_mix, layer_input`. With no Sinkhorn rounds, the mixes are zeros."""
    T, n, _ = check_axes(residual, "residual", "T", "streams", "D")
    if sinkhorn_repeat:
        one_of(hc_sinkhorn_eps, "hc_sinkhorn_eps, beside this hc_pre_eps,", [hc_pre_eps])
    projected = ops.linear(residual.flatten(1), fn, None, torch.float32)
    given = residual, projected, hc_scale if sinkhorn_repeat else hc_scale[:1], hc_base, None
    results = collapse_streams(*given, iterations=sinkhorn_repeat or None, eps=hc_pre_eps, norm_eps=rms_eps)
    x, mixing = results if sinkhorn_repeat else (results, projected.new_zeros(T, n + 1, n))
    x = x if norm_weight is None else ops.rms_norm(x, norm_weight, eps=norm_eps)
    post = multiply_add(mixing[:, n], hc_post_mult_value / 2)  # the operator's factor is 2
    return post[..., None], mixing[:, :n].contiguous(), x


def _expand(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    T, n, _ = check_axes(residual, "residual", "T", "streams", "D")
    parts = reshape_to(comb, "comb_res_mix", T, n, n), reshape_to(post, "post_layer_mix", T, 1, n)
    result: Tensor = expand_streams(x, residual, torch.cat(parts, 1))
    return result


@adapter(scheduling="store_nt", fills="out")
def mhc_post(
    out: Tensor, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, store_nt: int = -1
) -> None:
    fill(out, "out", _expand(x, residual, post_layer_mix, comb_res_mix))


@adapter(refuses="is_fn_pack_bf16", scheduling="force_fused")
def mhc_fused_post_pre(
    layer_input: Tensor,
    residual_in: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float = 1e-6,
    hc_pre_eps: float = 1e-6,
    hc_sinkhorn_eps: float = 1e-6,
    hc_post_mult_value: float = 1.0,
    sinkhorn_repeat: int = 20,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    force_fused: bool = False,
    is_fn_pack_bf16: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`mhc_post` and then `mhc_pre`, whose results come first. The last is the new streams."""
    streams = _expand(layer_input, residual_in, post_layer_mix, comb_res_mix)
    numbers = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    return *mhc_pre(streams, fn, hc_scale, hc_base, *numbers, norm_weight, norm_eps), streams
