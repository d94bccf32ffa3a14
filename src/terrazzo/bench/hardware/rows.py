"""The problems of the memory-bound operators, which work row by row."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from terrazzo import ops
from terrazzo.bench.hardware.problem import Judge, Problem, bytes_of, direct, lineup, sampled_rows
from terrazzo.bench.operands import BLOCK, E4M3_MAX, FP8_GROUP, SAMPLED_ROWS, Array
from terrazzo.bench.operands import sample as sample_of
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.quantization import reference as quantization
from terrazzo.ops.quantization.reference import dequantize
from terrazzo.ops.rowwise import reference as rowwise
from terrazzo.ops.sampling import reference as sampling

_HEAD = 128


def quantize(half: torch.dtype, rows: int, columns: int) -> Problem:
    def ours(x: Any) -> Any:
        result = ops.quantize(x, FP8_GROUP)
        return result.data, result.scale

    def eager(x: Any) -> Any:
        groups = x.view(rows, -1, BLOCK)
        scale = groups.abs().amax(2).float() / E4M3_MAX
        return (groups / scale[..., None]).to(torch.float8_e4m3fn).view(rows, columns), scale

    def judge(x: Array) -> Judge:
        at = sample_of(rows, SAMPLED_ROWS)
        expected = dequantize(*quantization.quantize(x[at], FP8_GROUP), FP8_GROUP)
        return lambda codes, scale: relative_row_error(dequantize(codes[at], scale[at], FP8_GROUP), expected)

    x = torch.randn(rows, columns, dtype=half)
    return Problem((x,), judge, lineup(direct(ours), direct(eager), "quantize"), 3 * x.numel())


def rms_norm(half: torch.dtype, rows: int, columns: int) -> Problem:
    def eager(x: Any, weight: Any) -> Any:
        return functional.rms_norm(x, (columns,), weight, 1e-6)

    def judge(x: Array, weight: Array) -> Judge:
        return sampled_rows(rows, lambda at: rowwise.rms_norm(x[at], weight))

    x, weight = torch.randn(rows, columns, dtype=half), torch.randn(columns, dtype=half)
    return Problem((x, weight), judge, lineup(direct(ops.rms_norm), direct(eager), "rms_norm"), 2 * x.nbytes)


def silu_mul(half: torch.dtype, rows: int, columns: int) -> Problem:
    def judge(gate: Array, up: Array) -> Judge:
        return sampled_rows(rows, lambda at: rowwise.silu_mul(gate[at], up[at]))

    gate, up = torch.randn(2, rows, columns, dtype=half)
    contenders = lineup(direct(ops.silu_mul), direct(lambda gate, up: functional.silu(gate) * up), "silu_mul")
    return Problem((gate, up), judge, contenders, 3 * gate.nbytes)


def rope(half: torch.dtype, rows: int, heads: int) -> Problem:
    def eager(x: Any, cos: Any, sin: Any, positions: Any) -> Any:
        cos, sin = (table[positions][:, None].to(half) for table in (cos, sin))
        first, second = x.chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2)

    def judge(x: Array, cos: Array, sin: Array, positions: Array) -> Judge:
        return sampled_rows(rows, lambda at: rowwise.rope(x[at], cos, sin, positions[at]))

    x, angles = torch.randn(rows, heads, _HEAD, dtype=half), torch.randn(rows, _HEAD // 2) * 4
    operands = (x, angles.cos(), angles.sin(), torch.randperm(rows, dtype=torch.int32))
    return Problem(operands, judge, lineup(direct(ops.rope), direct(eager), "rope"), bytes_of(x, *operands))


def _copies_of_each(rows: int, copies: int) -> torch.Tensor:
    return torch.randperm(rows * copies, dtype=torch.int32) % rows


def gather_scale(half: torch.dtype, rows: int, columns: int, copies: int) -> Problem:
    def eager(x: Any, indices: Any, scores: Any) -> Any:
        return x[indices] * scores[:, None].to(half)

    def judge(x: Array, indices: Array, scores: Array) -> Judge:
        return sampled_rows(len(indices), lambda at: rowwise.gather_scale(x, indices[at], scores[at]))

    x = torch.randn(rows, columns, dtype=half)
    operands = (x, _copies_of_each(rows, copies), torch.randn(rows * copies))
    contenders = lineup(direct(ops.gather_scale), direct(eager), "gather_scale")
    return Problem(operands, judge, contenders, (1 + copies) * x.nbytes)


def scatter_add(half: torch.dtype, rows: int, columns: int, copies: int) -> Problem:
    def ours(out: Any, x: Any, indices: Any) -> Any:
        ops.scatter_add(out, x, indices)
        return out

    def judge(out: Array, x: Array, indices: Array) -> Judge:
        def summed(row: int) -> Array:
            own = x[indices == row]
            return rowwise.scatter_add(out[row, None], own, 0 * indices[: len(own)])

        return sampled_rows(rows, lambda at: np.concatenate([summed(row) for row in at]))

    out, x = torch.randn(rows, columns, dtype=half), torch.randn(rows * copies, columns, dtype=half)
    contenders = lineup(
        direct(ours), direct(lambda out, x, indices: out.index_add_(0, indices, x)), "scatter_add"
    )
    return Problem((out, x, _copies_of_each(rows, copies)), judge, contenders, bytes_of(out, out, x))


def sample(half: torch.dtype, rows: int, vocabulary: int) -> Problem:
    def ours(logits: Any, uniforms: Any, top_p: Any) -> Any:
        return ops.sample(logits, uniforms, top_p=top_p)

    def eager(logits: Any, uniforms: Any, top_p: Any) -> Any:
        weights = logits.softmax(1)
        ranked = weights.sort(1, descending=True).values
        floor = ranked.gather(1, torch.searchsorted(ranked.cumsum(1), top_p[:, None]))
        sums = (weights * (weights >= floor)).cumsum(1)
        return torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True)[:, 0]

    def judge(logits: Array, uniforms: Array, top_p: Array) -> Judge:
        wanted = {
            at: sampling.probabilities(logits[at], top_p=top_p[at]) for at in sample_of(rows, SAMPLED_ROWS)
        }
        return lambda tokens: max(
            sampling.draw_error(each, uniforms[at], int(tokens[at])) for at, each in wanted.items()
        )

    operands = torch.randn(rows, vocabulary) * 4, torch.rand(rows), torch.full((rows,), 0.9)
    return Problem(operands, judge, lineup(direct(ours), direct(eager), None), bytes_of(*operands))


def penalize(half: torch.dtype, rows: int, vocabulary: int, seen: int) -> Problem:
    def ours(logits: Any, tokens: Any, counts: Any, frequency: Any) -> Any:
        return ops.penalize(logits, tokens, counts, frequency=frequency)

    def eager(logits: Any, tokens: Any, counts: Any, frequency: Any) -> Any:
        return logits.scatter_add(1, tokens, counts * -frequency[:, None])

    def judge(logits: Array, tokens: Array, counts: Array, frequency: Array) -> Judge:
        expected = sampling.penalize(logits, tokens, counts, np.ones(rows), np.zeros(rows), frequency)
        return sampled_rows(rows, expected.__getitem__)

    tokens = torch.stack([torch.randperm(vocabulary)[:seen] for _ in range(rows)])
    operands = torch.randn(rows, vocabulary), tokens, torch.randint(4, (rows, seen)), torch.rand(rows)
    return Problem(operands, judge, lineup(direct(ours), direct(eager), None), 2 * operands[0].nbytes)
