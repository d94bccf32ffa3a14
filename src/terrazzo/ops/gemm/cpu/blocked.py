"""Many tokens: a panel of weights, a few bands by one DEPTH, is decoded into L1 and meets every token there.

The tokens are the matrix atom's A operand, and the weights, whose rows run along the lanes, its B.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.decoders import SAFE, quickest_decoder
from terrazzo.ops.gemm.cpu import gemv_kn as cpu_columns
from terrazzo.ops.gemm.cpu.pack_a import (
    TokenFormat,
    Tokens,
    allocate_tokens,
    has_inner_scales,
    is_integral,
    stage_tokens,
    summed_run,
)
from terrazzo.ops.gemm.cpu.pack_b import decode_band, padded_depth
from terrazzo.ops.gemm.cpu.x86_atoms import pinned
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.packing import CACHE_LINE, band_rows
from terrazzo.targets.cpu.x86 import VPDPBUSD

# By (vector registers, their bytes): the bands in a panel, and the usual and the last block of tokens.
_REGISTER_BLOCKS = {(16, 16): (2, 6, 4), (16, 32): (2, 6, 4), (32, 16): (4, 6, 4), (32, 64): (2, 12, 8)}
_UNROLL = 4
# A workgroup's totals and one DEPTH of its tokens stay in L2.
WORKGROUP_ROWS, WORKGROUP_TOKENS = 128, 288
TOKENS_AT_ONCE = 4 * WORKGROUP_TOKENS  # bounds the workspace
_WORKGROUPS_PER_WORKER = 4


class Plan(NamedTuple):
    atom: tz.MatrixAtom
    format: TokenFormat
    bands: int
    token_blocks: tuple[int, int]
    # How much of K one pass of the microkernel's loop takes.
    step: int


@tz.function
def _fits_bfloat16(matrix: Matrix) -> bool:
    """With its inner scales, if those are powers of two or add few bits to few."""
    if has_inner_scales(matrix) and matrix.scale.dtype.bits > 8:
        return False
    return matrix.element() is tz.bfloat16 or (
        matrix.element().bits <= 8 and matrix.element() is not tz.float8_e4m3fnuz
    )


@tz.function
def _atom_for(x: Matrix, w: Matrix, fast: bool) -> tz.MatrixAtom:
    target = tz.target()
    halves, shorts = target.matrix_atom(tz.bfloat16), target.matrix_atom(tz.int16)
    has_shorts = shorts.operand_dtype is tz.int16
    if is_integral(x, w) and has_shorts and halves.shape[0] == 1:
        return VPDPBUSD if VPDPBUSD in target.atoms else shorts
    if _fits_bfloat16(x) and _fits_bfloat16(w) and not x.has_offset() and halves.operand_dtype is tz.bfloat16:
        return halves
    return shorts if fast and has_shorts and not has_inner_scales(w) else target.matrix_atom(tz.float32)


@tz.function
def plan_for(x: Matrix, w: Matrix, fast: bool) -> Plan:
    target, atom = tz.target(), _atom_for(x, w, fast)
    height, _, depth = atom.shape
    keeps_exponent = atom.operand_dtype is tz.float32 and not has_inner_scales(w)
    decoder, tile = (
        quickest_decoder(w.element()) if keeps_exponent else SAFE,
        (height, depth if height > 1 else DEPTH),
    )
    run = DEPTH if atom.operand_dtype is tz.int8 else summed_run(w)
    format = TokenFormat(atom.operand_dtype, decoder, tile, 0, is_integral(x, w), run)
    if height > 1:  # tile registers, which LLVM keeps only through straight-line code
        return Plan(atom, format, atom.block[1], (atom.block[0] * height, height), DEPTH)
    bands, usual, last = _REGISTER_BLOCKS[target.registers, target.vector_bytes]
    return Plan(atom, format, bands, (usual, last), _UNROLL * depth)


@tz.function
def _row_of_atoms(atom: tz.MatrixAtom, a: Any, b: Any, sums: Any) -> Any:
    sums = [atom(a, each, total) for each, total in zip(b, sums, strict=True)]
    if atom.operand_dtype is tz.int16:
        return [pinned(each.bitcast(tz.int16)).bitcast(tz.int32) for each in sums]
    return sums


@tz.function
def _prefetch_share(upcoming: Matrix, start: Any, plan: Plan) -> None:
    """One pass's share of a panel. Asked for all at once, it would stall the core until it arrived."""
    lanes, line, codes = band_rows(), CACHE_LINE // upcoming.data.dtype.itemsize, upcoming.codes_per_element()
    if upcoming.packing is not None:
        for band in tz.unrolled(plan.bands):
            for offset in tz.unrolled(0, plan.step * lanes // codes, line):
                tz.prefetch(upcoming.data, (band, start * (lanes // codes) + offset))
    elif not upcoming.is_column_major():
        rows = plan.bands * lanes
        for row in tz.unrolled(tz.cdiv(rows * plan.step, DEPTH)):
            for offset in tz.unrolled(0, DEPTH // codes, line):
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
        band_scales = scales[band, tz.lanes(0, lanes)]
        for down, row_of_sums in enumerate(sums):
            spilled[tz.lanes(0, height * lanes)] = row_of_sums[band]
            for inner in range(height) if height > 1 else [0]:
                token, part = down * height + inner, spilled[tz.lanes(inner * lanes, lanes)]
                totals[token, rows] = tokens.accumulate(
                    totals[token, rows], part, band_scales, block, first + token
                )


@tz.function
def _prefetch_next_tokens(values: tz.Tensor, block_stride: Any, size: int, number: Any, plan: Plan) -> None:
    """Each panel asks for its share of these tokens' next DEPTH, which lies in L3 or beyond."""
    share = size * DEPTH * plan.bands * band_rows() // WORKGROUP_ROWS
    for offset in tz.unrolled(0, share, CACHE_LINE // values.dtype.itemsize):
        tz.prefetch(values, block_stride + number * share + offset)


@tz.function
def _suits(size: int, remaining: Any, plan: Plan) -> Any:
    """Whether a block of this size goes next. Two smaller ones beat a larger and a mostly empty one."""
    usual, last = plan.token_blocks
    return remaining > 0 if size == last else remaining > 2 * last or last < remaining <= usual


@tz.function
def multiply_tile(
    w: Matrix, tokens: Tokens, out: Any, first_token: Any, count: Any, first_row: Any, rows: Any, plan: Plan
) -> None:
    """At most WORKGROUP_TOKENS by WORKGROUP_ROWS. Whole bands are stored."""
    lanes, panel_rows, spare = band_rows(), plan.bands * band_rows(), plan.token_blocks[0]
    panels = tz.cdiv(rows, panel_rows)
    most = WORKGROUP_ROWS // panel_rows, WORKGROUP_TOKENS + spare, panel_rows
    totals = tz.shared(most, tz.int32 if plan.format.is_integral else tz.float32).unchecked()
    panel = tz.shared((plan.bands, DEPTH * lanes), plan.atom.operands[1][0]).unchecked()
    scales = tz.shared((plan.bands, lanes), tz.float32).unchecked()
    for number in range(panels):
        for token in range(count + spare):
            totals[number, token, tz.lanes(0, panel_rows)] = 0

    for block in range(tokens.values.shape[0]):
        for number in range(panels):
            top, is_last = first_row + number * panel_rows, block + 1 == tokens.values.shape[0]
            for slot in range(plan.bands):
                band = min(top + slot * lanes, w.rows - 1) // lanes
                scales[slot, tz.lanes(0, lanes)] = decode_band(
                    w, band, block, panel[slot], plan.step == DEPTH
                )
            upcoming = w.from_corner(top + rows if is_last else top, 0 if is_last else block + 1)
            done = 0
            for size in plan.token_blocks:
                while _suits(size, count - done, plan):
                    values = tokens.values.unchecked()[block, (first_token + done) * DEPTH :]
                    _prefetch_next_tokens(values, tokens.values.shape[1], size, number, plan)
                    if w.is_column_major():  # each block of tokens asks for its share of the next DEPTH
                        ahead = [
                            (number * count + each) * DEPTH // (panels * count)
                            for each in (done, done + size)
                        ]
                        cpu_columns.prefetch_runs(
                            w, first_row, rows, *[(block + 1) * DEPTH + k for k in ahead]
                        )
                    sums = _block_sums(values, size, panel, padded_depth(w, block), upcoming, plan)
                    _add_scaled(totals[number, done:], sums, scales, tokens, block, first_token + done, plan)
                    done += size

    for token in range(count):
        for band in range(tz.cdiv(rows, lanes)):
            top, total = (
                first_row + band * lanes,
                totals[band // plan.bands, token, tz.lanes(band % plan.bands * lanes, lanes)],
            )
            out.store(
                first_token + token, tz.lanes(top, lanes), tokens.finish(total, w, top, first_token + token)
            )


@tz.kernel
def _multiply_panels(
    w: Matrix, tokens: Tokens, out: Output, row_share: int, token_share: int, plan: tz.Const[Plan]
) -> None:
    first_row, first_token = tz.program_id(0) * row_share, tz.program_id(1) * token_share
    count, rows = min(token_share, out.data.shape[0] - first_token), min(row_share, w.rows - first_row)
    multiply_tile(w, tokens, out, first_token, count, first_row, rows, plan)


@tz.function
def _multiply_staged(w: Matrix, tokens: Tokens, out: Output, plan: Plan) -> None:
    panel_rows, count = plan.bands * band_rows(), out.data.shape[0]
    token_share, workgroups = token_share_for(count, plan), tz.num_workers() * _WORKGROUPS_PER_WORKER
    across = tz.cdiv(count, token_share)
    row_share = min(tz.cdiv(w.rows * across, workgroups * panel_rows) * panel_rows, WORKGROUP_ROWS)
    if w.packing is None and count <= 2 * plan.token_blocks[0]:
        row_share = panel_rows  # memory sets the pace, and the core follows only so many rows at once
    _multiply_panels[tz.cdiv(w.rows, row_share), across](w, tokens, out, row_share, token_share, plan)


@tz.function
def multiply(x: Matrix, w: Matrix, out: Output, plan: Plan) -> None:
    tokens = allocate_tokens(x, padded_count(min(x.rows, TOKENS_AT_ONCE), plan), plan.format)
    slab = cpu_columns.allocate_slab(w) if w.is_column_major() else None
    for first in range(0, x.rows, TOKENS_AT_ONCE):
        count = min(x.rows - first, TOKENS_AT_ONCE)
        stage_tokens(x, first, padded_count(count, plan), tokens, plan.format)
        chunk = out.data[first : first + count]
        if slab is None:
            _multiply_staged(w, tokens, Output(chunk, out.bias), plan)
        else:
            top = 0
            while top < w.rows:
                some = cpu_columns.packed_rows(w, top, slab)
                bias = None if out.bias is None else out.bias[top:]
                _multiply_staged(some, tokens, Output(chunk[:, top : top + some.rows], bias), plan)
                top += some.rows


@tz.function
def token_share_for(count: Any, plan: Plan) -> Any:
    """Equal shares of whole blocks."""
    usual = plan.token_blocks[0]
    return tz.cdiv(count, tz.cdiv(count, WORKGROUP_TOKENS) * usual) * usual


@tz.function
def padded_count(count: Any, plan: Plan) -> Any:
    """The most tokens that the blocks for `count` can reach."""
    usual, last = plan.token_blocks
    return tz.cdiv(count, last) * last if usual % last == 0 else count + last - 1
