"""The peers' Triton kernels, for contiguous tensors. Importing this module needs Triton."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def block_scaled_gemm(
    x: tl.tensor, w: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor, out: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, scale_stride: tl.tensor,
    BLOCK_M: tl.constexpr, TILE: tl.constexpr, DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Block-scaled FP8 GEMM. TILE divides K, and rows past an edge repeat the last, so no load is masked.

    With `DESCRIPTORS`, tiles come through the chip's tensor copier (TDM or TMA).
    """
    first_row, first_column = tl.program_id(0) * BLOCK_M, tl.program_id(1) * TILE
    along = tl.arange(0, TILE)
    rows, columns = first_row + tl.arange(0, BLOCK_M), first_column + along
    if DESCRIPTORS:
        x_tiles = tl.make_tensor_descriptor(x, [m, k], [k, 1], [BLOCK_M, TILE])
        w_tiles = tl.make_tensor_descriptor(w, [n, k], [k, 1], [TILE, TILE])
    x_tile = x + (tl.minimum(rows, m - 1)[:, None] * k + along[None, :])
    w_tile = w + (tl.minimum(columns, n - 1)[None, :] * k + along[:, None])
    x_scales = x_scale + tl.minimum(rows, m - 1) * scale_stride
    w_scales = w_scale + tl.program_id(1) * scale_stride
    tl.assume(k >= TILE)
    total = tl.zeros((BLOCK_M, TILE), tl.float32)
    for block in range(k // TILE):
        if DESCRIPTORS:
            a, b = x_tiles.load([first_row, block * TILE]), w_tiles.load([first_column, block * TILE]).T
        else:
            a, b = tl.load(x_tile), tl.load(w_tile)
            x_tile += TILE
            w_tile += TILE
        scale = tl.load(x_scales + block) * tl.load(w_scales + block)
        if (
            a.dtype == tl.uint8
        ):  # Triton's one software FP8, in which the codes are worth 1/256 and none is NaN
            a, b = a.to(tl.float8e4b15, bitcast=True), b.to(tl.float8e4b15, bitcast=True)
            a, b, scale = a.to(tl.float16), b.to(tl.float16), scale * 65536.0
        elif a.dtype == tl.int8:  # the same by hand, since Triton lacks that type on AMD's chips
            a = (a.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True)
            b = (b.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True)
            scale *= 65536.0
        total = tl.fma(tl.dot(a, b), scale[:, None], total)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + (rows[:, None] * n + columns[None, :]), total.to(tl.bfloat16), inside)


@triton.jit
def dense_gemm(
    x: tl.tensor, w: tl.tensor, w_scale: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """GEMM of floats or of int8. With `w_scale`, w is int4 in groups of BLOCK_K, which divides K."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    CODES: tl.constexpr = 1 if w_scale is None else 2
    w_rows = tl.minimum(columns, n - 1)
    x_tile = x + (tl.minimum(rows, m - 1)[:, None] * k + tl.arange(0, BLOCK_K)[None, :])
    w_tile = w + (w_rows[:, None] * tl.multiple_of(k // CODES, 16) + tl.arange(0, BLOCK_K // CODES)[None, :])
    tl.assume(k >= BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for block in range(k // BLOCK_K):
        a, b = tl.load(x_tile), tl.load(w_tile)
        x_tile += BLOCK_K
        w_tile += BLOCK_K // CODES
        if w_scale is None:
            total = tl.dot(a, b.T, total, out_dtype=total.dtype)
        else:
            b = tl.interleave(b << 4 >> 4, b >> 4).to(tl.float32).to(a.dtype, fp_downcast_rounding="rtz")
            total = tl.fma(tl.dot(a, b.T), tl.load(w_scale + w_rows * (k // BLOCK_K) + block)[None, :], total)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + (rows[:, None] * n + columns[None, :]), total, inside)


@triton.jit
def grouped_gemm(
    x: tl.tensor, w: tl.tensor, w_scale: tl.tensor, out: tl.tensor,
    ends: tl.tensor, x_rows: tl.tensor, out_rows: tl.tensor, m: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply each group of rows by its own matrix, which is FP8 in 128x128 blocks if there is `w_scale`.

    Groups end at `ends`, or else have `m` rows each. `x_rows` gathers the input and `out_rows` scatters the
    output, if they are given. N and K are multiples of their blocks.
    """
    group = tl.program_id(2)
    if ends is None:
        first, end = group * m, (group + 1) * m
    else:
        first, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    first += tl.program_id(1) * BLOCK_M
    if first >= end:
        return
    rows = first + tl.arange(0, BLOCK_M)
    columns, along = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    sources = tl.minimum(rows, end - 1)
    targets = sources
    if x_rows is not None:
        sources = tl.load(x_rows + sources)
    if out_rows is not None:
        targets = tl.load(out_rows + targets)
    x_tile = x + sources[:, None] * K + along[None, :]
    w_tile = w + (group.to(tl.int64) * N + columns[None, :]) * K + along[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a, b = tl.load(x_tile + start), tl.load(w_tile + start)
        if w_scale is None:
            total = tl.dot(a, b, total)
        else:
            block_row = (group * N + tl.program_id(0) * BLOCK_N) // 128
            total += tl.dot(a, b.to(a.dtype)) * tl.load(w_scale + block_row * (K // 128) + start // 128)
    tl.store(out + targets[:, None] * N + columns[None, :], total, rows[:, None] < end)


@triton.jit
def _softmax_step(
    scores: tl.tensor, values: tl.tensor, top: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one tile of base-2 scores and their values into an online softmax."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
    return new_top, mass * decay + tl.sum(weights, 1), total


@triton.jit
def flash_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Causal attention. A tile's rows are (query, head) pairs of one KV head. BLOCK_N divides the keys."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # the longest rows start first
    kv_head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, along, width = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, D)
    tokens = tl.minimum(rows // GROUP, queries - 1)
    heads = ((sequence * queries + tokens) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = tl.load(q + heads[:, None] * D + width[None, :])
    tile = (sequence * keys * KV_HEADS + kv_head) * D + along[:, None] * (KV_HEADS * D) + width[None, :]
    top, mass = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, D), tl.float32)
    past = keys - queries
    unmasked = (past + first // GROUP + 1) // BLOCK_N * BLOCK_N
    for start in range(0, unmasked, BLOCK_N):
        at = tile + start * (KV_HEADS * D)
        scores = tl.dot(query, tl.load(k + at).T) * SCALE
        top, mass, total = _softmax_step(scores, tl.load(v + at), top, mass, total)
    for start in range(unmasked, past + tl.max(tokens) + 1, BLOCK_N):
        at = tile + start * (KV_HEADS * D)
        scores = tl.dot(query, tl.load(k + at).T) * SCALE
        scores = tl.where(start + along[None, :] <= past + tokens[:, None], scores, float("-inf"))
        top, mass, total = _softmax_step(scores, tl.load(v + at), top, mass, total)
    inside = rows[:, None] < queries * GROUP
    tl.store(out + heads[:, None] * D + width[None, :], total / mass[:, None], inside)


@triton.jit
def mla(
    q: tl.tensor, kv: tl.tensor, table: tl.tensor, out: tl.tensor,
    SCALE: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Attention over rows of 512 latent and 64 rotary values, in the pages that `table` lists."""
    token = tl.program_id(1)
    heads = (token * tl.num_programs(0) + tl.program_id(0)) * BLOCK_H + tl.arange(0, BLOCK_H)
    latent, rotary = tl.arange(0, 512)[None, :], 512 + tl.arange(0, 64)[None, :]
    q_latent, q_rotary = (
        tl.load(q + heads[:, None] * 576 + latent),
        tl.load(q + heads[:, None] * 576 + rotary),
    )
    top, mass = tl.full((BLOCK_H,), float("-inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    total = tl.zeros((BLOCK_H, 512), tl.float32)
    for start in range(0, KEYS, BLOCK_N):
        keys = token * KEYS + start + tl.arange(0, BLOCK_N)
        rows = kv + (tl.load(table + keys // PAGE) * PAGE + keys % PAGE)[:, None] * 576
        values = tl.load(rows + latent)
        scores = tl.dot(q_latent, values.T, tl.dot(q_rotary, tl.load(rows + rotary).T)) * SCALE
        top, mass, total = _softmax_step(scores, values, top, mass, total)
    tl.store(out + heads[:, None] * 512 + latent, total / mass[:, None])


@triton.jit
def indexer(
    q: tl.tensor, k: tl.tensor, k_scale: tl.tensor, weights: tl.tensor, table: tl.tensor, out: tl.tensor,
    KEYS: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One query's logits for SPAN keys, which are paged if there is a `table`."""
    query, width = tl.program_id(1), tl.arange(0, D)
    heads = query * HEADS + tl.arange(0, HEADS)
    q_tile, factors = tl.load(q + heads[None, :] * D + width[:, None]), tl.load(weights + heads)
    for start in range(0, SPAN, BLOCK_N):
        columns = tl.program_id(0) * SPAN + start + tl.arange(0, BLOCK_N)
        rows = columns
        if table is not None:
            rows = tl.load(table + (query * KEYS + columns) // PAGE) * PAGE + columns % PAGE
        products = tl.dot(tl.load(k + rows[:, None] * D + width[None, :]), q_tile)
        logits = tl.sum(tl.maximum(products, 0.0) * factors[None, :], 1) * tl.load(k_scale + rows)
        tl.store(out + query * KEYS + columns, logits)


@triton.jit
def append_kv(
    k_cache: tl.tensor, v_cache: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor,
    capacity: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, sequence, width = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    source = (sequence * tl.num_programs(0) + token) * WIDTH + width
    target = (sequence * capacity + tl.load(starts + sequence) + token) * WIDTH + width
    tl.store(k_cache + target, tl.load(k + source))
    tl.store(v_cache + target, tl.load(v + source))


@triton.jit
def route(logits: tl.tensor, weights: tl.tensor, ids: tl.tensor, E: tl.constexpr, K: tl.constexpr) -> None:
    token, experts = tl.program_id(0), tl.arange(0, E)
    row = tl.load(logits + token * E + experts)
    scores = tl.exp(row - tl.max(row))
    scores /= tl.sum(scores)
    for slot in tl.static_range(K):
        best = tl.argmax(scores, 0)
        tl.store(weights + token * K + slot, tl.max(scores))
        tl.store(ids + token * K + slot, best)
        scores = tl.where(experts == best, -1.0, scores)


@triton.jit
def quantize(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, GROUPS: tl.constexpr) -> None:
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    at = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + at).to(tl.float32)
    scale = tl.max(tl.abs(values), 1) / 448.0
    tl.store(codes + at, (values / scale[:, None]).to(tl.float8e4nv))
    tl.store(scales + groups, scale)


@triton.jit
def rms_norm(x: tl.tensor, weight: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * N + columns, columns < N
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / N + 1e-6)
    tl.store(out + at, values * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def silu_mul(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, stride: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`gate` and `up` may be halves of one matrix, whose rows are `stride` apart."""
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + row * stride + columns).to(tl.float32)
    ups = tl.load(up + row * stride + columns).to(tl.float32)
    tl.store(out + row * N + columns, gates * tl.sigmoid(gates) * ups)


@triton.jit
def rope(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, positions: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    token, pairs = tl.program_id(0), tl.arange(0, PAIRS)[None, :]
    angles = tl.load(positions + token) * PAIRS + pairs
    c, s = tl.load(cos + angles), tl.load(sin + angles)
    at = (token * HEADS + tl.arange(0, HEADS))[:, None] * (2 * PAIRS) + pairs
    first, second = tl.load(x + at).to(tl.float32), tl.load(x + at + PAIRS).to(tl.float32)
    tl.store(out + at, first * c - second * s)
    tl.store(out + at + PAIRS, second * c + first * s)


@triton.jit
def gather_scale(
    x: tl.tensor, indices: tl.tensor, scores: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.load(indices + row) * N + columns).to(tl.float32)
    tl.store(out + row * N + columns, values * tl.load(scores + row))


@triton.jit
def scatter_add(
    out: tl.tensor, x: tl.tensor, indices: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(indices + row) * N + columns, tl.load(x + row * N + columns), sem="relaxed")
