"""Partitions a dot among warpgroups, and expands it into asynchronous products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from terrazzo.formats.dtypes import uint32
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.warpgroups import MAX_LINES, Product, SharedMatrix, WarpgroupAtom
from terrazzo.lang.ops.grid import thread_id, wave_shuffle
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.tile_layouts import bits_of, mode_of, offsets_of
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.dot import A, B, Bit, C, DotPlan, K, M, N, atom_bits, bit_at
from terrazzo.passes.gpu.fragments import Fragments, Registers, moved
from terrazzo.passes.layout import LinearLayout

# Threads times the columns of one instruction. Its results then take at most half of all registers.
_MAX_RESULTS = 1 << 16


@dataclass(frozen=True)
class WarpgroupPlan(DotPlan):
    """A `DotPlan` whose waves work in warpgroups, each on `columns` of the wave's atoms' columns at once."""

    warpgroup: WarpgroupAtom
    columns: int

    @classmethod
    def for_dot(cls, dot: Op, target: Target, held: Sequence[int]) -> WarpgroupPlan:
        """Warpgroups share out the atom's rows first. The result's bits in `held` go to them last."""
        atom: WarpgroupAtom = dot.attrs["warpgroup"]
        shape, is_swapped = (*dot.result.type.shape, dot.operands[A].type.shape[1]), "swapped" in dot.attrs
        down, across = (N, M) if is_swapped else (M, N)
        wave_rows, wave_columns, _ = atom.wave_atom.shape
        spare = [
            Bit(direction, weight)
            for direction, least in ((down, atom.rows), (across, wave_columns))
            for weight in bits_of(shape[direction] // least, least)[::-1]
        ]
        spare.sort(key=[bit_at(each, shape[N]) for each in held].__contains__)
        groups = (spare + [Bit(M, 0)] * target.threads)[: len(bits_of(target.threads // atom.threads))]
        # A product that is added to the total afterwards needs registers beside it.
        is_promoted = len(dot.operands) > 3 or atom.promotes_every is not None
        most = min(MAX_LINES, _MAX_RESULTS // target.threads) >> is_promoted
        columns = min(most, shape[across], *(w for direction, w in groups if direction == across and w))
        waves = [Bit(down, weight) for weight in bits_of(atom.waves, wave_rows)]
        k_lanes = tuple(bit.weight for bit in atom_bits(atom.wave_atom, A)[0] if bit.direction == K)
        return cls(atom.wave_atom, shape, is_swapped, (*waves, *groups), k_lanes, 1, atom, columns)

    def matching(self, a: LinearLayout) -> DotPlan:
        return self  # the operand in shared memory fixes the order of K

    def _bits(self, operand: int) -> list[list[Bit]]:
        threads, values = super()._bits(operand)
        least, across = self.atom.shape[N], M if self.is_swapped else N
        wider = [Bit(across, weight) for weight in bits_of(self.columns // least, least)]
        return [threads, values + wider * (operand != (B if self.is_swapped else A))]


class Products:
    """Expands the dots of one kernel that run on warpgroup atoms."""

    def __init__(self, fragments: Fragments, known: KnownValues) -> None:
        self.fragments, self.known = fragments, known
        self.matrices: dict[Var, Op] = {}  # each `shared_matrix`

    @cached_property
    def first_thread(self) -> Any:
        """The wave's first thread, traced at the kernel's start. The shuffle shows that it is uniform."""
        with current().inside(traced := Block()):
            thread = wave_shuffle(thread_id().to(uint32), 0)
        current().function.body.ops[:0] = traced.ops
        return thread

    def _locate(self, plan: WarpgroupPlan, tile: Var, direction: int) -> Value:
        """Trace the pointer to this warpgroup's part of an operand in shared memory."""
        op, own = self.matrices[tile], plan.groups[len(bits_of(plan.warpgroup.waves)) :]
        matrix: SharedMatrix = op.attrs["matrix"]
        places = [matrix.offset(w, 0) // matrix.itemsize if each == direction else 0 for each, w in own]
        offset = mode_of(places)(self.first_thread // plan.warpgroup.threads) if any(places) else 0
        return moved(Value(op.operands[0]), offset)

    def expand(self, dot: Op) -> Registers:
        plan: WarpgroupPlan = dot.attrs["plan"]
        tiles, read, k_size = dot.operands, self.fragments.read, plan.shape[K]
        left, right = (B, A) if plan.is_swapped else (A, B)  # each is also the direction of its lines
        pointers = {n: self._locate(plan, tiles[n], n) for n in (A, B) if tiles[n] in self.matrices}
        needs_fence = not all(self.matrices[tiles[n]].attrs.get("is_fenced") for n in pointers)
        chunk, k_step = min(plan.warpgroup.promotes_every or k_size, k_size), plan.atom.shape[K]

        def matrix_at(number: int, corner: tuple[int, int], k: int) -> SharedMatrix:
            matrix: SharedMatrix = self.matrices[tiles[number]].attrs["matrix"]
            return matrix._replace(first=matrix.first + matrix.offset(corner[number], k))

        def start(corner: tuple[int, int], k: int, *total: Value) -> Value:
            if left in pointers:
                a, given = matrix_at(left, corner, k), [pointers[left]]
            else:
                ks = range(k, k + chunk, k_step)
                a, given = None, [read(tiles[left], plan.one(left, *corner, each)) for each in ks]
            b = matrix_at(right, corner, k)
            chain = Product(plan.warpgroup, plan.columns, chunk // k_step, a, b, bool(total))
            type = vector_type(dot.result.type.dtype, 1 << len(plan.one(C).values))
            return emit(
                "start_product", (pointers[right], *given, *total), type, product=chain, fences=needs_fence
            )

        def total_at(corner: tuple[int, int]) -> Any:
            total = read(tiles[C], plan.one(C, *corner))
            if len(tiles) == 3 and not plan.warpgroup.promotes_every:
                return start(corner, 0, *[total] * (tiles[C] not in self.known.zeros))
            for k in range(0, k_size, chunk):
                part = start(corner, k)
                scales = [read(tile, plan.scales(n, 1, corner)) for n, tile in enumerate(tiles[3:])]
                total = fma(part, scales[0] * scales[1], total) if scales else part + total
            return total

        corners = product(offsets_of(plan.steps(M)), offsets_of(plan.steps(N)))
        return Registers((plan.one(C, *corner), total_at(corner)) for corner in corners)
