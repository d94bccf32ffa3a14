"""Reads and writes DLPack capsules. NumPy's own importer refuses bfloat16, FP8 and GPUs."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DTYPES, DType
from terrazzo.host.devices import Device, Vendor
from terrazzo.host.regions import Region

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm
GPU_DEVICES: dict[Vendor, int] = {"nvidia": 2, "amd": 10}
_CUDA_MANAGED = 13
_VENDORS: dict[int, Vendor] = {kind: vendor for vendor, kind in GPU_DEVICES.items()} | {
    _CUDA_MANAGED: "nvidia"
}
_READ_ONLY, _IS_COPY = 1, 2
# By DLPack's type code and width in bits.
_DTYPES: dict[tuple[int, int], str] = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (14, 8): "float8_e8m0fnu",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Memory(NamedTuple):
    """A tensor on any device. The address is good for as long as the owner lives."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    is_writable: bool
    owner: object


def _capsule_of(source: Any, name: str, options: dict[str, int]) -> object:
    try:
        try:
            return source.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # a producer from before DLPack 1.0
            return source.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error


def _open(capsule: object, name: str) -> tuple[_Tensor, int]:
    """The capsule's tensor and flags."""
    if _is_capsule(capsule, b"dltensor"):
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    if _is_capsule(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if versioned.version[0] == 1:
            return versioned.tensor, versioned.flags
    raise ValueError(f"{name} gave {capsule!r:.80}; it should give an unused capsule of DLPack 0 or 1")


def gpu_of(source: Any, name: str) -> Device | None:
    """The GPU that a DLPack tensor reports, or None for the CPU."""
    return _device_of(source.__dlpack_device__(), name) if hasattr(source, "__dlpack_device__") else None


def _device_of(pair: Sequence[int], name: str) -> Device | None:
    kind, ordinal = pair
    if kind not in _HOST_DEVICES and kind not in _VENDORS:
        raise ValueError(
            f"{name} is on DLPack device {tuple(pair)}; it should be on the CPU, or a CUDA or ROCm GPU"
        )
    return Device(_VENDORS[kind], int(ordinal)) if kind in _VENDORS else None


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_row_major(shape: tuple[int, ...], strides: Sequence[int]) -> bool:
    steps = zip(shape, strides, row_major_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in steps)


def borrow(source: Any, name: str, device: Device | None, **options: int) -> Memory:
    """Read a DLPack tensor. Its capsule stays unconsumed, so that its own destructor frees the memory."""
    capsule = _capsule_of(source, name, options)
    tensor, flags = _open(capsule, name)
    if _device_of(tensor.device, name) != device:
        raise ValueError(
            f"{name} is on DLPack device {tuple(tensor.device)}; it should be on {device or 'the CPU'}, "
            "as its __dlpack_device__ says"
        )
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _DTYPES:
        raise TypeError(
            f"{name} has DLPack type code {tensor.code} of {tensor.bits} bits, which is not supported"
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if not tensor.data and 0 not in shape:
        raise ValueError(f"{name} has no memory; it should be a dense tensor")
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    dtype, is_writable = DTYPES[_DTYPES[tensor.code, tensor.bits]], not flags & (_READ_ONLY | _IS_COPY)
    return Memory(tensor.data + tensor.byte_offset, dtype, shape, strides, is_writable, capsule)


def as_unsigned(memory: Memory) -> Any:
    """A NumPy view of the elements' bits, which keeps the memory's owner."""
    address, dtype, shape, strides, is_writable, owner = memory
    return Region("a DLPack tensor", address, dtype, shape, strides, is_writable).as_unsigned(owner)


def export(memory: Memory, device: tuple[int, int], max_version: Any) -> object:
    """Make a capsule. NumPy builds it without touching the memory; its device and type are then corrected."""
    capsule = as_unsigned(memory).__dlpack__(**({"max_version": max_version} if max_version else {}))
    tensor, _ = _open(capsule, "the result")
    tensor.device[:] = device
    tensor.code = next(code for (code, _), name in _DTYPES.items() if name == memory.dtype.name)
    if 0 in memory.shape:
        tensor.data = 0
    return capsule
