"""Other libraries' GEMMs, each in the fastest set-up that we know for it, and the problem they share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import BLOCK, Array, Rows, dequantized_rows, product_error, rows_of
from terrazzo.bench.operators.benchmark import Contender, Entry
from terrazzo.bench.packages import Unavailable, is_installed, load, to_numpy, to_torch
from terrazzo.bench.timing import Trial
from terrazzo.formats import SCHEMES
from terrazzo.host.threads import allowed_cores
from terrazzo.ops import QuantizedTensor
from terrazzo.ops.quantization.reference import pack_codes, unpack_codes

# Loose enough for a peer that works in bf16, and far below the error of a wrong product.
PEER_ERROR = 1e-2
_INT8_ERROR = 2e-2  # for a peer that rounds the activations to int8

# MatMulNBits' `accuracy_level`: it multiplies in float32, or first rounds the activations to int8.
_IN_FLOAT32, _IN_INT8 = 1, 4
_ZERO_POINT = 8
_DOMAIN = "com.microsoft"


@dataclass(frozen=True)
class LinearProblem:
    """The operands that every contender of a GEMM benchmark starts from."""

    weight: QuantizedTensor
    activations: dict[int, Array]  # bf16, by M

    @cached_property
    def codes(self) -> Array:
        """The weights' codes, one for each element."""
        return unpack_codes(self.weight.data, self.weight.scheme)

    def entry(
        self,
        setup: str,
        *,
        weights: Rotation[Any],
        weight_rows: Rows,
        convert: Callable[[Array], Array | QuantizedTensor],
        multiply: Callable[[Any, Any], Any],
        wrap: Callable[[Any], Any] = lambda x: x,
        to_array: Callable[[Any], Array] = to_numpy,
        smallest_batch: int = 1,
    ) -> Entry:
        """Make a contender's trials. Only `multiply(x, weight)` is timed.

        `convert` rounds the activations to the contender's format, and `wrap` makes them its kind of tensor.
        """
        n, k = self.weight.shape
        next_weight = weights.next

        def trial(m: int, x: Array | QuantizedTensor) -> Trial:
            operand = wrap(x)
            return Trial(
                m,
                call=lambda: multiply(operand, next_weight()),
                error=lambda result: product_error(to_array(result), rows_of(x), weight_rows, (m, n)),
                nbytes=weights.nbytes,
                flops=2 * m * n * k,
            )

        trials = [trial(m, convert(x)) for m, x in self.activations.items() if m >= smallest_batch]
        return Entry(setup, trials, weights.copies, weights.out_of_cache)


def cast(x: Array, dtype: Any) -> Array:
    return aligned_copy(x.astype(np.float32).astype(dtype))


def _in_torch(
    problem: LinearProblem,
    setup: str,
    matrix: Array,
    multiply: Callable[[Any, Any], Any],
    lay_out: Callable[[Any], Any] = lambda weight: weight,
) -> Entry:
    """Make the trials of a torch GEMM whose weights are `matrix`, with activations of the same dtype."""
    return problem.entry(
        setup,
        weights=Rotation(lambda: lay_out(to_torch(aligned_copy(matrix))), lambda weight: matrix.nbytes),
        weight_rows=rows_of(matrix),
        convert=partial(cast, dtype=matrix.dtype),
        multiply=multiply,
        wrap=to_torch,
    )


def _torch_linear(problem: LinearProblem, threads: int, *, dtype: Any) -> Entry:
    dense = problem.weight.dequantize().astype(dtype, copy=False)
    setup = f"torch.nn.functional.linear, all in {dense.dtype.name}"
    return _in_torch(problem, setup, dense, load("torch").nn.functional.linear)


def _torch_prepacked(problem: LinearProblem, threads: int, *, dtype: Any) -> Entry:
    torch = load("torch")
    onednn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        raise Unavailable("this build of torch has no oneDNN")
    if dtype is ml_dtypes.bfloat16 and not onednn._is_mkldnn_bf16_supported():
        raise Unavailable("oneDNN has no bf16 kernels for this CPU")
    dense = problem.weight.dequantize().astype(dtype, copy=False)
    multiply = onednn._linear_pointwise.default
    return _in_torch(
        problem,
        f"oneDNN's linear on prepacked weights, as torch.compile can use it, all in {dense.dtype.name}",
        dense,
        lambda x, weight: multiply(x, weight, None, "none", [], ""),
        lay_out=onednn._reorder_linear_weight,
    )


def _torch_scaled_mm(problem: LinearProblem, threads: int) -> Entry:
    torch = load("torch")
    one = torch.ones(())
    return _in_torch(
        problem,
        "torch._scaled_mm, both operands in e4m3 with one scale a tensor, bf16 output",
        problem.codes,
        lambda x, weight: torch._scaled_mm(x, weight, one, one, out_dtype=torch.bfloat16),
        lay_out=torch.t,
    )


def _numpy(problem: LinearProblem, threads: int) -> Entry:
    if threads != allowed_cores() and not is_installed("threadpoolctl"):
        raise Unavailable("it runs on all cores only, unless you pip install threadpoolctl")
    dense = problem.weight.dequantize()
    return problem.entry(
        "(w @ x.T).T, all in float32",
        weights=Rotation(lambda: aligned_copy(dense), lambda weight: dense.nbytes),
        weight_rows=rows_of(dense),
        convert=partial(cast, dtype=np.float32),
        multiply=lambda x, weight: (weight @ x.T).T,  # OpenBLAS runs this faster than x @ w.T
    )


def _openvino(problem: LinearProblem, threads: int) -> Entry:
    ov = load("openvino")
    ops, core = ov.opset13, ov.Core()
    n, k = problem.codes.shape
    row_scale = np.repeat(problem.weight.scale[:, :1], BLOCK, axis=0)[:n]  # it takes no block scales
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # no other contender is pinned
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }

    def compile_layer() -> Any:
        codes = ov.Tensor(problem.codes.view(np.uint8), ov.Shape([n, k]), ov.Type.f8e4m3)
        decoded = ops.convert(ov.op.Constant(codes, shared_memory=False), ov.Type.f32)
        weight = ops.multiply(decoded, ops.constant(row_scale))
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
        weight_rows=dequantized_rows(problem.codes, row_scale, SCHEMES["fp8-row"]),
        convert=partial(cast, dtype=np.float32),
        multiply=multiply,
        wrap=ov.Tensor,
    )


def _full_range_int8(x: Array) -> Array:
    return cast(x / np.abs(x).max(axis=1, keepdims=True).astype(np.float32) * 127, np.int8)


def _numkong(problem: LinearProblem, threads: int, *, dtype: str) -> Entry:
    numkong, codes = load("numkong"), problem.codes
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
        weight_rows=rows_of(codes),
        convert=_full_range_int8 if dtype == "int8" else partial(cast, dtype=codes.dtype),
        multiply=multiply,
        to_array=lambda parts: np.hstack([np.asarray(part) for part in parts]),
    )
    return replace(entry, close=helpers.shutdown)


def _matmul_nbits(data: Any, scale: Any, block: int, level: int) -> bytes:
    onnx = load("onnx")
    make, floats, (n, k) = onnx.helper, onnx.TensorProto.FLOAT, (len(data), 2 * data.shape[1])
    node = make.make_node(
        "MatMulNBits",
        ["x", "w", "s"],
        ["y"],
        domain=_DOMAIN,
        N=n,
        K=k,
        bits=4,
        block_size=block,
        accuracy_level=level,
    )
    constants = {"w": data.reshape(n, -1, block // 2), "s": scale.ravel()}
    graph = make.make_graph(
        [node],
        "linear",
        [make.make_tensor_value_info("x", floats, ["m", k])],
        [make.make_tensor_value_info("y", floats, ["m", n])],
        [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    versions = [make.make_opsetid("", 21), make.make_opsetid(_DOMAIN, 1)]
    return bytes(make.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString())


def _onnxruntime(problem: LinearProblem, threads: int, *, level: int) -> Entry:
    """Set up MatMulNBits, which has no e2m1, so takes any 4-bit codes as integers in equal blocks."""
    block = problem.weight.scheme.block[1] or 0
    if problem.codes.shape[1] % block:
        raise Unavailable(f"K is not a multiple of {block}")
    runtime, scale = load("onnxruntime"), problem.weight.scale.astype(np.float32)
    runtime.disable_telemetry_events()
    nibbles = problem.codes.view(np.uint8) & 15 ^ _ZERO_POINT
    data = pack_codes(nibbles, SCHEMES["int4-group128"])
    model, options = _matmul_nbits(data, scale, block, level), runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Each copy has its own pool, and those that spin would take the cores from the one that runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    arithmetic = "which it rounds to int8" if level == _IN_INT8 else "multiplied in f32"
    return problem.entry(
        f"MatMulNBits on int4 weights in blocks of {block}, and f32 activations, {arithmetic}",
        weights=Rotation(
            lambda: runtime.InferenceSession(model, options, ["CPUExecutionProvider"]),
            lambda session: data.nbytes + scale.nbytes,
        ),
        weight_rows=lambda rows: (nibbles[rows] - float(_ZERO_POINT)) * scale[rows].repeat(block, axis=1),
        convert=partial(cast, dtype=np.float32),
        multiply=lambda x, session: session.run(None, {"x": x})[0],
    )


FP8_PEERS: list[Contender[LinearProblem]] = [
    Contender("torch-f32", partial(_torch_linear, dtype=np.float32), PEER_ERROR, "torch"),
    Contender("torch-f32-packed", partial(_torch_prepacked, dtype=np.float32), PEER_ERROR, "torch"),
    Contender("torch-bf16", partial(_torch_linear, dtype=ml_dtypes.bfloat16), PEER_ERROR, "torch"),
    Contender("torch-bf16-packed", partial(_torch_prepacked, dtype=ml_dtypes.bfloat16), PEER_ERROR, "torch"),
    Contender("numpy-f32", _numpy, PEER_ERROR, "numpy"),
    Contender("openvino-fp8", _openvino, PEER_ERROR, "openvino"),
    Contender("numkong-fp8", partial(_numkong, dtype="e4m3"), PEER_ERROR, "numkong"),
    Contender("torch-fp8", _torch_scaled_mm, PEER_ERROR, "torch"),
]
INT8_PEERS: list[Contender[LinearProblem]] = [
    Contender("numkong-int8", partial(_numkong, dtype="int8"), PEER_ERROR, "numkong")
]
FOUR_BIT_PEERS: list[Contender[LinearProblem]] = [
    Contender("onnxruntime-f32", partial(_onnxruntime, level=_IN_FLOAT32), PEER_ERROR, "onnxruntime"),
    Contender("onnxruntime-int8", partial(_onnxruntime, level=_IN_INT8), _INT8_ERROR, "onnxruntime"),
]
