"""Bulk copies and reductions, with and without tensor maps, and the instructions that edit those maps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.steps import Lanes, Unsupported, look_up, where
from terrazzo.verify.nvidia import tensor_maps
from terrazzo.verify.nvidia.native import mbarriers, memory, ordering, races, state
from terrazzo.verify.nvidia.native.state import ASYNC, BULK_READ, BULK_WRITE, GRANULE, LANDING, WRITES
from terrazzo.verify.nvidia.operands import Address, Operands
from terrazzo.verify.nvidia.semantics.asynchronous.clusters import check_ranks, in_cta
from terrazzo.verify.nvidia.semantics.asynchronous.descriptors import swizzled
from terrazzo.verify.nvidia.semantics.asynchronous.loops import (
    each_bit,
    each_chunk,
    each_thread,
    from_thread,
    is_among,
    switch,
)
from terrazzo.verify.nvidia.semantics.asynchronous.mbarriers import slots_at, update
from terrazzo.verify.nvidia.semantics.atomics import OPERATIONS, updated
from terrazzo.verify.nvidia.semantics.memory import load, store, vector_length
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.syntax import BITS, Group, Malformed, Operand
from terrazzo.verify.nvidia.tensor_maps import ELEMENT_BITS, ELEMENT_TYPES

_SHARED = ("shared::cta", "shared::cluster")
_COMPLETES = "mbarrier::complete_tx::bytes"
_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
_NAN = 0x7FF77FF7  # In every float type of 16 bits or more.
_PADDED = ELEMENT_TYPES.index("b4x16_p64")
_COPIED = [at for at, name in enumerate(ELEMENT_TYPES) if not name.startswith(("tf32", "b6"))]
_REDUCED = {"uint32": "u32", "int32": "s32", "uint64": "u64", "int64": "s64", "float16": "f16"}
_REDUCED |= {"bfloat16": "bf16", "float32": "f32", "float64": "f64"}
# The word of each field of a map, its type, and how many entries it has, if it is an array.
_FIELDS = {
    "global_address": (tensor_maps.ADDRESS, "b64", 0),
    "global_stride": (tensor_maps.STRIDES, "b64", 4),
    "global_dim": (tensor_maps.SIZES, "b32", 5),
    "box_dim": (tensor_maps.BOX, "b32", 5),
    "element_stride": (tensor_maps.STEPS, "b32", 5),
    "rank": (tensor_maps.LAST_AXIS, "b32", 0),
    "elemtype": (tensor_maps.ELEMENT_TYPE, "b32", 0),
    "swizzle_mode": (tensor_maps.SWIZZLE, "b32", 0),
    "fill_mode": (tensor_maps.FILL, "b32", 0),
    "interleave_layout": (tensor_maps.INTERLEAVE, "b32", 0),
    "swizzle_atomicity": (tensor_maps.ATOMICITY, "b32", 0),
}


def _issued(op: Operands, operand: Operand, space: str, thread: Lanes) -> Address:
    address = op.address(operand, space)
    return address._replace(value=from_thread(address.value, thread))


class _Box:
    """The part of a tensor that one instruction names: `[map, {coordinates}]`."""

    def __init__(self, op: Operands, operand: Operand, thread: Lanes, is_store: bool) -> None:
        steps, self.rank = op.steps, int(op.need("1d", "2d", "3d", "4d", "5d")[0])
        self.lists_rows = op.take("tile", "tile::scatter4" if is_store else "tile::gather4").endswith("4")
        if not isinstance(operand, Group) or len(operand.items) != 2 or (self.lists_rows and self.rank != 2):
            raise Malformed("a tensor should be given as [map, {coordinates}]")
        corner = op.vector(operand.items[1], 5 if self.lists_rows else self.rank)
        self.corner = [op.bits(each, "b32").from_lane(thread) for each in corner]
        address = _issued(op, Group("[", operand.items[:1]), "", thread)
        message = "the tensor map is at no multiple of 64"
        steps.fail_if(address.value.word(0) & 63, "misaligned address", message)
        at = address._replace(value=address.value + (steps.lane * 4).to("u64"))
        self.words = load(at, steps.constant(4), 4, ASYNC)

        self.type = self.field(tensor_maps.ELEMENT_TYPE)
        message = "the tensor map has the element type {}, which is not emulated"
        steps.fail_if(~is_among(self.type, *_COPIED), "unsupported", message, self.type)
        self.bits = look_up(op.storage.table_of(tuple(ELEMENT_BITS.values())), self.type)
        self.chunk_bytes = where(self.type == _PADDED, GRANULE // 2, GRANULE)  # In global memory.
        self.base, self.swizzle = self.wide_field(tensor_maps.ADDRESS), self.field(tensor_maps.SWIZZLE)
        self.sizes, self.box = (
            [self.field(first + axis) for axis in range(self.rank)]
            for first in (tensor_maps.SIZES, tensor_maps.BOX)
        )
        self.strides = [self.wide_field(tensor_maps.STRIDES + 2 * axis) for axis in range(self.rank - 1)]
        self.row_chunks = (self.box[0] * self.bits >> 3) // self.chunk_bytes
        self.chunks = math.prod(self.box[1:], start=self.row_chunks) * (4 if self.lists_rows else 1)
        self._check(op, is_store)

    def field(self, word: int) -> Lanes:
        return self.words.from_lane(self.words.steps.constant(word))

    def wide_field(self, word: int) -> Lanes:
        return self.words.steps.join(self.field(word), self.field(word + 1), kind="u64")

    def _check(self, op: Operands, is_store: bool) -> None:
        steps, words, rank = op.steps, self.words, self.field(tensor_maps.LAST_AXIS) + 1

        def among(*indices: int) -> Lanes:
            return steps.per_lane([-(lane in indices) for lane in range(state.LANES)])

        def along_axes(first: int) -> Lanes:
            return among(*range(first, first + self.rank))

        is_odd = among(*range(0, 2 * self.rank, 2)) & (words & 15 != 0)
        is_too_wide = (self.swizzle != 0) & (self.row_chunks > 1 << self.swizzle)
        for is_wrong, problem, detail in (
            (rank != self.rank, f"has {{}} axes, and the instruction {self.rank}", rank),
            (is_odd, "has an address or a stride that ends in {:#x}, which is no multiple of 16", words),
            (along_axes(tensor_maps.SIZES) & (words - 1 >= 1 << 31), "has a size of {}", words),
            (along_axes(tensor_maps.BOX) & (words - 1 >= tensor_maps.MAX_BOX), "has {} in its box", words),
            (self.box[0] * self.bits & 127, "has a box whose rows are no multiple of 16 bytes", words),
            (is_too_wide, "has a box whose rows are longer than its swizzle", words),
        ):
            steps.fail_if(is_wrong, "descriptor", f"the tensor map {problem}", detail)
        is_special = along_axes(tensor_maps.STEPS) & (words != 1) | (self.swizzle > 3)
        is_special |= among(tensor_maps.INTERLEAVE, tensor_maps.ATOMICITY) & words
        is_special |= (self.swizzle != 0) & (self.row_chunks != 1 << self.swizzle)
        message = (
            "element strides, interleaves, wide atoms and rows shorter than the swizzle are not emulated"
        )
        steps.fail_if(is_special, "unsupported", message)
        message = "the innermost coordinate, {}, is at no multiple of 16 bytes"
        steps.fail_if(self.corner[0] * self.bits & 127, "misaligned address", message, self.corner[0])
        if self.lists_rows:
            steps.fail_if(
                self.box[1] != 1, "descriptor", "the box has {} rows, and should have 1", self.box[1]
            )
        for coordinate in self.corner * is_store:
            steps.fail_if(
                coordinate >> 31, "wild address", "a store starts at the coordinate -{}", -coordinate
            )

    def chunk(self, number: Lanes) -> tuple[Lanes, Lanes]:
        """The global address of each chunk, and how many of its bytes are inside the tensor."""
        steps, rest = number.steps, number // self.row_chunks
        column = self.corner[0] + (number - rest * self.row_chunks) * (self.chunk_bytes * 8 // self.bits)
        left = (self.sizes[0] - column).minimum(32) * self.bits >> 3
        counts = left.minimum(self.chunk_bytes) & (column < self.sizes[0])
        address = self.base + (column.to("u64") * self.bits.to("u64") >> 3)
        for axis, stride in enumerate(self.strides, 1):
            if self.lists_rows:
                index = steps.join(*self.corner[1:]).from_lane((rest & 3) * state.LANES)
            else:
                index, rest = self.corner[axis] + rest % self.box[axis], rest // self.box[axis]
            counts &= index < self.sizes[axis]
            address += index.to("u64") * stride
        return address, counts

    def filled(self, data: Lanes, counts: Lanes) -> Lanes:
        """Puts NaN past each lane's bytes, if the map asks for that."""
        with data.steps.unless(self.field(tensor_maps.FILL) == 0):
            for at in range(4):
                fill = where(counts <= 4 * at, _NAN, (counts == 4 * at + 2) & (_NAN & 0xFFFF0000))
                data.word(at).assign(data.word(at) | fill)
        return data


class _Side(NamedTuple):
    """The source or the destination of a copy: a box, or consecutive bytes, which may be swizzled."""

    address: Address
    box: _Box | None = None
    swizzle: Lanes | None = None

    def chunk(self, number: Lanes, is_present: Lanes) -> tuple[Address, Lanes]:
        if self.box:
            value, counts = self.box.chunk(number)
        else:
            value, counts = self.address.value, number.steps.constant(GRANULE)
            value += (number * GRANULE).to(value.kind)
            value = value if self.swizzle is None else swizzled(value, 1 << self.swizzle)
        return self.address._replace(value=value), counts & is_present


@contextmanager
def _landing(
    op: Operands, to: Address, barrier: Address, size: Lanes, ranks: Lanes | None, ctas: int = 1
) -> Iterator[Address]:
    """Repeats the block for each CTA that a copy writes to, and counts its bytes on that CTA's barrier.

    With groups of two `ctas`, the barrier is in the one of each pair that is as odd as the one named.
    """
    steps, is_first = op.steps, op.steps.lane == 0
    if ranks is None:
        message = "the mbarrier and the destination are in different CTAs"
        steps.fail_if((to.value ^ barrier.value) >> state.RANK_SHIFT & -ctas, "wild address", message)
        ranks = 1 << (to.value >> state.RANK_SHIFT)
    check_ranks(ranks)
    with each_bit(ranks) as rank:
        slots = slots_at(
            in_cta(barrier, rank & -ctas | barrier.value >> state.RANK_SHIFT & ctas - 1), is_first
        )
        steps.do(mbarriers.land_on, slots)
        yield in_cta(to, rank)
        update(slots, is_first, due=-size)


def _reduces(name: str, type: str) -> str | None:
    """The type in which `name` is applied to elements of `type`, if it can be."""
    allowed = OPERATIONS[name][0].split()
    aliases = (
        type,
        f"b{BITS[type]}" if type[0] in "us" else "",
        "u64" if (name, type) == ("add", "s64") else "",
    )
    return next((each for each in aliases if each in allowed), None)


def _reduce(address: Address, counts: Lanes, data: Lanes, name: str, type: str, queue: int) -> None:
    steps, words, packed = data.steps, max(BITS[type] // 32, 1), f"{type}x2" if BITS[type] == 16 else type
    steps.do(memory.locate, address.value, counts, GRANULE, address.space, 1, 0)
    steps.do(races.track_lanes, counts, WRITES | state.STRONG | ASYNC, queue, 0)
    old = steps.make(transfers.load, counts, 4, rows=4)
    new = [updated(name, packed, type == "f32", old.word(at), [data.word(at)]) for at in range(0, 4, words)]
    steps.do(transfers.store, steps.join(*(each.word(at) for each in new for at in range(words))), counts)


def _move(
    op: Operands, to: _Side, source: _Side, chunks: Lanes, reduction: str, queues: tuple[int, int]
) -> None:
    with each_chunk(chunks) as (number, is_present):
        address, counts = source.chunk(number, is_present)
        data = load(address, counts, GRANULE, ASYNC, queues[0], alignment=8 * bool(source.box))
        data = source.box.filled(data, counts) if source.box else data
        address, counts = to.chunk(number, is_present)
        if not reduction:
            store(address, counts, 8 if to.box else GRANULE, data, WRITES | ASYNC, queues[1])
        elif to.box:
            types = {ELEMENT_TYPES.index(name): _reduces(reduction, type) for name, type in _REDUCED.items()}
            problem = f"the tensor map has the element type {{}}, which .{reduction} does not take"
            for type in switch(to.box.type, {code: type for code, type in types.items() if type}, problem):
                _reduce(address, counts, data, reduction, type, queues[1])
        else:
            op.take("noftz")
            if not (found := _reduces(reduction, op.type(f"b32 b64 {' '.join(_REDUCED.values())}"))):
                raise Unsupported(f".{reduction} does not take this type")
            _reduce(address, counts, data, reduction, found, queues[1])


@instruction("cp.async.bulk cp.reduce.async.bulk")
def _copy(op: Operands) -> None:
    steps, is_tensor = op.steps, bool(op.take("tensor"))
    spaces = op.need("global", *_SHARED), op.need("global", "shared::cta")
    is_store, reduction = spaces[0] == "global", op.need(*_REDUCTIONS) if "reduce" in op.name else ""
    op.need("bulk_group" if is_store else _COMPLETES)
    ctas = 2 if op.take("cta_group::1", "cta_group::2").endswith("2") else 1
    multicasts = not is_store and bool(op.take("multicast::cluster"))
    if spaces == ("global", "global") or (is_tensor and "global" not in spaces):
        raise Unsupported("it is not emulated between these spaces")
    count = 3 - is_tensor + (not is_store) + multicasts
    operands = op.operands(count + op.take_cache_hints())[:count]

    with each_thread(op) as thread:
        if is_tensor:
            box = _Box(op, operands[not is_store], thread, is_store)
            address = _issued(op, operands[is_store], spaces[is_store], thread)
            message = "the box is at {:#x} of shared memory, which is no multiple of 128"
            steps.fail_if(address.value & 127, "misaligned address", message, address.value)
            sides = _Side(address, swizzle=box.swizzle), _Side(Address(box.base, state.GLOBAL), box)
            (to, source), chunks = sides[::-1] if is_store else sides, box.chunks
            size = chunks * box.chunk_bytes
        else:
            to, source = (_Side(_issued(op, operands[at], spaces[at], thread)) for at in (0, 1))
            size = op.read(operands[2], "u32").from_lane(thread)
            steps.fail_if(size & 15, "misaligned address", "its {} bytes are no multiple of 16", size)
            chunks = size >> 4
        if is_store:
            _move(op, to, source, chunks, reduction, (BULK_READ, BULK_WRITE))
            return
        barrier = _issued(op, operands[3 - is_tensor], _SHARED[1] if ctas == 2 else spaces[0], thread)
        ranks = op.read(operands[-1], "u16").from_lane(thread) if multicasts else None
        with _landing(op, to.address, barrier, size, ranks, ctas) as address:
            _move(op, to._replace(address=address), source, chunks, reduction, (LANDING, LANDING))


@instruction("st.async")
def _store_remotely(op: Operands) -> None:
    op.take("weak")
    op.take("shared::cluster")
    op.need(_COMPLETES)
    count, type, (a, b, c) = vector_length(op), op.type("b32 b64 u32 u64 s32 s64 f32 f64"), op.operands(3)
    steps, size, data = op.steps, count * BITS[type] // 8, op.side_by_side(op.vector(b, count), type)
    if size > GRANULE:
        raise Malformed("the vector is wider than 16 bytes")
    with each_thread(op) as thread:
        to, barrier = (_issued(op, each, "shared::cluster", thread) for each in (a, c))
        with _landing(op, to, barrier, steps.constant(size), None) as address:
            store(address, (steps.lane == thread) & size, size, data, WRITES, LANDING)


@instruction("cp.async.bulk.prefetch")
def _prefetch(op: Operands) -> None:
    """A prefetch changes nothing."""
    op.operands(1, 3)
    op.unread.clear()


@instruction("cp.async.bulk.commit_group")
def _commit(op: Operands) -> None:
    for queue in BULK_READ, BULK_WRITE:
        op.steps.do(ordering.commit, queue)


@instruction("cp.async.bulk.wait_group")
def _wait(op: Operands) -> None:
    for queue in (BULK_READ,) if op.take("read") else (BULK_READ, BULK_WRITE):
        op.steps.do(ordering.retire, queue, op.immediate(op.operands(1)[0]))


@instruction("tensormap.replace.tile")
def _replace_field(op: Operands) -> None:
    (word, type, entries), space = _FIELDS[op.need(*_FIELDS)], op.take("global", "shared::cta")
    op.need("b1024")
    op.type(type)
    a, *ordinal, value = op.operands(3 if entries else 2)
    entry, size = op.immediate(ordinal[0]) if entries else 0, BITS[type] // 8
    if entry >= max(entries, 1):
        raise Malformed(f"the field has {entries} entries")
    address = op.address(a, space)
    address = address._replace(value=address.value + (4 * word + size * entry))
    store(address, op.active & size, size, op.bits(value, type))


@instruction("tensormap.cp_fenceproxy")
def _publish_map(op: Operands) -> None:
    op.whole_warp()
    spaces = op.need("global"), op.need("shared::cta")
    op.need("tensormap::generic")
    op.need("release")
    op.need("cta", "cluster", "gpu", "sys")
    *operands, size = op.operands(3)
    if size != tensor_maps.MAP_BYTES:
        raise Malformed(f"a tensor map has {tensor_maps.MAP_BYTES} bytes")
    to, source = (_Side(op.address(*each)) for each in zip(operands, spaces, strict=True))
    number = op.steps.lane
    is_present = number < tensor_maps.MAP_BYTES // GRANULE
    data = load(*source.chunk(number, is_present), GRANULE)
    store(*to.chunk(number, is_present), GRANULE, data)
