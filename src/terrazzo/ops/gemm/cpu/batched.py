"""Batched and grouped GEMMs on CPUs: one launch stages every token, and one multiplies every member."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.gemm.cpu import grouped as cpu_shares
from terrazzo.ops.gemm.cpu.blocked import WORKGROUP_ROWS, WORKGROUP_TOKENS, token_share_for
from terrazzo.ops.gemm.cpu.dispatch import Schedules, schedules_for
from terrazzo.ops.gemm.cpu.grouped import Staging
from terrazzo.ops.gemm.operands import Matrix, Output

_WORKGROUPS_PER_WORKER = 8
_STAGED_TOGETHER = 16
_CLEARED_TOGETHER = 256


@tz.function
def _fields(runs: tz.Tensor, run: Any) -> Any:
    """The member of the stack, the first row of x, the count of tokens, and the first slot."""
    return [runs[run, field] for field in range(4)]


@tz.kernel
def _stage_runs(x: Matrix, runs: tz.Tensor, staging: Staging, schedules: tz.Const[Schedules]) -> None:
    member, first, count, slot = _fields(runs, tz.program_id(0))
    source, start = x.member(member) if x.data.ndim == 3 else x, tz.program_id(1) * _STAGED_TOGETHER
    for token in range(start, min(start + _STAGED_TOGETHER, count)):
        cpu_shares.stage(source, first + token, staging, slot, count, token, schedules)


@tz.kernel
def _multiply_runs(
    w: Matrix, runs: tz.Tensor, staging: Staging, output: Output, share: int, schedules: tz.Const[Schedules]
) -> None:
    (member, first, count, slot), top = _fields(runs, tz.program_id(1)), tz.program_id(0) * share
    data = output.data[member] if output.data.ndim == 3 else output.data
    bias = output.bias if output.bias is None or output.bias.ndim == 1 else output.bias[member]
    rows, out = min(share, w.rows - top), Output(data[first:], bias)
    cpu_shares.multiply_share(w.member(member), staging, slot, count, top, rows, out, schedules)


@tz.kernel
def _clear_row(out: tz.Tensor) -> None:
    for start in range(0, out.shape[1], _CLEARED_TOGETHER):
        out[tz.program_id(0), tz.lanes(start, _CLEARED_TOGETHER)] = 0


@tz.function
def multiply(x: Matrix, w: Matrix, output: Output, sizes: Any) -> None:
    """Without `sizes`, x and the output are stacks too."""
    if w.may_be_column_major() and w.data.layout.stride[1] == 1:
        _multiply(x, w.as_column_major(), output, sizes)
    else:
        _multiply(x, w, output, sizes)


@tz.function
def _multiply(x: Matrix, w: Matrix, output: Output, sizes: Any) -> None:
    schedules, members = schedules_for(x, w), w.data.shape[0]
    most = (
        members * tz.cdiv(x.rows, WORKGROUP_TOKENS) if sizes is None else members + x.rows // WORKGROUP_TOKENS
    )
    runs, found, slots, start, longest = tz.workspace((most, 4), tz.int64), 0, 0, 0, 0
    for member in range(members):
        size, start = (x.rows, 0) if sizes is None else (sizes[member].to(tz.int64), start)
        tz.require(size >= 0, f"group_sizes[{member}] is {size}; it should not be negative")
        tz.require(
            size <= x.rows - start,
            f"group_sizes add up to more than the {x.rows} rows of x: group_sizes[{member}] is {size}, "
            f"after {start}; they should be counts, not offsets",
        )
        share = token_share_for(max(size, 1), schedules.many)
        for first in range(0, size, share):
            count = min(share, size - first)
            runs[found, tz.lanes(0, 4)] = tz.vector([member, start + first, count, slots])
            found, slots, longest = found + 1, slots + cpu_shares.room(count, schedules), max(longest, count)
        start += size
    if sizes is not None:
        _clear_row[x.rows - start](output.data[start:])

    staging = cpu_shares.allocate_staging(x, w, slots, schedules)
    _stage_runs[found, tz.cdiv(longest, _STAGED_TOGETHER)](x, runs, staging, schedules)
    wants_long_runs = w.is_column_major() and longest <= schedules.most
    across = tz.cdiv(tz.num_workers() * (1 if wants_long_runs else _WORKGROUPS_PER_WORKER), max(found, 1))
    share = tz.cdiv(w.rows, across * WORKGROUP_ROWS) * WORKGROUP_ROWS
    _multiply_runs[tz.cdiv(w.rows, share), found](w, runs, staging, output, share, schedules)
