"""How a tile's matrix product is shared among waves, and where each atom's operands lie in the tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from terrazzo.ir.nodes import Op
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.hardware.copies import CHUNK_BYTES
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.dots import MX_BLOCK
from terrazzo.lang.ops.tile_layouts import bits_of, weights_of
from terrazzo.passes.gpu.positions import Position, onto_axis

ROWS, COLUMNS, DEPTH = range(3)
A, B, C = range(3)
# The directions of the two axes of a, b and c.
AXES = ((ROWS, DEPTH), (DEPTH, COLUMNS), (ROWS, COLUMNS))

# A wave's share is square, which reads least, unless that leaves too few registers for all else.
_PLAIN_REGISTERS, _SPARE_REGISTERS = 256, 48


class Bit(NamedTuple):
    """A bit of the index along one direction. A weight of 0 moves nowhere."""

    direction: int
    weight: int


def _packing(atom: MatrixAtom) -> int:
    """How many of the atom's k lie in one element of its operands."""
    return int(atom.layouts[A][1].size) // atom.operands[A][1]


def _atom_bits(atom: MatrixAtom, operand: int) -> list[list[Bit]]:
    """What the lane's bits, and the value's, are in one of the atom's own operands."""
    down, across = AXES[operand]

    def bit_of(offset: int) -> Bit:
        width = atom.shape[across]
        direction, weight = (across, offset) if offset < width else (down, offset // width)
        return Bit(direction, weight // _packing(atom) if direction == DEPTH else weight)

    return [[bit for bit in map(bit_of, weights_of(mode)) if bit.weight] for mode in atom.layouts[operand]]


def _neighbours(groups: list[Bit], share: list[int]) -> list[Bit]:
    """The same shares for single threads, dealt out in runs of four, so that a wave reads side by side."""
    counts = [sum(bit.direction == each and bit.weight > 0 for bit in groups) for each in (ROWS, COLUMNS)]
    bits = [Bit(each, min(4, share[each]) << n) for each in (COLUMNS, ROWS) for n in range(counts[each])]
    return bits + [Bit(ROWS, 0)] * (len(groups) - len(bits))


@dataclass(frozen=True)
class DotPlan:
    atom: MatrixAtom
    shape: tuple[int, int, int]
    # The atom computes b.T @ a.T, where that gives each thread adjacent columns, which store together.
    is_swapped: bool
    # The bits of the thread index above those of the atom's lanes.
    groups: tuple[Bit, ...]
    # The weights in k of the lane's bits. Any order of k gives the same sum, if a and b share it.
    depth_lanes: tuple[int, ...]

    @classmethod
    def of(cls, dot: Op, target: Target, *, rows_first: bool) -> DotPlan:
        """`rows_first` keeps rows within a wave, for results that are reduced or multiplied again."""
        atom, ((rows, depth), (_, columns)) = dot.attrs["atom"], (var.type.shape for var in dot.operands[:2])
        is_square = atom.shape[ROWS] == atom.shape[COLUMNS] > 1
        is_swapped = is_square and _atom_bits(atom, C)[1][0].direction == ROWS
        share, groups, rows_first = [rows, columns], [], rows_first and atom.threads > 1
        for _ in bits_of(target.threads // atom.threads):
            divisible = [each for each in (ROWS, COLUMNS) if share[each] > atom.shape[each]]
            direction = max(
                divisible, key=lambda each: (rows_first and each == ROWS, share[each]), default=None
            )
            if direction is not None:
                share[direction] //= 2
            groups.append(Bit(ROWS, 0) if direction is None else Bit(direction, share[direction]))
        if atom.threads == 1:
            groups = _neighbours(groups, share)
        own = [bit.weight for bit in _atom_bits(atom, A)[0] if bit.direction == DEPTH]
        # Each lane takes 16 adjacent bytes, for as many atoms as that feeds.
        run = min(CHUNK_BYTES // atom.operand_dtype.itemsize, depth >> len(own))
        depth_lanes = tuple(weight * max(1, run // own[0]) for weight in own)
        plan = cls(atom, (rows, columns, depth), is_swapped, tuple(groups), depth_lanes)
        if (
            rows_first
            or atom.threads == 1
            or plan.registers <= min(target.registers, _PLAIN_REGISTERS) - _SPARE_REGISTERS
        ):
            return plan
        return min(plan, cls.of(dot, target, rows_first=True), key=lambda each: each.registers)

    @property
    def registers(self) -> int:
        """For the results, all the lines of the operand that has fewer, and two lines of the other."""
        line = self.atom.operand_dtype.itemsize << len(self.line(A).values) >> 2
        fewest = min(len(self.steps(ROWS)), len(self.steps(COLUMNS)))
        return (1 << len(self.whole(C).values)) + line * ((1 << fewest) + 2)

    def matching(self, a: Position) -> DotPlan:
        """With the order of k that suits an a in this layout, if any order does."""
        lanes = [
            weight
            for weight in a.threads[: len(bits_of(self.atom.threads))]
            if 0 < weight < self.shape[DEPTH]
        ]
        if len(lanes) != len(self.depth_lanes) or self.atom.is_scaled:  # its scales fix the order
            return self
        adapted = replace(self, depth_lanes=tuple(lanes))
        return adapted if adapted.whole(A).threads == a.threads else self

    def _bits(self, operand: int) -> list[list[Bit]]:
        """The thread's bits and those of one atom's values, in this operand of the tile's product."""
        lanes, values = _atom_bits(self.atom, (B, A, C)[operand] if self.is_swapped else operand)
        if self.is_swapped:
            lanes, values = ([Bit((COLUMNS, ROWS, DEPTH)[d], w) for d, w in mode] for mode in (lanes, values))
        spare = [weight for weight in bits_of(self.shape[DEPTH]) if weight not in self.depth_lanes]
        for mode, weights in ((lanes, iter(self.depth_lanes)), (values, iter(spare))):
            mode[:] = [Bit(DEPTH, next(weights)) if bit.direction == DEPTH else bit for bit in mode]
        return [lanes + list(self.groups), values]

    def _weight(self, operand: int, bit: Bit) -> int:
        down, across = AXES[operand]
        return bit.weight * {down: self.shape[across], across: 1}.get(bit.direction, 0)

    def steps(self, direction: int) -> list[int]:
        """The bits along a direction that count one wave's atoms."""
        taken = [bit for mode in self._bits(B if direction == COLUMNS else A) for bit in mode]
        return [weight for weight in bits_of(self.shape[direction]) if Bit(direction, weight) not in taken]

    def one(self, operand: int, *corner: int) -> Position:
        """The operand of the atom whose first element is at this (row, column, k)."""
        threads, values = (tuple(self._weight(operand, bit) for bit in mode) for mode in self._bits(operand))
        return Position(threads, values, sum(self._weight(operand, Bit(*pair)) for pair in enumerate(corner)))

    def line(self, operand: int, *corner: int) -> Position:
        """The operands, along all of k, of the atoms at this (row, column)."""
        one = self.one(operand, *corner)
        along = [self._weight(operand, Bit(DEPTH, weight)) for weight in self.steps(DEPTH)]
        return one._replace(values=(*one.values, *along))

    def whole(self, operand: int) -> Position:
        one = self.one(operand)
        steps = [
            self._weight(operand, Bit(d, weight)) for d in AXES[operand][::-1] for weight in self.steps(d)
        ]
        return one._replace(values=(*one.values, *steps))

    def scales(self, direction: int, parts: int, corner: tuple[int, ...] | None = None) -> Position:
        """Of the rows or the columns, for one atom or for all. A scaled atom's are [lines, `parts` of k]."""
        if self.atom.scale_layout is None:
            results = self.whole(C) if corner is None else self.one(C, *corner)
            return results.mapped(onto_axis(self.shape[:DEPTH], direction))
        own, blocks = Position.of(self.atom.scale_layout), self.atom.shape[DEPTH] // MX_BLOCK
        block = MX_BLOCK // _packing(self.atom)

        def weight(line: int, k: int) -> int:
            return line * parts + k * parts // self.shape[DEPTH]

        lanes, values = ([weight(each // blocks, each % blocks * block) for each in mode] for mode in own[:2])
        threads = (
            *lanes,
            *(weight(bit.weight, 0) if bit.direction == direction else 0 for bit in self.groups),
        )
        if corner is not None:
            return Position(threads, tuple(values), weight(corner[direction], corner[DEPTH]))
        values += [weight(0, k) for k in self.steps(DEPTH)] + [
            weight(line, 0) for line in self.steps(direction)
        ]
        return Position(threads, tuple(values))

    def demands(self, dot: Op) -> dict[int, Position]:
        """The layouts in which the dot takes its operands. Plain multiply-adds take a and b in any."""
        tiles = {each: self.whole(each) for each in ((A, B, C) if self.atom.threads > 1 else (C,))}
        return tiles | {3 + n: self.scales(n, var.type.shape[-1]) for n, var in enumerate(dot.operands[3:])}
