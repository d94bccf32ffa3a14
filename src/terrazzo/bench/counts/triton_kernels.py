"""The examples' algorithms as a Triton user writes them, right for ragged sizes. Needs Triton.

These are formatted as the examples are, since their lengths are compared.
"""

# mypy: ignore-errors

import math

import triton
import triton.language as tl

LOG2_E, GROUP_M, GROUP_K = tl.constexpr(math.log2(math.e)), tl.constexpr(8), tl.constexpr(128)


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
        scores = tl.dot(queries, tl.load(k + at, inside, 0.0).T) * (scale * LOG2_E)
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        previous, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - row_max[:, None]), tl.exp2(previous - row_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(queries.dtype), tl.load(v + at, inside, 0.0), acc * decay[:, None])
    tl.store(out + rows[:, None] * per_token + features, acc / row_sum[:, None], rows[:, None] < tokens)


@triton.jit
def softmax(x, out, x_row, out_row, N, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_row + cols, cols < N, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    tl.store(out + row * out_row + cols, weights / tl.sum(weights), cols < N)


@triton.jit
def layer_norm(x, weight, bias, out, means, rstds, stride, N, eps, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + cols, cols < N, 0.0).to(tl.float32)
    mean = tl.sum(values) / N
    centered = tl.where(cols < N, values - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered) / N + eps)
    tl.store(means + row, mean)
    tl.store(rstds + row, rstd)
    result = centered * rstd * tl.load(weight + cols, cols < N) + tl.load(bias + cols, cols < N)
    tl.store(out + row * stride + cols, result, cols < N)


@triton.jit
def layer_norm_backward(
    x, weight, means, rstds, dout, dx, dweights, dbiases, stride, M, N, BLOCK: tl.constexpr
):
    group, cols = tl.program_id(0), tl.arange(0, BLOCK)
    gain = tl.load(weight + cols, cols < N, 0.0).to(tl.float32)
    dweight, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(group, M, tl.num_programs(0)):
        at, rstd = row * stride + cols, tl.load(rstds + row)
        normal = (tl.load(x + at, cols < N, 0.0).to(tl.float32) - tl.load(means + row)) * rstd
        dy = tl.load(dout + at, cols < N, 0.0).to(tl.float32)
        dnormal = gain * dy
        result = (dnormal - normal * (tl.sum(dnormal * normal) / N) - tl.sum(dnormal) / N) * rstd
        tl.store(dx + at, result, cols < N)
        dweight, dbias = dweight + dy * normal, dbias + dy
    tl.store(dweights + group * N + cols, dweight, cols < N)
    tl.store(dbiases + group * N + cols, dbias, cols < N)


@triton.jit
def flash_attention(
    q, k, v, out, lse, scale, tokens, per_head, per_token,
    D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows, features = first + tl.arange(0, BLOCK_M), head * per_head + tl.arange(0, D)[None, :]
    queries = tl.load(q + rows[:, None] * per_token + features, rows[:, None] < tokens, 0.0)
    row_max, row_sum = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    for is_diagonal in tl.static_range(2):
        for start in range(first * is_diagonal, first + BLOCK_M * is_diagonal, BLOCK_N):
            keys = start + tl.arange(0, BLOCK_N)
            scores = tl.dot(queries, _rows(k + features, keys, per_token, tokens, is_diagonal).T)
            scores *= scale * LOG2_E
            if is_diagonal:
                scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
            previous, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - row_max[:, None]), tl.exp2(previous - row_max)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            values = _rows(v + features, keys, per_token, tokens, is_diagonal)
            acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None])
    tl.store(out + rows[:, None] * per_token + features, acc / row_sum[:, None], rows[:, None] < tokens)
    tl.store(lse + head * tokens + rows, row_max + tl.log2(row_sum), rows < tokens)


@triton.jit
def _rows(first_row, rows, stride, count, IS_MASKED: tl.constexpr):
    """Load rows of a matrix. Keys before the diagonal all exist, so they need no mask."""
    if IS_MASKED:
        return tl.load(first_row + rows[:, None] * stride, rows[:, None] < count, 0.0)
    else:
        return tl.load(first_row + rows[:, None] * stride)


@triton.jit
def flash_attention_dq(
    q, k, v, out, dout, lse, deltas, dq, scale, tokens, per_head, per_token,
    D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows, features = first + tl.arange(0, BLOCK_M), head * per_head + tl.arange(0, D)[None, :]
    at, inside = rows[:, None] * per_token + features, rows[:, None] < tokens
    queries, dy = tl.load(q + at, inside, 0.0), tl.load(dout + at, inside, 0.0)
    row_lse = tl.load(lse + head * tokens + rows, rows < tokens, 0.0)
    delta = tl.sum(tl.load(out + at, inside, 0.0).to(tl.float32) * dy.to(tl.float32), 1)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    for is_diagonal in tl.static_range(2):
        for start in range(first * is_diagonal, first + BLOCK_M * is_diagonal, BLOCK_N):
            keys = start + tl.arange(0, BLOCK_N)
            k_tile = _rows(k + features, keys, per_token, tokens, is_diagonal)
            v_tile = _rows(v + features, keys, per_token, tokens, is_diagonal)
            weights = tl.exp2(tl.dot(queries, k_tile.T) * (scale * LOG2_E) - row_lse[:, None])
            if is_diagonal:
                weights = tl.where(keys[None, :] <= rows[:, None], weights, 0.0)
            dscores = weights * (tl.dot(dy, v_tile.T) - delta[:, None])
            acc = tl.dot(dscores.to(k_tile.dtype), k_tile, acc)
    tl.store(deltas + head * tokens + rows, delta, rows < tokens)
    tl.store(dq + at, acc * scale, inside)


@triton.jit
def flash_attention_dkdv(
    q, k, v, dout, lse, deltas, dk, dv, scale, tokens, per_head, per_token,
    D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first, head = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    keys, features = first + tl.arange(0, BLOCK_N), head * per_head + tl.arange(0, D)[None, :]
    at, inside = keys[:, None] * per_token + features, keys[:, None] < tokens
    k_tile, v_tile = tl.load(k + at, inside, 0.0), tl.load(v + at, inside, 0.0)
    dk_acc, dv_acc = tl.zeros((BLOCK_N, D), tl.float32), tl.zeros((BLOCK_N, D), tl.float32)
    for is_below in tl.static_range(2):
        for start in range(first + BLOCK_N * is_below, tokens if is_below else first + BLOCK_N, BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)
            queries = tl.load(q + rows[:, None] * per_token + features, rows[:, None] < tokens, 0.0)
            dy = tl.load(dout + rows[:, None] * per_token + features, rows[:, None] < tokens, 0.0)
            row_lse = tl.load(lse + head * tokens + rows, rows < tokens, 0.0)
            weights = tl.exp2(tl.dot(k_tile, queries.T) * (scale * LOG2_E) - row_lse[None, :])
            if not is_below:
                weights = tl.where(keys[:, None] <= rows[None, :], weights, 0.0)
            dv_acc = tl.dot(weights.to(dy.dtype), dy, dv_acc)
            delta = tl.load(deltas + head * tokens + rows, rows < tokens, 0.0)
            dscores = weights * (tl.dot(v_tile, dy.T) - delta[None, :])
            dk_acc = tl.dot(dscores.to(queries.dtype), queries, dk_acc)
    tl.store(dk + at, dk_acc * scale, inside)
    tl.store(dv + at, dv_acc, inside)


@triton.jit
def persistent_gemm(
    a, b, out, M, N, K, a_row, a_step, b_step, b_col, out_row, out_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n, ks = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), tl.arange(0, BLOCK_K)
    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        group, place = tile // (GROUP_M * tiles_n), tile % (GROUP_M * tiles_n)
        height = min(tiles_m - group * GROUP_M, GROUP_M)
        rows = (group * GROUP_M + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
        cols = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
        a_tile = a + (rows % M)[:, None] * a_row + ks[None, :] * a_step
        b_tile = b + ks[:, None] * b_step + (cols % N)[None, :] * b_col
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            left, right = tl.load(a_tile, ks[None, :] < K - k, 0.0), tl.load(b_tile, ks[:, None] < K - k, 0.0)
            acc = tl.dot(left, right, acc)
            a_tile += BLOCK_K * a_step
            b_tile += BLOCK_K * b_step
        inside = (rows[:, None] < M) & (cols[None, :] < N)
        tl.store(out + rows[:, None] * out_row + cols[None, :] * out_col, acc, inside)


@triton.jit
def w4a16_gemm(
    a,
    packed,
    scales,
    zeros,
    out,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    ks, word_rows, shifts = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // 8), tl.arange(0, 8) * 4
    a_tile, word_tile = a + (rows % M)[:, None] * K + ks[None, :], packed + word_rows[:, None] * N + cols % N
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        words = tl.load(word_tile, word_rows[:, None] * 8 < K - k, 0)
        codes = (words[:, None, :] >> shifts[None, :, None] & 15).reshape(BLOCK_K, BLOCK_N)
        at = k // GROUP_K * N + cols % N
        weights = (codes.to(tl.float16) - tl.load(zeros + at)[None, :]) * tl.load(scales + at)[None, :]
        acc = tl.dot(tl.load(a_tile, ks[None, :] < K - k, 0.0), weights, acc)
        a_tile += BLOCK_K
        word_tile += BLOCK_K // 8 * N
    tl.store(out + rows[:, None] * N + cols[None, :], acc, (rows[:, None] < M) & (cols[None, :] < N))


@triton.jit
def cross_entropy(logits, labels, losses, stride, N, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    label, row_max, row_sum = tl.load(labels + row), float("-inf"), 0.0
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * stride + cols, cols < N, float("-inf")).to(tl.float32)
        previous, row_max = row_max, tl.maximum(row_max, tl.max(values))
        row_sum = row_sum * tl.exp(previous - row_max) + tl.sum(tl.exp(values - row_max))
    lse = row_max + tl.log(row_sum)
    tl.store(
        losses + row, tl.where(label >= 0, lse - tl.load(logits + row * stride + label, label >= 0), 0.0)
    )
    tl.debug_barrier()  # every thread has read the label's logit
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        weights = tl.exp(tl.load(logits + row * stride + cols, cols < N).to(tl.float32) - lse)
        tl.store(logits + row * stride + cols, tl.where(label >= 0, weights - (cols == label), 0.0), cols < N)


@triton.jit
def dropout(x, out, count, p, seed, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < count)
    tl.store(out + offsets, tl.where(tl.rand(seed, offsets) >= p, values / (1 - p), 0.0), offsets < count)


@triton.jit
def split_k_gemm(
    a, b, out, M, N, K, a_row, a_step, b_step, b_col, out_row, out_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    first, step, ks = tl.program_id(2) * BLOCK_K, tl.num_programs(2) * BLOCK_K, tl.arange(0, BLOCK_K)
    a_tile = a + (rows % M)[:, None] * a_row + (first + ks)[None, :] * a_step
    b_tile = b + (first + ks)[:, None] * b_step + (cols % N)[None, :] * b_col
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(first, K, step):
        left, right = tl.load(a_tile, ks[None, :] < K - k, 0.0), tl.load(b_tile, ks[:, None] < K - k, 0.0)
        acc = tl.dot(left, right, acc)
        a_tile += step * a_step
        b_tile += step * b_step
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.atomic_add(out + rows[:, None] * out_row + cols[None, :] * out_col, acc, inside, sem="relaxed")


@triton.jit
def _compose(earlier_gate, earlier_x, later_gate, later_x):
    return earlier_gate * later_gate, earlier_x * later_gate + later_x


@triton.jit
def chunked_scan(gates, x, out, stride, count, CHUNK: tl.constexpr):
    first, state, is_last = tl.program_id(0) * stride, 0.0, tl.arange(0, CHUNK) == CHUNK - 1
    for start in range(0, count, CHUNK):
        steps = start + tl.arange(0, CHUNK)
        factors = tl.load(gates + first + steps, steps < count).to(tl.float32)
        values = tl.load(x + first + steps, steps < count).to(tl.float32)
        decays, sums = tl.associative_scan((factors, values), 0, _compose)
        states = decays * state + sums
        tl.store(out + first + steps, states, steps < count)
        state = tl.sum(tl.where(is_last, states, 0.0))


@triton.jit
def grouped_gemm(
    memory, addresses, sizes, groups, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """The hints promise what our launch checks: that addresses and rows are multiples of 16 bytes."""
    tile, ks = tl.program_id(0), tl.arange(0, BLOCK_K)
    for group in range(groups):
        a = tl.multiple_of(tl.load(addresses + 3 * group).to(tl.pointer_type(tl.float16)), 16)
        b = tl.multiple_of(tl.load(addresses + 3 * group + 1).to(tl.pointer_type(tl.float16)), 16)
        out = tl.multiple_of(tl.load(addresses + 3 * group + 2).to(tl.pointer_type(tl.float16)), 16)
        M, N = tl.load(sizes + 3 * group), tl.multiple_of(tl.load(sizes + 3 * group + 1), 8)
        K = tl.multiple_of(tl.load(sizes + 3 * group + 2), 8)
        tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
        while tile < tiles_m * tiles_n:
            rows = tile // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)
            cols = tile % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
            a_tile = a + (rows % M)[:, None] * K + ks[None, :]
            b_tile = b + ks[:, None] * N + (cols % N)[None, :]
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(0, K, BLOCK_K):
                left = tl.load(a_tile, ks[None, :] < K - k, 0.0)
                acc = tl.dot(left, tl.load(b_tile, ks[:, None] < K - k, 0.0), acc)
                a_tile += BLOCK_K
                b_tile += BLOCK_K * N
            tl.store(out + rows[:, None] * N + cols[None, :], acc, (rows[:, None] < M) & (cols[None, :] < N))
            tile += tl.num_programs(0)
        tile -= tiles_m * tiles_n
