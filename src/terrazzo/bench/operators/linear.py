"""The benchmarks of `linear`: with block-scaled FP8 weights, and with int8 and 4-bit ones."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import FP8_BLOCK, FP8_GROUP, rows_of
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
from terrazzo.bench.operators.linear_peers import FOUR_BIT_PEERS, FP8_PEERS, INT8_PEERS, LinearProblem, cast
from terrazzo.bench.operators.probes import probe_goals
from terrazzo.bench.report import OURS, Goal
from terrazzo.formats import SCHEMES, Scheme
from terrazzo.ops import QuantizedTensor, linear, quantize

__all__ = ["SCHEME_SUITES"]

BF16_OUTPUT_ERROR = 4e-3
FAST_ERROR = 2e-3
SMALLEST_FAST_BATCH = 64  # below this the time goes to reading and decoding weights, not to arithmetic

BANDWIDTH_SHARE, FOUR_BIT_BANDWIDTH_SHARE = 0.75, 0.55
NOISE_ALLOWANCE = 1.05

TORCH_F32 = ("torch-f32", "torch-f32-packed")
TORCH_FLOAT = (*TORCH_F32, "torch-bf16", "torch-bf16-packed")
IN_FP8 = ("openvino-fp8", "numkong-fp8", "torch-fp8")

SPEEDUPS = (
    Speedup("M = 1", [1], "terrazzo", 3, TORCH_F32, "torch f32"),
    Speedup("M = 2 to 16", range(2, 17), "terrazzo", 1.5, TORCH_FLOAT, "torch f32 and bf16"),
    Speedup("M = 512, exact", [512], "terrazzo", 0.95, TORCH_FLOAT, "torch f32 and bf16"),
    Speedup("M = 512, fast", [512], "terrazzo-fast", 1.2, TORCH_F32, "torch f32"),
    Speedup("Every M", None, "terrazzo", 1, IN_FP8, "FP8 peers"),
)
_INT8_SPEEDUPS = [
    Speedup(f"M = {m}", [m], "terrazzo", 1.1, ["numkong-int8"], "numkong") for m in (1, 16, 512)
]
_FOUR_BIT_SPEEDUPS = [
    Speedup("M = 1", [1], "terrazzo", 1.2, ["onnxruntime-f32"], "onnxruntime in f32"),
    Speedup(
        "M = 1, to rounded activations", [1], "terrazzo", 1.2, ["onnxruntime-int8"], "onnxruntime in int8"
    ),
]

_FLOATS = {"bf16": ml_dtypes.bfloat16, "f32": np.float32}


def _problems(
    scheme: Scheme, judged: Sequence[int], shape: Shape, batches: Sequence[int]
) -> dict[str, LinearProblem]:
    """Make a problem with the `judged` among `batches`, or else all. An odd K has no 4-bit form."""
    n, k = shape
    if k % scheme.codes_per_byte:
        return {}
    activations = {m: operands.activations(m, k) for m in [m for m in batches if m in judged] or batches}
    label = f"{n}x{k}" if scheme is FP8_BLOCK else f"{n}x{k} {scheme}"
    return {label: LinearProblem(quantize(operands.weights(n, k), scheme), activations)}


def _terrazzo(
    problem: LinearProblem, threads: int, *, x: str = "bf16", packed: bool = True, fast: bool = False
) -> Entry:
    """Set up `linear`. `x` is the activations' format: one of `_FLOATS`, or a scheme."""
    weight = problem.weight

    def copy_weight() -> QuantizedTensor:
        copy = QuantizedTensor(aligned_copy(weight.data), weight.scale.copy(), weight.scheme)
        return copy.packed() if packed else copy

    x_form = f"{x} activations" if x in _FLOATS else f"{x} activations quantised beforehand"
    weight_form = f"{weight.scheme} weights {'packed' if packed else 'as a checkpoint holds them'}"
    output = x if x in _FLOATS else "bf16"
    return problem.entry(
        f"{x_form}, {weight_form}, {output} output" + (', precision="fast"' if fast else ""),
        # What packing adds is not counted, so that it cannot raise our share of the bandwidth.
        weights=Rotation(copy_weight, lambda copy: weight.nbytes),
        weight_rows=rows_of(weight),
        convert=partial(cast, dtype=_FLOATS[x]) if x in _FLOATS else partial(quantize, scheme=x),
        multiply=partial(linear, precision="fast") if fast else linear,
        smallest_batch=SMALLEST_FAST_BATCH if fast else 1,
    )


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


LINEAR = Benchmark(
    name="linear",
    dimensions=("N", "K"),
    shapes=[(7168, 2048), (4096, 7168)],
    problems=partial(_problems, FP8_BLOCK, ()),
    contenders=[
        Contender(OURS, _terrazzo, BF16_OUTPUT_ERROR),
        Contender("terrazzo-fast", partial(_terrazzo, fast=True), BF16_OUTPUT_ERROR + FAST_ERROR),
        Contender("terrazzo-unpacked", partial(_terrazzo, packed=False), BF16_OUTPUT_ERROR),
        Contender("terrazzo-a8w8", partial(_terrazzo, x=FP8_GROUP.name), BF16_OUTPUT_ERROR),
        *FP8_PEERS,
    ],
    goals=linear_goals,
    probes=probe_goals,
)
_INT8 = Benchmark(
    name="linear-int8",
    dimensions=("N", "K"),
    shapes=[(7168, 2048)],
    problems=partial(_problems, SCHEMES["int8-row"], [1, 16, 512]),
    contenders=[Contender(OURS, partial(_terrazzo, x="int8-row"), BF16_OUTPUT_ERROR), *INT8_PEERS],
    goals=partial(speed_goals, speedups=_INT8_SPEEDUPS),
)
_INT4 = Benchmark(
    name="linear-int4",
    dimensions=("N", "K"),
    shapes=[(7168, 2048)],
    problems=partial(_problems, SCHEMES["int4-group128"], [1]),
    contenders=[
        Contender(OURS, _terrazzo, BF16_OUTPUT_ERROR),
        Contender("terrazzo-f32", partial(_terrazzo, x="f32"), 1e-5),
        *FOUR_BIT_PEERS,
    ],
    goals=partial(speed_goals, speedups=_FOUR_BIT_SPEEDUPS, gemv_bandwidth=FOUR_BIT_BANDWIDTH_SHARE),
)
_MXFP4 = replace(_INT4, name="linear-mxfp4", problems=partial(_problems, SCHEMES["mxfp4"], [1]))
SCHEME_SUITES = {each.name: each for each in (_INT8, _INT4, _MXFP4)}
