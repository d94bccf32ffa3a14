"""The passes from tile IR to thread IR. Nothing here is public."""

from terrazzo.ir.nodes import Function
from terrazzo.ir.verifier import verify
from terrazzo.lang.core.control import Diverged, State
from terrazzo.lang.core.merging import Slot
from terrazzo.lang.core.values import perform
from terrazzo.lang.frontend.functions import trace_entry
from terrazzo.lang.hardware.atoms import Atom, CopyAtom
from terrazzo.lang.hardware.target import Target


def lower_to_threads(program: Function, target: Target, host: Target | None = None) -> None:
    """Lower a program and its kernels to thread IR, in place. The program itself runs on `host`, if given."""
    lower_program(program, target, host or target, variants=0)
    for op in program.body.walk():
        if op.name == "launch":
            op.attrs["kernel"] = lower_kernel(op.attrs["kernel"], target)


def lower_program(program: Function, target: Target, host: Target, variants: int | None = None) -> None:
    """Lower a program's own code in place, and leave its kernels to `lower_kernel`.

    On a GPU each launch comes to choose among specialised variants: at most `variants`, if that is given.
    """
    verify(program)
    if target.has_tma:
        from terrazzo.passes.warps.tensor_maps import TensorMapHoister

        TensorMapHoister(program, host).run()
    if target.is_gpu and variants != 0:
        from terrazzo.passes.gpu.specialize import LaunchSpecializer

        LaunchSpecializer(program, host, target, variants).run()
    _lower(program, host)
    verify(program, tiles_allowed=False, with_kernels=False)


def lower_kernel(kernel: Function, target: Target) -> Function:
    """Return a kernel's thread IR. The kernel itself is left as it is."""
    from terrazzo.passes.gpu.specialize import instantiated
    from terrazzo.passes.plan_memory import SharedMemoryError

    target = target.with_workgroup(kernel.threads)
    try:
        _lower(lowered := instantiated(kernel), target)
    except SharedMemoryError:  # how much its conversions need is known only now
        _lower(lowered := instantiated(kernel), target.without_warpgroup_atoms(), pipelines=False)
    verify(lowered, tiles_allowed=False)
    return lowered


def lower_atom(atom: Atom | CopyAtom, target: Target) -> Function:
    """Lower an atom's reference body to a thread-IR function of its operands, which returns its result."""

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


def _lower(function: Function, target: Target, *, pipelines: bool = True) -> None:
    # Imported here, since a process that finds all its programs in the cache needs none of them.
    from terrazzo.passes.gpu.synchronization import count_copies
    from terrazzo.passes.plan_memory import plan_memory
    from terrazzo.passes.warps.mbarriers import count_arrivals, fence_before_refills, wait_before_exit
    from terrazzo.passes.warps.roles import RoleSplicer, cut_out_roles
    from terrazzo.passes.warps.tensor_memory import place_tensor_memory

    if target.has_tma:
        count_arrivals(function, target)
    roles = cut_out_roles(function) if target.has_tma else {}
    _expand(function, target, pipelines=pipelines)
    for role in roles.values():
        _expand(role, target.with_workgroup(role.threads), pipelines=False)
    if roles:
        RoleSplicer(function, target, roles).run()
    fence_before_refills(function)
    wait_before_exit(function)
    place_tensor_memory(function, target)
    count_copies(function)
    plan_memory(function, target)


def _expand(function: Function, target: Target, *, pipelines: bool) -> None:
    from terrazzo.passes.cpu.column_major import ColumnMajorLoads
    from terrazzo.passes.cpu.dot import CpuLayouts
    from terrazzo.passes.cpu.expand_tiles import CpuExpander
    from terrazzo.passes.gpu.expand_tiles import GpuExpander
    from terrazzo.passes.gpu.global_access import StartClamper
    from terrazzo.passes.gpu.layouts import GpuLayouts
    from terrazzo.passes.gpu.synchronization import (
        BarrierInserter,
        asks_for_threads,
        barriers_of,
        join_interrupted_barriers,
    )
    from terrazzo.passes.integers.narrow import narrow_integers
    from terrazzo.passes.integers.simplify import simplify
    from terrazzo.passes.legalize import Legalizer
    from terrazzo.passes.pieces import cut_into_pieces
    from terrazzo.passes.pipelining.feeds import FeedLowering
    from terrazzo.passes.pipelining.loops import pipeline_loops
    from terrazzo.passes.pipelining.spreading import spread_copies
    from terrazzo.passes.rewriting import remove_dead_code, tiles_of
    from terrazzo.passes.warpgroups.operands import bind_operands, choose_warpgroup_atoms
    from terrazzo.passes.warpgroups.waits import place_waits
    from terrazzo.passes.warps.tensor_memory import ProductCommitter

    function.report["conversions"] = 0
    cut_into_pieces(function, target)
    # Folding could remove a kernel's only question about its thread, which would make it a plain one.
    if target.is_gpu and not asks_for_threads(list(function.body.walk())):
        simplify(function)
        StartClamper(function, target).run()
    FeedLowering(function, target).run()
    remove_dead_code(function)
    if target.is_gpu:
        written = barriers_of(function)
        is_plain = not asks_for_threads(list(function.body.walk()))
        choose_warpgroup_atoms(function, target)
        if is_plain and pipelines:
            pipeline_loops(function, target)
        bind_operands(function, target)
        GpuLayouts(function, target, is_plain=is_plain).run()
        BarrierInserter(function, target).run()
        verify(function)
        GpuExpander(function, target).run()
        ProductCommitter(function, target).run()
        join_interrupted_barriers(function, written)
        narrow_integers(function)
    elif tiles_of(list(function.body.walk())):
        ColumnMajorLoads(function, target).run()
        CpuLayouts(function, target).run()
        verify(function)
        CpuExpander(function, target).run()
    Legalizer(function, target).run()
    remove_dead_code(function)
    spread_copies(function)
    place_waits(function)
