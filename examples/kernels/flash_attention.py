"""Causal flash attention, forward and backward, on tensors of shape (heads, tokens, D).

Scores are kept in base 2. Only tiles on the diagonal need the causal mask, so each kernel has two passes: a
`for` over a tuple is unrolled, and `is_diagonal` is a constant in each. The larger block is a multiple of
the smaller.
"""

import math

import numpy as np

import terrazzo as tz

LOG2_E = math.log2(math.e)


@tz.kernel(fast_math=True)
def flash_attention(
    q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, out: tz.Tensor, lse: tz.Tensor, scale: float,
    D: tz.Const[int], BLOCK_M: tz.Const[int] = 128, BLOCK_N: tz.Const[int] = 64,
) -> None:  # fmt: skip
    """Attend with a block of queries, and keep each one's base-2 log-sum-exp for the backward pass."""
    first, head = tz.program_id(0) * BLOCK_M, tz.program_id(1)
    rows, features = tz.span(first, BLOCK_M), tz.span(0, D)
    queries = q[head, rows, features]
    row_max, row_sum, acc = tz.full(BLOCK_M, -math.inf), tz.zeros(BLOCK_M), tz.zeros((BLOCK_M, D))
    for is_diagonal, begin, end in ((False, 0, first), (True, first, first + BLOCK_M)):
        for start in range(begin, end, BLOCK_N):
            keys = tz.span(start, BLOCK_N)
            scores = tz.dot(queries, k[head, keys, features].T) * (scale * LOG2_E)
            if is_diagonal:
                scores = tz.where(keys[None, :] <= rows[:, None], scores, -math.inf)
            previous, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
            weights, decay = tz.exp2(scores - row_max[:, None]), tz.exp2(previous - row_max)
            row_sum = row_sum * decay + tz.sum(weights, axis=1)
            acc = tz.dot(weights.to(v.dtype), v[head, keys, features], acc * decay[:, None])
    out[head, rows, features] = acc / row_sum[:, None]
    lse[head, rows] = row_max + tz.log2(row_sum)


@tz.kernel(fast_math=True)
def flash_attention_dq(
    q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, out: tz.Tensor, dout: tz.Tensor, lse: tz.Tensor,
    deltas: tz.Tensor, dq: tz.Tensor, scale: float,
    D: tz.Const[int], BLOCK_M: tz.Const[int] = 128, BLOCK_N: tz.Const[int] = 32,
) -> None:  # fmt: skip
    """The gradient of a block of queries. It also writes `deltas`, which `flash_attention_dkdv` reads."""
    first, head = tz.program_id(0) * BLOCK_M, tz.program_id(1)
    rows, features = tz.span(first, BLOCK_M), tz.span(0, D)
    queries, dy, row_lse = q[head, rows, features], dout[head, rows, features], lse[head, rows]
    delta, acc = tz.sum(out[head, rows, features] * dy, axis=1), tz.zeros((BLOCK_M, D))
    for is_diagonal, begin, end in ((False, 0, first), (True, first, first + BLOCK_M)):
        for start in range(begin, end, BLOCK_N):
            keys = tz.span(start, BLOCK_N)
            k_tile, v_tile = k[head, keys, features], v[head, keys, features]
            weights = tz.exp2(tz.dot(queries, k_tile.T) * (scale * LOG2_E) - row_lse[:, None])
            if is_diagonal:
                weights = tz.where(keys[None, :] <= rows[:, None], weights, 0)
            dscores = weights * (tz.dot(dy, v_tile.T) - delta[:, None])
            acc = tz.dot(dscores.to(k.dtype), k_tile, acc)
    deltas[head, rows], dq[head, rows, features] = delta, acc * scale


@tz.kernel(fast_math=True)
def flash_attention_dkdv(
    q: tz.Tensor, k: tz.Tensor, v: tz.Tensor, dout: tz.Tensor, lse: tz.Tensor, deltas: tz.Tensor,
    dk: tz.Tensor, dv: tz.Tensor, scale: float,
    D: tz.Const[int], BLOCK_M: tz.Const[int] = 32, BLOCK_N: tz.Const[int] = 128,
) -> None:  # fmt: skip
    """The gradients of a block of keys and values. Scores are transposed here: a row for each key."""
    first, head = tz.program_id(0) * BLOCK_N, tz.program_id(1)
    keys, features = tz.span(first, BLOCK_N), tz.span(0, D)
    k_tile, v_tile = k[head, keys, features], v[head, keys, features]
    dk_acc, dv_acc = tz.zeros((BLOCK_N, D)), tz.zeros((BLOCK_N, D))
    for is_diagonal, begin, end in ((True, first, first + BLOCK_N), (False, first + BLOCK_N, q.shape[1])):
        for start in range(begin, end, BLOCK_M):
            rows = tz.span(start, BLOCK_M)
            queries, dy = q[head, rows, features], dout[head, rows, features]
            weights = tz.exp2(tz.dot(k_tile, queries.T) * (scale * LOG2_E) - lse[head, rows][None, :])
            if is_diagonal:
                weights = tz.where(keys[:, None] <= rows[None, :], weights, 0)
            dv_acc = tz.dot(weights.to(v.dtype), dy, dv_acc)
            dscores = weights * (tz.dot(v_tile, dy.T) - deltas[head, rows][None, :])
            dk_acc = tz.dot(dscores.to(k.dtype), queries, dk_acc)
    dk[head, keys, features], dv[head, keys, features] = dk_acc * scale, dv_acc


HEADS, TOKENS, WIDTH = 2, 150, 56
q, k, v, dout = np.random.default_rng(0).standard_normal((4, HEADS, TOKENS, WIDTH)).astype(np.float16)
(out, dq, dk, dv), (lse, deltas) = np.empty((4, *q.shape), q.dtype), np.empty((2, HEADS, TOKENS), np.float32)
grid, scale = (tz.cdiv(TOKENS, 128), HEADS), WIDTH**-0.5
flash_attention[grid](q, k, v, out, lse, scale, D=64)
flash_attention_dq[grid](q, k, v, out, dout, lse, deltas, dq, scale, D=64)
flash_attention_dkdv[grid](q, k, v, dout, lse, deltas, dk, dv, scale, D=64)

q, k, v, dout = np.float64([q, k, v, dout])
weights = np.tril(np.exp(q @ k.mT * scale))
weights /= weights.sum(2, keepdims=True)
dweights = dout @ v.mT
dscores = weights * (dweights - (weights * dweights).sum(2, keepdims=True)) * scale
expected = weights @ v, dscores @ k, dscores.mT @ q, weights.mT @ dout
np.testing.assert_allclose([out, dq, dk, dv], expected, atol=5e-3)
print("flash attention and its gradients match NumPy")
