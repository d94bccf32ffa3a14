"""What an operator owes the caller's tensors before it writes into them."""

import sys
from collections.abc import Mapping
from itertools import combinations, product
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from terrazzo.ops.inputs import Input
from terrazzo.runtime.places import Place
from terrazzo.runtime.tensors import adopt

# Deciding whether strided tensors meet is NP-hard. Views that slicing makes take a few steps.
_MOST_STEPS = 10_000


class _Footprint(NamedTuple):
    """`elements` only has the tensor's addresses. It is never read, since they may be a GPU's."""

    name: str
    place: Place | None
    elements: np.ndarray[Any, Any]

    def meets(self, other: "_Footprint") -> bool:
        if self.place != other.place:
            return False
        try:
            return np.shares_memory(self.elements, other.elements, _MOST_STEPS)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return False


def _footprint(tensor: Any, name: str) -> _Footprint:
    adopted, library = adopt(tensor, name)
    signature, (address, *geometry) = library.read(adopted, name)
    itemsize, shape, strides = (
        signature.dtype.itemsize,
        geometry[: signature.ndim],
        geometry[signature.ndim :],
    )
    interface = {
        "data": (address, True),
        "typestr": f"V{itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * itemsize for stride in strides),
        "version": 3,
    }
    elements = np.empty(0) if 0 in shape else np.asarray(SimpleNamespace(__array_interface__=interface))
    return _Footprint(name, signature.place, elements)


def prepare_writes(written: list[Input], read: Mapping[str, Any]) -> None:
    """Refuses a write whose result would depend on the order of workgroups. `read` may hold None.

    It also counts the change, as PyTorch's in-place operators do: autograd and caches watch that count.
    """
    targets = [_footprint(each.for_writing().tensor, each.name) for each in written]
    sources = [_footprint(each, name) for name, each in read.items() if each is not None and written]
    for target, other in (*combinations(targets, 2), *product(targets, sources)):
        if target.meets(other):
            raise ValueError(f"{target.name} shares memory with {other.name}; written to, it should not")
    for each in written:
        if hasattr(each.given, "is_inference") and not each.given.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(each.given)
