"""The benchmarks of the memory-bound operators on bf16 matrices: `quantize`, `rms_norm` and `silu_mul`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo import ops
from terrazzo.bench import operands
from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import E4M3_MAX, FP8_GROUP, SAMPLED_ROWS, Array, dequantized_rows, sample
from terrazzo.bench.operators.benchmark import Benchmark, Contender, Entry, Measurement, Shape, bandwidth_goal
from terrazzo.bench.packages import Unavailable, load, to_numpy, to_torch
from terrazzo.bench.report import OURS, Goal
from terrazzo.bench.timing import Trial
from terrazzo.formats import SCHEMES, Scheme
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization import reference as quantization
from terrazzo.ops.rowwise import reference as rowwise

BANDWIDTH_SHARE = 0.7
PEER_BLOCKS = {"fp8-block128": (128, 128), "fp8-group128": (1, 128)}
# Against the reference's quantised values; it allows for the few codes that a reciprocal rounds otherwise.
QUANTIZE_TOLERANCE = 2**-6
# Half a unit in the last place of bf16, twice over, since eager silu_mul rounds twice.
TOLERANCE = 2**-7


@dataclass(frozen=True)
class RowsProblem:
    """Operands of a row-wise operator: `streamed` rotate out of cache, and `shared` stay in it."""

    streamed: Sequence[Array]
    shared: Sequence[Array]
    reference: Callable[..., Array]
    scheme: Scheme | None  # of the result; None for bf16

    def sampled(self, values: Array, scale: Array | None = None) -> Array:
        """Return a sample of a result's rows, dequantised if it has a scale, and without any padding."""
        rows, columns = self.streamed[0].shape
        at = sample(rows, SAMPLED_ROWS)
        if self.scheme is None or scale is None:
            return values[at]
        return dequantized_rows(values, scale, self.scheme)(at)[:, :columns]

    @cached_property
    def expected(self) -> Array:
        exact = self.reference(*self.streamed, *self.shared)
        parts = quantization.quantize(exact, self.scheme) if self.scheme else (exact,)
        return self.sampled(*parts)

    def entry(self, setup: str, convert: Callable[[Array], Any], call: Callable[..., Any]) -> Entry:
        """Make a contender's trial. `convert` gives its own copy of an operand, and is not timed."""
        read, shared = sum(each.nbytes for each in self.streamed), [convert(each) for each in self.shared]
        inputs = Rotation(lambda: [convert(each) for each in self.streamed], lambda copy: read)
        first = self.streamed[0]
        written = first.size // self.scheme.codes_per_byte if self.scheme else first.nbytes

        def error(result: Any) -> float:
            return relative_row_error(self.sampled(*_matrices_of(result)), self.expected)

        trial = Trial(None, lambda: call(*inputs.next(), *shared), error, read + written)
        return Entry(setup, [trial], inputs.copies, inputs.out_of_cache)


def _matrices_of(result: Any) -> list[Array]:
    """Return a result's values, or its codes and scales. Peers give those in blocks: see `_in_blocks`."""
    if isinstance(result, ops.QuantizedTensor):
        return [result.data, result.scale]
    if isinstance(result, tuple):
        return [to_numpy(part).reshape(part.shape[0] * part.shape[1], -1) for part in result]
    return [to_numpy(result)]


def _in_blocks(scheme: Scheme | None, matrix: Array) -> Array:
    """Copy a matrix, padded with zeros, as [block row, row, block column, column]."""
    if str(scheme) not in PEER_BLOCKS:
        raise Unavailable(f"it is run only for {' and '.join(PEER_BLOCKS)}")
    (rows, columns), (height, width) = matrix.shape, PEER_BLOCKS[str(scheme)]
    padded = np.pad(matrix, [(0, -rows % height), (0, -columns % width)])
    return aligned_copy(padded.reshape(-1, height, padded.shape[1] // width, width))


def _quantize_problems(shape: Shape, batches: Sequence[int]) -> dict[str, RowsProblem]:
    rows, columns = shape
    matrix = operands.weights(rows, columns)
    schemes = [scheme for scheme in SCHEMES.values() if columns % scheme.codes_per_byte == 0]
    return {f"{rows}x{columns} {each}": RowsProblem([matrix], [], np.asarray, each) for each in schemes}


def _goals(measurements: Sequence[Measurement]) -> list[Goal]:
    return [
        bandwidth_goal(one.operator, one, BANDWIDTH_SHARE) for one in measurements if one.contender == OURS
    ]


def _terrazzo(name: str, problem: RowsProblem, threads: int) -> Entry:
    call = partial(getattr(ops, name), scheme=problem.scheme and problem.scheme.name)
    return problem.entry(f"{name}() of bf16 NumPy matrices", aligned_copy, call)


def _torch_quantize(problem: RowsProblem, threads: int) -> Entry:
    torch = load("torch")

    def call(matrix: Any) -> tuple[Any, Any]:
        values = matrix.float()
        largest = torch.maximum(values.amax((1, 3), keepdim=True), -values.amin((1, 3), keepdim=True))
        scale = largest.clamp_(min=1e-30) / E4M3_MAX
        return values.div_(scale).to(torch.float8_e4m3fn), scale

    setup = "eager amax, divide in place and cast; padded to whole blocks beforehand"
    return problem.entry(setup, lambda matrix: to_torch(_in_blocks(problem.scheme, matrix)), call)


def _numpy_quantize(problem: RowsProblem, threads: int) -> Entry:
    def call(matrix: Array) -> tuple[Array, Array]:
        values = matrix.astype(np.float32)
        largest = np.maximum(values.max((1, 3), keepdims=True), -values.min((1, 3), keepdims=True))
        scale = np.maximum(largest, 1e-30) / E4M3_MAX
        values /= scale
        return values.astype(ml_dtypes.float8_e4m3fn), scale

    setup = (
        "max, divide in place and ml_dtypes' cast, which use one thread; padded to whole blocks beforehand"
    )
    return problem.entry(setup, partial(_in_blocks, problem.scheme), call)


QUANTIZE = Benchmark(
    name="quantize",
    dimensions=("N", "K"),
    shapes=[(7168, 2048)],
    problems=_quantize_problems,
    contenders=[
        Contender("terrazzo", partial(_terrazzo, "quantize"), QUANTIZE_TOLERANCE),
        Contender("torch", _torch_quantize, QUANTIZE_TOLERANCE, package="torch"),
        Contender("numpy", _numpy_quantize, QUANTIZE_TOLERANCE, package="numpy"),
    ],
    goals=_goals,
)


def _benchmark(
    name: str, matrices: int, reference: Callable[..., Array], eager: Callable[..., Any]
) -> Benchmark[RowsProblem]:
    def problems(shape: Shape, batches: Sequence[int]) -> dict[str, RowsProblem]:
        rows, columns = shape
        streamed = np.split(operands.activations(matrices * rows, columns), matrices)
        shared = [operands.activations(1, columns)[0]] if matrices == 1 else []
        return {
            f"{rows}x{columns} to {scheme or 'bf16'}": RowsProblem(streamed, shared, reference, scheme)
            for scheme in (None, FP8_GROUP)
        }

    def torch(problem: RowsProblem, threads: int) -> Entry:
        if problem.scheme is not None:
            raise Unavailable("it has no fused quantisation")
        call = partial(eager, load("torch").nn.functional)
        return problem.entry("eager, in bf16", lambda array: to_torch(aligned_copy(array)), call)

    contenders = [
        Contender("terrazzo", partial(_terrazzo, name), TOLERANCE),
        Contender("torch", torch, TOLERANCE, package="torch"),
    ]
    return Benchmark(name, ("N", "K"), [(7168, 2048)], problems, contenders, _goals)


RMS_NORM = _benchmark("rms_norm", 1, rowwise.rms_norm, lambda nn, x, w: nn.rms_norm(x, w.shape, w, 1e-6))
SILU_MUL = _benchmark("silu_mul", 2, rowwise.silu_mul, lambda nn, gate, up: nn.silu(gate).mul_(up))
