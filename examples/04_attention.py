"""Causal flash attention, as a program that checks its arguments and launches a tile kernel."""

import math

import numpy as np

import terrazzo as tz


@tz.kernel(fast_math=True)
def attend(
    q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, out: tz.Tensor,
    D: tz.Const[int], BLOCK_M: tz.Const[int], BLOCK_N: tz.Const[int],
) -> None:  # fmt: skip
    first, head = tz.program_id(0) * BLOCK_M, tz.program_id(1)
    rows, features = tz.span(first, BLOCK_M), tz.span(0, D)
    queries, scale = q[head, rows, features], tz.rsqrt(q.shape[2])
    row_max, row_sum, acc = tz.full(BLOCK_M, -math.inf), tz.zeros(BLOCK_M), tz.zeros((BLOCK_M, D))
    for start in range(0, first + BLOCK_M, BLOCK_N):
        keys = tz.span(start, BLOCK_N)
        scores = tz.dot(queries, k[head, keys, features].T) * scale
        scores = tz.where(keys[None, :] <= rows[:, None], scores, -math.inf)
        previous, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
        weights, decay = tz.exp(scores - row_max[:, None]), tz.exp(previous - row_max)
        row_sum = row_sum * decay + tz.sum(weights, axis=1)
        acc = tz.dot(weights.to(v.dtype), v[head, keys, features], acc * decay[:, None])
    out[head, rows, features] = acc / row_sum[:, None]


@tz.program
def attention(q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, out: tz.Tensor) -> None:
    tz.require(q.shape == k.shape == v.shape == out.shape, f"the shapes differ from q's, {q.shape}")
    heads, tokens, width = q.shape
    tz.require(width <= 128, f"a head is {width} wide; at most 128 is supported")
    grid = tz.cdiv(tokens, 64), heads
    if width <= 64:
        attend[grid](q, k, v, out, 64, 64, 64)
    else:
        attend[grid](q, k, v, out, 128, 64, 64)


q, k, v = np.random.default_rng(0).standard_normal((3, 4, 200, 80), np.float32)
out = np.empty_like(q)
attention(q, k, v, out)

weights = np.tril(np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) / math.sqrt(80)))
np.testing.assert_allclose(out, weights / weights.sum(axis=2, keepdims=True) @ v, atol=1e-5)
print("attention matches NumPy")
