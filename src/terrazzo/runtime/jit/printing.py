"""The Python side of `tz.print`: formats the values that compiled code hands to the native runtime."""

import ctypes
import json
from collections.abc import Sequence
from itertools import count
from math import prod
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DTYPES, DType
from terrazzo.host import runtime
from terrazzo.host.tensors import numpy_dtype

_Printer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))


def stored_array(address: int, dtype: DType, shape: Sequence[int]) -> Any:
    """Return a read-only copy of the row-major array that is stored at `address`."""
    data = ctypes.string_at(address, prod(shape) * dtype.itemsize)
    return np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)


def shown_value(address: int, dtype_name: str, shape: list[int], format_spec: str) -> str:
    """Return the text of the scalar or array that is stored at `address`."""
    dtype = DTYPES[dtype_name]
    values = stored_array(address, dtype, shape)
    if dtype.is_float and dtype.bits < 32:
        values = values.astype(np.float32)
    if format_spec:
        formatter: Any = {"all": lambda value: format(value.item(), format_spec)}
        return np.array2string(values, formatter=formatter)
    return str(values)


def shown_text(parts: Sequence[Any], addresses: Any) -> str:
    """Return the text of a `print` operation, given the address of each of its values."""
    fields = count()
    return "".join(
        part if isinstance(part, str) else shown_value(addresses[next(fields)], *part) for part in parts
    )


def _print(template: bytes, addresses: "ctypes._Pointer[ctypes.c_void_p]") -> None:
    print(shown_text(json.loads(template), addresses), end="", flush=True)


def install() -> None:
    """Make the runtime print through Python's `sys.stdout`."""
    printer = ctypes.cast(runtime.immortal(_Printer(_print)), ctypes.c_void_p)
    ctypes.c_void_p.from_address(runtime.address_of("printer")).value = printer.value
