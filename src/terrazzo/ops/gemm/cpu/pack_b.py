"""Decode one K block of a panel of weights, pre-packed or not, into the B operands of a matrix atom.

A *panel* is as many rows of w as a float32 vector has lanes, and a *cell* is one register of a packed panel.
"""

import math

import terrazzo as tz
from terrazzo.ops.decoders import NAN_MAGNITUDE, magnitude_codes, quickest_decoder
from terrazzo.ops.gemm.cpu import gemv_kn
from terrazzo.ops.gemm.cpu.int8 import MAX_B_NORM, Int8Format, norm_gain
from terrazzo.ops.gemm.cpu.pack_a import B_INTEGER_BITS, ZERO_POINT, power_of_two
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix, Scale
from terrazzo.ops.packing import PADDING, packed_cell, panel_rows, rearrange, transpose_panel, transposed_cell
from terrazzo.ops.quantization.blocks import nearest_integer

_CELL_K = 4  # in 8-bit codes


@tz.function
def padded_k(w: Matrix, k_block: tz.Index) -> tz.Index:
    """How much of K a block covers, with padding: BLOCK_K, or less for the last block."""
    return tz.cdiv(min(BLOCK_K, w.K - k_block * BLOCK_K), PADDING) * PADDING


@tz.function
def _load_edge(w: Matrix, panel: tz.Index, columns: tz.Lanes) -> list[tz.Vector]:
    """Load a register from each row of a panel at w's edge. The loop compiles the masked load only once."""
    registers, every = tz.private((panel_rows(), len(columns)), w.data.dtype), tz.lanes(0, len(columns))
    for row in range(panel_rows()):
        registers.unchecked()[row, every] = w.data[min(panel * panel_rows() + row, w.rows - 1), columns]
    return [registers[row, every] for row in range(panel_rows())]


@tz.function
def _load_cells(w: Matrix, panel: tz.Index, k_block: tz.Index, kc: tz.Index) -> tuple[tz.Tensor, tz.Layout]:
    """One K block of a panel as cells, and a cell's layout. Row-major weights are transposed on the way."""
    lanes, dtype, stored = panel_rows(), w.data.dtype, BLOCK_K // w.codes_per_element()
    if w.packing is not None:
        return w.data.unchecked()[panel, k_block * stored * lanes :], w.cell_layout()
    if w.is_column_major():
        return gemv_kn.load_cells(w, panel, k_block, kc)
    width, cells = tz.target().vector_bytes // dtype.itemsize, tz.private(stored * lanes, dtype).unchecked()
    rows = w.data.unchecked()[panel * lanes :]
    for start in range(0, kc // w.codes_per_element(), width):
        columns = tz.lanes(k_block * stored + start, width)
        if (panel + 1) * lanes <= w.rows and columns.start + width <= w.data.shape[1]:
            registers = [rows[row, columns] for row in range(lanes)]
        else:
            registers = _load_edge(w, panel, columns)
        for i, cell in enumerate(transpose_panel(registers)):
            cells[tz.lanes(start * lanes + i * width, width)] = cell
    return cells, transposed_cell(dtype)


@tz.function
def _row_amax(cells: tz.Tensor, layout: tz.Layout, kc: tz.Index) -> tz.Vector:
    """Each row's largest e4m3 code, as `magnitude_codes` orders them."""
    lanes, amax = panel_rows(), tz.splat(0, layout.size, tz.uint8)
    for start in range(0, kc * lanes, layout.size):
        amax = tz.maximum(amax, magnitude_codes(cells[tz.lanes(start, layout.size)]))
    words = rearrange(amax, layout, transposed_cell(cells.dtype)).bitcast(tz.int32)
    low, high = tz.maximum(words & 255, words >> 8 & 255), tz.maximum(words >> 16 & 255, words >> 24 & 255)
    return tz.maximum(low, high)


@tz.function
def _decode_cell(
    cell: tz.Vector, layout: tz.Layout, element: tz.DType, gains: tz.Value | None, dtype: tz.DType
) -> tz.Vector:
    """Convert a cell to B operands of `dtype`, end to end. `gains` multiplies each row, or each value."""
    lanes, decoder = panel_rows(), quickest_decoder(element)
    if dtype.bits == 8:
        codes = rearrange(cell, layout, transposed_cell(cell.dtype)).bitcast(dtype)
        return codes ^ ZERO_POINT if dtype is tz.uint8 else codes
    if dtype.bits == 16 and gains is None and element.bits > 4:
        pairs = tz.Layout((lanes, (2, len(cell) // lanes // 2)), (2, (1, 2 * lanes)))
        return rearrange(cell, layout, pairs).to(dtype)
    values = decoder.decode(rearrange(cell, layout, packed_cell(cell.dtype)))
    if dtype is tz.float32 and gains is None:
        return values
    columns = [values[k : k + lanes] * 2.0**decoder.exponent for k in range(0, len(values), lanes)]
    if dtype is tz.int16 and gains is not None:
        words = [nearest_integer(each, gains) for each in columns]
    else:
        if gains is not None:
            columns = [each * gains[k * lanes % len(gains) :][:lanes] for k, each in enumerate(columns)]
        if dtype is tz.float32:
            return tz.concat(*columns)
        words = [each.bitcast(tz.int32) >> 16 for each in columns]  # exact: the low bits are zero
    joined = [(words[k] & 0xFFFF | words[k + 1] << 16).bitcast(dtype) for k in range(0, len(words), 2)]
    return tz.concat(*joined)


@tz.function
def _fine_scales(w: Matrix, panel: tz.Index, k: tz.Index) -> tz.Vector:
    return w.load_group(w.scale, panel * panel_rows(), panel_rows(), min(k, w.K - 1) // w.group_size())


@tz.function
def pack_panel(w: Matrix, panel: tz.Index, k_block: tz.Index, b: tz.Tensor, zero_fills: bool) -> Scale:
    """Decode one K block of a panel into `b`, and return the scales with which to promote its rows' sums.

    `padded_k` of K is written. With `zero_fills`, zeros follow up to BLOCK_K.
    """
    dtype, lanes, kc, gains, is_fine = b.dtype, panel_rows(), padded_k(w, k_block), None, w.has_fine_scales()
    cells, layout = _load_cells(w, panel, k_block, kc)
    scales = w.promotion_scales(panel * lanes, lanes, k_block)
    is_rounded = dtype is tz.int16 and w.element().is_float
    hides_nan = (dtype is tz.float32 or is_fine) and quickest_decoder(w.element()).hides_nan
    if is_rounded or (hides_nan and (w.packing is None or w.packing.has_nan)):
        amax = _row_amax(cells, layout, kc)
        scales = tz.where(amax == NAN_MAGNITUDE, math.nan, scales)
        if is_rounded:  # scale each row's largest code to the top of the integer range
            exponent = B_INTEGER_BITS - 1 + w.data.dtype.exponent_bias - (amax >> 3 & 15)
            gains, scales = power_of_two(exponent), scales * power_of_two(-exponent)
    codes, k_step = w.codes_per_element(), max(w.group_size(), 2 * _CELL_K) if is_fine else kc
    for k0 in range(0, kc, k_step) if is_fine else [0]:
        if is_fine:
            gains = _fine_scales(w, panel, k_block * BLOCK_K + k0)
        for pair in range(0, k_step * lanes // codes, 2 * layout.size):
            for start in [k0 * lanes // codes + pair + offset for offset in (0, layout.size)]:
                if w.has_narrow_groups():
                    k = k_block * BLOCK_K + start // lanes
                    gains = tz.concat(*[_fine_scales(w, panel, k + i) for i in range(_CELL_K)])
                values = _decode_cell(cells[tz.lanes(start, layout.size)], layout, w.element(), gains, dtype)
                b[tz.lanes(start * codes, len(values))] = values
    if zero_fills:
        for start in range(kc * lanes, BLOCK_K * lanes, layout.size):
            b[tz.lanes(start, layout.size)] = 0
    return scales


# precision="int8"


@tz.function
def is_rounded_to_int8(w: Matrix, format: Int8Format) -> bool:
    return w.element() is tz.float8_e4m3fn or (format.bounds_norms() and not w.is_requantized())


@tz.function
def byte_operands(cell: tz.Vector, layout: tz.Layout, format: Int8Format) -> list[tz.Vector]:
    """Turn a cell of weights that need no rounding into the atom's B operands, each of 4 k."""
    if format.is_4_bit:
        return [format.operand(each) for each in format.encoding.unpack_nibbles(cell)]
    return [
        format.operand(rearrange(cell, layout, transposed_cell(cell.dtype)).bitcast(tz.uint8) ^ ZERO_POINT)
    ]


@tz.function
def _round_group(cells: tz.Tensor, layout: tz.Layout, b: tz.Tensor, format: Int8Format) -> tz.Value:
    """Round one K group of a panel of 8-bit codes into `b`, and return the factors that undo its scaling."""
    lanes, dtype, decoder = panel_rows(), cells.dtype, quickest_decoder(cells.dtype)
    peaks = tz.splat(127.0, lanes)
    if dtype.is_float:  # NaN if any code is
        peaks = (tz.maximum(_row_amax(cells, layout, format.group), 129) & 127).to(tz.uint8).bitcast(dtype)
    gains = 127 / peaks.to(tz.float32)
    columns: list[tz.Vector] = []
    for start in tz.unrolled(0, format.group * lanes, layout.size):
        values = decoder.decode(rearrange(cells[tz.lanes(start, layout.size)], layout, packed_cell(dtype)))
        columns = columns + [
            values[k : k + lanes] * 2.0**decoder.exponent for k in range(0, len(values), lanes)
        ]
    if format.bounds_norms():
        squares = [each * each for each in columns[:_CELL_K]]
        for k in tz.unrolled(_CELL_K, format.group, _CELL_K):
            squares = [tz.fma(columns[k + i], columns[k + i], total) for i, total in enumerate(squares)]
        gains *= norm_gain([each * (gains * gains) for each in squares], MAX_B_NORM)
    for k in tz.unrolled(0, format.group, _CELL_K):
        # Adding 2**23 leaves an unsigned byte in a float's low bits, with 16 zeros above it.
        words = [
            tz.fma(each, gains, 2.0**23 + ZERO_POINT).bitcast(tz.int32) for each in columns[k : k + _CELL_K]
        ]
        cell = words[0] & 255 | words[1] << 8 | words[2] << 16 | words[3] << 24
        b[tz.lanes(k * lanes, layout.size)] = format.operand(cell.bitcast(tz.uint8))
    return 1 / gains


@tz.function
def pack_int8_panel(
    w: Matrix, panel: tz.Index, k_block: tz.Index, b: tz.Tensor, b_scales: tz.Tensor, format: Int8Format
) -> None:
    """Convert `padded_k` of one K block of a panel to bytes in `b`, with each group's `b_scales`."""
    lanes, kc, codes = panel_rows(), padded_k(w, k_block), w.codes_per_element()
    cells, layout = _load_cells(w, panel, k_block, kc)
    tensor_scales = w.tensor_scales(panel * lanes, lanes)
    for k in range(0, kc, format.group):
        source, destination = cells[k * lanes // codes :], b[k * lanes :]
        scales = tensor_scales * _fine_scales(w, panel, k_block * BLOCK_K + k)
        if is_rounded_to_int8(w, format):
            scales *= _round_group(source, layout, destination, format)
        else:
            for start in tz.unrolled(0, format.group * lanes // codes, layout.size):
                operands = byte_operands(source[tz.lanes(start, layout.size)], layout, format)
                destination[tz.lanes(start * codes, layout.size * codes)] = tz.concat(*operands)
        b_scales[k // format.group, tz.lanes(0, lanes)] = scales
