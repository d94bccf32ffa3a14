"""The device that a tensor's memory is on."""

import re
import sys
from collections.abc import Mapping
from typing import Literal, NamedTuple

Vendor = Literal["amd", "intel", "nvidia"]

_PREFIXES = {"amd": "rocm", "intel": "xpu", "nvidia": "cuda"}


class Device(NamedTuple):
    """One GPU, numbered as its driver numbers it. Wherever a device is expected, None is the CPU."""

    vendor: Vendor
    ordinal: int

    def __str__(self) -> str:
        return f"{_PREFIXES[self.vendor]}:{self.ordinal}"

    @property
    def torch_type(self) -> str:
        """PyTorch's name for this kind of device, and for its module."""
        return "xpu" if self.vendor == "intel" else "cuda"

    @property
    def torch_name(self) -> str:
        return f"{self.torch_type}:{self.ordinal}"

    @property
    def stream_getter(self) -> str:
        """The function of `torch._C` that gives an ordinal's current stream, and builds no Python object."""
        return f"_{self.torch_type}_getCurrentRawStream"


def device_named(name: object) -> Device | None:
    """Return the device that a string or a torch.device names. PyTorch for ROCm calls its GPUs "cuda" too."""
    if str(name) == "cpu":
        return None
    if not (match := re.fullmatch(r"(cuda|rocm|xpu)(?::([0-9]{1,4}))?", str(name))):
        raise ValueError(f'device is {name!r:.80}; it should be "cpu", or such as "cuda:0" or "rocm:0"')
    if match[1] == "xpu":
        return Device("intel", int(match[2] or 0))
    is_hip = getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None)
    return Device("amd" if match[1] == "rocm" or is_hip else "nvidia", int(match[2] or 0))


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
