"""Many tokens: a few weight rows at a time are decoded into L1, and meet every token there.

The weights are the matrix atom's A operand, and the tokens, which run along the vector lanes, its B.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.layout import Layout, coalesce, concatenate, row_major
from terrazzo.ops.gemm.decoders import EXACT, NAN_MAGNITUDE, Decoder, decoder_for, magnitude_codes
from terrazzo.ops.gemm.operands import DEPTH, Matrix, scale_at
from terrazzo.ops.quantization.kernels import largest_magnitude

# A workgroup's totals and one DEPTH of its tokens stay in L2.
_WORKGROUP_ROWS, _WORKGROUP_TOKENS = 96, 256
# Bounds the workspace.
_TOKENS_AT_ONCE = 1024
_WORKGROUPS_PER_WORKER = 4
_CACHE_LINE = 64
NARROW, ROWS, UNROLL, AHEAD, SMALL = 12, 12, 4, 1, 96

# precision="fast": weights become integers of at most 15 * 2**9. Tokens are scaled so that DEPTH products
# cannot overflow 32 bits, which bounds the sum of their magnitudes; rounding adds up to half to each.
_WEIGHT_EXPONENT = 12
_TOKEN_SUM_LIMIT = (2**31 / (15 * 2**9) - DEPTH) * 0.999
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


class Plan(NamedTuple):
    atom: tz.MatrixAtom
    # Register blocks, in atoms down (weight rows) and across (tokens): the usual one, and one for the rest.
    wide: tuple[int, int]
    narrow: tuple[int, int]
    decoded_rows: int
    unroll: int
    # Whether tokens come with a scale for each DEPTH.
    scales_tokens: bool
    decoder: Decoder = EXACT


@tz.function
def plan_for(x: tz.DType, w: tz.DType, is_free_of_nan: bool, fast: bool) -> Plan:
    target = tz.target()
    atom = target.matrix_atom(tz.float32)
    fits_bfloat16 = x in (tz.bfloat16, tz.float8_e4m3fn) and w in (tz.bfloat16, tz.float8_e4m3fn)
    if fits_bfloat16 and target.matrix_atom(tz.bfloat16).operand_dtype is tz.bfloat16:
        atom = target.matrix_atom(tz.bfloat16)
    elif fast and w is tz.float8_e4m3fn and target.matrix_atom(tz.int16).operand_dtype is tz.int16:
        atom = target.matrix_atom(tz.int16)
    scales_tokens = x is tz.float8_e4m3fn or atom.operand_dtype is tz.int16
    if atom.shape[0] > 1:  # tile registers: their accumulators cannot be carried round a loop
        return Plan(
            atom,
            atom.block,
            (atom.block[0], 1),
            atom.block[0] * atom.shape[0],
            DEPTH // atom.shape[2],
            scales_tokens,
        )
    across = 4 if target.vector_bytes == 16 and target.registers == 32 else 2
    down = target.registers * 3 // 4 // across
    decoder = decoder_for(w) if is_free_of_nan and atom.operand_dtype is tz.float32 else EXACT
    return Plan(atom, (down, across), (NARROW, 1), ROWS, UNROLL, scales_tokens, decoder)


@tz.function
def _nearest_int16(values: Any) -> Any:
    return (values + _ROUNDER).bitcast(tz.int32).to(tz.int16)


@tz.kernel
def _stage_tokens(x: Matrix, first: int, staged: tz.Tensor, factors: tz.Tensor, plan: tz.Const[Plan]) -> None:
    """Lays a group of tokens out as B operands, with zeros past the edges."""
    group, lanes, dtype = tz.program_id(0), plan.atom.shape[1], plan.atom.operand_dtype
    tokens, side_by_side = tz.span(first + group * lanes, lanes), 4 // dtype.itemsize
    for block in range(tz.program_id(1), staged.shape[0], tz.num_programs(1)):
        values = x.data[tokens, tz.span(block * DEPTH, DEPTH)]
        factor = 1.0
        if x.scale is not None:
            factor = x.scale[(tokens >> x.block_height_log2), block].to(tz.float32)
        if dtype is tz.int16:
            values = values.to(tz.float32)
            step = tz.maximum(
                largest_magnitude(values, 1) / 32767, tz.sum(abs(values) * (1 / _TOKEN_SUM_LIMIT), 1)
            )
            step = tz.maximum(step, 2.0**-126)
            values, factor = _nearest_int16(values * (1 / step)[:, None]), factor * (step + step * 0.0)
        if plan.scales_tokens:
            factors.unchecked()[block, group, tz.span(0, lanes)] = factor
        operands = tz.transpose(
            values.to(dtype).reshape(lanes, DEPTH // side_by_side, side_by_side), (1, 0, 2)
        )
        staged.unchecked()[block, group, tz.span(0, lanes * DEPTH)] = operands.reshape(lanes * DEPTH)


@tz.function
def _decoded_layout(plan: Plan) -> Layout:
    """(row, k) to an offset, such that each A operand is contiguous."""
    height, _, depth = plan.atom.shape
    rows = Layout((height, plan.decoded_rows // height), (depth, height * DEPTH))
    parts = plan.decoder.parts
    k = (
        Layout((depth, DEPTH // depth), (1, height * depth))
        if parts == 1
        else row_major(parts, DEPTH // parts)
    )
    return concatenate(coalesce(rows), coalesce(k))


@tz.function
def _decode_row(w: Matrix, row: Any, block: Any, decoded: tz.Tensor, slot: Any, plan: Plan) -> Any:
    """Writes one DEPTH of a weight row as part of the A operands, and returns what to scale its sums by."""
    dtype, (height, _, depth) = plan.atom.operand_dtype, plan.atom.shape
    source, scale = w.data[row], scale_at(w.scales_of_row(row), block)
    for line in tz.unrolled(0, DEPTH, _CACHE_LINE // w.data.dtype.itemsize):
        tz.prefetch(source, (block + AHEAD) * DEPTH + line)
    codes = source[tz.lanes(block * DEPTH, DEPTH)]
    width = max(32, tz.target().vector_bytes)
    if dtype is tz.int16:
        largest = tz.max(magnitude_codes(codes))
        exponent = _WEIGHT_EXPONENT + w.data.dtype.exponent_bias - int(largest >> 3 & 15)
        gain = ((127 + exponent) << 23).to(tz.int32).bitcast(tz.float32)
        scale = tz.where(largest == NAN_MAGNITUDE, math.nan, scale / gain)
    place, run = _decoded_layout(plan), width if height == 1 else depth
    for start in tz.unrolled(0, DEPTH, width):
        raw = codes[start : start + width]
        if plan.decoder is not EXACT:
            for part, values in enumerate(plan.decoder.decode(raw)):
                decoded[tz.lanes(place(slot, start + part), len(values))] = (
                    values * 2.0**plan.decoder.exponent
                )
            continue
        values = _nearest_int16(raw * gain) if dtype is tz.int16 else raw.to(dtype)
        for part in tz.unrolled(0, width, run):
            decoded[tz.lanes(place(slot, start + part), run)] = values[part : part + run]
    return scale


@tz.function
def _block_sums(
    decoded: tz.Tensor, slot: Any, tokens: tz.Tensor, depth: Any, block: tuple[int, int], plan: Plan
) -> Any:
    """The microkernel: sums[down][across], over `depth` elements of K."""
    atom, place = plan.atom, _decoded_layout(plan)
    height, lanes, step = atom.shape
    sums = [[tz.splat(0, height * lanes, atom.accumulator_dtype)] * block[1]] * block[0]
    for start in [0] if plan.unroll * step == DEPTH else range(0, depth, plan.unroll * step):
        for offset in tz.unrolled(0, plan.unroll * step, step):
            k = start + offset
            b = [tokens[across, tz.lanes(k * lanes, step * lanes)] for across in range(block[1])]
            sums = [
                _row_of_atoms(atom, decoded[tz.lanes(place(slot + down * height, k), height * step)], b, row)
                for down, row in enumerate(sums)
            ]
    return sums


@tz.function
def _row_of_atoms(atom: tz.MatrixAtom, a: Any, b: Any, sums: Any) -> Any:
    return [atom(a, each, total) for each, total in zip(b, sums, strict=True)]


@tz.function
def _add_scaled(totals: tz.Tensor, sums: Any, scales: tz.Tensor, factors: tz.Tensor, plan: Plan) -> None:
    """totals[across, row] gains the sums, times their weight rows' scales and their tokens' factors."""
    height, lanes, _ = plan.atom.shape
    every = tz.lanes(0, lanes)
    spilled = tz.private((height, lanes), plan.atom.accumulator_dtype).unchecked()
    for down, row_of_sums in enumerate(sums):
        for across, atom_sums in enumerate(row_of_sums):
            spilled.reshape(height * lanes)[tz.lanes(0, height * lanes)] = atom_sums
            for inner in range(height) if height > 1 else [0]:
                row, partial = down * height + inner, spilled[inner, every].to(tz.float32)
                if plan.scales_tokens:
                    partial = partial * factors[across, every]
                totals[across, row, every] = tz.fma(partial, scales[row], totals[across, row, every])


@tz.kernel
def _multiply_panels(
    w: Matrix,
    staged: tz.Tensor,
    factors: tz.Tensor,
    bias: tz.Tensor | None,
    out: tz.Tensor,
    row_share: int,
    group_share: int,
    plan: tz.Const[Plan],
) -> None:
    height, lanes, _ = plan.atom.shape
    first_row, first_group = tz.program_id(0) * row_share, tz.program_id(1) * group_share
    rows, groups = (
        min(row_share, w.data.shape[0] - first_row),
        min(group_share, staged.shape[1] - first_group),
    )
    staged, factors = staged.unchecked()[:, first_group:], factors.unchecked()[:, first_group:]
    totals = tz.shared((_WORKGROUP_TOKENS // lanes, _WORKGROUP_ROWS, lanes), tz.float32).unchecked()
    decoded = tz.shared(plan.decoded_rows * DEPTH, plan.atom.operand_dtype).unchecked()
    scales = tz.shared(plan.decoded_rows, tz.float32).unchecked()
    for group in range(groups):
        for row in range(_WORKGROUP_ROWS):
            totals[group, row, tz.lanes(0, lanes)] = 0

    for block in range(staged.shape[0]):
        depth = min(DEPTH, w.data.shape[1] - block * DEPTH)
        for top in range(0, rows, plan.decoded_rows):
            for slot in range(plan.decoded_rows):
                scales[slot] = _decode_row(
                    w, first_row + min(top + slot, rows - 1), block, decoded, slot, plan
                )
            done = 0
            for down, across in (plan.wide, plan.narrow):
                while done + across <= groups:
                    for slot in range(0, plan.decoded_rows, down * height):
                        sums = _block_sums(decoded, slot, staged[block, done:], depth, (down, across), plan)
                        _add_scaled(
                            totals[done:, top + slot :], sums, scales[slot:], factors[block, done:], plan
                        )
                    done += across

    ours = out[:, first_row : first_row + rows]
    for group in range(groups):
        for top in range(0, rows, 32):
            values = totals[group, tz.span(top, 32), tz.span(0, lanes)].T
            if bias is not None:
                values = values + bias[tz.span(first_row + top, 32)]
            ours[tz.span((first_group + group) * lanes, lanes), tz.span(top, 32)] = values


@tz.function
def multiply(
    x: Matrix, w: Matrix, bias: tz.Tensor | None, out: tz.Tensor, is_free_of_nan: bool, fast: bool
) -> None:
    plan = plan_for(x.data.dtype, w.data.dtype, is_free_of_nan, fast)
    (tokens, depth), rows, lanes = x.data.shape, w.data.shape[0], plan.atom.shape[1]
    blocks, most_groups = tz.cdiv(depth, DEPTH), tz.cdiv(min(tokens, _TOKENS_AT_ONCE), lanes)
    staged = tz.workspace((blocks, most_groups, lanes * DEPTH), plan.atom.operand_dtype)
    factors = tz.workspace((blocks, most_groups, lanes), tz.float32)
    workgroups = tz.num_workers() * _WORKGROUPS_PER_WORKER
    for first in range(0, tokens, _TOKENS_AT_ONCE):
        groups = tz.cdiv(min(tokens - first, _TOKENS_AT_ONCE), lanes)
        _stage_tokens[groups, min(blocks // 4 + 1, tz.cdiv(workgroups, groups))](
            x, first, staged, factors, plan
        )
        across = tz.cdiv(groups, _WORKGROUP_TOKENS // lanes)
        group_share = tz.cdiv(tz.cdiv(groups, across), plan.wide[1]) * plan.wide[1]
        row_share = tz.cdiv(tz.cdiv(rows * across, workgroups), plan.decoded_rows) * plan.decoded_rows
        row_share = min(row_share, _WORKGROUP_ROWS if groups > 4 else SMALL)
        _multiply_panels[tz.cdiv(rows, row_share), tz.cdiv(groups, group_share)](
            w, staged[:, :groups], factors, bias, out[first:], row_share, group_share, plan
        )
