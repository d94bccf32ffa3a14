"""The benchmark of `quantize`: a bf16 matrix to each scheme."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.accuracy import SAMPLED_ROWS, Array, sample
from terrazzo.bench.packages import from_torch, load, to_torch
from terrazzo.bench.report import Goal, Measurement, case_name
from terrazzo.bench.rotation import Rotation, aligned_copy
from terrazzo.bench.suite import Contender, Entry, Shape, Suite, Trial, Unavailable
from terrazzo.formats import SCHEMES
from terrazzo.ops import quantize
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization import reference

BANDWIDTH_SHARE = 0.7
PEER_SCHEMES = ("fp8-block128", "fp8-group128")
E4M3_MAX = 448.0
# From the reference's quantised values. It allows for the few codes that a reciprocal rounds the other way.
TOLERANCE = 2**-6


@dataclass(frozen=True)
class QuantizeProblem:
    matrix: Array
    scheme: str

    @cached_property
    def expected(self) -> tuple[Array, Array]:
        return reference.quantize(self.matrix, SCHEMES[self.scheme])

    def in_whole_blocks(self) -> Array:
        """The matrix padded with zeros, as [block row, row, block column, column]."""
        height, width = SCHEMES[self.scheme].block
        if self.scheme not in PEER_SCHEMES or height is None or width is None:
            raise Unavailable(f"it is run only for {' and '.join(PEER_SCHEMES)}")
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
        (rows, columns), scheme = self.matrix.shape, SCHEMES[self.scheme]
        sampled = sample(rows, SAMPLED_ROWS)

        def restored(codes: Array, scale: Array) -> Array:
            own_scales = scale[sampled // (scheme.block[0] or rows)]
            by_row = replace(scheme, block=(1, scheme.block[1]))
            return reference.dequantize(codes[sampled], own_scales, by_row)[:, :columns]

        def error(result: Any) -> float:
            return relative_row_error(restored(*codes_and_scale(result)), restored(*self.expected))

        nbytes = self.matrix.nbytes + self.matrix.size // scheme.codes_per_byte
        trial = Trial(None, lambda: call(inputs.next()), error, nbytes, flops=0)
        return Entry(setup, [trial], inputs.copies, inputs.out_of_cache)


def _problems(shape: Shape, batches: Sequence[int]) -> dict[str, QuantizeProblem]:
    rows, columns = shape
    matrix = operands.weights(rows, columns)
    names = [name for name, scheme in SCHEMES.items() if columns % scheme.codes_per_byte == 0]
    return {f"{rows}x{columns} {name}": QuantizeProblem(matrix, name) for name in names}


def streaming_goal(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    """For an operator that has only to read its operands and write its result."""
    for ours in (one for one in measurements if one.contender == "terrazzo"):
        share, target = ours.bandwidth_share, f"{BANDWIDTH_SHARE:.0%} of read bandwidth"
        goal = Goal(ours.operator, case_name(ours), target, share, f"{share:.0%}", share >= BANDWIDTH_SHARE)
        if not ours.correct:
            goal = replace(goal, value=None, measured="wrong result", met=False)
        elif not ours.out_of_cache:
            goal = replace(goal, value=None, measured="the operands fit in cache", met=None)
        yield goal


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
        Contender("terrazzo", _terrazzo, TOLERANCE),
        Contender("torch", _torch, TOLERANCE, package="torch"),
        Contender("numpy", _numpy, TOLERANCE, package="numpy"),
    ],
    goals=streaming_goal,
)
