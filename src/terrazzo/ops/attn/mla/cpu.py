"""MLA on CPUs. Heads run along the lanes, so softmax needs no shuffles and keys are never transposed.

A workgroup gathers a tile of one token's KV rows as float32. Each block of heads then meets that tile twice
in the GEMM's microkernel: as K for the scores, and, through a transposed view, as V for the output.
"""

import terrazzo as tz
from terrazzo.ops.attn.mla.kv_cache import (
    NO_PAGE,
    SCALE_GROUP,
    Caches,
    Location,
    Rows,
    TokenKeys,
    Widths,
    token_keys,
)
from terrazzo.ops.attn.softmax import FLOAT_MAX, Scales, SplitKVEpilogue, exp2_diff
from terrazzo.ops.gemm.cpu.microkernel import K_UNROLL, microkernel, register_tile, transpose

# A tile of BLOCK_N keys stays in L2. It is padded to a multiple of every MR, and of K_UNROLL.
BLOCK_N, _KEY_MULTIPLE = 96, 12
# Rows lie an odd number of cache lines apart, so that a column spreads over the sets of the cache.
_ROW_PADDING = 16
# The keys are split until there are this many workgroups, but not so finely that merging them matters.
SPLIT_KV_WORKGROUPS, MIN_SPLIT_KEYS = 64, 1024


@tz.function
def _decode(
    rows: Rows, location: Location, out: tz.Tensor, widths: Widths, scale: tz.Scalar | None = None
) -> None:
    for column in range(0, widths.key, SCALE_GROUP):
        values = rows.load([location], column, SCALE_GROUP, tz.float32, widths)[0].values
        out[tz.lanes(column, SCALE_GROUP)] = values if scale is None else values * scale


@tz.function
def _gather(
    keys: TokenKeys, position: tz.Index, end: tz.Index, tile: tz.Tensor, widths: Widths
) -> tuple[int, tz.Index]:
    """Fill the tile with the next keys that are not masked. Returns their count, and the next position."""
    count = 0
    while position < end and count < BLOCK_N:
        location = keys.locate(position)
        if location[0] != NO_PAGE:
            _decode(keys.pool(position), location, tile[count], widths)
            count += 1
        position += 1
    for key in range(count, tz.cdiv(count, _KEY_MULTIPLE) * _KEY_MULTIPLE):
        for column in range(0, widths.key, SCALE_GROUP):
            tile[key, tz.lanes(column, SCALE_GROUP)] = 0
    return count, position


@tz.function
def _online_softmax(scores: tz.Tensor, count: tz.Index, row_max: tz.Tensor, row_sum: tz.Tensor) -> tz.Value:
    """Turn scores into unnormalised probabilities in place, and return the output's rescaling factor."""
    heads = tz.lanes(0, scores.shape[1])
    new_max = row_max[heads]
    for key in range(count):
        new_max = tz.where(scores[key, heads] > new_max, scores[key, heads], new_max)
    rescale = exp2_diff(row_max[heads], new_max)
    new_sum = row_sum[heads] * rescale
    for key in range(count):
        scores[key, heads] = p = exp2_diff(scores[key, heads], new_max)
        new_sum += p
    for key in range(count, tz.cdiv(count, K_UNROLL) * K_UNROLL):
        scores[key, heads] = 0
    row_max[heads], row_sum[heads] = new_max, new_sum
    return rescale


@tz.function
def _prefetch(keys: TokenKeys, position: tz.Index, width: int) -> None:
    location = keys.locate(position)
    if location[0] != NO_PAGE:
        keys.pool(position).prefetch(location, width)


@tz.function
def _block_heads(group: int) -> int:
    return min(register_tile()[1], group)


@tz.function
def heads_per_workgroup(heads: tz.Index, group: int, workgroups: tz.Index) -> tz.Index:
    """Cut the groups of heads further if so few workgroups would leave workers idle. No result changes."""
    parts, nr = tz.cdiv(tz.num_workers(), workgroups), _block_heads(group)
    return tz.cdiv(min(heads, group), parts * nr) * nr


@tz.kernel
def attend(
    q: Rows,
    caches: Caches,
    scales: Scales,
    epilogue: SplitKVEpilogue,
    widths: tz.Const[Widths],
    group: tz.Const[int],
    share: int,
) -> None:
    """Attend for one token, one `share` of up to `group` heads, and one KV split."""
    token, first_head, split = tz.program_id(0), tz.program_id(1) * share, tz.program_id(2)
    mr, nr = register_tile()[0], _block_heads(group)
    width, columns, lanes = widths.key, tz.cdiv(widths.value, mr) * mr, tz.lanes(0, nr)
    blocks = tz.cdiv(min(share, q.data.shape[1] - first_head), nr)
    queries = tz.shared((group // nr, width, nr), tz.float32).unchecked()
    acc = tz.shared((group // nr, columns, nr), tz.float32).unchecked()
    row_max, row_sum = [tz.shared((group // nr, nr), tz.float32).unchecked() for _ in range(2)]
    tile = tz.shared((BLOCK_N, width + _ROW_PADDING), tz.float32).unchecked()
    scores = tz.shared((BLOCK_N, nr), tz.float32).unchecked()

    # Load Q, scaled and transposed.
    for key in range(BLOCK_N):
        tile[key, tz.lanes(width, _ROW_PADDING)] = 0
    for block in range(blocks):
        head = first_head + block * nr
        for i in range(nr):
            _decode(q, (token, min(head + i, q.data.shape[1] - 1)), tile[i], widths, scales.of_scores())
        transpose(tile, queries[block], nr, width)
        row_max[block, lanes], row_sum[block, lanes] = -FLOAT_MAX, 0
        for column in range(columns):
            acc[block, column, lanes] = 0

    keys = token_keys(caches, token, 1)
    position, end = keys.split_range(split, tz.num_programs(2), _KEY_MULTIPLE)
    while position < end:
        count, position = _gather(keys, position, end, tile, widths)
        ahead, credit = position, 0
        for block in range(blocks):
            # S = K Q
            for key in range(0, count, mr):
                zeros = [tz.splat(0, nr, tz.float32)] * mr
                for i, s in enumerate(microkernel(zeros, tile[key:], queries[block], width)):
                    scores[key + i, lanes] = s
            rescale = _online_softmax(scores, count, row_max[block], row_sum[block])
            # O += V P. The next tile is prefetched at an even pace: all at once, it would stall the core.
            for column in range(0, columns, mr):
                credit += BLOCK_N * mr
                while credit >= blocks * columns and ahead < end:
                    _prefetch(keys, ahead, width)
                    ahead, credit = ahead + 1, credit - blocks * columns
                rescaled = [acc[block, column + i, lanes] * rescale for i in range(mr)]
                for i, o in enumerate(microkernel(rescaled, tile.T[column:], scores, count)):
                    acc[block, column + i, lanes] = o

    # Epilogue: normalise, transpose back and store.
    for block in range(blocks):
        head = first_head + block * nr
        heads = tz.lanes(head, nr)
        factors = epilogue.finalize_split(split, token, heads, row_max[block, lanes], row_sum[block, lanes])
        row_sum[block, lanes] = factors * scales.of_values()
        transpose(acc[block], tile, widths.value, nr)
        for i in range(min(nr, q.data.shape[1] - head)):
            for column in range(0, widths.value, SCALE_GROUP):
                some = tz.lanes(column, SCALE_GROUP)
                epilogue.store(split, token, head + i, some, tile[i, some] * row_sum[block, i])
