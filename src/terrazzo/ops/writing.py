"""Checks that an operator's outputs alias nothing, before it writes into the caller's tensors."""

from collections.abc import Mapping
from itertools import combinations, product
from typing import Any, NamedTuple

from terrazzo.host.places import Place
from terrazzo.host.regions import Region, check_distinct_elements
from terrazzo.host.tensors import adopt, count_change, region_of
from terrazzo.ops.inputs import refuse_gradient


class _Footprint(NamedTuple):
    """A tensor's bytes, and the device that they are on."""

    name: str
    place: Place | None
    region: Region

    def meets(self, other: "_Footprint") -> bool:
        return self.place == other.place and self.region.meets(other.region)


def _footprint(tensor: Any, name: str) -> _Footprint:
    adopted, library = adopt(tensor, name)
    signature, slots = library.read(adopted, name)
    return _Footprint(name, signature.place, region_of(name, signature, slots, False))


def _check_output(tensor: Any, name: str) -> None:
    adopted, library = adopt(tensor, name)
    signature, (_, *geometry) = library.read(adopted, name)
    check_distinct_elements(name, geometry[: signature.ndim], geometry[signature.ndim :])
    refuse_gradient(tensor, name)


def prepare_writes(written: Mapping[str, Any], read: Mapping[str, Any]) -> None:
    """Refuses outputs that overlap themselves, each other or an input, and moves their version counters.

    Both mappings hold tensors by their names. None stands for an argument that was not given.
    """
    outputs = {name: each for name, each in written.items() if each is not None}
    if not outputs:
        return
    for name, each in outputs.items():
        _check_output(each, name)
    targets = [_footprint(each, name) for name, each in outputs.items()]
    sources = [_footprint(each, name) for name, each in read.items() if each is not None]
    for target, other in (*combinations(targets, 2), *product(targets, sources)):
        if target.meets(other):
            raise ValueError(f"{target.name} shares memory with {other.name}; written to, it should not")
    for each in outputs.values():
        count_change(each)
