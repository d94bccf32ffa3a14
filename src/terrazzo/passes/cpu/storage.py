"""Where a tile lives on a CPU: in a buffer of private memory, or fused into the one loop that reads it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DType, int64
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.memory import private
from terrazzo.lang.ops.tile_layouts import bits_of, offsets_of, weights_of
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.lang.ops.views import Tensor
from terrazzo.passes.layout import (
    VIEWS,
    LinearLayout,
    onto_source,
)
from terrazzo.passes.rewriting import whole_of

# Loops of at most this many vectors are unrolled, which lets small tiles live in registers.
UNROLL = 2
# These cost nothing to evaluate again, provided that their operand is stored or is one of them.
_FREE = {"const", "iota", "broadcast", "transpose", "slice"}
_MAX_TRANSPOSED_LANES = 16
_ZIPPED_BYTES = 16


def value_weights(type: Type) -> list[int]:
    assert type.layout is not None
    return weights_of(type.layout[1])


def for_each_vector(weights: Sequence[int], lane_bits: int, body: Callable[[LinearLayout], None]) -> None:
    """Trace a loop that calls `body` on each vector of a tile, in the order of `weights`."""
    first, rest = LinearLayout(values=tuple(weights[:lane_bits])), weights[lane_bits:]
    count_up(1 << len(rest), lambda counter, _: body(first.within(counter, rest)), unroll=UNROLL)


class Buffer:
    """Private memory that holds a tile's elements in the order of `weights`."""

    def __init__(self, type: Type, weights: Sequence[int] | None = None) -> None:
        self.weights = value_weights(type) if weights is None else list(weights)
        self.places = {weight: 1 << bit for bit, weight in enumerate(self.weights)}
        self.memory: Tensor = private(type.size, type.dtype).unchecked()

    def read(self, position: LinearLayout, shift: Value | None = None) -> Any:
        """Load the runs of adjacent elements that the position touches, and permute them into place."""
        stored = position.mapped(self.places)
        counted, run = [weight for _, weights in stored.loops for weight in weights], 1
        # Every second element is worth a load of them all.
        while run in stored.values or (2 * run in stored.values and run not in counted and shift is None):
            run *= 2
        above = offsets_of(sorted(weight for weight in stored.values if weight > run))
        starts, first = (
            [(stored.first & -run) + each for each in above],
            stored.loop_offset() + (0 if shift is None else shift),
        )
        loaded = concat(*(self.memory[lanes(first + start, run)] for start in starts))
        placed = {start: number * run for number, start in enumerate(starts)}
        return permute(loaded, [placed[offset - offset % run] + offset % run for offset in stored.offsets])

    def write(self, position: LinearLayout, values: Any) -> None:
        stored = position.mapped(self.places)
        offsets, first, run = stored.offsets, stored.loop_offset(), 1 << leading_bits(stored.values)
        for lane in range(0, len(offsets), run):
            self.memory[lanes(first + offsets[lane], run)] = values[lane : lane + run]


def leading_bits(weights: Sequence[int]) -> int:
    """Count the first weights that are 1, 2, 4 and so on, and so make a run of adjacent elements."""
    return next((bit for bit, weight in enumerate(weights) if weight != 1 << bit), len(weights))


class _Transposition(NamedTuple):
    """A move between two orders, by blocks that are read along one and written along the other."""

    reading: list[int]  # the lane bits of the vectors that are read
    writing: list[int]
    shared: int  # how many bits, at the start, they have in common

    @classmethod
    def between(cls, source: Sequence[int], result: Sequence[int], lanes: int) -> _Transposition | None:
        """Return None unless the orders are so unlike that a plain permute would move single elements."""
        count = len(bits_of(lanes))
        reading, writing = list(source[:count]), list(result[:count])
        shared = next((n for n, (a, b) in enumerate(zip(reading, writing, strict=True)) if a != b), count)
        is_block = len(writing) - shared > 1 and set(reading[shared:]).isdisjoint(writing)
        return cls(reading, writing, shared) if is_block else None

    def apply(self, vectors: dict[int, Any], dtype: DType) -> dict[int, Any]:
        """Transpose vectors, which are keyed by their first offsets.

        Each step is one instruction a vector: zips within 16 bytes, and then swaps of such parts.
        """
        held, near = self.reading, min(len(bits_of(_ZIPPED_BYTES // dtype.itemsize)), len(self.reading))
        steps = [(self.shared, near - 1, bit) for bit in reversed(self.writing[self.shared : near])]
        steps += [(n, n, self.writing[n]) for n in range(max(near, self.shared), len(held))]
        for low, high, bit in steps:
            places = {offset: lane for lane, offset in enumerate(offsets_of([*held, bit]))}
            evicted, held = held[high], [*held[:low], bit, *held[low:high], *held[high + 1 :]]
            vectors = {
                first + side: permute(
                    a, [places[side + each] for each in offsets_of(held)], vectors[first + bit]
                )
                for first, a in vectors.items()
                if not first & bit
                for side in (0, evicted)
            }
        return vectors


class TileStorage:
    """Every tile of a function, either stored in a buffer or fused into its reader."""

    def __init__(self, function: Function, target: Target) -> None:
        self.target = target
        # As many lanes as a register has bytes: whole registers of FP8, and four of float32 in flight.
        self.lane_bits = len(bits_of(target.vector_bytes))
        self.fused = _fused_tiles(function, lambda op: self._transposition(op) is not None)
        self.order = {tile: number for number, tile in enumerate(reversed(self.fused), 1)}
        self.buffers: dict[Var, Buffer] = {}
        # For a fused tile, the stored ones that it reads, and whether it reads each only in its own place.
        self._sources: dict[Var, dict[Var, bool]] = {}
        for tile, op in reversed(self.fused.items()):
            self._sources[tile] = self._read_by(op)
        self._dying = self._find_dying(function)

    def sources(self, tile: Var) -> dict[Var, bool]:
        return self._sources.get(tile, {tile: True})

    def _read_by(self, op: Op) -> dict[Var, bool]:
        found: dict[Var, bool] = {}
        for number, var in enumerate(op.operands):
            keeps_place = SPECS[op.name].is_elementwise or (op.name, number) == ("dot", 2)
            for source, is_in_place in self.sources(var).items() if var.type.is_tile else ():
                found[source] = found.get(source, True) and is_in_place and keeps_place
        return found

    def _find_dying(self, function: Function) -> dict[Op, list[Var]]:
        """Find the tiles that each operation is the last to read, and reads only where it writes."""
        last: dict[Var, Op | None] = {}
        homes: dict[Var, Op | None] = {}  # the innermost loop around each definition

        def visit(block: Block, loop: Op | None) -> None:
            homes.update(dict.fromkeys(block.params, loop))
            for op in block.ops:
                homes.update(dict.fromkeys(op.results, loop))
                if not (op.results and op.result in self.fused):
                    for tile, is_in_place in self._read_by(op).items():
                        last[tile] = op if is_in_place and homes[tile] is loop else None
                for inner in op.blocks:
                    visit(inner, op if op.name == "loop" else loop)

        visit(function.body, None)
        # A reduction, scan or sort that is written twice is computed once, into one buffer.
        parts = {
            op.result: (whole_of(op), op.attrs["part"]) for op in function.body.walk() if "part" in op.attrs
        }
        holders, dying = Counter(parts.values()), defaultdict(list)
        for tile, reader in last.items():
            if reader is not None and (tile not in parts or holders[parts[tile]] == 1):
                dying[reader].append(tile)
        return dying

    def allocate(self, op: Op) -> Buffer:
        """Give an operation's result a buffer: that of an operand which it can overwrite, if there is one."""
        type = op.result.type
        spare = (self.buffers[tile] for tile in self._dying.get(op, ()) if tile.type == type)
        buffer = next((each for each in spare if each.weights == value_weights(type)), None) or Buffer(type)
        self.buffers[op.result] = buffer
        return buffer

    def fill(self, buffer: Buffer, read: Callable[[LinearLayout], Any]) -> Buffer:
        for_each_vector(
            buffer.weights, self.lane_bits, lambda position: buffer.write(position, read(position))
        )
        return buffer

    def _transposition(self, op: Op) -> _Transposition | None:
        if op.name not in ("transpose", "convert"):
            return None
        source, result = value_weights(op.operands[0].type), value_weights(op.result.type)
        if op.name == "transpose":
            onto_result = {to: weight for weight, to in onto_source(op).items()}
            source = [onto_result[weight] for weight in source]
        width = min(self.target.vector_bytes // op.result.type.dtype.itemsize, _MAX_TRANSPOSED_LANES)
        return _Transposition.between(source, result, width)

    def store(self, op: Op) -> None:
        """Compute the whole of an operation's result."""
        buffer, plan = self.allocate(op), self._transposition(op)
        if plan is None:
            self.fill(buffer, partial(self.compute, op))
            return

        def move_block(counter: Any, _: None) -> None:
            corner = LinearLayout().within(counter, rest)
            vectors = {
                first: self.compute(op, corner._replace(values=tuple(plan.reading), first=first))
                for first in offsets_of(plan.writing[plan.shared :])
            }
            for first, values in plan.apply(vectors, op.result.type.dtype).items():
                buffer.write(corner._replace(values=tuple(plan.writing), first=first), values)

        rest = [bit for bit in buffer.weights if bit not in plan.reading + plan.writing]
        count_up(1 << len(rest), move_block)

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
        return sorted(found.values(), key=lambda item: self.order.get(item[0], 0))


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


def _fused_tiles(function: Function, transposes: Callable[[Op], bool]) -> dict[Var, Op]:
    """Find the tiles that need no buffer, since one loop reads each element once, the last first."""
    fused: dict[Var, Op] = {}
    # The loops that read each tile, with the block of each; None stands for reading it many times.
    readers: defaultdict[Var, set[tuple[Block, object] | None]] = defaultdict(set)

    def visit(block: Block) -> None:
        for op in reversed(block.ops):
            for inner in op.blocks:
                visit(inner)
            reader: tuple[Block, object] | None = (block, whole_of(op) if "part" in op.attrs else op)
            if len(op.results) == 1 and op.result.type.is_tile and not op.blocks:
                ours = readers[op.result]
                only = next(iter(ours)) if len(ours) == 1 else None
                if (op.name in _FREE and not transposes(op)) or op.name == "reshape":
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
