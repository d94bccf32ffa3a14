"""The goals of `linear` other than throughput: call overhead, first calls and memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from terrazzo.bench import operands
from terrazzo.bench.operators.benchmark import Shape
from terrazzo.bench.operators.fresh_process import NEW_BATCHES, random_weight
from terrazzo.bench.packages import is_installed, to_torch
from terrazzo.bench.report import Goal
from terrazzo.bench.timing import settle
from terrazzo.ops import linear

OVERHEAD = 5e-6
COLD_CALL = 1.5
CACHED_CALL = 0.15
FRESH_PROCESSES = 3
CALLS_A_SAMPLE = 500
OVERHEAD_SAMPLES = 501  # about a second, to outlast a burst of noise
SMALLEST_JUDGED_WEIGHTS = 4 << 20  # below this, stacks and page rounding outweigh the weights

# The clock starts before the first import of Terrazzo, which `python -m` would do unseen.
_CHILD = """
import json, sys, time
start = time.perf_counter()
from terrazzo.ops import QuantizedTensor, linear
imported = time.perf_counter()
from terrazzo.bench.operators import fresh_process
found = getattr(fresh_process, sys.argv[1])(*json.loads(sys.argv[2]))
print(json.dumps({"import": imported - start, **found}))
"""


def probe_goals(shapes: Sequence[Shape], batches: Sequence[int]) -> Iterator[Goal]:
    yield _overhead("NumPy", lambda array: array)
    if is_installed("torch"):
        yield _overhead("torch", to_torch)
    yield from _first_calls()
    for n, k in shapes:
        yield from _memory(n, k, batches)


def _overhead(kind: str, wrap: Callable[[Any], Any]) -> Goal:
    x, weight = wrap(operands.activations(1, 128)), random_weight(16, 128, wrap).packed()
    linear(x, weight)
    settle()
    timer = timeit.Timer("linear(x, weight)", globals={"linear": linear, "x": x, "weight": weight})
    times = [total / CALLS_A_SAMPLE for total in timer.repeat(OVERHEAD_SAMPLES, CALLS_A_SAMPLE)]
    median = statistics.median(times)
    return Goal(
        "Python overhead",
        f"whole 1x16x128 call, {kind}",
        f"{OVERHEAD * 1e6:g} us",
        median,
        f"{median * 1e6:.2f} us (best {min(times) * 1e6:.2f})",
        median <= OVERHEAD,
    )


def _first_calls() -> Iterator[Goal]:
    cold, cached = [], []
    for index in range(FRESH_PROCESSES):
        with tempfile.TemporaryDirectory(prefix="terrazzo-bench-") as cache:
            cold.append(_in_fresh_process("first_call", [index == 0], TERRAZZO_CACHE=cache))
            cached.append(_in_fresh_process("first_call", [False], TERRAZZO_CACHE=cache))
    for case, runs, limit in (("cold", cold, COLD_CALL), ("from the disk cache", cached, CACHED_CALL)):
        call, imports = (statistics.median(run[key] for run in runs) for key in ("call", "import"))
        measured = f"{call:.3f} s, after {imports:.2f} s of imports"
        yield Goal("First call", case, f"{limit:g} s", call, measured, call <= limit)
    count = cold[0]["new_compilations"]
    case = f"{len(NEW_BATCHES)} sizes up to {max(NEW_BATCHES)}"
    yield Goal("A new M", case, "compiles nothing", count, f"{count} compilations", count == 0)


def _memory(n: int, k: int, batches: Sequence[int]) -> Iterator[Goal]:
    found = _in_fresh_process("peak_memory", [n, k, sorted({min(batches), max(batches)})])
    # An expanded copy takes at least two bytes a weight. Packing makes a copy of one byte a weight.
    for name, key, limit in (("Memory of calls", "calls", 1), ("Memory of packed()", "packing", 2)):
        target = f"under {limit}x the weights"
        if key not in found:
            yield Goal(name, f"{n}x{k}", target, None, "this system cannot reset peak memory", None)
            continue
        share = found[key] / found["weights"]
        met = share < limit if found["weights"] >= SMALLEST_JUDGED_WEIGHTS else None
        yield Goal(name, f"{n}x{k}", target, share, f"{share:.2f}x ({found[key] / 1e6:.1f} MB extra)", met)


def _in_fresh_process(function: str, arguments: list[Any], **environment: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-c", _CHILD, function, json.dumps(arguments)]
    child = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"the {function} probe ended with status {child.returncode}:\n{child.stderr}")
    found: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    return found
