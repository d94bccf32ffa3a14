"""Runs AMD code objects without the GPU. docs/guides/emulate-a-binary.md describes it.

`translation` turns each instruction into a few steps, as `semantics` says, and `native` runs the steps.
All of that is imported on first use, since it needs the gpu extra.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from terrazzo import moves
from terrazzo.verify.binaries import emulate
from terrazzo.verify.emulation.outcomes import MAX_INSTRUCTIONS, EmulationError, Run

__all__ = ["EmulationError", "Run", "emulate", "run_code_object"]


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
    from terrazzo.verify.emulation.launches import Options

    options = Options.of(races, max_instructions)
    program = translation.load_kernel(path, kernel_name, chip)
    kernel = program.kernel
    shape = dispatch.Shape.of(kernel, grid, block, cluster, dynamic_lds)
    packed = dispatch.pack_arguments(kernel, args)
    return Run(kernel.chip, kernel.name, machine.run(program, shape, packed.data, packed.buffers, options))


def __getattr__(name: str) -> object:
    return moves.submodule(__name__, name)
