"""The examples' algorithms as a Triton user writes them, right for ragged sizes. Needs Triton.

These are formatted as the examples are, since their lengths are compared.
"""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def matmul(
    a, b, out, M, N, K, a_row, a_step, b_step, b_col, out_row, out_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    ks = tl.arange(0, BLOCK_K)
    a_tile = a + (rows % M)[:, None] * a_row + ks[None, :] * a_step
    b_tile = b + ks[:, None] * b_step + (cols % N)[None, :] * b_col
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        acc = tl.dot(
            tl.load(a_tile, ks[None, :] < K - k, 0.0), tl.load(b_tile, ks[:, None] < K - k, 0.0), acc
        )
        a_tile += BLOCK_K * a_step
        b_tile += BLOCK_K * b_step
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(out + rows[:, None] * out_row + cols[None, :] * out_col, acc, inside)


@triton.jit
def attention(
    q, k, v, out, tokens, scale, per_head, per_token, per_feature,
    D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * BLOCK_M
    rows = first + tl.arange(0, BLOCK_M)
    features = tl.program_id(1) * per_head + tl.arange(0, D)[None, :] * per_feature
    queries = tl.load(q + rows[:, None] * per_token + features, rows[:, None] < tokens, 0.0)
    row_max, row_sum = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, first + BLOCK_M, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        at, inside = keys[:, None] * per_token + features, keys[:, None] < tokens
        scores = tl.dot(queries, tl.load(k + at, inside, 0.0).T) * scale
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        previous, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp(scores - row_max[:, None]), tl.exp(previous - row_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(queries.dtype), tl.load(v + at, inside, 0.0), acc * decay[:, None])
    tl.store(out + rows[:, None] * per_token + features, acc / row_sum[:, None], rows[:, None] < tokens)


@triton.jit
def softmax(x, out, x_row, out_row, N, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_row + cols, cols < N, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    tl.store(out + row * out_row + cols, weights / tl.sum(weights), cols < N)
