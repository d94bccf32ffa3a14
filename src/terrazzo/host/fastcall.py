"""Repeats a call with other addresses, through a compiled CPython built-in, which is quicker than ctypes."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache

from terrazzo.runtime.jit import loader
from terrazzo.targets.cpu.host import host_paths

_METH_FASTCALL = 0x80

# `call` is a bytes object of 64-bit words: the entry, the size of the slots, the slots' offset in it, and the
# slot of each address. The arguments are the context, then the addresses. All of the API is the stable ABI's.
_BUILT_IN = """
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

define ptr @terrazzo_repeat(ptr %call, ptr %arguments, i64 %count) {
entry:
  %words = call ptr @PyBytes_AsString(ptr %call)
  %header = load {ptr, i64, i64}, ptr %words, align 1
  %program = extractvalue {ptr, i64, i64} %header, 0
  %size = extractvalue {ptr, i64, i64} %header, 1
  %offset = extractvalue {ptr, i64, i64} %header, 2
  %template = getelementptr i8, ptr %words, i64 %offset
  %slots = alloca i8, i64 %size, align 8
  call void @llvm.memcpy.p0.p0.i64(ptr %slots, ptr %template, i64 %size, i1 false)
  br label %next
next:
  %number = phi i64 [1, %entry], [%following, %patch]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %patch, label %run
patch:
  %object.at = getelementptr ptr, ptr %arguments, i64 %number
  %object = load ptr, ptr %object.at
  %address = call ptr @PyLong_AsVoidPtr(ptr %object)
  %word = add i64 %number, 2
  %place.at = getelementptr i64, ptr %words, i64 %word
  %place = load i64, ptr %place.at, align 1
  %slot = getelementptr i64, ptr %slots, i64 %place
  store ptr %address, ptr %slot
  %following = add i64 %number, 1
  br label %next
run:
  %first = load ptr, ptr %arguments
  %context = call ptr @PyLong_AsVoidPtr(ptr %first)
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %program(ptr %context, ptr %slots)
  call void @PyEval_RestoreThread(ptr %thread)
  %wide = sext i32 %status to i64
  %result = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %result
}"""


class _Method(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_built_in = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@cache
def _method() -> int:
    _, (function,) = loader.build(_BUILT_IN, host_paths()["generic"].machine, ["terrazzo_repeat"])
    return ctypes.addressof(loader.immortal(_Method(b"repeat", function, _METH_FASTCALL, None)))


class _Call(bytes):
    """The built-in's `__self__`, through which a stream or a graph takes the call over."""

    divert: Callable[..., None]


def repeater(
    entry: int, slots: bytes, address_slots: Sequence[int], divert: Callable[..., None]
) -> Callable[..., int]:
    """`repeat(context, *addresses)` runs the program, and gives its status."""
    words = (entry, len(slots), 8 * (3 + len(address_slots)), *address_slots)
    call = _Call(struct.pack(f"={len(words)}Q", *words) + slots)
    call.divert = divert
    repeat: Callable[..., int] = _new_built_in(_method(), call, None)
    return repeat
