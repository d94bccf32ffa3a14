"""Where a model's tensors live, and how arrays get there and back: in host memory, or on a GPU."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.host import memory
from terrazzo.host.devices import Device, device_named
from terrazzo.host.limits import free_memory
from terrazzo.host.provider import chosen_target, use_target
from terrazzo.host.tensors import as_dtype, numpy_dtype, opaque_dtype
from terrazzo.host.threads import is_bound_to_nodes
from terrazzo.interrupts import assigned, safe_contextmanager
from terrazzo.models.weights import Tensor
from terrazzo.runtime.devices import chosen_device
from terrazzo.runtime.gpus.arrays import GPU_ARRAYS
from terrazzo.runtime.gpus.gpu import gpu_at
from terrazzo.runtime.streams.dispatch import copy


class Placement:
    """Host memory, for the target that kernels now run on: the CPU, or such as the emulator's GPU.

    Args:
        is_fixed: Whether the user has asked for this target, so that the model is never moved to another.
    """

    device: Device | None = None

    def __init__(self, *, is_fixed: bool = False) -> None:
        self.is_fixed, self._target, self._executor = is_fixed, chosen_target.get(), chosen_device.get()

    @property
    def is_current(self) -> bool:
        """Whether this thread's kernels run where they did when this was made."""
        return chosen_target.get() is self._target and chosen_device.get() is self._executor

    @safe_contextmanager
    def entered(self) -> Iterator[None]:
        """Run kernels on this target, since the model's weights are packed for it."""
        with assigned(chosen_device, self._executor), use_target(self._target):
            yield

    def free_bytes(self, weight_bytes: int) -> int:
        """The memory that a loaded model leaves. The system counts its mapped weights as free."""
        free = free_memory()
        # Weights that are placed by NUMA node are copies, which already count as used.
        return free if is_bound_to_nodes() else max(free - weight_bytes, free // 4)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """Allocate a large tensor. On the host, it takes memory only where it is written."""
        return np.ndarray(shape, opaque_dtype(dtype), memory.sparse_bytes(prod(shape) * dtype.itemsize))

    def upload(self, array: Any) -> Tensor:
        return array

    def download(self, tensor: Tensor) -> Any:
        return tensor


class GpuPlacement(Placement):
    """A GPU's memory, through its driver alone."""

    device: Device

    def __init__(self, device: Device) -> None:
        super().__init__(is_fixed=True)
        self.device, self._gpu = device, gpu_at(device)

    def free_bytes(self, weight_bytes: int) -> int:
        return self._gpu.free_memory()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return GPU_ARRAYS.empty(shape, dtype, self.device)

    def upload(self, array: Any) -> Tensor:
        copy(tensor := self.empty(array.shape, as_dtype(array.dtype, "dtype")), array)
        return tensor

    def download(self, tensor: Tensor) -> Any:
        copy(array := np.empty(tensor.shape, numpy_dtype(tensor.dtype)), tensor)
        return array


def placement_on(name: object) -> Placement:
    """The placement for `device=`. Under `tz.emulate` or `tz.simulate`, a GPU is the one that is modelled."""
    if (device := device_named(name)) is None:
        return Placement()
    return GpuPlacement(device) if chosen_device.get() is None else Placement(is_fixed=True)
