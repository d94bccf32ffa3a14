"""Float weights that are stored as [K, N], so that their lanes already run along the output."""

from typing import Any

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.gemm.cpu_tokens import Tokens
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.packing import CACHE_LINE, band_rows

# Up to here, streaming the weights in the order of memory beats gathering panels from them.
MAX_TOKENS = 8
# A workgroup reads runs of memory that are about this many weights long.
SHARE = 512
# How much of K is in registers at once.
_STEP = 8


@tz.function
def _load_step(w: Matrix, first_row: Any, k: Any) -> Any:
    """A band's weights at each of _STEP places in K, with zeros past the edges."""
    stored, band, every = w.data.T, tz.lanes(first_row, band_rows()), tz.lanes(0, band_rows())
    if first_row + band_rows() <= w.rows and k + _STEP <= w.depth:
        return [stored.unchecked()[k + offset, band] for offset in range(_STEP)]
    edge = tz.private((_STEP, band_rows()), w.data.dtype).unchecked()
    for offset in range(_STEP):
        edge[offset, every] = 0
        if k + offset < w.depth:
            edge[offset, every] = stored[k + offset, band]
    return [edge[offset, every] for offset in range(_STEP)]


@tz.function
def band_cells(w: Matrix, band: Any, block: Any, depth: Any) -> Any:
    """One DEPTH of a band as cells, and their layout."""
    lanes, cells = band_rows(), tz.private(DEPTH * band_rows(), w.data.dtype).unchecked()
    for k in range(0, depth, _STEP):
        cells[tz.lanes(k * lanes, _STEP * lanes)] = tz.concat(*_load_step(w, band * lanes, block * DEPTH + k))
    return cells, Layout((lanes, 4 // w.data.dtype.itemsize), (1, lanes))


@tz.function
def prefetch_runs(w: Matrix, first_row: Any, rows: Any, first_k: Any, last_k: Any) -> None:
    for k in range(first_k, last_k):
        for row in range(first_row, first_row + rows, CACHE_LINE // w.data.dtype.itemsize):
            tz.prefetch(w.data, (row, k))


@tz.function
def multiply_few(w: Matrix, tokens: Tokens, out: Any, count: Any, first_row: Any, rows: Any) -> None:
    """At most MAX_TOKENS by `rows` rows, from the first of a band. Whole bands are stored."""
    lanes, totals = band_rows(), tz.shared((MAX_TOKENS, SHARE), tz.float32).unchecked()
    for top in range(first_row, first_row + rows, SHARE):
        height = min(SHARE, first_row + rows - top)
        for token in range(count):
            totals[token, tz.span(0, SHARE)] = 0
        for k in range(0, w.depth, _STEP):
            block, values = k // DEPTH, tokens.values.unchecked()[k // DEPTH, k % DEPTH :]
            for row in range(0, height, lanes):
                band, weights = tz.lanes(row, lanes), _load_step(w, top + row, k)
                for offset in tz.unrolled(_STEP):
                    tz.prefetch(w.data, (top + row, k + _STEP + offset))
                for token in range(count):
                    part = tz.splat(0.0, lanes)
                    for offset, each in enumerate(weights):
                        part = tz.fma(each.to(tz.float32), values[token * DEPTH + offset], part)
                    totals[token, band] = tokens.accumulate(totals[token, band], part, 1.0, block, token)
        for token in range(count):
            for row in range(0, height, lanes):
                out.store(token, tz.lanes(top + row, lanes), totals[token, tz.lanes(row, lanes)])
