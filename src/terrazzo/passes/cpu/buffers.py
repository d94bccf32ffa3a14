"""Where tiles live on a CPU: in buffers of private memory, or fused into the loop that consumes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from terrazzo.formats.dtypes import int64
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.memory import private
from terrazzo.lang.ops.tile_layouts import offsets_of, weights_of
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.lang.ops.views import Tensor
from terrazzo.passes.layout.linear import VIEWS, LinearLayout, onto_source

# Loops of at most this many vectors are unrolled, which lets small tiles live in registers.
UNROLL = 2
# These cost nothing to evaluate again, provided that their operand is stored or is one of them.
_FREE = {"const", "iota", "broadcast", "transpose"}


def value_weights(type: Type) -> list[int]:
    assert type.layout is not None
    return weights_of(type.layout[1])


def for_each_vector(weights: Sequence[int], lane_bits: int, body: Callable[[LinearLayout], None]) -> None:
    """Trace a loop that calls `body` on each vector of a tile, in the order of `weights`."""
    vector, rest = LinearLayout(values=tuple(weights[:lane_bits])), weights[lane_bits:]
    count_up(1 << len(rest), lambda counter, _: body(vector.within(counter, rest)), unroll=UNROLL)


class Buffer:
    """Private memory that holds a tile's elements in the order of `weights`."""

    def __init__(self, type: Type, weights: Sequence[int] | None = None) -> None:
        self.weights = value_weights(type) if weights is None else list(weights)
        self.places = {weight: 1 << bit for bit, weight in enumerate(self.weights)}
        self.memory: Tensor = private(type.size, type.dtype).unchecked()

    def read(self, position: LinearLayout) -> Any:
        """Load the runs of adjacent elements that the position touches, and permute them into place."""
        stored = position.mapped(self.places)
        run = 1
        while run in stored.values:
            run *= 2
        starts = offsets_of(sorted(weight for weight in stored.values if weight > run))
        first = stored.loop_offset()
        loaded = concat(*(self.memory[lanes(first + start, run)] for start in starts))
        where = {start: number * run for number, start in enumerate(starts)}
        return permute(loaded, [where[offset - offset % run] + offset % run for offset in stored.offsets])

    def write(self, position: LinearLayout, values: Any) -> None:
        stored = position.mapped(self.places)
        offsets, first = stored.offsets, stored.loop_offset()
        if offsets == list(range(len(offsets))):
            self.memory[lanes(first, len(offsets))] = values
        else:
            for lane, offset in enumerate(offsets):
                self.memory[first + offset] = values[lane]


class TileStorage:
    """Every tile of a function, either stored in a buffer or fused into its reader."""

    def __init__(self, fused: dict[Var, Op], lane_bits: int) -> None:
        self.fused = fused
        self.lane_bits = lane_bits
        self.buffers: dict[Var, Buffer] = {}

    def fill(self, buffer: Buffer, read: Callable[[LinearLayout], Any]) -> Buffer:
        for_each_vector(
            buffer.weights, self.lane_bits, lambda position: buffer.write(position, read(position))
        )
        return buffer

    def stored_in(self, tile: Var) -> set[Buffer]:
        """Return the buffers that reading this tile touches."""
        return {
            self.buffers[each] for each, _ in self._inputs([tile], LinearLayout()) if each in self.buffers
        }

    def read(self, tile: Var, position: LinearLayout) -> Any:
        """Load or compute one vector of a tile."""
        op = self.fused.get(tile)
        return self.buffers[tile].read(position) if op is None else self.compute(op, position)

    def compute(self, root: Op, position: LinearLayout) -> Any:
        """Compute one vector of an operation's result."""
        values: dict[object, Any] = {}
        for tile, place in self._inputs(root.operands, _operand_position(root, position)):
            op = self.fused.get(tile)
            values[tile, place.key] = (
                self.buffers[tile].read(place) if op is None else _apply(op, place, values)
            )
        return _apply(root, position, values)

    def _inputs(self, roots: list[Var], position: LinearLayout) -> list[tuple[Var, LinearLayout]]:
        """List the roots and all that is fused into them, operands first. Chains are too long to recurse."""
        found: dict[object, tuple[Var, LinearLayout]] = {}
        pending = [(root, position) for root in roots]
        while pending:
            tile, place = pending.pop()
            if tile.type.is_tile and (tile, place.key) not in found:
                found[tile, place.key] = tile, place
                if op := self.fused.get(tile):
                    pending += [(var, _operand_position(op, place)) for var in op.operands]
        return sorted(found.values(), key=lambda item: (item[0] in self.fused, item[0].serial))


def _operand_position(op: Op, position: LinearLayout) -> LinearLayout:
    is_view = op.name in VIEWS and op.operands[0].type.is_tile
    return position.mapped(onto_source(op)) if is_view else position


def _apply(op: Op, position: LinearLayout, values: dict[object, Any]) -> Any:
    type = vector_type(op.result.type.dtype, 1 << len(position.values))
    key = _operand_position(op, position).key
    operands = [values[var, key] if var.type.is_tile else Value(var) for var in op.operands]
    if op.name == "iota":
        return vector(position.offsets, int64) + position.loop_offset()
    if op.name in (*VIEWS, "convert"):
        return coerce(operands[0], type)
    return emit(op.name, operands, type, **op.attrs)


def fused_tiles(function: Function) -> dict[Var, Op]:
    """Find the tiles that need no buffer, since one loop reads each element once, and their definitions."""
    fused: dict[Var, Op] = {}
    # The loops that read each tile, with the block of each; None stands for reading it many times.
    readers: defaultdict[Var, set[tuple[Block, object] | None]] = defaultdict(set)

    def visit(block: Block) -> None:
        for op in reversed(block.ops):
            for inner in op.blocks:
                visit(inner)
            reader: tuple[Block, object] | None = (block, op)
            if len(op.results) == 1 and op.result.type.is_tile and not op.blocks:
                ours = readers[op.result]
                only = next(iter(ours)) if len(ours) == 1 else None
                if op.name in _FREE or op.name == "reshape":
                    fused[op.result] = op
                    reader = only if op.name == "reshape" else None
                elif SPECS[op.name].is_elementwise and only is not None and only[0] is block:
                    fused[op.result] = op
                    reader = only
            for number, var in enumerate(op.operands):
                if op.receivers:
                    readers[var].add((block, (op, number)))
                else:
                    rereads = number < 2 if op.name == "dot" else op.name.endswith("_tile") and number > 1
                    readers[var].add(None if rereads else reader)

    visit(function.body)
    return fused
