"""Memory effects: which pointers a function reads and writes through."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from terrazzo.ir.nodes import Function, Op, Var

ATOMICS = {"atomic", "atomic_buffer", "atomic_tile"}
WRITES = {
    "store",
    "store_matrix",
    "store_part",
    "scatter",
    "store_buffer",
    "store_tile",
    "tma_store",
    *ATOMICS,
}
_MOVES = ("offset", "bitcast", "rebase", "tensor_map")
_READS = {"load", "load_part", "gather", "load_buffer", "load_tile", "stage_copy", "tma_load"}


def global_accesses(function: Function, *, only_writes: bool = False) -> list[Op]:
    """The function's own reads and writes of tensors and workspace, without those of its kernels."""
    names = WRITES if only_writes else WRITES | _READS
    return [op for op in function.body.walk() if op.name in names and op.operands[0].type.space == "global"]


def written_parameters(function: Function) -> list[int]:
    """The pointer parameters that the function, or a kernel that it launches, may write through."""
    return _parameters_behind(function, lambda op: op.operands[:1] if op.name in WRITES else ())


def read_parameters(function: Function) -> list[int]:
    """The parameters that are put to any use but being stored through."""

    def read_by(op: Op) -> Sequence[Var]:
        if op.name in (*_MOVES, "launch"):
            return ()
        return op.operands[1 if op.name in WRITES - ATOMICS else len(op.receivers) :]

    return _parameters_behind(function, read_by)


def _parameters_behind(function: Function, pointers_of: Callable[[Op], Sequence[Var]]) -> list[int]:
    sources: defaultdict[Var, list[Var]] = defaultdict(list)
    pending: list[Var] = []
    for each in function.with_kernels():
        for op in each.body.walk():
            pending += pointers_of(op)
            if op.name in _MOVES:
                sources[op.result].append(op.operands[0])
            elif op.name == "launch":
                for param, argument in zip(op.attrs["kernel"].body.params, op.operands[3:], strict=True):
                    sources[param].append(argument)
            for receiver, passed in zip(op.receivers, op.operands, strict=False):
                sources[receiver].append(passed)
    reached: set[Var] = set()
    while pending:
        pointer = pending.pop()
        if pointer not in reached:
            reached.add(pointer)
            pending += sources[pointer]
    return [number for number, param in enumerate(function.body.params) if param in reached]
