"""The benchmarks of `linear` with int8 and 4-bit weights, at the batch sizes that their goals name."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.memory import Rotation, aligned_copy
from terrazzo.bench.operands import Array, Rows
from terrazzo.bench.operators.benchmark import (
    Benchmark,
    Contender,
    Entry,
    Shape,
    Speedup,
    speed_goals,
)
from terrazzo.bench.operators.linear import BF16_OUTPUT_ERROR
from terrazzo.bench.operators.linear_peers import PEER_ERROR, Activations, LinearProblem, cast, numkong_entry
from terrazzo.bench.packages import Unavailable, load
from terrazzo.formats import SCHEMES, Scheme
from terrazzo.ops import QuantizedTensor, linear, quantize
from terrazzo.ops.quantization.reference import dequantize, pack_codes, unpack_codes

__all__ = ["SCHEME_SUITES"]

FOUR_BIT_BANDWIDTH_SHARE = 0.55
_INT8_SPEEDUPS = [
    Speedup(f"M = {m}", [m], "terrazzo", 1.1, ["numkong-int8"], "numkong") for m in (1, 16, 512)
]
_FOUR_BIT_SPEEDUPS = [
    Speedup("M = 1", [1], "terrazzo", 1.2, ["onnxruntime-f32"], "onnxruntime in f32"),
    Speedup(
        "M = 1, to rounded activations", [1], "terrazzo", 1.2, ["onnxruntime-int8"], "onnxruntime in int8"
    ),
]

# MatMulNBits' `accuracy_level`: it multiplies in float32, or first rounds the activations to int8.
_IN_FLOAT32, _IN_INT8 = 1, 4
_INT8_ACTIVATION_ERROR = 2e-2
_ZERO_POINT = 8
_DOMAIN = "com.microsoft"


def _model(data: Any, scale: Any, block: int, level: int) -> bytes:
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


def _onnxruntime(problem: LinearProblem, threads: int, *, block: int, level: int) -> Entry:
    """Set up MatMulNBits, which has no e2m1, so takes any 4-bit codes as integers in equal blocks."""
    if problem.codes.shape[1] % block:
        raise Unavailable(f"K is not a multiple of {block}")
    runtime, scale = load("onnxruntime"), problem.scale.astype(np.float32)
    runtime.disable_telemetry_events()
    nibbles = problem.codes.view(np.uint8) & 15 ^ _ZERO_POINT
    data = pack_codes(nibbles, SCHEMES["int4-group128"])
    model, options = _model(data, scale, block, level), runtime.SessionOptions()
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


def _numkong(problem: LinearProblem, threads: int) -> Entry:
    def convert(x: Any) -> Any:
        return cast(x / np.abs(x).max(axis=1, keepdims=True).astype(np.float32) * 127, np.int8)

    return numkong_entry(problem, threads, problem.codes, "int8", convert)


def _rows(data: Array, scale: Array, scheme: Scheme) -> Rows:
    return lambda rows: dequantize(data[rows], scale[rows], scheme)


def _problems(
    scheme: Scheme, named: Sequence[int], shape: Shape, batches: Sequence[int]
) -> dict[str, LinearProblem]:
    """Make a problem with the `named` among `batches`, or else all. An odd K has no 4-bit form."""
    n, k = shape
    if k % scheme.codes_per_byte:
        return {}
    weight = quantize(operands.weights(n, k), scheme)
    activations = {m: operands.activations(m, k) for m in [m for m in batches if m in named] or batches}
    return {f"{n}x{k} {scheme}": LinearProblem(unpack_codes(weight.data, scheme), weight.scale, activations)}


def _ours(scheme: Scheme, x_form: str, problem: LinearProblem, threads: int) -> Entry:
    def convert(x: Array) -> Activations:
        if x_form not in SCHEMES:
            return Activations(aligned_copy(x.astype(x_form)), x.__getitem__)
        quantized = quantize(x, x_form)
        return Activations(quantized, _rows(quantized.data, quantized.scale, quantized.scheme))

    data = pack_codes(problem.codes, scheme)
    return problem.entry(
        f"{x_form} activations, {scheme} weights packed",
        weights=Rotation(
            QuantizedTensor(data, problem.scale, scheme).packed, lambda _: data.nbytes + problem.scale.nbytes
        ),
        weight_rows=_rows(data, problem.scale, scheme),
        convert=convert,
        multiply=linear,
    )


def _four_bit_benchmark(name: str, scheme: Scheme) -> Benchmark[LinearProblem]:
    peer = partial(_onnxruntime, block=scheme.block[1] or 0)
    contenders: list[Contender[LinearProblem]] = [
        Contender("terrazzo", partial(_ours, scheme, "bfloat16"), BF16_OUTPUT_ERROR),
        Contender("terrazzo-f32", partial(_ours, scheme, "float32"), 1e-5),
        Contender("onnxruntime-f32", partial(peer, level=_IN_FLOAT32), PEER_ERROR, "onnxruntime"),
        Contender("onnxruntime-int8", partial(peer, level=_IN_INT8), _INT8_ACTIVATION_ERROR, "onnxruntime"),
    ]
    goals = partial(speed_goals, speedups=_FOUR_BIT_SPEEDUPS, gemv_bandwidth=FOUR_BIT_BANDWIDTH_SHARE)
    return Benchmark(name, ("N", "K"), [(7168, 2048)], partial(_problems, scheme, [1]), contenders, goals)


def _int8_benchmark(name: str, scheme: Scheme) -> Benchmark[LinearProblem]:
    contenders: list[Contender[LinearProblem]] = [
        Contender("terrazzo", partial(_ours, scheme, scheme.name), BF16_OUTPUT_ERROR),
        Contender("numkong-int8", _numkong, PEER_ERROR, "numkong"),
    ]
    problems, goals = partial(_problems, scheme, [1, 16, 512]), partial(speed_goals, speedups=_INT8_SPEEDUPS)
    return Benchmark(name, ("N", "K"), [(7168, 2048)], problems, contenders, goals)


SCHEME_SUITES = {
    "linear-int8": _int8_benchmark("linear-int8", SCHEMES["int8-row"]),
    "linear-int4": _four_bit_benchmark("linear-int4", SCHEMES["int4-group128"]),
    "linear-mxfp4": _four_bit_benchmark("linear-mxfp4", SCHEMES["mxfp4"]),
}
