"""Finds the pipelines whose feeds TMA can copy, for a kernel's specialised variant.

A feed's source is often a slice such as `x[top:]`, which differs between workgroups. Its map is then of the
view that was sliced, up to where the slice ends.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.warpgroups import MAX_ROW_BYTES, SWIZZLE_ALIGNMENT, row_swizzle
from terrazzo.lang.ops.pipeline import FeedPlan
from terrazzo.lang.warps.buffers import MAX_BOX, swizzle_bytes
from terrazzo.lang.warps.tensor_maps import Box
from terrazzo.passes.rewriting import recomputed
from terrazzo.passes.warps.tensor_maps import Formulas, MapView, add_parameters


class _Source(NamedTuple):
    """A feed's map, in those of its kernel's values that the host can compute."""

    pointer: Var
    offsets: list[Var]
    ends: list[Var]
    stride: Var
    box: Box


def _box(feed: FeedPlan, pointer: Var) -> Box | None:
    """Return the box that fills a feed's buffer as its threads would, if there is one."""
    stage, dtype = feed.stage, pointer.type.dtype
    shape = feed.rows, stage.width // dtype.itemsize
    span, size = swizzle_bytes(shape, dtype), stage.height * stage.width
    is_alike = all(
        stage.source_of(1 << bit) == row_swizzle(span)(1 << bit) for bit in range(size.bit_length())
    )
    fits = stage.height == feed.rows <= MAX_BOX and stage.width <= MAX_ROW_BYTES
    return Box(*shape, span) if is_alike and fits and size % SWIZZLE_ALIGNMENT == 0 else None


class MappedFeeds:
    """The tensor maps of a kernel's pipelines."""

    def __init__(self, kernel: Function, ops: Sequence[Op]) -> None:
        """`ops` are those of the kernel's operations to look at."""
        self.formulas, self.sources = Formulas(kernel), dict[Op, list[_Source]]()
        for op in () if any("role" in op.attrs for op in ops) else ops:
            if op.name == "pipeline" and op.attrs["plan"].may_use_tma:
                feeds = enumerate(op.attrs["plan"].feeds)
                found = [self._source(feed, *op.operands[1 + 4 * n :][:4]) for n, feed in feeds]
                if None not in found:
                    self.sources[op] = list(filter(None, found))

    def _is_known(self, var: Var) -> bool:
        return self.formulas.number(var) is not None

    def _operands(self, var: Var, name: str) -> list[Var]:
        op = self.formulas.definitions.get(var)
        return op.operands if op is not None and op.name == name else []

    def _terms(self, var: Var) -> list[Var]:
        return [term for each in self._operands(var, "add") for term in self._terms(each)] or [var]

    def _slice(self, extent: Var) -> list[Var]:
        """Match `max(min(stop - start, size), 0)`, as `Tensor` slices, and return the stop and the start."""
        clamped = self._operands(extent, "max")
        if not clamped or self.formulas.constant(clamped[1]) != 0:
            return []
        length = self._operands(clamped[0], "min")
        bounds = self._operands(length[0], "sub") if length else []
        return bounds if bounds and self._is_known(bounds[0]) else []

    def _source(self, feed: FeedPlan, pointer: Var, rows: Var, columns: Var, stride: Var) -> _Source | None:
        box, terms, ends = _box(feed, pointer), list[Var](), []
        while not self._is_known(pointer) and (moved := self._operands(pointer, "offset")):
            pointer, terms = moved[0], terms + self._terms(moved[1])
        if box is None or not (self._is_known(pointer) and self._is_known(stride)):
            return None
        for extent, step in ((rows, stride), (columns, None)):
            if not self._is_known(extent):
                if not (bounds := self._slice(extent)):
                    return None
                extent, start = bounds
                if (term := next((each for each in terms if self._steps(each, start, step)), None)) is None:
                    return None
                terms.remove(term)
            ends.append(extent)
        return _Source(pointer, terms, ends, stride, box) if all(map(self._is_known, terms)) else None

    def _steps(self, term: Var, start: Var, stride: Var | None) -> bool:
        """Whether a term of an address is `start * stride`, where None stands for 1."""
        if stride is None:
            return term is start
        others = [each for each in self._operands(term, "mul") if each is not start]
        return len(others) == 1 and self.formulas.number(others[0]) == self.formulas.number(stride)

    def applied(self, variant: Function) -> Function:
        """Give a variant the maps as parameters, and each pipeline its feeds' maps and ends."""
        variant = replace(variant, body=Block(list(variant.body.params), variant.body.ops), mapped={})
        for op, sources in self.sources.items():
            operands = ((add_parameters(variant, each.pointer), *each.ends) for each in sources)
            variant.mapped[op] = [var for each in operands for var in each]
        return variant

    def _views(self, copies: dict[Var, Var]) -> Iterator[MapView]:
        def on_host(var: Var) -> Value:
            return Value(recomputed(var, self.formulas.definitions, copies))

        for each in (source for sources in self.sources.values() for source in sources):
            pointer = on_host(each.pointer)
            for offset in each.offsets:
                pointer = emit("offset", (pointer, on_host(offset)), pointer.type)
            yield MapView(pointer, [*map(on_host, each.ends)], [on_host(each.stride)], each.box)

    def arguments(self, launch: Op) -> tuple[Any, list[Value]]:
        """Trace, in a program, whether a launch's maps can be made, and their slots."""
        views = list(
            self._views(dict(zip(launch.attrs["kernel"].body.params, launch.operands[3:], strict=True)))
        )
        tests = (
            view.is_aligned(at_both_ends=True) & view.is_within_limits() & (view.is_empty ^ True)
            for view in views
        )
        return reduce(and_, tests, True), [slot for view in views for slot in view.slots()]
