"""The problems of the recurrent operators. Each sequence has earlier tokens, and gains as many new ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from terrazzo import ops
from terrazzo.bench.hardware.problem import Judge, Problem, bytes_of, direct, lineup
from terrazzo.bench.operands import Array
from terrazzo.ops.gemm.reference import relative_row_error
from terrazzo.ops.recurrent import reference

_TAPS, _GROUP = 4, 2


def _batch(sequences: int, tokens: int) -> tuple[torch.Tensor, ...]:
    """The slots, query_indptr and lengths."""
    numbers = torch.arange(sequences + 1, dtype=torch.int32)
    return numbers[:-1], numbers * tokens, numbers[1:] + tokens


def _judge_by(function: Callable[..., tuple[Array, Array]]) -> Callable[..., Judge]:
    def judge(*operands: Array) -> Judge:
        expected, _ = function(*operands)
        return lambda result: relative_row_error(result, expected)

    return judge


def short_conv(half: torch.dtype, sequences: int, tokens: int, channels: int) -> Problem:
    def eager(x: Any, weight: Any, state: Any, *_: Any) -> Any:
        inputs = torch.cat([state, x.view(sequences, tokens, channels)], 1)
        state.copy_(inputs[:, tokens:])
        total = functional.conv1d(inputs.mT, weight[:, None], groups=channels)
        return functional.silu(total).mT.reshape(x.shape)

    shapes = (sequences * tokens, channels), (channels, _TAPS), (sequences, _TAPS - 1, channels)
    x, weight, state = (torch.randn(shape, dtype=half) for shape in shapes)
    operands = (x, weight, state, *_batch(sequences, tokens))
    contenders = lineup(direct(ops.short_conv), direct(eager), None)
    return Problem(operands, _judge_by(reference.short_conv), contenders, bytes_of(x, x, state, state))


def gated_delta_rule(half: torch.dtype, sequences: int, tokens: int, heads: int, width: int) -> Problem:
    def eager(q: Any, k: Any, v: Any, a: Any, b: Any, a_log: Any, dt_bias: Any, state: Any, *_: Any) -> Any:
        q, k = (functional.normalize(each.float(), dim=2).repeat_interleave(_GROUP, 1) for each in (q, k))
        decay, beta = torch.exp(-a_log.exp() * functional.softplus(a + dt_bias)), b.float().sigmoid()
        out = torch.empty_like(v)
        for token in range(tokens):
            at = slice(token, None, tokens)
            state *= decay[at, :, None, None]
            delta = (v[at, :, None] - k[at, :, None] @ state) * beta[at, :, None, None]
            state.addcmul_(k[at, :, :, None], delta)
            out[at] = (q[at, :, None] @ state)[:, :, 0] * width**-0.5
        return out

    T = sequences * tokens
    q, k = torch.randn(2, T, heads // _GROUP, width, dtype=half)
    v, state = torch.randn(T, heads, width, dtype=half), torch.randn(sequences, heads, width, width)
    gates = (*torch.randn(2, T, heads, dtype=half), *torch.randn(2, heads))
    operands = (q, k, v, *gates, state, *_batch(sequences, tokens))
    contenders = lineup(direct(ops.gated_delta_rule), direct(eager), None)
    traffic = bytes_of(q, k, v, v, state, state)
    return Problem(operands, _judge_by(reference.gated_delta_rule), contenders, traffic)
