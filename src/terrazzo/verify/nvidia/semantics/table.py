"""The table from opcodes to their semantics. The longest dotted prefix of an opcode names its entry."""

import functools
from collections.abc import Callable
from typing import TypeVar

from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.syntax import BITS, is_float

Semantics = Callable[[Operands], None]
_Semantics = TypeVar("_Semantics", bound=Semantics)

SEMANTICS: dict[tuple[str, bool], Semantics] = {}  # By name, and by whether the last type is a float.

SIGNED, UNSIGNED, UNTYPED = "s16 s32 s64", "u16 u32 u64", "b16 b32 b64"
INTEGERS = f"{SIGNED} {UNSIGNED}"


def instruction(names: str, floats: bool | None = None) -> Callable[[_Semantics], _Semantics]:
    """Registers the semantics of some names: for floats, for the other types, or by default for both."""

    def register(semantics: _Semantics) -> _Semantics:
        for name in names.split():
            for key in (False, True) if floats is None else (floats,):
                assert (name, key) not in SEMANTICS, name
                SEMANTICS[name, key] = semantics
        return semantics

    return register


@functools.lru_cache(maxsize=4096)
def semantics_of(opcode: str) -> tuple[str, Semantics | None]:
    parts = opcode.split(".")
    has_floats = is_float(next((part for part in reversed(parts) if part in BITS), ""))
    for count in range(min(len(parts), 8), 0, -1):
        if semantics := SEMANTICS.get((name := ".".join(parts[:count]), has_floats)):
            return name, semantics
    return opcode, None
