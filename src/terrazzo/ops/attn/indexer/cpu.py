"""The indexer's logits on CPUs. Keys run along the lanes, so the sum over heads crosses none."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.ops.attn.mla.microkernel import accumulated, register_block, transpose
from terrazzo.ops.attn.mla.sources import NOWHERE

TILE_KEYS = 256
_DECODED_AT_ONCE = 32


@tz.function
def _decode(stored: tz.Tensor, row: tz.Tensor) -> None:
    for column in tz.unrolled(0, row.shape[0], _DECODED_AT_ONCE):
        row[tz.lanes(column, _DECODED_AT_ONCE)] = stored.unchecked()[tz.lanes(column, _DECODED_AT_ONCE)]


@tz.function
def _gather(
    source: Any, run: Any, first: Any, panels: tz.Tensor, scales: tz.Tensor, found: tz.Tensor
) -> None:
    count, depth, lanes = panels.shape
    rows = tz.shared((lanes, depth), tz.float32).unchecked()
    for panel in range(count):
        for lane in range(lanes):
            place = source.locate(run, first + panel * lanes + lane)
            found[panel, lane] = place[0] != NOWHERE
            if place[0] == NOWHERE:
                scales[panel, lane], rows[lane, tz.lanes(0, depth)] = 0, 0
            else:
                scales[panel, lane] = source.scales.unchecked()[place]
                _decode(source.keys.unchecked()[place], rows[lane])
        transpose(rows, panels[panel], lanes, depth)


@tz.function
def _sum_heads(query: Any, weights: Any, panels: Any, scales: Any, logits: tz.Tensor, span: int) -> None:
    """A few heads at a time stay in L1 while the keys go past. Those past the last repeat it, unweighted."""
    (count, depth, width), heads = panels.shape, query.shape[0]
    rows, lanes = tz.shared((span, depth), tz.float32).unchecked(), tz.lanes(0, width)
    for panel in range(count):
        logits[panel, lanes] = 0
    for first in range(0, heads, span):
        for n in range(span):
            _decode(query[min(first + n, heads - 1)], rows[n])
        factors = weights[tz.lanes(first, span)].to(tz.float32)
        for panel in range(count):
            total, zeros = logits[panel, lanes], [tz.splat(0, width, tz.float32)] * span
            for factor, products in zip(factors, accumulated(zeros, rows, panels[panel], depth), strict=True):
                scaled = products * scales[panel, lanes]
                total = tz.fma(tz.where(scaled < 0, 0.0, scaled), factor, total)
            logits[panel, lanes] = total


@tz.kernel
def score_tile(q: tz.Tensor, source: Any, weights: tz.Tensor, out: tz.Tensor, depth: tz.Const[int]) -> None:
    run, tile_number = divmod(tz.program_id(0), tz.cdiv(out.shape[1], TILE_KEYS))
    first, (queries, first_row) = tile_number * TILE_KEYS, source.queries_of(q, run)
    width, span = register_block(TILE_KEYS)
    count, lanes = TILE_KEYS // width, tz.lanes(0, width)
    panels = tz.shared((count, depth, width), tz.float32).unchecked()
    scales, logits, found = [
        tz.shared((count, width), dtype).unchecked() for dtype in (tz.float32, tz.float32, tz.int32)
    ]
    is_gathered = False
    for query in range(queries.shape[0]):
        start, end = source.range_of(run, query, queries.shape[0])
        row = out[first_row + query]
        if max(start, first) >= min(end, first + TILE_KEYS):
            row[tz.span(first, TILE_KEYS)] = -math.inf
            continue
        if not is_gathered:
            _gather(source, run, first, panels, scales, found)
            is_gathered = True
        _sum_heads(queries[query], weights[first_row + query], panels, scales, logits, span)
        for panel in range(count):
            keys = first + panel * width + tz.vector(range(width))
            is_seen = (keys >= start) & (keys < end) & (found[panel, lanes] != 0)
            row[tz.lanes(first + panel * width, width)] = tz.where(is_seen, logits[panel, lanes], -math.inf)
