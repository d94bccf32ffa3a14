"""Chooses the dots that run on warpgroup atoms, and finds or puts their operands in shared memory.

Such an operand becomes a `shared_matrix`, which no thread loads. It is a pipelined tile's buffer, a view of
shared memory that has a canonical layout, or else a buffer that is written for this dot.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

from terrazzo.formats.dtypes import uint8
from terrazzo.ir.effects import WRITES
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.types import pointer_type
from terrazzo.lang.core.builder import Builder
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.warpgroups import (
    GROUP_ROWS,
    MAX_ROW_BYTES,
    SWIZZLE_ALIGNMENT,
    SharedMatrix,
    row_swizzle,
)
from terrazzo.lang.ops.grid import barrier
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.views import retype_pointer
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.dataflow import arrays_of, pointer_sources, wants_whole_rows
from terrazzo.passes.gpu.dot import A, B
from terrazzo.passes.gpu.fragments import moved
from terrazzo.passes.gpu.placement import Arrangement
from terrazzo.passes.gpu.tile_access import contiguous_axis
from terrazzo.passes.layout import VIEWS, LinearLayout, onto_source
from terrazzo.passes.rewriting import AccessOperands, remove_dead_code
from terrazzo.passes.warpgroups.waits import releases_operands


def choose_warpgroup_atoms(function: Function, target: Target) -> None:
    """Give the attribute `warpgroup` to each dot that is large enough, and that allows the atom's sums."""
    for dot in (op for op in function.body.walk() if op.name == "dot"):
        atom = next((each for each in target.warpgroup_atoms if each.wave_atom is dot.attrs["atom"]), None)
        if atom is None:
            continue
        if target.threads < atom.threads or dot.result.type.shape[0] < atom.rows:
            why = f"{atom} needs {atom.rows} rows and {atom.threads} threads"
        elif len(dot.operands[B].type.shape) > 2 or any(var.type.layout for var in dot.operands):
            why = f"{atom} takes no batch and no named layout"
        elif atom.promotes_every and not (function.fast_math or dot.attrs.get("fast")):
            why = f'{atom} is less accurate, and needs precision="fast"'
        else:
            dot.attrs["warpgroup"] = atom
            continue
        function.remark(dot, "matrix", f"on {atom.wave_atom}: {why}")


def origin_of(tile: Var, definitions: Mapping[Var, Op]) -> tuple[Var, LinearLayout]:
    """Find the tile of which this one is a view, and where this one's bits lie in it."""
    position = LinearLayout(values=tuple(bits_of(tile.type.size)))
    while (op := definitions.get(tile)) and op.name in VIEWS and op.operands[0].type.is_tile:
        tile, position = op.operands[0], position.mapped(onto_source(op))
    return tile, position


class _Memory(NamedTuple):
    """A tile in shared memory: its first byte, each bit's bytes, and the width that selects its swizzle."""

    places: Mapping[int, int]
    width: int
    first: int = 0

    @classmethod
    def in_panels(cls, tile: Var, along: int) -> _Memory:
        """Lay a tile out for a matrix unit, contiguous along an axis."""
        itemsize, columns = tile.type.dtype.itemsize, axis_bits(tile.type.shape, along)
        row = columns[: len(bits_of(MAX_ROW_BYTES // itemsize))]
        order = [*row, *(bit for bit in bits_of(tile.type.size) if bit not in columns), *columns[len(row) :]]
        return cls({bit: itemsize << n for n, bit in enumerate(order)}, itemsize << len(row))

    def arrangement(self, itemsize: int) -> Arrangement:
        swizzle = row_swizzle(self.width)
        flips = {bit: (swizzle(place) ^ place) // itemsize for bit, place in self.places.items()}
        places = {bit: place // itemsize for bit, place in self.places.items()}
        return Arrangement(places, {bit: flip for bit, flip in flips.items() if flip})

    def matrix(self, dot: Op, number: int, position: LinearLayout) -> SharedMatrix | None:
        """Describe the operand at `position` in this tile, if the dot's atom can read it there."""
        type, placed = dot.operands[number].type, position.mapped(self.places)
        across = len(bits_of(type.shape[1]))
        lines, ks = (placed.values[across:], placed.values[:across])[:: 1 if number == A else -1]
        matrix = SharedMatrix(type.dtype.itemsize, self.width, lines, ks, self.first + placed.first)
        is_readable = self.width >= CHUNK_BYTES and (matrix.is_k_major or dot.attrs["warpgroup"].transposes)
        return matrix if is_readable and matrix.is_canonical else None


def bind_operands(function: Function, target: Target) -> None:
    """Replace the operands of the chosen dots by matrices in shared memory."""
    if any("warpgroup" in op.attrs for op in function.body.walk()):
        _Binder(function, target).run()
        remove_dead_code(function)


class _Binder:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.builder = function, Builder(function, target)
        self.ops, self.known = list(function.body.walk()), KnownValues(function)
        self.definitions = {var: op for op in self.ops for var in op.results}
        self.parents = {inner: (op, block) for op in self.ops for block in op.blocks for inner in block.ops}
        self.writers: defaultdict[int, list[Op]] = defaultdict(list)
        for op in (each for each in self.ops if each.name in ("stage_copy", "stage_write")):
            self.writers[op.attrs["buffer"]].append(op)
        self.sources, self.buffers = pointer_sources(function), dict[int, _Memory]()
        self.numbers = count(-1, -1)  # of new buffers
        # Operands that are written just before their dots all take turns in one buffer.
        self.scratch = Op("alloc", [], [Var(pointer_type(uint8, "shared"))], {"size": 0})

    def run(self) -> None:
        may_swap = not wants_whole_rows(self.ops)
        with self.builder.active():
            for dot in (op for op in self.ops if "warpgroup" in op.attrs):
                self.builder.location = dot.location
                self.function.remark(dot, "matrix", self.bind(dot, may_swap))
        if self.scratch.attrs["size"]:
            self.scratch.attrs["align"] = SWIZZLE_ALIGNMENT
            self.function.body.ops.insert(0, self.scratch)

    def bind(self, dot: Op, may_swap: bool) -> str:
        """Bind a dot's operands, or return it to its wave's atom. Say what was done."""
        atom, (source, _) = dot.attrs["warpgroup"], self.source_of(dot.operands[B])
        if dot.name == "tensor_dot":
            if self.find(dot, A) and self.find(dot, B):
                return f"on {atom}, into tensor memory"
            raise CompileError(
                "an accumulator's dot reads a and b in place, so each should be loaded from a buffer of "
                "a tz.Ring or tz.swizzled_shared, with no barrier, arrival or shared store before the dot",
                dot.location,
            )
        if self.find(dot, B):
            return f"on {atom}, with {'both operands' if self.find(dot, A) else 'b'} in shared memory"
        if source is not None and _is_shared_load(source):
            del dot.attrs["warpgroup"]
            return f"on {atom.wave_atom}: b's view has no canonical layout, or may change before the dot"
        if may_swap and dot.result.type.shape[1] >= atom.rows and self.find(dot, A):
            dot.attrs["swapped"] = True
            return f"on {atom}, transposed, with a in shared memory"
        self.stage(dot)
        self.find(dot, A)
        return f"on {atom}, after b is written to shared memory"

    def source_of(self, tile: Var) -> tuple[Op | None, LinearLayout]:
        origin, position = origin_of(tile, self.definitions)
        return self.definitions.get(origin), position

    def find(self, dot: Op, number: int) -> bool:
        """Bind an operand where it lies, if that is in shared memory and the atom can read it."""
        source, position = self.source_of(dot.operands[number])
        if source is None:
            return False
        with self.builder.inside(before := Block()):
            if source.name == "stage_read":
                found = self.in_buffer(source, dot, number, position)
            elif _is_shared_load(source) and self.stays_unchanged(source, dot):
                found = self.in_view(source, dot, number, position)
            else:
                found = None
            if found is None:
                return False
            self.replace(dot, number, *found, is_fenced=self.is_fenced(source.operands[0]))
        self.insert(before, dot)
        return True

    def replace(self, dot: Op, number: int, pointer: Value, matrix: SharedMatrix, **attrs: bool) -> None:
        """Constant offsets go into the matrix, so that a stage's operands share one address."""
        type, start = dot.operands[number].type, pointer.var
        while (op := self.definitions.get(start)) and op.name in ("offset", "bitcast"):
            if op.name == "offset" and op.operands[1] not in self.known.constants:
                break
            moves = self.known.constants[op.operands[1]] * start.type.dtype.itemsize if op.operands[1:] else 0
            start, matrix = op.operands[0], matrix._replace(first=matrix.first + moves)
        pointer = Value(start) if start.type.dtype is type.dtype else retype_pointer(Value(start), type.dtype)
        dot.operands[number] = emit("shared_matrix", (pointer,), type, matrix=matrix, **attrs).var

    def insert(self, traced: Block, before: Op) -> None:
        ops = (self.parents[before][1] if before in self.parents else self.function.body).ops
        at = ops.index(before)
        ops[at:at] = traced.ops

    def allocation(self, op: Op) -> Op:
        """Follow an access's pointer back as far as is known, which is usually to its `alloc`."""
        while (source := self.definitions.get(op.operands[0])) and source.name in ("offset", "bitcast"):
            op = source
        return source or op

    def is_fenced(self, pointer: Var) -> bool:
        """Whether the matrix unit sees what is in a buffer with no proxy fence by its readers."""
        arrays = map(self.definitions.get, arrays_of(pointer, self.sources))
        return all(each and each.attrs.keys() & {"by_tma", "is_fenced"} for each in arrays)

    def enclosing(self, op: Op) -> Iterator[Op]:
        while op in self.parents:
            op = self.parents[op][0]
            yield op

    def loops_between(self, definition: Op | None, dot: Op) -> list[Op]:
        """List the loops that hold a dot but not an earlier operation, the innermost first."""
        outer = () if definition is None else list(self.enclosing(definition))
        return [op for op in self.enclosing(dot) if op.name == "loop" and op not in outer]

    # Buffers of pipelined or resident tiles

    def axes_to_try(self, tile: Var, writer: Op) -> list[int]:
        """List the axes along which a buffer could be contiguous, the best first."""
        if "along" in writer.attrs:
            return [writer.attrs["along"]]
        axes = list(range(len(tile.type.shape)))[::-1]
        source, position = self.source_of(tile)
        while source is not None and source.name == "cast":
            source, inner = self.source_of(source.operands[0])
            position = position.mapped({1 << n: bit for n, bit in enumerate(inner.values)})
        if source is None or source.name != "load_tile":
            return axes
        along = contiguous_axis(source, self.known)
        bits = [] if along is None else axis_bits(source.result.type.shape, along)
        nearest = sum(1 << n for n, bit in enumerate(position.values) if bit in bits[:1])
        return sorted(axes, key=lambda axis: nearest not in axis_bits(tile.type.shape, axis))

    def in_buffer(
        self, read: Op, dot: Op, number: int, position: LinearLayout
    ) -> tuple[Value, SharedMatrix] | None:
        """The first dot to read a buffer lays it out."""
        buffer, writers = read.attrs["buffer"], self.writers[read.attrs["buffer"]]
        loads = (op.result for op in self.ops if op.name == "load_tile" and op.attrs.get("buffer") == buffer)
        tile = next(loads, writers[0].operands[1] if writers[0].name == "stage_write" else read.result)
        memories = [_Memory.in_panels(tile, axis) for axis in self.axes_to_try(tile, writers[0])]
        for memory in [self.buffers[buffer]] if buffer in self.buffers else memories:
            if matrix := memory.matrix(dot, number, position):
                self.buffers[buffer], self.allocation(read).attrs["align"] = memory, SWIZZLE_ALIGNMENT
                for writer in writers:
                    writer.attrs["arrangement"] = memory.arrangement(matrix.itemsize)
                return Value(read.operands[0]), matrix
        return None

    # Views

    def stays_unchanged(self, load: Op, dot: Op) -> bool:
        """Whether a view holds, whenever the dot runs, what an earlier load found there."""
        *_, last = Block(ops=self.loops_between(load, dot)[-1:] or [dot]).walk()
        return not any(
            releases_operands(op) or _writes_shared_memory(op)
            for op in self.ops[self.ops.index(load) : self.ops.index(last)]
        )

    def in_view(
        self, load: Op, dot: Op, number: int, position: LinearLayout
    ) -> tuple[Value, SharedMatrix] | None:
        (tile, starts, extents, strides, origin), known = AccessOperands.of(load), self.known
        shape, itemsize, swizzle = tile.type.shape, tile.type.dtype.itemsize, load.attrs["swizzle"]
        width = CHUNK_BYTES << (swizzle.bits if swizzle else 0)
        if width > MAX_ROW_BYTES or (width > CHUNK_BYTES and swizzle != row_swizzle(width, itemsize)):
            return None
        if any(var.type.is_tile for var in starts) or any(var not in known.constants for var in strides):
            return None
        if load.attrs["checked"] and not all(
            (bounds := known.bounds(start, at=load))[0] >= 0
            and bounds[1] + size <= known.bounds(extent, at=load)[0]
            for start, size, extent in zip(starts, shape, extents, strict=True)
        ):
            return None
        steps = [known.constants[var] for var in strides]
        terms = [(origin, 1), *zip(starts, steps, strict=True)]
        varying = [(var, step) for var, step in terms if var not in known.constants]
        period, pointer = GROUP_ROWS * width, load.operands[0]
        if known.divisor(pointer) < period or min(steps) < 0:
            return None
        if any(known.divisor(var) * step * itemsize % period for var, step in varying):
            return None
        places = {
            bit: step * itemsize << n
            for axis, step in enumerate(steps)
            for n, bit in enumerate(axis_bits(shape, axis))
        }
        first = sum(known.constants.get(var, 0) * step for var, step in terms) * itemsize
        matrix = _Memory(places, width, first).matrix(dot, number, position)
        return matrix and (moved(Value(pointer), sum(Value(var) * step for var, step in varying)), matrix)

    # Operands in registers

    def stage(self, dot: Op) -> None:
        """Write b to shared memory: once, if it comes from outside the dot's loop."""
        operand = dot.operands[B]
        choices = origin_of(operand, self.definitions), origin_of(operand, {})
        tile, memory, matrix = next(
            (tile, memory, matrix)
            for tile, position in choices
            if tile.type.size == operand.type.size
            for memory in (_Memory.in_panels(tile, axis) for axis in self.axes_to_try(tile, dot))
            if (matrix := memory.matrix(dot, B, position))
        )
        loops = self.loops_between(self.definitions[tile], dot) if tile in self.definitions else []
        size = tile.type.size * tile.type.dtype.itemsize
        with self.builder.inside(written := Block()):
            if loops:
                start = emit("alloc", (), self.scratch.result.type, size=size, align=SWIZZLE_ALIGNMENT)
            else:
                start, self.scratch.location = Value(self.scratch.result), dot.location
                self.scratch.attrs["size"] = max(self.scratch.attrs["size"], size)
            pointer, arrangement = retype_pointer(start, tile.type.dtype), memory.arrangement(matrix.itemsize)
            barrier(memory="shared")  # slower waves may still read what was there
            perform("stage_write", pointer, Value(tile), buffer=next(self.numbers), arrangement=arrangement)
            perform("proxy_fence")
            barrier(memory="shared")
            self.replace(dot, B, pointer, matrix, is_fenced=True)
        self.insert(written, loops[-1] if loops else dot)


def _is_shared_load(op: Op) -> bool:
    return op.name == "load_tile" and op.operands[0].type.space == "shared"


def _writes_shared_memory(op: Op) -> bool:
    return op.name in (*WRITES, "copy") and op.operands[0].type.space == "shared"
