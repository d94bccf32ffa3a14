"""Expands a tile's loads and stores into each thread's vector accesses, called runs, with bounds masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_, or_
from typing import Any

from terrazzo.formats.dtypes import bool_, int64
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import INDEX, vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce, is_constant
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import vector
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.fragments import Fragments, Reader, Registers, is_first_copy, thread_offset
from terrazzo.passes.layout.linear import LinearLayout, onto_axis


def contiguous_axis(access: Op, known: KnownValues) -> int | None:
    """Return the axis along which an access's elements are adjacent in memory, if there is one."""
    tile = access.result if access.results else access.operands[1]
    axes = zip(tile.type.shape, access.operands[2:-1:3], access.operands[4::3], strict=True)
    found = [
        size > 1 and index.type.is_scalar and known.constants.get(step) == 1 for size, index, step in axes
    ]
    return max((axis for axis, is_it in enumerate(found) if is_it), default=None)


def _is_zero(offset: Any) -> bool:
    return is_constant(offset) and offset == 0


def moved(pointer: Value, offset: Any) -> Value:
    if _is_zero(offset):
        return pointer
    return emit("offset", (pointer, coerce(offset, INDEX)), pointer.type)


def xor_address(pointer: Value, varying: Any, varying_bits: int, constant: int) -> Value:
    """Trace `pointer + (varying ^ constant)`, leaving most of the constant as an immediate offset."""
    overlap = constant & varying_bits
    return moved(moved(pointer, varying ^ overlap if overlap else varying), constant - overlap)


class TileAccess:
    """One load_tile or store_tile, for the elements that `position` selects."""

    def __init__(self, op: Op, position: LinearLayout, fragments: Fragments, known: KnownValues) -> None:
        self.op, self.position, self.fragments, self.known = op, position, fragments, known
        self.type = (op.result if op.results else op.operands[1]).type
        self.pointer, self.swizzle = Value(op.operands[0]), op.attrs["swizzle"]
        axes = [var if var.type.is_tile else known.value(var) for var in op.operands[2:-1]]
        self.origin = known.value(op.operands[-1])
        self.starts, self.extents, self.strides = (list[Any](axes[first::3]) for first in range(3))
        self.axes = [onto_axis(self.type.shape, axis) for axis in range(len(self.type.shape))]
        self.along = contiguous_axis(op, known)
        self.is_global = self.pointer.type.space == "global"
        self.needs_alignment = current().target.needs_alignment or not self.is_global
        self.run = self._longest_run()
        self.runs = position.split(
            [] if self.along is None else axis_bits(self.type.shape, self.along)[: len(bits_of(self.run))]
        )
        self.own = [thread_offset(position.mapped(bits).threads) for bits in self.axes]

    def _aligned_elements(self) -> int:
        """Return the alignment, in elements, that the first element of every row is known to have."""
        steps = [
            each for axis, each in enumerate(self.strides) if axis != self.along and self.type.shape[axis] > 1
        ]
        divisors = [self.known.divisor(each) for each in (*steps, self.origin)]
        divisors += [
            self.known.divisor(start) * self.known.divisor(stride)
            for start, stride in zip(self.starts, self.strides, strict=True)
            if not isinstance(start, Var)
        ]
        gathered = [
            self.known.divisor(s)
            for i, s in zip(self.starts, self.strides, strict=True)
            if isinstance(i, Var)
        ]
        return min(*divisors, *gathered, max(1, self.known.divisor(self.pointer) // self.type.dtype.itemsize))

    def _longest_run(self) -> int:
        if self.along is None:
            return 1
        run, bits = 1, axis_bits(self.type.shape, self.along)
        while len(bits_of(run)) < len(bits) and bits[len(bits_of(run))] in self.position.values:
            run *= 2
        run = min(run, current().target.vector_bytes // self.type.dtype.itemsize)
        if self.swizzle is not None:
            run = min(run, 1 << self.swizzle.base)
        return run if self.is_global and self.swizzle is None else min(run, self._aligned_elements())

    def _runs_are_whole(self) -> Any:
        """Whether each run is aligned, and lies either inside the view or outside it."""
        if self.run == 1 or self.along is None:
            return True
        start, extent, size = self.starts[self.along], self.extents[self.along], self.type.shape[self.along]
        whole: Any = True
        if self._is_masked(self.along):
            whole = ((start | extent) & (self.run - 1) == 0) | ((start >= 0) & (start <= extent - size))
        if self.needs_alignment and self.run > self._aligned_elements():
            steps = [stride for axis, stride in enumerate(self.strides) if axis != self.along]
            address = emit("address", (moved(self.pointer, self.origin + start),), INDEX)
            strays = reduce(or_, [each * self.type.dtype.itemsize for each in steps], address)
            whole = whole & (strays & (self.run * self.type.dtype.itemsize - 1) == 0)
        return whole

    def _is_masked(self, axis: int) -> bool:
        start, extent = self.starts[axis], self.extents[axis]
        is_inside = (
            is_constant(start) and is_constant(extent) and 0 <= start <= extent - self.type.shape[axis]
        )
        return self.op.attrs["checked"] and not is_inside

    def _index(self, axis: int, run: LinearLayout) -> tuple[Any, int]:
        """Return a run's first index along an axis, as a part that varies and a constant."""
        position, start = run.mapped(self.axes[axis]), self.starts[axis]
        if isinstance(start, Var):
            return self.fragments.read(start, position._replace(values=()))[0], 0
        own = self.own[axis]
        return start + (own if is_constant(own) else own.to(int64)), position.first

    def _is_inside(self, run: LinearLayout, lanes: Any = 0) -> Any:
        tests = [True]
        for axis in filter(self._is_masked, range(len(self.axes))):
            varying, constant = self._index(axis, run)
            index = varying + constant + (lanes if axis == self.along else 0)
            tests.append((index >= 0) & (index < self.extents[axis]))
        return reduce(and_, tests)

    def _offset(self, run: LinearLayout) -> tuple[Any, Any]:
        """Return a run's offset in memory, as a part that varies and a constant."""
        parts = [self._index(axis, run) for axis in range(len(self.axes))]
        varying, constant = (
            sum(
                part[half] * stride
                for part, stride in zip(parts, self.strides, strict=True)
                if not _is_zero(part[half])
            )
            for half in (0, 1)
        )
        return varying, constant

    def _address(self, run: LinearLayout) -> Value:
        if self.swizzle is None:
            return reduce(moved, self._offset(run), self.pointer)
        if all(map(is_constant, (*self.starts, *self.strides, self.origin))):
            # A swizzle distributes over parts that share no bits.
            places = {
                bit: to * step
                for bits, step in zip(self.axes, self.strides, strict=True)
                for bit, to in bits.items()
            }
            threads = [places.get(weight, 0) for weight in run.threads]
            constant = (
                self.origin
                + sum(a * b for a, b in zip(self.starts, self.strides, strict=True))
                + run.mapped(places).first
            )
            if reduce(or_, threads, constant) == sum(threads) + constant and all(
                each.bit_count() < 2 for each in threads
            ):
                varying_bits = reduce(or_, map(self.swizzle, threads))
                return xor_address(
                    self.pointer, self.swizzle(thread_offset(threads)), varying_bits, self.swizzle(constant)
                )
        return moved(self.pointer, self.swizzle(self.origin + sum(self._offset(run))))

    def _elements(self, run: LinearLayout) -> tuple[Value, Value, Value]:
        """Return the pointer, offsets and mask for a gather or scatter of a run."""
        lanes, (varying, constant) = vector(range(self.run), int64), self._offset(run)
        mask = coerce(self._is_inside(run, lanes), vector_type(bool_, self.run))
        if self.swizzle is not None:
            return self.pointer, self.swizzle(self.origin + varying + constant + lanes), mask
        return moved(moved(self.pointer, varying), constant), lanes, mask

    def _either(
        self, whole: Callable[[LinearLayout], Any], ragged: Callable[[LinearLayout], Any]
    ) -> Sequence[Any]:
        def each_run(move: Callable[[LinearLayout], Any]) -> list[Any]:
            return [move(run) for run in self.runs]

        result: Sequence[Any] = branch(
            self._runs_are_whole(), partial(each_run, whole), partial(each_run, ragged)
        )
        return result

    @property
    def _align(self) -> int:
        return self.type.dtype.itemsize * (self.run if self.needs_alignment else 1)

    def load(self) -> Registers:
        type = vector_type(self.type.dtype, self.run)
        fill = coerce(Value(self.op.operands[1]), type)

        def whole(run: LinearLayout) -> Any:
            return branch(
                self._is_inside(run),
                lambda: emit("load", (self._address(run),), type, align=self._align),
                lambda: fill,
            )

        loaded = self._either(whole, lambda run: emit("gather", (*self._elements(run), fill), type))
        return Registers(zip(self.runs, loaded, strict=True))

    def store(self, read: Reader) -> None:
        values = {run: read(run) for run in self.runs}

        def whole(run: LinearLayout) -> None:
            branch(
                self._is_inside(run),
                lambda: perform("store", self._address(run), values[run], align=self._align),
            )

        def store_all() -> None:
            self._either(whole, lambda run: perform("scatter", *self._elements(run), values[run]))

        branch(is_first_copy(self.position.threads), store_all)
