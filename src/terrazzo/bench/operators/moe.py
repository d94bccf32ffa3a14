"""The benchmark of `moe`: bf16 tokens through block-scaled FP8 experts."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.memory import CACHE_PASSES, aligned_copy, last_level_cache
from terrazzo.bench.operands import Array, Fp8Experts
from terrazzo.bench.operators.benchmark import Benchmark, Contender, Entry, Shape, Speedup, speed_goals
from terrazzo.bench.packages import load, to_numpy, to_torch
from terrazzo.bench.timing import Trial
from terrazzo.ops import QuantizedTensor, moe, quantize
from terrazzo.ops.fused_moe import reference
from terrazzo.ops.gemm.reference import relative_row_error

EXPERTS, TOP_K, SCHEME = 64, 8, "fp8-block128"
TOLERANCE, BANDWIDTH_SHARE = 1e-2, 0.70
SPEEDUPS = [
    Speedup(f"M = {m}", [m], "terrazzo", factor, ["torch-f32"], "a torch f32 loop")
    for m, factor in {1: 3, 16: 2, 512: 1.2}.items()
]


def _random_experts(rows: int, columns: int) -> Fp8Experts:
    """Make each expert a rotation of one random matrix: quicker to make, and no quicker to multiply."""
    one = quantize(operands.weights(rows, columns), SCHEME)
    codes, scale = (
        np.stack([np.roll(part, expert) for expert in range(EXPERTS)]) for part in (one.data, one.scale)
    )
    return Fp8Experts(aligned_copy(codes), scale)


@dataclass(frozen=True)
class Batch:
    """Tokens, and routings that calls use in turn: the first token meets every expert before any again."""

    x: Array
    weights: Array
    choices: Sequence[Array]
    last_row: Array  # of the result for the first choices

    @classmethod
    def random(cls, tokens: int, w1: Fp8Experts, w2: Fp8Experts) -> "Batch":
        generator, x = np.random.default_rng(tokens), operands.activations(tokens, w1.codes.shape[2])
        weights, ids = reference.route(generator.standard_normal((tokens, EXPERTS)), TOP_K, renormalize=True)
        order = np.concatenate([ids[0], generator.permutation(np.setdiff1d(np.arange(EXPERTS), ids[0]))])
        ranks = np.argsort(order)[ids]
        choices = [order[(ranks + turn) % EXPERTS].astype(np.int32) for turn in range(0, EXPERTS, TOP_K)]
        return cls(
            x, weights.astype(np.float32), choices, reference.moe(x[-1:], w1, w2, weights[-1:], ids[-1:])
        )


@dataclass(frozen=True)
class MoeProblem:
    w1: Fp8Experts
    w2: Fp8Experts
    batches: Sequence[Batch]

    def entry(
        self, setup: str, weight_bytes: int, convert: Callable[[Array], Any], call: Callable[..., Any]
    ) -> Entry:
        """Make a contender's trials. Only `call(x, topk_weights, topk_ids)` is timed."""

        def trial(batch: Batch) -> Trial:
            x, weights = convert(batch.x), convert(batch.weights)
            choices = itertools.cycle([convert(ids) for ids in batch.choices])
            return Trial(
                len(batch.x),
                call=lambda: call(x, weights, next(choices)),
                error=lambda result: relative_row_error(to_numpy(result)[-1:], batch.last_row),
                nbytes=weight_bytes // EXPERTS * len(np.unique(batch.choices[0])),
                flops=2 * batch.weights.size * (self.w1.codes[0].size + self.w2.codes[0].size),
            )

        out_of_cache = weight_bytes >= CACHE_PASSES * last_level_cache()
        return Entry(setup, [trial(batch) for batch in self.batches], 1, out_of_cache)


def _problems(shape: Shape, batches: Sequence[int]) -> dict[str, MoeProblem]:
    hidden, inner = shape
    w1, w2 = _random_experts(2 * inner, hidden), _random_experts(hidden, inner)
    problem = MoeProblem(w1, w2, [Batch.random(tokens, w1, w2) for tokens in batches])
    return {f"{hidden}x{inner}, top {TOP_K} of {EXPERTS}": problem}


def _terrazzo(problem: MoeProblem, threads: int, *, packed: bool = True) -> Entry:
    layers = [QuantizedTensor(each.codes, each.scale, SCHEME) for each in (problem.w1, problem.w2)]
    w1, w2 = (each.packed() if packed else each for each in layers)
    return problem.entry(
        f"bf16 tokens and output, {SCHEME} weights {'packed' if packed else 'as a checkpoint holds them'}",
        sum(each.nbytes for each in layers),
        aligned_copy,
        lambda x, weights, ids: moe(x, w1, w2, weights, ids),
    )


def _torch(problem: MoeProblem, threads: int) -> Entry:
    torch = load("torch")
    linear, silu = torch.nn.functional.linear, torch.nn.functional.silu
    w1, w2 = (
        [to_torch(aligned_copy(layer[expert].astype(np.float32))) for expert in range(EXPERTS)]
        for layer in (problem.w1, problem.w2)
    )

    def call(x: Any, weights: Any, ids: Any) -> Any:
        order, counts = ids.flatten().argsort(), ids.flatten().bincount().tolist()
        groups = zip(
            (order // TOP_K).split(counts), weights.flatten()[order, None].split(counts), strict=True
        )
        out = torch.zeros_like(x)
        for expert, (tokens, factors) in enumerate(groups):
            if counts[expert]:
                gate, up = linear(x[tokens], w1[expert]).chunk(2, dim=1)
                out.index_add_(0, tokens, linear(silu(gate) * up * factors, w2[expert]))
        return out

    return problem.entry(
        "one sort, then linear, silu, linear and index_add_ for each expert that has tokens, all in float32",
        sum(each.nbytes for each in (*w1, *w2)),
        lambda array: to_torch(array.astype(np.int64 if array.dtype.kind == "i" else np.float32)),
        call,
    )


MOE = Benchmark(
    name="moe",
    dimensions=("D", "I"),
    shapes=[(2048, 768)],
    problems=_problems,
    contenders=[
        Contender("terrazzo", _terrazzo, TOLERANCE),
        Contender("terrazzo-unpacked", partial(_terrazzo, packed=False), TOLERANCE),
        Contender("torch-f32", _torch, TOLERANCE, package="torch"),
    ],
    goals=partial(speed_goals, speedups=SPEEDUPS, gemv_bandwidth=BANDWIDTH_SHARE),
    batches=(1, 16, 512),
)
