"""The suite of `--plain`: the examples' matmul and attention on this CPU, beside PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import terrazzo as tz
from terrazzo.bench.examples import load_example
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.packages import thread_count
from terrazzo.bench.report import OURS, Goal, Report, count_threads
from terrazzo.bench.timing import medians

MOST = 1.05  # of torch's time: a match, within the noise
TOLERANCE = 1e-5
SIZES, MATMUL_BLOCKS = (1024, 2048), (128, 128, 128)
HEADS, ATTENTION_SHAPES, ATTENTION_BLOCKS = 8, ((1024, 64), (1024, 128), (2048, 64), (2048, 128)), (128, 64)


class Case(NamedTuple):
    name: str
    flops: int
    launch: Callable[[], None]
    out: torch.Tensor
    peer: Callable[[], torch.Tensor]


def _cases() -> Iterator[Case]:
    matmul, attend = load_example("03_matmul")["matmul"], load_example("04_attention")["attend"]
    for size in SIZES:
        a, b, out, theirs = torch.randn(4, size, size)
        grid = [tz.cdiv(size, block) for block in MATMUL_BLOCKS[:2]]
        launch = partial(matmul[*grid], a, b, out, *MATMUL_BLOCKS)
        yield Case(f"matmul {size}^3", 2 * size**3, launch, out, partial(torch.matmul, a, b, out=theirs))
    for tokens, width in ATTENTION_SHAPES:
        q, k, v, out = torch.randn(4, HEADS, tokens, width)
        launch = partial(
            attend[tz.cdiv(tokens, ATTENTION_BLOCKS[0]), HEADS], q, k, v, out, width, *ATTENTION_BLOCKS
        )
        peer = partial(
            torch.nn.functional.scaled_dot_product_attention, q[None], k[None], v[None], is_causal=True
        )
        yield Case(
            f"causal attention {HEADS}x{tokens}x{width}", 2 * HEADS * tokens**2 * width, launch, out, peer
        )


def _goal(case: Case, threads: int, seconds: float) -> Goal:
    def ours() -> torch.Tensor:
        case.launch()
        return case.out

    def is_right(result: Any) -> bool:
        return bool(((result - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())

    with thread_count(threads):
        expected = case.peer().clone()
        times = medians({OURS: ours, "torch": case.peer}, is_right, seconds)
    ratio, rates = times[OURS] / times["torch"], [case.flops / each / 1e9 for each in times.values()]
    measured = f"{ratio:.2f}x: {rates[0]:.0f} GFLOP/s against {rates[1]:.0f}"
    where = f"{case.name}, {count_threads(threads)}"
    return Goal(
        "A plain float32 kernel's time, to torch's", where, f"{MOST}x", ratio, measured, ratio <= MOST
    )


def run(options: Options, progress: Progress) -> Report:
    torch.manual_seed(0)
    goals = []
    for case in _cases():
        progress(f"plain: {case.name}")
        goals += [_goal(case, threads, options.seconds) for threads in options.thread_counts()]
    return Report(goals)
