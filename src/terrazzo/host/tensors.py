"""Reads PyTorch, NumPy and DLPack tensors without copying them, and makes results of the same kind."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.formats.dtypes import DTYPES, DType
from terrazzo.host import dlpack, recycling, threads
from terrazzo.host.places import Place
from terrazzo.host.regions import Region
from terrazzo.host.scopes import is_diverted, prepare_host_work


@dataclass(frozen=True, eq=False)
class Signature:
    """All that compiled code depends on in a tensor. There is one object for each."""

    dtype: DType
    ndim: int
    has_unit_stride: bool  # along the last axis
    place: Place | None = None


_interned = cache(Signature)


def signature_of(dtype: DType, ndim: int, has_unit_stride: bool, place: Place | None = None) -> Signature:
    return _interned(dtype, ndim, has_unit_stride, place)


# A tensor's signature and its argument slots: the address, the sizes, then the strides in elements.
Reading = tuple[Signature, tuple[int, ...]]
# A key, and the addresses that it leaves out.
Glance = tuple[object, tuple[int, ...]]


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype.name, dtype.name))


def as_dtype(dtype: Any, name: str, allowed: Collection[DType] = DTYPES.values()) -> DType:
    """Ours, for one of ours, PyTorch's or NumPy's, or its name."""
    if isinstance(dtype, DType):
        return dtype
    text = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        text = dtype.__name__
    if text not in DTYPES:
        raise TypeError(f"{name} is {dtype!r}; it should be one of {', '.join(map(str, allowed))}")
    return DTYPES[text]


class Library:
    """What the runtime needs of a tensor library."""

    def __init__(self, address: Callable[[Any], int]) -> None:
        self.address = address
        self.signatures: dict[tuple[Any, ...], Signature] = {}

    def learn(self, key: tuple[Any, ...], name: str) -> Signature:
        self.signatures[key] = signature_of(as_dtype(key[0], f"the dtype of {name}"), *key[1:])
        return self.signatures[key]

    def read(self, tensor: Any, name: str) -> Reading:
        raise NotImplementedError

    def glance(self, tensor: Any) -> Glance:
        """Checks nothing. Tensors with equal keys give the same `read`, but for the address."""
        raise NotImplementedError

    def allocator(self, shape: Sequence[int], dtype: DType, place: Place | None) -> Callable[[], Any]:
        """The quickest way to new row-major tensors."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: DType, place: Place | None = None) -> Any:
        return self.allocator(shape, dtype, place)()

    def reshape(self, tensor: Any, shape: tuple[int, ...], name: str) -> Any:
        """A view if there is one, else a copy."""
        if is_diverted() and not self.can_view(tensor, shape):
            tensor = self.copy(tensor)
        return tensor.reshape(shape)

    def can_view(self, tensor: Any, shape: tuple[int, ...]) -> bool:
        raise NotImplementedError

    def owner(self, tensor: Any) -> object:
        """What keeps its present memory alive."""
        return tensor

    def null_address(self, tensor: Any) -> int:
        """What its address would be if its memory were freed."""
        return 0

    def address_getter(self, alias: Any) -> Callable[[], int]:
        return partial(self.address, alias)

    def copy(self, tensor: Any) -> Any:
        """A row-major copy. A stream or a graph sees it."""
        signature, slots = self.read(tensor, "the tensor")
        if signature.place is not None or not is_diverted():
            return self.clone(tensor)
        from terrazzo.runtime.streams.copies import copy

        result = self.empty(slots[1 : 1 + signature.ndim] or (1,), signature.dtype).reshape(tensor.shape)
        copy(result, tensor)
        return result

    def clone(self, tensor: Any) -> Any:
        raise NotImplementedError

    def alias(self, tensor: Any) -> Any:
        """The same memory, with a shape and strides that no one else can change."""
        raise NotImplementedError

    def is_writable(self, tensor: Any) -> bool:
        return True


_DATA_FIELD = object.__basicsize__  # PyArrayObject's first; `array.ctypes.data` takes nine times as long
_word_at = ctypes.c_size_t.from_address


def _array_address(array: Any) -> int:
    return _word_at(id(array) + _DATA_FIELD).value


class _NumPy(Library):
    def read(self, tensor: Any, name: str) -> Reading:
        shape, strides, itemsize = tensor.shape, tensor.strides, tensor.itemsize
        key = (tensor.dtype, len(shape), not shape or strides[-1] == itemsize or shape[-1] < 2 or 0 in shape)
        signature = self.signatures.get(key) or self.learn(key, name)
        slots = [_array_address(tensor), *shape]
        for stride in strides:
            if stride % itemsize:
                raise ValueError(f"{name} has byte strides {strides}; they should be multiples of {itemsize}")
            slots.append(stride // itemsize)
        return signature, tuple(slots)

    def glance(self, tensor: Any) -> Glance:
        return (tensor.dtype, tensor.shape, tensor.strides), (_array_address(tensor),)

    def allocator(self, shape: Sequence[int], dtype: DType, place: Place | None) -> Callable[[], Any]:
        return partial(np.empty, shape, numpy_dtype(dtype))

    def address_getter(self, alias: Any) -> Callable[[], int]:
        return _array_address(alias).__index__  # an array that has views cannot move

    def can_view(self, tensor: Any, shape: tuple[int, ...]) -> bool:
        return not tensor.size or np.may_share_memory(tensor, tensor.reshape(shape))

    def clone(self, tensor: Any) -> Any:
        return tensor.copy()

    def alias(self, tensor: Any) -> Any:
        return tensor.view(np.ndarray)

    def is_writable(self, tensor: Any) -> bool:
        return bool(tensor.flags.writeable)


class _Torch(Library):
    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]
        super().__init__(self.torch.Tensor.data_ptr)
        self.makers: dict[tuple[DType, Place | None], Callable[..., Any]] = {}

    def _gpu_of(self, tensor: Any, name: str) -> Place:
        if not tensor.is_cuda:
            raise ValueError(
                f"{name} is on device {tensor.device}; it should be on the CPU, or a CUDA or ROCm GPU"
            )
        return Place("amd" if self.torch.version.hip else "nvidia", tensor.get_device())

    def read(self, tensor: Any, name: str) -> Reading:
        place = None if tensor.is_cpu else self._gpu_of(tensor, name)
        try:
            address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
        except RuntimeError:
            raise TypeError(f"{name} is a sparse, nested or fake tensor; it should be a dense one") from None
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; call .resolve_neg() on it")
        if self.torch.jit.is_tracing():
            raise ValueError(f"{name} is being traced by torch.jit, which cannot record Terrazzo's kernels")
        if address == self.null_address(tensor) and tensor.numel():
            raise ValueError(f"{name} has no memory; it should be a dense tensor")
        has_unit_stride = not strides or strides[-1] == 1 or shape[-1] < 2 or 0 in shape
        key = (tensor.dtype, len(strides), has_unit_stride, place)
        return self.signatures.get(key) or self.learn(key, name), (address, *shape, *strides)

    def glance(self, tensor: Any) -> Glance:
        address, offset = tensor.data_ptr(), tensor.storage_offset()
        is_plain = address != (offset and offset * tensor.itemsize) and not tensor.is_neg()
        where = is_plain and (tensor.is_cpu or tensor.device)
        is_watched = tensor.requires_grad and self.torch.is_grad_enabled()
        return (tensor.dtype, tensor.shape, tensor.stride(), where, is_watched), (address,)

    def allocator(self, shape: Sequence[int], dtype: DType, place: Place | None) -> Callable[[], Any]:
        if (dtype, place) not in self.makers:
            if not hasattr(self.torch, dtype.name):
                raise TypeError(f"PyTorch {self.torch.__version__} has no {dtype}; install a newer one")
            device = "cpu" if place is None else f"cuda:{place.ordinal}"
            # new_empty is the quickest way to a tensor, and ignores the default device.
            seed = self.torch.empty(0, dtype=getattr(self.torch, dtype.name), device=device)
            self.makers[dtype, place] = seed.new_empty
        make = partial(self.makers[dtype, place], *shape)
        if place is not None or (size := prod(shape) * dtype.itemsize) < recycling.LEAST_BYTES:
            return make

        def make_or_recycle() -> Any:
            if (recycler := recycling.current_recycler.get()) is None:
                return make()
            return self.torch.frombuffer(recycler.lend(size), dtype=getattr(self.torch, dtype.name)).view(
                shape
            )

        return make_or_recycle

    def null_address(self, tensor: Any) -> int:
        return int(tensor.storage_offset() * tensor.itemsize)

    def can_view(self, tensor: Any, shape: tuple[int, ...]) -> bool:
        try:
            tensor.view(shape)
        except RuntimeError:
            return False
        return True

    def owner(self, tensor: Any) -> object:
        return tensor.untyped_storage()

    def clone(self, tensor: Any) -> Any:
        return tensor.clone(memory_format=self.torch.contiguous_format)

    def alias(self, tensor: Any) -> Any:
        return tensor.detach()


NUMPY = _NumPy(_array_address)
# By the type of tensor. DLPack's are absent: they become NumPy views or GPU arrays first.
libraries: dict[type, Library] = {np.ndarray: NUMPY}
glances: dict[type, Callable[[Any], Glance]] = {np.ndarray: NUMPY.glance}
# For each type that is made of tensors, what gives them.
tensors_in: dict[type, Callable[[Any], Sequence[Any]]] = {}


@cache
def torch_library() -> Library:
    import torch  # noqa: F401

    if threads.current_pool.value:
        threads.refresh_pool()
    return _Torch()


def adopt(tensor: Any, name: str) -> tuple[Any, Library]:
    """The tensor, or a view of it in a library that we read, and its library."""
    kind = type(tensor)
    if kind not in libraries:
        if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
            libraries[kind] = torch_library()
        elif isinstance(tensor, np.ndarray):
            if hasattr(tensor, "mask"):
                raise TypeError(
                    f"{name} is a masked array; it should be a plain one, such as {name}.filled()"
                )
            libraries[kind] = NUMPY
        elif hasattr(tensor, "__dlpack__"):
            return _borrow(tensor, name)
        else:
            raise TypeError(f"{name} is a {kind.__name__}; it should be a PyTorch, NumPy or DLPack tensor")
        glances[kind] = libraries[kind].glance
    return tensor, libraries[kind]


def _borrow(tensor: Any, name: str) -> tuple[Any, Library]:
    if place := dlpack.gpu_of(tensor, name):
        from terrazzo.runtime.gpus import arrays

        return arrays.borrow(tensor, name, place), arrays.GPU_ARRAYS
    memory = dlpack.borrow(tensor, name, None)
    return dlpack.as_unsigned(memory).view(numpy_dtype(memory.dtype)), NUMPY


def like(original: Any, result: Any) -> Any:
    """A result as the kind of a DLPack input, if that has an array namespace."""
    if type(original) in libraries or not hasattr(original, "__array_namespace__"):
        return result
    namespace = original.__array_namespace__()
    if not isinstance(result, np.ndarray):
        return namespace.from_dlpack(result)
    prepare_host_work(f"handing a result to the library of {type(original).__name__}")  # which may copy it
    return namespace.asarray(result)


def region_of(name: str, signature: Signature, slots: Sequence[int], is_written: bool) -> Region:
    """`slots` start with the tensor's."""
    ndim = signature.ndim
    shape, strides = tuple(slots[1 : 1 + ndim]), tuple(slots[1 + ndim : 1 + 2 * ndim])
    return Region(name, slots[0], signature.dtype, shape, strides, is_written)


def plain_tensors(nest: Any) -> list[Any]:
    """All but None in nested tuples and lists, with what is made of tensors taken apart."""
    found: list[Any] = []
    for each in nest if isinstance(nest, tuple | list) else (nest,):
        if type(each) in tensors_in:
            found += tensors_in[type(each)](each)
        elif isinstance(each, tuple | list):
            found += plain_tensors(each)
        elif each is not None:
            found.append(each)
    return found


def owners_of(nest: Any) -> list[object]:
    """What keeps the memory of these tensors alive."""
    return [
        libraries[type(each)].owner(each) if type(each) in libraries else each for each in plain_tensors(nest)
    ]


def versioned(tensors: Iterable[Any]) -> list[Any]:
    """Those that have a version counter: PyTorch's, unless they were made in inference mode."""
    return [each for each in tensors if hasattr(each, "is_inference") and not each.is_inference()]


def count_changes(tensors: Sequence[Any]) -> None:
    """`count_change` for what `versioned` gave, in one call."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def count_change(tensor: Any) -> None:
    """Moves a PyTorch tensor's version counter, as in-place operators do. Autograd and caches watch it."""
    if hasattr(tensor, "is_inference") and not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
