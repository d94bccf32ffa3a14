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
from terrazzo.host.places import Place
from terrazzo.host.tensors import Glance, Library, Reading, glances, libraries, signature_of
from terrazzo.runtime.gpus.driver import DriverError
from terrazzo.runtime.gpus.gpu import DEFAULT_STREAM, Gpu
from terrazzo.runtime.gpus.registry import gpu_at

# DLPack's number for the default stream.
_DEFAULT_STREAMS = {"nvidia": 1, "amd": 0}
_UNORDERED = -1


def _stream_number(place: Place, stream: int) -> int:
    return _DEFAULT_STREAMS[place.vendor] if stream == DEFAULT_STREAM else stream


@dataclass(frozen=True, eq=False, repr=False)
class GpuArray:
    """Memory on a GPU. It has no arithmetic: hand it to a library's `from_dlpack`."""

    memory: dlpack.Memory
    place: Place
    # DLPack's number for the stream on which it is ready.
    stream: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.memory.shape

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.GPU_DEVICES[self.place.vendor], self.place.ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"this array can only be shared as it is, on {self.place}")
        gpu, memory = gpu_at(self.place), self.memory
        theirs = _DEFAULT_STREAMS[self.place.vendor] if stream is None else stream
        if stream != _UNORDERED and {self.stream, _stream_number(self.place, gpu.stream())} != {theirs}:
            gpu.synchronize()
            memory = memory._replace(owner=_LentToAnotherStream(gpu, memory.owner))
        return dlpack.export(memory, self.__dlpack_device__(), max_version)

    def __reduce__(self) -> Any:
        raise TypeError(f"an array on {self.place} cannot be pickled; hand it to a library's from_dlpack")

    def __repr__(self) -> str:
        return f"GpuArray({self.dtype}, shape={self.shape}, on {self.place})"


class _LentToAnotherStream:
    """Memory is freed in the order of our stream, which knows nothing of the borrower's."""

    def __init__(self, gpu: Gpu, owner: object) -> None:
        gpu.finalize(self, partial(self._give_back, gpu, owner))

    @staticmethod
    def _give_back(gpu: Gpu, owner: object) -> None:
        gpu.synchronize()


def borrow(source: Any, name: str, place: Place) -> GpuArray:
    """The producer orders its work on the tensor before whatever follows on the current stream."""
    try:
        stream = _stream_number(place, gpu_at(place).stream())
    except DriverError as error:
        raise ValueError(f"{name} is on {place}, which cannot be used: {error}") from None
    return GpuArray(dlpack.borrow(source, name, place, stream=stream), place, stream)


def _new(shape: tuple[int, ...], dtype: DType, place: Place) -> GpuArray:
    gpu = gpu_at(place)
    address, owner = gpu.allocate(prod(shape) * dtype.itemsize, is_kept=True)
    memory = dlpack.Memory(address, dtype, shape, dlpack.row_major_strides(shape), True, owner)
    return GpuArray(memory, place, _stream_number(place, gpu.stream()))


class _GpuArrays(Library):
    def read(self, tensor: GpuArray, name: str) -> Reading:
        address, dtype, shape, strides, *_ = tensor.memory
        has_unit_stride = not shape or strides[-1] == 1 or shape[-1] < 2 or 0 in shape
        return signature_of(dtype, len(shape), has_unit_stride, tensor.place), (address, *shape, *strides)

    def glance(self, tensor: GpuArray) -> Glance:
        address, dtype, shape, strides, *_ = tensor.memory
        return (dtype, shape, strides, tensor.place), (address,)

    def allocator(self, shape: Sequence[int], dtype: DType, place: Place | None) -> Callable[[], Any]:
        assert place is not None
        return partial(_new, tuple(shape), dtype, place)

    def reshape(self, tensor: GpuArray, shape: tuple[int, ...], name: str) -> GpuArray:
        memory = tensor.memory
        if not dlpack.is_row_major(memory.shape, memory.strides):
            raise ValueError(f"{name} has strides {memory.strides}; on a GPU it should be contiguous")
        return replace(tensor, memory=memory._replace(shape=shape, strides=dlpack.row_major_strides(shape)))

    def alias(self, tensor: GpuArray) -> GpuArray:
        return tensor

    def is_writable(self, tensor: GpuArray) -> bool:
        return tensor.memory.is_writable


GPU_ARRAYS = libraries[GpuArray] = _GpuArrays(attrgetter("memory.address"))
glances[GpuArray] = GPU_ARRAYS.glance
