"""The benchmark of `linear`: bf16 activations times block-scaled FP8 weights."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import BLOCK, Array, dequantized_rows
from terrazzo.bench.operators.benchmark import (
    Benchmark,
    Contender,
    Entry,
    Measurement,
    Shape,
    Speedup,
    failed_if_wrong,
    speed_goals,
)
from terrazzo.bench.operators.linear_peers import PEERS, Activations, LinearProblem
from terrazzo.bench.operators.probes import probe_goals
from terrazzo.bench.report import OURS, Goal
from terrazzo.ops import QuantizedTensor, linear, quantize

SCHEME = "fp8-block128"
BF16_OUTPUT_ERROR = 4e-3
FAST_ERROR = 2e-3
SMALLEST_FAST_BATCH = 64  # below this the time goes to reading and decoding weights, not to arithmetic

BANDWIDTH_SHARE = 0.75
NOISE_ALLOWANCE = 1.05

TORCH_F32 = ("torch-f32", "torch-f32-packed")
TORCH_FLOAT = (*TORCH_F32, "torch-bf16", "torch-bf16-packed")
FP8_PEERS = ("openvino-fp8", "numkong-fp8", "torch-fp8")

SPEEDUPS = (
    Speedup("M = 1", [1], "terrazzo", 3, TORCH_F32, "torch f32"),
    Speedup("M = 2 to 16", range(2, 17), "terrazzo", 1.5, TORCH_FLOAT, "torch f32 and bf16"),
    Speedup("M = 512, exact", [512], "terrazzo", 0.95, TORCH_FLOAT, "torch f32 and bf16"),
    Speedup("M = 512, fast", [512], "terrazzo-fast", 1.2, TORCH_F32, "torch f32"),
    Speedup("Every M", None, "terrazzo", 1, FP8_PEERS, "FP8 peers"),
)


def _problems(shape: Shape, batches: Sequence[int]) -> dict[str, LinearProblem]:
    n, k = shape
    weight = quantize(operands.weights(n, k), SCHEME)
    activations = {m: operands.activations(m, k) for m in batches}
    return {f"{n}x{k}": LinearProblem(np.asarray(weight.data), np.asarray(weight.scale), activations)}


def _prepare(
    problem: LinearProblem, threads: int, *, packed: bool = True, fast: bool = False, a8w8: bool = False
) -> Entry:
    def make_weight() -> Any:
        weight = QuantizedTensor(aligned_copy(problem.codes), problem.scale.copy(), SCHEME)
        return weight.packed() if packed else weight

    # What packing adds is not counted, so that it cannot raise our share of the bandwidth.
    nbytes = problem.codes.nbytes + problem.scale.nbytes
    x_form = "fp8-group128 activations quantised beforehand" if a8w8 else "bf16 activations"
    weight_form = "packed" if packed else "as a checkpoint holds them"
    return problem.entry(
        f"{x_form}, {SCHEME} weights {weight_form}, bf16 output" + (', precision="fast"' if fast else ""),
        weights=Rotation(make_weight, lambda weight: nbytes),
        weight_rows=problem.block_scaled_rows(),
        convert=_quantized if a8w8 else lambda x: Activations(aligned_copy(x), x.__getitem__),
        multiply=partial(linear, precision="fast") if fast else linear,
        smallest_batch=SMALLEST_FAST_BATCH if fast else 1,
    )


def _quantized(x: Array) -> Activations:
    quantized = quantize(x, "fp8-group128")
    codes, scale = np.asarray(quantized.data), np.asarray(quantized.scale)
    return Activations(quantized, dequantized_rows(codes, scale, (1, BLOCK)))


def linear_goals(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    """Judge one shape at one thread count. Goals for batch sizes that did not run are left out."""
    yield from speed_goals(measurements, SPEEDUPS, BANDWIDTH_SHARE)
    exact = {one.m: one for one in measurements if one.contender == OURS and one.m}
    if len(exact) > 1:
        in_order = [exact[m] for m in sorted(exact)]
        yield failed_if_wrong(_judge_order(in_order), in_order)


def _judge_order(in_order: Sequence[Measurement]) -> Goal:
    pairs = itertools.combinations(in_order, 2)
    smaller, larger = max(pairs, key=lambda pair: pair[0].median / pair[1].median)
    ratio = smaller.median / larger.median
    return Goal(
        "No M slower than a larger M",
        smaller.case,
        f"at most {NOISE_ALLOWANCE}x, for noise",
        ratio,
        f"M = {smaller.m} takes {ratio:.2f}x M = {larger.m}",
        ratio <= NOISE_ALLOWANCE,
    )


_CONTENDERS: list[Contender[LinearProblem]] = [
    Contender("terrazzo", _prepare, BF16_OUTPUT_ERROR),
    Contender("terrazzo-fast", partial(_prepare, fast=True), BF16_OUTPUT_ERROR + FAST_ERROR),
    Contender("terrazzo-unpacked", partial(_prepare, packed=False), BF16_OUTPUT_ERROR),
    Contender("terrazzo-a8w8", partial(_prepare, a8w8=True), BF16_OUTPUT_ERROR),
]


LINEAR = Benchmark(
    name="linear",
    dimensions=("N", "K"),
    shapes=[(7168, 2048), (4096, 7168)],
    problems=_problems,
    contenders=[*_CONTENDERS, *PEERS],
    goals=linear_goals,
    probes=probe_goals,
)
