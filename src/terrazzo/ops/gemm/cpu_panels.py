"""Many tokens: a panel of weights, a few bands by one DEPTH, is decoded into L1 and meets every token there.

The tokens are the matrix atom's A operand, and the weights, whose rows run along the lanes, its B.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.decoders import NAN_MAGNITUDE, SAFE, magnitude_codes, quickest_decoder
from terrazzo.ops.gemm.cpu_tokens import (
    WEIGHT_INTEGER_BITS,
    TokenFormat,
    Tokens,
    allocate_tokens,
    nearest_integer,
    power_of_two,
    stage_tokens,
)
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.packing import PADDING, band_rows, packed_cell, rearrange, transpose_band, transposed_cell

# By (vector registers, their bytes): the bands in a panel, and the usual and the last block of tokens.
_REGISTER_BLOCKS = {(16, 16): (2, 6, 4), (16, 32): (2, 6, 4), (32, 16): (4, 6, 4), (32, 64): (2, 12, 8)}
_UNROLL = 4
# A workgroup's totals and one DEPTH of its tokens stay in L2.
_WORKGROUP_ROWS, _WORKGROUP_TOKENS = 128, 288
_TOKENS_AT_ONCE = 4 * _WORKGROUP_TOKENS  # bounds the workspace
_WORKGROUPS_PER_WORKER = 4
_CACHE_LINE = 64


class Plan(NamedTuple):
    atom: tz.MatrixAtom
    format: TokenFormat
    bands: int
    token_blocks: tuple[int, int]
    # How much of K one pass of the microkernel's loop takes.
    step: int


@tz.function
def plan_for(x: Matrix, w: Matrix, fast: bool) -> Plan:
    target, exact_in_bfloat16 = tz.target(), (tz.bfloat16, tz.float8_e4m3fn)
    atom = target.matrix_atom(tz.float32)
    if fast and target.matrix_atom(tz.int16).operand_dtype is tz.int16:
        atom = target.matrix_atom(tz.int16)
    fits_bfloat16 = x.data.dtype in exact_in_bfloat16 and w.data.dtype in exact_in_bfloat16
    if fits_bfloat16 and target.matrix_atom(tz.bfloat16).operand_dtype is tz.bfloat16:
        atom = target.matrix_atom(tz.bfloat16)
    height, _, depth = atom.shape
    if height > 1:  # tile registers, which LLVM keeps only through straight-line code
        format = TokenFormat(atom.operand_dtype, tile=(height, depth))
        return Plan(atom, format, atom.block[1], (atom.block[0] * height, height), DEPTH)
    is_quick = atom.operand_dtype is tz.float32
    format = TokenFormat(atom.operand_dtype, quickest_decoder(w.data.dtype) if is_quick else SAFE)
    bands, usual, last = _REGISTER_BLOCKS[target.registers, target.vector_bytes]
    return Plan(atom, format, bands, (usual, last), _UNROLL * depth)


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
    lanes, dtype = band_rows(), w.data.dtype
    if w.packing is not None:
        return w.data.unchecked()[band, block * DEPTH * lanes :], packed_cell(dtype)
    width, cells = tz.target().vector_bytes // dtype.itemsize, tz.private(DEPTH * lanes, dtype).unchecked()
    rows = w.data.unchecked()[band * lanes :]
    for start in range(0, depth, width):
        columns = tz.lanes(block * DEPTH + start, width)
        if (band + 1) * lanes <= w.rows and columns.start + width <= w.depth:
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
def _operands(cell: Any, layout: Layout, gains: Any, dtype: tz.DType) -> Any:
    """A cell as B operands, end to end."""
    lanes, decoder = band_rows(), quickest_decoder(cell.dtype)
    if dtype is tz.bfloat16:
        pairs = Layout((lanes, (2, len(cell) // lanes // 2)), (2, (1, 2 * lanes)))
        return rearrange(cell, layout, pairs).to(dtype)
    values = decoder.decode(rearrange(cell, layout, packed_cell(cell.dtype)))
    if dtype is tz.float32:
        return values
    words = [
        nearest_integer(values[k : k + lanes] * 2.0**decoder.exponent, gains)
        for k in range(0, len(cell), lanes)
    ]
    return tz.concat(*[(words[k] & 0xFFFF | words[k + 1] << 16).bitcast(dtype) for k in (0, 2)])


@tz.function
def _decode_band(w: Matrix, band: Any, block: Any, depth: Any, operands: tz.Tensor, plan: Plan) -> Any:
    """Writes one DEPTH of a band as B operands, and returns what to scale each row's sums by."""
    dtype, lanes, gains = plan.format.dtype, band_rows(), None
    (cells, layout), scales = _cells(w, band, block, depth), w.scales_of(band * lanes, lanes, block)
    if dtype is tz.int16 or (plan.format.decoder.hides_nan and (w.packing is None or w.packing.has_nan)):
        largest = _largest_codes(cells, layout, depth)
        scales = tz.where(largest == NAN_MAGNITUDE, math.nan, scales)
        if dtype is tz.int16:  # each row's largest code goes to the top of the integers
            exponent = WEIGHT_INTEGER_BITS - 1 + w.data.dtype.exponent_bias - (largest >> 3 & 15)
            gains, scales = power_of_two(exponent), scales * power_of_two(-exponent)
    for start in range(0, depth * lanes, 2 * layout.size):
        for cell in [tz.lanes(start + offset, layout.size) for offset in (0, layout.size)]:
            operands[cell] = _operands(cells[cell], layout, gains, dtype)
    if plan.step > PADDING:
        for start in range(depth * lanes, DEPTH * lanes, layout.size):
            operands[tz.lanes(start, layout.size)] = 0
    return scales


@tz.function
def _row_of_atoms(atom: tz.MatrixAtom, a: Any, b: Any, sums: Any) -> Any:
    return [atom(a, each, total) for each, total in zip(b, sums, strict=True)]


@tz.function
def _prefetch_share(upcoming: Matrix, start: Any, plan: Plan) -> None:
    """One pass's share of a panel. Asked for all at once, it would stall the core until it arrived."""
    lanes, line = band_rows(), _CACHE_LINE // upcoming.data.dtype.itemsize
    if upcoming.packing is not None:
        for band in tz.unrolled(plan.bands):
            for offset in tz.unrolled(0, plan.step * lanes, line):
                tz.prefetch(upcoming.data, (band, start * lanes + offset))
    else:
        rows = plan.bands * lanes
        for row in tz.unrolled(tz.cdiv(rows * plan.step, DEPTH)):
            for offset in tz.unrolled(0, DEPTH, line):
                tz.prefetch(upcoming.data, (start * rows // DEPTH + row, offset))


@tz.function
def _block_sums(
    tokens: tz.Tensor, count: int, panel: tz.Tensor, depth: Any, upcoming: Matrix, plan: Plan
) -> Any:
    """The microkernel: sums[down][band] for `count` tokens, over `depth` elements of K."""
    atom = plan.atom
    height, lanes, atom_depth = atom.shape
    sums = [[tz.splat(0, height * lanes, atom.accumulator_dtype)] * plan.bands] * (count // height)
    for start in [0] if plan.step == DEPTH else range(0, depth, plan.step):
        _prefetch_share(upcoming, start, plan)
        for k in [start + offset for offset in range(0, plan.step, atom_depth)]:
            b = [panel[band, tz.lanes(k * lanes, atom_depth * lanes)] for band in range(plan.bands)]
            sums = [
                _row_of_atoms(
                    atom, tokens[tz.lanes((down * DEPTH + k) * height, height * atom_depth)], b, row
                )
                for down, row in enumerate(sums)
            ]
    return sums


@tz.function
def _add_scaled(
    totals: tz.Tensor, sums: Any, scales: tz.Tensor, tokens: Tokens, block: Any, first: Any, plan: Plan
) -> None:
    height, lanes, _ = plan.atom.shape
    spilled = tz.private(height * lanes, plan.atom.accumulator_dtype).unchecked()
    for band in tz.unrolled(plan.bands):
        rows = tz.lanes(band * lanes, lanes)
        band_scales = scales[rows]
        for down, row_of_sums in enumerate(sums):
            spilled[tz.lanes(0, height * lanes)] = row_of_sums[band]
            for inner in range(height) if height > 1 else [0]:
                token, part = down * height + inner, spilled[tz.lanes(inner * lanes, lanes)]
                totals[token, rows] = tz.fma(
                    part, tokens.scaled(band_scales, block, first + token), totals[token, rows]
                )


@tz.kernel
def _multiply_panels(
    w: Matrix, tokens: Tokens, out: Output, shares: tuple[int, int], plan: tz.Const[Plan]
) -> None:
    """Takes `shares` rows and tokens."""
    lanes, panel_rows, (usual, last) = band_rows(), plan.bands * band_rows(), plan.token_blocks
    first_row, first_token = tz.program_id(0) * shares[0], tz.program_id(1) * shares[1]
    rows, count = min(shares[0], w.rows - first_row), min(shares[1], out.data.shape[0] - first_token)
    totals = tz.shared(
        (_WORKGROUP_ROWS // panel_rows, _WORKGROUP_TOKENS + usual, panel_rows), tz.float32
    ).unchecked()
    panel = tz.shared((plan.bands, DEPTH * lanes), plan.format.dtype).unchecked()
    scales = tz.shared(panel_rows, tz.float32).unchecked()
    panels = tz.cdiv(rows, panel_rows)
    for number in range(panels):
        for token in range(count + usual):
            totals[number, token, tz.lanes(0, panel_rows)] = 0

    for block in range(tokens.values.shape[0]):
        depth = tz.cdiv(min(DEPTH, w.depth - block * DEPTH), PADDING) * PADDING
        for number in range(panels):
            for slot in range(plan.bands):
                band = min(first_row + number * panel_rows + slot * lanes, w.rows - 1) // lanes
                scales[tz.lanes(slot * lanes, lanes)] = _decode_band(w, band, block, depth, panel[slot], plan)
            wraps = number + 1 == panels
            upcoming = w.from_corner(first_row + (0 if wraps else (number + 1) * panel_rows), block + wraps)
            done = 0
            for size in (usual, last):
                # Two of the smaller blocks beat a larger one and a mostly empty one.
                while done < count and (
                    size == last or count - done > 2 * last or last < count - done <= usual
                ):
                    values = tokens.values.unchecked()[block, (first_token + done) * DEPTH :]
                    ahead = (
                        size * DEPTH * panel_rows // _WORKGROUP_ROWS
                    )  # this panel's share of the next tokens
                    for offset in tz.unrolled(0, ahead, _CACHE_LINE // values.dtype.itemsize):
                        tz.prefetch(values, tokens.values.shape[1] + number * ahead + offset)
                    sums = _block_sums(values, size, panel, depth, upcoming, plan)
                    _add_scaled(totals[number, done:], sums, scales, tokens, block, first_token + done, plan)
                    done += size

    for token in range(count):
        for number in range(panels):
            values = totals[number, token, tz.lanes(0, panel_rows)]
            out.store(first_token + token, tz.lanes(first_row + number * panel_rows, panel_rows), values)


@tz.function
def multiply(x: Matrix, w: Matrix, out: Output, plan: Plan) -> None:
    panel_rows, usual = plan.bands * band_rows(), plan.token_blocks[0]
    tokens = allocate_tokens(x, _padded(min(x.rows, _TOKENS_AT_ONCE), plan), plan.format)
    workgroups = tz.num_workers() * _WORKGROUPS_PER_WORKER
    for first in range(0, x.rows, _TOKENS_AT_ONCE):
        count = min(x.rows - first, _TOKENS_AT_ONCE)
        stage_tokens(x, first, _padded(count, plan), tokens, plan.format)
        token_share = tz.cdiv(count, tz.cdiv(count, _WORKGROUP_TOKENS) * usual) * usual
        across = tz.cdiv(count, token_share)
        row_share = min(tz.cdiv(w.rows * across, workgroups * panel_rows) * panel_rows, _WORKGROUP_ROWS)
        if w.packing is None and count <= 2 * usual:
            row_share = panel_rows  # memory sets the pace, and the core follows only so many rows at once
        chunk = Output(out.data[first : first + count], out.bias)
        _multiply_panels[tz.cdiv(w.rows, row_share), across](w, tokens, chunk, (row_share, token_share), plan)


@tz.function
def _padded(count: Any, plan: Plan) -> Any:
    """The most tokens that the blocks for `count` can reach."""
    usual, last = plan.token_blocks
    return tz.cdiv(count, last) * last if usual % last == 0 else count + last - 1
