"""Layout preferences on a CPU: the best layout for loading a tile, and then that of an atom's operand."""

from collections.abc import Iterator
from math import prod

from terrazzo.ir.nodes import Op, Var
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, tile_layout, weights_of
from terrazzo.layout import Layout
from terrazzo.passes.layout.assignment import LayoutAssignment


def atom_weights(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> list[list[int]]:
    """Return the thread and value weights of one atom's operand, at the corner of a tile of this shape."""
    rows, columns, depth = atom.shape
    height, width = ((rows, depth), (depth, columns), (rows, columns))[operand]
    in_tile = dict(zip(bits_of(height * width), bits_of(width) + axis_bits(shape, 0), strict=False))
    return [[in_tile.get(weight, 0) for weight in weights_of(mode)] for mode in atom.layouts[operand]]


def _operand_layout(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> Layout:
    """Repeat the atom's own layout over the tile in row-major order."""
    threads, values = atom_weights(atom, operand, shape)
    return tile_layout(values + [bit for bit in bits_of(prod(shape)) if bit not in threads + values], threads)


class CpuLayouts(LayoutAssignment):
    def result_layout(self, dot: Op) -> Layout:
        return self.demands(dot)[2]

    def preferences(self) -> Iterator[tuple[Var, Layout]]:
        for op in self.ops:
            if op.name == "load_tile":
                yield op.result, self.target.tile_layout(op.result.type.shape)
        for dot in self.dots:
            yield from zip(dot.operands, self.demands(dot).values(), strict=True)

    def demands(self, op: Op) -> dict[int, Layout]:
        operands = op.operands if op.name == "dot" else ()
        return {n: _operand_layout(op.attrs["atom"], n, var.type.shape) for n, var in enumerate(operands)}
