"""Gives every tile a layout, and converts between layouts where two meet.

A group of tiles takes the first of: the layout that its author named, that of an atom's result, the target's
best for loading, that of an atom's operand, the target's default.
"""

from math import prod

from terrazzo.ir.nodes import Function, Op
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, tile_layout, weights_of
from terrazzo.layout import Layout
from terrazzo.passes.layout_groups import Groups, partners, tiles_of
from terrazzo.passes.rewriting import Rewriter


def atom_weights(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> list[list[int]]:
    """The thread and value weights of one atom's operand, at the corner of a tile of this shape."""
    rows, columns, depth = atom.shape
    height, width = ((rows, depth), (depth, columns), (rows, columns))[operand]
    in_tile = dict(zip(bits_of(height * width), bits_of(width) + axis_bits(shape, 0), strict=False))
    return [[in_tile.get(weight, 0) for weight in weights_of(mode)] for mode in atom.layouts[operand]]


def operand_layout(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> Layout:
    """The atom's own layout, repeated over the tile in row-major order."""
    threads, values = atom_weights(atom, operand, shape)
    return tile_layout(values + [bit for bit in bits_of(prod(shape)) if bit not in threads + values], threads)


def _demands(op: Op) -> dict[int, Layout]:
    if op.name != "dot":
        return {}
    return {n: operand_layout(op.attrs["atom"], n, var.type.shape) for n, var in enumerate(op.operands)}


def assign_layouts(function: Function, target: Target) -> bool:
    """Returns whether the function has tiles. The report counts the conversions that were added."""
    function.report["conversions"] = 0
    ops = list(function.body.walk())
    tiles = tiles_of(ops)
    if not tiles:
        return False

    groups = Groups(tiles)
    for op in ops:
        if op.name == "dot":
            groups.suggest(op.result, _demands(op)[2])
    for op in ops:
        for position, partner in partners(op):
            groups.join(partner, op.operands[position])
    for op in ops:
        if op.name == "load_tile":
            groups.suggest(op.result, target.tile_layout(op.result.type.shape))
    for op in ops:
        for position, layout in _demands(op).items():
            groups.suggest(op.operands[position], layout)
    for tile in tiles:
        groups.suggest(tile, target.tile_layout(tile.type.shape))
        tile.type = tile.type.with_layout(groups.layout(tile))

    rewriter = Rewriter(function, target)

    def convert_operands(op: Op) -> None:
        wanted = {position: partner.type.layout for position, partner in partners(op)} | _demands(op)
        for position, layout in wanted.items():
            tile = op.operands[position]
            if tile.type.layout != layout:
                op.operands[position] = rewriter.builder.emit(
                    "convert", [tile], tile.type.with_layout(layout)
                ).result
                function.report["conversions"] += 1
        rewriter.keep(op, convert_operands)

    rewriter.rewrite(function.body, convert_operands)
    return True
