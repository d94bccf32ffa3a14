"""Expands a dot into each wave's matrix atoms."""

from __future__ import annotations

from functools import partial
from itertools import product
from math import prod
from typing import Any

from terrazzo.ir.nodes import Op
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.ops.instructions import schedule_fence
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.tile_layouts import axis_bits, offsets_of
from terrazzo.passes.gpu.dot_plan import A, B, C, DotPlan, K, M, N
from terrazzo.passes.gpu.exchange import Placement, scratch, synchronize
from terrazzo.passes.gpu.fragments import Fragments, Registers
from terrazzo.passes.gpu.tile_access import moved
from terrazzo.passes.layout.linear import LinearLayout, onto_axis

Corner = tuple[int, int]

# Registers of unscaled products that wait for their multiply-adds. This many outlast the atom's latency.
_PRODUCTS_IN_FLIGHT = 16
# This many accumulators are interleaved, so that no atom waits for the one before it.
_INDEPENDENT_ATOMS = 4


def expand_dot(op: Op, fragments: Fragments) -> Registers:
    dot = _Dot(op, fragments)
    if dot.plan.atom.threads == 1:
        return dot.by_multiply_adds()
    totals = dot.rescaled() if len(op.operands) > 3 and not dot.plan.atom.is_scaled else dot.accumulated()
    return Registers((dot.plan.one(C, *corner), total) for corner, total in totals.items())


class _Dot:
    def __init__(self, op: Op, fragments: Fragments) -> None:
        self.plan: DotPlan = op.attrs["plan"]
        self.tiles, self.fragments = op.operands, fragments
        rows, columns, self.depths = (offsets_of(self.plan.steps(each)) for each in (M, N, K))
        # The lines of the inner loop stay in registers throughout, so it is the shorter.
        self.corners = [(row, column) for row in rows for column in columns]
        if len(rows) < len(columns):
            self.corners.sort(key=lambda corner: corner[::-1])
        self.lines: dict[LinearLayout, Registers] = {}

    def line(self, operand: int, corner: Corner) -> Registers:
        position = self.plan.line(operand, *corner)
        if position not in self.lines:
            self.lines[position] = Registers([(position, self.fragments.read(self.tiles[operand], position))])
        return self.lines[position]

    def start(self, corner: Corner) -> Any:
        return self.fragments.read(self.tiles[C], self.plan.one(C, *corner))

    def scales(self, *corner: int) -> list[Any]:
        return [
            self.fragments.read(tile, self.plan.scales(direction, tile.type.shape[-1], corner))
            for direction, tile in enumerate(self.tiles[3:])
        ]

    def multiply(self, corner: Corner, depth: int, total: Any) -> Any:
        plan, order = self.plan, -1 if self.plan.is_swapped else 1
        factors = [self.line(each, corner)(plan.one(each, *corner, depth)) for each in (A, B)]
        scales = self.scales(*corner, depth) if plan.atom.is_scaled else []
        return plan.atom(*factors[::order], total, *scales[::order])

    def accumulated(self) -> dict[Corner, Any]:
        totals: dict[Corner, Any] = {}
        for first in range(0, len(self.corners), _INDEPENDENT_ATOMS):
            for depth, corner in product(self.depths, self.corners[first : first + _INDEPENDENT_ATOMS]):
                totals[corner] = self.multiply(corner, depth, totals[corner] if depth else self.start(corner))
        return totals

    def rescaled(self) -> dict[Corner, Any]:
        """Start each partial product from zero, and scale it into the total while later atoms run.

        Loads of later operands go in the same gaps. Left to itself, LLVM would put all the atoms first,
        and hold every product in registers.
        """
        type, together = vector_type(*self.plan.atom.result), prod(self.plan.atom.block)
        groups = [self.corners[first : first + together] for first in range(0, len(self.corners), together)]
        lag = _PRODUCTS_IN_FLIGHT // (type.size * together)
        lead, totals, products = max(1, lag), {}, dict[Corner, Any]()

        def group(step: int) -> list[Corner]:
            return groups[step] if 0 <= step < len(groups) else []

        for step in range(-lead, len(groups) + lag):
            for depth, corner in product(self.depths, group(step)):
                products[corner] = self.multiply(
                    corner, depth, products[corner] if depth else coerce(0, type)
                )
            if group(step):
                schedule_fence()
            for operand, corner in product((A, B), group(step + lead)):
                self.line(operand, corner)
            for corner in group(step - lag):
                by_row, by_column = self.scales(*corner)
                totals[corner] = fma(products[corner], by_row * by_column, self.start(corner))
            if step >= -1:
                schedule_fence()
        return totals

    def by_multiply_adds(self) -> Registers:
        """Multiply without a matrix unit: stage both operands in shared memory, and loop along K."""
        (rows, columns, depth), result = self.plan.shape, self.plan.whole(C)
        memory = scratch((rows + columns) * depth, self.plan.atom.operand_dtype)
        # The larger goes first, which keeps the other aligned.
        firsts = (0, rows * depth) if rows >= columns else (columns * depth, 0)
        synchronize()
        for direction, tile in enumerate(self.tiles[:2]):
            order = axis_bits(tile.type.shape, direction) + axis_bits(tile.type.shape, 1 - direction)
            held = LinearLayout.of(tile.type.layout)
            Placement(moved(memory, firsts[direction]), order).write(held, partial(self.fragments.read, tile))
        synchronize()

        def factor(direction: int, k: Any) -> Any:
            size, wanted = self.plan.shape[direction], result.mapped(onto_axis((rows, columns), direction))
            line = Placement(moved(memory, firsts[direction] + k * size), axis_bits((size,), 0))
            return Registers(line.read(wanted.distinct()))(wanted)

        def step(k: Any, total: Any) -> Any:
            a, b = factor(M, k), factor(N, k)
            return fma(a, b, total) if total.dtype.is_float else a * b + total

        return Registers([(result, count_up(depth, step, self.fragments.read(self.tiles[C], result)))])
