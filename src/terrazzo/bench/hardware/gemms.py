"""The problems of the GEMMs and of the mixture of experts."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from terrazzo import ops
from terrazzo.bench.hardware.problem import (
    Call,
    Judge,
    Problem,
    bytes_of,
    dequantized,
    direct,
    lineup,
    random_fp8,
)
from terrazzo.bench.operands import (
    FP8_BLOCK,
    FP8_GROUP,
    Array,
    Fp8Experts,
    dequantized_rows,
    product_error,
    sample,
)
from terrazzo.ops.fused_moe import reference as experts
from terrazzo.ops.gemm.reference import relative_row_error

# On an H100, cuBLAS's block-scaled time should be at least this multiple of ours, for up to this many rows.
_W8A8_GOALS = ((128, 1.5), (4096, 1.0))


def linear_w8a8(half: torch.dtype, m: int, n: int, k: int) -> Problem:
    return _w8a8(m, n, k, "exact")


def linear_w8a8_fast(half: torch.dtype, m: int, n: int, k: int) -> Problem:
    return _w8a8(m, n, k, "fast")


def _w8a8(m: int, n: int, k: int, precision: str) -> Problem:
    def ours(x: Any, x_scale: Any, w: Any, w_scale: Any) -> Call:
        weights = ops.QuantizedTensor(w, w_scale, FP8_BLOCK).packed()
        return partial(ops.linear, ops.QuantizedTensor(x, x_scale, FP8_GROUP), weights, precision=precision)

    def cublas(x: Any, x_scale: Any, w: Any, w_scale: Any) -> Call:
        # cuBLAS takes the activations' scales column-major, and needs M and K / 128 to be multiples of 4.
        scales = x_scale.t().contiguous().t(), w_scale.t()
        return partial(torch._scaled_mm, x, w.t(), *scales, out_dtype=torch.bfloat16)

    def judge(x: Array, x_scale: Array, w: Array, w_scale: Array) -> Judge:
        rows = dequantized_rows(x, x_scale, FP8_GROUP), dequantized_rows(w, w_scale, FP8_BLOCK)
        return lambda result: product_error(result, *rows, (m, n))

    operands = (*random_fp8(m, k, block_rows=1), *random_fp8(n, k))
    contenders = lineup(ours, cublas, "linear_w8a8")
    goal = next((ratio for most, ratio in _W8A8_GOALS if m <= most), None)
    return Problem(operands, judge, contenders, bytes_of(*operands) + 2 * m * n, 2 * m * n * k, goal=goal)


def linear_w8a16(half: torch.dtype, m: int, n: int, k: int) -> Problem:
    def ours(x: Any, w: Any, scale: Any) -> Call:
        return partial(ops.linear, x, ops.QuantizedTensor(w, scale, FP8_BLOCK).packed())

    def cublas(x: Any, w: Any, scale: Any) -> Call:
        return partial(functional.linear, x, dequantized(w, scale, half))

    def judge(x: Array, w: Array, scale: Array) -> Judge:
        weight = dequantized_rows(w, scale, FP8_BLOCK)
        return lambda result: product_error(result, x.__getitem__, weight, (m, n))

    operands = (torch.randn(m, k, dtype=half), *random_fp8(n, k))
    contenders = lineup(ours, cublas, "linear")
    return Problem(operands, judge, contenders, bytes_of(*operands) + 2 * m * n, 2 * m * n * k)


def linear_16(half: torch.dtype, m: int, n: int, k: int) -> Problem:
    def judge(x: Array, w: Array) -> Judge:
        return lambda result: product_error(result, x.__getitem__, w.__getitem__, (m, n))

    operands = (torch.randn(m, k, dtype=half), torch.randn(n, k, dtype=half))
    contenders = lineup(direct(ops.linear), direct(functional.linear), "linear")
    return Problem(operands, judge, contenders, bytes_of(*operands) + 2 * m * n, 2 * m * n * k)


def _worst_product(results: Any, xs: Any, ws: Array) -> float:
    errors = [
        product_error(result, x.__getitem__, w.__getitem__, (len(x), len(w)))
        for result, x, w in zip(results, xs, ws, strict=True)
    ]
    return float(np.max(errors))  # keeps a NaN


def batched_linear(half: torch.dtype, batch: int, m: int, n: int, k: int) -> Problem:
    operands = (torch.randn(batch, m, k, dtype=half), torch.randn(batch, n, k, dtype=half))
    contenders = lineup(
        direct(ops.batched_linear), lambda x, w: partial(torch.bmm, x, w.mT), "batched_linear"
    )

    def judge(x: Array, w: Array) -> Judge:
        return lambda result: _worst_product(result, x, w)

    outputs = batch * m * n
    return Problem(operands, judge, contenders, bytes_of(*operands) + 2 * outputs, 2 * outputs * k)


def grouped_linear(half: torch.dtype, groups: int, m: int, n: int, k: int) -> Problem:
    def grouped_mm(x: Any, w: Any, sizes: Any) -> Call:
        return lambda: torch._grouped_mm(x, w.mT, sizes.cumsum(0, dtype=torch.int32))

    def judge(x: Array, w: Array, sizes: Array) -> Judge:
        cuts = np.cumsum(sizes)[:-1]
        return lambda result: _worst_product(np.split(result, cuts), np.split(x, cuts), w)

    mean = m // groups
    sizes = torch.tensor([mean - mean // 3, mean + mean // 3] * (groups // 2), dtype=torch.int32)
    operands = (torch.randn(m, k, dtype=half), torch.randn(groups, n, k, dtype=half), sizes)
    contenders = lineup(direct(ops.grouped_linear), grouped_mm, "grouped_linear")
    return Problem(operands, judge, contenders, bytes_of(*operands) + 2 * m * n, 2 * m * n * k)


def sort_by_expert(ids: Any, count: int) -> tuple[Any, Any]:
    """Return the order that sorts the router's choices by expert, and where each expert's run ends."""
    chosen, order = ids.flatten().sort(stable=True)
    every = torch.arange(count, dtype=ids.dtype, device=ids.device)
    return order, torch.searchsorted(chosen, every, right=True, out_int32=True)


def _random_choices(tokens: int, count: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    logits, ids = torch.randn(tokens, count).topk(k)
    return logits.softmax(1), ids.int()


def moe(half: torch.dtype, tokens: int, count: int, k: int, hidden: int, inner: int) -> Problem:
    def ours(x: Any, w1: Any, scale1: Any, w2: Any, scale2: Any, weights: Any, ids: Any) -> Call:
        w1, w2 = (ops.QuantizedTensor(*each, FP8_BLOCK).packed() for each in ((w1, scale1), (w2, scale2)))
        return partial(ops.moe, x, w1, w2, weights, ids)

    def grouped_mm(x: Any, w1: Any, scale1: Any, w2: Any, scale2: Any, weights: Any, ids: Any) -> Call:
        w1, w2 = dequantized(w1, scale1, half).mT, dequantized(w2, scale2, half).mT

        def call() -> Any:
            order, ends = sort_by_expert(ids, count)
            gate, up = torch._grouped_mm(x[order // k], w1, ends).chunk(2, 1)
            rows = torch._grouped_mm(functional.silu(gate) * up, w2, ends)
            return (rows[order.argsort()].view(tokens, k, hidden) * weights[..., None]).sum(1).to(half)

        return call

    def judge(
        x: Array, w1: Array, scale1: Array, w2: Array, scale2: Array, weights: Array, ids: Array
    ) -> Judge:
        rows = sample(tokens, 1)  # each token decodes k experts
        expected = experts.moe(
            x[rows], Fp8Experts(w1, scale1), Fp8Experts(w2, scale2), weights[rows], ids[rows]
        )
        return lambda result: relative_row_error(result[rows], expected)

    matrices = (*random_fp8(count, 2 * inner, hidden), *random_fp8(count, hidden, inner))
    operands = (torch.randn(tokens, hidden, dtype=half), *matrices, *_random_choices(tokens, count, k))
    contenders = lineup(ours, grouped_mm, "moe")
    nbytes = bytes_of(*operands) + 2 * tokens * hidden
    return Problem(operands, judge, contenders, nbytes, 6 * tokens * k * hidden * inner, tolerance=1e-2)


def moe_route(half: torch.dtype, tokens: int, count: int, k: int) -> Problem:
    def judge(logits: Array) -> Judge:
        weights, ids = experts.route(logits, k)
        return lambda *result: relative_row_error(result[0], weights) + float(np.any(result[1] != ids))

    contenders = lineup(
        direct(ops.moe_route, k=k), direct(lambda logits: tuple(logits.softmax(1).topk(k))), "moe_route", k=k
    )
    # Logits are distinct and far enough apart that rounding cannot change their order.
    logits = (torch.rand(tokens, count).argsort(1) / count - 0.5) * (2 + 14 * torch.rand(tokens, 1))
    return Problem((logits,), judge, contenders, logits.nbytes + 8 * tokens * k, tolerance=1e-5)


def moe_sort(half: torch.dtype, tokens: int, count: int, k: int) -> Problem:
    block = 32

    def eager(weights: Any, ids: Any) -> Any:
        order, ends = sort_by_expert(ids, count)
        sizes = ends.diff(prepend=ends.new_zeros(1))
        padding = -sizes % block
        shifts = (padding.cumsum(0) - padding)[ids.flatten()[order]]
        places = torch.arange(tokens * k, device=ids.device) + shifts
        entries = ids.new_full((tokens * k + count * block,), k << 24 | tokens)
        entries.scatter_(0, places, ((order % k << 24) | order // k).int())
        return entries, weights.new_zeros(len(entries)).scatter_(0, places, weights.flatten()[order])

    def judge(weights: Array, ids: Array) -> Judge:
        entries, factors, _ = experts.sort(weights, ids, block)
        used = slice(len(entries))
        return lambda *result: float(np.any(result[0][used] != entries) or np.any(result[1][used] != factors))

    operands = _random_choices(tokens, count, k)
    contenders = lineup(direct(ops.moe_sort, experts=count, block_size=block), direct(eager), None)
    return Problem(operands, judge, contenders, 2 * bytes_of(*operands), tolerance=0)
