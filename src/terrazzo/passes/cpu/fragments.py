"""A thread's part of each tile: where it is stored, and how to get a vector of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.formats.dtypes import int64
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.memory import private
from terrazzo.lang.ops.tile_layouts import axis_bits, mode_of, offsets_of, weights_of
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.lang.ops.views import Tensor

# Loops of at most this many vectors are unrolled, which lets small tiles live in registers.
UNROLL = 2


@dataclass(frozen=True, eq=False)
class Position:
    """A vector of a tile's elements, by the weight of each bit of the lane and of the loop counters."""

    lanes: tuple[int, ...]
    loops: tuple[tuple[Any, tuple[int, ...]], ...] = ()

    def within(self, counter: Any, weights: Sequence[int]) -> Position:
        return Position(self.lanes, (*self.loops, (counter, tuple(weights))))

    def mapped(self, new_weights: dict[int, int]) -> Position:
        """The same elements in a related tile. A bit that the map lacks is dropped."""

        def translate(weights: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new_weights.get(weight, 0) for weight in weights)

        return Position(translate(self.lanes), tuple((count, translate(bits)) for count, bits in self.loops))

    def first_offset(self) -> Any:
        return sum(mode_of(weights)(counter) for counter, weights in self.loops if any(weights))

    @property
    def key(self) -> object:
        return self.lanes, tuple(weights for _, weights in self.loops)


def value_weights(type: Type) -> list[int]:
    assert type.layout is not None
    return weights_of(type.layout[1])


def for_each_vector(weights: Sequence[int], lane_bits: int, body: Callable[[Position], None]) -> None:
    """Visits the elements in the order of `weights`."""
    vector, rest = Position(tuple(weights[:lane_bits])), weights[lane_bits:]
    count_up(1 << len(rest), lambda counter, _: body(vector.within(counter, rest)), unroll=UNROLL)


class Buffer:
    """Private memory that holds a tile's elements in the order of `weights`."""

    def __init__(self, type: Type, weights: Sequence[int] | None = None) -> None:
        self.weights = value_weights(type) if weights is None else list(weights)
        self.places = {weight: 1 << bit for bit, weight in enumerate(self.weights)}
        self.memory: Tensor = private(type.size, type.dtype).unchecked()

    def read(self, position: Position) -> Any:
        """Loads the runs of adjacent elements that the position touches, and permutes them into place."""
        stored = position.mapped(self.places)
        run = 1
        while run in stored.lanes:
            run *= 2
        starts, first = (
            offsets_of(sorted(weight for weight in stored.lanes if weight > run)),
            stored.first_offset(),
        )
        loaded = concat(*(self.memory[lanes(first + start, run)] for start in starts))
        where = {start: number * run for number, start in enumerate(starts)}
        return permute(
            loaded, [where[offset - offset % run] + offset % run for offset in offsets_of(stored.lanes)]
        )

    def write(self, position: Position, values: Any) -> None:
        stored = position.mapped(self.places)
        offsets, first = offsets_of(stored.lanes), stored.first_offset()
        if offsets == list(range(len(offsets))):
            self.memory[lanes(first, len(offsets))] = values
        else:
            for lane, offset in enumerate(offsets):
                self.memory[first + offset] = values[lane]


class Fragments:
    """Every tile of a function: stored in a buffer, or fused into its reader."""

    def __init__(self, fused: dict[Var, Op], lane_bits: int) -> None:
        self.fused = fused
        self.lane_bits = lane_bits
        self.buffers: dict[Var, Buffer] = {}

    def fill(self, buffer: Buffer, read: Callable[[Position], Any]) -> Buffer:
        for_each_vector(
            buffer.weights, self.lane_bits, lambda position: buffer.write(position, read(position))
        )
        return buffer

    def stored_in(self, tile: Var) -> set[Buffer]:
        """The buffers that reading this tile touches."""
        return {self.buffers[each] for each, _ in self._inputs([tile], Position(())) if each in self.buffers}

    def read(self, tile: Var, position: Position) -> Any:
        """A vector of the tile."""
        op = self.fused.get(tile)
        return self.buffers[tile].read(position) if op is None else self.compute(op, position)

    def compute(self, root: Op, position: Position) -> Any:
        """A vector of the operation's result."""
        values: dict[object, Any] = {}
        for tile, place in self._inputs(root.operands, _operand_position(root, position)):
            op = self.fused.get(tile)
            values[tile, place.key] = (
                self.buffers[tile].read(place) if op is None else _apply(op, place, values)
            )
        return _apply(root, position, values)

    def _inputs(self, roots: list[Var], position: Position) -> list[tuple[Var, Position]]:
        """The roots and all that is fused into them, operands first. Chains are too long for recursion."""
        found: dict[object, tuple[Var, Position]] = {}
        pending = [(root, position) for root in roots]
        while pending:
            tile, place = pending.pop()
            if tile.type.is_tile and (tile, place.key) not in found:
                found[tile, place.key] = tile, place
                if op := self.fused.get(tile):
                    pending += [(var, _operand_position(op, place)) for var in op.operands]
        return sorted(found.values(), key=lambda item: (item[0] in self.fused, item[0].serial))


def _operand_position(op: Op, position: Position) -> Position:
    if op.name not in ("broadcast", "transpose") or not op.operands[0].type.is_tile:
        return position
    source, result = op.operands[0].type.shape, op.result.type.shape
    weights: dict[int, int] = {}
    for axis, source_axis in enumerate(op.attrs.get("axes", range(len(result)))):
        weights.update(zip(axis_bits(result, axis), axis_bits(source, source_axis), strict=False))
    return position.mapped(weights)


def _apply(op: Op, position: Position, values: dict[object, Any]) -> Any:
    type = vector_type(op.result.type.dtype, 1 << len(position.lanes))
    key = _operand_position(op, position).key
    operands = [values[var, key] if var.type.is_tile else Value(var) for var in op.operands]
    if op.name == "iota":
        return vector(offsets_of(position.lanes), int64) + position.first_offset()
    if op.name in ("broadcast", "transpose", "reshape", "convert"):
        return coerce(operands[0], type)
    return emit(op.name, operands, type, **op.attrs)
