"""Moves the making of each kernel's tensor maps into the program that launches it.

A map becomes the last parameters of its kernel, as `abi.TensorMapSlots`, which the runtime encodes.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, reduce
from operator import and_, or_
from typing import Any

from terrazzo.host.abi import MAX_MAP_RANK, TensorMapSlots
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import INDEX
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.warps.tensor_maps import MAX_EXTENT
from terrazzo.passes.rewriting import Rewriter, recomputed

_MAX_STRIDE_BYTES = 1 << 40
_MAX_DEPTH = 200


class _Formulas:
    """Numbers a kernel's values, alike if they are computed alike from its arguments."""

    def __init__(self, kernel: Function) -> None:
        self.definitions = {var: op for op in kernel.body.walk() for var in op.results}
        self.numbers: dict[Hashable, int] = {var: n for n, var in enumerate(kernel.body.params)}
        self.number = cache(self._number)

    def _number(self, var: Var, depth: int = _MAX_DEPTH) -> int | None:
        """Return None for a value that the host cannot compute."""
        op = self.definitions.get(var)
        if op is None:
            return self.numbers.get(var)
        is_pure = op.name in ("const", "offset", "tensor_map") or SPECS[op.name].is_elementwise
        may_trap = op.name in ("div", "rem") and self.definitions.get(op.operands[1], op).name != "const"
        if not is_pure or may_trap or var.type.shape or not depth:
            return None
        given = [self.number(each, depth - 1) for each in op.operands]
        key = op.name, var.type, repr(op.attrs), *given
        return None if None in given else self.numbers.setdefault(key, len(self.numbers))


def _slots(op: Op, operands: list[Value], is_idle: Any, is_stored_to: bool) -> list[Value]:
    """Trace the checks of a map's view, and the slots that describe it."""
    (pointer, *geometry), box, size = operands, op.attrs["box"], op.result.type.dtype.itemsize
    rank = (len(geometry) + 1) // 2
    extents = geometry[:rank]
    is_empty = reduce(or_, (each == 0 for each in extents))
    strides = [
        where(is_empty | (extent == 1), CHUNK_BYTES, stride * size)
        for extent, stride in zip(extents, geometry[rank:], strict=False)
    ]
    is_unused = is_empty | is_idle
    # A store clips its rows only to whole chunks.
    starts = reduce(or_, strides, emit("address", (pointer,), INDEX) | extents[-1] * size * is_stored_to)
    check(
        is_unused | (starts % CHUNK_BYTES == 0),
        ValueError,
        f"a tensor map's rows should start at multiples of {CHUNK_BYTES} bytes"
        + ", and to be stored to, be such multiples long" * is_stored_to,
    )
    limits = [each <= MAX_EXTENT for each in extents] + [(n >= 0) & (n < _MAX_STRIDE_BYTES) for n in strides]
    problem = "a tensor map's sizes should be at most 2**30, and its strides from 0 to under 2**40 bytes"
    check(is_unused | reduce(and_, limits), ValueError, problem)
    spare = [0] * (MAX_MAP_RANK - rank)
    sizes = [where(is_empty, 1, each) for each in reversed(extents)]
    numbers = size, rank, box.swizzle, box.columns, box.rows, *sizes, *spare, *strides[::-1], *spare, 0
    assert len(numbers) + 1 == TensorMapSlots.COUNT
    return [pointer, *(coerce(each, INDEX) for each in numbers)]


class TensorMapHoister(Rewriter):
    """Rewrites a program's launches, and their kernels, in place."""

    def handle(self, op: Op) -> None:
        if op.name == "launch" and any(each.name == "tensor_map" for each in op.attrs["kernel"].body.walk()):
            self.hoist(op, op.attrs["kernel"])
        self.keep(op)

    def hoist(self, launch: Op, kernel: Function) -> None:
        ops, formulas, alike = list(kernel.body.walk()), _Formulas(kernel), dict[int, list[Op]]()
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
        stored, handles = {op.operands[0] for op in ops if op.name == "tma_store"}, {}
        for same in alike.values():
            first, current().location = same[0], same[0].location
            operands = [Value(recomputed(var, formulas.definitions, copies)) for var in first.operands]
            slots = _slots(first, operands, is_idle, any(op.result in stored for op in same))
            params = [Var(each.type) for each in slots]
            launch.operands += [each.var for each in slots]
            kernel.body.params += params
            kernel.names |= {var: f"tensor_map{kernel.tensor_maps}[{n}]" for n, var in enumerate(params)}
            kernel.tensor_maps += 1
            handles |= {op.result: params[0] for op in same}
        for op in ops:
            op.operands = [handles.get(var, var) for var in op.operands]
