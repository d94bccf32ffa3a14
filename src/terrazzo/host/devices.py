"""The device that a tensor's memory is on."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Vendor = Literal["amd", "nvidia"]

_PREFIXES = {"amd": "rocm", "nvidia": "cuda"}


class Device(NamedTuple):
    """One GPU, numbered as its driver numbers it. Wherever a device is expected, None is the CPU."""

    vendor: Vendor
    ordinal: int

    def __str__(self) -> str:
        return f"{_PREFIXES[self.vendor]}:{self.ordinal}"


def common_device(devices: Mapping[str, Device | None]) -> Device | None:
    """Return the one device of several tensors, given by name. Raises ValueError if they differ."""
    first = next(iter(devices), "")
    for name, device in devices.items():
        if device != devices[first]:
            raise ValueError(
                f"{name} is on {device or 'the CPU'}, but {first} is on {devices[first] or 'the CPU'}; "
                "they should be on one device"
            )
    return devices.get(first)
