"""The first pass: it cuts tiles into pieces whose sizes are powers of two, as 96 into 64 and 32.

Later passes then have linear layouts for every tile. They meet no `concatenate`, no `slice` but one that
fixes whole index bits, and no batch in a `dot` but along one axis of b.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import INDEX, tile_type
from terrazzo.lang.core.combiners import Fields, combined, emit_parts
from terrazzo.lang.core.promotion import coerce, is_power_of_two
from terrazzo.lang.core.values import Value, as_tile, emit, perform
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.dots import dot
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.slices import resized
from terrazzo.lang.ops.tiles import transpose, zeros
from terrazzo.passes.regions import (
    Pieces,
    Region,
    Shape,
    cuts,
    gathered,
    grouped,
    joined,
    rearranged,
    regions,
    reshaped,
    shape_of,
    sliced,
    unraveled,
)
from terrazzo.passes.rewriting import AccessOperands, TileExpander, tiles_of

# Pieces up to this many times the smallest are folded onto it, so that one reduction crosses the threads.
_MAX_FOLDED = 4


def _is_cut(var: Var) -> bool:
    return var.type.is_tile and not is_power_of_two(var.type.size)


def _needs_cutting(op: Op) -> bool:
    variables = (*op.operands, *op.results)
    is_batched = op.name == "dot" and len(op.result.type.shape) > 2
    return is_batched or op.name in ("slice", "concatenate", "take") or any(map(_is_cut, variables))


def _again(op: Op, fields: Fields, shape: Shape) -> Fields:
    """Emit all the parts of a reduction, a scan or a sort again, on pieces."""
    return emit_parts(
        op.name, fields, shape, **{name: each for name, each in op.attrs.items() if name != "part"}
    )


def cut_into_pieces(function: Function, target: Target) -> None:
    if any(map(_needs_cutting, function.body.walk())):
        _Cutter(function, target).run()


class _Cutter(TileExpander):
    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self.cut: dict[Var, Pieces] = {}
        # Of a reshaped tile that is cut: its first shape and those pieces. Reshaping back then costs nothing.
        self.unreshaped: dict[Var, tuple[Shape, Pieces]] = {}
        self.constants = {op.result: op.attrs["value"] for op in function.body.walk() if op.name == "const"}

    def handle(self, op: Op) -> None:
        if op.blocks or op.target is not None or _needs_cutting(op):
            super().handle(op)
        else:
            self.keep(op)

    def pieces(self, tile: Var) -> Pieces:
        if tile in self.cut:
            return self.cut[tile]
        # A named layout says nothing of the tiles that are made from this one's parts.
        is_named, shape = tile.type.layout is not None, tile.type.shape
        whole = emit("reshape", (Value(tile),), tile.type.with_layout(None)) if is_named else Value(tile)
        return {tuple(map(range, shape)): whole}

    def piece(self, var: Var, region: Region) -> Value:
        """Return the piece of an operand that broadcasts to a region. What is not cut stays whole."""
        if var not in self.cut:
            return Value(var)
        pairs = zip(region, var.type.shape, strict=True)
        return self.cut[var][tuple(cut if size > 1 else range(1) for cut, size in pairs)]

    def define(self, result: Var, pieces: Pieces) -> None:
        if _is_cut(result):
            self.cut[result] = pieces
        else:
            (whole,) = pieces.values()
            self.replacements[result] = whole.var

    def by_region(self, op: Op, make: Callable[[Region], Value]) -> None:
        self.define(op.result, {region: make(region) for region in regions(op.result.type.shape)})

    def repeated(self, op: Op, operands: list[Value], shape: Shape) -> Value:
        """Emit an operation again, on pieces."""
        return emit(op.name, operands, tile_type(op.result.type.dtype, shape), **op.attrs)

    def control(self, op: Op) -> None:
        for tile in filter(_is_cut, tiles_of([op])):
            self.cut[tile] = {
                region: Value(Var(tile_type(tile.type.dtype, shape_of(region))))
                for region in regions(tile.type.shape)
            }
            self.received[tile] = [piece.var for piece in self.cut[tile].values()]
        op.operands = [
            self.piece(var, region).var
            for var in op.operands
            for region in (regions(var.type.shape) if var in self.cut else [()])
        ]

    def compute(self, op: Op) -> None:
        assert op.name in ("const", "broadcast") or SPECS[op.name].is_elementwise, op.name
        self.by_region(
            op,
            lambda region: self.repeated(
                op, [self.piece(var, region) for var in op.operands], shape_of(region)
            ),
        )

    def expand_iota(self, op: Op) -> None:
        self.by_region(op, lambda region: span(region[0].start, len(region[0])).indices_tile())

    def expand_transpose(self, op: Op) -> None:
        axes, pieces = op.attrs["axes"], self.pieces(op.operands[0])
        self.define(
            op.result,
            {
                tuple(region[n] for n in axes): transpose(as_tile(tile), axes)
                for region, tile in pieces.items()
            },
        )

    def reshaped(self, tile: Var, shape: Shape) -> Pieces:
        old, pieces = self.unreshaped.get(tile) or (tile.type.shape, self.pieces(tile))
        return reshaped(pieces, old, shape)

    def expand_reshape(self, op: Op) -> None:
        (tile,) = op.operands
        self.unreshaped[op.result] = self.unreshaped.get(tile) or (tile.type.shape, self.cut[tile])
        self.define(op.result, self.reshaped(tile, op.result.type.shape))

    def expand_slice(self, op: Op) -> None:
        axis, start, step = (op.attrs[name] for name in ("axis", "start", "step"))
        pieces, size = self.pieces(op.operands[0]), op.result.type.shape[axis]
        self.define(op.result, rearranged(pieces, axis, axis + 1, (size,), lambda at: [at * step + start]))

    def expand_concatenate(self, op: Op) -> None:
        axis, size, pieces = op.attrs["axis"], 0, {}
        for operand in op.operands:
            for region, tile in self.pieces(operand).items():
                moved = range(size + region[axis].start, size + region[axis].stop)
                pieces[(*region[:axis], moved, *region[axis + 1 :])] = tile
            size += operand.type.shape[axis]
        self.define(op.result, rearranged(pieces, axis, axis + 1, (size,), lambda at: [at]))

    def expand_take(self, op: Op) -> None:
        (tile, indices), axis = op.operands, op.attrs["axis"]
        groups = grouped(self.pieces(tile), axis, axis + 1)
        self.by_region(
            op,
            lambda region: gathered(
                groups[region[:axis], region[axis + 1 :]], [self.piece(indices, region)], axis
            ),
        )

    def expand_map_atom(self, op: Op) -> None:
        *lanes, result_lanes = op.attrs["call"].lanes

        def mapped(region: Region) -> Value:
            *leading, last = region
            along = (range(last.start // result_lanes * n, last.stop // result_lanes * n) for n in lanes)
            operands = [self.piece(var, (*leading, cut)) for var, cut in zip(op.operands, along, strict=True)]
            return self.repeated(op, operands, shape_of(region))

        self.by_region(op, mapped)

    def expand_print(self, op: Op) -> None:
        """A print reads a tile's elements in row-major order, so it can be given a longer tile."""

        def padded(tile: Var) -> Var:
            shape, longer = tile.type.shape, (1 << tile.type.size.bit_length(),)
            (whole,) = rearranged(
                self.cut[tile], 0, len(shape), longer, partial(unraveled, shape=shape)
            ).values()
            return whole.var

        op.operands = [padded(var) if var in self.cut else var for var in op.operands]
        self.keep(op)

    def access(self, op: Op) -> None:
        """Expand a load, a store or an atomic. Indices that were flattened are cut as they were before."""
        tile, starts, *_ = AccessOperands.of(op)
        shapes = [
            self.unreshaped[start][0] if start in self.unreshaped else (size,)
            for start, size in zip(starts, tile.type.shape, strict=True)
        ]
        shape, pieces = sum(shapes, ()), {}
        axes = {2 + 3 * axis: axis for axis in range(len(starts))}
        tiles = {
            number: self.reshaped(var, shapes[axes[number]] if number in axes else shape)
            for number, var in enumerate(op.operands)
            if var.type.is_tile
        }
        for parts in product(*map(regions, shapes)):
            region, sizes = sum(parts, ()), tuple(prod(shape_of(part)) for part in parts)
            operands = [Value(var) for var in op.operands]
            for number in tiles.keys() - axes.keys():
                operands[number] = tiles[number][region].reshape(*sizes)
            for (number, axis), part in zip(axes.items(), parts, strict=True):
                if number in tiles:
                    operands[number] = tiles[number][part].reshape(sizes[axis])
                else:
                    start = self.constants.get(starts[axis], operands[number])
                    operands[number] = coerce(start + part[0].start, INDEX)
            if op.results:
                pieces[region] = self.repeated(op, operands, sizes).reshape(*shape_of(region))
            else:
                perform(op.name, *operands, **op.attrs)
        if op.results:
            self.unreshaped[op.result] = shape, pieces
            self.define(op.result, self.reshaped(op.result, tile.type.shape))

    expand_load_tile = expand_store_tile = expand_atomic_tile = access

    def along_axis(self, op: Op, expand: Callable[[list[Fields]], dict[Region, Fields]]) -> None:
        """Expand a reduction, a scan or a sort. `expand` maps the pieces along the axis to the result's."""
        axis = op.attrs["axis"]

        def fields(op: Op) -> list[Pieces]:
            groups = [grouped(self.pieces(var), axis, axis + 1) for var in op.operands]
            found: dict[Region, Fields] = {}
            for before, after in groups[0]:
                line = zip(*([each.tile for each in group[before, after]] for group in groups), strict=True)
                found |= {before + cut + after: pieces for cut, pieces in expand(list(line)).items()}
            return [{region: each[part] for region, each in found.items()} for part in range(len(groups))]

        self.define(op.result, self.jointly(op, fields))

    def expand_reduce(self, op: Op) -> None:
        axis, combine = op.attrs["axis"], op.attrs["combine"]
        merged = partial(combined, combine)

        def total(line: list[Fields]) -> dict[Region, Fields]:
            size, shape = line[-1][0].shape[axis], resized(line[0][0].shape, axis)
            if isinstance(combine, str) and line[0][0].shape[axis] <= _MAX_FOLDED * size:
                parts: list[Fields] = [
                    (sliced(tile, axis, range(start, start + size)),)
                    for (tile,) in line
                    for start in range(0, tile.shape[axis], size)
                ]
                line = [reduce(merged, parts)]
            return {(): reduce(merged, [_again(op, each, shape) for each in line])}

        self.along_axis(op, total)

    def expand_scan(self, op: Op) -> None:
        """A sort's axis is never cut, so it never comes to a carry."""
        axis, reverse = op.attrs["axis"], op.attrs.get("reverse")

        def scanned(line: list[Fields]) -> dict[Region, Fields]:
            found: dict[Region, Fields] = {}
            for cut, fields in list(zip(cuts(op.result.type.shape[axis]), line, strict=True))[
                :: -1 if reverse else 1
            ]:
                fields = _again(op, fields, fields[0].shape)
                for last in list(found.values())[-1:]:
                    end = range(last[0].shape[axis])[:1] if reverse else range(last[0].shape[axis])[-1:]
                    carry = [coerce(sliced(a, axis, end), b.type) for a, b in zip(last, fields, strict=True)]
                    fields = combined(op.attrs["combine"], tuple(carry), fields)
                found[(cut,)] = fields
            return found

        self.along_axis(op, scanned)

    expand_sort = expand_scan

    def expand_dot(self, op: Op) -> None:
        a, b, c, *scales = op.operands
        k_size = a.type.shape[-1]

        def scale(var: Var, line: range, k: range) -> Value:
            parts = var.type.shape[-1]  # along K, of a scaled atom's scales
            along = range(k.start * parts // k_size, k.stop * parts // k_size)
            return self.piece(var, (line, along)[: len(var.type.shape)])

        def chain(region: Region) -> Value:
            (*batch, m, n), total = region, self.piece(c, region)
            for k in cuts(k_size):
                factors = [scale(var, line, k) for var, line in zip(scales, region, strict=False)]
                right = self.piece(b, (*batch, k, n)[-len(b.type.shape) :])
                total = self.multiply(op, self.piece(a, (*batch, m, k)), right, total, factors)
            return total

        self.by_region(op, chain)

    def multiply(self, op: Op, a: Value, b: Value, total: Value, scales: list[Any]) -> Any:
        """Multiply pieces on the dot's atom, or on one that suits pieces too small for it.

        The rows of a batch are stacked, so that only b keeps a third axis.
        """
        rows, k, n = a.type.size // a.shape[-1], *b.shape[-2:]
        batch = b.type.size // (k * n)
        m, atom, suited = rows // batch, op.attrs["atom"], self.target.matrix_atom
        if not atom.divides((m, n, k)):
            # Zeros along K are cheaper than a sum that leaves the matrix unit's layout and comes back.
            while atom.divides((m, n, atom.shape[2])) and suited(a.dtype, (m, n, k)).threads < atom.threads:
                a, b = (
                    joined(each, zeros(each.shape, each.dtype), len(each.shape) - last)
                    for each, last in ((a, 1), (b, 2))
                )
                k *= 2
            if scales:
                return dot(as_tile(a), as_tile(b), as_tile(total), tuple(scales))
            atom = suited(a.dtype, (m, n, k))
        a, b = a.reshape(rows, k), b.reshape(*[batch] * (batch > 1), k, n)
        operands = a.to(atom.operand_dtype), b.to(atom.operand_dtype), total.reshape(rows, n), *scales
        return emit("dot", operands, tile_type(total.dtype, (rows, n)), **op.attrs | {"atom": atom}).reshape(
            *total.shape
        )
