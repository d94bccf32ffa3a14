"""The suite of `--tensorflow`: the Terrazzo device beside TensorFlow's CPU, and a threaded stress test.

Each timed call or training step starts and ends with tensors on the CPU.
"""

import ctypes
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.memory import Rotation, resident_bytes
from terrazzo.bench.operands import Array, product_error
from terrazzo.bench.report import Goal, Report
from terrazzo.bench.timing import Trial, race
from terrazzo.host import runtime
from terrazzo.integrations.tensorflow import linear, load, upload
from terrazzo.integrations.tensorflow.plugin import DEVICE, tensorflow
from terrazzo.ops import quantize
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.runtime.streams.profiles import profile

SQUARE, LAYER, OPERATIONS = 2048, (7168, 2048), 10_000
_CPU = "/CPU:0"
_TOLERANCE = 1e-5
# What malloc's arenas may still settle by: about 260 bytes for each of the operations that are watched.
MOST_GROWTH = 2 << 20
THREADS = 4
# A few sizes, so that one thread's freed memory is soon another's.
_SIZES = (1, 7, 24, 96)
_CASES_OF_A_KIND = 6
_TOLERANCES = {np.float32: 1e-5, ml_dtypes.bfloat16: 4e-3}
STEPS, _STEPS_A_TURN, _LOSS_TOLERANCE = 20, 4, 1e-3
# They hand tensors on, and compute nothing.
_PLUMBING = {"Const", "Identity", "_Arg", "_Retval", "_Send", "_Recv", "_HostSend", "_HostRecv"}
_CLASSES = 8


def round_trip(tf: Any, device: str, op: Callable[..., Any], *operands: Any) -> Any:
    """Run `op` on a device, from tensors on the CPU to a tensor on the CPU."""
    with tf.device(_CPU):
        # A tensor remembers its copy on a device. These share the memory, and have no copy yet.
        fresh = [tf.raw_ops.Identity(input=operand) for operand in operands]
        with tf.device(device):
            result = op(*fresh)
        return tf.identity(result)


def _trial(call: Callable[[], Any], x: Array, w: Array) -> Trial:
    """Make a trial of a call that gives `x @ w.T`."""

    def error(result: Any) -> float:
        return product_error(result.numpy(), x.__getitem__, w.__getitem__, (len(x), len(w)))

    return Trial(len(x), call, error, w.nbytes, 2 * len(x) * w.size)


def _on_cpu(tf: Any, array: Array) -> Any:
    with tf.device(_CPU):
        return tf.constant(array)


def _judge(name: str, case: str, least: float, ours: Trial, *peers: Trial, seconds: float) -> Goal:
    """Race our trial against the peers', and judge it by the fastest of them."""
    trials = {str(number): [trial] for number, trial in enumerate((ours, *peers))}
    timings = [timing for (timing,) in race(trials, seconds).timings.values()]
    target = f"{least}x TensorFlow's f32 MatMul on the CPU"
    if not timings[0].error <= _TOLERANCE:
        return Goal(name, case, target, None, "wrong result", False)
    our_time, *their_times = (timing.median for timing in timings)
    ratio = min(their_times) / our_time
    measured = f"{ratio:.2f}x: {our_time * 1e3:.2f} ms against {min(their_times) * 1e3:.2f} ms"
    return Goal(name, case, target, ratio, measured, ratio >= least)


def _square(tf: Any, seconds: float) -> Goal:
    a, b = np.random.default_rng(0).standard_normal((2, SQUARE, SQUARE), np.float32)
    tensors = _on_cpu(tf, a), _on_cpu(tf, b)
    trials = [
        _trial(partial(round_trip, tf, device, tf.matmul, *tensors), a, b.T) for device in (DEVICE, _CPU)
    ]
    return _judge("f32 MatMul", f"{SQUARE}x{SQUARE}, with copies", 0.9, *trials, seconds=4 * seconds)


def _one_token(tf: Any, seconds: float) -> list[Goal]:
    """Time GEMVs whose weights stay on their device, in enough copies to be out of cache."""
    quantized = quantize(operands.weights(*LAYER), "fp8-block128")
    w, x = quantized.dequantize(), operands.activations(1, LAYER[1]).astype(np.float32)
    token = _on_cpu(tf, x)

    def trial(device: str, op: Callable[[Any], Any]) -> Trial:
        return _trial(partial(round_trip, tf, device, op, token), x, w)

    def dense(device: str, transpose_b: bool) -> Trial:
        with tf.device(device):
            copies = Rotation(lambda: tf.constant(w if transpose_b else w.T), lambda _: w.nbytes)
        return trial(device, lambda x: tf.matmul(x, copies.next(), transpose_b=transpose_b))

    weights = Rotation(lambda: upload(quantized), lambda _: w.size)
    fp8 = trial(DEVICE, lambda x: linear(x, weights.next()))
    peers, case = [dense(_CPU, False), dense(_CPU, True)], f"M = 1, {LAYER[0]}x{LAYER[1]}"
    return [
        _judge("FP8 linear", case, 2, fp8, *peers, seconds=seconds),
        _judge("f32 MatMul", f"{case}, as [K, N]", 0.9, dense(DEVICE, False), peers[0], seconds=seconds),
    ]


class Sizes(NamedTuple):
    """Of a Keras transformer encoder and its batches."""

    layers: int = 2
    width: int = 256
    heads: int = 4
    vocabulary: int = 4096
    batch: int = 16
    length: int = 128


def _encoder(keras: Any, sizes: Sizes) -> Any:
    layers, tokens = keras.layers, keras.Input((sizes.length,), dtype="int32")
    x = layers.Embedding(sizes.vocabulary, sizes.width)(tokens)
    for _ in range(sizes.layers):
        attended = layers.MultiHeadAttention(sizes.heads, sizes.width // sizes.heads, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        mixed = layers.Dense(sizes.width)(layers.Dense(4 * sizes.width, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
    return keras.Model(tokens, layers.Dense(_CLASSES, "softmax")(layers.GlobalAveragePooling1D()(x)))


class Training:
    """A seeded model and its batches, with Adam. The first step, which traces, is taken at once."""

    def __init__(self, tf: Any, device: str, sizes: Sizes) -> None:
        self._tf, self._device, self._sizes, self._rng = tf, device, sizes, np.random.default_rng(0)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        tf.keras.utils.set_random_seed(0)
        with tf.device(device):
            self._model = _encoder(tf.keras, sizes)
            self._model.compile(
                "adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False
            )
        context = import_module("tensorflow.python.eager.context")
        context.enable_run_metadata()
        try:
            self.step()
            functions = context.export_run_metadata().function_graphs
        finally:
            context.disable_run_metadata()
        self._nodes = [node for each in functions for graph in each.partition_graphs for node in graph.node]

    def step(self) -> None:
        """Train on a new batch, from NumPy arrays to the loss as a float."""
        sizes = self._sizes
        labels = self._rng.integers(0, _CLASSES, sizes.batch, np.int32)
        tokens = self._rng.integers(0, sizes.vocabulary, (sizes.batch, sizes.length), np.int32)
        tokens[:, ::32] = labels[:, None]  # a few tokens give the class away, so there is something to learn
        start = time.perf_counter()
        with self._tf.device(self._device):
            self.losses.append(float(self._model.train_on_batch(tokens, labels)[0]))
            self.seconds.append(time.perf_counter() - start)
            self._model.reset_metrics()

    def float_ops(self, device_type: str) -> list[str]:
        """Return the ops of the optimised graphs that have a float dtype, and are on a type of device."""
        return [
            node.op
            for node in self._nodes
            if f"device:{device_type}:" in node.device
            and node.op not in _PLUMBING
            and any(each.type and self._tf.as_dtype(each.type).is_floating for each in node.attr.values())
        ]


@cache
def _training_on(device: str) -> Training:
    return Training(tensorflow(), device, Sizes())


def _take_turn(device: str) -> tuple[list[float], float]:
    """Train a few steps more, and return all losses and the median time of a step."""
    training = _training_on(device)
    for _ in range(_STEPS_A_TURN):
        training.step()
    return training.losses, statistics.median(training.seconds[1:])


def _encoder_goals() -> list[Goal]:
    """Train the same model on each device, in turns. TensorFlow's CPU has a process without the plug-in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as plain:
        for _ in range(STEPS // _STEPS_A_TURN):
            our_losses, our_time = _take_turn(DEVICE)
            their_losses, their_time = plain.submit(_take_turn, _CPU).result()
    ours, sizes = _training_on(DEVICE), Sizes()
    ratio, left = their_time / our_time, ours.float_ops("CPU")
    error = float(np.abs(np.subtract(our_losses, their_losses)).max())
    name, case = (
        "Keras encoder",
        f"{sizes.layers} layers of {sizes.width}, {sizes.batch}x{sizes.length} tokens",
    )
    speed = f"{ratio:.2f}x: {our_time * 1e3:.0f} ms against {their_time * 1e3:.0f} ms"
    placed = f"{len(left)}, and {len(ours.float_ops('TERRAZZO'))} on the device"
    losses = f"{error:.1e}, as they go from {ours.losses[0]:.3f} to {ours.losses[-1]:.3f}"
    return [
        Goal(name, case, "0.9x the speed of a training step on the CPU", ratio, speed, ratio >= 0.9),
        Goal(name, case, "no float op on the CPU", len(left), placed, not left),
        Goal(
            name, case, f"the CPU's losses, within {_LOSS_TOLERANCE}", error, losses, error <= _LOSS_TOLERANCE
        ),
    ]


def _overlap(tf: Any) -> Goal:
    """Queue a MatMul, and upload the operand of the next."""
    host = _on_cpu(tf, np.random.default_rng(0).standard_normal((SQUARE, SQUARE), np.float32))
    with tf.device(DEVICE):
        resident = tf.identity(host)
    for _ in range(2):  # the first time, the memory is new
        with profile(None, summary=False) as trace, tf.device(DEVICE):
            round_trip(tf, DEVICE, partial(tf.matmul, tf.matmul(resident, resident)), host)
    upload_span = next(span for span in trace.spans if span.kind == "copy")
    product = next(span for span in trace.spans if span.name == "MatMul")
    whole = upload_span.end - upload_span.start
    hidden = max(0, min(upload_span.end, product.end) - max(upload_span.start, product.start))
    measured = f"{hidden * 1e3:.1f} of its {whole * 1e3:.1f} ms"
    return Goal("Upload", f"{SQUARE}x{SQUARE}", "runs under a MatMul", hidden / whole, measured, hidden > 0)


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

    def layer(x: Any, w: Any) -> Any:  # the graph copies both ways
        hidden = tf.matmul(x, w)
        with tf.device(_CPU):
            hidden = tf.tanh(hidden)
        return tf.nn.softmax(tf.matmul(hidden, w, transpose_b=True) / 8)

    graph = tf.function(layer, autograph=False)
    yield case(graph, lambda x, w: _softmax(np.tanh(x @ w) @ w.T / 8), np.float32, (24, 7), (7, 96))


def _device_bytes() -> int:
    """Return the least device memory in use over a few readings: TensorFlow frees a copy's tensors late."""
    in_use, cached, seen = ctypes.c_int64(), ctypes.c_int64(), []
    for _ in range(10):
        time.sleep(0.02)
        runtime.library().tzrt_memory_usage(ctypes.byref(in_use), ctypes.byref(cached))
        seen.append(in_use.value)
    return min(seen)


def stress(operations: int) -> Outcome:
    """Run mixed operations on the device from several threads, checking each against float64."""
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


def run(options: Options, progress: Progress) -> Report:
    progress("tensorflow: loading the device")
    load()
    progress("tensorflow: timing")
    goals = [_square(tensorflow(), options.seconds), *_one_token(tensorflow(), options.seconds)]
    is_correct = all(goal.value is not None for goal in goals)
    progress("tensorflow: training an encoder")
    speed, placement, losses = _encoder_goals()
    goals += [speed, placement, losses, _overlap(tensorflow())]
    progress("tensorflow: mixed operations")
    wrong, growth, device_growth = stress(OPERATIONS)
    name, case = "Mixed operations", f"{OPERATIONS:,} from {THREADS} threads"
    flat = f"the process grows by under {MOST_GROWTH >> 20} MiB"
    goals += [
        Goal(name, case, "no wrong result", wrong, f"{wrong} wrong", not wrong),
        Goal(name, case, "no device memory lost", device_growth, f"{device_growth} B", device_growth <= 0),
        Goal(name, case, flat, growth, f"{growth / 2**20:.2f} MiB", growth < MOST_GROWTH),
    ]
    return Report(goals, is_correct=is_correct and bool(losses.met) and not wrong)
