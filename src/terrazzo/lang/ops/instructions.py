"""Hardware instructions that a kernel asks for by name: calls of atoms, copy waits and scheduling hints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.ir.nodes import Block, Var
from terrazzo.ir.printer import print_inline
from terrazzo.ir.types import Type, tile_type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.promotion import (
    assignable,
    check_dtype,
    checked_lanes,
    checked_tile_shape,
    common_form,
    is_power_of_two,
    operand,
)
from terrazzo.lang.core.values import Tile, Value, Vector, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import Atom, CopyAtom, MatrixAtom
from terrazzo.lang.ops.indices import Span
from terrazzo.lang.ops.views import Tensor, byte_view
from terrazzo.lang.semantics import implements

MAX_PENDING_GROUPS = 16
INSTRUCTION_KINDS = (
    "vector",
    "scalar",
    "matrix",
    "global_read",
    "global_write",
    "shared_read",
    "shared_write",
)
# With any of these, an atom's result on tiles would depend on which thread holds the elements.
_ABOUT_THREADS = {"thread_id", "wave_id", "shuffle", "wave_shuffle", "barrier", "print"}


@implements("atom()")
def call_atom(atom: Atom, *operands: Any) -> Any:
    """Emits the atom's instruction, or traces its body where the target lacks it."""
    target = current().target
    if isinstance(atom, MatrixAtom) and atom.threads not in (1, target.wave_size):
        raise CompileError(
            f"atom {atom.name} needs waves of {atom.threads}; {target.name}'s have {target.wave_size}"
        )
    for dtype, lanes in (*atom.operands, atom.result):
        check_dtype(dtype)
        checked_lanes(lanes)
    if any(isinstance(each, Tile | Span) for each in operands):
        return _call_on_tiles(atom, operands)
    *wanted, result = atom.signature
    if [each.type if isinstance(each, Value) else None for each in operands] != wanted:
        given = ", ".join(map(describe, operands))
        raise CompileError(f"atom {atom.name} takes {', '.join(map(str, wanted))}, not {given}")
    if atom.llvm is not None and target.supports(atom):
        return emit("atom", operands, result, atom=atom)
    value = atom.body(*operands)
    if not isinstance(value, Value) or value.type != result:
        raise CompileError(f"the body of atom {atom.name} returns {describe(value)}, not {result}")
    return value


@dataclass(frozen=True, repr=False)
class AtomCall:
    """One call of an atom, traced: a block from its operands' vectors to a `return` of its result."""

    name: str
    block: Block

    @property
    def lanes(self) -> list[int]:
        """The lanes of each operand, and then of the result."""
        return [var.type.size for var in (*self.block.params, *self.block.ops[-1].operands)]

    def __repr__(self) -> str:
        return print_inline(self.name, self.block)


def _check_elementwise(atom: Atom, count: int) -> None:
    if isinstance(atom, MatrixAtom):
        raise CompileError(f"atom {atom.name} multiplies matrices, so it does not apply to tiles; use tz.dot")
    if count != len(atom.operands):
        raise CompileError(f"atom {atom.name} takes {len(atom.operands)} operands, not {count}")
    if not all(is_power_of_two(type.size) for type in atom.signature):
        raise CompileError(f"atom {atom.name} applies to tiles only if its lane counts are powers of two")


def _shape_of_calls(atom: Atom, operands: Sequence[Any]) -> tuple[int, ...]:
    """The shape to which the operands broadcast, once each one's last axis counts calls."""
    types, counts = [], set()
    for each, (dtype, lanes) in zip(operands, atom.operands, strict=True):
        is_typed = isinstance(each, Value) and not each.weak
        if isinstance(each, Vector) or (is_typed and each.dtype is not dtype):
            raise CompileError(f"atom {atom.name} takes a tile or a scalar of {dtype}, not {describe(each)}")
        if isinstance(each, Tile):
            types.append(tile_type(dtype, (*each.shape[:-1], 1)))
            counts |= {each.shape[-1] / lanes} if each.shape[-1] > 1 else set()
    calls, *others = counts or {1 / min(lanes for _, lanes in atom.operands)}
    if others or calls % 1:
        sizes = [each.shape[-1] if isinstance(each, Tile) else 1 for each in operands]
        raise CompileError(
            f"each call of atom {atom.name} takes {[lanes for _, lanes in atom.operands]} adjacent elements, "
            f"and last axes of sizes {sizes} do not make one whole number of calls"
        )
    return (*common_form(types).shape[:-1], int(calls))


def _call_on_tiles(atom: Atom, operands: Sequence[Any]) -> Value:
    """Each call takes adjacent elements along the operands' last axes, and gives adjacent ones."""
    _check_elementwise(atom, len(operands))
    operands = [operand(each) for each in operands]
    *leading, calls = _shape_of_calls(atom, operands)
    *types, result = (
        tile_type(t.dtype, checked_tile_shape((*leading, calls * t.size))) for t in atom.signature
    )
    block = Block([Var(type) for type in atom.signature[:-1]])
    with current().inside(block):
        perform("return", atom(*map(Value, block.params)))
    for op in block.walk():
        is_shared = any(var.type.is_tile or var.type.space == "shared" for var in op.results)
        if is_shared or op.name in _ABOUT_THREADS:
            raise CompileError(
                f"atom {atom.name} does not apply to tiles, since its body involves other threads; "
                "call it on vectors"
            )
    tiles = [assignable(each, type) for each, type in zip(operands, types, strict=True)]
    return emit("map_atom", tiles, result, call=AtomCall(atom.name, block))


@implements("copy body")
def _trace_copy_body(atom: CopyAtom, *operands: Value) -> Any:
    return atom.body(*(byte_view(each) if each.type.space else each for each in operands))


def _copy_operand(atom: CopyAtom, given: Any, type: Type) -> Value:
    if not type.is_pointer:
        return assignable(given, type)
    if not isinstance(given, Tensor) or given.pointer.type.space != type.space or given.access.swizzle:
        raise CompileError(
            f"atom {atom.name} takes a view of {type.space} memory with no swizzle, not {describe(given)}"
        )
    return byte_view(given.pointer).pointer


@implements("copy()")
def call_copy(atom: CopyAtom, *operands: Any) -> Any:
    """Emits the copy atom's instruction, or traces its body where the target lacks it."""
    only_in("kernel", "a copy")
    if len(operands) != len(atom.operand_types):
        raise CompileError(f"atom {atom.name} takes {len(atom.operand_types)} operands, not {len(operands)}")
    values = [_copy_operand(atom, *pair) for pair in zip(operands, atom.operand_types, strict=True)]
    if not current().target.supports(atom):
        return _trace_copy_body(atom, *values)
    if atom.is_asynchronous:
        return perform("copy", *values, atom=atom)
    return emit("copy", values, atom.signature[-1], atom=atom)


def commit_copies() -> None:
    """Commits the asynchronous copies that this thread has started since the last commit, as one group."""
    only_in("kernel", "tz.commit_copies")
    if current().target.copy_atoms:
        perform("commit_copies")


def await_copies(pending: int = 0) -> None:
    """Waits for all but this thread's last `pending` groups. Other threads see the data after a barrier."""
    only_in("kernel", "tz.await_copies")
    checked_number("pending", pending, 0, MAX_PENDING_GROUPS)
    if current().target.copy_atoms:
        perform("await_copies", pending=pending)


def _check_kinds(kinds: tuple[str, ...]) -> tuple[str, ...]:
    only_in("kernel", "a scheduling hint")
    for kind in kinds:
        if not isinstance(kind, str) or kind not in INSTRUCTION_KINDS:
            raise CompileError(
                f"the kind is {describe(kind)}; it should be one of {', '.join(INSTRUCTION_KINDS)}"
            )
    return kinds


def checked_number(name: str, number: int, low: int, high: int) -> int:
    if type(number) is not int or not low <= number <= high:
        raise CompileError(f"{name} is {describe(number)}; it should be a constant from {low} to {high}")
    return number


def schedule_fence(*passing: str) -> None:
    """Scheduling hint: no instruction moves across this line, except those of the kinds named."""
    perform("hint", hint="fence", kinds=_check_kinds(passing))


def schedule_group(kind: str, count: int) -> None:
    """Scheduling hint: `count` instructions of one kind come next. A run of these orders the block."""
    perform("hint", hint="group", kinds=_check_kinds((kind,)), count=checked_number("count", count, 1, 1024))


def set_priority(level: int) -> None:
    """Scheduling hint: from here on, this wave issues ahead of those with a lower level, from 0 to 3."""
    perform("hint", hint="priority", kinds=_check_kinds(()), count=checked_number("level", level, 0, 3))
