"""Slices, joins and gathers on a GPU: the bits that they want in registers, and a gather's expansion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from terrazzo.formats.dtypes import int32
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import emit
from terrazzo.lang.ops.grid import lane_id, wave_shuffle
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, offsets_of
from terrazzo.passes.gpu.fragments import Fragments, Registers, moved, scratch, synchronize, thread_offset
from terrazzo.passes.gpu.placement import ROUND_BYTES, Placement
from terrazzo.passes.layout import (
    CONSTANT,
    BitMap,
    LinearLayout,
    Lossless,
    bitwise_onto,
    onto_atom_operand,
    onto_source,
    partners,
)

Link = tuple[Var, Var, BitMap]

# A tile that is too small to spare these bits is replicated, up to this many bits of values in a thread.
_REPLICATED_BITS = 4
# The most registers that a gather chooses among: after a shuffle each, as they are, and by known indices.
_MAX_SHUFFLED, _MAX_SELECTED, _MAX_FOLDED = 4, 8, 64


def _inverse(bits: BitMap) -> Lossless:
    return Lossless({to: weight for weight, to in bits.items() if weight != CONSTANT})


def forward_links(op: Op) -> Iterator[Link]:
    """Yield the links by which a slice, a join, a gather or an atom's result follows its operands."""
    if op.name == "slice" or "joins" in op.attrs:
        yield op.operands[0], op.result, _inverse(onto_source(op))
    elif op.name == "take":
        yield op.operands[0], op.result, _inverse(bitwise_onto(op.result, op.operands[0]))
    elif op.name == "map_atom":
        yield from (
            (tile, op.result, _inverse(onto_atom_operand(op, n))) for n, tile in enumerate(op.operands)
        )


def _own_bits(op: Op) -> Iterator[tuple[Var, int]]:
    """Yield the bits that a slice fixes, that a join adds, and that count an atom's lanes."""
    for tile, result, bits in forward_links(op) if op.name != "take" else ():
        yield from ((tile, bit) for bit in bits_of(tile.type.size) if bit not in bits)
        yield from ((result, bit) for bit in bits_of(result.type.size) if bit not in bits.values())


def register_bits(
    ops: list[Op], links: Iterable[Link], rematerialized: set[Var], threads: int
) -> defaultdict[Var, list[int]]:
    """Find the bits that each tile should keep within a thread, for its own sake or a related tile's."""
    pending, found = [pair for op in ops for pair in _own_bits(op)], defaultdict[Var, list[int]](list)
    if not pending:
        return found
    related: defaultdict[Var, list[tuple[Var, BitMap | None]]] = defaultdict(list)
    for tile, follower, bits in links:
        related[tile].append((follower, bits))
    for op in ops:
        for number, partner in partners(op):
            related[partner].append((op.operands[number], None))
            related[op.operands[number]].append((partner, None))
    for tile, bit in pending:  # it grows
        most = max(len(bits_of(tile.type.size // threads)), _REPLICATED_BITS)
        if tile not in rematerialized and bit not in found[tile] and len(found[tile]) < most:
            found[tile].append(bit)
            pending += [
                (other, bit if to is None else to[bit])
                for other, to in related[tile]
                if to is None or bit in to
            ]
    return found


class Take:
    """One gather: by selects within a thread, by shuffles within a wave, or else through shared memory."""

    def __init__(self, op: Op, fragments: Fragments) -> None:
        self.fragments, (self.tile, self.indices) = fragments, op.operands
        self.source, self.wanted = (LinearLayout.of(each.type.layout) for each in (self.tile, op.result))
        self.along = axis_bits(self.tile.type.shape, op.attrs["axis"])
        self.onto_indices = bitwise_onto(op.result, self.indices)
        # Maps the result onto the operand's elements at index 0.
        self.across = {w: to for w, to in bitwise_onto(op.result, self.tile).items() if to not in self.along}
        # Each run is the elements of a thread that share an index.
        self.shared_bits = [bit for bit in self.wanted.values if bit not in self.onto_indices]
        self.lanes = {1 << n: bit for n, bit in enumerate(self.source.threads) if bit in self.along}
        self.held = [bit for bit in self.source.values if bit in self.along]

    @property
    def stays_in_wave(self) -> bool:
        others = tuple(0 if bit in self.along else bit for bit in self.source.threads)
        most = _MAX_SHUFFLED if self.lanes else _MAX_SELECTED if self.indices.type.layout else _MAX_FOLDED
        return (
            others == self.wanted.mapped(self.across).threads
            and max(self.lanes, default=0) < current().target.wave_size
            and 1 << len(self.held) <= most
        )

    def index(self, position: LinearLayout) -> Any:
        return self.fragments.read(self.indices, position.mapped(self.onto_indices))

    def by_shuffles(self) -> Registers:
        unit = self.along[0]

        def gather(run: LinearLayout) -> Any:
            index, start = self.index(run), run.mapped(self.across)._replace(threads=self.source.threads)
            options = [
                self.fragments.read(self.tile, start._replace(first=start.first + offset))
                for offset in offsets_of(self.held)
            ]
            if self.lanes:
                lane = lane_id().to(int32) & ~sum(self.lanes)
                for to, bit in self.lanes.items():
                    lane |= (index[0] // (bit // unit) & 1) * to
                options = [wave_shuffle(each, lane) for each in options]
            for bit in self.held:
                is_set = index & bit // unit != 0
                options = [where(is_set, b, a) for a, b in zip(options[::2], options[1::2], strict=True)]
            return options[0]

        runs = self.wanted.split(self.shared_bits if self.lanes else self.wanted.values)
        return Registers((run, gather(run)) for run in runs)

    def through_shared_memory(self) -> Registers:
        """Copy the operand to shared memory in row-major order, and read each run at its index.

        A large tile goes in rounds, along the other axes' bits that both layouts have in registers.
        """
        order, dtype = bits_of(self.tile.type.size), self.tile.type.dtype
        in_both = [bit for bit in sorted(self.wanted.values) if self.across.get(bit) in self.source.values]
        rounds: list[int] = []
        while in_both and dtype.itemsize << len(order) > ROUND_BYTES:
            rounds.append(in_both.pop())
            order.remove(self.across[rounds[-1]])
        memory, places = scratch(1 << len(order), dtype), {bit: 1 << n for n, bit in enumerate(order)}
        at = {places.get(self.across[bit]): bit for bit in self.shared_bits}
        lanes = bits_of(current().target.vector_bytes // dtype.itemsize)
        adjacent = [at[place] for place in takewhile(at.__contains__, lanes)]
        type, pieces = vector_type(dtype, 1 << len(adjacent)), []
        for reader in self.wanted.split([bit for bit in self.wanted.values if bit not in rounds]):
            values = tuple(bit for bit in self.source.values if bit in order)
            writer = LinearLayout(self.source.threads, values, reader.mapped(self.across).first)
            synchronize()
            Placement(memory, order).write(writer, partial(self.fragments.read, self.tile))
            synchronize()
            for run in reader.split(adjacent):
                start = run.mapped(self.across).mapped(places)
                offset = self.index(run._replace(values=()))[0] * places[self.along[0]] + thread_offset(
                    start.threads
                )
                address = moved(moved(memory, offset), start.first)
                pieces.append((run, emit("load", (address,), type, align=type.size * dtype.itemsize)))
        return Registers(pieces)
