"""The indexer's logits on GPUs. A workgroup holds a few queries, and streams a span of keys past them.

Keys are the rows of each product and heads its columns, so a thread sums most of a logit by itself.
"""

import math
from typing import NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import tile_width
from terrazzo.ops.attn.indexer.kv_cache import KeyCache

# The keys are shared out until there are this many workgroups, or each would have too few tiles.
_WORKGROUPS, _FEWEST_TILES = 2048, 4
_CHUNK, _WAVES, _FEWEST_THREADS, _FEW_HEADS = 16, 4, 128, 32
# The most that a tile of keys takes in shared memory, and that each of two queries takes in a thread.
_TILE_BYTES, _QUERY_BYTES = 32 << 10, 128

_Operands: TypeAlias = tuple[tz.Tensor, KeyCache, tz.Tensor, tz.Tensor]


class _Config(NamedTuple):
    width: int
    block_h: int
    block_n: int
    threads: int
    queries: int


class _Share(NamedTuple):
    """A workgroup takes one of a block's `groups` of queries, `tiles` of keys, and one tile of heads."""

    groups: tz.Index
    tiles: tz.Index
    first_head: tz.Index


@tz.function
def _operand(tile: tz.Tile, q: tz.Tensor, cache: KeyCache) -> tz.Tile:
    """Convert keys or heads for the matrix unit, which has to sum them in full precision.

    A warpgroup's FP8 sums are short, so it gets 16 bits. Its threads each take two of every eight columns, so
    the columns are reordered to let a thread read 16 adjacent bytes of a key.
    """
    target, (rows, width) = tz.target(), tile.shape
    if target.warpgroup_atoms and cache.keys.dtype.bits == 8 and q.dtype.bits <= 16:
        run = min(_CHUNK, width // 4)
        pairs = tile.reshape(rows, width // (4 * run), 4, run // 2, 2)
        tile = tz.transpose(pairs, (0, 1, 3, 2, 4)).reshape(rows, width)
        return tile.to(tz.float16 if q.dtype.bits == 8 else q.dtype)
    return tile.to(target.matrix_atom(q.dtype).operand_dtype)


@tz.kernel(fast_math=True)
def _logits(
    q: tz.Tensor,
    cache: KeyCache,
    weights: tz.Tensor,
    out: tz.Tensor,
    share: _Share,
    config: tz.Const[_Config],
    fills: tz.Const[bool],
    adds: tz.Const[bool],
) -> None:
    tz.set_workgroup(config.threads)
    block_n, (block, group) = config.block_n, divmod(tz.program_id(0), max(share.groups, 1))
    queries, first_row = cache.queries_of(q, block)
    count = queries.shape[0]
    if group * config.queries >= count:
        return
    own = [min(group * config.queries + i, count - 1) for i in range(config.queries)]
    rows = [out[first_row + query] for query in own]
    ranges = [cache.range_of(block, query, count) for query in own]
    first = tz.clamp(tz.program_id(1) * share.tiles * block_n, 0, tz.int32.max)
    last = min(first + share.tiles * block_n, out.shape[1])
    begin, end = last, first
    for low, high in ranges:
        begin, end = min(begin, low), max(end, min(high, last))
    begin, end = max(begin, first) & -block_n, end if cache.keys.shape[0] > 0 else first

    for start in range(first, last if fills else first, block_n):
        if not begin <= start < end:
            for row in rows:
                row[tz.span(start, block_n)] = -math.inf
    if begin >= end:
        return
    heads, sequence = tz.span(share.first_head, config.block_h), cache.sequence_of(block, own[0])
    operands = [_operand(queries[query, heads, tz.span(0, config.width)], q, cache).T for query in own]
    factors = [weights[first_row + query, heads].to(tz.float32)[None, :] for query in own]
    for start in range(begin, end, block_n):
        n = tz.span(start, block_n)
        keys, scales, exists = cache.load_tile(sequence, n, end, config.width)
        keys = _operand(keys, q, cache)
        products = [tz.dot(keys, each) for each in operands]
        scaled = [each * scales[:, None] for each in products]
        # With `fast_math`, `tz.maximum` would drop a NaN.
        sums = [
            tz.sum(tz.where(x < 0, 0.0, x) * factor, axis=1)
            for x, factor in zip(scaled, factors, strict=True)
        ]
        if adds:
            sums = [each + row[n] for each, row in zip(sums, rows, strict=True)]
        for row, (low, high), logits in zip(rows, ranges, sums, strict=True):
            row[n] = tz.where((n >= low) & (n < high) & exists, logits, -math.inf)


@tz.function
def _config_for(dtype: tz.DType, cache: KeyCache, D: int, block_h: int) -> _Config:
    target, atom, width = tz.target(), tz.target().matrix_atom(dtype), tile_width(D)
    row_bytes, threads = width * atom.operand_dtype.itemsize, max(_WAVES * target.wave_size, _FEWEST_THREADS)
    if atom.threads == 1:  # with no matrix instruction, `tz.dot` copies both operands to shared memory
        return _Config(width, 16, min(128, _TILE_BYTES // 2 // row_bytes), threads, 1)
    if target.warpgroup_atoms:
        return _Config(width, block_h, target.warpgroup_atoms[0].rows, threads, 2 if cache.is_shared() else 1)
    fits_twice = block_h * row_bytes // target.wave_size <= _QUERY_BYTES
    # FP8 that is widened takes more registers, paged keys most. Beside tensor memory, `mma` widens it too.
    keys = 64 if target.tensor_atoms else 128
    if atom.operand_dtype.bits > cache.keys.dtype.bits:
        keys = 64 if cache.is_shared() else 32
    block_n = min(keys, _TILE_BYTES // row_bytes)
    return _Config(width, block_h, block_n, threads, 2 if cache.is_shared() and fits_twice else 1)


@tz.function
def _launch(blocks: tz.Index, operands: _Operands, config: _Config, fills: bool) -> None:
    """Launch once for each tile of heads."""
    q, cache, _, out = operands
    groups = tz.cdiv(cache.queries_of(q, 0)[0].shape[0], config.queries)
    tiles = tz.cdiv(out.shape[1], config.block_n)
    each = max(tz.cdiv(tiles, tz.cdiv(_WORKGROUPS, max(blocks * groups, 1))), _FEWEST_TILES)
    grid = blocks * groups, tz.cdiv(tiles, each)
    _logits[grid](*operands, _Share(groups, each, 0), config, fills, adds=False)
    if config.block_h != _FEW_HEADS:
        for head in range(config.block_h, q.shape[-2], config.block_h):
            _logits[grid](*operands, _Share(groups, each, head), config, fills, adds=True)


@tz.function
def launch(
    blocks: tz.Index, q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: int, fills: bool
) -> None:
    tz.require(
        out.shape[1] <= tz.int32.max, f"there are {out.shape[1]} keys; a GPU takes at most {tz.int32.max}"
    )
    if blocks == 0:
        return
    if q.shape[-2] <= _FEW_HEADS:
        _launch(blocks, (q, cache, weights, out), _config_for(q.dtype, cache, D, _FEW_HEADS), fills)
    else:
        _launch(blocks, (q, cache, weights, out), _config_for(q.dtype, cache, D, 2 * _FEW_HEADS), fills)
