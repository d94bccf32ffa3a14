"""A bundle's speed beside the JIT's: `python -m terrazzo.bench.bundles`. It needs the package `kernels`."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import kernels
import torch
import typer
from rich.console import Console

import terrazzo as tz
from terrazzo.bench.report import Goal
from terrazzo.bench.suite import Trial
from terrazzo.bench.tables import goals_table
from terrazzo.bench.timing import race
from terrazzo.bundle.builder.build import ship
from terrazzo.bundle.builder.recipe import recipe_of

SCHEME, MOST = "fp8-block128", 1.1
# Tokens, rows and depth. The first is all overhead.
PRODUCTS = ((1, 16, 128), (1, 7168, 2048), (16, 7168, 2048), (512, 7168, 2048))
EXPERTS, CHOSEN, WIDTH, INNER = 16, 4, 2048, 768

Calls = dict[str, Callable[[], Any]]


def _weights(*shape: int) -> tz.QuantizedTensor:
    return tz.quantize(torch.randn(shape, dtype=torch.bfloat16), SCHEME)


def _cases(ops: Any) -> Iterator[tuple[str, Calls]]:
    for tokens, rows, depth in PRODUCTS:
        x, w = torch.randn(tokens, depth, dtype=torch.bfloat16), _weights(rows, depth)
        calls: Calls = {
            "jit": partial(tz.ops.linear, x, w),
            "bundle": partial(ops.linear, x, w.data, w.scale),
        }
        yield f"linear, M = {tokens}, {rows}x{depth}", calls
    stacks = _weights(EXPERTS, 2 * INNER, WIDTH), _weights(EXPERTS, WIDTH, INNER)
    shipped = [ops.QuantizedTensor(each.data, each.scale, SCHEME) for each in stacks]
    for tokens in (1, 32):
        x, (scores, ids) = torch.randn(tokens, WIDTH).bfloat16(), torch.rand(tokens, EXPERTS).topk(CHOSEN)
        routes = scores, ids.int()
        calls = {
            "jit": partial(tz.ops.moe, x, *stacks, *routes),
            "bundle": partial(ops.moe, x, *shipped, *routes),
        }
        yield f"moe, M = {tokens}", calls


def _goal(case: str, calls: Calls, seconds: float) -> Goal:
    expected = calls["jit"]()

    def differs(result: Any) -> float:
        return float(not torch.equal(result, expected))

    trials = {name: [Trial(None, call, differs, 0, 0)] for name, call in calls.items()}
    timings = race(trials, seconds, may_fail=()).timings
    if timings["bundle"][0].error:
        raise RuntimeError(f"in {case}, the bundle's result is not the JIT's")
    ours, jit = (statistics.median(timings[name][0].times) for name in ("bundle", "jit"))
    measured = f"{ours / jit:.2f}x: {ours * 1e6:,.1f} us against {jit * 1e6:,.1f}"
    return Goal("A bundle's time, to the JIT's", case, f"{MOST}x", ours / jit, measured, ours <= MOST * jit)


def main(seconds: Annotated[float, typer.Option(min=0.01, help="Time for each case.")] = 3.0) -> None:
    """Builds linear and moe for this CPU, and times them beside `tz.ops`, on all allowed cores."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as folder:
        recipe = recipe_of({"ops": {"linear": {"x": "bf16"}, "moe": {}}}, Path())
        ship(recipe, Path(folder), os.cpu_count() or 1, lambda *_: None)
        ops = kernels.get_local_kernel(Path(folder))
        goals = [_goal(case, calls, seconds) for case, calls in _cases(ops)]
    Console().print(goals_table(goals))


if __name__ == "__main__":
    typer.run(main)
