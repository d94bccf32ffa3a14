"""Other libraries' GEMMs, each in the fastest set-up that we know for it, and the problem they share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import BLOCK, Array, Rows, decode_e4m3, dequantized_rows, product_error
from terrazzo.bench.operators.benchmark import Contender, Entry
from terrazzo.bench.packages import Unavailable, from_torch, is_installed, load, to_torch
from terrazzo.bench.timing import Trial
from terrazzo.runtime.status import status

# Loose enough for a peer that works in bf16, and far below the error of a wrong product.
PEER_ERROR = 1e-2


@dataclass(frozen=True)
class Activations:
    """The activations in one contender's form, and their values for the reference."""

    operand: Any
    rows: Rows


@dataclass(frozen=True)
class LinearProblem:
    """The operands that every contender of a GEMM benchmark starts from."""

    codes: Array
    scale: Array
    activations: dict[int, Array]  # bf16, by M

    @cached_property
    def dense(self) -> Array:
        """The weights, expanded to f32."""
        rows = dequantized_rows(self.codes, self.scale, (BLOCK, BLOCK), np.float32)
        return rows(np.arange(len(self.codes)))

    @cached_property
    def row_scale(self) -> Array:
        """A scale for each row, [N, 1], for the peers that take no block scales."""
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
        """Make a contender's trials. Only `multiply(x, weight)` is timed, not `convert` or `to_array`."""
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


def cast(x: Array, dtype: Any, wrap: Any = np.asarray) -> Activations:
    values = aligned_copy(x.astype(np.float32).astype(dtype))
    return Activations(wrap(values), values.__getitem__)


def _torch_linear(problem: LinearProblem, threads: int, *, dtype: Any) -> Entry:
    dense = problem.dense.astype(dtype, copy=False)
    return problem.entry(
        f"torch.nn.functional.linear, all in {dense.dtype.name}",
        weights=Rotation(lambda: to_torch(aligned_copy(dense)), lambda weight: dense.nbytes),
        weight_rows=dense.__getitem__,
        convert=partial(cast, dtype=dtype, wrap=to_torch),
        multiply=load("torch").nn.functional.linear,
        to_array=from_torch,
    )


def _torch_prepacked(problem: LinearProblem, threads: int, *, dtype: Any) -> Entry:
    torch = load("torch")
    onednn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        raise Unavailable("this build of torch has no oneDNN")
    if dtype is ml_dtypes.bfloat16 and not onednn._is_mkldnn_bf16_supported():
        raise Unavailable("oneDNN has no bf16 kernels for this CPU")
    dense = problem.dense.astype(dtype, copy=False)
    multiply = onednn._linear_pointwise.default
    return problem.entry(
        f"oneDNN's linear on prepacked weights, as torch.compile can use it, all in {dense.dtype.name}",
        weights=Rotation(lambda: onednn._reorder_linear_weight(to_torch(dense)), lambda weight: dense.nbytes),
        weight_rows=dense.__getitem__,
        convert=partial(cast, dtype=dtype, wrap=to_torch),
        multiply=lambda x, weight: multiply(x, weight, None, "none", [], ""),
        to_array=from_torch,
    )


def _torch_scaled_mm(problem: LinearProblem, threads: int) -> Entry:
    torch = load("torch")
    one = torch.ones(())
    codes = problem.codes.view(ml_dtypes.float8_e4m3fn)
    return problem.entry(
        "torch._scaled_mm, both operands in e4m3 with one scale a tensor, bf16 output",
        weights=Rotation(lambda: to_torch(aligned_copy(codes)).t(), lambda weight: codes.nbytes),
        weight_rows=codes.__getitem__,
        convert=partial(cast, dtype=ml_dtypes.float8_e4m3fn, wrap=to_torch),
        multiply=lambda x, weight: torch._scaled_mm(x, weight, one, one, out_dtype=torch.bfloat16),
        to_array=from_torch,
    )


def _numpy(problem: LinearProblem, threads: int) -> Entry:
    if threads != status()["allowed_cores"] and not is_installed("threadpoolctl"):
        raise Unavailable("it runs on all cores only, unless you pip install threadpoolctl")
    dense = problem.dense
    return problem.entry(
        "(w @ x.T).T, all in float32",
        weights=Rotation(lambda: aligned_copy(dense), lambda weight: dense.nbytes),
        weight_rows=dense.__getitem__,
        convert=partial(cast, dtype=np.float32),
        multiply=lambda x, weight: (weight @ x.T).T,  # OpenBLAS runs this faster than x @ w.T
    )


def _openvino(problem: LinearProblem, threads: int) -> Entry:
    ov = load("openvino")
    ops, core = ov.opset13, ov.Core()
    n, k = problem.codes.shape
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # no other contender is pinned
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }

    def compile_layer() -> Any:
        codes = ov.Tensor(problem.codes.view(np.uint8), ov.Shape([n, k]), ov.Type.f8e4m3)
        decoded = ops.convert(ov.op.Constant(codes, shared_memory=False), ov.Type.f32)
        weight = ops.multiply(decoded, ops.constant(problem.row_scale))
        x = ops.parameter([-1, k], ov.Type.f32)
        model = ov.Model([ops.matmul(x, weight, transpose_a=False, transpose_b=True)], [x])
        request = core.compile_model(model, "CPU", config).create_infer_request()
        multiply(ov.Tensor(np.zeros((1, k), np.float32)), request)  # the first call packs the weights
        return request

    def multiply(x: Any, request: Any) -> Any:
        request.set_input_tensor(x)
        return request.infer(share_outputs=True)[0]

    def multiplied_type(request: Any) -> Any:
        """The weights' type in the graph that really runs: OpenVINO may expand constants as it compiles."""
        layers = request.get_compiled_model().get_runtime_model().get_ordered_ops()
        products = ("FullyConnected", "MatMul")
        product = next(op for op in layers if op.get_rt_info()["layerType"].astype(str) in products)
        return product.get_input_element_type(1)

    layers = Rotation(compile_layer, lambda request: n * k * multiplied_type(request).size)
    held = multiplied_type(layers.next())
    fate = "which stay FP8" if held == ov.Type.f8e4m3 else f"which it expands to {held.get_type_name()} here"
    return problem.entry(
        f"MatMul of f32 activations and e4m3 constants with a scale a row, {fate}; compiled beforehand",
        weights=layers,
        weight_rows=problem.row_scaled_rows(),
        convert=partial(cast, dtype=np.float32, wrap=ov.Tensor),
        multiply=multiply,
    )


def _numkong(problem: LinearProblem, threads: int) -> Entry:
    dtype = ml_dtypes.float8_e4m3fn
    return numkong_entry(problem, threads, problem.codes.view(dtype), "e4m3", partial(cast, dtype=dtype))


def numkong_entry(problem: LinearProblem, threads: int, codes: Array, dtype: str, convert: Any) -> Entry:
    numkong = load("numkong")
    # Its own threads split the rows of x, which leaves all but one idle at small M: split the weights.
    slices = np.array_split(codes, min(threads, len(codes)))
    helpers = ThreadPoolExecutor(threads)

    def multiply(x: Array, packed: list[Any]) -> list[Any]:
        others = [helpers.submit(numkong.dots_packed, x, part) for part in packed[1:]]
        return [numkong.dots_packed(x, packed[0]), *(other.result() for other in others)]

    weights = Rotation(
        lambda: [numkong.dots_pack(part, dtype=dtype) for part in slices],
        lambda packed: sum(part.nbytes for part in packed),
    )
    entry = problem.entry(
        f"dots_packed, both operands in {dtype} with no scales, a slice of the weights a thread; "
        f"prepacked, which takes {weights.nbytes / codes.size:.0f} bytes a weight here",
        weights=weights,
        weight_rows=codes.__getitem__,
        convert=convert,
        multiply=multiply,
        to_array=lambda parts: np.hstack([np.asarray(part) for part in parts]),
    )
    return replace(entry, close=helpers.shutdown)


PEERS: list[Contender[LinearProblem]] = [
    Contender("torch-f32", partial(_torch_linear, dtype=np.float32), PEER_ERROR, "torch"),
    Contender("torch-f32-packed", partial(_torch_prepacked, dtype=np.float32), PEER_ERROR, "torch"),
    Contender("torch-bf16", partial(_torch_linear, dtype=ml_dtypes.bfloat16), PEER_ERROR, "torch"),
    Contender("torch-bf16-packed", partial(_torch_prepacked, dtype=ml_dtypes.bfloat16), PEER_ERROR, "torch"),
    Contender("numpy-f32", _numpy, PEER_ERROR, "numpy"),
    Contender("openvino-fp8", _openvino, PEER_ERROR, "openvino"),
    Contender("numkong-fp8", _numkong, PEER_ERROR, "numkong"),
    Contender("torch-fp8", _torch_scaled_mm, PEER_ERROR, "torch"),
]
