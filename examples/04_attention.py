"""Causal flash attention, as a program that checks its arguments and launches a tile kernel."""

import math

import numpy as np

import terrazzo as tz

BLOCK = 64


@tz.kernel
def attend(q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, out: tz.Tensor, width: tz.Const[int]) -> None:
    first, head = tz.program_id(0) * BLOCK, tz.program_id(1)
    rows, features = tz.span(first, BLOCK), tz.span(0, width)
    queries = q[head, rows, features] * tz.rsqrt(q.shape[2])
    row_max, row_sum, acc = tz.full(BLOCK, -math.inf), tz.zeros(BLOCK), tz.zeros((BLOCK, width))
    for start in range(0, first + BLOCK, BLOCK):
        keys = tz.span(start, BLOCK)
        scores = tz.dot(queries, k[head, keys, features].T)
        scores = tz.where(keys[None, :] <= rows[:, None], scores, -math.inf)
        previous, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
        weights, decay = tz.exp(scores - row_max[:, None]), tz.exp(previous - row_max)
        row_sum = row_sum * decay + tz.sum(weights, axis=1)
        acc = tz.dot(weights, v[head, keys, features], acc * decay[:, None])
    out[head, rows, features] = acc / row_sum[:, None]


@tz.program
def attention(q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, out: tz.Tensor) -> None:
    tz.require(q.shape == k.shape == v.shape == out.shape, f"the shapes differ from q's, {q.shape}")
    heads, tokens, width = q.shape
    tz.require(width <= 128, f"a head is {width} wide; at most 128 is supported")
    grid = tz.cdiv(tokens, BLOCK), heads
    if width <= 64:
        attend[grid](q, k, v, out, 64)
    else:
        attend[grid](q, k, v, out, 128)


q, k, v = np.random.default_rng(0).standard_normal((3, 4, 200, 80), np.float32)
out = np.empty_like(q)
attention(q, k, v, out)

weights = np.tril(np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) / math.sqrt(80)))
np.testing.assert_allclose(out, weights / weights.sum(axis=2, keepdims=True) @ v, atol=1e-5)
print("attention matches NumPy")
