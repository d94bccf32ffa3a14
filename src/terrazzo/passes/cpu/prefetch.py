"""Prefetching on a CPU: while a dot runs, it fetches the tiles that its loop's next iteration will load.

A tile's rows are far apart and short, so the hardware's prefetchers do not find them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.passes.rewriting import AccessOperands

_LINE_BYTES = 64
_MAX_BURST = 24  # lines; more would wait for the cache's miss buffers
_MAX_TILE_BYTES = 64 << 10  # a larger one would push the current tiles out of the cache
_MAX_DEPTH = 12
_ARITHMETIC = {"const", "add", "sub", "mul", "offset"}


class Upcoming(NamedTuple):
    """A matrix in memory whose rows are contiguous."""

    corner: Value
    stride: Value
    shape: tuple[int, ...]

    def prefetch(self, part: Any, parts: int) -> None:
        """Trace the prefetches of one of so many parts."""
        (rows, columns), step = self.shape, _LINE_BYTES // self.corner.dtype.itemsize
        offsets = [*range(0, columns, step), columns - 1]  # a row need not start a line
        share = max(1, min(-(-rows // parts), _MAX_BURST // len(offsets)))

        def prefetch_row(number: Any, _: None) -> None:
            start = ((part * share + number) & (rows - 1)) * self.stride
            for offset in offsets[:_MAX_BURST]:
                perform("prefetch", emit("offset", (self.corner, start + offset), self.corner.type))

        count_up(share, prefetch_row)


class Prefetcher:
    """Works out where the loads in loops will be next, and keeps that for the dot that follows them."""

    def __init__(self, function: Function) -> None:
        ops = list(function.body.walk())
        self.definitions = {var: op for op in ops for var in op.results}
        self.loops = {op: loop for loop in ops if loop.name == "loop" for op in loop.blocks[0].walk()}
        # What each counter gains in an iteration.
        self.steps: dict[Var, int] = {}
        for repeat in (op for op in ops if op.name == "repeat"):
            for counter, passed in zip(repeat.receivers, repeat.operands, strict=True):
                op = self.definitions.get(passed)
                if op and op.name == "add" and op.operands[0] is counter and counter.type.is_scalar:
                    step = self.definitions.get(op.operands[1])
                    self.steps |= {counter: step.attrs["value"]} if step and step.name == "const" else {}
        self.pending: defaultdict[Block, list[Upcoming]] = defaultdict(list)

    def _next(self, var: Var, loop: Op, depth: int = _MAX_DEPTH) -> Any:
        """Trace a guess at a scalar's value in the next iteration. What cannot be foreseen stays as it is."""
        op = self.definitions.get(var)
        if var in self.steps and var in loop.receivers:
            return Value(var) + self.steps[var]
        if op is None or self.loops.get(op) is not loop or op.name not in _ARITHMETIC or not depth:
            return Value(var)
        operands = [self._next(each, loop, depth - 1) for each in op.operands]
        is_same = [each.var for each in operands] == op.operands
        return Value(var) if is_same else emit(op.name, operands, var.type, **op.attrs)

    def note(self, load: Op) -> None:
        (tile, starts, _, strides, _), pointer = AccessOperands.of(load), load.operands[0]
        last = self.definitions.get(strides[-1])
        is_matrix = len(starts) == 2 and not any(start.type.is_tile for start in starts)
        is_contiguous = (
            last and last.name == "const" and last.attrs["value"] == 1 and not load.attrs["swizzle"]
        )
        is_small = tile.type.size * tile.type.dtype.itemsize <= _MAX_TILE_BYTES
        if not (
            load in self.loops and pointer.type.space == "global" and is_matrix and is_contiguous and is_small
        ):
            return
        base, row, column = ahead = [self._next(var, self.loops[load]) for var in (pointer, *starts)]
        if [each.var for each in ahead] != [pointer, *starts]:
            corner = emit("offset", (base, row * Value(strides[0]) + column), pointer.type)
            self.pending[current().block].append(Upcoming(corner, Value(strides[0]), tile.type.shape))

    def take(self) -> list[Upcoming]:
        """Return the tiles that the current block has noted since the last call."""
        return self.pending.pop(current().block, [])
