"""Atoms applied to tiles. Each call takes adjacent elements along the last axis, and gives adjacent ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.ir.nodes import Block, Function, Var
from terrazzo.ir.printer import print_function
from terrazzo.ir.types import tile_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import assignable, checked_tile_shape, common_form, is_power_of_two, operand
from terrazzo.lang.core.values import Tile, Value, Vector, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import Atom, MatrixAtom

# With any of these, a call's result would depend on which thread holds its elements.
_ABOUT_THREADS = {"thread_id", "wave_id", "shuffle", "wave_shuffle", "barrier", "print"}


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
        lines = print_function(Function(self.name, "kernel", self.block)).splitlines()
        return "{" + "; ".join(line.partition("  #")[0].strip() for line in lines) + "}"


def _check_atom(atom: Atom, count: int) -> None:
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


def apply_to_tiles(atom: Atom, operands: Sequence[Any]) -> Value:
    """`atom(*operands)`, where some of the operands are tiles."""
    _check_atom(atom, len(operands))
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
