"""Tunes `linear`, under TERRAZZO_AUTOTUNE=operators. The shipped choice is the reference, and wins ties."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from terrazzo.ops.arguments import Operand
from terrazzo.ops.gemm.gpu.configs import CONFIGS
from terrazzo.ops.gemm.variations import CpuVariation, GpuVariation
from terrazzo.runtime.jit.compile_key import Constant
from terrazzo.runtime.jit.dependencies import still_hold
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.runtime.tuning.choices import Choice, bucketed, choose
from terrazzo.runtime.tuning.records import Candidate
from terrazzo.runtime.tuning.search import Call, Problem

# With more tokens than this, a CPU has nothing to choose.
_CPU_TOKENS = 32
# `precision="fast"` rounds operands in one schedule and not in the other.
_FAST_TOLERANCE = 1e-2

_chosen: dict[Hashable, Choice] = {}


def variations(target: str, tokens: int) -> list[Any]:
    if (target, 1, 1, 1) not in CONFIGS:
        return [CpuVariation(0), CpuVariation(_CPU_TOKENS)] if tokens <= _CPU_TOKENS else []
    found = []
    shipped: Sequence[Any] = CONFIGS[target, 1, 1, 1]
    for tile, config in enumerate(shipped):
        found += [GpuVariation(tile), GpuVariation(tile, more_stages=1)]
        found += [GpuVariation(tile, splitting=each) for each in (0, 2) if config.workgroups]
    return found


def tuned(
    compiled: Callable[..., Specialization], slots: Sequence[Any], out: Any, x: Operand, w: Operand
) -> Specialization:
    """The fastest program for calls like this one. `compiled` takes a variation, or nothing."""
    shipped, place, tokens = compiled(), x.form.data.place, x.slots[1]
    options = variations(shipped.target.name, tokens)
    if not options or not tokens * w.shape[0] or (place is not None and not hasattr(out, "data_ptr")):
        return shipped
    key = bucketed((tokens, f"N={w.shape[0]}", f"K={w.shape[1]}"))

    def prepare(candidate: Candidate) -> Call:
        variation = candidate["configs"]
        return Call(shipped if variation is None else compiled(variation), slots)

    known = _chosen.get((shipped, key))
    if known is None or not still_hold(known.guards):
        candidates = [{"configs": each} for each in (None, *options)]
        tolerance = _FAST_TOLERANCE if shipped.request.kinds["fast"] == Constant(True) else None
        problem = Problem("linear", candidates, prepare, {"out": out}, tolerance=tolerance)
        known = _chosen[shipped, key] = choose(problem, shipped.request, place, key)
    return prepare(known.candidate).code
