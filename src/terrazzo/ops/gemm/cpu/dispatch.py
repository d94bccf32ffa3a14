"""Choose a CPU schedule: a GEMV for small M, which is bound by memory, or else the blocked GEMM."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.cpu import blocked, gemv, gemv_int4
from terrazzo.ops.gemm.cpu.gemv_int4 import DigitFormat
from terrazzo.ops.gemm.cpu.pack_a import PackFormat
from terrazzo.ops.gemm.operands import Epilogue, Matrix

# Up to this M, a pass of byte products for each row of x beats decoding w to float32 once.
_MAX_INT4_GEMV_M = 8


class Plan(NamedTuple):
    """The compile-time choices for two operand formats. The type of `gemv` says which GEMV takes small M."""

    max_gemv_m: int
    gemv: PackFormat | DigitFormat
    blocked: blocked.BlockedPlan

    @tz.function
    def takes_gemv(self, M: tz.Index) -> bool:
        return self.max_gemv_m > 0 and M <= self.max_gemv_m


class CpuOverride(NamedTuple):
    """An autotuning candidate: the largest M that takes a GEMV. The float GEMV's own limit still holds."""

    max_gemv_m: int

    @tz.function
    def apply(self, plan: Plan) -> Plan:
        is_int4 = isinstance(plan.gemv, DigitFormat)
        return Plan(self.max_gemv_m if is_int4 else min(self.max_gemv_m, plan.max_gemv_m), *plan[1:])


@tz.function
def plan_for(x: Matrix, w: Matrix, fast: bool = False) -> Plan:
    plan = blocked.plan_for(x, w, fast)
    # A tile unit such as AMX finishes a whole tile sooner than vectors finish three rows.
    max_m = 2 if plan.atom.shape[0] > 1 else gemv.max_m(w, plan.atom.operand_dtype)
    max_m = 0 if w.has_narrow_groups() else max_m
    if gemv_int4.supports(w):
        max_m = _MAX_INT4_GEMV_M if plan.atom.operand_dtype is tz.float32 else max_m
        return Plan(max_m, gemv_int4.format_for(x, w), plan)
    return Plan(max_m, gemv.format_for(x, w), plan)


@tz.function
def gemm(x: Matrix, w: Matrix, epilogue: Epilogue, fast: bool, override: CpuOverride | None = None) -> None:
    """Launch `x @ w.T`. `fast` lets the blocked GEMM round both operands to int16."""
    if w.may_be_column_major() and w.data.layout.stride[0] == 1:
        _gemm(x, w.as_column_major(), epilogue, fast, override)
    else:
        _gemm(x, w, epilogue, fast, override)


@tz.function
def _gemm(x: Matrix, w: Matrix, epilogue: Epilogue, fast: bool, override: CpuOverride | None) -> None:
    plan = plan_for(x, w, fast) if override is None else override.apply(plan_for(x, w, fast))
    if plan.takes_gemv(x.rows):
        if isinstance(plan.gemv, DigitFormat):
            gemv_int4.gemv(x, w, epilogue, plan.gemv)
        else:
            gemv.gemv(x, w, epilogue, plan.gemv, plan.max_gemv_m)
    else:
        blocked.gemm(x, w, epilogue, plan.blocked)
