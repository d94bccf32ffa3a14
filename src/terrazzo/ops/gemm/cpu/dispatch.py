"""The GEMM on CPUs. Few tokens are bound by memory and many by arithmetic, so each has its schedule."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.cpu import blocked as cpu_panels
from terrazzo.ops.gemm.cpu import gemv as cpu_streams
from terrazzo.ops.gemm.cpu import gemv_int4 as cpu_limbs
from terrazzo.ops.gemm.cpu.pack_a import allocate_tokens
from terrazzo.ops.gemm.operands import Matrix, Output

# Up to here, a pass of byte products for each token beats decoding to float32 once.
_MAX_LIMB_TOKENS = 8


class Schedules(NamedTuple):
    """Up to `most` tokens are staged in the format `few`, of limbs or of streams. More go through panels."""

    most: int
    has_limbs: bool
    few: Any
    many: cpu_panels.Plan


@tz.function
def schedules_for(x: Matrix, w: Matrix, fast: bool = False) -> Schedules:
    plan = cpu_panels.plan_for(x, w, fast)
    # A matrix unit finishes a whole tile of tokens sooner than vectors finish three.
    most = 2 if plan.atom.shape[0] > 1 else cpu_streams.max_tokens(w, plan.atom.operand_dtype)
    most = 0 if w.has_narrow_groups() else most
    if cpu_limbs.suits(w):
        most = _MAX_LIMB_TOKENS if plan.atom.operand_dtype is tz.float32 else most
        return Schedules(most, True, cpu_limbs.format_for(x, w), plan)
    return Schedules(most, False, cpu_streams.format_for(x, w), plan)


@tz.function
def allocate_few(x: Matrix, w: Matrix, count: Any, schedules: Schedules) -> Any:
    if schedules.has_limbs:
        return cpu_limbs.allocate_terms(w, count, schedules.few)
    return allocate_tokens(x, count, schedules.few)


@tz.function
def _multiply_few(x: Matrix, w: Matrix, output: Output, staged: Any, schedules: Schedules) -> None:
    if schedules.has_limbs:
        cpu_limbs.multiply(x, w, output, staged, schedules.few)
    else:
        cpu_streams.multiply(x, w, output, staged, schedules.few, schedules.most)


@tz.function
def multiply(x: Matrix, w: Matrix, output: Output, fast: bool, variation: Any = None) -> None:
    if w.may_be_column_major() and w.data.layout.stride[0] == 1:
        _multiply(x, w.as_column_major(), output, fast, variation)
    else:
        _multiply(x, w, output, fast, variation)


@tz.function
def _multiply(x: Matrix, w: Matrix, output: Output, fast: bool, variation: Any) -> None:
    schedules = schedules_for(x, w, fast)
    if variation is not None:
        schedules = variation.of(schedules)
    if schedules.most and x.rows <= schedules.most:
        _multiply_few(x, w, output, allocate_few(x, w, x.rows, schedules), schedules)
    else:
        cpu_panels.multiply(x, w, output, schedules.many)
