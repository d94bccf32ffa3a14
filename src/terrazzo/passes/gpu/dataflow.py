"""Queries about where values come from: the tensor behind an access, the tiles behind a dot's operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.passes.layout import VIEWS


class Tensors:
    """Finds the kernel's argument that each access to global memory reaches."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.definitions = {var: op for op in ops if not op.blocks for var in op.results}
        self.joined = {var for op in ops if op.blocks for var in (*op.results, *op.receivers)}

    def of(self, access: Op) -> Var | None:
        """Return the argument that an access reaches, or None if that depends on the path."""
        pointer = access.operands[0]
        while pointer in self.definitions:
            pointer = self.definitions[pointer].operands[0]
        return None if pointer in self.joined else pointer

    def may_be_one(self, first: Op, second: Op) -> bool:
        tensors = self.of(first), self.of(second)
        return tensors[0] is tensors[1] or None in tensors


def pointer_sources(kernel: Function) -> dict[Var, list[Var]]:
    """For each pointer that is made from others: those."""
    sources: defaultdict[Var, list[Var]] = defaultdict(list)
    for op in kernel.body.walk():
        moves = (
            zip(op.receivers, op.operands, strict=False) if op.receivers else product(op.results, op.operands)
        )
        for receiver, passed in moves:
            if receiver.type.is_pointer and passed.type.is_pointer:
                sources[receiver].append(passed)
    return sources


def arrays_of(pointer: Var, sources: dict[Var, list[Var]]) -> set[Var]:
    """Find the allocations that a pointer may point into."""
    seen, pending = set(), [pointer]
    while pending:
        if (var := pending.pop()) not in seen:
            seen.add(var)
            pending += sources.get(var, ())
    return seen - sources.keys()


def uses_matrix_unit(op: Op) -> bool:
    return op.name == "dot" and op.attrs["atom"].threads > 1


def operand_work(dot: Op, ops: Sequence[Op]) -> list[int]:
    """Weigh the work for an element of a and of b: 1 to read it, and more if it is decoded from a stage."""
    definitions, works = {op.result: op for op in ops if op.results}, []
    for operand in dot.operands[:2]:
        chain = [definitions[operand]] if operand in definitions else []
        for op in chain:  # it grows
            if op.name in VIEWS or SPECS[op.name].is_elementwise:
                chain += {definitions[var] for var in op.operands if var in definitions}.difference(chain)
        steps = sum(
            SPECS[op.name].is_elementwise and op.result.type.size == operand.type.size for op in chain
        )
        works.append(1 + steps * any(op.name == "stage_read" for op in chain))
    return works


def shared_itemsize(dot: Op, ops: Sequence[Op]) -> int | None:
    """Return the bytes of an element, if a and b both come from shared tiles that have that size."""
    definitions, sizes = {op.result: op for op in ops if op.results}, set[int | None]()
    for operand in dot.operands[:2]:
        while (op := definitions.get(operand)) and op.name in (*VIEWS, "cast", "map_atom"):
            operand = op.operands[0]
        is_shared = op and op.name in ("load_tile", "stage_read") and op.operands[0].type.space == "shared"
        sizes.add(operand.type.dtype.itemsize if is_shared else None)
    return sizes.pop() if len(sizes) == 1 else None


def dot_operand_sources(ops: Sequence[Op]) -> set[Var]:
    """Find the tiles that become a matrix unit's a or b through views and elementwise operations alone."""
    found: set[Var] = set()
    for op in reversed(ops):
        if uses_matrix_unit(op):
            found.update(op.operands[:2])
        elif (op.name in VIEWS or SPECS[op.name].is_elementwise) and op.result in found:
            found.update(op.operands)
    return found


def wants_whole_rows(ops: list[Op]) -> bool:
    """Whether a dot's result is reduced, or is the first operand of another dot, as in attention."""
    results: set[Var] = set()
    for op in ops:
        if op.name in ("dot", "reduce") and op.operands[0] in results:
            return True
        keeps_rows = op.name == "slice" or SPECS[op.name].is_elementwise
        if op.name == "reshape":
            keeps_rows = op.result.type.shape[-1] == op.operands[0].type.shape[-1]
        if op.name == "dot" or (keeps_rows and not results.isdisjoint(op.operands)):
            results.add(op.result)
        elif op.name == "leave" and op.target is not None and op.target.name == "if":
            results.update(to for to, var in zip(op.receivers, op.operands, strict=True) if var in results)
    return False
