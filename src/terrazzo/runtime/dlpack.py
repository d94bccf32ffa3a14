"""Any DLPack tensor as a NumPy view. NumPy's own importer refuses bfloat16 and FP8."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm
_READ_ONLY, _IS_COPY = 1, 2
# By DLPack's type code and width in bits.
_DTYPES: dict[tuple[int, int], Any] = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): ml_dtypes.bfloat16,
    (6, 8): np.bool_,
    (10, 8): ml_dtypes.float8_e4m3fn,
    (11, 8): ml_dtypes.float8_e4m3fnuz,
    (12, 8): ml_dtypes.float8_e5m2,
    (14, 8): ml_dtypes.float8_e8m0fnu,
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


class _Borrowed:
    """Holds the capsule unconsumed, so that its own destructor hands the memory back."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def _export(source: Any, name: str) -> object:
    try:
        try:
            return source.__dlpack__(max_version=(1, 1))
        except TypeError:  # a producer from before DLPack 1.0
            return source.__dlpack__()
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


def as_numpy(source: Any, name: str) -> np.ndarray[Any, Any]:
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise ValueError(f"{name} is on DLPack device {source.__dlpack_device__()}; it should be on the CPU")
    capsule = _export(source, name)
    tensor, flags = _open(capsule, name)
    if tensor.device[0] not in _HOST_DEVICES:
        raise ValueError(f"{name} is on DLPack device {tuple(tensor.device)}; it should be on the CPU")
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _DTYPES:
        raise TypeError(
            f"{name} has DLPack type code {tensor.code} of {tensor.bits} bits, which is not supported"
        )
    dtype, axes = np.dtype(_DTYPES[tensor.code, tensor.bits]), range(tensor.ndim)
    shape = tuple(tensor.shape[axis] for axis in axes)
    if 0 in shape:  # it may have no address, which NumPy refuses
        return np.empty(shape, dtype)
    if not tensor.data:
        raise ValueError(f"{name} has no memory; it should be a dense tensor on the CPU")
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, bool(flags & (_READ_ONLY | _IS_COPY))),
        "typestr": f"=u{dtype.itemsize}",
        "shape": shape,
        "strides": tuple(tensor.strides[axis] * dtype.itemsize for axis in axes) if tensor.strides else None,
    }
    array: np.ndarray[Any, Any] = np.asarray(_Borrowed(capsule, interface)).view(dtype)
    return array
