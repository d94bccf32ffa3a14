"""Many CPU GEMMs in one launch, each on the schedule that suits its M: batched, grouped and MoE GEMMs.

A *group* is some rows of x that meet the same weights. A group of M rows takes `slots_for(M)` consecutive
slots of a `PackedGroups`. One kernel calls `pack_row` for each row, and the next calls `gemm_slice`.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.cpu import blocked, gemv, gemv_int4, pack_a
from terrazzo.ops.gemm.cpu.blocked import MC, NC
from terrazzo.ops.gemm.cpu.dispatch import Plan, plan_for
from terrazzo.ops.gemm.cpu.gemv_int4 import DigitFormat, QuantizedA
from terrazzo.ops.gemm.cpu.pack_a import PackedA
from terrazzo.ops.gemm.operands import AnyEpilogue, Epilogue, Matrix
from terrazzo.ops.packing import panel_rows

_WORKGROUPS_PER_WORKER = 8
_PACK_BLOCK_M = 16
_CLEAR_BLOCK_N = 256


class PackedGroups(NamedTuple):
    """Slots for each schedule. A group uses only one of the two, so the other's pages stay untouched."""

    gemv: Any  # a PackedA or a QuantizedA, by the type of `Plan.gemv`
    blocked: PackedA


@tz.function
def slots_for(M: tz.Index, plan: Plan) -> tz.Index:
    return M if M <= plan.max_gemv_m else blocked.padded_m(M, plan.blocked)


@tz.function
def max_padding(plan: Plan) -> int:
    """The most by which `slots_for(M)` exceeds M."""
    return plan.blocked.mr_tail - 1


@tz.function
def allocate(x: Matrix, w: Matrix, slots: tz.Index, plan: Plan) -> PackedGroups:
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
        slots = slots_for(M, plan)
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
        a, mc = packed.blocked.group(slot, slots_for(M, plan)), blocked.balanced_mc(M, plan.blocked)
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
            count, slots, max_m = count + 1, slots + slots_for(M, plan), max(max_m, M)  # type: ignore
        start += size
    if sizes is not None:
        _clear_rows[x.rows - start](epilogue.out[start:])

    packed = allocate(x, w, slots, plan)
    _pack_groups[count, tz.cdiv(max_m, _PACK_BLOCK_M)](x, groups, packed, plan)
    wants_long_reads = w.is_column_major() and max_m <= plan.max_gemv_m
    n_tiles = tz.cdiv(tz.num_workers() * (1 if wants_long_reads else _WORKGROUPS_PER_WORKER), max(count, 1))
    nc = tz.cdiv(w.rows, n_tiles * NC) * NC
    _grouped_gemm_kernel[tz.cdiv(w.rows, nc), count](w, groups, packed, epilogue, nc, plan)
