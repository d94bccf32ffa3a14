"""The checks that the three operators share."""

import sys
from numbers import Integral, Real
from typing import Any

from terrazzo.ops.arguments import check_float, shape_in
from terrazzo.ops.quantized_tensor import Held

MAX_EXPERTS = 4096


def whole_number(value: Any, name: str, low: int, high: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be an integer")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} is {value}; it should be from {low} to {high}")
    return int(value)


def real_number(value: Any, name: str) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be a number")
    return float(value)


def one_of(value: Any, name: str, table: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in table:
        raise ValueError(f"{name} is {value!r:.80}; it should be one of {', '.join(table)}")
    return table[value]


def shape_of(held: Held) -> tuple[int, ...]:
    return shape_in(held.read())


def shaped(tensor: Any, name: str, axes: dict[str, int | None]) -> Held:
    """`axes` names each axis, and gives its size if that is known."""
    held = Held(tensor, name)
    shape, sizes = shape_of(held), axes.values()
    if len(shape) != len(axes) or any(
        size not in (None, got) for size, got in zip(sizes, shape, strict=True)
    ):
        wanted = ", ".join(axis if size is None else f"{axis} = {size}" for axis, size in axes.items())
        raise ValueError(f"{name} has shape {shape}; it should be [{wanted}]")
    return held


def floats(tensor: Any, name: str, **axes: int | None) -> Held:
    held = shaped(tensor, name, axes)
    check_float(held.signature.dtype, f"the dtype of {name}")
    return held


def _integers(held: Held, name: str, dtypes: tuple[str, ...] = ("int32", "int64")) -> Held:
    if held.signature.dtype.name not in dtypes:
        raise TypeError(f"the dtype of {name} is {held.signature.dtype}; it should be {' or '.join(dtypes)}")
    return held


def read_choices(topk_weights: Any, topk_ids: Any, tokens: int | None = None) -> tuple[Held, Held]:
    ids = _integers(shaped(topk_ids, "topk_ids", {"T": tokens, "k": None}), "topk_ids")
    tokens, slots = shape_of(ids)
    return floats(topk_weights, "topk_weights", T=tokens, k=slots), ids


def read_mask(mask: Any, experts: int | None = None) -> Any:
    if mask is None:
        return None
    held = shaped(mask, "expert_mask", {"experts": experts})
    whole_number(shape_of(held)[0], "the length of expert_mask", 1, MAX_EXPERTS)
    return _integers(held, "expert_mask", ("bool", "int32", "int64")).tensor


def read_live_tokens(count: Any) -> Any:
    if count is None:
        return None
    held = _integers(Held(count, "live_tokens"), "live_tokens")
    if any(size != 1 for size in shape_of(held)):
        raise ValueError(f"live_tokens has shape {shape_of(held)}; it should have one element")
    return held.library.reshape(held.tensor, (1,), "live_tokens")


def refuse_gradients(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if getattr(tensor, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this operator does not have; "
                f"use torch.no_grad() or {name}.detach()"
            )
