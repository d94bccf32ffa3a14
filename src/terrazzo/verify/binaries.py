"""Which targets' binaries can be emulated and checked for hazards, by the verifier's own table of chips."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from terrazzo.lang.hardware.target import Target
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.emulation.outcomes import MAX_INSTRUCTIONS
from terrazzo.verify.nvidia.chips import CHIPS as NVIDIA_CHIPS

if TYPE_CHECKING:
    from terrazzo.verify.amd.checker.findings import Report
    from terrazzo.verify.emulation.launches import Emulator


def can_emulate(target: Target) -> bool:
    """Whether an emulator runs the target's machine code, or its PTX."""
    return target.name in CHIPS or target.name in NVIDIA_CHIPS


def can_check(target: Target) -> bool:
    """Whether the hazard checker knows the target's machine code."""
    return target.name in CHIPS


def emulate(
    target: str, *, races: bool = True, max_instructions: int = MAX_INSTRUCTIONS
) -> AbstractContextManager[Emulator]:
    """Inside `with tz.emulate("gfx950"):`, kernels compile for that chip, and its code or PTX is emulated."""
    if not isinstance(target, str) or (target not in CHIPS and target not in NVIDIA_CHIPS):
        chips = ", ".join([*CHIPS, *NVIDIA_CHIPS])
        raise ValueError(f"target is {target!r}; it should be one of {chips} (tz.simulate runs the others)")
    from terrazzo.runtime.devices import use_device
    from terrazzo.verify.emulation.launches import Emulator, Options

    if target in CHIPS:
        from terrazzo.verify.amd.emulator.machine import run_launch
    else:
        from terrazzo.verify.nvidia.machine import run_launch
    return use_device(Emulator(target, Options.of(races, max_instructions), run_launch))


def check_hazards(code: bytes, target: Target) -> Report | None:
    """Check a binary, or return None if no checker knows the target. Needs the `gpu` extra."""
    if not can_check(target):
        return None
    from terrazzo.verify.amd.checker import check_code_object

    return check_code_object(code)
