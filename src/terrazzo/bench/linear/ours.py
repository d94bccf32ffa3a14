"""Terrazzo's contenders."""

from functools import partial
from typing import Any

import numpy as np

from terrazzo.bench.accuracy import Array, dequantized_rows
from terrazzo.bench.linear.problem import SCHEME, Activations, LinearProblem
from terrazzo.bench.operands import BLOCK
from terrazzo.bench.rotation import Rotation, aligned_copy
from terrazzo.bench.suite import Contender, Entry
from terrazzo.ops import QuantizedTensor, linear, quantize

BF16_OUTPUT_ERROR = 4e-3
FAST_ERROR = 2e-3
SMALLEST_FAST_BATCH = 64  # below this the time goes to reading and decoding weights, not to arithmetic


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


OURS: list[Contender[LinearProblem]] = [
    Contender("terrazzo", _prepare, BF16_OUTPUT_ERROR),
    Contender("terrazzo-fast", partial(_prepare, fast=True), BF16_OUTPUT_ERROR + FAST_ERROR),
    Contender("terrazzo-unpacked", partial(_prepare, packed=False), BF16_OUTPUT_ERROR),
    Contender("terrazzo-a8w8", partial(_prepare, a8w8=True), BF16_OUTPUT_ERROR),
]
