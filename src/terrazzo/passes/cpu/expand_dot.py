"""A tile's matrix product, as a register block of atoms in three loops."""

from typing import Any

from terrazzo.ir.nodes import Op
from terrazzo.lang.core.control import count_up
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.passes.cpu.assign_layouts import atom_weights
from terrazzo.passes.cpu.fragments import Buffer, Fragments, Position

_DOWN, _ACROSS, _DEEP = range(3)
# Which of those directions are the rows and the columns of a, b and c.
_AXES = ((_DOWN, _DEEP), (_DEEP, _ACROSS), (_DOWN, _ACROSS))
# AMX accumulators stay in tile registers only through straight-line code.
_UNROLLED_STEPS = 8


def expand_dot(op: Op, fragments: Fragments) -> Buffer:
    atom, shapes = op.attrs["atom"], [var.type.shape for var in op.operands]
    atoms = [size // step for size, step in zip((*shapes[2], shapes[0][1]), atom.shape, strict=True)]
    block = [min(atom.block[_DOWN], atoms[_DOWN]), min(atom.block[_ACROSS], atoms[_ACROSS]), 1]
    result = Buffer(op.result.type)

    def position(operand: int, blocks: tuple[Any, ...], atoms_in_block: tuple[int, int, int]) -> Position:
        place = Position(tuple(atom_weights(atom, operand, shapes[operand])[1]))
        for axis, direction in enumerate(_AXES[operand]):
            bits = axis_bits(shapes[operand], axis)[len(bits_of(atom.shape[direction])) :]
            split = len(bits_of(block[direction]))
            place = place.within(atoms_in_block[direction], bits[:split]).within(
                blocks[direction], bits[split:]
            )
        return place

    def read(operand: int, blocks: tuple[Any, ...], row: int, column: int) -> Any:
        return fragments.read(op.operands[operand], position(operand, blocks, (row, column, 0)))

    def multiply_block(down: Any, across: Any) -> None:
        rows, columns = range(block[_DOWN]), range(block[_ACROSS])

        def step(deep: Any, totals: list[list[Any]]) -> list[list[Any]]:
            b = [read(1, (down, across, deep), 0, column) for column in columns]
            a = (read(0, (down, across, deep), row, 0) for row in rows)
            return [
                [atom(a_row, b[column], totals[row][column]) for column in columns]
                for row, a_row in enumerate(a)
            ]

        totals = [[read(2, (down, across), row, column) for column in columns] for row in rows]
        totals = count_up(atoms[_DEEP], step, totals, unroll=_UNROLLED_STEPS)
        for row in rows:
            for column in columns:
                result.write(position(2, (down, across), (row, column, 0)), totals[row][column])

    count_up(
        atoms[_ACROSS] // block[_ACROSS],
        lambda across, _: count_up(
            atoms[_DOWN] // block[_DOWN], lambda down, _: multiply_block(down, across)
        ),
    )
    return result
