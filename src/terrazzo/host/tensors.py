"""Reads PyTorch, NumPy and DLPack tensors without copying them, and makes results of the same kind.

A tensor library is imported only once the caller has passed one of its tensors.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from types import NoneType
from typing import Any

from terrazzo.formats.dtypes import DTYPES, DType
from terrazzo.host import dlpack, memory, runtime, threads
from terrazzo.host.devices import Device
from terrazzo.host.provider import provider
from terrazzo.host.regions import Region
from terrazzo.host.scopes import is_diverted, prepare_host_work


@dataclass(frozen=True, eq=False)
class Signature:
    """The facts of a tensor that code is specialised on. `signature_of` interns these."""

    dtype: DType
    ndim: int
    has_unit_stride: bool  # along the last axis
    device: Device | None = None


_interned = cache(Signature)


def signature_of(dtype: DType, ndim: int, has_unit_stride: bool, device: Device | None = None) -> Signature:
    return _interned(dtype, ndim, has_unit_stride, device)


# A tensor's signature and its argument slots: the address, the sizes, then the strides in elements.
Reading = tuple[Signature, tuple[int, ...]]
# A hashable key of all but a tensor's addresses, and those addresses.
FastKey = tuple[object, tuple[int, ...]]


def _is_in_numpy(dtype: DType) -> bool:
    return dtype.name in ("float16", "float32", "float64") or (not dtype.is_float and dtype.bits != 4)


@cache
def opaque_dtype(dtype: DType) -> Any:
    """A NumPy dtype for arrays that only kernels read, which spares the slow import of ml_dtypes.

    For a type that NumPy lacks, it is a record of one field that has the type's name.
    """
    import numpy as np

    return np.dtype(dtype.name if _is_in_numpy(dtype) else [(dtype.name, f"u{dtype.itemsize}")])


@cache
def numpy_dtype(dtype: DType) -> Any:
    import numpy as np

    if _is_in_numpy(dtype):
        return np.dtype(dtype.name)
    import ml_dtypes  # slow, and needed only for the types that NumPy lacks

    return np.dtype(getattr(ml_dtypes, dtype.name))


def is_numpy(value: Any, kind: str = "ndarray") -> bool:
    """Whether `value` is an instance of a NumPy class, found without importing NumPy."""
    return isinstance(value, getattr(sys.modules.get("numpy"), kind, ()))


def as_dtype(dtype: Any, name: str, allowed: Collection[DType] = DTYPES.values()) -> DType:
    """Convert a PyTorch or NumPy dtype, or a dtype's name, to a `DType`."""
    if isinstance(dtype, DType):
        return dtype
    text = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) and issubclass(dtype, getattr(sys.modules.get("numpy"), "generic", ())):
        text = dtype.__name__
    elif is_numpy(dtype, "dtype") and dtype.names and dtype.names[0] in DTYPES:
        text = dtype.names[0] if dtype == opaque_dtype(DTYPES[dtype.names[0]]) else text
    if text not in DTYPES:
        raise TypeError(f"{name} is {dtype!r}; it should be one of {', '.join(map(str, allowed))}")
    return DTYPES[text]


class Library:
    """How to read, allocate and reshape the tensors of one library."""

    def __init__(self, address: Callable[[Any], int]) -> None:
        self.address = address
        self.signatures: dict[tuple[Any, ...], Signature] = {}

    def learn(self, key: tuple[Any, ...], name: str) -> Signature:
        self.signatures[key] = signature_of(as_dtype(key[0], f"the dtype of {name}"), *key[1:])
        return self.signatures[key]

    def read(self, tensor: Any, name: str) -> Reading:
        raise NotImplementedError

    def fast_key(self, tensor: Any) -> FastKey:
        """The key of a fast path, unchecked. Tensors with equal keys read alike, but for the address."""
        raise NotImplementedError

    def fast_key_of(self, kind: type) -> Callable[[Any], FastKey]:
        """The quickest function that gives the fast key of one type of tensor."""
        return self.fast_key

    def allocator(self, shape: Sequence[int], dtype: DType, device: Device | None) -> Callable[[], Any]:
        """The quickest function that allocates a row-major tensor of this shape."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: DType, device: Device | None = None) -> Any:
        return self.allocator(shape, dtype, device)()

    def from_buffer(self, buffer: memoryview, shape: Sequence[int], dtype: DType) -> Any:
        """A row-major tensor on the CPU that shares the buffer's bytes."""
        raise NotImplementedError

    def zeros(self, shape: Sequence[int], dtype: DType) -> Any:
        """A tensor of zeros on the CPU that starts on a cache line, and is on huge pages if it is large."""
        size = prod(shape) * dtype.itemsize
        return (
            self.from_buffer(memory.aligned_bytes(size), shape, dtype) if size else self.empty(shape, dtype)
        )

    def reshape(self, tensor: Any, shape: tuple[int, ...], name: str) -> Any:
        """A view of the tensor in this shape if there is one, else a copy."""
        if is_diverted() and not self.can_view(tensor, shape):
            tensor = self.copy(tensor)
        return tensor.reshape(shape)

    def can_view(self, tensor: Any, shape: tuple[int, ...]) -> bool:
        raise NotImplementedError

    def owner(self, tensor: Any) -> object:
        """The object that keeps the tensor's present memory alive."""
        return tensor

    def null_address(self, tensor: Any) -> int:
        """The address that the tensor would report if its memory were freed."""
        return 0

    def address_getter(self, alias: Any) -> Callable[[], int]:
        return partial(self.address, alias)

    def copy(self, tensor: Any) -> Any:
        """A row-major copy of the tensor, made on the current stream or recorded in the current graph."""
        signature, slots = self.read(tensor, "the tensor")
        if signature.device is not None or not is_diverted():
            return self.clone(tensor)
        result = self.empty(slots[1 : 1 + signature.ndim] or (1,), signature.dtype).reshape(tensor.shape)
        provider().copy(result, tensor)
        return result

    def clone(self, tensor: Any) -> Any:
        raise NotImplementedError

    def alias(self, tensor: Any) -> Any:
        """A tensor on the same memory, with a shape and strides that no one else can change."""
        raise NotImplementedError

    def is_writable(self, tensor: Any) -> bool:
        return True

    def begin_write(self, tensor: Any) -> bool:
        """`is_writable` and `count_change` in one call."""
        return self.is_writable(tensor)


_DATA_FIELD = object.__basicsize__  # PyArrayObject's first; `array.ctypes.data` takes nine times as long
_word_at = ctypes.c_size_t.from_address


def _array_address(array: Any) -> int:
    return _word_at(id(array) + _DATA_FIELD).value


class _NumPy(Library):
    def __init__(self) -> None:
        import numpy

        super().__init__(_array_address)
        self.numpy: Any = numpy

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

    def fast_key(self, tensor: Any) -> FastKey:
        return (tensor.dtype, tensor.shape, tensor.strides), (_array_address(tensor),)

    def allocator(self, shape: Sequence[int], dtype: DType, device: Device | None) -> Callable[[], Any]:
        empty, ndarray, theirs = self.numpy.empty, self.numpy.ndarray, numpy_dtype(dtype)
        size, wrap = prod(shape) * dtype.itemsize, partial(ndarray, shape, theirs)

        def make_or_recycle() -> Any:
            recycler = memory.current_recycler.get()
            return empty(shape, theirs) if recycler is None else recycler.lend(size, wrap)

        return make_or_recycle

    def owner(self, tensor: Any) -> object:
        whole = tensor.base if isinstance(tensor.base, self.numpy.ndarray) else tensor
        return tensor if (owner := memory.owner_of(whole)) is whole else owner

    def from_buffer(self, buffer: memoryview, shape: Sequence[int], dtype: DType) -> Any:
        return self.numpy.frombuffer(buffer, numpy_dtype(dtype)).reshape(shape)

    def address_getter(self, alias: Any) -> Callable[[], int]:
        return _array_address(alias).__index__  # an array that has views cannot move

    def can_view(self, tensor: Any, shape: tuple[int, ...]) -> bool:
        return not tensor.size or self.numpy.may_share_memory(tensor, tensor.reshape(shape))

    def clone(self, tensor: Any) -> Any:
        return tensor.copy()

    def alias(self, tensor: Any) -> Any:
        return tensor.view(self.numpy.ndarray)

    def is_writable(self, tensor: Any) -> bool:
        return bool(tensor.flags.writeable)


class _Torch(Library):
    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]
        super().__init__(self.torch.Tensor.data_ptr)
        self._increment_versions = self.torch._C._increment_version
        self.makers: dict[tuple[DType, Device | None], Callable[..., Any]] = {}

    def dtype(self, dtype: DType) -> Any:
        if not hasattr(self.torch, dtype.name):
            raise TypeError(f"PyTorch {self.torch.__version__} has no {dtype}; install a newer one")
        return getattr(self.torch, dtype.name)

    def _gpu_of(self, tensor: Any, name: str) -> Device:
        if tensor.is_xpu:
            return Device("intel", tensor.get_device())
        if not tensor.is_cuda:
            raise ValueError(
                f"{name} is on device {tensor.device}; it should be on the CPU, or a CUDA, ROCm or XPU GPU"
            )
        return Device("amd" if self.torch.version.hip else "nvidia", tensor.get_device())

    def read(self, tensor: Any, name: str) -> Reading:
        device = None if tensor.is_cpu else self._gpu_of(tensor, name)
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
        key = (tensor.dtype, len(strides), has_unit_stride, device)
        return self.signatures.get(key) or self.learn(key, name), (address, *shape, *strides)

    def fast_key(self, tensor: Any) -> FastKey:
        address, offset = tensor.data_ptr(), tensor.storage_offset()
        is_plain = address != (offset and offset * tensor.itemsize) and not tensor.is_neg()
        where = is_plain and (tensor.is_cpu or tensor.device)
        is_watched = tensor.requires_grad and self.torch.is_grad_enabled()
        return (tensor.dtype, tensor.shape, tensor.stride(), where, is_watched), (address,)

    def fast_key_of(self, kind: type) -> Callable[[Any], FastKey]:
        """PyTorch's own types are read natively, unless a tensor has more to it than DLPack tells."""
        if kind in (self.torch.Tensor, self.torch.nn.Parameter):
            with suppress(RuntimeError):  # a bundle has no library for this machine, as its call will say
                return runtime.describer(
                    kind, self.fast_key, "requires_grad", "is_neg", self.torch._C._is_tracing
                )
        return self.fast_key

    def allocator(self, shape: Sequence[int], dtype: DType, device: Device | None) -> Callable[[], Any]:
        if (dtype, device) not in self.makers:
            spelled = "cpu" if device is None else device.torch_name
            # new_empty is the quickest public way to a tensor, and ignores the default device.
            seed = self.torch.empty(0, dtype=self.dtype(dtype), device=spelled)
            self.makers[dtype, device] = seed.new_empty
        new = self.makers[dtype, device]
        make = partial(new, *shape) if shape else partial(new, ())
        if device is not None:
            return self._quickest_on_gpu(make, tuple(map(int, shape)), dtype, device)
        if (size := prod(shape) * dtype.itemsize) < memory.MIN_RECYCLED_BYTES:
            return make

        def make_or_recycle() -> Any:
            recycler = memory.current_recycler.get()
            return (
                make()
                if recycler is None
                else self.from_buffer(recycler.lend(size, memoryview), shape, dtype)
            )

        return make_or_recycle

    def _quickest_on_gpu(
        self, make: Callable[[], Any], shape: tuple[int, ...], dtype: DType, device: Device
    ) -> Callable[[], Any]:
        """What torch.compile's code allocates with takes half the time, but serves only the current GPU."""
        try:
            native, kind, ordinal = self.torch._C, device.torch_type, device.ordinal
            empty = getattr(native._dynamo.guards, f"_empty_strided_{kind}")
            current = getattr(native, f"_{kind}_getDevice")
        except AttributeError:
            return make
        quick = partial(empty, shape, dlpack.row_major_strides(shape), self.dtype(dtype))
        if 0 in shape:  # PyTorch would give it other strides
            return make
        if getattr(self.torch, kind).device_count() == 1:
            return quick
        return lambda: quick() if current() == ordinal else make()

    def from_buffer(self, buffer: memoryview, shape: Sequence[int], dtype: DType) -> Any:
        return self.torch.frombuffer(buffer, dtype=self.dtype(dtype)).view(shape)

    def address_getter(self, alias: Any) -> Callable[[], int]:
        return self.address.__get__(alias)  # type: ignore[no-any-return]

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

    def begin_write(self, tensor: Any) -> bool:
        self._increment_versions((tensor,))  # it passes over tensors that were made in inference mode
        return True


# By each type of tensor that `adopt` has met. DLPack tensors become NumPy views or GPU arrays first.
libraries: dict[type, Library] = {}
fast_keys: dict[type, Callable[[Any], FastKey]] = {}
# For each type that is made of tensors, such as QuantizedTensor, the function that lists them.
tensors_in: dict[type, Callable[[Any], Sequence[Any]]] = {}

numpy_library = cache(_NumPy)


@cache
def key_reader() -> Callable[..., FastKey]:
    """`read(first, *values, more_values)`, which gives the fast key of all the values, after `first`.

    It raises KeyError for a type that is not in `fast_keys`.
    """
    return runtime.key_reader(fast_keys, NoneType, int, str, object)


@cache
def torch_library() -> Library:
    import torch  # noqa: F401

    if runtime.is_loaded():
        threads.refresh_pool()
    return _Torch()


def expected_tensor() -> str:
    """The tensors that `adopt` takes, in the words of an error message."""
    return "a PyTorch tensor" if provider().takes_only_torch else "a PyTorch, NumPy or DLPack tensor"


def adopt(tensor: Any, name: str) -> tuple[Any, Library]:
    """Return a tensor, or for a DLPack tensor a view of it, and the library that reads the result."""
    kind = type(tensor)
    if kind not in libraries:
        if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
            libraries[kind] = torch_library()
        elif provider().takes_only_torch or not hasattr(tensor, "__dlpack__"):
            raise TypeError(f"{name} is a {kind.__name__}; it should be {expected_tensor()}")
        elif not is_numpy(tensor):
            return adopt(_borrow(tensor, name), name)
        elif hasattr(tensor, "mask"):
            raise TypeError(f"{name} is a masked array; it should be a plain one, such as {name}.filled()")
        else:
            libraries[kind] = numpy_library()
        fast_keys[kind] = libraries[kind].fast_key_of(kind)
    return tensor, libraries[kind]


def _borrow(tensor: Any, name: str) -> Any:
    if device := dlpack.gpu_of(tensor, name):
        return provider().borrow(tensor, name, device)
    borrowed = dlpack.borrow(tensor, name, None)
    return dlpack.as_unsigned(borrowed).view(numpy_dtype(borrowed.dtype))


def like(original: Any, result: Any) -> Any:
    """Convert a result to the library of `original`, if that is a DLPack tensor with an array namespace."""
    if type(original) in libraries or not hasattr(original, "__array_namespace__") or is_numpy(original):
        return result
    namespace = original.__array_namespace__()
    if not is_numpy(result):
        return namespace.from_dlpack(result)
    prepare_host_work(f"handing a result to the library of {type(original).__name__}")  # which may copy it
    return namespace.asarray(result)


def region_of(name: str, signature: Signature, slots: Sequence[int], is_written: bool) -> Region:
    """The memory of the tensor whose slots `slots` starts with."""
    ndim = signature.ndim
    shape, strides = tuple(slots[1 : 1 + ndim]), tuple(slots[1 + ndim : 1 + 2 * ndim])
    return Region(name, slots[0], signature.dtype, shape, strides, is_written, device=signature.device)


def adopt_region(tensor: Any, name: str, is_written: bool) -> tuple[Any, Region]:
    """Return a tensor as `adopt` does, and its memory."""
    tensor, library = adopt(tensor, name)
    return tensor, region_of(name, *library.read(tensor, name), is_written)


def is_writable(tensor: Any) -> bool:
    """Whether a tensor that `adopt` returned may be written to."""
    return libraries[type(tensor)].is_writable(tensor)


def plain_tensors(nest: Any) -> list[Any]:
    """List the tensors in nested tuples and lists, taking apart the types in `tensors_in`."""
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
    """The objects that keep the memory of the tensors in `nest` alive."""
    return [
        libraries[type(each)].owner(each) if type(each) in libraries else each for each in plain_tensors(nest)
    ]


def versioned(tensors: Iterable[Any]) -> list[Any]:
    """The tensors that have a version counter: PyTorch's, unless they were made in inference mode."""
    return [each for each in tensors if hasattr(each, "is_inference") and not each.is_inference()]


def count_changes(tensors: Sequence[Any]) -> None:
    """`count_change` for what `versioned` gave, in one call."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def count_change(tensor: Any) -> None:
    """Moves a PyTorch tensor's version counter, as in-place operators do. Autograd and caches watch it."""
    if hasattr(tensor, "is_inference") and not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
