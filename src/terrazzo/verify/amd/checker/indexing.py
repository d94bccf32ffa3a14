"""Relative addressing of registers, in which M0 is added to a register's number at run time."""

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.modes import INDEXED_DESTINATION, INDEXED_SOURCE
from terrazzo.verify.amd.checker.registers import EXEC, M0, SGPRS, VCC, VGPRS

__all__ = ["reach_of_index"]


def reach_of_index(effects: Effects, mode: int) -> int:
    """The registers that relative addressing could reach: the named one and all above it."""
    if effects.kind & kinds.INDEXED:
        file = VGPRS if effects.kind & kinds.VALU else SGPRS & ~(VCC | M0 | EXEC)
        named = effects.touches & file
    elif mode & (INDEXED_SOURCE | INDEXED_DESTINATION) and effects.kind & kinds.VALU:
        file = VGPRS
        sources = effects.named if mode & INDEXED_SOURCE else 0
        named = (sources | (effects.writes if mode & INDEXED_DESTINATION else 0)) & file
    else:
        return 0
    return file & -(named & -named)
