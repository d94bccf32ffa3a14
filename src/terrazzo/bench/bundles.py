"""The suite of `--bundles`: a bundle's operators beside the JIT's. It needs the package `kernels`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import kernels
import torch
import typer

import terrazzo as tz
from terrazzo.bench import harness
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.report import Goal, Report
from terrazzo.bench.timing import medians
from terrazzo.bundle.builder.build import ship
from terrazzo.bundle.builder.recipe import recipe_of

SCHEME, MOST = "fp8-block128", 1.1
# M, N and K. The first is all overhead.
PRODUCTS = ((1, 16, 128), (1, 7168, 2048), (16, 7168, 2048), (512, 7168, 2048))
EXPERTS, TOP_K, HIDDEN, INNER = 16, 4, 2048, 768

Calls = dict[str, Callable[[], Any]]


def _weights(*shape: int) -> Any:
    return tz.quantize(torch.randn(shape, dtype=torch.bfloat16), SCHEME)


def _cases(ops: Any) -> Iterator[tuple[str, Calls]]:
    for m, n, k in PRODUCTS:
        x, w = torch.randn(m, k, dtype=torch.bfloat16), _weights(n, k)
        calls: Calls = {
            "jit": partial(tz.ops.linear, x, w),
            "bundle": partial(ops.linear, x, w.data, w.scale),
        }
        yield f"linear, M = {m}, {n}x{k}", calls
    stacks = _weights(EXPERTS, 2 * INNER, HIDDEN), _weights(EXPERTS, HIDDEN, INNER)
    shipped = [ops.QuantizedTensor(each.data, each.scale, SCHEME) for each in stacks]
    for tokens in (1, 32):
        x, (scores, ids) = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, EXPERTS).topk(TOP_K)
        routes = scores, ids.int()
        calls = {
            "jit": partial(tz.ops.moe, x, *stacks, *routes),
            "bundle": partial(ops.moe, x, *shipped, *routes),
        }
        yield f"moe, M = {tokens}", calls


def _goal(case: str, calls: Calls, seconds: float) -> Goal:
    times = medians(calls, partial(torch.equal, calls["jit"]()), seconds)
    ours, jit = times["bundle"], times["jit"]
    measured = f"{ours / jit:.2f}x: {ours * 1e6:,.1f} us against {jit * 1e6:,.1f}"
    return Goal("A bundle's time, to the JIT's", case, f"{MOST}x", ours / jit, measured, ours <= MOST * jit)


def run(options: Options, progress: Progress) -> Report:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as folder:
        progress("bundles: building")
        recipe = recipe_of({"ops": {"linear": {"x": "bf16"}, "moe": {}}}, Path())
        ship(recipe, Path(folder), os.cpu_count() or 1, lambda *_: None)
        progress("bundles: timing")
        ops = kernels.get_local_kernel(Path(folder))
        return Report([_goal(case, calls, options.seconds) for case, calls in _cases(ops)])


def main(seconds: Annotated[float, typer.Option(min=0.01, help="Time for each case.")] = 3.0) -> None:
    """Build linear and moe for this CPU, and time them beside `tz.ops`, on all allowed cores."""
    harness.main(Options(bundles=True, seconds=seconds))


if __name__ == "__main__":
    typer.run(main)
