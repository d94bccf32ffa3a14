"""Times the device beside TensorFlow's CPU. Each call starts and ends with tensors on the CPU."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.accuracy import Array, product_error
from terrazzo.bench.report import Goal
from terrazzo.bench.rotation import Rotation
from terrazzo.bench.suite import Trial
from terrazzo.bench.tensorflow.stress import THREADS, stress
from terrazzo.bench.timing import race
from terrazzo.integrations.tensorflow import linear, load, upload
from terrazzo.integrations.tensorflow.plugin import DEVICE, tensorflow
from terrazzo.ops import quantize

SQUARE, LAYER, OPERATIONS = 2048, (7168, 2048), 10_000
_CPU = "/CPU:0"
_TOLERANCE = 1e-5
# What malloc's arenas may still settle by: about 260 bytes for each of the operations that are watched.
MOST_GROWTH = 2 << 20


class Report(NamedTuple):
    goals: list[Goal]
    is_correct: bool

    def to_json(self) -> str:
        return json.dumps({"goals": [asdict(goal) for goal in self.goals]}, indent=2)


def round_trip(tf: Any, device: str, op: Callable[..., Any], *operands: Any) -> Any:
    """From tensors on the CPU to a tensor on the CPU."""
    with tf.device(_CPU):
        # A tensor remembers its copy on a device. These share the memory, and have no copy yet.
        fresh = [tf.raw_ops.Identity(input=operand) for operand in operands]
        with tf.device(device):
            result = op(*fresh)
        return tf.identity(result)


def _trial(call: Callable[[], Any], x: Array, w: Array) -> Trial:
    """Of a call that gives `x @ w.T`."""

    def error(result: Any) -> float:
        return product_error(result.numpy(), x.__getitem__, w.__getitem__, (len(x), len(w)))

    return Trial(len(x), call, error, w.nbytes, 2 * len(x) * w.size)


def _on_cpu(tf: Any, array: Array) -> Any:
    with tf.device(_CPU):
        return tf.constant(array)


def _judge(name: str, case: str, least: float, ours: Trial, *peers: Trial, seconds: float) -> Goal:
    """Against the fastest of the peers."""
    trials = {str(number): [trial] for number, trial in enumerate((ours, *peers))}
    timings = [timing for (timing,) in race(trials, seconds, may_fail=()).timings.values()]
    target = f"{least}x TensorFlow's f32 MatMul on the CPU"
    if not timings[0].error <= _TOLERANCE:
        return Goal(name, case, target, None, "wrong result", False)
    our_time, *their_times = (statistics.median(timing.times) for timing in timings)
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
    """The weights stay on their device, in enough copies to be out of cache."""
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


def run(seconds: float, progress: Callable[[str], None]) -> Report:
    progress("tensorflow: loading the device")
    load()
    progress("tensorflow: timing")
    goals = [_square(tensorflow(), seconds), *_one_token(tensorflow(), seconds)]
    is_correct = all(goal.value is not None for goal in goals)
    progress("tensorflow: mixed operations")
    wrong, growth, device_growth = stress(OPERATIONS)
    name, case = "Mixed operations", f"{OPERATIONS:,} from {THREADS} threads"
    flat = f"the process grows by under {MOST_GROWTH >> 20} MiB"
    goals += [
        Goal(name, case, "no wrong result", wrong, f"{wrong} wrong", not wrong),
        Goal(name, case, "no device memory lost", device_growth, f"{device_growth} B", device_growth <= 0),
        Goal(name, case, flat, growth, f"{growth / 2**20:.2f} MiB", growth < MOST_GROWTH),
    ]
    return Report(goals, is_correct and not wrong)
