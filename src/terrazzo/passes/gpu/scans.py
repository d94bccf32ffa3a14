"""Scans on a GPU, and the reductions that have to keep their order.

The bits of the axis are taken from the lowest, in runs that lie in a thread's registers, in the lane's index
or in the wave's. Each run is scanned, the rest of the bits scan its totals, and those come back as carries.
No step needs an identity, or swaps the operands of `combine`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import int32
from terrazzo.ir.nodes import Op
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.combiners import Fields, combined
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import thread_id
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import concat
from terrazzo.passes.gpu.fragments import Fragments, Registers
from terrazzo.passes.gpu.lanes import lane_bits, permute_lanes
from terrazzo.passes.gpu.reductions import exchange, shared_position
from terrazzo.passes.layout import LinearLayout, without_axis

# The most elements that a thread should read from other waves, if another layout would need fewer.
_MAX_GATHERED = 32


def depends_on_order(op: Op) -> bool:
    """Whether an operation goes along an axis in order, and so prefers neighbours in the same thread."""
    return op.name in ("scan", "sort") or (op.name == "reduce" and not isinstance(op.attrs["combine"], str))


def fit_to_scan(layout: LinearLayout, op: Op, target: Target) -> LinearLayout:
    """Return the layout, unless waves would exchange so much in it that a conversion is cheaper."""
    along = axis_bits(op.operands[0].type.shape, op.attrs["axis"])
    waves = [bit for bit in layout.threads[len(bits_of(target.wave_size)) :] if bit in along]
    left = [bit for bit in layout.values if bit not in along or bit > min(waves, default=0)]
    is_worse = any(bit in along for bit in left) and 1 << len(left + waves) > _MAX_GATHERED
    return layout.nearest_first(along) if waves and is_worse else layout


class _Scanned(NamedTuple):
    """A scan of a thread's rows, which are its elements along the axis, each a vector across the others."""

    inclusive: list[Fields]
    exclusive: list[Fields]  # undefined at the start of the axis
    total: Fields


def _chosen(condition: Any, then: Fields, otherwise: Fields) -> Fields:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return tuple(map(partial(where, condition), then, otherwise))


def _permuted(row: Fields, source: Callable[[Any], Any], is_needed: Callable[[int], Any]) -> Fields:
    return tuple(permute_lanes(each, source, is_needed=is_needed) for each in row)


class _Scan:
    def __init__(self, op: Op, fragments: Fragments) -> None:
        self.combine = partial(combined, op.attrs["combine"])
        self.only_total = op.name == "reduce"
        # A reverse scan is a forward one with every index bit inverted: XOR with this does that.
        self.mirror = -1 if op.attrs.get("reverse") else 0
        position = shared_position(op)
        self.bits = axis_bits(op.operands[0].type.shape, op.attrs["axis"])
        self.threads, self.kept = position.threads, [bit for bit in position.values if bit not in self.bits]
        self.places = self.in_order(self.holding(self.threads, self.bits).split(self.kept))
        rows = [tuple(fragments.read(tile, place) for tile in op.operands) for place in self.places]
        self.result = self.scan(rows, self.threads, self.bits)

    def in_order(self, items: list[Any]) -> list[Any]:
        return items[::-1] if self.mirror else items

    def holding(self, threads: tuple[int, ...], bits: Sequence[int]) -> LinearLayout:
        """Locate a thread's rows when these bits of the axis are left."""
        threads = tuple(weight * (weight in bits or weight not in self.bits) for weight in threads)
        return LinearLayout(threads, (*self.kept, *(bit for bit in bits if bit not in threads)))

    def is_past_first(self, threads: tuple[int, ...], bits: Sequence[int]) -> Any:
        """Trace whether any of these bits is set by the thread's index."""
        mask = sum(1 << threads.index(bit) for bit in bits if bit in threads)
        return (thread_id().to(int32) ^ self.mirror) & mask != 0 if mask else False

    def scan(self, rows: list[Fields], threads: tuple[int, ...], bits: list[int]) -> _Scanned:
        if not bits:
            return _Scanned(rows, rows, rows[0])
        if bits[0] not in threads:
            step, run = self.within_thread, list(takewhile(lambda bit: bit not in threads, bits))
        elif bits[0] in (lanes := threads[: lane_bits()]):
            pairs = zip(bits, lanes[lanes.index(bits[0]) :], strict=False)
            step, run = (
                self.across_lanes,
                [bit for bit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)],
            )
        else:
            step, run = self.across_waves, list(takewhile(threads[lane_bits() :].__contains__, bits))
        return step(rows, threads, run, bits[len(run) :])

    def carried(self, carry: Fields, row: Fields, has_carry: Any) -> Fields:
        return row if has_carry is False else _chosen(has_carry, self.combine(carry, row), row)

    def within_thread(
        self, rows: list[Fields], threads: tuple[int, ...], run: list[int], rest: list[int]
    ) -> _Scanned:
        size = 1 << len(run)
        chunks = [list(accumulate(rows[n : n + size], self.combine)) for n in range(0, len(rows), size)]
        outer = self.scan([chunk[-1] for chunk in chunks], threads, rest)
        if self.only_total:
            return outer
        inclusive, exclusive, is_later = [], [], self.is_past_first(threads, rest)
        for number, (chunk, last, carry) in enumerate(zip(chunks, *outer[:2], strict=True)):
            done = [self.carried(carry, row, number > 0 or is_later) for row in chunk[:-1]]
            inclusive += [*done, last]
            exclusive += [carry, *done]
        return _Scanned(inclusive, exclusive, outer.total)

    def across_lanes(
        self, rows: list[Fields], threads: tuple[int, ...], run: list[int], rest: list[int]
    ) -> _Scanned:
        """Sklansky's network: for each bit, the upper half takes in the last lane of the lower half."""
        mirror, done = self.mirror, 0
        for bit in run:
            mask = 1 << threads.index(bit)
            needed = mask | done * self.only_total

            def source(lane: Any, mask: int = mask, done: int = done) -> Any:
                return ((lane ^ mirror) & ~mask | done) ^ mirror

            def is_needed(lane: int, needed: int = needed) -> bool:
                return (lane ^ mirror) & needed == needed

            is_upper = self.only_total or self.is_past_first(threads, [bit])
            rows = [self.carried(_permuted(row, source, is_needed), row, is_upper) for row in rows]
            done |= mask
        totals = [
            _permuted(row, lambda lane: (lane ^ mirror | done) ^ mirror, lambda _: True) for row in rows
        ]
        outer = self.scan(totals, threads, rest)
        if self.only_total:
            return outer
        inclusive, exclusive = [], []
        is_later, is_inner = self.is_past_first(threads, rest), self.is_past_first(threads, run)
        for number, (row, carry) in enumerate(zip(rows, outer.exclusive, strict=True)):
            inclusive.append(self.carried(carry, row, number > 0 or is_later))
            previous = _permuted(
                inclusive[-1],
                lambda lane: (lane ^ mirror) - (done & -done) ^ mirror,
                lambda lane: (lane ^ mirror) & done,
            )
            exclusive.append(_chosen(is_inner, previous, carry) if rest else previous)
        return _Scanned(inclusive, exclusive, outer.total)

    def across_waves(
        self, rows: list[Fields], threads: tuple[int, ...], run: list[int], rest: list[int]
    ) -> _Scanned:
        """Every wave reads the rows of all, scans them in its registers, and picks its own."""
        others = tuple(0 if weight in run else weight for weight in threads)
        writer, reader = self.holding(threads, run + rest), self.holding(others, run + rest)
        order = [*reader.values, *filter(None, reader.threads)]
        vectors = [concat(*field) for field in zip(*self.in_order(rows), strict=True)]
        reads = exchange(vectors, order, writer, reader)
        gathered = [tuple(read(place) for read in reads) for place in self.in_order(reader.split(self.kept))]
        everyones = self.scan(gathered, others, run + rest)
        if self.only_total:
            return everyones

        def own(rows: list[Fields]) -> list[Fields]:
            for bit in run:
                rows = list(map(partial(_chosen, self.is_past_first(threads, [bit])), rows[1::2], rows[::2]))
            return rows

        return _Scanned(own(everyones.inclusive), own(everyones.exclusive), everyones.total)


def expand_scan(op: Op, fragments: Fragments) -> list[Registers]:
    scan = _Scan(op, fragments)
    fields = zip(*scan.result.inclusive, strict=True)
    return [Registers(zip(scan.places, field, strict=True)) for field in fields]


def expand_ordered_reduce(op: Op, fragments: Fragments) -> list[Registers]:
    scan = _Scan(op, fragments)
    result = scan.holding(scan.threads, ()).mapped(without_axis(op.operands[0].type.shape, op.attrs["axis"]))
    return [Registers([(result, field)]) for field in scan.result.total]
