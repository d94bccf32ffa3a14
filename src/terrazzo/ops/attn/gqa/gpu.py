"""Flash attention on GPUs, in tiles of the queries that share a KV head.

Dense and ragged batches share the kernels. A ragged one is launched twice: in tall tiles for its sequences in
prefill, and in short tiles with split keys for those in decode. The host never reads the sequences' sizes, so
each grid is an upper bound, and its spare workgroups leave at once.
"""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa import warpgroups
from terrazzo.ops.attn.gqa.cache import KVCache, gather_heads, tile_width
from terrazzo.ops.attn.gqa.checks import check_batch, check_one, needs_checks
from terrazzo.ops.attn.gqa.queries import MAX_SPLITS, Head, Queries, Softmax
from terrazzo.ops.attn.gqa.tiles import Problem, QueryTile, RunningSoftmax, empty_softmax
from terrazzo.ops.attn.softmax import finalize
from terrazzo.ops.rowwise.rows import THREADS

# In decode the keys are split until there are this many workgroups, or the splits would be too short.
_WORKGROUPS = 1024
_MIN_SPLIT_KEYS, _MIN_RAGGED_SPLIT_KEYS = 256, 128
_MMA_M, _PREFILL_THREADS = 16, 256
# With no matrix instruction for a dtype, `tz.dot` passes its operands through shared memory.
_SHARED_QUERY_VALUES = 8192
_MERGED_SPLITS = 8
# The elements in a tile of K or V, on chips that have room for tiles of many keys.
_TILE_VALUES = 8192


class _Config(NamedTuple):
    block_m: int
    block_n: int
    threads: int


@tz.function
def _config_for(queries: Queries, is_decode: bool) -> _Config:
    target, widths = tz.target(), queries.geometry.widths
    width, atom = tile_width(max(widths)), target.matrix_atom(queries.q.dtype)
    mma_k = max(target.matrix_atom(tz.bfloat16).shape[2], _MMA_M)
    # `ldmatrix` reads a tile's operands as they are needed, so more keys take few more registers.
    is_roomy = atom.threads > 1 and target.operand_load(2) is not None
    many_keys = _TILE_VALUES // max(width, 128)
    if is_decode:  # so few threads hold a tile that a whole one would spill
        return _Config(_MMA_M, many_keys // 2 if is_roomy else mma_k, THREADS)
    # Heads 128 wide all but fit in the registers.
    keys = mma_k if width > 128 or (target.wave_size == 32 and not is_roomy) else 32
    if is_roomy and target.warpgroup_atoms:
        keys = many_keys
    rows = min(_MMA_M, target.matrix_atom(tz.bfloat16).shape[0]) * _PREFILL_THREADS // target.wave_size
    if atom.threads == 1:
        rows = min(rows, _SHARED_QUERY_VALUES // width)
    return _Config(rows, keys, _PREFILL_THREADS)


@tz.function
def _attend(
    tile: QueryTile, block_n: int, split: tz.Index, splits: tz.Index
) -> tuple[tz.Tile, RunningSoftmax]:
    """Sum the weighted values of one KV split."""
    cache, head = tile.cache, tile.head
    q = gather_heads(tile.queries.q, tz.maximum(tile.rows(), 0), cache.geometry.widths[0])
    begin, end = tile.key_range()
    per_split = tz.cdiv(tz.cdiv(end - begin, block_n), splits) * block_n
    begin += split * per_split
    state, acc = empty_softmax(tile.size), tz.zeros((tile.size, tile_width(cache.geometry.widths[1])))
    for start in range(begin, min(begin + per_split, end), block_n):
        keys = tz.minimum(tz.span(start, block_n), end - 1)  # what lies past the end may be anything
        k, v = [
            each.to(q.dtype) for each in cache.load_tiles(head.sequence, head.kv_head, keys + tile.padding)
        ]
        state, p, rescale = state.step(tile.scores(tz.dot(q, k.T), start))
        acc = tz.dot(p.to(v.dtype), v, acc * rescale[:, None])
    return acc, state


@tz.kernel(fast_math=True)
def _prefill(problem: Problem, config: tz.Const[_Config]) -> None:
    tz.set_workgroup(config.threads)
    head, first = problem.queries.tile_at(tz.program_id(0), config.block_m)
    tile = problem.tile(head, first, config.block_m)
    if problem.is_in_prefill(tile):
        tile.store(*_attend(tile, config.block_n, 0, 1))


class _Partials(NamedTuple):
    """Each split's normalised output and its LSE, by KV head, query and split."""

    outputs: tz.Tensor
    lses: tz.Tensor

    @tz.function
    def of(self, problem: Problem, head: Head) -> list[tz.Tensor]:
        """One head's queries. They are packed as q's are, unless it takes less room to pad each sequence."""
        group = problem.cache.geometry.group
        is_packed = (
            self.lses.shape[1] == problem.queries.tokens * group and problem.queries.indptr is not None
        )
        first = (head.first_token if is_packed else head.sequence * problem.decode_tokens) * group
        return [each[head.kv_head, first : first + head.tokens * group] for each in self]


@tz.kernel(fast_math=True)
def _decode(problem: Problem, partials: _Partials | None, config: tz.Const[_Config]) -> None:
    tz.set_workgroup(config.threads)
    head, block_m, split = problem.queries.my_head(), config.block_m, tz.program_id(2)
    for first in range(
        tz.program_id(0) * block_m, problem.queries_in_decode(head), tz.num_programs(0) * block_m
    ):
        tile = problem.tile(head, first, block_m)
        acc, state = _attend(tile, config.block_n, split, tz.num_programs(2))
        if partials is None:
            tile.store(acc, state)
        else:
            (outputs, lses), m = partials.of(problem, head), tz.span(first, block_m)
            normalizer, lses[m, split] = finalize(*state)
            outputs[m, split, tz.span(0, acc.shape[1])] = acc * normalizer[:, None]


@tz.kernel(fast_math=True)
def _merge_splits(problem: Problem, partials: _Partials) -> None:
    """Combine one query head's partials in a fixed order, so that results repeat bit for bit.

    One more workgroup checks each sequence, which saves a launch.
    """
    tz.set_workgroup(THREADS)
    queries, cache, softmax, _ = problem
    head, group = queries.my_head(), cache.geometry.group
    if needs_checks(cache) and tz.program_id(0) == group:
        if head.kv_head == 0:
            check_one(queries, cache, softmax.window, head.sequence)
        return
    (outputs, lses), columns = partials.of(problem, head), tz.span(0, tile_width(cache.geometry.widths[1]))
    for m in range(tz.program_id(0), problem.queries_in_decode(head), group):
        state, acc = empty_softmax(1), tz.zeros(len(columns))
        for first in range(0, outputs.shape[1], _MERGED_SPLITS):
            splits = tz.span(first, _MERGED_SPLITS)
            parts = outputs[m, splits, columns]
            state, weights, rescale = state.step(lses.load((m, splits), -math.inf)[None, :])
            acc = acc * rescale + tz.sum(parts * weights.T, axis=0)
        row, tile = queries.row(head, m), problem.tile(head, m, 1)
        queries.out[row, columns] = acc * softmax.normalizer(queries.query_head(head, m), *state)
        if tile.may_be_spoilt() and tz.any(tz.isnan(acc)):
            tile.recompute_nan_rows()


@tz.function
def _launch_decode(problem: Problem, sequences: tz.Index) -> None:
    queries, cache, softmax, most = problem
    group, is_ragged = cache.geometry.group, queries.indptr is not None
    config, heads = _config_for(queries, True), sequences * queries.kv_heads
    # Most of a ragged batch's sequences in decode have one token.
    tiles = tz.cdiv((1 if is_ragged and queries.tokens == sequences else most) * group, config.block_m)
    busy = heads * (tz.cdiv(group, config.block_m) if is_ragged else tiles)
    keys = cache.capacity() if softmax.window is None else min(cache.capacity(), softmax.window)
    shortest = _MIN_RAGGED_SPLIT_KEYS if is_ragged else _MIN_SPLIT_KEYS
    # The splits fix the order of the sums, so they depend on the shapes alone.
    splits = tz.clamp(min(_WORKGROUPS // busy, keys // shortest), 1, MAX_SPLITS)
    if not needs_checks(cache) and splits == 1:
        _decode[tiles, heads](problem, None, config)
        return
    tokens = min(sequences * most, queries.tokens) if is_ragged else sequences * most
    shape = queries.kv_heads, tokens * group, splits
    partials = _Partials(
        *[tz.workspace((*shape, *last), tz.float32) for last in (cache.geometry.widths[1:], ())]
    )
    _decode[tiles, heads, splits](problem, partials, config)
    _merge_splits[group + needs_checks(cache), heads](problem, partials)


@tz.function
def _launch_prefill(problem: Problem, sequences: tz.Index) -> None:
    queries = problem.queries
    if warpgroups.suits(problem):
        tiles = queries.count_tiles(sequences, warpgroups.BLOCK_M)
        warpgroups.prefill_in_roles[warpgroups.grid_for(problem, tiles)](problem, tiles)
    else:
        config = _config_for(queries, False)
        _prefill[queries.count_tiles(sequences, config.block_m)](problem, config)


@tz.function
def attend(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    """Check the batch, and attend for its queries, of which there is at least one."""
    is_ragged, tokens = queries.indptr is not None, queries.tokens
    decode_tokens = min(tokens, queries.decode_tokens())
    problem = Problem(queries, cache, softmax, decode_tokens)
    if tokens > decode_tokens:
        _launch_prefill(problem, sequences)
    if is_ragged or tokens <= decode_tokens:
        _launch_decode(problem, sequences)
    else:
        check_batch(queries, cache, softmax.window, sequences)
