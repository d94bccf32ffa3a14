"""Other libraries' products with int8 and 4-bit weights."""

from functools import partial
from typing import Any

import numpy as np

from terrazzo.bench.linear.peers import PEER_ERROR, cast, numkong_entry
from terrazzo.bench.linear.problem import LinearProblem
from terrazzo.bench.packages import load
from terrazzo.bench.rotation import Rotation
from terrazzo.bench.suite import Contender, Entry, Unavailable
from terrazzo.formats import SCHEMES
from terrazzo.ops.quantization.reference import pack_codes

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
    """It has no e2m1, so it takes any 4-bit codes as integers, in blocks of the same size."""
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


def four_bit_peers(block: int) -> list[Contender[LinearProblem]]:
    prepare = partial(_onnxruntime, block=block)
    return [
        Contender("onnxruntime-f32", partial(prepare, level=_IN_FLOAT32), PEER_ERROR, "onnxruntime"),
        Contender(
            "onnxruntime-int8", partial(prepare, level=_IN_INT8), _INT8_ACTIVATION_ERROR, "onnxruntime"
        ),
    ]


def _numkong(problem: LinearProblem, threads: int) -> Entry:
    def convert(x: Any) -> Any:
        return cast(x / np.abs(x).max(axis=1, keepdims=True).astype(np.float32) * 127, np.int8)

    return numkong_entry(problem, threads, problem.codes, "int8", convert)


INT8_PEERS: list[Contender[LinearProblem]] = [Contender("numkong-int8", _numkong, PEER_ERROR, "numkong")]
