"""The semantics of each instruction. Importing a module fills in its part of the table."""

from terrazzo.verify.amd.emulator.semantics import (  # noqa: F401
    atomics,
    comparisons,
    control,
    conversions,
    crosslane,
    floats,
    integers,
    matrix,
    memory,
    tensor_dma,
)
from terrazzo.verify.amd.emulator.semantics.table import SEMANTICS

__all__ = ["SEMANTICS"]
