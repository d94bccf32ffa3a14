"""Stand-ins for reading tensors, where PyTorch is the only library."""

from functools import cache
from typing import Any, NamedTuple

import torch

from terrazzo.host.places import Place
from terrazzo.host.tensors import Library, _Torch
from terrazzo.lang.ops.maths import cdiv

_MOST_STEPS = 10_000

_TORCH = _Torch()
libraries: dict[type, Library] = {torch.Tensor: _TORCH}
glances: dict[type, Any] = {torch.Tensor: _TORCH.glance}


def adopt(tensor: Any, name: str) -> tuple[Any, Library]:
    kind = type(tensor)
    if kind not in libraries:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {kind.__name__}; it should be a PyTorch tensor")
        libraries[kind], glances[kind] = _TORCH, _TORCH.glance
    return tensor, _TORCH


class Footprint(NamedTuple):
    """The bytes of a tensor: its address, plus any number of each step, up to that step's count."""

    name: str
    place: Place | None
    address: int
    steps: list[tuple[int, int]] | None  # None for an empty tensor

    def meets(self, other: "Footprint") -> bool:
        """Whether steps up from our first byte and down from their last can meet. False if hard to tell."""
        if self.place != other.place or self.steps is None or other.steps is None:
            return False
        counts: dict[int, int] = {}
        for step, count in self.steps + other.steps:
            counts[step] = counts.get(step, 0) + count
        steps = sorted((each for each in counts.items() if each[0]), reverse=True)
        tries = iter(range(_MOST_STEPS))

        @cache
        def spans(distance: int, first: int) -> bool:
            if first == len(steps):
                return distance == 0
            (step, count), rest = steps[first], _reach(steps[first + 1 :])
            choices = range(max(0, cdiv(distance - rest, step)), min(count, distance // step) + 1)
            return any(spans(distance - n * step, first + 1) for n, _ in zip(choices, tries, strict=False))

        return spans(other.address + _reach(other.steps) - self.address, 0)


def _reach(steps: list[tuple[int, int]]) -> int:
    return sum(step * count for step, count in steps)


def footprint(tensor: Any, name: str) -> Footprint:
    signature, (address, *_) = adopt(tensor, name)[1].read(tensor, name)
    size = signature.dtype.itemsize
    steps = [(stride * size, count - 1) for stride, count in zip(tensor.stride(), tensor.shape, strict=True)]
    return Footprint(name, signature.place, address, [*steps, (1, size - 1)] if tensor.numel() else None)
