"""Which targets' binaries can be emulated and checked for hazards, by the verifier's own table of chips."""

from __future__ import annotations

from typing import TYPE_CHECKING

from terrazzo.lang.hardware.target import Target
from terrazzo.verify.amd.isa.chips import CHIPS

if TYPE_CHECKING:
    from terrazzo.verify.amd.checker.findings import Report


def can_emulate(target: Target) -> bool:
    """Whether the emulator and the hazard checker know the target's machine code."""
    return target.name in CHIPS


def check_hazards(code: bytes, target: Target) -> Report | None:
    """Check a binary, or return None if no checker knows the target. Needs the `gpu` extra."""
    if not can_emulate(target):
        return None
    from terrazzo.verify.amd.checker import check_code_object

    return check_code_object(code)
