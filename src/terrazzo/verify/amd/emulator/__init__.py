"""Runs AMD code objects without the GPU. docs/guides/emulate-a-binary.md describes it.

`translation` turns each instruction into a few steps, as `semantics` says, and `native` runs the steps.
All of that is imported on first use, since it needs the gpu extra.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.verify.amd.emulator.errors import EmulationError
from terrazzo.verify.amd.isa.chips import CHIPS

if TYPE_CHECKING:
    from terrazzo.verify.amd.emulator.machine import Emulator

__all__ = ["EmulationError", "Run", "emulate", "run_code_object"]

MAX_INSTRUCTIONS = 50_000_000


class Run(NamedTuple):
    """The result of `run_code_object`: the chip and kernel that ran, and how many instructions it took."""

    chip: str
    kernel_name: str
    instructions: int  # Executed, by all waves together.


def run_code_object(
    path: str | os.PathLike[str] | bytes,
    kernel_name: str | None,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    dynamic_lds: int = 0,
    *,
    cluster: int | Sequence[int] | None = None,
    chip: str | None = None,
    races: bool = True,
    max_instructions: int = MAX_INSTRUCTIONS,
) -> Run:
    """Runs a kernel of an AMD code object on host tensors, instruction by instruction.

    `path` may also be the file's bytes. `grid` counts workgroups, and `block` threads. `args` are tensors,
    NumPy scalars, or None for a null pointer, in kernarg order. A fault raises `EmulationError`.
    """
    from terrazzo.verify.amd.emulator import dispatch, machine, translation

    options = dispatch.Options.of(races, max_instructions)
    program = translation.load_kernel(path, kernel_name, chip)
    kernel = program.kernel
    shape = dispatch.Shape.of(kernel, grid, block, cluster, dynamic_lds)
    packed = dispatch.pack_arguments(kernel, args)
    return Run(kernel.chip, kernel.name, machine.run(program, shape, packed.data, packed.buffers, options))


def emulate(
    target: str, *, races: bool = True, max_instructions: int = MAX_INSTRUCTIONS
) -> AbstractContextManager[Emulator]:
    """Inside `with tz.emulate("gfx950"):`, kernels compile for that chip and their binaries are emulated."""
    if not isinstance(target, str) or target not in CHIPS:
        chips = ", ".join(CHIPS)
        raise ValueError(f"target is {target!r}; it should be one of {chips} (tz.simulate runs the others)")
    from terrazzo.runtime.devices import use_device
    from terrazzo.verify.amd.emulator.dispatch import Options
    from terrazzo.verify.amd.emulator.machine import Emulator

    return use_device(Emulator(target, Options.of(races, max_instructions)))
