"""Attention on CPUs. Heads run along the lanes, so softmax crosses none and keys are never transposed.

A workgroup decodes a tile of one token's rows to float32. Each block of heads then meets that tile twice, in
one microkernel that broadcasts its elements: along the rows for the scores, and down them for the values.
"""

from typing import Any

import terrazzo as tz
from terrazzo.ops.attn.mla.microkernel import UNROLL, Block, accumulated, register_block, transpose
from terrazzo.ops.attn.mla.rows import SCALE_GROUP, VALUE_WIDTH, Rows
from terrazzo.ops.attn.mla.softmax import LARGEST, Results, Scales, weight
from terrazzo.ops.attn.mla.sources import NOWHERE, Walk, walk_of

# A tile stays in L2. Its rows are padded to a multiple of _WHOLE, which each step of the microkernel divides.
_TILE_KEYS, _WHOLE = 96, 12
# Rows lie an odd number of cache lines apart, so that a column does not crowd into a few sets.
_ROW_PADDING = 16
# Keys are split until there are this many workgroups, but not so finely that merging them matters.
WORKGROUPS, MIN_SPLIT_KEYS = 64, 1024


@tz.function
def _decode(rows: Rows, page: Any, slot: Any, row: tz.Tensor, width: int, factor: Any = None) -> None:
    for column in range(0, width, SCALE_GROUP):
        values = rows.load([(page, slot)], column, SCALE_GROUP, tz.float32)[0].values
        row[tz.lanes(column, SCALE_GROUP)] = values if factor is None else values * factor


@tz.function
def _gather(walk: Walk, position: Any, end: Any, tile: tz.Tensor, width: int) -> Any:
    """Fills the tile with the next rows that are not skipped. Gives their count, and the next position."""
    count = 0
    while position < end and count < _TILE_KEYS:
        page, slot = walk.locate(position)
        if page != NOWHERE:
            _decode(walk.pool(position), page, slot, tile[count], width)
            count += 1
        position += 1
    for key in range(count, tz.cdiv(count, _WHOLE) * _WHOLE):
        for column in range(0, width, SCALE_GROUP):
            tile[key, tz.lanes(column, SCALE_GROUP)] = 0
    return count, position


@tz.function
def _score(tile: tz.Tensor, count: Any, queries: tz.Tensor, scores: tz.Tensor, block: Block) -> None:
    zeros = [tz.splat(0, block.lanes, tz.float32)] * block.span
    for key in range(0, count, block.span):
        for n, total in enumerate(accumulated(zeros, tile[key:], queries, queries.shape[0])):
            scores[key + n, tz.lanes(0, block.lanes)] = total


@tz.function
def _weigh(scores: tz.Tensor, count: Any, peaks: tz.Tensor, masses: tz.Tensor) -> Any:
    """Turns scores into weights, and gives the factor by which all earlier weights have shrunk."""
    heads = tz.lanes(0, scores.shape[1])
    peak = peaks[heads]
    for key in range(count):
        peak = tz.where(scores[key, heads] > peak, scores[key, heads], peak)
    shrinkage = weight(peaks[heads], peak)
    mass = masses[heads] * shrinkage
    for key in range(count):
        scores[key, heads] = share = weight(scores[key, heads], peak)
        mass += share
    for key in range(count, tz.cdiv(count, UNROLL) * UNROLL):
        scores[key, heads] = 0
    peaks[heads], masses[heads] = peak, mass
    return shrinkage


@tz.function
def _prefetch(walk: Walk, position: Any, width: int) -> None:
    page, slot = walk.locate(position)
    if page != NOWHERE:
        walk.pool(position).prefetch(page, slot, width)


@tz.kernel
def attend(
    q: Rows,
    sources: Any,
    scales: Scales,
    results: Results,
    width: tz.Const[int],
    group: tz.Const[int],
) -> None:
    """One token, one group of heads and one split."""
    token, first_head, split = tz.program_id(0), tz.program_id(1) * group, tz.program_id(2)
    block = register_block(group)
    span, columns = block.span, tz.cdiv(VALUE_WIDTH, block.span) * block.span
    head_count, lanes = min(group, q.data.shape[1] - first_head), tz.lanes(0, block.lanes)
    blocks, most = tz.cdiv(head_count, block.lanes), group // block.lanes
    queries = tz.shared((most, width, block.lanes), tz.float32).unchecked()
    totals = tz.shared((most, columns, block.lanes), tz.float32).unchecked()
    peaks, masses = [tz.shared((most, block.lanes), tz.float32).unchecked() for _ in range(2)]
    tile = tz.shared((_TILE_KEYS, width + _ROW_PADDING), tz.float32).unchecked()
    scores = tz.shared((_TILE_KEYS, block.lanes), tz.float32).unchecked()

    for key in range(_TILE_KEYS):
        tile[key, tz.lanes(width, _ROW_PADDING)] = 0
    for number in range(blocks):
        head = first_head + number * block.lanes
        for n in range(block.lanes):
            _decode(q, token, min(head + n, q.data.shape[1] - 1), tile[n], width, scales.of_scores())
        transpose(tile, queries[number], block.lanes, width)
        peaks[number, lanes], masses[number, lanes] = -LARGEST, 0
        for column in range(columns):
            totals[number, column, lanes] = 0

    walk = walk_of(sources, token, 1)
    position, end = walk.share(split, tz.num_programs(2), _WHOLE)
    while position < end:
        count, position = _gather(walk, position, end, tile, width)
        upcoming, credit = position, 0
        for number in range(blocks):
            _score(tile, count, queries[number], scores, block)
            shrinkage = _weigh(scores, count, peaks[number], masses[number])
            for column in range(0, columns, span):
                # The next tile's rows are asked for at an even pace: all at once, they would stall the core.
                credit += _TILE_KEYS * span
                while credit >= blocks * columns and upcoming < end:
                    _prefetch(walk, upcoming, width)
                    upcoming, credit = upcoming + 1, credit - blocks * columns
                sums = [totals[number, column + n, lanes] * shrinkage for n in range(span)]
                for n, total in enumerate(accumulated(sums, tile.T[column:], scores, count)):
                    totals[number, column + n, lanes] = total

    for number in range(blocks):
        head = first_head + number * block.lanes
        heads = tz.lanes(head, block.lanes)
        factors = results.conclude_split(split, token, heads, peaks[number, lanes], masses[number, lanes])
        masses[number, lanes] = factors * scales.of_values()
        transpose(totals[number], tile, VALUE_WIDTH, block.lanes)
        for n in range(min(block.lanes, q.data.shape[1] - head)):
            for column in range(0, VALUE_WIDTH, SCALE_GROUP):
                run = tz.lanes(column, SCALE_GROUP)
                results.store_values(split, token, head + n, run, tile[n, run] * masses[number, n])
