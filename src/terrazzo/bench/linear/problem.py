"""The operands that all contenders start from, and how a contender's version of them becomes trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.accuracy import Array, Rows, decode_e4m3, dequantized_rows, product_error
from terrazzo.bench.operands import BLOCK
from terrazzo.bench.rotation import Rotation
from terrazzo.bench.suite import Entry, Shape, Trial
from terrazzo.ops import quantize

SCHEME = "fp8-block128"


@dataclass(frozen=True)
class Activations:
    """One contender's form of x."""

    operand: Any
    rows: Rows


@dataclass(frozen=True)
class LinearProblem:
    codes: Array
    scale: Array
    activations: dict[int, Array]  # bf16, by M

    @cached_property
    def dense(self) -> Array:
        """The weights in f32."""
        rows = dequantized_rows(self.codes, self.scale, (BLOCK, BLOCK), np.float32)
        return rows(np.arange(len(self.codes)))

    @cached_property
    def row_scale(self) -> Array:
        """[N, 1], for the peers that take no block scales."""
        return np.repeat(self.scale[:, :1], BLOCK, axis=0)[: len(self.codes)]

    def block_scaled_rows(self) -> Rows:
        return dequantized_rows(self.codes, self.scale, (BLOCK, BLOCK))

    def row_scaled_rows(self) -> Rows:
        return lambda rows: decode_e4m3(self.codes[rows]) * self.row_scale[rows].astype(np.float64)

    def entry(
        self,
        setup: str,
        *,
        weights: Rotation[Any],
        weight_rows: Rows,
        convert: Callable[[Array], Activations],
        multiply: Callable[[Any, Any], Any],
        to_array: Callable[[Any], Array] = np.asarray,
        smallest_batch: int = 1,
    ) -> Entry:
        """Only `multiply(x, weight)` is timed; `convert` and `to_array` run outside."""
        n, k = self.codes.shape
        next_weight = weights.next

        def trial(m: int, x: Activations) -> Trial:
            operand = x.operand
            return Trial(
                m,
                call=lambda: multiply(operand, next_weight()),
                error=lambda result: product_error(to_array(result), x.rows, weight_rows, (m, n)),
                nbytes=weights.nbytes,
                flops=2 * m * n * k,
            )

        trials = [trial(m, convert(x)) for m, x in self.activations.items() if m >= smallest_batch]
        return Entry(setup, trials, weights.copies, weights.out_of_cache)


def problems(shape: Shape, batches: Sequence[int]) -> dict[str, LinearProblem]:
    n, k = shape
    weight = quantize(operands.weights(n, k), SCHEME)
    activations = {m: operands.activations(m, k) for m in batches}
    return {f"{n}x{k}": LinearProblem(np.asarray(weight.data), np.asarray(weight.scale), activations)}
