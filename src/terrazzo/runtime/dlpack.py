"""Any DLPack tensor as a NumPy view. NumPy's own importer refuses bfloat16 and FP8."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm
_READ_ONLY, _IS_COPY = 1, 2
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_EXTRA_DTYPES = {4: ml_dtypes.bfloat16, 10: ml_dtypes.float8_e4m3fn, 12: ml_dtypes.float8_e5m2}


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


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Borrowed:
    """Holds the capsule unconsumed, so that its own destructor hands the memory back."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def as_numpy(source: Any, name: str) -> np.ndarray[Any, Any]:
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise ValueError(f"{name} is on DLPack device {source.__dlpack_device__()}; it should be on the CPU")
    try:
        capsule = source.__dlpack__(max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = source.__dlpack__()
    kind = _capsule_name(capsule)
    address, flags = _capsule_pointer(capsule, kind), 0
    if kind == b"dltensor":
        tensor = _Tensor.from_address(address)
    elif kind == b"dltensor_versioned" and _Versioned.from_address(address).version[0] == 1:
        tensor, flags = _Versioned.from_address(address).tensor, _Versioned.from_address(address).flags
    else:
        raise ValueError(f"{name} gave a used DLPack capsule, or one of an unknown version")
    if tensor.device[0] not in _HOST_DEVICES:
        raise ValueError(f"{name} is on DLPack device {tuple(tensor.device)}; it should be on the CPU")
    if tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64) or tensor.code not in _KINDS | _EXTRA_DTYPES:
        raise TypeError(
            f"{name} has DLPack type code {tensor.code} of {tensor.bits} bits, which is not supported"
        )
    itemsize, axes = tensor.bits // 8, range(tensor.ndim)
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, bool(flags & (_READ_ONLY | _IS_COPY))),
        "typestr": f"={_KINDS.get(tensor.code, 'u')}{itemsize}",
        "shape": tuple(tensor.shape[axis] for axis in axes),
        "strides": tuple(tensor.strides[axis] * itemsize for axis in axes) if tensor.strides else None,
    }
    array = np.asarray(_Borrowed(capsule, interface))
    return array.view(_EXTRA_DTYPES[tensor.code]) if tensor.code in _EXTRA_DTYPES else array
