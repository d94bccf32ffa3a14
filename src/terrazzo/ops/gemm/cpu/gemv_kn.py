"""Float weights that are stored as [K, N], so that their lanes already run along the output."""

from typing import Any

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.gemm.cpu.pack_a import Tokens
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.packing import CACHE_LINE, PADDING, Packing, band_rows, packed_cell, rearrange

# Up to here, streaming the weights in the order of memory beats gathering panels from them.
MAX_TOKENS = 8
# A workgroup reads runs of memory. The core's prefetcher keeps up only in long ones; these are in weights.
SHARE, _LONGEST_RUN = 512, 4096
# How much of K is in registers at once.
_STEP = 8
# Packed this much at a time, weights are still in the last cache when the panels read them.
_SLAB_BYTES, _SLAB_UNIT = 4 << 20, 256
_IN_A_SLAB = Packing("slab", has_nan=True)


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
    return cells, _cell(w)


@tz.function
def _cell(w: Matrix) -> Layout:
    return Layout((band_rows(), 4 // w.data.dtype.itemsize), (1, band_rows()))


@tz.function
def allocate_slab(w: Matrix) -> tz.Tensor:
    """Room for some bands of the weights, packed."""
    depth, lanes = tz.cdiv(w.depth, PADDING) * PADDING, band_rows()
    rows = tz.cdiv(_SLAB_BYTES, max(depth, 1) * w.data.dtype.itemsize * _SLAB_UNIT) * _SLAB_UNIT
    return tz.workspace((tz.cdiv(min(rows, w.rows), lanes), depth * lanes), w.data.dtype)


@tz.kernel
def _pack(w: Matrix, top: int, slab: tz.Tensor) -> None:
    lanes, cell = band_rows(), _cell(w)
    for k in range(tz.program_id(0) * PADDING, (tz.program_id(0) + 1) * PADDING, _STEP):
        for band in range(slab.shape[0]):
            step = tz.concat(*_load_step(w, top + band * lanes, k))
            for start in tz.unrolled(0, len(step), cell.size):
                packed = rearrange(step[start : start + cell.size], cell, packed_cell(step.dtype))
                slab.unchecked()[band, tz.lanes(k * lanes + start, cell.size)] = packed


@tz.function
def packed_rows(w: Matrix, top: Any, slab: tz.Tensor) -> Matrix:
    """As many as fit, from `top`. As stored, their lines may crowd into a few sets of the cache."""
    rows = min(slab.shape[0] * band_rows(), w.rows - top)
    used = slab[: tz.cdiv(rows, band_rows())]
    _pack[tz.cdiv(w.depth, PADDING)](w, top, used)
    return Matrix(used, None, None, _IN_A_SLAB, rows, w.depth)


@tz.function
def prefetch_runs(w: Matrix, first_row: Any, rows: Any, first_k: Any, last_k: Any) -> None:
    for k in range(first_k, last_k):
        for row in range(first_row, first_row + rows, CACHE_LINE // w.data.dtype.itemsize):
            tz.prefetch(w.data, (row, k))


@tz.function
def _add_products(sums: tz.Tensor, some: Any, weights: Any, values: Any) -> None:
    total = sums[some]
    for each, value in zip(weights, values, strict=True):
        total = tz.fma(each.to(tz.float32), value, total)
    sums[some] = total


@tz.function
def _add_step(sums: tz.Tensor, w: Matrix, token: tz.Tensor, top: Any, height: Any, k: Any) -> None:
    """One token's products over _STEP places in K. The tokens after the first find the weights in cache."""
    stored, line = w.data.T.unchecked(), CACHE_LINE // w.data.dtype.itemsize
    values = [token[k % DEPTH + offset] for offset in range(_STEP)]
    inside = height // line * line if k + _STEP <= w.depth else 0
    for row in range(0, inside, line):
        weights = [stored[k + offset, tz.lanes(top + row, line)] for offset in range(_STEP)]
        _add_products(sums, tz.lanes(row, line), weights, values)
    for row in range(inside, height, band_rows()):
        _add_products(sums, tz.lanes(row, band_rows()), _load_step(w, top + row, k), values)


@tz.function
def multiply_few(w: Matrix, tokens: Tokens, out: Any, count: Any, first_row: Any, rows: Any) -> None:
    """At most MAX_TOKENS by `rows` rows, from the first of a band. Whole bands are stored."""
    lanes, values = band_rows(), tokens.values.unchecked()
    # Each DEPTH is summed apart, which keeps the rounding errors of a long K small.
    totals, sums = [tz.shared((MAX_TOKENS, _LONGEST_RUN), tz.float32).unchecked() for _ in range(2)]
    for top in range(first_row, first_row + rows, _LONGEST_RUN):
        height = min(_LONGEST_RUN, first_row + rows - top)
        for token in range(count):
            for row in range(0, height, lanes):
                totals[token, tz.lanes(row, lanes)] = sums[token, tz.lanes(row, lanes)] = 0
        for block in range(values.shape[0]):
            for k in range(block * DEPTH, min((block + 1) * DEPTH, w.depth), _STEP):
                for token in range(count):
                    _add_step(sums[token], w, values[block, token * DEPTH :], top, height, k)
            for token in range(count):
                for row in range(0, height, lanes):
                    band = token, tz.lanes(row, lanes)
                    totals[band] = tokens.accumulate(totals[band], sums[band], 1.0, block, token)
                    sums[band] = 0
        for token in range(count):
            for row in range(0, height, lanes):
                out.store(token, tz.lanes(top + row, lanes), totals[token, tz.lanes(row, lanes)])
