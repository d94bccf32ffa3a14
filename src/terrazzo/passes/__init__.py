"""IR to IR. Nothing here is public."""

from terrazzo.ir.nodes import Function
from terrazzo.ir.verifier import verify
from terrazzo.lang.protocols import Target
from terrazzo.passes.assign_layouts import assign_layouts
from terrazzo.passes.dead_code import remove_dead_code
from terrazzo.passes.expand_tiles import expand_tiles
from terrazzo.passes.legalize import legalize
from terrazzo.passes.plan_memory import plan_memory

__all__: list[str] = []


def lower_to_threads(program: Function, target: Target) -> None:
    """Turns tile IR, in place, into thread IR that the target's emitter takes."""
    verify(program)
    for function in program.with_kernels():
        remove_dead_code(function)
        if assign_layouts(function, target):
            verify(function)
            expand_tiles(function, target)
        legalize(function, target)
        remove_dead_code(function)
        plan_memory(function)
    verify(program, tiles_allowed=False)
