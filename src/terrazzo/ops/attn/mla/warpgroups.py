"""MLA on chips with warpgroup matrix instructions and TMA, as three roles that two rings join.

    gather  --- KV rows ---> score: S = Q K, and the online softmax
       |                       | P, and each head's rescaling
       +------- KV rows ---> accumulate: O += P V

So one tile's softmax runs under the last tile's P V. A workgroup takes one token, 64 heads and one KV split.
It is not persistent, and does not store by TMA: the roles' registers and shared memory are full, so a loop
over tokens spills, and no room is left for an output tile.
"""

import math
from typing import TypeAlias

import terrazzo as tz
from terrazzo.ops.attn.mla.gpu import product_dtype
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, Caches, Location, Rows, TokenKeys, Widths, token_keys
from terrazzo.ops.attn.softmax import FLOAT_MAX, Scales, SplitKVEpilogue

HEADS, KEYS = 64, 64
# Q and two stages of rows fill a compute unit's shared memory, so the keys are split for one workgroup each.
SPLIT_KV_WORKGROUPS = 132
# The columns of one P V, which two warpgroups share.
_STRIP = 256
# A thread decodes this many adjacent values at a time, and eight threads share a row.
_VECTOR, _THREADS_PER_ROW = 16, 8
_CHUNK_BYTES = 16

# Of the queries, of the KV rows, and of the softmax's weights.
_Rings: TypeAlias = tuple[tz.Ring, tz.Ring, tz.Ring]
# A workgroup's KV split, token and heads.
_Place: TypeAlias = tuple[tz.Index, tz.Index, tz.Span]


@tz.function
def suits(dtype: tz.DType, widths: Widths) -> bool:
    """Whether the target has what this schedule needs, for these operands."""
    target = tz.target()
    return target.has_tma and bool(target.warpgroup_atoms) and dtype.bits == 16 and widths.value >= _STRIP


@tz.function
def _needs_decoding(rows: Rows) -> bool:
    return rows.data.dtype.bits == 8


@tz.function
def _can_copy(data: tz.Tensor) -> bool:
    stride, is_matrix = data.layout.stride[0] * data.dtype.itemsize, data.ndim == 2
    is_aligned = tz.can_feed(data if is_matrix else data.unchecked()[0], 1)
    return is_aligned and stride >= 0 and stride % _CHUNK_BYTES == 0


@tz.function
def can_attend(q: Rows, caches: Caches) -> bool:
    """Whether pages fit 32 bits, and the rows that are copied as they are lie aligned for that."""
    fits = True
    for rows in (q, *[cache.pool for cache in caches]):
        fits = fits and max(rows.data.shape[:2]) < 1 << 30 and (_needs_decoding(rows) or _can_copy(rows.data))
    return fits


@tz.function
def _own_part() -> tuple[list[tz.Scalar], tz.Scalar]:
    """The rows that a thread decodes, and its first column. Four lanes of two rows cover all the banks."""
    thread = tz.thread_id().to(tz.int32)
    first, step = (thread >> 4) * 2 + (thread >> 2 & 1), tz.target().threads // _THREADS_PER_ROW
    return [first + each for each in range(0, KEYS, step)], ((thread >> 1 & 4) + (thread & 3)) * _VECTOR


@tz.function
def _decode(source: Rows, locations: list[Location], buffer: tz.Tensor, widths: Widths) -> None:
    """Dequantise this thread's rows into a buffer. A masked one is read from page 0, and cleared."""
    (rows, first), chunk = _own_part(), _CHUNK_BYTES // buffer.dtype.itemsize
    flat = tz.Tensor(buffer.pointer, tz.Layout((KEYS * widths.key,), (1,))).unchecked()
    read = [(max(page, 0), slot) for page, slot in locations]
    for column in range(first, widths.key, _THREADS_PER_ROW * _VECTOR):
        fragments = source.load(read, column, _VECTOR, buffer.dtype, widths)
        for row, (page, _), fragment in zip(rows, locations, fragments, strict=True):
            values = tz.where(page == NO_PAGE, 0, fragment.values.bitcast(tz.uint32)).bitcast(buffer.dtype)
            for k in tz.unrolled(0, _VECTOR, chunk):
                place = buffer.layout(row, column + k) & -chunk  # shows that the store is aligned
                flat[tz.lanes(place, chunk)] = values[k : k + chunk]


@tz.function
def _gather(
    rings: _Rings,
    q: Rows,
    place: _Place,
    keys: TokenKeys,
    first: tz.Index,
    tiles: tz.Index,
    widths: Widths,
) -> None:
    """Load the queries, and then each tile of rows with their pages, which also mask the scores."""
    (queries, rows, _), (_, token, heads) = rings, place
    if _needs_decoding(q):
        locations: list[Location] = [
            (token, min(heads.start + row, q.data.shape[1] - 1)) for row in _own_part()[0]
        ]
        _decode(q, locations, queries.acquire()[0], widths)
        queries.commit()
    else:
        queries.put((token, heads.start, 0))

    key = tz.thread_id() % KEYS
    for tile in range(tiles):
        start = first + tile * KEYS
        (page, slot), pool = keys.locate(start + key), keys.pool(start)
        buffer, pages, slots = [each.unchecked() for each in rows.acquire()]
        if tz.thread_id() < KEYS:
            pages[key], slots[key] = page, slot
        tz.barrier(memory="shared")
        if _needs_decoding(pool):
            _decode(pool, [(pages[row], slots[row]) for row in _own_part()[0]], buffer, widths)
        else:
            indices = (pages, slots)[: pool.data.ndim - 1]
            tz.RowGather(pool.data, (KEYS, widths.key), indices).load(buffer, 0, rows.barrier)
        rows.commit()


@tz.function
def _score(rings: _Rings, tiles: tz.Index, scales: Scales, epilogue: SplitKVEpilogue, place: _Place) -> None:
    """Send each tile's P with the factor for the sums so far, and last the factor that normalises them."""
    (queries, rows, weights), scale = rings, scales.of_scores()
    (q,), heads, n = queries.wait(), tz.span(0, HEADS), tz.span(0, KEYS)
    row_max, row_sum, columns = (
        tz.full(HEADS, -FLOAT_MAX, tz.float32),
        tz.zeros(HEADS),
        tz.span(0, q.shape[1]),
    )
    for _ in range(tiles):
        k, pages, _ = rows.wait()
        scores = tz.dot(q[heads, columns], k[n, columns].T)
        scores = tz.where(pages[n][None, :] != NO_PAGE, scores * scale, -math.inf)
        rows.release()
        old_max, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
        rescale, p = tz.exp2(old_max - row_max), tz.exp2(scores - row_max[:, None])
        weights.put(p.to(q.dtype), rescale)
        row_sum = tz.fma(row_sum, rescale, tz.sum(p, axis=1))
    factors = epilogue.finalize_split(*place, row_max, row_sum) * scales.of_values()
    weights.acquire()[1][heads] = factors
    weights.commit()


@tz.function
def _accumulate(rings: _Rings, tiles: tz.Index, epilogue: SplitKVEpilogue, place: _Place, width: int) -> None:
    (_, rows, weights), heads, n = rings, tz.span(0, HEADS), tz.span(0, KEYS)
    strips = [tz.span(left, _STRIP) for left in range(0, width, _STRIP)]
    accs = [tz.zeros((HEADS, _STRIP)) for _ in strips]
    for _ in range(tiles):
        v, (p, rescale) = rows.wait()[0], weights.wait()
        accs = [acc * rescale[heads][:, None] for acc in accs]
        accs = [tz.dot(p[heads, n], v[n, columns], acc) for columns, acc in zip(strips, accs, strict=True)]
        weights.release()
        rows.release()
    factors = weights.wait()[1][heads]
    for columns, acc in zip(strips, accs, strict=True):
        epilogue.store(*place, columns, acc * factors[:, None])


@tz.kernel(fast_math=True)
def attend_in_roles(
    q: Rows, caches: Caches, scales: Scales, epilogue: SplitKVEpilogue, widths: tz.Const[Widths]
) -> None:
    """A token's blocks of heads are neighbours in the grid, so that they share its rows in the L2 cache."""
    tz.set_workgroup(512)
    dtype, split = product_dtype(q, caches[0].pool), tz.program_id(1)
    token, block = divmod(tz.program_id(0), max(tz.cdiv(q.data.shape[1], HEADS), 1))
    shape, words = (HEADS, widths.key), ((KEYS,), tz.int32)
    queries = tz.Ring((shape, dtype) if _needs_decoding(q) else tz.TensorMap(q.data, shape), stages=1)
    rows = tz.Ring(((KEYS, widths.key), dtype), words, words, stages=2)
    weights = tz.Ring(((HEADS, KEYS), dtype), ((HEADS,), tz.float32), stages=1)

    keys, place = token_keys(caches, token, KEYS), (split, token, tz.span(block * HEADS, HEADS))
    first, end = keys.split_range(split, tz.num_programs(1), KEYS)
    # The shuffle shows that the loops are uniform, so that the matrices' addresses stay in scalar registers.
    tiles = tz.wave_shuffle(tz.cdiv(end - first, KEYS).to(tz.int32), 0)
    rings = queries, rows, weights
    tz.run_roles(
        tz.Role(_accumulate, rings, tiles, epilogue, place, widths.value, threads=256, registers=160),
        tz.Role(_score, rings, tiles, scales, epilogue, place, threads=128, registers=96),
        tz.Role(_gather, rings, q, place, keys, first, tiles, widths, threads=128, registers=96),
    )
