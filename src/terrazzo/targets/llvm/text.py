"""How types and constants are spelled in LLVM's assembly language."""

import struct
from typing import Any

from terrazzo.formats.dtypes import DType, float32, float64
from terrazzo.ir.types import Type

_FLOATS = {float32: "float", float64: "double"}


def element_text(dtype: DType) -> str:
    """Narrow floats are carried as integers, so that LLVM never converts them behind our back."""
    return _FLOATS.get(dtype) or f"i{dtype.bits}"


def shaped_text(type: Type, element: str) -> str:
    return f"<{type.size} x {element}>" if type.shape else element


def type_text(type: Type) -> str:
    return "ptr" if type.is_pointer else shaped_text(type, element_text(type.dtype))


def memory_text(dtype: DType) -> str:
    return "i8" if dtype.bits == 1 else element_text(dtype)


def overload_suffix(type: Type) -> str:
    """Return the part of an intrinsic's name that gives its type."""
    return f"{f'v{type.size}' if type.shape else ''}{'f' if type.dtype in _FLOATS else 'i'}{type.dtype.bits}"


def constant_text(value: Any, type: Type) -> str:
    element = element_text(type.dtype)
    if isinstance(value, tuple):
        return f"<{', '.join(f'{element} {constant_text(each, Type(type.dtype))}' for each in value)}>"
    text = f"0x{struct.pack('>d', value).hex()}" if type.dtype.is_float else str(int(value))
    return f"splat ({element} {text})" if type.shape else text


def string_text(text: str) -> str:
    """Spell the type and contents of a C string."""
    data = text.encode(errors="replace") + b"\0"
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data
    )
    return f'[{len(data)} x i8] c"{escaped}"'
