"""The suite of `--long-context`: how the steps of DeepSeek's sparse models grow with their context.

The models are a few layers at the published widths, with few experts. Weights and caches are random, and the
steps go through the engine's runner.
"""

import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from statistics import median
from typing import Any

import numpy as np

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.memory import PeakMemory
from terrazzo.bench.report import Goal, Report, Table, count_threads
from terrazzo.engine.cache_layout import CacheLayout, Limits, cache_groups, plan_layout
from terrazzo.engine.placement import Placement
from terrazzo.engine.runner import Runner, Step
from terrazzo.formats.dtypes import float32
from terrazzo.models.config import Config
from terrazzo.models.registry import architecture_of
from terrazzo.models.weights import Embedding, Experts, Linear, Matrix, Tensor, Weights
from terrazzo.ops import QuantizedTensor, quantize
from terrazzo.runtime import set_num_threads
from terrazzo.runtime.streams.profiles import profile

CONTEXTS, CHUNK = (2000, 8000, 32000), 32
ROUNDS, _WARM_STEPS = 5, 4
# How much the time outside the indexer may grow, which leaves room for a noisy machine.
FLAT = 1.15
_INDEXER = "top_k_rows"

_FEW = {"vocab_size": 1024, "n_routed_experts": 8}
MODELS: dict[str, dict[str, Any]] = {
    "DeepSeek-V4-Flash": _FEW
    | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 0,
    },
    "DeepSeek-V3.2": _FEW
    | {
        "model_type": "deepseek_v32",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
}


class RandomWeights(Weights):
    """Gaussian weights of any name and shape: matrices in fp8-block128, and experts in `expert_scheme`."""

    dtype = float32

    def __init__(self, expert_scheme: str) -> None:
        self._expert_scheme = expert_scheme
        self._values = np.random.default_rng(0).standard_normal(1_000_003, np.float32)

    def gaussian(self, *shape: int) -> Any:
        return np.resize(self._values, shape)

    def __contains__(self, name: str) -> bool:
        return True

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.gaussian(*shape) / (shape[-1] ** 0.5 if len(shape) > 1 else 1)

    def matrix(self, name: str, N: int, K: int) -> Matrix:
        return quantize(self.tensor(name, N, K), "fp8-block128")

    def place(self, matrix: Matrix) -> Matrix:
        return matrix.packed() if isinstance(matrix, QuantizedTensor) else matrix

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        return Linear(self.place(self.matrix(name, N, K)), self.gaussian(N) if bias else None)

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        return Embedding(self.gaussian(V, D), self.dtype)

    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        return self.linear(name, V, D)

    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        shapes = (E, 2 * width, D), (E, D, width)
        w1, w2 = (self.place(quantize(self.tensor(name, *each), self._expert_scheme)) for each in shapes)
        return Experts(w1, w2, options)


@dataclass(frozen=True)
class Figures:
    """One step of `tokens` that ends at `context`: its median seconds, and the memory that it adds."""

    model: str
    tokens: int
    context: int
    indexer: float
    rest: float
    cache_bytes: int
    peak_bytes: int
    is_finite: bool


def _runner(name: str) -> Runner:
    architecture, config = architecture_of(Config(MODELS[name], name))
    model = architecture(config, weights := RandomWeights("mxfp4" if "V4" in name else "fp8-block128"))
    groups = cache_groups(model.needs)
    pages = [group.peak(max(CONTEXTS), CHUNK) for group in groups]
    budget = sum(count * group.page_bytes for count, group in zip(pages, groups, strict=True))
    limits = Limits(budget, max(CONTEXTS), 1, CHUNK)
    runner = Runner(model, plan_layout(groups, limits, model.max_length, budget, 0), Placement())
    for pool in runner.pools.values():
        pool[...] = weights.gaussian(prod(pool.shape)).reshape(pool.shape)
    return runner


def _step(layout: CacheLayout, tokens: int, context: int) -> Step:
    """A windowed pool has only the pages that a step reads, so its table goes round them."""
    tables = {
        group.window: [array("i", (page % group.pages for page in range(-(-context // group.page_size))))]
        for group in layout.groups
    }
    return Step(array("i", range(tokens)), [tokens], [context], tables, [0], [tokens - 1], [1])


def _measure(name: str, runner: Runner, tokens: int) -> Iterator[Figures]:
    steps, peaks = {context: _step(runner.layout, tokens, context) for context in CONTEXTS}, {}
    for _ in range(_WARM_STEPS):  # compiles, and records the graphs
        runner.run(steps[min(CONTEXTS)])
    memory = PeakMemory()
    for context, step in steps.items():
        for _ in range(_WARM_STEPS if tokens == 1 else 1):
            runner.run(step)
        peaks[context] = memory.extra()
    times: dict[int, list[tuple[float, float]]] = {context: [] for context in CONTEXTS}
    is_finite = True
    for _ in range(ROUNDS * (4 if tokens == 1 else 1)):
        for context, step in steps.items():
            with profile(None, summary=False) as trace:
                start = time.perf_counter()
                logits = runner.run(step)
                seconds = time.perf_counter() - start
            indexer = sum(span.end - span.start for span in trace.spans if _INDEXER in span.name)
            times[context].append((indexer, seconds - indexer))
            is_finite &= bool(np.isfinite(logits).all())
    for context in CONTEXTS:
        indexer, rest = map(median, zip(*times[context], strict=True))
        cache = sum(group.peak(context, CHUNK) * group.page_bytes for group in runner.layout.groups)
        yield Figures(name, tokens, context, indexer, rest, cache, peaks[context], is_finite)


def run(options: Options, progress: Progress) -> Report:
    set_num_threads(threads := max(options.thread_counts()))
    figures, goals = [], []
    for name in MODELS:
        progress(f"Building {name}")
        runner = _runner(name)
        for tokens, phase in ((1, "decode"), (CHUNK, f"prefill of {CHUNK}")):
            progress(f"Timing {phase}")
            figures += (own := list(_measure(name, runner, tokens)))
            growth = own[-1].rest / own[0].rest
            title = f"Time outside the indexer, at {CONTEXTS[-1]:,} tokens to {CONTEXTS[0]:,}"
            goals.append(
                Goal(title, f"{name}, {phase}", f"{FLAT}x", growth, f"{growth:.2f}x", growth <= FLAT)
            )
    header = "Model", "Tokens", "Context", "Indexer, ms", "The rest, ms", "KV cache, MB", "More memory, MB"
    rows = [
        (
            *(each.model, each.tokens, f"{each.context:,}"),
            *(f"{1e3 * seconds:.1f}" for seconds in (each.indexer, each.rest)),
            *(f"{size / 1e6:.0f}" for size in (each.cache_bytes, each.peak_bytes)),
        )
        for each in figures
    ]
    table = Table(f"One step, on {count_threads(threads)}", header, rows, is_grouped=True)
    data = {"environment": describe_environment(), "threads": threads, "steps": figures}
    return Report(goals, data, [table], all(each.is_finite for each in figures))
