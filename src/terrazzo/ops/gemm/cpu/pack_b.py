"""Decodes a band of weights, packed or not, into the B operands of a matrix atom."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.decoders import NAN_MAGNITUDE, magnitude_codes, quickest_decoder
from terrazzo.ops.gemm.cpu.gemv_kn import band_cells
from terrazzo.ops.gemm.cpu.pack_a import (
    BYTE_BIAS,
    WEIGHT_INTEGER_BITS,
    has_inner_scales,
    nearest_integer,
    outer_scales,
    power_of_two,
)
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.packing import PADDING, band_rows, packed_cell, rearrange, transpose_band, transposed_cell

_CELL_DEPTH = 4  # in 8-bit codes


@tz.function
def padded_depth(w: Matrix, block: Any) -> Any:
    """How much of K this block has to cover: DEPTH, or less for the last."""
    return tz.cdiv(min(DEPTH, w.depth - block * DEPTH), PADDING) * PADDING


@tz.function
def _load_edge(w: Matrix, band: Any, columns: Any) -> Any:
    """A register of each row of a band that crosses an edge. The loop compiles the masked load once."""
    registers, every = tz.private((band_rows(), len(columns)), w.data.dtype), tz.lanes(0, len(columns))
    for row in range(band_rows()):
        registers.unchecked()[row, every] = w.data[min(band * band_rows() + row, w.rows - 1), columns]
    return [registers[row, every] for row in range(band_rows())]


@tz.function
def _cells(w: Matrix, band: Any, block: Any, depth: Any) -> Any:
    """One DEPTH of a band as cells, and their layout. Weights that are not packed are transposed for it."""
    lanes, dtype, stored = band_rows(), w.data.dtype, DEPTH // w.codes_per_element()
    if w.packing is not None:
        return w.data.unchecked()[band, block * stored * lanes :], packed_cell(dtype)
    if w.is_column_major():
        return band_cells(w, band, block, depth)
    width, cells = tz.target().vector_bytes // dtype.itemsize, tz.private(stored * lanes, dtype).unchecked()
    rows = w.data.unchecked()[band * lanes :]
    for start in range(0, depth // w.codes_per_element(), width):
        columns = tz.lanes(block * stored + start, width)
        if (band + 1) * lanes <= w.rows and columns.start + width <= w.data.shape[1]:
            registers = [rows[row, columns] for row in range(lanes)]
        else:
            registers = _load_edge(w, band, columns)
        for number, cell in enumerate(transpose_band(registers)):
            cells[tz.lanes(start * lanes + number * width, width)] = cell
    return cells, transposed_cell(dtype)


@tz.function
def _largest_codes(cells: tz.Tensor, layout: Layout, depth: Any) -> Any:
    """Of each row, as `magnitude_codes`."""
    lanes, largest = band_rows(), tz.splat(0, layout.size, tz.uint8)
    for start in range(0, depth * lanes, layout.size):
        largest = tz.maximum(largest, magnitude_codes(cells[tz.lanes(start, layout.size)]))
    words = rearrange(largest, layout, transposed_cell(cells.dtype)).bitcast(tz.int32)
    return tz.maximum(
        tz.maximum(words & 255, words >> 8 & 255), tz.maximum(words >> 16 & 255, words >> 24 & 255)
    )


@tz.function
def _operands(cell: Any, layout: Layout, element: tz.DType, gains: Any, dtype: tz.DType) -> Any:
    """A cell as B operands, end to end. `gains` is None, or multiplies each row, or each value."""
    lanes, decoder = band_rows(), quickest_decoder(element)
    if dtype is tz.uint8:
        return rearrange(cell, layout, transposed_cell(cell.dtype)).bitcast(dtype) ^ BYTE_BIAS
    if dtype.bits == 16 and gains is None and element.bits > 4:
        pairs = Layout((lanes, (2, len(cell) // lanes // 2)), (2, (1, 2 * lanes)))
        return rearrange(cell, layout, pairs).to(dtype)
    values = decoder.decode(rearrange(cell, layout, packed_cell(cell.dtype)))
    if dtype is tz.float32 and gains is None:
        return values
    columns = [values[k : k + lanes] * 2.0**decoder.exponent for k in range(0, len(values), lanes)]
    if dtype is tz.int16:
        words = [nearest_integer(each, gains) for each in columns]
    else:
        if gains is not None:
            columns = [each * gains[k * lanes % len(gains) :][:lanes] for k, each in enumerate(columns)]
        if dtype is tz.float32:
            return tz.concat(*columns)
        words = [each.bitcast(tz.int32) >> 16 for each in columns]  # the rest of the bits are zero
    return tz.concat(
        *[(words[k] & 0xFFFF | words[k + 1] << 16).bitcast(dtype) for k in range(0, len(words), 2)]
    )


@tz.function
def _inner_scales(w: Matrix, band: Any, k: Any) -> Any:
    group = min(k, w.depth - 1) // w.group()
    return w.of_rows(w.scale, band * band_rows(), band_rows(), group).to(tz.float32)


@tz.function
def decode_band(w: Matrix, band: Any, block: Any, operands: tz.Tensor, fills_depth: bool) -> Any:
    """Writes one DEPTH of a band as B operands, and returns what to scale each row's sums by.

    It writes `padded_depth` of K; with `fills_depth`, zeros follow up to DEPTH.
    """
    dtype, lanes, depth, gains = operands.dtype, band_rows(), padded_depth(w, block), None
    (cells, layout), scales = _cells(w, band, block, depth), outer_scales(w, band * lanes, lanes, block)
    is_rounded = dtype is tz.int16 and w.element().is_float
    hides_nan = (dtype is tz.float32 or has_inner_scales(w)) and quickest_decoder(w.element()).hides_nan
    if is_rounded or (hides_nan and (w.packing is None or w.packing.has_nan)):
        largest = _largest_codes(cells, layout, depth)
        scales = tz.where(largest == NAN_MAGNITUDE, math.nan, scales)
        if is_rounded:  # each row's largest code goes to the top of the integers
            exponent = WEIGHT_INTEGER_BITS - 1 + w.data.dtype.exponent_bias - (largest >> 3 & 15)
            gains, scales = power_of_two(exponent), scales * power_of_two(-exponent)
    codes, run = w.codes_per_element(), max(w.group(), 2 * _CELL_DEPTH) if has_inner_scales(w) else depth
    for first in range(0, depth, run) if has_inner_scales(w) else [0]:
        if has_inner_scales(w):
            gains = _inner_scales(w, band, block * DEPTH + first)
        for pair in range(0, run * lanes // codes, 2 * layout.size):
            for start in [first * lanes // codes + pair + offset for offset in (0, layout.size)]:
                if w.has_narrow_groups():
                    k = block * DEPTH + start // lanes
                    gains = tz.concat(*[_inner_scales(w, band, k + each) for each in range(_CELL_DEPTH)])
                values = _operands(cells[tz.lanes(start, layout.size)], layout, w.element(), gains, dtype)
                operands[tz.lanes(start * codes, len(values))] = values
    if fills_depth:
        for start in range(depth * lanes, DEPTH * lanes, layout.size):
            operands[tz.lanes(start, layout.size)] = 0
    return scales
