"""AITER's RoPE, its writers of KV caches, and their fusions."""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, check_axes, copy_out, fill, one_of, refusal, reshape_to
from terrazzo.compat.aiter.gemms import shuffled_fp8
from terrazzo.compat.aiter.quantizers import quantize_matrix
from terrazzo.compat.operands import E8M0, Quantized, divided, operand, plain_weights, row_scheme
from terrazzo.compat.weights import converted, unshuffled
from terrazzo.ops.rowwise.pointwise import multiply_add

CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")
_INVERSE_ROPE_MIN_AMAX = 1e-8
_ROPE_OPTIONS: dict[str, Any] = {"rotate_style": (0, 1), "reuse_freqs_front_part": [True]}


def _table(table: Tensor, name: str) -> Tensor:
    """View cosines or sines, [P, ..., R / 2] with unit axes between, as a matrix."""
    shape = check_axes(table, name, "...", "P", "R / 2")
    return reshape_to(table, name, shape[0], shape[-1])


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool, is_last: bool = False
) -> Tensor:
    """RoPE on the first features of each head, or on the last."""
    cos, sin, leading = _table(cos, "cos"), _table(sin, "sin"), check_axes(x, "x", "...", "H", "D")[:-2]
    start = max(x.shape[-1] - 2 * cos.shape[1], 0) if is_last else 0
    places = reshape_to(positions, "positions", *leading)
    result: Tensor = ops.rope(x[..., start:], cos, sin, places, interleaved=bool(is_interleaved))
    return torch.cat([x[..., :start], result], -1) if start else result


def _rotate_in_place(pair: dict[str, Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    results = [_rotated(each, *arguments) for each in pair.values()]
    return tuple(copy_out(each, name, new) for (name, each), new in zip(pair.items(), results, strict=True))


@adapter(allows=_ROPE_OPTIONS, fills="input_x input_y")
def rope_cached_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    """The inputs are [S, B, H, D], and row s of the tables serves position s. Style 1 interleaves pairs."""
    S, B, _, _ = check_axes(input_x, "input_x", "S", "B", "H", "D")
    positions = torch.arange(S, device=input_x.device)[:, None].expand(S, B).contiguous()
    _rotate_in_place({"input_x": input_x, "input_y": input_y}, cos, sin, positions, rotate_style, nope_first)


@adapter(allows=_ROPE_OPTIONS, fills="input_x input_y")
def rope_cached_positions_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _rotate_in_place({"input_x": input_x, "input_y": input_y}, cos, sin, positions, rotate_style, nope_first)


@adapter(refuses="transpose_output", allows=_ROPE_OPTIONS)
def rope_cached_thd_positions_2c_fwd(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
) -> tuple[Tensor, ...]:
    return tuple(_rotated(each, cos, sin, positions, bool(rotate_style), nope_first) for each in (x, y))


@adapter(refuses="transpose_output", allows=_ROPE_OPTIONS, fills="x y")
def rope_cached_thd_positions_offsets_2c_fwd_inplace(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor | None,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
) -> tuple[Tensor, ...]:
    return _rotate_in_place(
        {"x": x, "y": y}, cos, sin, _shifted(positions, offsets), rotate_style, nope_first
    )


def _shifted(positions: Tensor, offsets: Tensor | None) -> Tensor:
    return positions if offsets is None else positions + reshape_to(offsets, "the offsets", *positions.shape)


@adapter(refuses="scale_layout", allows={"quant_group_size": (32, 64, 128)}, fills="x_fp8 x_scale")
def inverse_rope_group_quant(
    o: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    num_groups: int,
    quant_group_size: int = 128,
    scale_layout: str = "row",
    x_fp8: Tensor | None = None,
    x_scale: Tensor | None = None,
) -> Quantized:
    """Undo interleaved RoPE on each head's last features; quantise to [S, groups, -1], with E8M0 scales."""
    S, H, D = check_axes(o, "o", "S", "H", "D")
    if num_groups < 1 or H * D % (num_groups * quant_group_size):
        raise refusal("num_groups", num_groups, f"a number that splits {H * D} features into whole blocks")
    cos, sin = (_table(each, "the tables").index_select(0, positions) for each in (cos_cache, sin_cache))
    plain = _rotated(o.float(), cos, multiply_add(sin, -1.0), torch.arange(S, device=o.device), True, True)
    options: Any = {"scale_rounding": "up", "min_amax": _INVERSE_ROPE_MIN_AMAX}
    codes, scales = quantize_matrix(plain.flatten(1), FP8[0], quant_group_size, **options)
    codes, scales = (torch.unflatten(each, 1, (num_groups, -1)) for each in (codes, scales.to(E8M0)))
    return copy_out(x_fp8, "x_fp8", codes), scales if x_scale is None else fill(x_scale, "x_scale", scales)


def typed_cache(cache: Tensor, name: str, kv_cache_dtype: str) -> Tensor:
    """View a cache of bytes as FP8, and check a cache's dtype against the name that its caller gives it."""
    if kv_cache_dtype == "auto":
        return cache
    one_of(cache.dtype, f"the dtype of {name}, for {kv_cache_dtype},", (*FP8, torch.uint8))
    return cache.view(FP8[0]) if cache.dtype == torch.uint8 else cache


def scale_if_coded(tensor: Tensor, scale: Tensor | None) -> Tensor | None:
    """Keep only an 8-bit tensor's scale. Engines pass one with any dtype, where AITER ignores it."""
    return scale if tensor.itemsize == 1 else None


def _encoded(rows: Tensor, scale: Tensor | None, name: str, dtype: torch.dtype) -> Tensor:
    """Rows over their scale, for a cache of this dtype. Without a scale, only FP8 needs any work."""
    if scale is None and (dtype == rows.dtype or dtype not in FP8):
        return rows
    return divided(rows, rows.new_ones(1, dtype=torch.float32) if scale is None else scale, name, dtype)


def _store(cache: Tensor, name: str, layout: str, rows: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    """Write rows [T, H, D] into a cache whose `layout` is "flash", "keys", "values" or "asm values"."""
    rows = _encoded(rows[: len(slots)], scale, f"the scale of {name}", cache.dtype)
    T, H, D = check_axes(rows, f"what is written to {name}", "T", "H", "D")
    if layout == "values":
        check_axes(cache, name, "blocks", "H", "D", "block size")
        cache = cache.permute(0, 3, 1, 2)
    elif layout == "keys":
        blocks, heads, chunks, size, x = check_axes(cache, name, "blocks", "H", "D / x", "block size", "x")
        one_of((heads, chunks * x), f"(H, D) of {name}", [(H, D)])
        cache, rows = cache.view(blocks, H * chunks, size, x).transpose(1, 2), rows.reshape(T, H * chunks, x)
    elif layout == "asm values":
        blocks, heads, runs, width, x = check_axes(cache, name, "blocks", "H", "block size / x", "D", "x")
        one_of((heads, width), f"(H, D) of {name}", [(H, D)])
        # Each head's run of x tokens is a page. A block may be followed by other data.
        step, rest = divmod(cache.stride(0), D * x)
        if rest or not cache[0].is_contiguous():
            raise ValueError(f"{name} has strides {cache.stride()}; each block should be contiguous")
        places, size = slots.long()[:, None], runs * x
        within = torch.arange(0, H * size, size, device=slots.device) + places % size
        slots = (places // size * (step * x) + within).masked_fill_(places < 0, -1).flatten()
        cache = cache.as_strided(((blocks - 1) * step + H * runs, x, D), (D * x, 1, x))
        rows = rows.reshape(T * H, D)
    ops.store_kv(cache, rows, slots)


def _store_pair(
    rows: tuple[Tensor, Tensor], caches: list[Tensor], slots: Tensor, scales: tuple[Any, Any], is_flash: bool
) -> None:
    layouts = ("flash",) * 2 if is_flash else ("keys", "asm values" if caches[1].ndim == 5 else "values")
    for at, name in enumerate(("key_cache", "value_cache")):
        _store(caches[at], name, layouts[at], rows[at], slots, scales[at])


@adapter(allows={"kv_cache_dtype": CACHE_DTYPES}, fills="key_cache value_cache")
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    asm_layout: bool = False,
) -> None:
    """Keys are [blocks, H, D / x, size, x]; values [blocks, H, D, size], or [blocks, H, size / x, D, x]."""
    _, _, _, size, x = check_axes(key_cache, "key_cache", "blocks", "H", "D / x", "block size", "x")
    if asm_layout and value_cache.ndim == 4:  # AITER goes by the flag, and not by the shape
        value_cache = value_cache.view(*value_cache.shape[:2], size // x, -1, x)
    one_of(bool(asm_layout), f"asm_layout, for {value_cache.ndim} axes of values,", [value_cache.ndim == 5])
    caches = [typed_cache(each, "the cache", kv_cache_dtype) for each in (key_cache, value_cache)]
    scales = (None, None) if kv_cache_dtype == "auto" else (k_scale, v_scale)
    _store_pair((key, value), caches, slot_mapping, scales, False)


@adapter(allows={"kv_cache_dtype": CACHE_DTYPES}, fills="key_cache value_cache")
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    """Both caches are [blocks, block size, H, D]."""
    caches = [typed_cache(each, "the cache", kv_cache_dtype) for each in (key_cache, value_cache)]
    scales = (None, None) if kv_cache_dtype == "auto" else (k_scale, v_scale)
    _store_pair((key, value), caches, slot_mapping, scales, True)


@adapter(scheduling="upcast_operand", fills="key_cache value_cache q_out k_out zeros_out")
def fused_qk_rope_reshape_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    is_neox: bool,
    flash_layout: bool,
    apply_scale: bool = True,
    offs: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    output_zeros: bool = True,
    zeros_out: Tensor | None = None,
    upcast_operand: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the rotated q and k, both caches, and with `output_zeros` zeros of q's shape."""
    new_q, new_k = (_rotated(each, cos, sin, _shifted(pos, offs), not is_neox) for each in (q, k))
    scales = (k_scale, v_scale) if apply_scale else (None, None)
    _store_pair((new_k, v), [key_cache, value_cache], slot_mapping, scales, flash_layout)
    results = copy_out(q_out, "q_out", new_q), copy_out(k_out, "k_out", new_k), key_cache, value_cache
    if output_zeros or zeros_out is not None:
        return *results, copy_out(zeros_out, "zeros_out", torch.zeros_like(new_q))
    return results


def _store_latent(parts: list[Tensor], cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    rows = torch.cat([each.flatten(1) for each in parts], 1)[: len(slots)]
    ops.store_kv(cache.flatten(2), _encoded(rows, scale, "the cache's scale", cache.dtype), slots)


@adapter(allows={"kv_cache_dtype": CACHE_DTYPES}, fills="kv_cache")
def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Tensor
) -> None:
    check_axes(kv_cache, "kv_cache", "blocks", "block size", "width")
    cache = typed_cache(kv_cache, "kv_cache", kv_cache_dtype)
    _store_latent([kv_c, k_pe], cache, slot_mapping, None if kv_cache_dtype == "auto" else scale)


@adapter(scheduling="compute_all_q_rope", fills="kv_cache q_out")
def fused_qk_rope_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    """Each scale applies if its destination is FP8."""
    T, order = len(slot_mapping), 1 if is_nope_first else -1
    check_axes(kv_cache, "kv_cache", "blocks", "block size", "width")
    angles = cos_cache, sin_cache, positions[:T], not is_neox
    q = torch.cat([q_nope[:T], _rotated(q_pe[:T], *angles)][::order], -1)
    parts = [kv_c[:T], _rotated(k_pe[:T].flatten(1)[:, None], *angles)][::order]
    q = _encoded(q, scale_if_coded(q_out, q_scale), "q_scale", q_out.dtype)
    _store_latent(parts, kv_cache, slot_mapping, scale_if_coded(kv_cache, k_scale))
    fill(q_out[:T], "q_out", q)


@adapter(refuses="shuffled_kv_cache", fills="k_prefix v_prefix")
def gather_kv_b_proj(
    k_buffer: Tensor,
    k_scale: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_prefix_sum_context_lens: Tensor,
    kv_proj_weight: Tensor,
    kv_proj_scale: Tensor | None,
    k_prefix: Tensor,
    v_prefix: Tensor,
    weight_preshuffle: bool = False,
    shuffled_kv_cache: bool = False,
) -> None:
    """Expand the listed rows of a latent cache into keys and values. `k_scale` applies to an FP8 cache."""
    size = check_axes(k_buffer, "k_buffer", "blocks", "block size", "width")[1]
    (T, H, Dv), (_, rank) = (
        check_axes(v_prefix, "v_prefix", "T", "H", "Dv"),
        check_axes(kv_proj_weight, "kv_proj_weight", "N", "K"),
    )
    firsts = kv_prefix_sum_context_lens.long()
    tokens = torch.arange(T, device=firsts.device).minimum(firsts[-1] - 1)  # spare rows repeat the last
    sequences = torch.searchsorted(firsts, tokens, right=True) - 1
    places = tokens - firsts[sequences]
    latent = k_buffer.view(torch.uint8)[kv_indices[kv_indptr[sequences] + places // size], places % size]
    latent = latent.view(k_buffer.dtype)
    if latent.dtype in FP8:
        latent = operand(latent, k_scale, "fp8-tensor", "k_scale").dequantize()
    if kv_proj_scale is None:
        one_of(bool(weight_preshuffle), "weight_preshuffle, without kv_proj_scale,", [False])
        weights: Any = unshuffled(kv_proj_weight, "kv_proj_weight")
    else:
        is_by_row = kv_proj_scale.shape in ((len(kv_proj_weight),), (len(kv_proj_weight), 1))
        scheme = row_scheme(kv_proj_weight, "kv_proj_weight") if is_by_row else "fp8-block128"
        given = kv_proj_weight, kv_proj_scale, scheme
        weights = converted(shuffled_fp8, *given) if weight_preshuffle else plain_weights(*given)
    heads = ops.linear(latent[:, :rank], weights, None, v_prefix.dtype).unflatten(1, (H, -1))
    rope = latent[:, None, rank:].to(heads.dtype).expand(-1, H, -1)
    copy_out(k_prefix, "k_prefix", torch.cat([heads[..., :-Dv], rope], -1))
    copy_out(v_prefix, "v_prefix", heads[..., -Dv:])
