"""Which of a function's pointer parameters it may write through."""

from collections import defaultdict

from terrazzo.ir.nodes import Function, Var

_WRITES = {"store", "store_part", "scatter", "store_tile", "atomic"}


def written_parameters(function: Function) -> list[int]:
    sources: defaultdict[Var, list[Var]] = defaultdict(list)
    pending: list[Var] = []
    for each in function.with_kernels():
        for op in each.body.walk():
            if op.name in _WRITES:
                pending.append(op.operands[0])
            elif op.name in ("offset", "bitcast"):
                sources[op.result].append(op.operands[0])
            elif op.name == "launch":
                for param, argument in zip(op.attrs["kernel"].body.params, op.operands[3:], strict=True):
                    sources[param].append(argument)
            for receiver, passed in zip(op.receivers, op.operands, strict=False):
                sources[receiver].append(passed)
    written: set[Var] = set()
    while pending:
        pointer = pending.pop()
        if pointer not in written:
            written.add(pointer)
            pending += sources[pointer]
    return [number for number, param in enumerate(function.body.params) if param in written]
