"""Blackwell's `tcgen05.mma`, which one thread issues for its CTA, or for a pair of them."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from terrazzo.verify.emulation.steps import Lanes, Unsupported, where
from terrazzo.verify.nvidia.native import matrix, panels
from terrazzo.verify.nvidia.native.blocks import BLOCK_WORDS, copy_blocks
from terrazzo.verify.nvidia.native.state import LANES, MATRIX, READS, TENSOR_LANES, WRITES
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics import tensor_cores
from terrazzo.verify.nvidia.semantics.asynchronous.descriptors import Descriptor, Rows
from terrazzo.verify.nvidia.semantics.asynchronous.loops import (
    each_bit,
    each_chunk,
    each_thread,
    from_thread,
    is_among,
    switch,
)
from terrazzo.verify.nvidia.semantics.asynchronous.tensor_memory import Place, group_ranks, group_size
from terrazzo.verify.nvidia.semantics.memory import Blocks, load
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.semantics.tensor_cores import Element
from terrazzo.verify.nvidia.syntax import Group, Operand

_Type = TypeVar("_Type")
_A, _B = panels.B, panels.A  # Tensor memory holds D transposed, so the factors trade places.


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


class _Multiplication:
    """One CTA's part of a product. The instruction descriptor gives the shape and the types at run time.

    In a pair, each CTA has half of the rows of A and D, all of the scales, and half of B, which both read.
    """

    def __init__(self, op: Operands, kind: _Kind, ctas: int, bits: Lanes, thread: Lanes, rank: Lanes) -> None:
        self.op, self.steps, self.kind, self.ctas = op, op.steps, kind, ctas
        self.bits, self.thread, self.rank = bits, thread, rank
        m, self.n = bits.field(24, 5) << 4, bits.field(17, 6) << 3
        self.m, self.exponents = m >> ctas - 1, op.steps.join(0, 0, 0)  # The least of A, B and the scales.
        is_special = bits & (0x80000004 if kind.scales else 0xC0000004)
        op.steps.fail_if(is_special, "unsupported", "sparsity, shifts and K = 96 are not emulated")
        for is_wrong, problem, detail in (
            (~is_among(m >> 4, 8 * ctas, *[4 * ctas] * (ctas == 2 or not kind.scales)), "M = {}", m),
            ((self.n == 0) | (self.n > 256) | self.n & 8 * ctas - 1, "N = {}", self.n),
            (bits & (3 << 15) * (kind.k == 64), "a transposed operand", bits),
        ):
            message = f"the instruction descriptor has {problem}, which this kind lacks"
            op.steps.fail_if(is_wrong, "descriptor", message, detail)

    def place(self, operand: Operand, columns: Lanes | int, may_interleave: bool = True) -> Place:
        """With 64 rows, A and D of a lone CTA take either half of each warp's lanes."""
        lanes = (self.m == 64) & 16 if may_interleave and self.ctas == 1 else 0
        return Place.of(self.op, operand, self.thread, self.rank).check(columns, lanes)

    def lane_of(self, row: Lanes) -> Lanes:
        return where(self.m == 64, row + (row & 48), row) if self.ctas == 1 else row

    def need_full_rows(self) -> None:
        if self.ctas == 2:
            message = "with M = 128, a pair is emulated without scales, and with A in shared memory"
            self.steps.fail_if(self.m == 64, "unsupported", message)

    def types_of(self, name: str, first_bit: int, bits: int, types: dict[int, _Type]) -> Iterator[_Type]:
        problem = f"the instruction descriptor gives {name} the type {{}}, which this kind lacks"
        return switch(self.bits.field(first_bit, bits), types, problem)

    def descriptor(self, operand: Operand, rank: Lanes) -> Descriptor:
        return Descriptor.of(from_thread(self.op.bits(operand, "b64"), self.thread), rank, is_tcgen05=True)

    def unpack_a(self, a: Operand) -> None:
        for element in self.types_of("A", 7, 3, self.kind.factors):
            self.exponents.word(0).assign(tensor_cores.least_exponent(element.type))
            if not isinstance(a, Group):
                self.descriptor(a, self.rank).unpack(_A, element, Rows(self.m), self.bits.field(15, 1))
                continue
            self.need_full_rows()
            place, padded = self.place(a, 8), Element.of(element.type, 128 // element.per_chunk)
            with each_chunk(self.m * 4) as (number, _):
                row, counts = number >> 2, self.steps.constant(4)
                addresses = (place.at(self.lane_of(row), (number & 3) + column) for column in (0, 4))
                words = [load(address, counts, 4, READS, MATRIX) for address in addresses]
                tensor_cores.unpack_words(self.op, (row >> 3) * panels.PANEL + _A, words, padded, 8)

    def unpack_b(self, b: Operand) -> None:
        for element in self.types_of("B", 10, 3, self.kind.factors):
            self.exponents.word(1).assign(tensor_cores.least_exponent(element.type))
            with each_bit(group_ranks(self.steps, self.ctas)) as rank:
                count = self.n >> self.ctas - 1
                rows = Rows(count, first_in_matrix=(rank & self.ctas - 1) * count)
                self.descriptor(b, rank).unpack(_B, element, rows, self.bits.field(16, 1))

    def unpack_scales(self, to: int, operand: Operand, blocks: int) -> None:
        """Each 32 rows take a column, a byte for each block, and every warp's lanes have a copy of it."""
        self.need_full_rows()
        steps, is_a = self.steps, to == _A
        rows, byte = self.m if is_a else self.n, self.bits.field(29 if is_a else 4, 2)
        place = self.place(operand, rows + 31 >> 5, may_interleave=False)
        steps.fail_if(byte & blocks - 1, "descriptor", f"{blocks} scales cannot start at byte {{}}", byte)
        for type in self.types_of(
            "the scales", 23, 1, {1: "ue8m0", 0: "ue4m3"} if blocks == 4 else {1: "ue8m0"}
        ):
            self.exponents.word(2).assign(tensor_cores.least_exponent(type))
            with each_chunk(rows) as (row, is_present):
                first, *others = (
                    load(place.at(steps.lane + copy, row >> 5), is_present & 4, 4, READS, MATRIX) >> byte * 8
                    for copy in range(0, TENSOR_LANES, LANES)
                )
                for other in others:
                    message = "the scales of row {} are not the same in all four quarters of the lanes"
                    steps.fail_if((first ^ other) << 32 - 8 * blocks, "tensor memory", message, row)
                places = where(is_present, (row >> 3) * panels.PANEL + (row & 7) + to, panels.SPARE)
                tensor_cores.unpack_scales(places, first, type, blocks)

    def accumulate(self, d: Operand, product: matrix.Product) -> None:
        """A pair's 64 rows fill the lanes by folding the later half of their columns below the first."""
        steps, width = self.steps, where(self.m == 64, self.n >> self.ctas - 1, self.n)
        place, offsets = self.place(d, width), self.lane_of(steps.lane << 2) << 2

        def each_block() -> Iterator[tuple[Blocks, Lanes]]:
            with each_chunk(self.m * self.n // BLOCK_WORDS) as (number, is_present):
                start = number * BLOCK_WORDS
                row, column = start & self.m - 1, start // self.m
                is_folded = column >= width
                address = place.at(self.lane_of(row) + (is_folded & 64), column - (is_folded & width))
                yield Blocks(address, is_present, offsets), start

        for blocks, start in each_block():
            blocks.access(WRITES, MATRIX)  # Whatever races with the read, races with this.
            with steps.unless(product.adds == 0):
                steps.do(copy_blocks, start + panels.ADDEND, 0)
        tensor_cores.accumulate(steps, product)
        for blocks, start in each_block():
            blocks.locate()
            steps.do(copy_blocks, start + panels.RESULT, 1)

    def finish(self, d: Operand, adds: Lanes, blocks: int) -> None:
        factor = next(iter(self.kind.factors.values())).type  # Any will do, but for its exponent.
        a, b, scale = map(self.exponents.word, range(3))
        for type in ["f32"] if blocks else self.types_of("D", 4, 2, self.kind.results):
            product = tensor_cores.rounding(100, False, self.kind.k, (type, factor, factor), blocks=blocks)
            product = product._replace(m=self.n, n=self.m, a_exponent=b, b_exponent=a, scale_exponent=scale)
            negates = (self.bits >> 13 ^ self.bits >> 14) & 1
            self.accumulate(d, product._replace(adds=adds, negates=negates, saturates=self.bits & 8))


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
    steps, ctas, kind = op.steps, group_size(op), _KINDS[op.need(*_KINDS)]
    op.take(*(f"collector::a::{each}" for each in ("fill", "use", "lastuse", "discard")))
    blocks = _blocks(op, kind)
    d, a, b, description, *extras, adds = op.operands(7) if blocks else op.operands(5, 7)
    if extras and not isinstance(extras[-1], Group):
        raise Unsupported("scaling the accumulator is not emulated")
    with each_thread(op) as thread, each_bit(group_ranks(steps, ctas)) as rank:
        part = _Multiplication(op, kind, ctas, op.bits(description, "b32").from_lane(thread), thread, rank)
        part.unpack_a(a)
        part.unpack_b(b)
        if blocks:
            for to, operand in zip((_A, _B), extras, strict=True):
                part.unpack_scales(to, operand, blocks)
        elif extras:
            for mask in op.vector(extras[0], 4 * ctas):
                is_used = op.bits(mask, "b32").from_lane(thread)
                steps.fail_if(is_used, "unsupported", "disabling lanes of the output is not emulated")
        part.finish(d, op.read(adds, "pred").from_lane(thread), blocks)
