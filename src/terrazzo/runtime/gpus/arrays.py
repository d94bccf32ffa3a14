"""DLPack tensors on a GPU, and the results that are made for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.host import dlpack
from terrazzo.host.devices import Device
from terrazzo.host.memory import owner_of
from terrazzo.host.tensors import FastKey, Library, Reading, as_dtype, fast_keys, libraries, signature_of
from terrazzo.runtime.gpus import views
from terrazzo.runtime.gpus.driver import DRIVERS, DriverError
from terrazzo.runtime.gpus.gpu import DEFAULT_STREAM, Gpu, gpu_at

_UNORDERED = -1  # the DLPack stream of a consumer that wants no synchronisation


def _stream_number(device: Device, stream: int) -> int:
    """Return DLPack's number for a driver's stream."""
    return DRIVERS[device.vendor].dlpack_default_stream if stream == DEFAULT_STREAM else stream


@dataclass(frozen=True, eq=False, repr=False)
class GpuArray:
    """A DLPack tensor on a GPU, with views but no arithmetic: hand it to a library's `from_dlpack`."""

    memory: dlpack.Memory
    device: Device
    # DLPack's number for the stream on which it is ready.
    stream: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.memory.shape

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: object) -> GpuArray:
        """Return a view, by integers, slices, None and an ellipsis."""
        return replace(self, memory=views.indexed(self.memory, index))

    def swapaxes(self, first: int, second: int) -> GpuArray:
        return replace(self, memory=views.swapped(self.memory, first, second))

    def reshape(self, shape: Sequence[int], *, copy: bool | None = False) -> GpuArray:
        """Return a view in this shape, in which one size may be -1. Raises ValueError if there is none."""
        if copy:
            raise ValueError(f"an array on {self.device} is reshaped only as a view; copy it with tz.copy")
        return replace(self, memory=views.reshaped(self.memory, shape))

    def view(self, dtype: Any) -> GpuArray:
        """See the same bytes as another dtype. If its size differs, so does that of the last axis."""
        return replace(self, memory=views.retyped(self.memory, as_dtype(dtype, "dtype")))

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device.vendor not in dlpack.GPU_DEVICES:
            raise BufferError(
                f"an array on {self.device} is not shared by DLPack; ask for a dtype of PyTorch's"
            )
        return dlpack.GPU_DEVICES[self.device.vendor], self.device.ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"this array can only be shared as it is, on {self.device}")
        gpu, memory = gpu_at(self.device), self.memory
        theirs = gpu.driver.dlpack_default_stream if stream is None else stream
        if stream != _UNORDERED and {self.stream, _stream_number(self.device, gpu.stream())} != {theirs}:
            gpu.synchronize()
            memory = memory._replace(owner=_LentToAnotherStream(gpu, memory.owner))
        return dlpack.export(memory, self.__dlpack_device__(), max_version)

    def __reduce__(self) -> Any:
        raise TypeError(f"an array on {self.device} cannot be pickled; hand it to a library's from_dlpack")

    def __repr__(self) -> str:
        return f"GpuArray({self.dtype}, shape={self.shape}, on {self.device})"


class _LentToAnotherStream:
    """Owns lent memory, and waits for the GPU before freeing it: the borrower's stream may still use it."""

    def __init__(self, gpu: Gpu, owner: object) -> None:
        gpu.finalize(self, partial(self._give_back, gpu, owner))

    @staticmethod
    def _give_back(gpu: Gpu, owner: object) -> None:
        gpu.synchronize()


def borrow(source: Any, name: str, device: Device) -> GpuArray:
    """Import a DLPack tensor. Its producer orders earlier work before what follows on the current stream."""
    try:
        stream = _stream_number(device, gpu_at(device).stream())
    except DriverError as error:
        raise ValueError(f"{name} is on {device}, which cannot be used: {error}") from None
    return GpuArray(dlpack.borrow(source, name, device, stream=stream), device, stream)


def _new(shape: tuple[int, ...], dtype: DType, device: Device) -> GpuArray:
    gpu = gpu_at(device)
    address, owner = gpu.allocate(prod(shape) * dtype.itemsize, is_kept=True)
    memory = dlpack.Memory(address, dtype, shape, dlpack.row_major_strides(shape), True, owner)
    return GpuArray(memory, device, _stream_number(device, gpu.stream()))


class _GpuArrays(Library):
    def read(self, tensor: GpuArray, name: str) -> Reading:
        address, dtype, shape, strides, *_ = tensor.memory
        has_unit_stride = not shape or strides[-1] == 1 or shape[-1] < 2 or 0 in shape
        return signature_of(dtype, len(shape), has_unit_stride, tensor.device), (address, *shape, *strides)

    def fast_key(self, tensor: GpuArray) -> FastKey:
        address, dtype, shape, strides, *_ = tensor.memory
        return (dtype, shape, strides, tensor.device), (address,)

    def allocator(self, shape: Sequence[int], dtype: DType, device: Device | None) -> Callable[[], Any]:
        assert device is not None
        return partial(_new, tuple(shape), dtype, device)

    def reshape(self, tensor: GpuArray, shape: tuple[int, ...], name: str) -> GpuArray:
        memory = tensor.memory
        if not dlpack.is_row_major(memory.shape, memory.strides):
            raise ValueError(f"{name} has strides {memory.strides}; on a GPU it should be contiguous")
        return replace(tensor, memory=memory._replace(shape=shape, strides=dlpack.row_major_strides(shape)))

    def alias(self, tensor: GpuArray) -> GpuArray:
        return tensor

    def owner(self, tensor: GpuArray) -> object:
        return tensor if (owner := owner_of(tensor.memory.owner)) is tensor.memory.owner else owner

    def is_writable(self, tensor: GpuArray) -> bool:
        return tensor.memory.is_writable


GPU_ARRAYS = libraries[GpuArray] = _GpuArrays(attrgetter("memory.address"))
fast_keys[GpuArray] = GPU_ARRAYS.fast_key
