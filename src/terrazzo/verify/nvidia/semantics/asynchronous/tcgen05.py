"""Blackwell's tensor memory, and the matrix instructions that work on it.

An address has a lane above a column. The emulator holds each CTA's tensor memory column by column, after its
shared memory, so a chunk of 16 bytes is four lanes of one column.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.native import products
from terrazzo.verify.emulation.native.rows import POISON
from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported, where
from terrazzo.verify.nvidia.native import matrix, ordering, resources, state
from terrazzo.verify.nvidia.native.state import GRANULE, LANES, MATRIX, READS, TENSOR_LANES, WRITES
from terrazzo.verify.nvidia.operands import Address, Operands
from terrazzo.verify.nvidia.semantics import tensor_cores
from terrazzo.verify.nvidia.semantics.asynchronous.descriptors import Descriptor
from terrazzo.verify.nvidia.semantics.asynchronous.loops import (
    each_bit,
    each_chunk,
    each_thread,
    from_thread,
    is_among,
    switch,
)
from terrazzo.verify.nvidia.semantics.asynchronous.mbarriers import (
    barrier_address,
    shared_address,
    slots_at,
    update,
)
from terrazzo.verify.nvidia.semantics.asynchronous.tma import check_ranks, in_cta
from terrazzo.verify.nvidia.semantics.memory import load, store
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.semantics.tensor_cores import IN_QUAD, QUAD, Element
from terrazzo.verify.nvidia.syntax import Group, Malformed, Operand

_UNIT = 32  # Columns are allocated in multiples of this.
_THREAD = np.arange(LANES)
# For each shape of `ld` and `st`: its registers, and for a register each thread's lane and column.
SHAPES: dict[str, tuple[int, Callable[[int], tuple[np.ndarray, np.ndarray]]]] = {
    "32x32b": (1, lambda at: (_THREAD, 0 * _THREAD + at)),
    "16x32bx2": (1, lambda at: (_THREAD % 16, 0 * _THREAD + at)),
    "16x64b": (1, lambda at: (QUAD + 8 * (IN_QUAD % 2), IN_QUAD // 2 + 2 * at)),
    "16x128b": (2, lambda at: (QUAD + 8 * (at % 2), IN_QUAD + 4 * (at // 2))),
    "16x256b": (4, lambda at: (QUAD + 8 * (at // 2 % 2), 2 * IN_QUAD + at % 2 + 8 * (at // 4))),
}
# For each form of `cp`: the row that each lane gets.
_COPIES: dict[tuple[str, str], Callable[[Lanes], Lanes]] = {
    ("128x256b", ""): lambda lane: lane,
    ("128x128b", ""): lambda lane: lane,
    ("64x128b", "warpx2::02_13"): lambda lane: lane & 63,
    ("64x128b", "warpx2::01_23"): lambda lane: lane & 31 | lane >> 1 & 32,
    ("32x128b", "warpx4"): lambda lane: lane & 31,
}


class _Kind(NamedTuple):
    """A kind of `mma`, with the types that the codes of its instruction descriptor stand for."""

    k: int
    factors: dict[int, Element]
    results: dict[int, str]
    scales: tuple[int, ...] = ()  # How many a row may have. The first is the usual number.


_SMALL = {0: ("e4m3", 8), 1: ("e5m2", 8), 3: ("e2m3", 6), 4: ("e3m2", 6), 5: ("e2m1", 4)}
_PADDED = {code: Element(type, bits, 16) for code, (type, bits) in _SMALL.items()}
_KINDS = {
    "kind::f16": _Kind(16, {0: Element.of("f16"), 1: Element.of("bf16")}, {0: "f16", 1: "f32"}),
    "kind::tf32": _Kind(8, {2: Element.of("tf32")}, {1: "f32"}),
    "kind::i8": _Kind(32, {0: Element.of("u8"), 1: Element.of("s8")}, {2: "s32"}),
    "kind::f8f6f4": _Kind(32, _PADDED, {0: "f16", 1: "f32"}),
    "kind::mxf8f6f4": _Kind(32, _PADDED, {1: "f32"}, (1,)),
    "kind::mxf4": _Kind(64, {1: Element.of("e2m1")}, {1: "f32"}, (2,)),
    "kind::mxf4nvf4": _Kind(64, {1: Element.of("e2m1")}, {1: "f32"}, (0, 2, 4)),
}


def _one_cta(op: Operands) -> None:
    if op.need("cta_group::1", "cta_group::2") != "cta_group::1":
        raise Unsupported(".cta_group::2 is not emulated")


def _allocated(steps: Steps, toggled: Lanes | int = 0) -> Lanes:
    return steps.make(resources.toggle_allocated, steps.join(toggled))


class _Place(NamedTuple):
    lane: Lanes
    column: Lanes

    @classmethod
    def of(cls, op: Operands, operand: Operand, thread: Lanes) -> "_Place":
        if not isinstance(operand, Group) or operand.opener != "[" or len(operand.items) != 1:
            raise Malformed("an address should be in square brackets")
        address = op.bits(operand.items[0], "b32").from_lane(thread)
        return cls(address.field(16, 14), address.field(0, 16))

    def check(self, columns: Lanes | int, lanes: Lanes | int = 0) -> "_Place":
        """Faults unless so many columns from this one are allocated, and it is at lane 0, or at `lanes`."""
        steps, last = self.lane.steps, self.column + columns - 1
        units = (2 << (last >> 5)) - (1 << (self.column >> 5))
        is_outside = (last >= _UNIT * state.TENSOR_UNITS) | units & ~_allocated(steps)
        steps.fail_if(
            is_outside, "wild address", "not all columns of tensor memory up to {} are allocated", last
        )
        message = "this access of this warp cannot start at lane {} of tensor memory"
        steps.fail_if(self.lane & ~lanes, "wild address", message, self.lane)
        return self

    def at(self, lane: Lanes, column: Lanes) -> Address:
        return Address(((self.column + column) * TENSOR_LANES + self.lane + lane) * 4, state.TENSOR)


def _units(op: Operands, operand: Operand) -> Lanes:
    columns = op.read(operand, "u32")
    is_wrong = (columns < _UNIT) | (columns > _UNIT * state.TENSOR_UNITS) | columns & columns - 1
    op.steps.fail_if(is_wrong, "tensor memory", "{} columns are no power of two from 32 to 512", columns)
    return columns >> 5


@instruction("tcgen05.alloc")
def _allocate(op: Operands) -> None:
    _one_cta(op)
    op.whole_warp()
    op.type("b32")
    steps, (a, columns) = op.steps, op.operands(2)
    op.storage.has_tensor_memory = True
    message = "the CTA has relinquished its permit to allocate"
    steps.fail_if(_allocated(steps) & state.RELINQUISHED, "tensor memory", message)
    column = steps.make(resources.allocate, _units(op, columns)) * _UNIT
    store(
        shared_address(op, a, op.take("shared::cta")), (steps.lane == 0) & 4, 4, column, WRITES | state.ASYNC
    )
    steps.do(ordering.tick)


@instruction("tcgen05.dealloc")
def _deallocate(op: Operands) -> None:
    """It counts as a write, so it races with any access that is not over."""
    _one_cta(op)
    op.whole_warp()
    op.type("b32")
    steps, (a, columns) = op.steps, op.operands(2)
    units, place = _units(op, columns), _Place.of(op, Group("[", (a,)), steps.zero)
    place.check(units * _UNIT)
    with each_chunk(units * (_UNIT * TENSOR_LANES // 4)) as (number, _):
        address = place.at(number << 2 & TENSOR_LANES - 1, number >> 5)
        store(address, steps.constant(GRANULE), GRANULE, steps.join(*[POISON] * 4))
    steps.do(ordering.tick)
    _allocated(steps, (1 << units) - 1 << (place.column >> 5))


@instruction("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Operands) -> None:
    _one_cta(op)
    op.whole_warp()
    _allocated(op.steps, ~_allocated(op.steps) & state.RELINQUISHED)


@instruction("tcgen05.fence::before_thread_sync tcgen05.fence::after_thread_sync")
def _fence(op: Operands) -> None:
    """These only keep ptxas from moving instructions, and Triton does without them."""


@instruction("tcgen05.wait::ld tcgen05.wait::st")
def _wait(op: Operands) -> None:
    op.whole_warp()
    queue = state.TENSOR_LOAD if op.name.endswith("ld") else state.TENSOR_STORE
    op.steps.do(ordering.commit, queue)
    op.steps.do(ordering.retire, queue, 0)


@instruction("tcgen05.ld tcgen05.st")
def _transfer(op: Operands) -> None:
    """A load's registers can be used at once, since the chip tracks those. Its wait is for the memory."""
    op.whole_warp()
    op.type("b32")
    steps, shape, is_load = op.steps, op.need(*SHAPES), op.name.endswith("ld")
    count = SHAPES[shape][0] * int(op.need(*(f"x{1 << power}" for power in range(8)))[1:])
    if count > 128:
        raise Malformed(f"{count} registers are over the limit of 128")
    halves, operands = (
        2 if op.take("pack::16b" if is_load else "unpack::16b") else 1,
        op.operands(2 + ("x2" in shape[-2:])),
    )
    fragment, a, *split = operands if is_load else (operands[-1], *operands[:-1])
    apart = _THREAD // 16 * min(op.immediate(split[0]), 1 << 16) if split else 0
    place, first = _Place.of(op, a, steps.zero), (Lanes(steps, state.WARP_IN_CTA) & 3) * LANES
    columns = int(np.max((SHAPES[shape][1](count - 1)[1] + 1) * halves + apart))
    place._replace(lane=place.lane ^ first).check(columns, 0 if shape == "32x32b" else 16)
    origin, counts = place.at(steps.zero, steps.zero), steps.constant(4 // halves)
    for at, register in enumerate(op.vector(fragment, count)):
        lanes, column = SHAPES[shape][1](at)
        offsets = 4 * ((column * halves + apart) * TENSOR_LANES + lanes)
        kept, temporaries, parts = steps.temporary(1), steps.next_temporary, []
        for half in range(halves):
            # Only a few patterns of lanes occur, so the rest of the offset is a plain constant.
            value = origin.value + steps.per_lane((offsets - offsets[0]).tolist())
            address = origin._replace(value=value + int(offsets[0] + half * 4 * TENSOR_LANES))
            if is_load:
                parts.append(load(address, counts, 4, READS, state.TENSOR_LOAD))
            else:
                store(address, counts, 4, op.bits(register, "b32") >> 16 * half, WRITES, state.TENSOR_STORE)
        if is_load:
            kept.assign(pack(*parts) if halves == 2 else parts[0])
            op.write(register, "b32", kept)
        steps.next_temporary = temporaries


@instruction("tcgen05.cp")
def _copy(op: Operands) -> None:
    _one_cta(op)
    form = op.need(*(shape for shape, _ in _COPIES)), op.take(*(spread for _, spread in _COPIES))
    if form not in _COPIES:
        raise Unsupported(f".{form[0]} does not go with this multicast")
    steps, (a, b), chunks = op.steps, op.operands(2), 2 if form[0].endswith("256b") else 1
    with each_thread(op) as thread:
        place = _Place.of(op, a, thread).check(4 * chunks)
        source = Descriptor.of(from_thread(op.bits(b, "b64"), thread), is_tcgen05=True)
        with each_chunk(steps.constant(chunks * TENSOR_LANES)) as (number, is_present):
            lane, chunk = number & TENSOR_LANES - 1, number >> 7
            data = source.load(source.k_major(_COPIES[form](lane), chunk), is_present)
            for at in range(4):
                store(place.at(lane, chunk * 4 + at), steps.constant(4), 4, data.word(at), WRITES, MATRIX)


@instruction("tcgen05.commit")
def _commit(op: Operands) -> None:
    _one_cta(op)
    op.need("mbarrier::arrive::one")
    steps, multicasts = op.steps, bool(op.take("multicast::cluster"))
    a, *mask = op.operands(1 + multicasts)
    barrier = barrier_address(op, a, may_be_remote=True)
    if not multicasts:
        update(slots_at(barrier, op.active), op.active, 1, queue=MATRIX)
        return
    with each_thread(op) as thread:
        ranks, is_issuer = op.read(mask[0], "u16").from_lane(thread), steps.lane == thread
        check_ranks(ranks)
        with each_bit(ranks) as rank:
            update(slots_at(in_cta(barrier, rank), is_issuer), is_issuer, 1, queue=MATRIX)


class _Multiplication:
    """One thread's `tcgen05.mma`. Its instruction descriptor gives the shape and the types at run time."""

    def __init__(self, op: Operands, kind: _Kind, description: Operand, thread: Lanes) -> None:
        self.op, self.steps, self.kind, self.thread = op, op.steps, kind, thread
        bits = self.bits = op.bits(description, "b32").from_lane(thread)
        self.m, self.n = bits.field(24, 5) << 4, bits.field(17, 6) << 3
        self.result_code = op.steps.constant(1) if kind.scales else bits.field(4, 2)
        is_special = bits & (0x80000004 if kind.scales else 0xC0000004)
        op.steps.fail_if(is_special, "unsupported", "sparsity, shifts and K = 96 are not emulated")
        for is_wrong, problem, detail in (
            (~is_among(self.m >> 4, 8, *[4] * (not kind.scales)), "M = {}", self.m),
            ((self.n == 0) | (self.n > 256), "N = {}", self.n),
            (bits & (3 << 15) * (kind.k == 64), "a transposed operand", bits),
        ):
            message = f"the instruction descriptor has {problem}, which this kind lacks"
            op.steps.fail_if(is_wrong, "descriptor", message, detail)

    def place(self, operand: Operand, columns: Lanes | int) -> _Place:
        """Where A or D is. With 64 rows, it takes either half of each warp's lanes."""
        return _Place.of(self.op, operand, self.thread).check(columns, (self.m == 64) & 16)

    def lane_of(self, row: Lanes) -> Lanes:
        return where(self.m == 64, row + (row & 48), row)

    def unpack_factor(self, to: int, operand: Operand, exponent: Lanes) -> None:
        """Decodes A or B, and sets its least exponent."""
        steps, is_a, bits = self.steps, to == products.A, self.bits
        rows, code = self.m if is_a else self.n, bits.field(7 if is_a else 10, 3)
        problem = (
            f"the instruction descriptor gives {'A' if is_a else 'B'} the type {{}}, which this kind lacks"
        )
        for element in switch(code, self.kind.factors, problem):
            exponent.assign(tensor_cores.least_exponent(element.type))
            if isinstance(operand, Group):
                place, padded = self.place(operand, 8), Element.of(element.type, 128 // element.per_chunk)
                with each_chunk(rows * 8) as (number, _):
                    row, column = number >> 3, number & 7
                    word = load(place.at(self.lane_of(row), column), steps.constant(4), 4, READS, MATRIX)
                    padded.unpack(to, word, column * (self.kind.k // 8) * rows + row, rows)
            else:
                descriptor = Descriptor.of(from_thread(self.op.bits(operand, "b64"), self.thread), True)
                descriptor.unpack(to, element, steps.zero, rows, bits.field(15 if is_a else 16, 1))

    def unpack_scales(self, to: int, operand: Operand, blocks: int, exponent: Lanes) -> None:
        """Each 32 rows take a column, a byte for each block, and every warp's lanes have a copy of it."""
        steps, is_a = self.steps, to == matrix.A_SCALES
        rows, byte = self.m if is_a else self.n, self.bits.field(29 if is_a else 4, 2)
        place = _Place.of(self.op, operand, self.thread).check(rows + 31 >> 5)
        steps.fail_if(byte & blocks - 1, "descriptor", f"{blocks} scales cannot start at byte {{}}", byte)
        types = {1: "ue8m0", 0: "ue4m3"} if blocks == 4 else {1: "ue8m0"}
        problem = "the instruction descriptor has the scale type {}, which these blocks lack"
        for type in switch(self.bits.field(23, 1), types, problem):
            exponent.assign(tensor_cores.least_exponent(type))
            with each_chunk(rows) as (row, is_present):
                first, *others = (
                    load(place.at(steps.lane + copy, row >> 5), is_present & 4, 4, READS, MATRIX) >> byte * 8
                    for copy in range(0, TENSOR_LANES, LANES)
                )
                for other in others:
                    message = "the scales of row {} are not the same in all four quarters of the lanes"
                    steps.fail_if((first ^ other) << 32 - 8 * blocks, "tensor memory", message, row)
                values, starts = Element.of(type).values(steps), row | ~is_present
                steps.do(matrix.unpack, to, first, blocks, 8, values, starts, rows)

    def accumulate(self, d: Operand, product: matrix.Product, type: str) -> None:
        steps, place, counts = self.steps, self.place(d, self.n), self.steps.constant(GRANULE)
        element, chunks = Element.of(type), self.m * self.n >> 2

        def chunk(number: Lanes) -> tuple[Address, Lanes]:
            row, column = number << 2 & self.m - 1, (number << 2) // self.m
            return place.at(self.lane_of(row), column), row * self.n + column

        with steps.unless(product.adds == 0), each_chunk(chunks) as (number, _):
            address, starts = chunk(number)
            data = load(address, counts, GRANULE, READS, MATRIX)
            for at in range(4):  # A float16 has a word to itself.
                values, start = element.values(steps), starts + self.n * at
                steps.do(
                    matrix.unpack,
                    products.ACCUMULATOR,
                    data.word(at),
                    1,
                    element.bits,
                    values,
                    start,
                    steps.zero,
                )
        tensor_cores.accumulate(steps, product)
        with each_chunk(chunks) as (number, _):
            address, starts = chunk(number)
            words = [tensor_cores.result(0, starts + self.n * at, type, False) for at in range(4)]
            if type == "s32":
                clamped = [tensor_cores.result(0, starts + self.n * at, type, True) for at in range(4)]
                words = [where(self.bits & 8 != 0, *pair) for pair in zip(clamped, words, strict=True)]
            store(address, counts, GRANULE, steps.join(*words), WRITES, MATRIX)


def _blocks(op: Operands, kind: _Kind) -> int:
    """The number of scales in a row of A."""
    if not kind.scales:
        return 0
    op.need("block_scale")
    names = {"block16": kind.k // 16, "block32": kind.k // 32} | {f"scale_vec::{at}X": at for at in (1, 2, 4)}
    blocks = names.get(op.take(*names), kind.scales[0])
    if not blocks or blocks not in kind.scales:
        raise Unsupported("this kind does not take this size of blocks")
    return blocks


@instruction("tcgen05.mma")
def _multiply(op: Operands) -> None:
    _one_cta(op)
    steps, kind = op.steps, _KINDS[op.need(*_KINDS)]
    op.take(*(f"collector::a::{each}" for each in ("fill", "use", "lastuse", "discard")))
    blocks = _blocks(op, kind)
    d, a, b, description, *rest = op.operands(7) if blocks else op.operands(5, 7)
    if isinstance(rest[-1], int) and len(rest) > 1 and not isinstance(rest[-2], Group):
        raise Unsupported("scaling the accumulator is not emulated")
    *extras, adds = rest
    with each_thread(op) as thread:
        job, exponents = _Multiplication(op, kind, description, thread), steps.join(0, 0, 0)
        job.unpack_factor(products.A, a, exponents.word(0))
        job.unpack_factor(products.B, b, exponents.word(1))
        if blocks:
            for to, operand in zip((matrix.A_SCALES, matrix.B_SCALES), extras, strict=True):
                job.unpack_scales(to, operand, blocks, exponents.word(2))
        for mask in op.vector(extras[0], 4) if extras and not blocks else ():
            is_used = op.bits(mask, "b32").from_lane(thread)
            steps.fail_if(is_used, "unsupported", "disabling lanes of the output is not emulated")
        factor = next(iter(kind.factors.values())).type
        problem = "the instruction descriptor gives D the type {}, which this kind lacks"
        for type in switch(job.result_code, kind.results, problem):
            product = tensor_cores.rounding(
                100, False, kind.k, (type, factor, factor), blocks=blocks
            )._replace(
                m=job.m,
                n=job.n,
                adds=op.read(adds, "pred").from_lane(thread),
                negates=job.bits.field(13, 1) ^ job.bits.field(14, 1),
                a_exponent=exponents.word(0),
                b_exponent=exponents.word(1),
                scale_exponent=exponents.word(2),
            )
            job.accumulate(d, product, type)
