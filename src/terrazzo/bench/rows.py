"""The benchmarks of `rms_norm` and `silu_mul` on bf16 matrices, alone and with FP8 quantisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from terrazzo import ops
from terrazzo.bench import operands
from terrazzo.bench.accuracy import SAMPLED_ROWS, Array, dequantized_rows, sample
from terrazzo.bench.packages import from_torch, load, to_torch
from terrazzo.bench.quantize import streaming_goal
from terrazzo.bench.rotation import Rotation, aligned_copy
from terrazzo.bench.suite import Contender, Entry, Shape, Suite, Trial, Unavailable
from terrazzo.formats import get_scheme
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization import reference as quantization
from terrazzo.ops.rowwise.activations import reference as activations
from terrazzo.ops.rowwise.norms import reference as norms

SCHEME, BLOCK = "fp8-group128", (1, 128)
# Half a unit in the last place of bf16, twice over, since eager silu_mul rounds twice.
TOLERANCE = 2**-7


@dataclass(frozen=True)
class RowsProblem:
    """`shared` is the norm's weight, which stays in cache."""

    streamed: Sequence[Array]
    shared: Sequence[Array]
    reference: Callable[..., Array]
    scheme: str | None

    def entry(self, setup: str, convert: Callable[[Array], Any], call: Callable[..., Any]) -> Entry:
        read, shared = sum(each.nbytes for each in self.streamed), [convert(each) for each in self.shared]
        inputs = Rotation(lambda: [convert(aligned_copy(each)) for each in self.streamed], lambda copy: read)
        sampled = sample(len(self.streamed[0]), SAMPLED_ROWS)
        expected = self.reference(*(each[sampled] for each in self.streamed), *self.shared)
        if self.scheme is not None:
            scheme = get_scheme(self.scheme)
            expected = quantization.dequantize(*quantization.quantize(expected, scheme), scheme)

        def error(result: Any) -> float:
            if self.scheme is None:
                values = result if isinstance(result, np.ndarray) else from_torch(result)
                return relative_row_error(values[sampled], expected)
            values = dequantized_rows(result.data, result.scale, BLOCK)(sampled)
            return relative_row_error(values, expected)

        written = self.streamed[0].nbytes if self.scheme is None else self.streamed[0].size
        trial = Trial(None, lambda: call(*inputs.next(), *shared), error, read + written, flops=0)
        return Entry(setup, [trial], inputs.copies, inputs.out_of_cache)


def _suite(
    name: str, matrices: int, reference: Callable[..., Array], eager: Callable[..., Any]
) -> Suite[RowsProblem]:
    def problems(shape: Shape, batches: Sequence[int]) -> dict[str, RowsProblem]:
        rows, columns = shape
        streamed = np.split(operands.activations(matrices * rows, columns), matrices)
        shared = [operands.activations(1, columns)[0]] if matrices == 1 else []
        return {
            f"{rows}x{columns} to {scheme or 'bf16'}": RowsProblem(streamed, shared, reference, scheme)
            for scheme in (None, SCHEME)
        }

    def ours(problem: RowsProblem, threads: int) -> Entry:
        return problem.entry(
            "bf16 NumPy matrices", np.asarray, partial(getattr(ops, name), scheme=problem.scheme)
        )

    def torch(problem: RowsProblem, threads: int) -> Entry:
        if problem.scheme is not None:
            raise Unavailable("it has no fused quantisation")
        return problem.entry("eager, in bf16", to_torch, partial(eager, load("torch").nn.functional))

    contenders = [
        Contender("terrazzo", ours, TOLERANCE),
        Contender("torch", torch, TOLERANCE, package="torch"),
    ]
    return Suite(name, ("N", "K"), [(7168, 2048)], problems, contenders, streaming_goal)


ROW_SUITES = {
    suite.name: suite
    for suite in (
        _suite(
            "rms_norm", 1, norms.rms_norm, lambda nn, x, weight: nn.rms_norm(x, weight.shape, weight, 1e-6)
        ),
        _suite("silu_mul", 2, activations.silu_mul, lambda nn, gate, up: nn.silu(gate).mul_(up)),
    )
}
