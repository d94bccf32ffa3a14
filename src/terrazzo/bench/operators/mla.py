"""The benchmark of latent attention: DeepSeek-V4's sparse prefill, and V3's paged decode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench import operands
from terrazzo.bench.operands import Array
from terrazzo.bench.operators.benchmark import (
    Benchmark,
    Contender,
    Entry,
    Measurement,
    Shape,
    Speedup,
    failed_if_wrong,
    speed_goals,
)
from terrazzo.bench.packages import load, to_numpy, to_torch
from terrazzo.bench.report import OURS, Goal
from terrazzo.bench.timing import Trial
from terrazzo.ops import PackedRows, paged_mla, sparse_mla
from terrazzo.ops.attn.mla import reference
from terrazzo.ops.attn.mla.kv_cache import PACKED_CODES, ROPE_WIDTH, SCALE_GROUP, VALUE_WIDTH
from terrazzo.ops.gemm.reference import relative_row_error

TOLERANCE, FMA_SHARE = 1e-2, 0.80
SPEEDUP = Speedup("Attention", None, "terrazzo", 1.15, ["torch-f32", "torch-f32-batched"], "torch f32")
# A token of the sparse prefill names this share of the pool.
SPARSITY = 8
PAGE_SIZE, DECODE_WIDTH = 64, 576


@dataclass(frozen=True)
class MlaProblem:
    """One attention problem: `q` and `pages` in float32, and token t's pages in `indices[t]`."""

    q: Array
    pages: Array
    indices: Array
    keys: int
    sink: Array | None
    setup: str
    ours: Callable[[], Array]

    def entry(self, setup: str, call: Callable[[], Any]) -> Entry:
        tokens, heads, width = self.q.shape
        rows = self.pages[self.indices[-1]].reshape(-1, width)[: self.keys]
        last, _ = reference.attention(self.q[-1:], [rows], sink=self.sink)
        flops = 2 * tokens * heads * self.keys * (width + VALUE_WIDTH)
        trial = Trial(tokens, call, lambda out: relative_row_error(to_numpy(out)[-1:], last), 0, flops)
        return Entry(setup, [trial], copies=1, out_of_cache=False)


def _packed_rows(*leading: int) -> tuple[PackedRows, Array]:
    """Return random packed FP8 rows, and their values in float32."""
    values = operands.activations(int(np.prod(leading)), VALUE_WIDTH).reshape(*leading, VALUE_WIDTH)
    codes, groups = (values * 32).astype(ml_dtypes.float8_e4m3fn), PACKED_CODES // SCALE_GROUP
    scales = np.random.default_rng(0).integers(119, 125, (*leading, groups))
    codes.view(np.uint8)[..., PACKED_CODES : PACKED_CODES + groups] = scales
    rows = PackedRows(codes, values[..., -ROPE_WIDTH:].copy())
    return rows, reference.unpack(*rows).astype(np.float32)


def _sparse_prefill(tokens: int, heads: int, keys: int) -> MlaProblem:
    generator = np.random.default_rng(tokens)
    (q, q_values), (kv, kv_values) = _packed_rows(tokens, heads), _packed_rows(SPARSITY * keys)
    indices = np.stack([generator.choice(len(kv_values), keys, replace=False) for _ in range(tokens)])
    sink = generator.uniform(0, 9, heads).astype(np.float32)
    ours = partial(sparse_mla, q, kv, indices.astype(np.int32), sink=sink)
    return MlaProblem(q_values, kv_values[:, None], indices, keys, sink, "packed FP8 rows, bf16 output", ours)


def _decode(tokens: int, heads: int, keys: int) -> MlaProblem:
    """Make a decode problem. Each sequence has pages of its own, with equal values for a quick set-up."""
    pages = -(-keys // PAGE_SIZE)
    q = operands.activations(tokens * heads, DECODE_WIDTH).reshape(tokens, heads, -1) * ml_dtypes.bfloat16(2)
    kv = np.tile(operands.activations(pages * PAGE_SIZE + 1, DECODE_WIDTH)[1:], (tokens, 1))
    kv = kv.reshape(-1, PAGE_SIZE, DECODE_WIDTH)
    indices = np.random.default_rng(tokens).permutation(len(kv)).reshape(tokens, pages)
    lists = indices.ravel().astype(np.int32), np.arange(tokens + 1, dtype=np.int32) * pages
    last = np.full(tokens, (keys - 1) % PAGE_SIZE + 1, np.int32)
    ours = partial(paged_mla, q, kv, *lists, last_page_lens=last)
    setup = f"a bf16 cache in pages of {PAGE_SIZE}, bf16 output"
    return MlaProblem(q.astype(np.float32), kv.astype(np.float32), indices, keys, None, setup, ours)


def _problems(shape: Shape, batches: Sequence[int]) -> dict[str, MlaProblem]:
    heads, keys = shape
    return {
        f"{name}, {heads} heads, {tokens} x {keys} keys": make(tokens, heads, keys)
        for name, make in (("sparse prefill", _sparse_prefill), ("decode", _decode))
        for tokens in batches
    }


def _terrazzo(problem: MlaProblem, threads: int) -> Entry:
    return problem.entry(problem.setup, problem.ours)


def _torch(problem: MlaProblem, threads: int, *, batched: bool = False) -> Entry:
    torch, (tokens, heads, width) = load("torch"), problem.q.shape
    q, pages, indices = (to_torch(each) for each in (problem.q, problem.pages, problem.indices))
    step = tokens if batched else 1
    # Reused, since fresh memory of this size would cost page faults.
    gathered = torch.empty(step * indices.shape[1], *pages.shape[1:])
    scores = torch.empty(step, heads, problem.keys)
    rows = gathered.view(step, -1, width)[:, : problem.keys]

    def call() -> Any:
        out = torch.empty(tokens, heads, VALUE_WIDTH)
        for own in (slice(first, first + step) for first in range(0, tokens, step)):
            torch.index_select(pages, 0, indices[own].flatten(), out=gathered)
            torch.bmm(q[own] * width**-0.5, rows.transpose(1, 2), out=scores)
            weights = scores.softmax(-1)
            torch.bmm(weights, rows[..., :VALUE_WIDTH], out=out[own])
            if problem.sink is not None:
                lse = scores.amax(-1) - weights.amax(-1).log()
                out[own] *= torch.sigmoid(lse - to_torch(problem.sink))[..., None]
        return out

    setup = (
        f"index_select, bmm, softmax and bmm of {'all tokens at once' if batched else 'each token in turn'}"
    )
    return problem.entry(f"{setup}; queries and cache expanded to float32 beforehand", call)


def _goals(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    yield from speed_goals(measurements, [SPEEDUP])
    for one in (one for one in measurements if one.contender == OURS):
        share, target = one.fma_share, f"{FMA_SHARE:.0%} of FMA peak"
        goal = Goal(SPEEDUP.name, one.case, target, share, f"{share:.0%}", share >= FMA_SHARE)
        yield failed_if_wrong(goal, [one])


MLA = Benchmark(
    name="mla",
    dimensions=("heads", "keys"),
    shapes=[(128, 2048)],
    problems=_problems,
    contenders=[
        Contender("terrazzo", _terrazzo, TOLERANCE),
        Contender("torch-f32", _torch, TOLERANCE, package="torch"),
        Contender("torch-f32-batched", partial(_torch, batched=True), TOLERANCE, package="torch"),
    ],
    goals=_goals,
    batches=[64],
)
