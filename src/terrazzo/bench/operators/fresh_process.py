"""The probes that need a process in which nothing has been compiled or allocated yet.

This module imports no compiler, which would take that cost out of the first call's time.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.memory import PeakMemory
from terrazzo.bench.operands import count_blocks
from terrazzo.ops import QuantizedTensor, linear

NEW_BATCHES = (2, 3, 5, 8, 16, 17, 100, 512)
SMALL = 256


def random_weight(n: int, k: int, wrap: Callable[[Any], Any] = lambda array: array) -> QuantizedTensor:
    """Make FP8 weights without `quantize`, which would compile a kernel and so warm the compiler."""
    band = np.random.default_rng(0).standard_normal((min(n, SMALL), k), np.float32)
    codes = np.resize((band * 96).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn), (n, k))
    scale = np.full((count_blocks(n), count_blocks(k)), 2.0**-12, np.float32)
    return QuantizedTensor(wrap(codes), wrap(scale), "fp8-block128")


def first_call(then_try_new_batches: bool) -> dict[str, float]:
    x, weight = operands.activations(1, SMALL), random_weight(SMALL, SMALL)
    start = time.perf_counter()
    linear(x, weight)
    found = {"call": time.perf_counter() - start}
    if then_try_new_batches:
        from terrazzo.runtime.status import status

        packed = weight.packed()
        linear(x, packed)
        before = status()["compilations"]
        for m in NEW_BATCHES:
            for form in (weight, packed):
                linear(operands.activations(m, SMALL), form)
        found["new_compilations"] = status()["compilations"] - before
    return found


def peak_memory(n: int, k: int, batches: Sequence[int]) -> dict[str, int]:
    """Return the extra bytes at the peak of packing, and of calls less their result; {} if unknown."""

    def multiply_every_way(inputs: Sequence[Any], unpacked: Any, packed: Any) -> None:
        for x in inputs:
            linear(x, unpacked)
            linear(x, packed)
            linear(x, packed, precision="fast")

    # Compile on small operands: a full-sized call could leave a workspace behind, and so hide it.
    small = random_weight(SMALL, SMALL)
    multiply_every_way([operands.activations(m, SMALL) for m in batches], small, small.packed())

    weight, inputs = random_weight(n, k), [operands.activations(m, k) for m in batches]
    try:
        packing = PeakMemory()
    except OSError:
        return {}
    packed = weight.packed()
    found = {"weights": weight.nbytes, "packing": packing.extra()}
    calls = PeakMemory()
    multiply_every_way(inputs, weight, packed)
    result_bytes = max(batches) * n * inputs[0].itemsize
    return {**found, "calls": max(0, calls.extra() - result_bytes)}
