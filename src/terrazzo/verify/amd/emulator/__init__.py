"""Runs AMD code objects without the GPU. docs/guides/emulate-a-binary.md describes it.

`translation` turns each instruction into a few steps, as `semantics` says, and `native` runs the steps.
All of that is imported on first use, since it needs the gpu extra.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from terrazzo import moves
from terrazzo.verify.binaries import emulate
from terrazzo.verify.emulation.outcomes import MAX_INSTRUCTIONS, EmulationError, Run
from terrazzo.verify.emulation.stops import Breakpoint

__all__ = ["EmulationError", "Run", "emulate", "run_code_object"]


def run_code_object(
    path: str | os.PathLike[str] | bytes,
    kernel_name: str | None,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any] | bytes,
    dynamic_lds: int = 0,
    buffers: Sequence[Any] | Mapping[str, Any] = (),
    on_fault: Literal["raise", "collect"] = "raise",
    *,
    cluster: int | Sequence[int] | None = None,
    chip: str | None = None,
    races: bool = True,
    max_instructions: int = MAX_INSTRUCTIONS,
    stop_at: Breakpoint | int | None = None,
) -> Run:
    """Runs a kernel of an AMD code object on host tensors, instruction by instruction.

    `path` may also be the file's bytes. `grid` counts workgroups, and `block` threads. `args` are tensors,
    NumPy scalars, or None for a null pointer, in kernarg order; or the raw kernarg bytes. `buffers` are the
    tensors that addresses in those bytes, or in tables of pointers, may reach.

    A fault raises `EmulationError`. With `on_fault="collect"`, the run goes on past missing waits, races and
    stray reads, and lists them in the result's `faults`. `stop_at`, an address or a `Breakpoint`, ends the
    run there, with the wave's registers and LDS in the result's `stopped`.
    """
    from terrazzo.verify.amd.emulator import dispatch, machine, translation
    from terrazzo.verify.emulation.launches import Options

    options = Options.of(races, max_instructions)
    if not isinstance(on_fault, str) or on_fault not in ("raise", "collect"):
        raise ValueError(f"on_fault is {on_fault!r:.80}; it should be 'raise' or 'collect'")
    program = translation.load_kernel(path, kernel_name, chip)
    kernel = program.kernel
    shape = dispatch.Shape.of(kernel, grid, block, cluster, dynamic_lds)
    packed = dispatch.pack_arguments(kernel, args, buffers)
    return machine.run(program, shape, packed.data, packed.buffers, options, on_fault == "collect", stop_at)


def __getattr__(name: str) -> object:
    return moves.submodule(__name__, name)
