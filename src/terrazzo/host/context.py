"""The context in which Python calls a program."""

import ctypes
import json
import sys
from math import prod
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DTYPES
from terrazzo.host import threads
from terrazzo.host.runtime import services
from terrazzo.host.scopes import PLAIN, current_scope, is_diverted, observers
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ir.spec import ERRORS
from terrazzo.targets.cpu import abi


def shown_value(address: int, dtype_name: str, shape: list[int], format_spec: str) -> str:
    dtype = DTYPES[dtype_name]
    data = ctypes.string_at(address, prod(shape) * dtype.itemsize)
    values = np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)
    if dtype.is_float and dtype.bits < 32:
        values = values.astype(np.float32)
    if format_spec:
        formatter: Any = {"all": lambda value: format(value.item(), format_spec)}
        return np.array2string(values, formatter=formatter)
    return str(values)


def _print(context: int, template: bytes, addresses: "ctypes._Pointer[ctypes.c_void_p]") -> None:
    fields = iter(range(sys.maxsize))
    parts = json.loads(template)
    text = "".join(
        part if isinstance(part, str) else shown_value(addresses[next(fields)], *part) for part in parts
    )
    print(text, end="", flush=True)


_PRINT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))(_print)


class HostContext(ctypes.Structure):
    """%host in host.ll. It serves one call at a time."""

    _fields_ = (("public", abi.Context), ("pool", ctypes.c_void_p), ("arena", ctypes.c_int64 * 4))

    def __init__(self) -> None:
        super().__init__()
        for name in ("parallel_for", "workers", "allocate", "release"):
            setattr(self.public, name, services()[name])
        self.public.print = ctypes.cast(_PRINT, ctypes.c_void_p)
        self.pool = ctypes.addressof(threads.current_pool)
        self.address = ctypes.addressof(self)

    def error(self, status: int) -> Exception:
        return ERRORS[status - 1](self.public.message.decode(errors="replace"))


# Taking one and putting it back are atomic, so any number of threads may call programs at once.
idle_contexts: list[HostContext] = []
_scope = current_scope.get


def call_in_context(program: Any, arguments: tuple[object, ...], tensors: object = None) -> None:
    """Calls `program(context, *arguments)`, and raises what its status says.

    On a stream or in a graph, `program` is a repeat, and `tensors` are what its addresses point to.
    """
    if (observers or _scope() is not PLAIN) and is_diverted():
        program.__self__.divert(arguments, tensors)
        return
    try:
        context = idle_contexts.pop()
    except IndexError:
        context = HostContext()
    try:
        status = program(context.address, *arguments)
        if status:
            raise context.error(status)
    finally:
        idle_contexts.append(context)
