"""The benchmark of `quantize`: a bf16 matrix to block-scaled FP8."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.accuracy import SAMPLED_ROWS, Array, dequantized_rows, sample
from terrazzo.bench.packages import from_torch, load, to_torch
from terrazzo.bench.rotation import Rotation, aligned_copy
from terrazzo.bench.suite import Contender, Entry, Shape, Suite, Trial
from terrazzo.ops import quantize
from terrazzo.ops.gemm.reference import relative_row_error

BLOCKS = {"fp8-block128": (128, 128), "fp8-group128": (1, 128)}
E4M3_MAX = 448.0
E4M3_ROUNDING = 2**-4  # half a unit in the last of three mantissa bits


@dataclass(frozen=True)
class QuantizeProblem:
    matrix: Array
    scheme: str

    @property
    def block(self) -> tuple[int, int]:
        return BLOCKS[self.scheme]

    def in_whole_blocks(self) -> Array:
        """The matrix padded with zeros, as [block row, row, block column, column]."""
        height, width = self.block
        rows, columns = self.matrix.shape
        padded = np.pad(self.matrix, [(0, -rows % height), (0, -columns % width)])
        return padded.reshape(-1, height, padded.shape[1] // width, width)

    def entry(
        self,
        setup: str,
        make_input: Callable[[], Any],
        call: Callable[[Any], Any],
        codes_and_scale: Callable[[Any], Sequence[Array]],
    ) -> Entry:
        inputs = Rotation(make_input, lambda copy: self.matrix.nbytes)
        rows, columns = self.matrix.shape
        sampled = sample(rows, SAMPLED_ROWS)

        def error(result: Any) -> float:
            codes, scale = codes_and_scale(result)
            restored = dequantized_rows(codes, scale, self.block)(sampled)[:, :columns]
            return relative_row_error(restored, self.matrix[sampled].astype(np.float64))

        nbytes = self.matrix.nbytes + self.matrix.size
        trial = Trial(None, lambda: call(inputs.next()), error, nbytes, flops=0)
        return Entry(setup, [trial], inputs.copies, inputs.out_of_cache)


def _problems(shape: Shape, batches: Sequence[int]) -> dict[str, QuantizeProblem]:
    rows, columns = shape
    matrix = operands.weights(rows, columns)
    return {f"{rows}x{columns} {scheme}": QuantizeProblem(matrix, scheme) for scheme in BLOCKS}


def _terrazzo(problem: QuantizeProblem, threads: int) -> Entry:
    return problem.entry(
        "quantize() of a bf16 NumPy matrix",
        lambda: aligned_copy(problem.matrix),
        lambda matrix: quantize(matrix, problem.scheme),
        lambda result: (result.data, result.scale),
    )


def _torch(problem: QuantizeProblem, threads: int) -> Entry:
    torch, blocks = load("torch"), problem.in_whole_blocks()

    def call(matrix: Any) -> tuple[Any, Any]:
        values = matrix.float()
        largest = torch.maximum(values.amax((1, 3), keepdim=True), -values.amin((1, 3), keepdim=True))
        scale = largest.clamp_(min=1e-30) / E4M3_MAX
        return values.div_(scale).to(torch.float8_e4m3fn), scale

    return problem.entry(
        "eager amax, divide in place and cast; padded to whole blocks beforehand",
        lambda: to_torch(aligned_copy(blocks)),
        call,
        lambda result: [_as_matrix(from_torch(part)) for part in result],
    )


def _numpy(problem: QuantizeProblem, threads: int) -> Entry:
    blocks = problem.in_whole_blocks()

    def call(matrix: Array) -> tuple[Array, Array]:
        values = matrix.astype(np.float32)
        largest = np.maximum(values.max((1, 3), keepdims=True), -values.min((1, 3), keepdims=True))
        scale = np.maximum(largest, 1e-30) / E4M3_MAX
        values /= scale
        return values.astype(ml_dtypes.float8_e4m3fn), scale

    return problem.entry(
        "max, divide in place and ml_dtypes' cast, which use one thread; padded to whole blocks beforehand",
        lambda: aligned_copy(blocks),
        call,
        lambda result: [_as_matrix(part) for part in result],
    )


def _as_matrix(blocks: Array) -> Array:
    return blocks.reshape(blocks.shape[0] * blocks.shape[1], -1)


QUANTIZE = Suite(
    name="quantize",
    dimensions=("N", "K"),
    shapes=[(7168, 2048)],
    problems=_problems,
    contenders=[
        Contender("terrazzo", _terrazzo, E4M3_ROUNDING),
        Contender("torch", _torch, E4M3_ROUNDING, package="torch"),
        Contender("numpy", _numpy, E4M3_ROUNDING, package="numpy"),
    ],
)
