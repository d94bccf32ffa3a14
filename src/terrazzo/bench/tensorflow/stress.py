"""Mixed operations on the device from several threads, each checked against float64."""

import ctypes
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from terrazzo.bench.accuracy import Array
from terrazzo.bench.memory import resident_bytes
from terrazzo.integrations.tensorflow import linear, upload
from terrazzo.integrations.tensorflow.plugin import DEVICE, tensorflow
from terrazzo.ops import quantize
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.runtime.streams.native import native

THREADS = 4
# A few sizes, so that one thread's freed memory is soon another's.
_SIZES = (1, 7, 24, 96)
_CASES_OF_A_KIND = 6
_TOLERANCES = {np.float32: 1e-5, ml_dtypes.bfloat16: 4e-3}


class Outcome(NamedTuple):
    wrong: int
    growth: int  # of resident memory, in bytes, after the first fifth of the operations
    device_growth: int  # of the bytes that the allocator has handed out, over the same time


class _Case(NamedTuple):
    run: Callable[..., Any]
    operands: list[Array]  # on the host, so that each run uploads them
    expected: Array

    def is_right(self) -> bool:
        result = self.run(*self.operands).numpy()
        # Cancellation in a row of one element is no error.
        error = relative_row_error(result, self.expected, floor=8.0 if result.shape[-1] < 8 else 0.0)
        return error <= _TOLERANCES[result.dtype.type]


def _softmax(x: Array) -> Array:
    weights: Array = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    return weights


def _cases(tf: Any, rng: np.random.Generator) -> Iterator[_Case]:
    def case(run: Any, reference: Callable[..., Array], dtype: Any, *shapes: tuple[int, ...]) -> _Case:
        operands = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        return _Case(run, operands, reference(*(each.astype(np.float64) for each in operands)))

    for number in range(_CASES_OF_A_KIND):
        (m, n, k), dtype = map(int, rng.choice(_SIZES, 3)), list(_TOLERANCES)[number % 2]
        weight = quantize(rng.standard_normal((n, k), np.float32), "fp8-block128")
        values, resident = weight.dequantize().astype(np.float64), upload(weight)
        yield case(tf.matmul, np.matmul, dtype, (m, k), (k, n))
        yield case(tf.matmul, np.matmul, dtype, (2, 1, m, k), (3, k, n))
        yield case(lambda x, w=resident: linear(x, w), lambda x, w=values: x @ w.T, dtype, (m, k))
        yield case(tf.nn.bias_add, np.add, dtype, (m, n), (n,))
        yield case(tf.nn.relu, lambda x: np.maximum(x, 0), dtype, (m, n))
        yield case(tf.nn.softmax, _softmax, dtype, (m, n))

    def layer(x: Any, w: Any) -> Any:  # the tanh runs on the CPU, so the graph copies both ways
        return tf.nn.softmax(tf.matmul(tf.tanh(tf.matmul(x, w)), w, transpose_b=True) / 8)

    graph = tf.function(layer, autograph=False)
    yield case(graph, lambda x, w: _softmax(np.tanh(x @ w) @ w.T / 8), np.float32, (24, 7), (7, 96))


def _device_bytes() -> int:
    """The least of a few looks: TensorFlow lets go of a copy's tensors a moment after it ends."""
    in_use, cached, seen = ctypes.c_int64(), ctypes.c_int64(), []
    for _ in range(10):
        time.sleep(0.02)
        native().memory_usage(ctypes.byref(in_use), ctypes.byref(cached))
        seen.append(in_use.value)
    return min(seen)


def stress(operations: int) -> Outcome:
    tf = tensorflow()
    cases = [list(_cases(tf, np.random.default_rng(seed))) for seed in range(THREADS)]

    def count_wrong(thread: int, count: int) -> int:
        order = np.random.default_rng((thread, count)).permutation(count) % len(cases[thread])
        with tf.device(DEVICE):
            return sum(not cases[thread][index].is_right() for index in order)

    with ThreadPoolExecutor(THREADS) as pool:
        first = operations // 5 // THREADS
        wrong = sum(pool.map(count_wrong, range(THREADS), [first] * THREADS))
        resident, in_use = resident_bytes(), _device_bytes()
        wrong += sum(pool.map(count_wrong, range(THREADS), [operations // THREADS - first] * THREADS))
        return Outcome(wrong, resident_bytes() - resident, _device_bytes() - in_use)
