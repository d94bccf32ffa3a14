"""Tiles in shared memory: how their bits are arranged and swizzled, and how threads write and read them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import or_, xor
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DType, int32
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, MatrixLoad
from terrazzo.lang.hardware.banks import WORD_BYTES
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import thread_id
from terrazzo.lang.ops.tile_layouts import bits_of, mode_of, offsets_of
from terrazzo.passes.gpu.fragments import (
    Reader,
    Registers,
    is_first_copy,
    scratch,
    synchronize,
    thread_offset,
    xor_address,
)
from terrazzo.passes.layout import LinearLayout

# A larger tile goes through shared memory in rounds, where its layouts allow.
ROUND_BYTES = 16 << 10
_PHASE_BITS = 5  # banks serve at most 32 lanes at once


def xor_of(weights: Sequence[int], index: Any) -> Any:
    """The XOR of the weights of the bits that are set in `index`, which may be traced."""
    terms, left = [], list(weights)
    while any(left):
        # Weights that share no bits add up to their XOR, and a layout adds runs of them at once.
        layer, taken = [], 0
        for weight in left:
            layer.append(0 if weight & taken else weight)
            taken |= layer[-1]
        terms.append(mode_of(layer)(index))
        left = [weight ^ each for weight, each in zip(left, layer, strict=True)]
    return reduce(xor, terms) if terms else 0


class Transfer(NamedTuple):
    """One of the instructions by which threads move their parts of a tile; all the others are like it."""

    addressed: LinearLayout  # the run of adjacent elements whose address each thread gives
    held: LinearLayout  # the elements that each thread gives or gets
    atom: MatrixLoad | None = None

    @classmethod
    def of(
        cls, target: Target, position: LinearLayout, adjacent: Sequence[int], dtype: DType, *, reads: bool
    ) -> Transfer:
        """Choose the widest read, or plain write. `adjacent` are the bits of an aligned run, in order."""
        return cls.among(target.matrix_loads if reads else (), target, position, adjacent, dtype)

    @classmethod
    def among(
        cls,
        atoms: Sequence[MatrixLoad],
        target: Target,
        position: LinearLayout,
        adjacent: Sequence[int],
        dtype: DType,
    ) -> Transfer:
        """Choose the widest of a plain access and `atoms`."""
        adjacent = adjacent[: len(bits_of(target.vector_bytes // dtype.itemsize))]
        count = next((n for n, bit in enumerate(adjacent) if bit not in position.values), len(adjacent))
        plain = LinearLayout(position.threads, tuple(adjacent[:count]))
        best, lane_bits = cls(plain, plain), len(bits_of(target.wave_size))
        for atom in atoms:
            found = atom.match(dtype, position.threads[:lane_bits], position.values, adjacent)
            if found and len(found[1]) > len(best.held.values):
                threads, run = (*found[0], *position.threads[lane_bits:]), tuple(adjacent[: len(found[1])])
                best = cls(LinearLayout(threads, run), plain._replace(values=tuple(found[1])), atom)
        return best

    def over(self, position: LinearLayout) -> Iterator[Transfer]:
        """Yield the instructions that move all of `position`."""
        for held in position.split(self.held.values):
            yield Transfer(self.addressed._replace(first=held.first), held, self.atom)

    def load(self, address: Value) -> tuple[LinearLayout, Value]:
        type = vector_type(address.dtype, 1 << len(self.held.values))
        name, attrs = ("load_matrix", {"atom": self.atom}) if self.atom else ("load", {})
        return self.held, emit(name, (address,), type, align=type.size * type.dtype.itemsize, **attrs)


class Arrangement(NamedTuple):
    """Where a tile's elements lie: each bit adds its `places`, and a swizzle then XORs in its `flips`."""

    places: Mapping[int, int]
    flips: Mapping[int, int] = {}

    @classmethod
    def in_order(cls, order: Sequence[int]) -> Arrangement:
        return cls({bit: 1 << number for number, bit in enumerate(order)})

    @property
    def adjacent(self) -> list[int]:
        """The bits of the longest run that stays whole, lowest first."""
        bit_at, run = {place: bit for bit, place in self.places.items()}, list[int]()
        while (step := 1 << len(run)) in bit_at and not any(step & flip for flip in self.flips.values()):
            run.append(bit_at[step])
        return run

    def weights(self, bits: Sequence[int]) -> list[int]:
        return [self.places.get(bit, 0) ^ self.flips.get(bit, 0) for bit in bits]

    def offset(self, element: int) -> int:
        weights = self.weights([bit for bit in self.places if bit & element])
        return reduce(xor, weights, 0) if self.flips else sum(weights)

    def thread_offset(self, threads: Sequence[int]) -> Any:
        weights = self.weights(threads)
        return xor_of(weights, thread_id().to(int32)) if self.flips else thread_offset(weights)


class Placement:
    """A tile at a place in shared memory. By default, bit `order[n]` is bit n of the offset."""

    def __init__(self, pointer: Value, order: Arrangement | Sequence[int]) -> None:
        self.pointer = pointer
        self.arrangement = order if isinstance(order, Arrangement) else Arrangement.in_order(order)

    def _transfers(self, position: LinearLayout, *, reads: bool) -> Iterator[tuple[Transfer, Value]]:
        arrangement = self.arrangement
        first = Transfer.of(current().target, position, arrangement.adjacent, self.pointer.dtype, reads=reads)
        varying = arrangement.thread_offset(first.addressed.threads)
        varying_bits = reduce(or_, arrangement.weights(first.addressed.threads)) if arrangement.flips else 0
        for each in first.over(position):
            yield each, xor_address(self.pointer, varying, varying_bits, arrangement.offset(each.held.first))

    def write(self, position: LinearLayout, read: Reader) -> None:
        branch(is_first_copy(position.threads), partial(self.write_all, position, read))

    def write_all(self, position: LinearLayout, read: Reader) -> None:
        """Write without a branch: threads that hold the same elements all store them."""
        for run, address in self.runs(position):
            values = read(run)
            perform("store", address, values, align=len(values) * values.dtype.itemsize)

    def runs(self, position: LinearLayout) -> list[tuple[LinearLayout, Value]]:
        """List the runs in which threads write their parts, each with its address."""
        return [(each.held, address) for each, address in self._transfers(position, reads=False)]

    def read(self, position: LinearLayout) -> list[tuple[LinearLayout, Any]]:
        return [each.load(address) for each, address in self._transfers(position, reads=True)]


class Traffic(NamedTuple):
    """The layouts in which threads write a tile to shared memory, and read it back."""

    dtype: DType
    writers: Sequence[LinearLayout]
    readers: Sequence[LinearLayout]

    @property
    def _line(self) -> int:
        """The elements that cover each bank once."""
        banks = current().target.banks
        assert banks is not None
        return banks.count_for_wide_reads * WORD_BYTES // self.dtype.itemsize

    def _transfers(self, adjacent: Sequence[int]) -> list[tuple[Transfer, bool, int]]:
        """List each side's first instruction, whether it writes, and how many there are."""
        sides = [(each, True) for each in self.writers] + [(each, False) for each in self.readers]
        found = [
            (Transfer.of(current().target, side, adjacent, self.dtype, reads=not writes), side, writes)
            for side, writes in sides
        ]
        return [(each, writes, 1 << len(side.values) - len(each.held.values)) for each, side, writes in found]

    def lost_cycles(self, arrangement: Arrangement, adjacent: Sequence[int] | None = None) -> int:
        """Estimate the cost of bank conflicts from the first phase of each side's first instruction."""
        banks, lost = current().target.banks, 0
        assert banks is not None
        for each, writes, count in self._transfers(arrangement.adjacent if adjacent is None else adjacent):
            size, elements = (
                self.dtype.itemsize << len(each.held.values),
                offsets_of(each.addressed.threads[:_PHASE_BITS]),
            )
            phase = banks.first_phase(size, writes)
            addresses = {lane: arrangement.offset(elements[lane]) * self.dtype.itemsize for lane in phase}
            lost += count * size * banks.conflicts(addresses, size, writes)
        return lost

    def _phase_bits(self, run: Sequence[int]) -> list[int]:
        """List the bits that tell apart lanes which the banks may serve together."""
        lanes = (bit for each, _, _ in self._transfers(run) for bit in each.addressed.threads[:_PHASE_BITS])
        return list(dict.fromkeys(filter(None, lanes)))

    def padded(self, first: Sequence[int], bits: Sequence[int], block: int, room: int) -> Arrangement:
        """Arrange a tile in whole blocks of `block` elements, with gaps between, in at most `room` elements.

        `first` are the lowest bits. The bits that lanes differ in fill the rest of a line of banks, and
        then number the blocks, each of which starts in the bank that suits.
        """
        chunk, line = CHUNK_BYTES // self.dtype.itemsize, self._line
        run = first[: len(bits_of(chunk))]
        order = list(dict.fromkeys([*first, *self._phase_bits(run), *bits]))
        outer = order[len(bits_of(line)) :][: len(bits) - len(bits_of(block))]
        places, span = dict(Arrangement.in_order([bit for bit in order if bit not in outer]).places), block
        for number, bit in enumerate(outer):
            most = (room >> len(outer) - number - 1) - span
            places[bit] = min(
                range(span, min(span + line, most + 1), chunk),
                key=lambda place: self.lost_cycles(Arrangement({**places, bit: place}), run),
            )
            span += places[bit]
        return Arrangement(places)

    def swizzled(self, order: Sequence[int], run_bits: int) -> Arrangement:
        """Swizzle a tile whose bits lie in `order`, keeping runs whole. Each bit's flip is chosen in turn."""
        best, line, run = Arrangement.in_order(order), self._line, order[:run_bits]
        least = self.lost_cycles(best, run)
        for bit in (bit for bit in self._phase_bits(run) if best.places[bit] >= line):
            kept = best.flips
            for flip in sorted(range(1 << run_bits, line, 1 << run_bits), key=int.bit_count):
                tried = best._replace(flips={**kept, bit: flip})
                if least and (lost := self.lost_cycles(tried, run)) < least:
                    best, least = tried, lost
        return best

    def arranged(self, bits: Sequence[int]) -> Arrangement:
        """Order and swizzle a tile's bits for the fewest instructions, and then the fewest conflicts."""
        (writer,), most = self.writers, len(bits_of(current().target.vector_bytes // self.dtype.itemsize))
        runs = [list(writer.values[:most])]
        for reader in self.readers:
            in_both = [bit for bit in writer.values if bit in reader.values]
            runs.insert(0, [*in_both, *(bit for bit in reader.values if bit not in in_both)][:most])
        # Of two runs that take as many instructions, the shorter leaves more room for the swizzle.
        prefixes = (run[:length] for run in runs for length in range(len(run) + 1))
        run = min(prefixes, key=lambda run: (sum(count for *_, count in self._transfers(run)), len(run)))
        return self.around(run, bits)

    def around(self, run: Sequence[int], bits: Sequence[int]) -> Arrangement:
        """Order and swizzle a tile's bits so that those of `run` stay adjacent."""
        return self.swizzled(list(dict.fromkeys([*run, *self._phase_bits(run), *bits])), len(run))


def relayout(read: Reader, source: LinearLayout, wanted: LinearLayout, dtype: DType) -> Registers:
    """Convert a tile from the layout `source` to `wanted`, through shared memory."""
    bits = sorted(bit for bit in source.threads + source.values if bit)
    in_both, rounds = [bit for bit in bits if bit in source.values and bit in wanted.values], list[int]()
    while in_both and dtype.itemsize << (len(bits) - len(rounds)) > ROUND_BYTES:
        rounds.append(in_both.pop())
    bits = [bit for bit in bits if bit not in rounds]
    writers, readers = (
        sorted(side.split([bit for bit in side.values if bit not in rounds]), key=lambda each: each.first)
        for side in (source, wanted)
    )
    placement = Placement(
        scratch(1 << len(bits), dtype), Traffic(dtype, writers[:1], readers[:1]).arranged(bits)
    )
    pieces = []
    for writer, reader in zip(writers, readers, strict=True):
        synchronize()
        placement.write(writer, read)
        synchronize()
        pieces += placement.read(reader)
    return Registers(pieces)
