"""Turns the spans, index tiles and mask of a tile access into the axes that `load_tile` and its like take.

The IR knows only axes that are independent: each has a span or a 1-D tile of indices, an extent and a stride.
A mask becomes a smaller extent where it can, which keeps the access as wide as an unmasked one, and otherwise
indices of -1. Axes that an index tile or a mask ties together are flattened into one axis of offsets.
"""

from __future__ import annotations

from functools import reduce
from math import prod
from operator import and_
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import bool_, int64
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import INDEX, tile_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import checked_tile_shape, coerce, common_form, is_constant, operand
from terrazzo.lang.core.values import Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.indices import Span, span
from terrazzo.lang.ops.maths import clamp, maximum, minimum
from terrazzo.layout import Layout
from terrazzo.layout.strided import leaves_of


def _definition(var: Var) -> Op:
    return current().definitions.get(var) or Op("unknown")


class Mask(NamedTuple):
    """A `mask=` argument, as the conditions that all have to hold."""

    enabled: Any = True  # the conjunction of the scalar ones
    terms: tuple[Value, ...] = ()  # the vectors or tiles, without their broadcasts
    whole: Any = None

    @classmethod
    def of(cls, mask: Any) -> Mask:
        if mask is None or mask is True:
            return cls()
        if not (mask is False or (isinstance(mask, Value) and mask.dtype is bool_)):
            raise CompileError(f"a mask should be boolean, not {describe(mask)}; compare it, as in `m != 0`")
        terms = _conjuncts(coerce(mask, mask.type if isinstance(mask, Value) else tile_type(bool_, ())))
        enabled = reduce(and_, [term for term in terms if not term.shape], True)
        return cls(enabled, tuple(term for term in terms if term.shape), mask)


def _conjuncts(mask: Value) -> list[Value]:
    terms, pending, seen = [], [mask.var], set()
    while pending:
        var = pending.pop()
        if var in seen:
            continue
        seen.add(var)
        op = _definition(var)
        if op.name in ("and", "broadcast"):
            pending += op.operands
        elif op.name == "reshape" and len(op.operands[0].type.shape) == 1:  # as in `(a & b)[:, None]`
            parts = _conjuncts(Value(op.operands[0]))
            terms += [each.reshape(*var.type.shape) if each.type.size > 1 else each for each in parts]
        else:
            terms.append(Value(var))
    return terms


def _uniform(tile: Var) -> Any:
    """The scalar that fills a tile, or None if none is known to."""
    op = _definition(tile)
    if op.name == "broadcast" and op.operands[0].type.is_scalar:
        return Value(op.operands[0])
    return op.attrs["value"] if op.name == "const" else None


def _span_start(tile: Var) -> Any:
    """The first element of a tile that is known to count up by one in row-major order, or else None."""
    steps = []
    while (op := _definition(tile)).name != "iota":
        if op.name == "reshape":
            tile = op.operands[0]
        elif op.name in ("add", "sub") and (step := _uniform(op.operands[1])) is not None:
            tile = op.operands[0]
            steps.append(step if op.name == "add" else -step)
        elif op.name == "add" and (step := _uniform(op.operands[0])) is not None:
            tile = op.operands[1]
            steps.append(step)
        else:
            return None
    return sum(steps)


def _limit(term: Value, selector: Span) -> Any:
    """The index at which `term` turns false along a span, if it compares a span with a scalar."""
    op = _definition(term.var)
    while op.name == "reshape":
        op = _definition(op.operands[0])
    if op.name not in ("lt", "gt"):
        return None
    smaller, larger = op.operands if op.name == "lt" else op.operands[::-1]
    start, bound = _span_start(smaller), _uniform(larger)
    if start is None or bound is None:
        return None
    if getattr(start, "var", start) == getattr(selector.start, "var", selector.start):
        return bound
    return selector.start + (clamp(bound, start, start + len(selector)) - start)


class Axis(NamedTuple):
    selector: Any  # a span, or a 1-D tile of indices
    extent: Any
    stride: Any
    shift: Any = 0  # the offset of index 0


class _Part(NamedTuple):
    """A selector and its mode, or a term of the mask, with its shape among the axes of the result."""

    value: Any
    mode: Layout | None
    shape: tuple[int, ...]
    axes: list[int]  # those along which it varies, or else the one that it belongs to

    @classmethod
    def at(cls, value: Any, mode: Layout | None, last: int, rank: int) -> _Part:
        shape = (1,) * (last + 1 - len(value.shape)) + value.shape + (1,) * (rank - 1 - last)
        return cls(value, mode, shape, [axis for axis, size in enumerate(shape) if size > 1] or [last])


class Selection:
    """The tile that spans and index tiles select. As in NumPy, with a span in the role of a slice."""

    def __init__(self, modes: Layout, selectors: list[Any], mask: Mask) -> None:
        gathered = [axis for axis, each in enumerate(selectors) if not isinstance(each, Span)]
        common = common_form([selectors[axis].type.with_layout(None) for axis in gathered]).shape
        spans = [axis for axis in range(len(selectors)) if axis not in gathered]
        is_adjacent = bool(gathered) and gathered[-1] - gathered[0] < len(gathered)
        first = gathered[0] if is_adjacent else 0
        sizes = [len(selectors[axis]) for axis in spans]
        self.shape = checked_tile_shape([*sizes[:first], *common, *sizes[first:]])
        rank = len(self.shape)
        if mask.terms:
            coerce(mask.whole, tile_type(bool_, self.shape))  # refuses another shape

        lasts = dict.fromkeys(gathered, first + len(common) - 1)
        lasts |= {axis: n + len(common) * (n >= first) for n, axis in enumerate(spans)}
        parts = [_Part.at(selectors[axis], modes[axis], last, rank) for axis, last in lasts.items()]
        for term in mask.terms:  # a single element has to lie on an axis that has an index
            part = _Part.at(term, None, rank - 1, rank)
            parts.append(part if term.type.size > 1 else part._replace(axes=parts[0].axes[:1]))
        self.axes: list[Axis] = []
        low = 0
        for high in range(1, rank + 1):
            if not any(part.axes[0] < high <= part.axes[-1] for part in parts):
                self.axes += self._axes_of([part for part in parts if low <= part.axes[0] < high], low, high)
                low = high
        if mask.enabled is not True:
            self.axes[0] = self.axes[0]._replace(extent=where(mask.enabled, self.axes[0].extent, 0))
        self.sizes = tuple(len(axis.selector) for axis in self.axes)

    def _axes_of(self, parts: list[_Part], low: int, high: int) -> list[Axis]:
        """The IR's axes for the result's axes from `low` up to `high`, on which these parts lie."""
        indices = [(part, part.mode) for part in parts if part.mode is not None]
        terms, shape = [part for part in parts if part.mode is None], self.shape[low:high]

        def shaped(part: _Part) -> Any:
            return operand(part.value).reshape(*part.shape[low:high])

        def flat(tile: Value) -> Any:
            return coerce(tile, tile_type(int64, shape)).reshape(prod(shape))

        if len(indices) == 1 and not indices[0][1].depth:
            (part, mode), conditions = indices[0], []
            selector, extent = part.value, mode.size
            if len(shape) == 1 and isinstance(selector, Value):
                start = _span_start(selector.var)
                selector = selector if start is None else span(start, shape[0])
            for term in terms:
                is_span = len(shape) == 1 and isinstance(selector, Span) and term.value.type.size == shape[0]
                if is_span and (limit := _limit(term.value, selector)) is not None:
                    extent = minimum(extent, maximum(limit, 0))
                else:
                    conditions.append(shaped(term))
            if conditions or isinstance(selector, Value):
                selector = flat(
                    where(reduce(and_, conditions), shaped(part), -1) if conditions else shaped(part)
                )
            return [Axis(selector, extent, mode.stride)]
        if not indices:  # an axis of size 1
            return []
        if len(parts) == 1 and (axes := _along_leaves(parts[0].value, indices[0][1])):
            return axes

        # A stride may be negative, so offsets count from the lowest.
        reaches = [maximum(size - 1, 0) * stride for _, mode in indices for size, stride in leaves_of(mode)]
        lowest, offsets, conditions = sum(minimum(each, 0) for each in reaches), 0, list(map(shaped, terms))
        for part, mode in indices:
            index = shaped(part)
            offsets += mode(index)
            conditions.append((index >= 0) & (index < mode.size))
        extent = sum(map(abs, reaches)) + 1
        return [Axis(flat(where(reduce(and_, conditions), offsets - lowest, -1)), extent, 1, lowest)]

    def axis_operands(self) -> list[Value]:
        """(start or indices, extent, stride) for each axis."""
        triples = [
            (selector.start if isinstance(selector, Span) else selector, extent, stride)
            for selector, extent, stride, _ in self.axes
        ]
        return [coerce(each, INDEX) if is_constant(each) else each for triple in triples for each in triple]

    def is_inside(self) -> Any:
        """The tile, of shape `sizes`, that says which elements are accessed."""
        tests = []
        for number, axis in enumerate(self.axes):
            index = operand(axis.selector).reshape(len(axis.selector), *[1] * (len(self.axes) - 1 - number))
            tests.append((index >= 0) & (index < axis.extent))
        return reduce(and_, tests)


def _along_leaves(selector: Any, mode: Layout) -> list[Axis]:
    """A nested axis's leaves as axes, which stay vectorised, if a constant span selects a box of them."""
    if not (isinstance(selector, Span) and is_constant(selector.start) and is_constant(mode.size)):
        return []
    start, length, axes = selector.start, len(selector), list[Axis]()
    for size, stride in leaves_of(mode) if 0 <= start <= mode.size - length else ():
        start, first = divmod(start, size)
        if first + length > size and (first or length % size):
            return []
        axes.insert(0, Axis(span(first, min(length, size)), size, stride))
        length = max(length // size, 1)
    return axes
