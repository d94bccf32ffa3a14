"""Checks one case, and times it with the GPU's own events, a cold L2 and none of the host's time.

Results are plain data for a report, with times in seconds.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import torch

import terrazzo as tz
from terrazzo.bench.hardware.cases import Case
from terrazzo.bench.hardware.problem import Call, Problem
from terrazzo.bench.operands import Array
from terrazzo.bench.packages import Unavailable, to_numpy
from terrazzo.bench.report import OURS
from terrazzo.bench.timing import ROUNDS, collector_paused
from terrazzo.host.tensors import torch_library
from terrazzo.runtime.gpus.gpu import Gpu, gpu_at
from terrazzo.runtime.gpus.streams import GpuEvent

CALLS_PER_TURN = 6
_SECONDS_PER_TURN = 0.1  # a slow contender gets fewer calls
_MOST_FLUSHES = 64
CONTENDERS = (OURS, "torch", "triton")
# Peers round weights and intermediates to 16 bits, or accumulate FP8 products with fewer bits.
PEER_TOLERANCE = 3e-2


@dataclass
class Samples:
    """One contender's times, and the number of L2 flushes that hides the host's share of its call."""

    gpu: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)  # until the call has returned
    flushes: int = 2
    # The GPU reached a call before the host had queued all of it, so its time includes the host's.
    is_host_bound: bool = False


def _sample(gpu: Gpu, call: Callable[[], object], flush: Callable[[], object], samples: Samples) -> None:
    """Time one call, queued behind enough flushes that the GPU never waits for the host inside it."""
    stream = gpu.library_stream()
    while True:
        for _ in range(samples.flushes):
            flush()
        start = GpuEvent(gpu, stream, is_timed=True)
        began = time.perf_counter()
        call()
        returned = time.perf_counter()
        end = GpuEvent(gpu, stream, is_timed=True)
        was_late = start.has_happened()
        gpu.synchronize()
        if not was_late or samples.flushes >= _MOST_FLUSHES:
            break
        samples.flushes *= 2
    samples.gpu.append(start.milliseconds_until(end) / 1e3)
    samples.host.append(returned - began)
    samples.is_host_bound |= was_late


def race(
    gpu: Gpu, calls: Mapping[str, Callable[[], object]], flush: Callable[[], object], rounds: int = ROUNDS
) -> dict[str, Samples]:
    """Time the calls in interleaved rounds. `flush` queues work that evicts all of L2."""
    samples = {name: Samples() for name in calls}
    for call in (flush, *calls.values()):  # loads the kernels
        call()
    gpu.synchronize()
    with collector_paused():
        for _ in range(rounds):
            for name, call in calls.items():
                deadline = time.perf_counter() + _SECONDS_PER_TURN
                for _ in range(CALLS_PER_TURN):
                    _sample(gpu, call, flush, samples[name])
                    if time.perf_counter() > deadline:
                        break
    return samples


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
    return [to_numpy(each.cpu()) for each in (tensors if isinstance(tensors, tuple) else (tensors,))]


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
            **({"goal": problem.goal} if name == "torch" and problem.goal else {}),
            **({"flops_goal": problem.flops_goal} if name == "terrazzo" and problem.flops_goal else {}),
        }
        for name, each in samples.items()
    }
