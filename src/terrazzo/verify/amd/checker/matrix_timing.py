"""How long matrix instructions keep their registers busy.

The passes and cycles are from LLVM's SISchedule.td, and the distances from its GCNHazardRecognizer.
"""

import functools
import re
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects

__all__ = [
    "accumulator",
    "factors",
    "mfma_passes",
    "mfma_to_accumulator",
    "mfma_to_factor",
    "mfma_to_overwritten_accumulator",
    "mfma_to_use",
    "wmma_to_valu",
]

# The first pattern that matches the opcode gives the passes, of 4 cycles each.
_MFMA_PASSES = (
    ("f64_4x4x", 4),
    ("f64_16x16x", 8),
    ("_4x4x", 2),
    ("smfmac_.32_16x16x", 4),
    ("smfmac_.32_32x32x", 8),
    ("16x16x[14]_", 8),
    ("16x16x", 4),
    ("32x32x4_xf32", 8),
    ("32x32x[124]_", 16),
    ("32x32x", 8),
)
_FIRST_NARROW_FORMAT = 2  # Of f8f6f4's codes; an 8-bit operand doubles the passes.

# The first pattern that matches gives the VALU instructions that can issue while the WMMA runs.
_WMMA_SLOTS = (
    ("16x16x4_f32", 0),
    ("swmmac.*_iu", 4),
    ("swmmac", 2),
    ("_iu", 8),
    ("16x16x64_[fb][pf]8", 1),
    ("", 4),
)


class _Mfma(NamedTuple):
    passes: int
    unit: str  # "xdl", or "single" or "double" for inputs of those precisions.


@functools.cache
def _lookup(table: tuple[tuple[str, int], ...], opcode: str) -> int:
    return next(value for pattern, value in table if re.search(pattern, opcode))


@functools.lru_cache(maxsize=1 << 14)
def _mfma(effects: Effects, chip: str) -> _Mfma:
    opcode, modifiers = effects.instruction.opcode, effects.instruction.modifiers
    passes = _lookup(_MFMA_PASSES, opcode)
    if opcode.endswith("f8f6f4"):
        wide = any(modifiers.get(name, 0) in range(_FIRST_NARROW_FORMAT) for name in ("cbsz", "blgp"))
        return _Mfma(passes << wide, "xdl")
    if opcode.endswith("_f64"):
        return _Mfma(16 if passes == 8 and chip == "gfx950" else passes, "double")
    return _Mfma(passes, "single" if opcode.endswith("_f32") else "xdl")


def mfma_passes(effects: Effects, chip: str) -> int:
    """The wait states for which an MFMA keeps the next MFMA from issuing."""
    return _mfma(effects, chip).passes


def _is_sparse(effects: Effects) -> bool:
    return bool(effects.kind & kinds.ACCUMULATES)


def accumulator(effects: Effects) -> int:
    return effects.operands[0 if _is_sparse(effects) else 3]


def factors(effects: Effects) -> int:
    """The registers of a matrix instruction's A and B, with their scales or sparsity index."""
    _, a, b, third, *scales = effects.operands
    return a | b | (third if _is_sparse(effects) else 0) | (scales[0] | scales[1] if len(scales) > 1 else 0)


def mfma_to_factor(first: Effects, second: Effects, chip: str) -> int:
    passes, unit = _mfma(first, chip)
    if unit == "xdl":
        return passes + 3 + (chip == "gfx950" and passes > 2)
    return passes + (3 if unit == "double" and passes > 4 else 2)


def mfma_to_use(first: Effects, second: Effects, chip: str) -> int:
    passes, unit = _mfma(first, chip)
    if unit == "double" and not first.writes & second.named:
        return 6 if passes == 4 else 11
    if unit == "double" and second.kind & kinds.MEMORY:
        return 9 if passes == 4 else 18
    return mfma_to_factor(first, second, chip)


def mfma_to_accumulator(first: Effects, second: Effects, chip: str) -> int:
    (passes, unit), reader = _mfma(first, chip), _mfma(second, chip)
    if first.writes == accumulator(second) and passes == reader.passes:  # Forwarded inside the unit.
        return 2 if passes == 2 else 4 if (passes, unit, reader.unit) == (4, "double", "double") else 0
    if unit == "xdl":
        return passes + 1 + (chip == "gfx950" and (passes > 2 or reader.unit == "xdl"))
    return 0 if reader.unit == "xdl" else passes + (unit == "double" and passes > 4)


def mfma_to_overwritten_accumulator(first: Effects, second: Effects, chip: str) -> int:
    passes, unit = _mfma(first, chip)
    return passes - 1 if unit == "xdl" else 0


def wmma_to_valu(first: Effects, second: Effects, chip: str) -> int:
    """The VALU instructions that must separate a WMMA from a dependent `second`; one more for a WMMA."""
    opcode, modifiers = first.instruction.opcode, first.instruction.modifiers
    only_fp4 = all(modifiers.get(f"matrix_{name}_fmt") == "MATRIX_FMT_FP4" for name in "ab")
    slots = 0 if chip == "gfx1201" else 1 if only_fp4 else _lookup(_WMMA_SLOTS, opcode)
    return slots + bool(second.kind & kinds.WMMA)
