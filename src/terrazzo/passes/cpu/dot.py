"""Matrix products on a CPU: the layouts of their operands, and their loops around a register block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.lang.core.control import count_up
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, tile_layout, weights_of
from terrazzo.layout import Layout
from terrazzo.passes.cpu.prefetch import Upcoming
from terrazzo.passes.cpu.storage import TileStorage
from terrazzo.passes.layout import (
    LayoutAssignment,
    LinearLayout,
)

_M, _N, _K = range(3)
# Which of M, N and K are the rows and the columns of a, b and c.
_AXES = ((_M, _K), (_K, _N), (_M, _N))
# AMX accumulators stay in tile registers only through straight-line code.
_UNROLLED_STEPS = 8
# Along an axis of fewer atoms than this, more code would cost more compile time than it saves.
_LONG = 64
_UNROLLED_FMAS = 4
_PREPARATIONS = ("cast", "convert", "transpose", "reshape")


def _atom_weights(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> list[list[int]]:
    """Return the thread and value weights of one atom's operand, at the corner of a tile of this shape."""
    rows, columns, K = atom.shape
    height, width = ((rows, K), (K, columns), (rows, columns))[operand]
    in_tile = dict(
        zip(bits_of(height * width), bits_of(width) + axis_bits(shape, len(shape) - 2), strict=False)
    )
    return [[in_tile.get(weight, 0) for weight in weights_of(mode)] for mode in atom.layouts[operand]]


def _operand_layout(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> Layout:
    """Repeat the atom's layout over the tile: in row-major order, but b in panels a register block wide."""
    threads, values = _atom_weights(atom, operand, shape)
    order = bits_of(math.prod(shape))
    if operand == 1:
        order = (
            bits_of(min(shape[-1], atom.shape[_N] * atom.block[_N]))
            + axis_bits(shape, len(shape) - 2)
            + order
        )
    repeats = [bit for bit in dict.fromkeys(order) if bit not in threads + values]
    return tile_layout(values + repeats, threads)


class CpuLayouts(LayoutAssignment):
    """Prefers the best layout for loading a tile, and then that of an atom's operand.

    A load can fill the panels of an atom that takes one k at a time, so those come first.
    """

    def result_layout(self, dot: Op) -> Layout:
        return self.demands(dot)[2]

    def run(self) -> None:
        super().run()
        _hoist_operands(self.function.body)

    def preferences(self) -> Iterator[tuple[Var, Layout]]:
        for dot in self.dots:
            if dot.attrs["atom"].shape[_K] == 1:
                yield dot.operands[1], self.demands(dot)[1]
        for op in self.ops:
            if op.name == "load_tile":
                yield op.result, self.target.tile_layout(op.result.type.shape)
        for dot in self.dots:
            yield from zip(dot.operands, self.demands(dot).values(), strict=True)

    def demands(self, op: Op) -> dict[int, Layout]:
        operands = op.operands if op.name == "dot" else ()
        return {n: _operand_layout(op.attrs["atom"], n, var.type.shape) for n, var in enumerate(operands)}


def _hoist_operands(block: Block) -> None:
    """Move out of loops the casts and rearrangements that make a dot's a or b from a tile outside them."""
    for loop in list(block.ops):
        for inner in loop.blocks:
            _hoist_operands(inner)
        if loop.name != "loop":
            continue
        ops = list(loop.blocks[0].walk())
        varying, invariant = {*loop.receivers}, dict[Var, Op]()
        for op in ops:
            if op.name in _PREPARATIONS and op.result.type.is_tile and op.operands[0] not in varying:
                invariant[op.result] = op
            else:
                varying.update(op.results, op.receivers if op.blocks else ())
        wanted = {var for op in ops if op.name == "dot" for var in op.operands[:2]}
        for tile, op in reversed(invariant.items()):
            wanted.update(op.operands if tile in wanted else ())
        hoisted = [op for tile, op in invariant.items() if tile in wanted]
        for inner in (each for op in (loop, *ops) for each in op.blocks):
            inner.ops = [op for op in inner.ops if op not in hoisted]
        at = block.ops.index(loop)
        block.ops[at:at] = hoisted


def _row_blocks(atom: MatrixAtom, rows: int, registers: int) -> list[range]:
    """Cover `rows` atoms with register blocks: a range gives their first rows, and its step their height.

    Eight accumulators only just hide the latency of two FMA units, so such a block grows by half if it fits.
    """
    height, width = min(atom.block[_M], rows), atom.block[_N]
    taller = height * 3 // 2
    if atom.llvm or height * width != 8 or rows < _LONG or (taller + 1) * width >= registers:
        return [range(0, rows, height)]
    rest = rows - height * (1 if (rows - height) % taller == 0 else 2)
    return [range(0, rest, taller), range(rest, rows, height)]


def expand_dot(op: Op, storage: TileStorage, upcoming: list[Upcoming]) -> None:
    """Trace a dot as loops around a register block of atoms. It prefetches the `upcoming` tiles."""
    atom, shapes = op.attrs["atom"], [var.type.shape for var in op.operands]
    atoms = [size // step for size, step in zip((*shapes[2], shapes[0][1]), atom.shape, strict=True)]
    batch = axis_bits(shapes[1], 0) if len(shapes[1]) > 2 else []
    width, result = min(atom.block[_N], atoms[_N]), storage.allocate(op)
    blocks = _row_blocks(atom, atoms[_M] >> len(batch), storage.target.registers)
    panels, unrolled = atoms[_N] // width, 1 if atom.llvm or atoms[_K] < _LONG else _UNROLLED_FMAS

    def position(operand: int, *indices: Any) -> LinearLayout:
        """Locate an operand of the atom with these indices. That of N is a panel and a column in it."""
        place = LinearLayout(values=tuple(_atom_weights(atom, operand, shapes[operand])[1]))
        for axis, direction in enumerate(_AXES[operand], len(shapes[operand]) - 2):
            bits = axis_bits(shapes[operand], axis)[len(bits_of(atom.shape[direction])) :]
            if direction == _N:
                (panel, column), split = indices[_N], len(bits_of(width))
                place = place.within(column, bits[:split]).within(panel, bits[split:])
            else:
                place = place.within(indices[direction], bits)
        return place

    def multiply_block(matrix: Any, panel: Any, rows: list[Any]) -> None:
        columns = [(panel, column) for column in range(width)]

        def step(k: Any, totals: list[list[Any]]) -> list[list[Any]]:
            b = [storage.read(op.operands[1], position(1, 0, n, k).within(matrix, batch)) for n in columns]
            a = (storage.read(op.operands[0], position(0, m, 0, k)) for m in rows)
            return [
                [atom(a_row, *pair) for pair in zip(b, row, strict=True)]
                for a_row, row in zip(a, totals, strict=True)
            ]

        def steps(k: Any, totals: Any) -> Any:
            for n in range(unrolled):
                totals = step(k * unrolled + n, totals)
            return totals

        totals = [[storage.read(op.operands[2], position(2, m, n)) for n in columns] for m in rows]
        totals = count_up(atoms[_K] // unrolled, steps, totals, unroll=_UNROLLED_STEPS // unrolled)
        for m, row in zip(rows, totals, strict=True):
            for n, total in zip(columns, row, strict=True):
                result.write(position(2, m, n), total)

    def multiply_rows(number: Any, starts: range) -> None:
        """Multiply one panel of one of b's matrices by some blocks of a's rows."""
        matrix, panel = divmod(number, panels)

        def multiply(block: Any, _: None) -> None:
            for tile in upcoming if starts is blocks[0] else ():
                tile.prefetch(number * len(starts) + block, (panels << len(batch)) * len(starts))
            first = matrix * blocks[-1].stop + starts.start + block * starts.step
            multiply_block(matrix, panel, [first + row for row in range(starts.step)])

        count_up(len(starts), multiply)

    def multiply_panel(number: Any, _: None) -> None:
        for starts in blocks:
            multiply_rows(number, starts)

    count_up(panels << len(batch), multiply_panel)
