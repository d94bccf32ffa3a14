"""Runs NVIDIA's PTX without the GPU. docs/guides/emulate-a-binary.md describes it.

`parser` reads a module, `translation` turns each instruction into a few steps, as `semantics` says, and
`native` runs the steps. All of that is imported on first use.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from terrazzo.verify.emulation.outcomes import MAX_INSTRUCTIONS, Run


def run_ptx(
    path: str | os.PathLike[str] | bytes,
    kernel_name: str | None,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    dynamic_shared: int = 0,
    *,
    buffers: Sequence[Any] | Mapping[str, Any] = (),
    cluster: int | Sequence[int] | None = None,
    races: bool = True,
    max_instructions: int = MAX_INSTRUCTIONS,
) -> Run:
    """Runs a kernel of a PTX file on host tensors, instruction by instruction.

    `path` may also be the file's bytes. `grid` counts workgroups (CTAs), and `block` threads. `args` are
    tensors, NumPy scalars, bytes, or None for a null pointer. `buffers` are further tensors that the
    kernel may touch, as through a table of pointers. A fault raises `EmulationError`.
    """
    from terrazzo.verify.emulation.launches import Options
    from terrazzo.verify.nvidia import dispatch, machine, parser, translation

    options = Options.of(races, max_instructions)
    program = translation.load_kernel(parser.read_text(path), kernel_name)
    shape = dispatch.Shape.of(program, grid, block, cluster, dynamic_shared)
    arguments = dispatch.pack_arguments(program.kernel, args, buffers)
    executed = machine.run(program, shape, arguments.values, arguments.buffers, options)
    return Run(program.target.name, program.kernel.name, executed)
