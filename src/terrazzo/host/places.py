"""Where a tensor's memory is."""

from typing import Literal, NamedTuple

Vendor = Literal["amd", "nvidia"]


class Place(NamedTuple):
    """One GPU, numbered as its driver numbers it. None stands for the host."""

    vendor: Vendor
    ordinal: int

    def __str__(self) -> str:
        return f"{'cuda' if self.vendor == 'nvidia' else 'rocm'}:{self.ordinal}"


def common_place(places: dict[str, Place | None]) -> Place | None:
    """Where all of these named tensors are."""
    first = next(iter(places), "")
    for name, place in places.items():
        if place != places[first]:
            raise ValueError(
                f"{name} is on {place or 'the CPU'}, but {first} is on {places[first] or 'the CPU'}; "
                "they should be on one device"
            )
    return places.get(first)
