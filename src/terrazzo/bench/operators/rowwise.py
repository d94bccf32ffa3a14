"""The benchmarks of the memory-bound operators on bf16 matrices: `quantize`, `rms_norm` and `silu_mul`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo import ops
from terrazzo.bench import operands
from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import E4M3_MAX, SAMPLED_ROWS, Array, dequantized_rows, sample
from terrazzo.bench.operators.benchmark import Benchmark, Contender, Entry, Measurement, Shape, bandwidth_goal
from terrazzo.bench.packages import Unavailable, from_torch, load, to_torch
from terrazzo.bench.report import OURS, Goal
from terrazzo.bench.timing import Trial
from terrazzo.formats import SCHEMES
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization import reference as quantization
from terrazzo.ops.rowwise import reference as rowwise

BANDWIDTH_SHARE = 0.7
PEER_SCHEMES = ("fp8-block128", "fp8-group128")
# Against the reference's quantised values; it allows for the few codes that a reciprocal rounds otherwise.
QUANTIZE_TOLERANCE = 2**-6
FUSED_SCHEME, FUSED_BLOCK = "fp8-group128", (1, 128)
# Half a unit in the last place of bf16, twice over, since eager silu_mul rounds twice.
TOLERANCE = 2**-7


@dataclass(frozen=True)
class QuantizeProblem:
    matrix: Array
    scheme: str

    @cached_property
    def expected(self) -> tuple[Array, Array]:
        return quantization.quantize(self.matrix, SCHEMES[self.scheme])

    def in_whole_blocks(self) -> Array:
        """Return the matrix padded with zeros, as [block row, row, block column, column]."""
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
            return quantization.dequantize(codes[sampled], own_scales, by_row)[:, :columns]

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


def _goals(measurements: Sequence[Measurement]) -> list[Goal]:
    return [
        bandwidth_goal(one.operator, one, BANDWIDTH_SHARE) for one in measurements if one.contender == OURS
    ]


def _terrazzo(problem: QuantizeProblem, threads: int) -> Entry:
    return problem.entry(
        "quantize() of a bf16 NumPy matrix",
        lambda: aligned_copy(problem.matrix),
        lambda matrix: ops.quantize(matrix, problem.scheme),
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


QUANTIZE = Benchmark(
    name="quantize",
    dimensions=("N", "K"),
    shapes=[(7168, 2048)],
    problems=_problems,
    contenders=[
        Contender("terrazzo", _terrazzo, QUANTIZE_TOLERANCE),
        Contender("torch", _torch, QUANTIZE_TOLERANCE, package="torch"),
        Contender("numpy", _numpy, QUANTIZE_TOLERANCE, package="numpy"),
    ],
    goals=_goals,
)


@dataclass(frozen=True)
class RowsProblem:
    """Operands of a row-wise operator: `streamed` rotate out of cache, and `shared` stay in it."""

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
            scheme = SCHEMES[self.scheme]
            expected = quantization.dequantize(*quantization.quantize(expected, scheme), scheme)

        def error(result: Any) -> float:
            if self.scheme is None:
                values = result if isinstance(result, np.ndarray) else from_torch(result)
                return relative_row_error(values[sampled], expected)
            values = dequantized_rows(result.data, result.scale, FUSED_BLOCK)(sampled)
            return relative_row_error(values, expected)

        written = self.streamed[0].nbytes if self.scheme is None else self.streamed[0].size
        trial = Trial(None, lambda: call(*inputs.next(), *shared), error, read + written, flops=0)
        return Entry(setup, [trial], inputs.copies, inputs.out_of_cache)


def _benchmark(
    name: str, matrices: int, reference: Callable[..., Array], eager: Callable[..., Any]
) -> Benchmark[RowsProblem]:
    def problems(shape: Shape, batches: Sequence[int]) -> dict[str, RowsProblem]:
        rows, columns = shape
        streamed = np.split(operands.activations(matrices * rows, columns), matrices)
        shared = [operands.activations(1, columns)[0]] if matrices == 1 else []
        return {
            f"{rows}x{columns} to {scheme or 'bf16'}": RowsProblem(streamed, shared, reference, scheme)
            for scheme in (None, FUSED_SCHEME)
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
    return Benchmark(name, ("N", "K"), [(7168, 2048)], problems, contenders, _goals)


RMS_NORM = _benchmark("rms_norm", 1, rowwise.rms_norm, lambda nn, x, w: nn.rms_norm(x, w.shape, w, 1e-6))
SILU_MUL = _benchmark("silu_mul", 2, rowwise.silu_mul, lambda nn, gate, up: nn.silu(gate).mul_(up))
