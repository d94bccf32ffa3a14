"""`x @ w` on CPUs. A workgroup owns DEPTH columns of the result, and decodes w a square panel at a time."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.decoders import code_values
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.packing import PADDING, band_rows, packed_cell, rearrange, transpose_band, transposed_cell

_PANEL_ROWS = 128
_UNROLL = 4
# So many values share an offset in every scheme that has them.
_RUN = 16
# A workgroup's tokens, their totals and the panel stay in L2.
_WORKGROUP_TOKENS = 240


@tz.function
def _register_block() -> tuple[int, int]:
    """The tokens and the columns whose sums fill three quarters of the registers."""
    return tz.target().registers * 3 // 8, 2 * band_rows()


@tz.function
def _band_codes(w: Matrix, band: Any, first_column: Any, columns: Any) -> Any:
    """The rows of a band from this column on, in their ordinary order."""
    lanes, start, dtype = band_rows(), first_column // w.codes_per_element(), w.data.dtype
    if w.packing is None:
        return w.data[band * lanes :, start:]
    codes, width = tz.private((lanes, DEPTH // w.codes_per_element()), dtype).unchecked(), 4 * lanes
    for offset in range(0, tz.cdiv(columns // w.codes_per_element(), PADDING) * PADDING, width):
        cells = [
            w.data.unchecked()[band, tz.lanes((start + offset) * lanes + number * width, width)]
            for number in range(lanes)
        ]
        words = [rearrange(cell, packed_cell(dtype), transposed_cell(dtype)) for cell in cells]
        for row, register in enumerate(transpose_band(words)):
            codes[row, tz.lanes(offset, width)] = register
    return codes


@tz.function
def _decode_panel(w: Matrix, first_row: Any, rows: Any, first_column: Any, columns: Any, panel: Any) -> None:
    lanes, per_element, strip = band_rows(), w.codes_per_element(), _register_block()[1]
    for top in range(0, rows, lanes):
        codes = _band_codes(w, (first_row + top) // lanes, first_column, columns)
        for inner in range(min(lanes, rows - top)):
            row = first_row + top + inner
            for start in range(0, tz.cdiv(columns, strip) * strip, _RUN):
                stored = codes[inner, tz.lanes(start // per_element, _RUN // per_element)]
                values = code_values(stored, w.element()) * w.scales_along(row, first_column + start, _RUN)
                if w.has_offset():
                    values += w.offset_of(row, min(first_column + start, w.depth - 1) // w.group())
                panel[top + inner, tz.lanes(start, _RUN)] = values
    for row in range(rows, tz.cdiv(rows, _UNROLL) * _UNROLL):
        panel[row, tz.lanes(0, DEPTH)] = 0


@tz.function
def _add_products(totals: tz.Tensor, tokens: tz.Tensor, panel: tz.Tensor, rows: Any) -> None:
    """The microkernel. A panel's products are summed apart, which keeps rounding errors small."""
    (height, strip), lanes = _register_block(), band_rows()
    places = [tz.lanes(start, lanes) for start in range(0, strip, lanes)]
    sums = [[tz.splat(0, lanes, tz.float32)] * len(places)] * height
    for first in range(0, rows, _UNROLL):
        for row in [first + step for step in range(_UNROLL)]:
            weights = [panel[row, place] for place in places]
            sums = [
                [tz.fma(tokens[token, row], each, total) for each, total in zip(weights, line, strict=True)]
                for token, line in enumerate(sums)
            ]
    for token, line in enumerate(sums):
        for place, total in zip(places, line, strict=True):
            totals[token, place] += total


@tz.kernel
def _multiply_panels(x: tz.Tensor, w: Matrix, out: tz.Tensor, share: int) -> None:
    first_column, first_token = tz.program_id(0) * DEPTH, tz.program_id(1) * share
    columns, count = min(DEPTH, w.depth - first_column), min(share, x.shape[0] - first_token)
    height, strip = _register_block()
    # Rows are padded, so that a column of them spreads over the sets of the cache.
    totals = tz.shared((_WORKGROUP_TOKENS, DEPTH + _RUN), tz.float32).unchecked()
    tokens = tz.shared((_WORKGROUP_TOKENS, _PANEL_ROWS + _RUN), tz.float32).unchecked()
    panel = tz.shared((_PANEL_ROWS, DEPTH + _RUN), tz.float32).unchecked()
    padded = tz.cdiv(count, height) * height
    for token in range(padded):
        totals[token, tz.lanes(0, DEPTH)] = 0

    for first_row in range(0, w.rows, _PANEL_ROWS):
        rows = min(_PANEL_ROWS, w.rows - first_row)
        _decode_panel(w, first_row, rows, first_column, columns, panel)
        for token in range(padded):
            for start in range(0, rows, _RUN):
                source = x[first_token + min(token, count - 1)]
                tokens[token, tz.lanes(start, _RUN)] = source[tz.lanes(first_row + start, _RUN)]
        for start in range(0, columns, strip):
            for token in range(0, count, height):
                _add_products(totals[token:, start:], tokens[token:], panel[:, start:], rows)

    for token in range(count):
        for start in range(0, columns, _RUN):
            out[first_token + token, tz.lanes(first_column + start, _RUN)] = totals[
                token, tz.lanes(start, _RUN)
            ]


@tz.function
def multiply(x: tz.Tensor, w: Matrix, out: tz.Tensor) -> None:
    count, across, height = x.shape[0], tz.cdiv(w.depth, DEPTH), _register_block()[0]
    # Each further share of the tokens decodes w again, so there are only as many as keep the workers busy.
    down = max(tz.cdiv(count, _WORKGROUP_TOKENS), tz.cdiv(2 * tz.num_workers(), across))
    share = tz.cdiv(count, down * height) * height
    _multiply_panels[across, tz.cdiv(count, share)](x, w, out, share)
