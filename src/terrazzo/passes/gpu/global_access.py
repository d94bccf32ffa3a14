"""Expands a tile's loads and stores of global memory into each thread's vector accesses, called runs.

A chip with buffer instructions masks a run without a branch: the run's 32-bit offset lies past the buffer's
bound. Other chips, and tiles that 32 bits may not span, predicate each run at a 64-bit address.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import takewhile
from operator import and_, or_
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import bool_, int32, int64, uint32, uint64
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.types import INDEX, Type, vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch, count_up
from terrazzo.lang.core.promotion import cast, coerce, is_constant
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import thread_id
from terrazzo.lang.ops.maths import maximum, minimum
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import permute, vector
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.fragments import Fragments, Reader, Registers, is_first_copy, moved, thread_offset
from terrazzo.passes.gpu.tile_access import contiguous_axis
from terrazzo.passes.layout import BitMap, LinearLayout, onto_axis
from terrazzo.passes.rewriting import AccessOperands, Rewriter

_MERGED_BYTES = 16  # LLVM merges adjacent words into one access, up to this size


def _word(value: Any) -> Any:
    """An integer's low 32 bits. A constant stays one."""
    return (value - int32.min) % (1 << 32) + int32.min if is_constant(value) else cast(value, int32)


def _wide(value: Any) -> Any:
    return value if is_constant(value) else cast(value, int64)


def _times(index: Any, step: Any) -> Any:
    return 0 if is_constant(index) and index == 0 else index * step


class StartClamper(Rewriter):
    """Brings the start of a near access into [0, 2**31), if it is a multiple of the tile's size.

    Such a tile that starts before its view lies wholly outside it, and so does one that starts near 2**31.
    """

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self.known = KnownValues(function)

    def handle(self, op: Op) -> None:
        if op.attrs.get("near") and op.attrs["checked"]:
            tile, starts, *_ = AccessOperands.of(op)
            for axis, (start, size) in enumerate(zip(starts, tile.type.shape, strict=True)):
                (low, high), last = self.known.bounds(start, op), (1 << 31) - size
                if start.type.is_scalar and self.known.divisor(start) >= size and (low < 0 or high > last):
                    op.operands[2 + 3 * axis] = minimum(Value(start).to(uint64), last).to(int64).var
        self.keep(op)


class _Axis(NamedTuple):
    """One axis of an access. A span's elements from `skipped` up to `left`, both int32, are in the view."""

    bits: BitMap
    size: int
    start: Any  # or, on a gathered axis, the tile of indices
    extent: Any
    stride: Any
    own: Any  # this thread's first element
    is_masked: bool
    skipped: Any = None  # or None, if the span is known not to start before the view
    left: Any = None

    @property
    def is_gathered(self) -> bool:
        return isinstance(self.start, Var)

    def first(self, run: LinearLayout) -> int:
        return sum(to for bit, to in self.bits.items() if run.first & bit)


class GlobalAccess:
    """One tile access of an unswizzled view of global memory, for the elements that `position` selects."""

    def __init__(
        self, op: Op, position: LinearLayout, fragments: Fragments, known: KnownValues, longest: int
    ) -> None:
        """A run has at most `longest` elements."""
        self.op, self.position, self.fragments, self.known = op, position, fragments, known
        self.pointer, self.target = Value(op.operands[0]), current().target
        tile, *operands, _ = AccessOperands.of(op)
        self.shape, self.dtype = tile.type.shape, tile.type.dtype
        self.axes = [
            self._axis(number, *map(known.value, each))
            for number, each in enumerate(zip(*operands, strict=True))
        ]
        number = contiguous_axis(op, known)
        self.along = None if number is None else self.axes[number]
        self.run_bits = [] if number is None else axis_bits(self.shape, number)
        self.run_bits = list(takewhile(position.values.__contains__, self.run_bits))
        del self.run_bits[len(bits_of(longest)) :]
        self.runs = position.split(self.run_bits)
        self.type = vector_type(self.dtype, 1 << len(self.run_bits))
        # Whether offsets can count from the view's start, and not from the tile's.
        self.is_near = bool(op.attrs.get("near") and op.attrs["checked"])
        self.needs_alignment = self.target.needs_alignment or op.name == "atomic_tile"
        self.is_active = op.name == "load_tile" or is_first_copy(position.threads)
        self.values: dict[LinearLayout, Any] = {}  # of a store

    def load(self) -> Registers:
        return Registers(zip(self.runs, self._move(), strict=True))

    def store(self, read: Reader) -> None:
        self.values = {run: read(run) for run in self.runs}
        self._move()

    def locator(self) -> Callable[[LinearLayout], tuple[Value, Any]]:
        """Return a function that gives a run's address, and whether this thread accesses it."""
        address, is_inside = self._addresses(), self._masks()
        return lambda run: (address(run), is_inside(run))

    def _axis(self, number: int, start: Any, extent: Any, stride: Any) -> _Axis:
        bits, size = onto_axis(self.shape, number), self.shape[number]
        (low, high), (least, most) = (self.known.bounds(each, self.op) for each in (start, extent))
        is_gathered = isinstance(start, Var)
        is_masked = self.op.attrs["checked"] and (low < 0 or high + (1 if is_gathered else size) > least)
        own = 0 if is_gathered else thread_offset(self.position.mapped(bits).threads)
        axis = _Axis(bits, size, start, extent, stride, own, is_masked)
        if is_gathered or not is_masked:
            return axis
        if low >= 0 and int32.min + size <= least - high and most - low <= int32.max:
            return axis._replace(left=_word(extent - start))
        # A start that is far outside the view is brought to its edge, so that nothing overflows.
        if low >= 0:
            start = minimum(start, extent)
            return axis._replace(start=start, left=_word(minimum(extent - start, size)))
        extent = maximum(extent, 0)
        start = minimum(maximum(start, -size), extent)
        skipped, left = -minimum(start, 0), minimum(extent, start + size) - start
        return axis._replace(start=start, skipped=_word(skipped), left=_word(left))

    def _move(self) -> list[Any]:
        """Move the runs in the quickest way that is right for the view. A load gives a vector for each."""
        is_whole, is_masked = self.runs_are_whole(), any(axis.is_masked for axis in self.axes)
        whole: Callable[[], list[Any]] = self._predicated
        ragged: Callable[[], list[Any]] = self._lane_by_lane
        if not self.target.has_buffers:
            ragged = self._gathered
        elif (fits := self.fits_buffer()) is True:
            whole, ragged = partial(self._buffered, True), partial(self._buffered, False)
        elif fits is not False and is_masked:
            whole, is_whole = partial(self._buffered, True), is_whole & fits
        vectors: list[Any] = branch(is_whole, whole, ragged, usually=True)
        return vectors

    def runs_are_whole(self) -> Any:
        """Whether each run lies either inside the view or outside it, and is aligned if it has to be."""
        along, length, divisor = self.along, self.type.size, self.known.divisor
        if along is None or length == 1:
            return True
        _, starts, extents, _, _ = AccessOperands.of(self.op)
        number = next(number for number, axis in enumerate(self.axes) if axis is along)
        is_on_grid, whole = divisor(starts[number]) >= length, True
        if along.is_masked and not (is_on_grid and divisor(extents[number]) >= length):
            skipped = 0 if is_on_grid or along.skipped is None else along.skipped
            whole = (minimum(along.left, along.size) | skipped) & (length - 1) == 0
        if not self.needs_alignment:
            return whole
        size, strays = length * self.dtype.itemsize, []
        if divisor(self.pointer) < size or not is_on_grid:
            strays.append(emit("address", (moved(self.pointer, along.start),), INDEX))
        for axis in self.axes:
            multiple = divisor(axis.stride) * (divisor(axis.start) if axis.is_gathered else 1)
            if axis is not along and multiple < length:
                strays.append(axis.stride * self.dtype.itemsize)
        return whole & (reduce(or_, strays, 0) & (size - 1) == 0)

    # Masks

    def _indices(self, axis: _Axis, run: LinearLayout) -> Value:
        index: Value = self.fragments.read(axis.start, run.mapped(axis.bits)._replace(values=()))[0]
        return index

    def _masks(self, lanes: Any = 0, without: _Axis | None = None) -> Callable[[LinearLayout], Any]:
        """Return the test of whether a run's elements at `lanes` are moved. Runs share what they can."""
        axes = [axis for axis in self.axes if axis.is_masked and axis is not without]

        @cache
        def along(number: int, run: LinearLayout) -> Any:
            axis = axes[number]
            if axis.is_gathered:
                index = self._indices(axis, run)
                return (index >= 0) & (index < axis.extent)
            own, first = axis.own + (lanes if axis is self.along else 0), axis.first(run)
            if axis.skipped is None:
                return own < axis.left - first
            return cast(own + (first - axis.skipped), uint32) < cast(axis.left - axis.skipped, uint32)

        def is_inside(run: LinearLayout) -> Any:
            tests = (along(number, _only(run, [axis])) for number, axis in enumerate(axes))
            return reduce(and_, tests, self.is_active)

        shared = cache(is_inside)
        return lambda run: shared(_only(run, axes))

    def _lanes(self) -> Value:
        return vector(range(self.type.size), int32)

    def _fill(self) -> Value:
        return coerce(Value(self.op.operands[1]), self.type)

    # Buffer instructions

    def fits_buffer(self) -> Any:
        """Whether each element is less than 2 GiB on from the buffer's base."""
        is_gathered = any(axis.is_gathered for axis in self.axes)
        if self.op.attrs.get("near") or is_gathered:
            return self.is_near or not is_gathered
        axes, fits = [axis for axis in self.axes if axis.size > 1], True
        for axis in axes:
            most = int32.max // (len(axes) * axis.size * self.dtype.itemsize)
            low, high = self.known.bounds(axis.stride, self.op)
            if low < 0 or high > most:
                fits = fits & (axis.stride >= 0) & (axis.stride <= most)
        return fits

    def _bounded_axis(self, piece_bytes: int) -> _Axis | None:
        """Return the axis that the buffer's own bound masks: the outermost, if rows do not overlap."""
        if self.is_near:
            axis: _Axis = self.axes[self.op.attrs["outer_axis"]]
        elif len(self.axes) == 1 and self.along is not None:
            axis = self.along
        else:
            return None
        if not axis.is_masked or axis.is_gathered or any(each.skipped is not None for each in self.axes):
            return None
        # Some chips lose a word of an access that the bound cuts, as it may cut one that LLVM has merged.
        steps = [step for step in self.position.mapped(axis.bits).values if step]
        if is_constant(axis.stride) and piece_bytes >= 4:
            gaps = [step * axis.stride * self.dtype.itemsize for step in steps]
            if any(piece_bytes <= gap < _MERGED_BYTES for gap in gaps):
                return None
        return axis

    def buffer_locator(self, is_whole: bool = True) -> Callable[[LinearLayout], tuple[list[Value], int]]:
        """Return a function that gives a run's base, offset and bound, and a constant to add to the offset.

        Unless runs are whole, each element has an offset of its own.
        """
        itemsize, lanes = self.dtype.itemsize, 0 if is_whole else self._lanes()
        bounded = self._bounded_axis(itemsize * (self.type.size if is_whole else 1))
        # A run's offset is `own`, or else masked, plus `shift`, plus its own distance from the tile's start.
        bound: Any = int32.max
        own: Any = 0
        base, shift = self.pointer, 0
        steps = [_word(axis.stride * itemsize) for axis in self.axes]
        for axis, step in zip(self.axes, steps, strict=True):
            own += _times(axis.own, step)
            if axis.is_gathered:
                continue
            if not self.is_near or axis.skipped is not None:
                base = moved(base, _times(axis.start, axis.stride))
                if axis is bounded:
                    bound = maximum(minimum(axis.left, axis.size), 0) * step
            elif axis is bounded:
                # A limit that depends on no extent lets accesses to different tensors share their offsets.
                limit = (
                    int32.max // step - axis.size
                    if len(self.axes) == 1 and is_constant(step)
                    else axis.extent
                )
                bound, shift = _word(axis.extent) * step, _times(_word(minimum(axis.start, limit)), step)
            else:
                own += _times(_word(axis.start), step)
        bound = coerce(_word(bound), Type(int32))
        is_selected = self._masks(lanes, without=bounded)
        # Unsigned, this is past any bound. Were it a constant, LLVM would fold each run's constant into it.
        masked = thread_id().to(int32) & 1 | int32.min
        selected = [
            axis for axis in self.axes if axis is not bounded and (axis.is_masked or axis.is_gathered)
        ]

        @cache
        def masked_offset(run: LinearLayout) -> Any:
            pairs = zip(self.axes, steps, strict=True)
            offset = own + sum(
                _word(self._indices(axis, run)) * step for axis, step in pairs if axis.is_gathered
            )
            offset = coerce(offset, Type(int32))
            if (mask := is_selected(run)) is not True:
                offset = where(mask, offset, masked)
            return coerce(offset + shift, Type(int32) if is_whole else self.type.with_dtype(int32))

        def locate(run: LinearLayout) -> tuple[list[Value], int]:
            pairs = zip(self.axes, steps, strict=True)
            parts = [_times(axis.first(run), step) for axis, step in pairs if not axis.is_gathered]
            offset = masked_offset(_only(run, selected)) + sum(
                each for each in parts if not is_constant(each)
            )
            return [base, offset, bound], sum(filter(is_constant, parts))

        return locate

    def _buffered(self, is_whole: bool) -> list[Any]:
        locate, is_inside = self.buffer_locator(is_whole), self._masks(0 if is_whole else self._lanes())

        def move(run: LinearLayout) -> Any:
            operands, constant = locate(run)
            if self.values:
                return perform("store_buffer", *operands, self.values[run], constant=constant)
            loaded = emit("load_buffer", operands, self.type, constant=constant)
            if self.op.operands[1] in self.known.zeros:
                return loaded
            mask = is_inside(run)
            if mask is True:
                return loaded
            if is_whole and 1 < self.dtype.bits < 32 <= self.dtype.bits * len(loaded):  # a word at a time
                return where(mask, loaded.bitcast(int32), self._fill().bitcast(int32)).bitcast(self.dtype)
            return where(mask, loaded, self._fill())

        return list(map(move, self.runs))

    # Predicates

    def _addresses(self) -> Callable[[LinearLayout], Value]:
        spans = [axis for axis in self.axes if not axis.is_gathered]
        gathered = [axis for axis in self.axes if axis.is_gathered]
        own = moved(self.pointer, sum(_times(axis.start + _wide(axis.own), axis.stride) for axis in spans))

        @cache
        def row(run: LinearLayout) -> Value:
            return moved(own, sum(self._indices(axis, run) * axis.stride for axis in gathered))

        return lambda run: moved(
            row(_only(run, gathered)), sum(_times(axis.first(run), axis.stride) for axis in spans)
        )

    def _predicated(self) -> list[Any]:
        address, is_inside = self._addresses(), self._masks()
        align = self.dtype.itemsize * (self.type.size if self.needs_alignment else 1)

        def move(run: LinearLayout) -> Any:
            pointer = address(run)
            if self.values:
                return branch(
                    is_inside(run), lambda: perform("store", pointer, self.values[run], align=align)
                )
            return branch(
                is_inside(run), lambda: emit("load", (pointer,), self.type, align=align), self._fill
            )

        # Store single elements row by row, or scalar registers would hold each row's offset for the next.
        is_plain = self.target.has_buffers and not any(axis.is_gathered for axis in self.axes)
        by_rows = is_plain and self.values and not self.run_bits
        return list(map(move, sorted(self.runs, key=lambda run: run.first) if by_rows else self.runs))

    def _gathered(self) -> list[Any]:
        """Predicate each element."""
        address, is_inside = self._addresses(), self._masks(self._lanes())
        offsets = vector(range(self.type.size), int64)

        def move(run: LinearLayout) -> Any:
            operands = address(run), offsets, coerce(is_inside(run), self.type.with_dtype(bool_))
            if self.values:
                return perform("scatter", *operands, self.values[run])
            return emit("gather", (*operands, self._fill()), self.type)

        return list(map(move, self.runs))

    def _lane_by_lane(self) -> list[Any]:
        """Predicate each element, in little code: a loop moves one lane of each run."""
        if self.type.size == 1:
            return self._predicated()
        address, element = self._addresses(), vector_type(self.dtype, 1)

        def move(run: LinearLayout, lane: Value, is_inside: Any, loaded: Any) -> Any:
            pointer = moved(address(run), lane)
            if self.values:
                value = emit("extract", (self.values[run], lane), Type(self.dtype))
                return branch(is_inside, lambda: perform("store", pointer, value))
            last = branch(is_inside, lambda: emit("load", (pointer,), element), lambda: loaded[:1])
            return permute(loaded, range(1, len(loaded) + 1), permute(last, [0] * len(loaded)))

        def step(lane: Value, vectors: list[Any]) -> list[Any]:
            is_inside = self._masks(_word(lane))
            return [
                move(run, lane, is_inside(run), each) for run, each in zip(self.runs, vectors, strict=True)
            ]

        moved_runs: list[Any] = count_up(
            self.type.size, step, [None if self.values else self._fill()] * len(self.runs)
        )
        return moved_runs


def _only(run: LinearLayout, axes: list[_Axis]) -> LinearLayout:
    """Move a run to the start of all axes but these, as a key to what depends on them alone."""
    return run._replace(first=run.first & sum(bit for axis in axes for bit in axis.bits))
