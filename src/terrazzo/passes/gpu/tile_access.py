"""Expands a tile's accesses to shared, private or swizzled memory into aligned vectors, called runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import takewhile
from operator import and_, or_
from typing import Any

from terrazzo.formats.dtypes import bool_, int64
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce, is_constant
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.atoms import MatrixLoad
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import vector
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.fragments import (
    Fragments,
    Reader,
    Registers,
    is_first_copy,
    is_zero,
    moved,
    thread_offset,
    xor_address,
)
from terrazzo.passes.gpu.placement import Transfer
from terrazzo.passes.layout import LinearLayout, onto_axis
from terrazzo.passes.rewriting import AccessOperands


def contiguous_axis(access: Op, known: KnownValues) -> int | None:
    """Return the axis along which an access's elements are adjacent in memory, if there is one."""
    return AccessOperands.of(access).contiguous_axis(known.constants)


class TileAccess:
    """One load_tile or store_tile, for the elements that `position` selects."""

    def __init__(
        self, op: Op, position: LinearLayout, fragments: Fragments, known: KnownValues, longest: int
    ) -> None:
        """A run has at most `longest` elements."""
        self.op, self.position, self.fragments, self.known = op, position, fragments, known
        self.pointer, self.swizzle = Value(op.operands[0]), op.attrs["swizzle"]
        tile, *axes, origin = AccessOperands.of(op)
        self.type, self.origin = tile.type, known.value(origin)
        self.starts, self.extents, self.strides = (list(map(known.value, each)) for each in axes)
        self.axes = [onto_axis(self.type.shape, axis) for axis in range(len(self.type.shape))]
        self.along = contiguous_axis(op, known)
        self.run = min(self._longest_run(), longest)
        self.align = self.type.dtype.itemsize * self.run
        self.runs = position.split(
            [] if self.along is None else axis_bits(self.type.shape, self.along)[: len(bits_of(self.run))]
        )
        self.own = [thread_offset(position.mapped(bits).threads) for bits in self.axes]

    def _aligned_elements(self) -> int:
        """Return the alignment, in elements, that the first element of every row is known to have."""
        divisor = self.known.divisor
        divisors = [divisor(self.origin), max(1, divisor(self.pointer) // self.type.dtype.itemsize)]
        for axis, (start, stride) in enumerate(zip(self.starts, self.strides, strict=True)):
            takes_any_step = isinstance(start, Var) or (axis != self.along and self.type.shape[axis] > 1)
            divisors.append(divisor(stride) if takes_any_step else divisor(start) * divisor(stride))
        return min(divisors)

    def _longest_run(self) -> int:
        if self.along is None:
            return 1
        held = takewhile(lambda bit: bit in self.position.values, axis_bits(self.type.shape, self.along))
        run = 1 << len(list(held))
        if self.swizzle is not None:
            run = min(run, 1 << self.swizzle.base)
        return min(run, self._aligned_elements())

    def runs_are_whole(self) -> Any:
        """Whether each run lies either inside the view or outside it."""
        if self.run == 1 or self.along is None or not self._is_masked(self.along):
            return True
        start, extent, size = self.starts[self.along], self.extents[self.along], self.type.shape[self.along]
        return ((start | extent) & (self.run - 1) == 0) | ((start >= 0) & (start <= extent - size))

    def locator(self) -> Callable[[LinearLayout], tuple[Value, Any]]:
        """Return a function that gives a run's address, and whether this thread writes it."""
        is_first = is_first_copy(self.position.threads)
        return lambda run: (self._address(run), is_first & self._is_inside(run))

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
                if not is_zero(part[half])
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

    def _either(self, whole: Callable[[LinearLayout], Any], ragged: Callable[[LinearLayout], Any]) -> Any:
        """Move every run by `whole` if all of them are whole, and otherwise by `ragged`."""
        arms = (lambda: list(map(whole, self.runs)), lambda: list(map(ragged, self.runs)))
        return branch(self.runs_are_whole(), *arms, usually=True)

    def _by_matrices(self, atoms: Sequence[MatrixLoad]) -> list[tuple[Transfer, Value]]:
        """List the instructions and their addresses, if one of `atoms` serves this access with fewer."""
        is_plain = not any(
            isinstance(start, Var) or self._is_masked(n) for n, start in enumerate(self.starts)
        )
        if self.along is None or self.pointer.type.space != "shared" or not is_plain:
            return []
        longest = min(self._aligned_elements(), 1 << self.swizzle.base if self.swizzle else self.type.size)
        adjacent = axis_bits(self.type.shape, self.along)[: len(bits_of(longest))]
        transfer = Transfer.among(atoms, current().target, self.position, adjacent, self.type.dtype)
        if transfer.atom is None:
            return []
        runs = TileAccess(self.op, transfer.addressed, self.fragments, self.known, 1)
        return [(each, runs._address(each.addressed)) for each in transfer.over(self.position)]

    def load(self) -> Registers:
        if transfers := self._by_matrices(current().target.matrix_loads):
            return Registers(each.load(address) for each, address in transfers)
        type = vector_type(self.type.dtype, self.run)
        fill = coerce(Value(self.op.operands[1]), type)

        def whole(run: LinearLayout) -> Any:
            return branch(
                self._is_inside(run),
                lambda: emit("load", (self._address(run),), type, align=self.align),
                lambda: fill,
            )

        loaded = self._either(whole, lambda run: emit("gather", (*self._elements(run), fill), type))
        return Registers(zip(self.runs, loaded, strict=True))

    def store(self, read: Reader) -> None:
        # Whole waves have to take part, so no thread may hold a mere copy.
        if transfers := self._by_matrices(current().target.matrix_stores * all(self.position.threads)):
            for each, address in transfers:
                values = read(each.held)
                perform(
                    "store_matrix", address, values, atom=each.atom, align=len(values) * values.dtype.itemsize
                )
            return
        held = {run: read(run) for run in self.runs}

        def whole(run: LinearLayout) -> None:
            branch(
                self._is_inside(run),
                lambda: perform("store", self._address(run), held[run], align=self.align),
            )

        def store_all() -> None:
            self._either(whole, lambda run: perform("scatter", *self._elements(run), held[run]))

        branch(is_first_copy(self.position.threads), store_all)
