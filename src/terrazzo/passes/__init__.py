"""IR to IR. Nothing here is public."""

from terrazzo.ir.nodes import Function
from terrazzo.ir.verifier import verify
from terrazzo.lang.core.control import Diverged, State
from terrazzo.lang.core.merging import Slot
from terrazzo.lang.core.values import perform
from terrazzo.lang.frontend.functions import trace_entry
from terrazzo.lang.hardware.atoms import Atom
from terrazzo.lang.hardware.copies import CopyAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.passes.cpu import assign_layouts as cpu_layouts
from terrazzo.passes.cpu import expand_tiles as cpu_tiles
from terrazzo.passes.dead_code import remove_dead_code
from terrazzo.passes.gpu import assign_layouts as gpu_layouts
from terrazzo.passes.gpu import expand_tiles as gpu_tiles
from terrazzo.passes.gpu.count_copies import count_copies
from terrazzo.passes.gpu.sequence import keep_sequence
from terrazzo.passes.gpu.split_barriers import barriers_of, join_interrupted_barriers
from terrazzo.passes.legalize import legalize
from terrazzo.passes.plan_memory import plan_memory

__all__: list[str] = []


def lower_to_threads(program: Function, target: Target, host: Target | None = None) -> None:
    """Turns tile IR, in place, into thread IR. The program itself runs on `host`, if that is another chip."""
    verify(program)
    for function in program.with_kernels():
        is_kernel = function.kind == "kernel"
        _lower(function, target.with_workgroup(function.threads) if is_kernel else host or target)
    verify(program, tiles_allowed=False)


def lower_atom(atom: Atom | CopyAtom, target: Target) -> Function:
    """The atom's body as thread IR. It takes the atom's operands, and its `return` passes the result."""

    def body(arguments: State) -> None:
        operands = list(arguments.values())
        result = atom.meaning(*operands) if isinstance(atom, CopyAtom) else atom.body(*operands)
        perform("return", *([] if result is None else [result]))
        raise Diverged

    types = atom.operand_types if isinstance(atom, CopyAtom) else atom.signature[:-1]
    function = trace_entry(
        atom.name, "kernel", {str(n): Slot(type) for n, type in enumerate(types)}, target, body
    )
    _lower(function, target)
    verify(function, tiles_allowed=False)
    return function


def _lower(function: Function, target: Target) -> None:
    remove_dead_code(function)
    if target.wave_size > 1:
        written = barriers_of(function)
        gpu_layouts.assign_layouts(function, target)
        keep_sequence(function, target)
        verify(function)
        gpu_tiles.expand_tiles(function, target)
        join_interrupted_barriers(function, written)
    elif cpu_layouts.assign_layouts(function, target):
        verify(function)
        cpu_tiles.expand_tiles(function, target)
    legalize(function, target)
    remove_dead_code(function)
    count_copies(function)
    plan_memory(function, target)
