"""AITER's enums."""

from enum import IntEnum, StrEnum
from typing import Any, TypeVar

from terrazzo.compat.adapters import one_of

_Enum = TypeVar("_Enum", bound=IntEnum)


class QuantType(IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


class ActivationType(IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3
    Relu2 = 100  # newer than the AITER that this follows, so its number is Terrazzo's own


class MxScaleRoundMode(IntEnum):
    RoundDown = 0
    RoundUp = 1
    Even = 2
    Ceil = 3


class GateMode(StrEnum):
    SEPARATED = "separated"
    MOCK_GATE_ONLY = "mock_gate_only"
    GATE_ONLY = "gate_only"
    INTERLEAVE = "interleave"


quant_remap = {QuantType.per_128x128: QuantType.per_1x128}


def look_up(table: dict[_Enum, Any], given: Any, name: str) -> Any:
    """Look up a member of one of these enums, of AITER's own, or its number."""
    return table[one_of(given if isinstance(given, int) else getattr(given, "value", given), name, table)]
