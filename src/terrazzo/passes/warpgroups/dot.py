"""Partitions a dot among warpgroups, and expands it into asynchronous products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, takewhile
from typing import Any

from terrazzo.formats.dtypes import uint32
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.warpgroups import GROUP_ROWS, MAX_LINES, Product, SharedMatrix, WarpgroupAtom
from terrazzo.lang.ops.grid import thread_id, wave_shuffle
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.tile_layouts import bits_of, mode_of, offsets_of
from terrazzo.lang.ops.vectors import permute
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.dot import A, B, Bit, C, Corner, DotPlan, K, M, N, atom_bits, bit_at
from terrazzo.passes.gpu.fragments import Fragments, Registers, moved
from terrazzo.passes.layout import LinearLayout

# Threads times the columns of one instruction. Its results then take at most half of all registers.
_MAX_RESULTS = 1 << 16


def _is_promoted(dot: Op) -> bool:
    """Whether a dot's products start from zero, and are then added to its total."""
    return len(dot.operands) > 3 or dot.attrs["warpgroup"].promotes_every is not None


def _most_columns(dot: Op, target: Target) -> int:
    """A promoted product needs registers beside the total's, so it is half as wide."""
    return min(MAX_LINES, _MAX_RESULTS // target.threads) >> _is_promoted(dot)


@dataclass(frozen=True)
class WarpgroupPlan(DotPlan):
    """A `DotPlan` whose waves work in warpgroups, each on `columns` of the wave's atoms' columns at once."""

    warpgroup: WarpgroupAtom
    columns: int

    @classmethod
    def for_dot(cls, dot: Op, target: Target, held: Sequence[int]) -> WarpgroupPlan:
        """Warpgroups share out the atom's rows first. The result's bits in `held` go to them last."""
        atom: WarpgroupAtom = dot.attrs["warpgroup"]
        (rows, k_size), is_swapped = dot.operands[A].type.shape, "swapped" in dot.attrs
        shape = rows, dot.result.type.shape[N], k_size
        down, across = (N, M) if is_swapped else (M, N)
        wave_rows, wave_columns, _ = atom.wave_atom.shape
        spare = [
            Bit(direction, weight)
            for direction, least in ((down, atom.rows), (across, wave_columns))
            for weight in bits_of(shape[direction] // least, least)[::-1]
        ]
        spare.sort(key=[bit_at(each, shape[N]) for each in held].__contains__)
        groups = (spare + [Bit(M, 0)] * target.threads)[: len(bits_of(target.threads // atom.threads))]
        columns = min(
            _most_columns(dot, target),
            shape[across],
            *(w for direction, w in groups if direction == across and w),
        )
        waves = [Bit(down, weight) for weight in bits_of(atom.waves, wave_rows)]
        k_lanes = tuple(bit.weight for bit in atom_bits(atom.wave_atom, A)[0] if bit.direction == K)
        return cls(atom.wave_atom, shape, is_swapped, (*waves, *groups), k_lanes, 1, atom, columns)

    def matching(self, a: LinearLayout) -> DotPlan:
        return self  # the operand in shared memory fixes the order of K

    def _bits(self, operand: int) -> list[list[Bit]]:
        threads, values = super()._bits(operand)
        if self.is_swapped:  # b is in registers, so its columns can be dealt out in adjacent pairs
            rows = self.atom.shape[M]
            turned = {Bit(N, weight): Bit(N, 2 * weight % (rows - 1)) for weight in bits_of(rows)}
            threads, values = ([turned.get(bit, bit) for bit in mode] for mode in (threads, values))
        least, across = self.atom.shape[N], M if self.is_swapped else N
        wider = [Bit(across, weight) for weight in bits_of(self.columns // least, least)]
        return [threads, values + wider * (operand != (B if self.is_swapped else A))]


class Products:
    """Expands the dots of one kernel that run on warpgroup atoms."""

    def __init__(self, ops: list[Op], fragments: Fragments, known: KnownValues) -> None:
        self.ops, self.fragments, self.known = ops, fragments, known
        self.matrices = {op.result: op for op in ops if op.name == "shared_matrix"}
        # By dot, corner and k: a product that an earlier dot has started, and this dot's part of it.
        self.started: dict[tuple[Op, Corner, int], tuple[Any, range]] = {}
        self.last_parts: dict[Op, list[Value]] = {}

    @cached_property
    def first_thread(self) -> Any:
        """The wave's first thread, traced at the kernel's start. The shuffle shows that it is uniform."""
        with current().inside(traced := Block()):
            thread = wave_shuffle(thread_id().to(uint32), 0)
        current().function.body.ops[:0] = traced.ops
        return thread

    def expand(self, dot: Op) -> Registers:
        plan: WarpgroupPlan = dot.attrs["plan"]
        corners = product(offsets_of(plan.steps(M)), offsets_of(plan.steps(N)))
        return Registers((plan.one(C, *corner), self._total(dot, corner)) for corner in corners)

    def _total(self, dot: Op, corner: Corner) -> Any:
        plan, (_, _, c, *scales), read = dot.attrs["plan"], dot.operands, self.fragments.read
        total, ks = read(c, plan.one(C, *corner)), range(plan.shape[K])
        if not _is_promoted(dot):
            is_zero = c in self.known.zeros
            return (
                self._part(dot, corner, ks) if is_zero else self._start(dot, corner, ks, plan.columns, total)
            )
        chunk = plan.warpgroup.promotes_every or len(ks)
        for k in ks[::chunk]:
            part = self._part(dot, corner, ks[k : k + chunk])
            by = [read(tile, plan.scales(n, 1, corner)) for n, tile in enumerate(scales)]
            total = fma(part, by[M] * by[N], total) if by else part + total
        return total

    def _part(self, dot: Op, corner: Corner, ks: range) -> Any:
        """Trace a product from zero. One instruction serves all of a tile's pieces, as 64 + 32 + 16."""
        if (dot, corner, ks.start) not in self.started:
            dots, first = self._side_by_side(dot), 0
            columns = sum(each.attrs["plan"].columns for each in dots)
            whole = self._start(dot, corner, ks, columns, *self.last_parts.get(dot, ()), adds=False)
            # The next part overwrites this one. Given new registers, ptxas would overlap the two, and spill.
            self.last_parts[dot] = [whole] * (_is_promoted(dot) and len(dots) == 1)
            for each in dots:
                lanes = range(first, first := first + (1 << len(each.attrs["plan"].one(C).values)))
                self.started[each, corner, ks.start] = whole, lanes
        return permute(*self.started.pop((dot, corner, ks.start)))

    def _side_by_side(self, dot: Op) -> list[Op]:
        """List a dot and the next ones, as long as they have its a, and b goes on in memory."""

        def place(tile: Var) -> Any:
            op = self.matrices.get(tile)
            return (op.operands[0], op.attrs["matrix"]) if op else tile

        plan, dots = dot.attrs["plan"], [dot]
        if plan.is_swapped or plan.columns < plan.shape[N] or not dot.result.type.dtype.is_float:
            return dots
        (pointer, b), columns = place(dot.operands[B]), plan.columns
        for op in takewhile(lambda op: not SPECS[op.name].has_effects, self.ops[self.ops.index(dot) + 1 :]):
            if "warpgroup" in op.attrs:
                width, first = op.result.type.shape[N], b.first + columns // GROUP_ROWS * b.strides[1]
                following = pointer, b._replace(first=first, lines=b.lines[: len(bits_of(width))])
                is_alike = op.attrs["plan"] == replace(
                    plan, shape=(plan.shape[M], width, plan.shape[K]), columns=width
                )
                if (
                    is_alike
                    and (_is_promoted(op) or op.operands[C] in self.known.zeros)
                    and list(map(place, op.operands[:C])) == [place(dot.operands[A]), following]
                    and b.is_k_major
                    and columns + width <= _most_columns(dot, current().target)
                ):
                    dots, columns = [*dots, op], columns + width
        return dots

    def _locate(self, dot: Op, operand: int, corner: Corner, k: int) -> tuple[Value, SharedMatrix]:
        """Trace where this warpgroup finds an operand in shared memory. Its lines are along M or N."""
        plan, op = dot.attrs["plan"], self.matrices[dot.operands[operand]]
        matrix, own = op.attrs["matrix"], plan.groups[len(bits_of(plan.warpgroup.waves)) :]
        places = [matrix.offset(w, 0) // matrix.itemsize if each == operand else 0 for each, w in own]
        offset = mode_of(places)(self.first_thread // plan.warpgroup.threads) if any(places) else 0
        first = matrix.first + matrix.offset(corner[operand], k)
        return moved(Value(op.operands[0]), offset), matrix._replace(first=first)

    def _start(
        self, dot: Op, corner: Corner, ks: range, columns: int, *total: Value, adds: bool = True
    ) -> Value:
        plan, shared = dot.attrs["plan"], [self.matrices[var] for var in dot.operands if var in self.matrices]
        (left, right), steps = (B, A) if plan.is_swapped else (A, B), ks[:: plan.atom.shape[K]]
        (pointer, b), a = self._locate(dot, right, corner, ks.start), None
        if dot.operands[left] in self.matrices:
            *given, a = self._locate(dot, left, corner, ks.start)
        else:
            given = [self.fragments.read(dot.operands[left], plan.one(left, *corner, k)) for k in steps]
        return emit(
            "start_product",
            (pointer, *given, *total),
            vector_type(dot.result.type.dtype, columns // plan.atom.shape[N] * plan.atom.result[1]),
            product=Product(plan.warpgroup, columns, len(steps), a, b, adds, bool(total)),
            needs_fence=not all(op.attrs.get("is_fenced") for op in shared),
        )
