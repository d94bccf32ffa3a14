"""Dots on a GPU: the plan that partitions one among waves, and its expansion into matrix atoms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

from terrazzo.ir.nodes import Op
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.control import count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, MatrixAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.instructions import schedule_fence
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, offsets_of, weights_of
from terrazzo.passes.gpu.fragments import Fragments, Registers, moved, scratch, synchronize
from terrazzo.passes.gpu.placement import Placement
from terrazzo.passes.layout import BitMap, LinearLayout, onto_axis, without_axis

M, N, K = range(3)
A, B, C = range(3)
# The directions of the two axes of a, b and c.
AXES = ((M, K), (K, N), (M, N))

# A wave's tile is square, which reads least, unless that leaves too few registers for all else.
_PLAIN_REGISTERS, _SPARE_REGISTERS = 256, 48
# Registers of unscaled products that wait for their multiply-adds. This many outlast the atom's latency.
_PRODUCTS_IN_FLIGHT = 16
# This many accumulators are interleaved, so that no atom waits for the one before it.
_INDEPENDENT_ATOMS = 4

Corner = tuple[int, int]


class Bit(NamedTuple):
    """A bit of the index along M, N or K. A weight of 0 replicates."""

    direction: int
    weight: int


def bit_at(weight: int, columns: int) -> Bit:
    """Return the bit that has this weight in a dot's result."""
    return Bit(N, weight) if weight < columns else Bit(M, weight // columns)


def _packing(atom: MatrixAtom) -> int:
    """Count the values along K that are packed into one element of the atom's operands."""
    return int(atom.layouts[A][1].size) // atom.operands[A][1]


def atom_bits(atom: MatrixAtom, operand: int) -> list[list[Bit]]:
    """Return the lane bits and the value bits of one of the atom's own operands."""
    down, across = AXES[operand]

    def bit_of(offset: int) -> Bit:
        width = atom.shape[across]
        direction, weight = (across, offset) if offset < width else (down, offset // width)
        return Bit(direction, weight // _packing(atom) if direction == K else weight)

    lanes, values = map(weights_of, atom.layouts[operand])
    return [
        [bit_of(offset) if offset else Bit(M, 0) for offset in lanes],
        [bit for bit in map(bit_of, values) if bit.weight],
    ]


def _neighbours(groups: list[Bit], share: list[int]) -> list[Bit]:
    """Deal the result out to single threads in runs of four, so that a wave's reads are adjacent."""
    counts = [sum(bit.direction == each and bit.weight > 0 for bit in groups) for each in (M, N)]
    bits = [Bit(each, min(4, share[each]) << n) for each in (N, M) for n in range(counts[each])]
    return bits + [Bit(M, 0)] * (len(groups) - len(bits))


def _batch_of(dot: Op) -> int:
    return prod(dot.operands[B].type.shape[:-2])


def use_larger_atoms(dots: list[Op], target: Target, *, rows_first: bool) -> None:
    """Give the dots atoms of twice the M and N, which take half the issue slots, if each wave gets one.

    Results in the layouts of two sizes of atom would need conversions, so it is all or none.
    """
    waves, chosen = target.threads // target.wave_size, {}
    atoms = [each for each in target.atoms if isinstance(each, MatrixAtom)]
    for dot in dots:
        atom, k_size = dot.attrs["atom"], dot.operands[A].type.shape[-1]
        rows, columns = dot.result.type.shape
        shape = 2 * atom.shape[M], 2 * atom.shape[N], atom.shape[K] // 2
        shares = rows // shape[M] * (1 if rows_first else columns // shape[N])
        alike = (each for each in atoms if (each.operand_dtype, each.shape) == (atom.operand_dtype, shape))
        for each in alike if len(dot.operands) == 3 and shares >= waves else ():
            if each.divides((rows // _batch_of(dot), columns, k_size)):
                chosen[dot] = each
    if len(chosen) == len(dots):
        for dot, atom in chosen.items():
            dot.attrs["atom"] = atom


@dataclass(frozen=True)
class DotPlan:
    """How a dot is partitioned among waves, and where each atom's operands lie in the tiles."""

    atom: MatrixAtom
    shape: tuple[int, int, int]
    # The atom computes b.T @ a.T, where that gives each thread adjacent columns, which store together.
    is_swapped: bool
    # The bits of the thread index above those of the atom's lanes.
    groups: tuple[Bit, ...]
    # The weights in k of the bits of a's lane. Any order of k gives the same sum, if a and b share it.
    k_lanes: tuple[int, ...]
    # The matrices in b. Each takes an equal share of M, whose top bits therefore choose one.
    batch: int

    @classmethod
    def of(
        cls,
        dot: Op,
        target: Target,
        *,
        rows_first: bool,
        held: Sequence[int] = (),
        work: Sequence[int] = (1, 1),
        run: int | None = None,
    ) -> DotPlan:
        """Plan a dot. `rows_first` keeps rows within a wave, for a result that is reduced or reused.

        The result's bits in `held` go to waves last. `work` weighs an element of a and of b: waves
        repeat what they do for the operand that they share. A lane takes `run` adjacent elements along K.
        """
        atom, (rows, columns), k_size = (
            dot.attrs["atom"],
            dot.result.type.shape,
            dot.operands[A].type.shape[1],
        )
        batch, kept = _batch_of(dot), [bit_at(each, columns) for each in held]
        is_square = atom.shape[M] == atom.shape[N] > 1
        is_swapped = is_square and atom_bits(atom, C)[1][0].direction == M
        share, rows_first = [rows, columns], rows_first and atom.threads > 1
        # Where only a spreads K over lanes, any other order of k would take b's packed words apart. So a lane
        # reads a's elements one by one, which costs four times what b's do.
        spreads = [any(bit.direction == K for bit in atom_bits(atom, each)[0]) for each in (A, B)]
        is_lopsided = spreads == [True, False]
        costs = work[M] * (4 if is_lopsided else 1), work[N]
        spare = [
            Bit(each, weight)
            for each in (M, N)
            for weight in bits_of(share[each])
            if weight >= atom.shape[each]
        ]

        def urgency(bit: Bit) -> tuple[bool, bool, int]:
            is_first = bit.direction == M and (rows_first or bit.weight >= rows // batch)
            return bit not in kept, is_first, bit.weight * costs[bit.direction]

        spare.sort(key=urgency, reverse=True)
        groups = (spare + [Bit(M, 0)] * target.threads)[: len(bits_of(target.threads // atom.threads))]
        for bit in groups:
            share[bit.direction] >>= bit.weight > 0
        if atom.threads == 1:
            groups = _neighbours(groups, share)
        own = [bit.weight for bit in atom_bits(atom, A)[0] if bit.direction == K]
        # By default a lane takes 16 bytes, for as many atoms as that feeds. Scales fix the atom's own order.
        run = 1 if atom.is_scaled or is_lopsided else run or CHUNK_BYTES // atom.operand_dtype.itemsize
        k_lanes = tuple(weight * max(1, min(run, k_size >> len(own)) // own[0]) for weight in own)
        plan = cls(atom, (rows, columns, k_size), is_swapped, tuple(groups), k_lanes, batch)
        if (
            rows_first
            or atom.threads == 1
            or plan.registers <= min(target.registers, _PLAIN_REGISTERS) - _SPARE_REGISTERS
        ):
            return plan
        return min(
            plan, cls.of(dot, target, rows_first=True, held=held, run=run), key=lambda each: each.registers
        )

    @property
    def registers(self) -> int:
        """Registers needed: the accumulators, all lines of the smaller operand, and two of the other."""
        held = self.one(A) if self.atom.steps_along_k else self.line(A)
        line = self.atom.operand_dtype.itemsize << len(held.values) >> 2
        fewest = min(len(self.steps(M)), len(self.steps(N)))
        return (1 << len(self.whole(C).values)) + line * ((1 << fewest) + 2)

    def matching(self, a: LinearLayout) -> DotPlan:
        """Reorder K, if possible, so that an operand a in this layout needs no conversion."""
        lanes = [
            weight for weight in a.threads[: len(bits_of(self.atom.threads))] if 0 < weight < self.shape[K]
        ]
        if len(lanes) != len(self.k_lanes) or self.atom.is_scaled:  # its scales fix the order
            return self
        adapted = replace(self, k_lanes=tuple(lanes))
        return adapted if adapted.whole(A).threads == a.threads else self

    def _bits(self, operand: int) -> list[list[Bit]]:
        """Return the thread bits, and one atom's value bits, in an operand of the dot."""
        lanes, values = atom_bits(self.atom, (B, A, C)[operand] if self.is_swapped else operand)
        if self.is_swapped:
            lanes, values = ([Bit((N, M, K)[d], w) for d, w in mode] for mode in (lanes, values))
        lanes, values = ([self._k_order.get(bit, bit) for bit in mode] for mode in (lanes, values))
        return [lanes + list(self.groups), values]

    @cached_property
    def _k_order(self) -> dict[Bit, Bit]:
        """Map the atom's bits of k to the dot's. b follows a, even if it has them in values, not in lanes."""
        own = [bit for mode in atom_bits(self.atom, A) for bit in mode if bit.direction == K]
        spare = [weight for weight in bits_of(self.shape[K]) if weight not in self.k_lanes]
        return {bit: Bit(K, weight) for bit, weight in zip(own, (*self.k_lanes, *spare), strict=False)}

    def _weight(self, operand: int, bit: Bit) -> int:
        down, across = AXES[operand]
        if (operand, bit.direction) == (B, M):
            return bit.weight * self.batch // self.shape[M] * self.shape[K] * self.shape[N]
        return bit.weight * {down: self.shape[across], across: 1}.get(bit.direction, 0)

    def onto(self, operand: int) -> BitMap:
        """Map the result onto the elements of a or b at k = 0."""
        bits = bits_of(self.shape[M] * self.shape[N])
        return {bit: self._weight(operand, bit_at(bit, self.shape[N])) for bit in bits}

    def steps(self, direction: int) -> list[int]:
        """Return the weights of the bits that count one wave's atoms along M, N or K."""
        taken = [bit for mode in self._bits(B if direction == N else A) for bit in mode]
        return [weight for weight in bits_of(self.shape[direction]) if Bit(direction, weight) not in taken]

    def one(self, operand: int, *corner: int) -> LinearLayout:
        """Locate an operand of the atom whose first element is at `corner`, an (m, n, k)."""
        threads, values = (tuple(self._weight(operand, bit) for bit in mode) for mode in self._bits(operand))
        return LinearLayout(
            threads, values, sum(self._weight(operand, Bit(*pair)) for pair in enumerate(corner))
        )

    def line(self, operand: int, *corner: int) -> LinearLayout:
        """Locate a line: the operands, along all of K, of the atoms at `corner`, an (m, n)."""
        one = self.one(operand, *corner)
        along = [self._weight(operand, Bit(K, weight)) for weight in self.steps(K)]
        return one._replace(values=(*one.values, *along))

    def whole(self, operand: int) -> LinearLayout:
        one = self.one(operand)
        directions = (N, K, M) if operand == B else AXES[operand][::-1]
        steps = [self._weight(operand, Bit(d, weight)) for d in directions for weight in self.steps(d)]
        return one._replace(values=(*one.values, *filter(None, steps)))

    def scales(self, direction: int, parts: int, corner: tuple[int, ...] | None = None) -> LinearLayout:
        """Locate the scales along M or N, for one atom or for all. Scaled atoms have `parts` along K."""
        if self.atom.scale_layout is None:
            results = self.whole(C) if corner is None else self.one(C, *corner)
            return results.mapped(onto_axis(self.shape[:K], direction))
        own = LinearLayout.of((direction == N and self.atom.b_scale_layout) or self.atom.scale_layout)
        blocks, block = (
            self.atom.shape[K] // self.atom.scale_block,
            self.atom.scale_block // _packing(self.atom),
        )

        def weight(line: int, k: int) -> int:
            return line * parts + k * parts // self.shape[K]

        lanes, values = ([weight(each // blocks, each % blocks * block) for each in mode] for mode in own[:2])
        threads = (
            *lanes,
            *(weight(bit.weight, 0) if bit.direction == direction else 0 for bit in self.groups),
        )
        if corner is not None:
            return LinearLayout(threads, tuple(values), weight(corner[direction], corner[K]))
        values += [weight(0, k) for k in self.steps(K)] + [weight(line, 0) for line in self.steps(direction)]
        return LinearLayout(threads, tuple(values))

    def demands(self, dot: Op) -> dict[int, LinearLayout]:
        """Return the layouts that the dot needs for its operands. Plain multiply-adds take a and b in any."""
        tiles = {each: self.whole(each) for each in ((A, B, C) if self.atom.threads > 1 else (C,))}
        return tiles | {3 + n: self.scales(n, var.type.shape[-1]) for n, var in enumerate(dot.operands[3:])}


def expand_dot(op: Op, fragments: Fragments, *, is_deferred: bool = False) -> Registers:
    """Expand a dot. `is_deferred` says that it loads its operands from shared memory as it goes."""
    dot = _Dot(op, fragments)
    if dot.plan.atom.threads == 1:
        return dot.by_multiply_adds()
    rescales = len(op.operands) > 3 and not dot.plan.atom.is_scaled
    if dot.plan.atom.steps_along_k:
        totals = dot.along_k(rescales=rescales, is_deferred=is_deferred)
    else:
        totals = dot.rescaled() if rescales else dot.accumulated()
    return Registers((dot.plan.one(C, *corner), total) for corner, total in totals.items())


class _Dot:
    def __init__(self, op: Op, fragments: Fragments) -> None:
        self.plan: DotPlan = op.attrs["plan"]
        self.tiles, self.fragments = op.operands, fragments
        rows, columns, self.k_steps = (offsets_of(self.plan.steps(each)) for each in (M, N, K))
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

    def factor(self, operand: int, corner: Corner, k_step: int) -> Any:
        position = self.plan.one(operand, *corner, k_step)
        if self.plan.atom.steps_along_k:
            return self.fragments.read(self.tiles[operand], position)
        return self.line(operand, corner)(position)

    def start(self, corner: Corner) -> Any:
        return self.fragments.read(self.tiles[C], self.plan.one(C, *corner))

    def scales(self, *corner: int) -> list[Any]:
        return [
            self.fragments.read(tile, self.plan.scales(direction, tile.type.shape[-1], corner))
            for direction, tile in enumerate(self.tiles[3:])
        ]

    def multiply(self, corner: Corner, k_step: int, total: Any) -> Any:
        plan, order = self.plan, -1 if self.plan.is_swapped else 1
        factors = [self.factor(each, corner, k_step) for each in (A, B)]
        scales = self.scales(*corner, k_step) if plan.atom.is_scaled else []
        return plan.atom(*factors[::order], total, *scales[::order])

    def accumulated(self) -> dict[Corner, Any]:
        totals: dict[Corner, Any] = {}
        for first in range(0, len(self.corners), _INDEPENDENT_ATOMS):
            for k_step, corner in product(self.k_steps, self.corners[first : first + _INDEPENDENT_ATOMS]):
                totals[corner] = self.multiply(
                    corner, k_step, totals[corner] if k_step else self.start(corner)
                )
        return totals

    def along_k(self, *, rescales: bool, is_deferred: bool) -> dict[Corner, Any]:
        """Take each step along K for all atoms. The fences keep LLVM from loading every operand first."""
        zero = coerce(0, vector_type(*self.plan.atom.result))
        totals = {corner: zero if rescales else self.start(corner) for corner in self.corners}
        for k_step in self.k_steps:
            totals = {corner: self.multiply(corner, k_step, total) for corner, total in totals.items()}
            if is_deferred and k_step != self.k_steps[-1]:
                schedule_fence()
        return (
            {corner: self.promoted(corner, total) for corner, total in totals.items()} if rescales else totals
        )

    def promoted(self, corner: Corner, partial_product: Any) -> Any:
        by_row, by_column = self.scales(*corner)
        return fma(partial_product, by_row * by_column, self.start(corner))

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
            for k_step, corner in product(self.k_steps, group(step)):
                products[corner] = self.multiply(
                    corner, k_step, products[corner] if k_step else coerce(0, type)
                )
            if group(step):
                schedule_fence()
            for operand, corner in product((A, B), group(step + lead)):
                self.line(operand, corner)
            for corner in group(step - lag):
                totals[corner] = self.promoted(corner, products[corner])
            if step >= -1:
                schedule_fence()
        return totals

    def by_multiply_adds(self) -> Registers:
        """Multiply without a matrix unit: stage both operands in shared memory, and loop along K."""
        (rows, _, k_size), result = self.plan.shape, self.plan.whole(C)
        columns = self.plan.shape[N] * self.plan.batch
        # Each operand's bits but those of K, which make up one line of it in shared memory.
        lines = [
            without_axis(each.type.shape, len(each.type.shape) - 1 - n)
            for n, each in enumerate(self.tiles[:2])
        ]
        memory = scratch((rows + columns) * k_size, self.plan.atom.operand_dtype)
        # The larger goes first, which keeps the other aligned.
        firsts = (0, rows * k_size) if rows >= columns else (columns * k_size, 0)
        synchronize()
        for direction, tile in enumerate(self.tiles[:2]):
            order = list(dict.fromkeys([*lines[direction], *bits_of(tile.type.size)]))
            held = LinearLayout.of(tile.type.layout)
            Placement(moved(memory, firsts[direction]), order).write(held, partial(self.fragments.read, tile))
        synchronize()

        def factor(direction: int, k: Any) -> Any:
            size, wanted = (
                (rows, columns)[direction],
                result.mapped(self.plan.onto(direction)).mapped(lines[direction]),
            )
            line = Placement(moved(memory, firsts[direction] + k * size), axis_bits((size,), 0))
            return Registers(line.read(wanted.distinct()))(wanted)

        def step(k: Any, total: Any) -> Any:
            a, b = factor(M, k), factor(N, k)
            return fma(a, b, total) if total.dtype.is_float else a * b + total

        return Registers(
            [(result, count_up(k_size, step, self.fragments.read(self.tiles[C], result), unroll=4))]
        )
