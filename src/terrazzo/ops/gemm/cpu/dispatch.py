"""Launch CPU GEMMs, singly or many at once: a GEMV for small M, which is bound by memory, or else blocked.

Batched, grouped and MoE GEMMs choose for each *group*, which is some rows of x that meet the same weights. A
group takes consecutive slots of a `PackedGroups`. One kernel calls `pack_row` for each row, and the next
calls `gemm_slice`.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.cpu import blocked, gemv, gemv_int4, pack_a
from terrazzo.ops.gemm.cpu.blocked import MC, NC
from terrazzo.ops.gemm.cpu.gemv_int4 import DigitFormat, QuantizedA
from terrazzo.ops.gemm.cpu.pack_a import PackedA, PackFormat
from terrazzo.ops.gemm.operands import AnyEpilogue, Epilogue, Matrix
from terrazzo.ops.packing import panel_rows

# Up to this M, a pass of byte products for each row of x beats decoding w to float32 once.
_MAX_INT4_GEMV_M = 8
_WORKGROUPS_PER_WORKER = 8
_PACK_BLOCK_M = 16
_CLEAR_BLOCK_N = 256


class Plan(NamedTuple):
    """The compile-time choices for two operand formats. The type of `gemv` says which GEMV takes small M."""

    max_gemv_m: int
    gemv: PackFormat | DigitFormat
    blocked: blocked.BlockedPlan

    @tz.function
    def takes_gemv(self, M: tz.Index) -> bool:
        return self.max_gemv_m > 0 and M <= self.max_gemv_m

    @tz.function
    def slots_for(self, M: tz.Index) -> tz.Index:
        """How many slots of a `PackedGroups` a group of M rows takes."""
        return M if M <= self.max_gemv_m else blocked.padded_m(M, self.blocked)

    @tz.function
    def max_padding(self) -> int:
        """The most by which `slots_for(M)` exceeds M."""
        return self.blocked.mr_tail - 1


class CpuOverride(NamedTuple):
    """An autotuning candidate: the largest M that takes a GEMV. The float GEMV's own limit still holds."""

    max_gemv_m: int

    @tz.function
    def apply(self, plan: Plan) -> Plan:
        is_int4 = isinstance(plan.gemv, DigitFormat)
        return Plan(self.max_gemv_m if is_int4 else min(self.max_gemv_m, plan.max_gemv_m), *plan[1:])


@tz.function
def plan_for(x: Matrix, w: Matrix, precision: str = "exact") -> Plan:
    plan, format = blocked.plan_for(x, w, precision), gemv.format_for(x, w, precision)
    max_m = gemv.max_m(w, format, plan.atom.operand_dtype)
    if format.int8 is not None:
        return Plan(max_m, format, plan)
    # A tile unit such as AMX finishes a whole tile sooner than vectors finish three rows.
    max_m = 0 if w.has_narrow_groups() else 2 if plan.atom.shape[0] >= 16 else max_m
    if gemv_int4.supports(w):
        max_m = _MAX_INT4_GEMV_M if plan.atom.operand_dtype is tz.float32 else max_m
        return Plan(max_m, gemv_int4.format_for(x, w), plan)
    return Plan(max_m, format, plan)


@tz.function
def gemm(
    x: Matrix, w: Matrix, epilogue: Epilogue, precision: str, override: CpuOverride | None = None
) -> None:
    """Launch `x @ w.T`. The precision is that of `linear`."""
    if w.may_be_column_major() and w.data.layout.stride[0] == 1:
        _gemm(x, w.as_column_major(), epilogue, precision, override)
    else:
        _gemm(x, w, epilogue, precision, override)


@tz.function
def _gemm(x: Matrix, w: Matrix, epilogue: Epilogue, precision: str, override: CpuOverride | None) -> None:
    plan = plan_for(x, w, precision) if override is None else override.apply(plan_for(x, w, precision))
    if plan.takes_gemv(x.rows):
        if isinstance(plan.gemv, DigitFormat):
            gemv_int4.gemv(x, w, epilogue, plan.gemv)
        else:
            gemv.gemv(x, w, epilogue, plan.gemv, plan.max_gemv_m)
    else:
        blocked.gemm(x, w, epilogue, plan.blocked)


# Many GEMMs in one launch


class PackedGroups(NamedTuple):
    """Slots for each schedule. A group uses only one of the two, so the other's pages stay untouched."""

    gemv: Any  # a PackedA or a QuantizedA, by the type of `Plan.gemv`
    blocked: PackedA


@tz.function
def allocate_groups(x: Matrix, w: Matrix, slots: tz.Index, plan: Plan) -> PackedGroups:
    """In a program: allocate slots for rows that have x's K and format."""
    if isinstance(plan.gemv, DigitFormat):
        for_gemv: PackedA | QuantizedA = gemv_int4.allocate_a(w, slots, plan.gemv)
    else:
        for_gemv = pack_a.allocate_a(x, slots, plan.gemv)
    return PackedGroups(for_gemv, pack_a.allocate_a(x, slots, plan.blocked.format))


@tz.function
def pack_row(
    x: Matrix, row: tz.Index, packed: PackedGroups, slot: tz.Index, M: tz.Index, m: tz.Index, plan: Plan
) -> None:
    """Pack `x[row]` as row m of the group of M rows that starts at `slot`. The last row pads the group."""
    if not plan.takes_gemv(M):
        slots = plan.slots_for(M)
        for i in range(m, slots if m + 1 == M else m + 1):
            source = row if i == m else x.rows
            pack_a.pack_row(x, source, packed.blocked.group(slot, slots), i, plan.blocked.format)
    elif isinstance(plan.gemv, DigitFormat):
        gemv_int4.quantize_row(x, row, packed.gemv, slot + m, plan.gemv)
    else:
        pack_a.pack_row(x, row, packed.gemv.group(slot, M), m, plan.gemv)


@tz.function
def gemm_slice(
    w: Matrix,
    packed: PackedGroups,
    slot: tz.Index,
    M: tz.Index,
    n0: tz.Index,
    nc: tz.Index,
    epilogue: AnyEpilogue,
    plan: Plan,
) -> None:
    """Multiply the group of M >= 1 rows at `slot` by nc >= 1 rows of w, from the start of a panel at n0.

    Each result goes once to `epilogue.store(m, n, values)`, where m counts from the group's first row, and n
    is an index or a panel's `tz.lanes`. The last panel may reach past `n0 + nc`.
    """
    lanes = panel_rows()
    if not plan.takes_gemv(M):
        a, mc = packed.blocked.group(slot, plan.slots_for(M)), blocked.balanced_mc(M, plan.blocked)
        for m in range(0, M, mc):
            for n in range(n0, n0 + nc, NC):
                blocked.macrokernel(w, a, epilogue, m, min(mc, M - m), n, min(NC, n0 + nc - n), plan.blocked)
    elif isinstance(plan.gemv, DigitFormat):
        a = packed.gemv.from_row(slot)
        gemv_int4.gemv_slice(w, a, epilogue, M, n0 // lanes, tz.cdiv(nc, lanes), plan.gemv)
    else:
        a, unit = packed.gemv.group(slot, M), 1 if w.packing is None else lanes
        gemv.gemv_slice(w, a, epilogue, M, n0 // unit, tz.cdiv(nc, unit), plan.gemv, plan.max_gemv_m)


@tz.function
def _read_group(groups: tz.Tensor, index: tz.Index) -> list[tz.Scalar]:
    """A group's index into w, its first row in x, its M, and its first slot."""
    return [groups[index, field] for field in range(4)]


@tz.kernel
def _pack_groups(x: Matrix, groups: tz.Tensor, packed: PackedGroups, plan: tz.Const[Plan]) -> None:
    member, m0, M, slot = _read_group(groups, tz.program_id(0))
    source, start = x.member(member) if x.data.ndim == 3 else x, tz.program_id(1) * _PACK_BLOCK_M
    for m in range(start, min(start + _PACK_BLOCK_M, M)):
        pack_row(source, m0 + m, packed, slot, M, m, plan)


@tz.kernel
def _grouped_gemm_kernel(
    w: Matrix, groups: tz.Tensor, packed: PackedGroups, epilogue: Epilogue, nc: int, plan: tz.Const[Plan]
) -> None:
    (member, m0, M, slot), n0 = _read_group(groups, tz.program_id(1)), tz.program_id(0) * nc
    out, bias = epilogue.member(member)
    gemm_slice(w.member(member), packed, slot, M, n0, min(nc, w.rows - n0), Epilogue(out[m0:], bias), plan)


@tz.kernel
def _clear_rows(out: tz.Tensor) -> None:
    for n in range(0, out.shape[1], _CLEAR_BLOCK_N):
        out[tz.program_id(0), tz.lanes(n, _CLEAR_BLOCK_N)] = 0


@tz.function
def grouped_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor | None) -> None:
    """Launch a grouped GEMM, or without `sizes` a batched one, where x and the output have a batch axis."""
    if w.may_be_column_major() and w.data.layout.stride[1] == 1:
        _grouped_gemm(x, w.as_column_major(), epilogue, sizes)
    else:
        _grouped_gemm(x, w, epilogue, sizes)


@tz.function
def _grouped_gemm(x: Matrix, w: Matrix, epilogue: Epilogue, sizes: tz.Tensor | None) -> None:
    # Cut each member's rows into groups of at most MC.
    plan, members = plan_for(x, w), w.data.shape[0]
    groups = tz.workspace(
        (members * tz.cdiv(x.rows, MC) if sizes is None else members + x.rows // MC, 4), tz.int64
    )
    count, slots, start, max_m = 0, 0, 0, 0
    for member in range(members):
        size, start = (x.rows, 0) if sizes is None else (sizes[member].to(tz.int64), start)
        tz.require(size >= 0, f"group_sizes[{member}] is {size}; it should not be negative")
        tz.require(
            size <= x.rows - start,
            f"group_sizes add up to more than the {x.rows} rows of x: group_sizes[{member}] is {size}, "
            f"after {start}; they should be counts, not offsets",
        )
        mc = blocked.balanced_mc(max(size, 1), plan.blocked)
        for m0 in range(0, size, mc):
            M = min(mc, size - m0)
            groups[count, tz.lanes(0, 4)] = tz.vector([member, start + m0, M, slots])
            count, slots, max_m = count + 1, slots + plan.slots_for(M), max(max_m, M)  # type: ignore
        start += size
    if sizes is not None:
        _clear_rows[x.rows - start](epilogue.out[start:])

    packed = allocate_groups(x, w, slots, plan)
    _pack_groups[count, tz.cdiv(max_m, _PACK_BLOCK_M)](x, groups, packed, plan)
    wants_long_reads = w.is_column_major() and max_m <= plan.max_gemv_m
    n_tiles = tz.cdiv(tz.num_workers() * (1 if wants_long_reads else _WORKGROUPS_PER_WORKER), max(count, 1))
    nc = tz.cdiv(w.rows, n_tiles * NC) * NC
    _grouped_gemm_kernel[tz.cdiv(w.rows, nc), count](w, groups, packed, epilogue, nc, plan)
