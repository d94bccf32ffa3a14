"""What AITER's flash and paged attention share: windows, scales and page lists, and the launch."""

from itertools import pairwise
from operator import le
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, check_axes, copy_out, refusal
from terrazzo.host.provider import can_compile
from terrazzo.ops.attn.ragged import ragged_attention

Window = tuple[int, ...] | None


def window_of(size: Window, causal: bool) -> tuple[int | None, int | None]:
    """Convert `window_size`, in which a negative size is unbounded."""
    if size is not None and (len(size) not in (2, 3) or any(size[2:])):
        raise refusal("window_size", size, "(left, right), or (left, right, 0)")
    left, right = (None if each < 0 else int(each) for each in (size or (-1, -1))[:2])
    return left, 0 if causal else right


def one_scale(scale: Tensor | None, name: str) -> Tensor | None:
    """A scale of the whole tensor, which the caller may have expanded."""
    if scale is None:
        return None
    if not scale.numel() or any(
        size > 1 and step for size, step in zip(scale.shape, scale.stride(), strict=True)
    ):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; it should hold one scale for the whole tensor"
        )
    return scale.as_strided((1,), (1,))


def _suits_tuned_kernel(q: Tensor, k: Tensor, v: Tensor, batch: tuple[Tensor, Tensor], options: Any) -> bool:
    """Whether `varlen_attention` serves a call. That depends on values, which only a CPU reads for free."""
    if not q.is_cpu or q.itemsize == 1 or options["window"][1] != 0 or options.get("page_table") is None:
        return False
    if options.keys() & {"starts", "k_scale", "v_scale"} or k.dtype != v.dtype:
        return False
    for pool in (k, v):
        if pool.ndim != 4 or pool.dtype not in (q.dtype, FP8[0]):
            return False
        if pool.stride(3) != 1 or pool.stride(0) != pool.shape[1] * pool.stride(1):
            return False
    ends, lengths = (each.tolist() for each in batch)
    counts = [last - first for first, last in pairwise(ends)]
    return ends[:1] == [0] and ends[-1] == len(q) and all(map(le, counts, lengths))


def _attend_tuned(q: Tensor, k: Tensor, v: Tensor, batch: Any, descales: Any, options: Any) -> Tensor:
    factors = [1.0 if each is None else float(each) for each in map(one_scale, descales[1:], "kv")]
    left, _ = options["window"]
    result: Tensor = ops.varlen_attention(
        *(q, k, v, *batch, options["page_table"]),
        window=None if left is None else left + 1,
        sinks=options.get("sinks"),
        softcap=options.get("softcap") or None,
        scale=options["scale"],
        k_scale=factors[0],
        v_scale=factors[1],
    )
    return result


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    batch: tuple[Tensor, Tensor],
    descales: tuple[Any, ...] = (None, None, None),
    has_lse: bool = False,
    slopes: Tensor | None = None,
    **options: Any,
) -> Any:
    """Run `ragged_attention`, and return its output, or that and the log-sum-exp as [H, T].

    `slopes` are those of ALiBi, [H] or [B, H].
    """
    T, H, _ = check_axes(q, "q", "T", "H", "D")
    is_plain = (
        not has_lse and descales[0] is None and slopes is None and (out is None or out.dtype == q.dtype)
    )
    # That kernel has a variant for each page size and group, which a bundle could not foresee.
    if can_compile() and is_plain and _suits_tuned_kernel(q, k, v, batch, options):
        return copy_out(out, "out", _attend_tuned(q, k, v, batch, descales, options))
    for name, pool, scale in zip("kv", (k, v), descales[1:], strict=True):
        if pool.ndim != 6:
            check_axes(pool, name, "blocks", "block size", "KV heads", "D")
        slots = (
            len(pool),
            pool.shape[1] * (pool.shape[2] if pool.ndim == 6 else 1),
            pool.shape[pool.ndim // 2],
        )
        whole = one_scale(scale, f"the scale of {name}")
        options.setdefault(f"{name}_scale", None if whole is None else whole.expand(slots))
    if out is None:
        width = v.shape[-1] * (v.shape[-2] if v.ndim == 6 else 1)
        out = q.new_zeros((T, H, width), dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)
    lse = q.new_full((H, T), -torch.inf, dtype=torch.float32) if has_lse else None
    options |= {"q_scale": one_scale(descales[0], "the scale of q"), "lse": None if lse is None else lse.T}
    options["alibi_slopes"] = (
        slopes.expand(len(batch[1]), -1) if slopes is not None and slopes.ndim == 1 else slopes
    )
    ragged_attention(q, k, v, out, *batch, **options | {"softcap": options.get("softcap") or None})
    return (out, lse) if has_lse else out


def listed_pages(indptr: Tensor, pages: Tensor, last: Tensor | None, size: int) -> tuple[Tensor, Any]:
    """Convert page lists that lie end to end into lengths, and the options that find their keys."""
    (B,), counts = check_axes(indptr[1:], "kv_indptr", "B + 1"), indptr.diff()
    if size > 1:
        if last is None:
            raise refusal("kv_last_page_lens", None, "a tensor, unless pages hold one token")
        counts = ((counts - 1) * size + last[:B]).clamp_(min=0)
    return counts, {"starts": indptr[:-1].long() * size, "page_table": pages.expand(B, -1)}
