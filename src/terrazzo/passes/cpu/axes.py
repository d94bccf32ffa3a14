"""Reductions, scans and sorts on a CPU, as loops over a tile's vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.nodes import Op
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.combiners import Fields, combined
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.scans import scan_lanes
from terrazzo.lang.ops.sorting import exchange_lanes, kept_of, merge_steps, sort_steps
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import permute
from terrazzo.lang.ops.views import Tensor
from terrazzo.passes.layout import LinearLayout

Read = Callable[[LinearLayout], Fields]
Write = Callable[[LinearLayout, Fields], None]
_UNROLL = 2


def _identity(name: str, dtype: DType) -> float:
    if name in ("min", "max"):
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
        return high if name == "min" else low
    return -0.0 if dtype.is_float else name == "and"


def _permuted(fields: Fields, picks: Iterable[int]) -> Fields:
    return tuple(permute(each, list(picks)) for each in fields)


class AxisLoops:
    """Loops over a tile in the bit order `weights`. The inner one goes along the operation's axis."""

    def __init__(self, op: Op, weights: Sequence[int], lane_bits: int, read: Read) -> None:
        self.op, self.read, self.combine = op, read, op.attrs["combine"]
        self.along = axis_bits(op.operands[0].type.shape, op.attrs["axis"])
        self.vector, rest = LinearLayout(values=tuple(weights[:lane_bits])), weights[lane_bits:]
        self.inner, self.outer = (
            [bit for bit in rest if (bit in self.along) == wanted] for wanted in (True, False)
        )
        self.kept = tuple(bit for bit in self.vector.values if bit not in self.along)

    def splat(self, number: float, weights: Sequence[int]) -> Fields:
        types = (vector_type(var.type.dtype, 1 << len(weights)) for var in self.op.operands)
        return tuple(coerce(number, type) for type in types)

    def after(self, carry: Fields, fields: Fields, counter: Any) -> Fields:
        """Combine with what the earlier passes of the inner loop left, if there were any."""
        if isinstance(counter, int):
            return combined(self.combine, carry, fields) if counter else fields
        return tuple(map(partial(where, counter > 0), combined(self.combine, carry, fields), fields))

    def folded(self, fields: Fields, order: Iterable[int]) -> Fields:
        """Fold the lanes that lie along the axis, one bit after another."""
        weights = list(self.vector.values)
        for weight in (each for each in order if each in self.along):
            bit, count = weights.index(weight), len(fields[0])
            halves = ([lane for lane in range(count) if lane >> bit & 1 == side] for side in (0, 1))
            fields = combined(self.combine, *(_permuted(fields, half) for half in halves))
            weights.remove(weight)
        return fields

    def total(self, line: LinearLayout) -> Fields:
        """Reduce along the axis. A commutative operation takes whole vectors, and folds the lanes last."""
        count, values = 1 << len(self.inner), self.vector.values

        def commuting(counter: Any, total: Fields) -> Fields:
            return combined(self.combine, total, self.read(line.within(counter, self.inner)))

        def in_order(counter: Any, total: Fields) -> Fields:
            return self.after(
                total, self.folded(self.read(line.within(counter, self.inner)), values), counter
            )

        if not isinstance(self.combine, str):
            total: Fields = count_up(count, in_order, self.splat(False, self.kept))
            return total
        start = self.splat(_identity(self.combine, self.op.result.type.dtype), values)
        return self.folded(count_up(count, commuting, start, unroll=_UNROLL), reversed(values))

    def reduce(self, write: Write) -> None:
        def line(counter: Any, _: None) -> None:
            position = self.vector.within(counter, self.outer)
            write(position._replace(values=self.kept), self.total(position))

        count_up(1 << len(self.outer), line)

    def scan(self, write: Write) -> None:
        """Scan each vector by itself, then add in the end of the last. The weights have to ascend."""
        reverse, count = self.op.attrs["reverse"], 1 << len(self.inner)
        in_lanes = [bit for bit in self.vector.values if bit in self.along]
        mask, every = sum(in_lanes), range(1 << len(self.vector.values))
        ends = [lane & ~mask if reverse else lane | mask for lane in every]

        def step(line: LinearLayout, counter: Any, carry: Fields) -> Fields:
            position = line.within(count - 1 - counter if reverse else counter, self.inner)
            fields = scan_lanes(
                self.combine, self.read(position), 1 << len(in_lanes), min(in_lanes, default=1), reverse
            )
            fields = self.after(carry, fields, counter)
            write(position, fields)
            return _permuted(fields, ends)

        def line(counter: Any, _: None) -> None:
            count_up(
                count,
                partial(step, self.vector.within(counter, self.outer)),
                self.splat(False, self.vector.values),
            )

        count_up(1 << len(self.outer), line)


def sort_runs(memories: Sequence[Tensor], size: int, run: int, width: int) -> None:
    """Sort each run of adjacent keys in place, by a bitonic network on vectors of `width` lanes."""

    def load(start: Any) -> Fields:
        return tuple(each[lanes(start, width)] for each in memories)

    def store(start: Any, keys: Fields) -> None:
        for memory, each in zip(memories, keys, strict=True):
            memory[lanes(start, width)] = each

    def within_vectors(steps: Iterable[Sequence[int]]) -> None:
        steps = list(steps)
        count_up(size // width, lambda n, _: store(n * width, reduce(exchange_lanes, steps, load(n * width))))

    def between_vectors(distance: Any, is_mirrored: bool) -> None:
        order = range(width)[:: -1 if is_mirrored else 1]

        def exchange(pair: Any, _: None) -> None:
            first = pair * width + (pair * width & -distance)
            second = first ^ (2 * distance - width if is_mirrored else distance)
            low, high = load(first), _permuted(load(second), order)
            store(first, kept_of(low, high, False))
            store(second, _permuted(kept_of(low, high, True), order))

        count_up(size // width // 2, exchange)

    def merge(stage: Any, _: None) -> None:
        between_vectors(width << stage, True)
        count_up(stage, lambda step, _: between_vectors(width << (stage - 1 - step), False))
        within_vectors(merge_steps(bits_of(width), is_bitonic=True))

    within_vectors(sort_steps(bits_of(min(run, width))))
    count_up(len(bits_of(max(1, run // width))), merge)
