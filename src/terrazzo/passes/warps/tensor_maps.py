"""Moves the making of each kernel's tensor maps into the program that launches it.

A map becomes the last parameters of its kernel, as `abi.TensorMapSlots`, which the runtime encodes.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, reduce
from operator import or_
from typing import Any

from terrazzo.host.abi import MAX_MAP_RANK, TensorMapSlots
from terrazzo.ir.nodes import Fact, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import INDEX
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.warps.tensor_maps import MAX_EXTENT, Box, is_within_limits
from terrazzo.passes.gpu.fragments import moved
from terrazzo.passes.rewriting import Rewriter, recomputed

_MAX_DEPTH = 200


class Formulas:
    """Numbers a kernel's values, alike if they are computed alike from its arguments."""

    def __init__(self, kernel: Function) -> None:
        self.definitions = {var: op for op in kernel.body.walk() for var in op.results}
        self.numbers: dict[Hashable, int] = {var: n for n, var in enumerate(kernel.body.params)}
        self.number = cache(self._number)

    def constant(self, var: Var) -> Any:
        op = self.definitions.get(var)
        return op.attrs["value"] if op is not None and op.name == "const" else None

    def _number(self, var: Var, depth: int = _MAX_DEPTH) -> int | None:
        """Return None for a value that the host cannot compute."""
        op = self.definitions.get(var)
        if op is None:
            return self.numbers.get(var)
        is_pure = op.name in ("const", "offset", "tensor_map") or SPECS[op.name].is_elementwise
        if not is_pure or var.type.shape or not depth:
            return None
        given = [self.number(each, depth - 1) for each in op.operands]
        key = op.name, var.type, repr(op.attrs), *given
        return None if None in given else self.numbers.setdefault(key, len(self.numbers))


class MapView:
    """A tensor map's view, as a program's values. Strides are in elements, and the last is left out."""

    def __init__(self, pointer: Value, extents: list[Value], strides: list[Value], box: Box) -> None:
        self.pointer, self.extents, self.box, self.size = pointer, extents, box, pointer.dtype.itemsize
        self.is_empty = reduce(or_, (each == 0 for each in extents))
        self.strides = [
            where(self.is_empty | (extent == 1), CHUNK_BYTES, stride * self.size)
            for extent, stride in zip(extents, strides, strict=False)
        ]

    def is_aligned(self, at_both_ends: bool) -> Any:
        """Whether the rows start at whole chunks, and if asked, end at them."""
        width = self.extents[-1] * self.size * at_both_ends
        return reduce(or_, self.strides, emit("address", (self.pointer,), INDEX) | width) % CHUNK_BYTES == 0

    def is_within_limits(self) -> Any:
        return is_within_limits(self.extents, self.strides)

    def slots(self) -> list[Value]:
        rank, box = len(self.extents), self.box
        sizes, spare = [where(self.is_empty, 1, each) for each in self.extents], [0] * (MAX_MAP_RANK - rank)
        axes = *sizes[::-1], *spare, *self.strides[::-1], *spare
        numbers = self.size, rank, box.swizzle, box.columns, box.rows, *axes, 0
        # An empty view may lie anywhere, but its map, which nothing reaches, may not.
        start = moved(self.pointer, -(emit("address", (self.pointer,), INDEX) % CHUNK_BYTES // self.size))
        return [start, *(coerce(each, INDEX) for each in numbers)]


def add_parameters(kernel: Function, pointer: Var) -> Var:
    """Give a kernel the slots of one more map, and return the first, which is the map's handle."""
    params = [Var(pointer.type), *(Var(INDEX) for _ in range(TensorMapSlots.COUNT - 1))]
    kernel.body.params += params
    kernel.names = kernel.names | {
        var: f"tensor_map{kernel.tensor_maps}[{n}]" for n, var in enumerate(params)
    }
    kernel.tensor_maps += 1
    return params[0]


def _check(view: MapView, is_idle: Any, is_stored_to: bool) -> None:
    """Refuse a view that no map can have. A store clips its rows only to whole chunks."""
    problem = f"a tensor map's rows should start at multiples of {CHUNK_BYTES} bytes"
    problem += ", and to be stored to, be such multiples long" * is_stored_to
    check(is_idle | view.is_empty | view.is_aligned(is_stored_to), ValueError, problem)
    problem = "a tensor map's sizes should be at most 2**30, and its strides from 0 to under 2**40 bytes"
    check(is_idle | view.is_within_limits(), ValueError, problem)


class TensorMapHoister(Rewriter):
    """Rewrites a program's launches, and their kernels, in place."""

    def handle(self, op: Op) -> None:
        if op.name == "launch" and any(each.name == "tensor_map" for each in op.attrs["kernel"].body.walk()):
            self.hoist(op, op.attrs["kernel"])
        self.keep(op)

    def hoist(self, launch: Op, kernel: Function) -> None:
        ops, formulas, alike = list(kernel.body.walk()), Formulas(kernel), dict[int, list[Op]]()
        for op in (each for each in ops if each.name == "tensor_map"):
            if (number := formulas.number(op.result)) is None:
                raise CompileError(
                    "the program builds a tensor map, so its source can depend only on the kernel's "
                    "arguments; map the whole tensor, and choose the tile by its corner",
                    op.location,
                )
            alike.setdefault(number, []).append(op)
        copies = dict(zip(kernel.body.params, launch.operands[3:], strict=True))
        is_idle = reduce(or_, (Value(size) == 0 for size in launch.operands[:3]))
        stored, handles = {op.operands[0] for op in ops if op.name == "tma_store"}, dict[Var, Var]()
        for same in alike.values():
            first, current().location = same[0], same[0].location
            pointer, *axes = (Value(recomputed(var, formulas.definitions, copies)) for var in first.operands)
            rank = (len(axes) + 1) // 2
            view = MapView(pointer, axes[:rank], axes[rank:], first.attrs["box"])
            _check(view, is_idle, any(op.result in stored for op in same))
            sizes = (var for var in first.operands[1:][:rank] if var in kernel.body.params)
            kernel.facts |= dict.fromkeys(sizes, Fact(low=0, high=MAX_EXTENT))
            launch.operands += [each.var for each in view.slots()]
            handles |= dict.fromkeys((op.result for op in same), add_parameters(kernel, pointer.var))
        for op in ops:
            op.operands = [handles.get(var, var) for var in op.operands]
