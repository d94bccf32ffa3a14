"""Pipelines the loads in a plain kernel's loops: each iteration fetches the tiles of the next.

A loop is pipelined if it holds a dot, since such a kernel has too few waves to hide a load's latency.
Its tiles go through shared memory, from where each use reads them in the layout that it needs.

    by an asynchronous copy                      through registers

    copy tile 0 to stage 0                       next = load tile 0
    loop:                                        loop:
        await the copy; barrier                      barrier; write next to the stage; barrier
        copy the next tile to the other stage        next = load the next tile
        compute from this stage                      compute from the stage

A loop that only accumulates on warpgroup atoms gets a third stage, so that its products may run on into the
next iteration.

A fetch repeats the operations that give the next iteration's addresses, and the tests that would stop the
loop before its loads. So it reads nothing that the kernel as written would not.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate, count
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import int32, uint8
from terrazzo.ir.effects import global_accesses
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, pointer_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import Builder, current
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, CopyAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.warpgroups import SWIZZLE_ALIGNMENT
from terrazzo.lang.ops.grid import barrier
from terrazzo.lang.ops.instructions import await_copies, commit_copies
from terrazzo.lang.ops.pipeline import MAX_PADDED_ROW_BYTES, PADDINGS
from terrazzo.lang.ops.views import retype_pointer
from terrazzo.passes.gpu.analysis import LOADS, KnownValues
from terrazzo.passes.gpu.dataflow import Tensors, dot_operand_sources, uses_matrix_unit
from terrazzo.passes.gpu.fragments import moved
from terrazzo.passes.gpu.tile_access import contiguous_axis
from terrazzo.passes.layout import VIEWS
from terrazzo.passes.pipelining.resident import keep_operands_resident
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT, allocated_bytes
from terrazzo.passes.rewriting import (
    AccessOperands,
    cloned,
    exits,
    nested,
    passing_arm,
    remove_dead_code,
    straighten,
)
from terrazzo.passes.warpgroups.operands import origin_of

_CONTROL = {"if", "loop", "scope", "leave", "repeat"}
# Shared memory that is left for conversions and reductions.
_SPARE_BYTES = 16 << 10


class _Unpipelined(Exception):
    """Says why a load stays where it is."""


class _Body:
    """A loop's straightened body, and the slices of it that can run an iteration early."""

    def __init__(self, loop: Op, tensors: Tensors) -> None:
        self.loop, self.ops, self.tensors = loop, loop.blocks[0].ops, tensors
        self.definitions = {var: op for op in self.ops for var in op.results}
        inner = list(loop.blocks[0].walk())
        self.writes = global_accesses(Function("", "kernel", loop.blocks[0]), only_writes=True)
        self.synchronizes = any(
            op.name == "barrier" or op.attrs.get("order", "relaxed") != "relaxed" for op in inner
        )
        self.repeats = [op for op in inner if op.name == "repeat" and op.target is loop]
        self.dots = [op for op in inner if "warpgroup" in op.attrs]
        # The tiles that a warpgroup atom can read where they lie.
        self.matrices = {origin_of(var, self.definitions)[0] for op in self.dots for var in op.operands[:2]}

    def only_accumulates(self, loads: list[Op]) -> bool:
        """Whether the loop does nothing to tiles but add products of these loads to what it carries."""
        totals = {*self.loop.receivers, *(dot.result for dot in self.dots)}
        used = {var for op in self.ops[:-1] if op not in self.dots for var in op.operands}
        return (
            bool(self.dots)
            and self.matrices <= {load.result for load in loads}
            and all(
                dot.operands[-1] in totals
                and dot.result not in used
                and not dot.attrs["warpgroup"].promotes_every
                for dot in self.dots
            )
        )

    def check_movable(self, op: Op) -> None:
        for each in nested(op):
            if each.name in LOADS:
                if each.operands[0].type.space != "global":
                    raise _Unpipelined("its address depends on shared or private memory")
                if any(self.tensors.may_be_one(each, write) for write in self.writes):
                    raise _Unpipelined("the loop writes to a tensor that it reads")
            elif each.name == "dot" or (SPECS[each.name].has_effects and each.name not in _CONTROL):
                raise _Unpipelined("its address, or whether it happens, depends on the loop's own work")

    def slice(self, roots: Iterable[Var], ops: list[Op]) -> tuple[list[Op], list[Var]]:
        """Return the guards among `ops`, with what computes them and `roots`, and its parameters."""
        wanted, found = set(roots), list[Op]()
        for op in reversed(ops):
            if passing_arm(op) is not None:
                wanted.update(op.operands)
            elif exits(op):
                raise _Unpipelined("the loop may end before it, inside a branch")
            elif not wanted.isdisjoint(op.results):
                self.check_movable(op)
                wanted.update(var for each in nested(op) for var in each.operands)
            else:
                continue
            found.append(op)
        return found[::-1], [param for param in self.loop.receivers if param in wanted]

    def slices(self, loads: list[Op]) -> tuple[list[Op], list[Op]]:
        """Return what leads from the first of the loads to the next iteration, and from its start to them."""
        if self.synchronizes:
            raise _Unpipelined("the loop has a barrier, or an atomic that is not relaxed")
        if self.repeats != self.ops[-1:]:
            raise _Unpipelined("the loop has a `continue`")
        places = list(map(self.ops.index, loads))
        to_loads, params = self.slice([load.result for load in loads], self.ops[: max(places) + 1])
        passed = dict(zip(self.loop.receivers, self.ops[-1].operands, strict=True))
        return self.slice([passed[param] for param in params], self.ops[min(places) : -1])[0], to_loads


class _Buffer(NamedTuple):
    """A pipelined load, and how it reaches shared memory: by `atom`, or else through registers."""

    load: Op
    number: int
    size: int
    atom: CopyAtom | None = None
    along: int = 0
    is_matrix: bool = False  # whether a warpgroup atom reads it, which needs it swizzled and not padded
    by_rows: bool = False  # whether each chunk is copied from an address of its own, as a gather needs


def _aligned(size: int, alignment: int = SHARED_ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def _is_copyable(load: Op, along: int, known: KnownValues) -> bool:
    """Whether a tile is a matrix of aligned 16-byte chunks, each inside its view or else zero."""
    tile, starts, extents, strides, _ = AccessOperands.of(load)
    if len(starts) != 2 or load.attrs["swizzle"]:
        return False
    rows, edge = starts[1 - along], extents[along] if load.attrs["checked"] else 0
    offsets = tile.type.shape[along], starts[along], edge
    step = known.divisor(strides[1 - along]) * (known.divisor(rows) if rows.type.is_tile else 1)
    alignment = min(step, *(known.divisor(each) for each in offsets)) * tile.type.dtype.itemsize
    return min(alignment, known.divisor(load.operands[0])) >= CHUNK_BYTES and load.operands[1] in known.zeros


def _is_near_block(load: Op, known: KnownValues) -> bool:
    """Whether 32-bit offsets from one corner reach a tile, which does not straddle its view's start."""
    tile, starts, *_ = AccessOperands.of(load)
    return bool(load.attrs.get("near") and load.attrs["checked"]) and all(
        start.type.is_scalar and (known.divisor(start) >= size or known.bounds(start, at=load)[0] >= 0)
        for start, size in zip(starts, tile.type.shape, strict=True)
    )


def _copied(buffer: _Buffer, known: KnownValues, target: Target) -> _Buffer:
    """Give a buffer the chip's best asynchronous copy that can fill it, if there is one, and room to pad."""
    load, along = buffer.load, contiguous_axis(buffer.load, known)
    if along is None or not _is_copyable(load, along, known):
        return buffer
    rows, width = (
        load.result.type.shape[1 - along],
        load.result.type.shape[along] * load.result.type.dtype.itemsize,
    )
    has_row_a_wave = rows * target.wave_size >= target.threads
    has_chunk_a_thread, is_block = rows * width >= target.threads * CHUNK_BYTES, _is_near_block(load, known)
    for atom in (each for each in target.copy_atoms if each.is_asynchronous):
        if atom.kind == "thread" and has_chunk_a_thread and not is_block:
            return buffer._replace(atom=atom, along=along, by_rows=True)
        if atom.kind != "tile" and has_chunk_a_thread and is_block:
            size = buffer.size if buffer.is_matrix else _aligned(buffer.size * 17 // 16 + 1)
            return buffer._replace(atom=atom, along=along, size=size)
        if atom.kind == "tile" and width <= MAX_PADDED_ROW_BYTES and has_row_a_wave and is_block:
            return buffer._replace(atom=atom, along=along, size=_aligned(rows * (width + max(PADDINGS))))
    return buffer


def _sizes(buffers: list[_Buffer]) -> list[int]:
    alignment = SWIZZLE_ALIGNMENT if any(each.is_matrix for each in buffers) else SHARED_ALIGNMENT
    return [_aligned(each.size, alignment) for each in buffers]


def _total_bytes(buffers: list[_Buffer]) -> int:
    return sum(_sizes(buffers)) * (2 if any(each.atom for each in buffers) else 1)


class _Pipeliner:
    """Rewrites one loop."""

    def __init__(self, body: _Body, buffers: list[_Buffer], budget: int) -> None:
        self.body, self.loop = body, body.loop
        self.buffers = {
            each.load: each for each in sorted(buffers, key=lambda each: body.ops.index(each.load))
        }
        *starts, self.stage_bytes = accumulate(_sizes(list(self.buffers.values())), initial=0)
        self.starts = dict(zip(self.buffers, starts, strict=True))
        self.in_registers = [load for load, each in self.buffers.items() if each.atom is None]
        self.is_asynchronous = len(self.in_registers) < len(buffers)
        may_overlap = self.is_asynchronous and body.only_accumulates(list(self.buffers))
        self.stages = 3 if may_overlap and 3 * self.stage_bytes <= budget else 1 + self.is_asynchronous
        self.to_next, self.to_loads = body.slices(list(self.buffers))

    def pointer(self, load: Op, stage: Value) -> Value:
        return retype_pointer(moved(stage, self.starts[load]), load.result.type.dtype)

    def fetch(self, steps: list[Op], passed: list[Var], stage: Value, kept: list[Var]) -> list[Var]:
        """Trace `steps`, and then the loads of the iteration that gets `passed`, as far as the guards allow.

        Returns the tiles that go through registers: those that were loaded, or else the ones in `kept`.
        """
        builder, tiles, copies = current(), dict(zip(self.in_registers, kept, strict=True)), dict[Any, Any]()
        scope = builder.emit("scope")
        scope.blocks, scope.results = [Block()], [Var(tile.type) for tile in kept]

        def leave() -> Op:
            return Op("leave", list(tiles.values()), location=builder.location, target=scope)

        def repeat(op: Op, *, fetches: bool) -> None:
            builder.location = op.location
            if (arm := passing_arm(op)) is not None:
                guard = builder.emit("if", [copies.get(op.operands[0], op.operands[0])])
                guard.blocks = [Block(ops=[leave()]), Block(ops=[leave()])]
                guard.blocks[arm].ops = [Op("leave", location=op.location, target=guard)]
                return
            copy, buffer = cloned(op, copies), self.buffers.get(op) if fetches else None
            if buffer is not None and buffer.atom is not None and not buffer.by_rows:
                operands = [copy.operands[0], self.pointer(op, stage).var, *copy.operands[2:]]
                attrs: dict[str, Any] = {
                    "atom": buffer.atom,
                    "shape": op.result.type.shape,
                    "along": buffer.along,
                    "size": buffer.size,
                }
                builder.emit("stage_copy", operands, buffer=buffer.number, **attrs)
                return
            builder.block.ops.append(copy)
            if buffer is not None and buffer.by_rows:
                attrs = {"buffer": buffer.number, "atom": buffer.atom, "along": buffer.along}
                copy.attrs |= attrs
                builder.emit("stage_write", [self.pointer(op, stage).var, copy.result], **attrs)
            elif buffer is not None:
                copy.attrs["buffer"], tiles[op] = buffer.number, copy.result

        with builder.inside(scope.blocks[0]):
            for op in steps:
                repeat(op, fetches=False)
            copies = {to: copies.get(var, var) for to, var in zip(self.loop.receivers, passed, strict=False)}
            for op in self.to_loads:
                repeat(op, fetches=True)
            builder.block.ops.append(leave())
        if self.is_asynchronous:
            commit_copies()
        return scope.results

    def run(self, memory: Value) -> None:
        """Trace the first fetch, and rewrite the loop, which the caller puts after that."""
        loop, block, builder = self.loop, self.loop.blocks[0], current()
        unloaded = [coerce(0, load.result.type).var for load in self.in_registers]
        first = self.fetch([], loop.operands, memory, unloaded)
        carried = [Var(tile.type) for tile in first]
        offset = Value(Var(Type(int32)))
        ops, block.ops = block.ops, []
        repeat, sources = ops[-1], dict[Var, Op]()
        with builder.inside(block):
            for op in ops:
                builder.location = op.location
                if op in self.buffers and not sources:
                    stage, other = moved(memory, offset), self.following(offset)
                    self.publish(stage, carried)
                    fetched = self.fetch(self.to_next, repeat.operands, moved(memory, other), carried)
                    for load, buffer in self.buffers.items():
                        attrs, pointer = {"buffer": buffer.number}, self.pointer(load, stage).var
                        sources[load.result] = Op(
                            "stage_read", [pointer], [load.result], attrs, [], load.location
                        )
                if op.name in VIEWS and op.operands[0] in sources:
                    sources[op.result] = op
                elif op not in self.buffers:
                    for each in nested(op):
                        each.operands = [_read_again(var, sources) for var in each.operands]
                    block.ops.append(op)
        loop.operands += [*first, coerce(0, offset.type).var]
        block.params += [*carried, offset.var]
        repeat.operands += [*fetched, other.var]

    def following(self, offset: Value) -> Any:
        """Trace the offset of the stage after this one."""
        if self.stages < 3:
            return offset ^ self.stage_bytes * self.is_asynchronous
        return where(offset == (self.stages - 1) * self.stage_bytes, 0, offset + self.stage_bytes)

    def publish(self, stage: Value, carried: list[Var]) -> None:
        """Make this iteration's tiles visible to all threads, once all have finished with the last ones."""
        if not self.is_asynchronous:
            barrier(memory="shared")
        for load, tile in zip(self.in_registers, carried, strict=True):
            current().location = load.location
            perform("stage_write", self.pointer(load, stage), Value(tile), buffer=self.buffers[load].number)
        if self.is_asynchronous:
            await_copies()
        barrier()
        if self.stages > 2:  # the next copy fills a stage that the last iteration did not read
            current().block.ops[-1].attrs["overlaps"] = True


def _read_again(var: Var, sources: dict[Var, Op]) -> Var:
    """Give one use of a staged tile, or of a view of it, a read of its own, which can have its own layout."""
    if var not in sources:
        return var
    copy = cloned(sources[var], {})
    copy.operands = [_read_again(each, sources) for each in copy.operands]
    current().block.ops.append(copy)
    return copy.result


def _choose_buffers(
    function: Function, target: Target, body: _Body, known: KnownValues, numbers: Iterator[int], budget: int
) -> list[_Buffer]:
    """Choose a loop's loads that can be fetched early and fit, and say why any other is not."""
    loads, in_addresses = list[Op](), set[Op]()
    for op in body.loop.blocks[0].walk():
        if op.name == "load_tile" and op.operands[0].type.space == "global":
            try:
                if op not in body.ops:
                    raise _Unpipelined("it is inside a branch or an inner loop")
                in_addresses.update(each for part in body.slices([op]) for each in part if each is not op)
                loads.append(op)
            except _Unpipelined as reason:
                function.remark(op, "pipelining", f"not pipelined: {reason}")
    operands, chosen = dot_operand_sources(body.ops), list[_Buffer]()
    for load in sorted(
        (each for each in loads if each not in in_addresses), key=lambda each: each.result not in operands
    ):
        size = _aligned(load.result.type.size * load.result.type.dtype.itemsize)
        buffer = _Buffer(load, next(numbers), size, is_matrix=load.result in body.matrices)
        try:
            body.slices([load, *(each.load for each in chosen)])
            if _total_bytes([*chosen, buffer]) > budget:
                raise _Unpipelined("shared memory has no room for it")
            chosen.append(buffer)
        except _Unpipelined as reason:
            function.remark(load, "pipelining", f"not pipelined: {reason}")
    copied = [_copied(each, known, target) for each in chosen]
    chosen = copied if _total_bytes(copied) <= budget else chosen
    for each in chosen:
        function.remark(
            each.load, "pipelining", f"fetched an iteration ahead, through {each.atom or 'registers'}"
        )
    return chosen


def pipeline_loops(function: Function, target: Target) -> None:
    """Pipeline the innermost loops that hold a dot. They run in turn, so they share their memory."""
    ops = list(function.body.walk())
    loops = [op for op in ops if op.name == "loop" and any(map(uses_matrix_unit, nested(op)))]
    loops = [loop for loop in loops if not any(op in loops for op in loop.blocks[0].walk())]
    if not loops:
        return
    for loop in loops:
        straighten(loop)
    known, tensors, numbers = KnownValues(function), Tensors(ops), count()
    allocations = [op for op in ops if op.name == "alloc" and op.result.type.space == "shared"]
    taken = sum(allocated_bytes(op, SHARED_ALIGNMENT) for op in allocations)
    pipeliners, size, budget = dict[Op, _Pipeliner](), 0, target.shared_bytes - taken - _SPARE_BYTES
    for body in (_Body(loop, tensors) for loop in loops):
        if buffers := _choose_buffers(function, target, body, known, numbers, budget):
            pipeliner = pipeliners[body.loop] = _Pipeliner(body, buffers, budget)
            size = max(size, pipeliner.stages * pipeliner.stage_bytes)
    aligned = {"align": SWIZZLE_ALIGNMENT} if any(each.body.dots for each in pipeliners.values()) else {}
    builder = Builder(function, target)
    for block in [function.body, *(block for op in ops for block in op.blocks)]:
        for loop in [op for op in block.ops if op in pipeliners]:
            with builder.active(), builder.inside(before := Block()):
                builder.location = loop.location
                memory = emit(
                    "alloc", (), pointer_type(uint8, "shared"), size=size, pipelined=True, **aligned
                )
                if any(each.is_asynchronous for each in pipeliners.values()):
                    await_copies()  # an earlier loop may have left early, and slower waves may still read
                    barrier(memory="shared")
                pipeliners[loop].run(memory)
            at = block.ops.index(loop)
            block.ops[at:at] = before.ops
    keep_operands_resident(function, target, loops, numbers, budget - size)
    remove_dead_code(function)
