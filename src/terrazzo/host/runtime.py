"""Loads the native runtime, and calls it. native/runtime.h declares its functions.

The library is the one that a bundle hands over; else the one that was built into the package, if it matches
the C sources; else one that is compiled on first use and kept in the cache.
"""

import ctypes
import math
import os
import platform
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import c_char_p, c_int32, c_uint64, c_void_p, py_object
from functools import cache
from typing import Any, TypeVar

from terrazzo.host.abi import error_of
from terrazzo.interrupts import safe_contextmanager

_T = TypeVar("_T")
_SMALLEST_NORMAL = math.ldexp(1.0, -1022)
# In the order of tzrt_python_api in native/fastcall.c.
_PYTHON_API = (
    *("PyBytes_AsString", "PyLong_AsVoidPtr", "PyLong_FromLong", "PyErr_Occurred", "PyErr_BadArgument"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromVoidPtr", "PyTuple_New", "PyTuple_SetItem"),
    *("PyBytes_FromStringAndSize", "PyTuple_GetItem", "PyTuple_Size", "PyList_New", "PyList_Append"),
    *("PyList_AsTuple", "PyObject_Type", "PyObject_GetItem", "PyObject_GetAttr", "PyObject_Vectorcall"),
    *("PyObject_IsTrue", "PyCFunction_GetFunction", "PyCFunction_GetSelf", "PyErr_Clear", "Py_IncRef"),
    *("Py_DecRef", "PyFloat_AsDouble", "PyCFunction_Type", "PyFloat_Type"),
)
_FASTCALL, _DESCRIBE, _READ_KEYS = range(3)  # its built-ins

# Only the first counts, so threads that load at once need no lock, which a fork could catch held.
_libraries: list[ctypes.CDLL] = []
# Each loaded program's name, by the address of its entry, for profiles.
program_names: dict[int, str] = {}


def use_library(load: Callable[[], ctypes.CDLL]) -> None:
    """Take the runtime from the library that `load` returns on first use, as a bundle does from its own."""
    global _load
    _load = load


def is_loaded() -> bool:
    return bool(_libraries)


def library() -> ctypes.CDLL:
    """Return the runtime's shared library, which is loaded or built on the first call."""
    if not _libraries:
        _libraries.append(_load())
    return _libraries[0]


def _load_own() -> ctypes.CDLL:
    from terrazzo.host import build, cache

    prebuilt = build.prebuilt_path()
    with suppress(OSError):
        return ctypes.CDLL(str(prebuilt))
    key = cache.key_of(prebuilt.name, platform.libc_ver())  # machines may share a cache
    if (image := cache.read("runtime", key)) is None:
        cache.write("runtime", key, image := build.compile_library())
    with suppress(AttributeError, OSError):  # it needs Linux, with /proc
        return ctypes.CDLL(file_in_memory("terrazzo-runtime", image))
    with tempfile.NamedTemporaryFile(prefix="terrazzo-", suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)


_load: Callable[[], ctypes.CDLL] = _load_own


def file_in_memory(name: str, contents: bytes) -> str:
    """Return the path of a file that no other process can change, and that needs no executable folder.

    The file stays open, since the dynamic loader knows a library by its path.
    """
    descriptor = os.memfd_create(name)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(contents)
    return f"/proc/self/fd/{descriptor}"


@cache
def address_of(name: str) -> int:
    """Return the address of the runtime's function or variable `tzrt_<name>`."""
    return ctypes.addressof(ctypes.c_char.in_dll(library(), f"tzrt_{name}"))


class Functions:
    """Functions of the runtime, each declared as `name=(result type, *parameter types)`.

    They are bound on first use, so declaring them loads nothing. A call releases the GIL.
    """

    def __init__(self, **signatures: tuple[Any, ...]) -> None:
        self._signatures = signatures

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(name)
        function = vars(self)[name] = ctypes.CFUNCTYPE(*self._signatures[name])(address_of(name))
        return function


_api = Functions(
    error=(c_char_p,),
    run_on_cpu=(c_int32, c_void_p, c_char_p),
    swap_float_mode=(c_uint64, c_uint64),
    fastcall_method=(c_void_p, c_void_p, c_int32),
)


def last_message() -> bytes:
    """Return why this thread's latest call of the runtime failed."""
    message: bytes = _api.error()
    return message


def last_error(status: int) -> Exception:
    """Return the exception for this thread's latest call of the runtime, which failed with `status`."""
    return error_of(status, last_message())


def run_on_cpu(entry: int, slots: bytes) -> None:
    """Run a compiled program on this thread and the pool, and raise its failure."""
    if status := _api.run_on_cpu(entry, slots):
        raise last_error(status)


@cache
def _built_in_maker(number: int) -> Callable[[object], Callable[..., Any]]:
    functions = [ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _PYTHON_API]
    method = _api.fastcall_method((c_void_p * len(functions))(*functions), number)
    new = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda held: new(method, py_object(held), None)


def fastcall(
    entry: int, slots: bytes, address_slots: Sequence[int], runner: str = "run_on_cpu"
) -> Callable[..., int]:
    """Return a CPython built-in, `call(addresses) -> status`, that repeats a call with other addresses.

    The built-in copies `slots`, puts each address in the slot that `address_slots` names, releases the GIL,
    and passes `entry` and the slots to the runtime's function `runner`. The first addresses may also be
    arguments of their own, before the tuple.
    """
    counts = len(slots) // 8, len(address_slots)
    if not all(0 <= slot < counts[0] for slot in address_slots):
        raise ValueError(f"address_slots is {address_slots}; there are only {counts[0]} slots")
    words = *counts, *address_slots, address_of(runner), entry
    return _built_in_maker(_FASTCALL)(struct.pack(f"={len(words)}Q", *words) + slots)


def describer(
    kind: type, otherwise: Callable[[Any], _T], attribute: str, method: str, function: Callable[[], bool]
) -> Callable[[Any], _T]:
    """Return a built-in that gives the fast key of such tensors, through DLPack's C interface.

    It leaves a tensor to `otherwise` if its `attribute`, its `method()` or `function()` is true, if DLPack
    cannot read it, or if it may have no memory. For a type without that interface, return `otherwise`.
    """
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)).__class__.__name__ != "PyCapsule":
        return otherwise
    open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = open_capsule(capsule, b"dlpack_exchange_api")
    major, read = struct.unpack("=I36xQ", ctypes.string_at(table, 48))
    held = struct.pack("=Q", table), otherwise, sys.intern(attribute), getattr(kind, method), function
    return _built_in_maker(_DESCRIBE)(held) if major == 1 and read else otherwise


def key_reader(readers: Mapping[type, Callable[[Any], _T]], *plain: type) -> Callable[..., _T]:
    """Return a built-in, `read(first, *values, more_values)`, that gives `((first, *keys), addresses)`.

    A value of a `plain` type is its own key, and a float's is its bits. Any other's type has a reader, which
    gives `(key, addresses)`.
    """
    return _built_in_maker(_READ_KEYS)((readers, *plain))


@safe_contextmanager
def default_float_mode() -> Iterator[None]:
    """Keep a caller's flush-to-zero away from the compiler, which would lose subnormal constants."""
    if _SMALLEST_NORMAL / 2 > 0:
        yield
        return
    saved = _api.swap_float_mode(c_uint64.from_address(address_of("default_float_mode")))
    try:
        yield
    finally:
        _api.swap_float_mode(saved)


def immortal(owner: _T) -> _T:
    """Return `owner`, and never free it: native code may still be using it when Python exits."""
    ctypes.pythonapi.Py_IncRef(py_object(owner))
    return owner
