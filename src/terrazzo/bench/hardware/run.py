"""Checks and times one case. Results are plain data for a report, with times in seconds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch

import terrazzo as tz
from terrazzo.bench.hardware.cases import Case
from terrazzo.bench.hardware.problem import Call, Problem
from terrazzo.bench.hardware.timer import race
from terrazzo.bench.operands import Array
from terrazzo.bench.packages import Unavailable, from_torch
from terrazzo.bench.report import OURS
from terrazzo.bench.timing import ROUNDS
from terrazzo.host.tensors import torch_library
from terrazzo.runtime.gpus.gpu import gpu_at

CONTENDERS = (OURS, "torch", "triton")
# Peers round weights and intermediates to 16 bits, or accumulate FP8 products with fewer bits.
PEER_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Rig:
    """Where and how cases run. The defaults are for a real GPU; a rehearsal on mock drivers changes them."""

    device: str = "cuda"  # of the operands and the peers
    half: torch.dtype = torch.bfloat16
    to_gpu: Callable[[torch.Tensor], torch.Tensor] = torch.clone  # a copy of an operand, for Terrazzo
    flush_bytes: int = 512 << 20  # ten times an H100's L2, and twice an MI300's Infinity Cache
    rounds: int = ROUNDS

    def problem(self, case: Case) -> Problem:
        torch.manual_seed(0)
        with torch.device(self.device):
            return case.make(self.half, *case.shape)

    def prepare(self, problem: Problem, contender: str) -> Call:
        """Give a contender its own copy of the operands, since some write to them."""
        if contender not in problem.contenders:
            raise Unavailable(f"no {contender} kernel is written for this operator")
        copy = self.to_gpu if contender == OURS else torch.clone
        return problem.contenders[contender](*map(copy, problem.operands))


def _arrays(tensors: Any) -> list[Array]:
    return [from_torch(each.cpu()) for each in (tensors if isinstance(tensors, tuple) else (tensors,))]


def check_case(rig: Rig, case: Case, contender: str) -> dict[str, Any]:
    """Compile a contender and judge its result twice, since a repeated call takes a shorter path."""
    problem, results, seconds = rig.problem(case), [], []
    for _ in range(2):
        start = time.perf_counter()
        try:
            result = rig.prepare(problem, contender)()
        except Unavailable as reason:
            return {"outcome": "skipped", "reason": str(reason)}
        results.append(_arrays(result))
        tz.synchronize()  # raises what a kernel has reported
        seconds.append(time.perf_counter() - start)
    judge = problem.judge(*_arrays(tuple(problem.operands)))
    error = float(np.max([judge(*result) for result in results]))
    tolerance = problem.tolerance if contender == OURS else PEER_TOLERANCE
    verdict = {"outcome": "passed"}
    if not error <= tolerance:
        verdict = {
            "outcome": "wrong",
            "reason": f"the error is {error:.3g}; it should be at most {tolerance}",
        }
    return {**verdict, "error": error if np.isfinite(error) else None, "first_call": seconds[0]}


def time_case(rig: Rig, case: Case, contenders: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return each contender's figures."""
    problem = rig.problem(case)
    calls = {name: rig.prepare(problem, name) for name in contenders}
    # Reading leaves L2 clean. A flush that wrote would charge its write-backs to the timed call.
    flush = torch.ones(rig.flush_bytes // 4, device=rig.device).sum
    signature, _ = torch_library().read(rig.to_gpu(torch.ones(1, device=rig.device)), "an operand")
    assert signature.device is not None
    samples = race(gpu_at(signature.device), calls, flush, rig.rounds)
    tz.synchronize()
    medians = {name: median(each.gpu) for name, each in samples.items()}
    return {
        name: {
            "median": medians[name],
            "best": min(each.gpu),
            "calls": len(each.gpu),
            "bytes_per_second": problem.nbytes / medians[name],
            "flops_per_second": problem.flops / medians[name],
            "host_median": median(each.host),
            "host_bound": each.is_host_bound,
        }
        for name, each in samples.items()
    }
