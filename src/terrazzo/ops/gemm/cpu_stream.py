"""A few tokens: weights go from memory through registers once, with the vector lanes along K."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.ops.gemm.decoders import NAN_MAGNITUDE, Decoder, decoder_for, magnitude_codes
from terrazzo.ops.gemm.operands import DEPTH, Matrix, scale_at

# By the number of vector registers: how many weight rows run together, for one token, two, and so on.
_ROWS_AT_ONCE = {16: (4, 3, 2, 2), 32: (4, 4, 4, 4)}
_PREFETCH_BYTES = 512
_CACHE_LINE = 64
# A workgroup should outlast the microsecond that handing it to another thread takes.
_MIN_WORKGROUP_PRODUCTS = 1 << 15
_WORKGROUPS_PER_WORKER = 8


@tz.function
def max_tokens() -> int:
    return len(_ROWS_AT_ONCE[tz.target().registers])


@tz.function
def _step(decoder: Decoder) -> int:
    """The elements of a row that one pass of the inner loop takes."""
    return tz.target().vector_bytes


@tz.function
def _floats(x: Matrix, token: Any, start: Any, count: int) -> Any:
    values = x.data[token].load(tz.lanes(start, count)).to(tz.float32)
    return values if x.scale is None else values * scale_at(x.scales_of_row(token), start // DEPTH)


@tz.kernel
def _stage_tokens(x: Matrix, staged: tz.Tensor, factors: tz.Tensor, decoder: tz.Const[Decoder]) -> None:
    """Orders and scales the tokens to match the decoder. `factors` is what remains to scale the sums by."""
    step = _step(decoder)
    for token in range(x.data.shape[0]):
        largest = tz.splat(0, step, tz.int32)
        for start in range(0, x.data.shape[1], step):
            largest = tz.maximum(largest, abs(_floats(x, token, start, step)).bitcast(tz.int32))
        # The whole of the decoder's exponent, unless that would overflow.
        exponent = min(decoder.exponent, max(0, 254 - (tz.max(largest) >> 23)))
        gain = ((127 + exponent) << 23).bitcast(tz.float32)
        factors[token] = 2.0**decoder.exponent / gain
        for start in range(0, x.data.shape[1], step):
            values = _floats(x, token, start, step) * gain
            parts = [values[part :: decoder.parts] for part in range(decoder.parts)]
            staged.unchecked()[start // step, token, tz.lanes(0, step)] = tz.concat(*parts)


@tz.function
def _accumulate(sums: Any, raws: Any, tokens: tz.Tensor, decoder: Decoder) -> Any:
    """sums[row][token] gains one step's products."""
    lanes = tz.target().vector_bytes // 4
    decoded = [tz.concat(*decoder.decode(raw)) for raw in raws]
    for start in tz.unrolled(0, _step(decoder), lanes):
        weights = [row[start : start + lanes] for row in decoded]
        values = [tokens[token, tz.lanes(start, lanes)] for token in range(len(sums[0]))]
        sums = [
            [tz.fma(weight, value, total) for value, total in zip(values, totals, strict=True)]
            for weight, totals in zip(weights, sums, strict=True)
        ]
    return sums


@tz.function
def _add_scaled(totals: Any, sums: Any, scales: Any, block: Any) -> Any:
    return [
        [tz.fma(part, scale_at(scale, block), total) for part, total in zip(parts, row_totals, strict=True)]
        for parts, row_totals, scale in zip(sums, totals, scales, strict=True)
    ]


@tz.function
def _dot_rows(
    w: Matrix, rows: Any, staged: tz.Tensor, tokens: int, decoder: Decoder, is_free_of_nan: bool
) -> Any:
    """The dot product of each of these weight rows with each token."""
    step, depth, itemsize = _step(decoder), w.data.shape[1], w.data.dtype.itemsize
    data, scales = [w.data.unchecked()[row] for row in rows], [w.scales_of_row(row) for row in rows]
    zeros = [[tz.splat(0.0, tz.target().vector_bytes // 4)] * tokens] * len(rows)
    seeks_nan = decoder.hides_nan and not is_free_of_nan
    totals, largest = zeros, [tz.splat(0, step, tz.uint8)] * len(rows)
    whole_steps = depth // step
    for block in range(tz.cdiv(whole_steps, DEPTH // step)):
        for row in data:
            for line in tz.unrolled(0, DEPTH * itemsize, _CACHE_LINE):
                tz.prefetch(row, block * DEPTH + (_PREFETCH_BYTES + line) // itemsize)
        sums = zeros
        for index in range(block * (DEPTH // step), min((block + 1) * (DEPTH // step), whole_steps)):
            raws = [row[tz.lanes(index * step, step)] for row in data]
            sums = _accumulate(sums, raws, staged[index], decoder)
            if seeks_nan:
                largest = [tz.maximum(a, magnitude_codes(raw)) for a, raw in zip(largest, raws, strict=True)]
        totals = _add_scaled(totals, sums, scales, block)
    if depth % step:
        raws = [w.data[row, tz.lanes(whole_steps * step, step)] for row in rows]
        totals = _add_scaled(
            totals, _accumulate(zeros, raws, staged[whole_steps], decoder), scales, depth // DEPTH
        )
        if seeks_nan:
            largest = [tz.maximum(a, magnitude_codes(raw)) for a, raw in zip(largest, raws, strict=True)]
    return [
        [
            tz.where(seeks_nan and tz.max(codes) == NAN_MAGNITUDE, math.nan, tz.sum(total))
            for total in row_totals
        ]
        for row_totals, codes in zip(totals, largest, strict=True)
    ]


@tz.kernel
def _stream_rows(
    w: Matrix,
    staged: tz.Tensor,
    factors: tz.Tensor,
    bias: tz.Tensor | None,
    out: tz.Tensor,
    share: int,
    decoder: tz.Const[Decoder],
    is_free_of_nan: tz.Const[bool],
) -> None:
    first = tz.program_id(0) * share
    count = min(share, w.data.shape[0] - first)
    staged, factors, out = staged.unchecked(), factors.unchecked(), out.unchecked()
    for tokens, streams in enumerate(_ROWS_AT_ONCE[tz.target().registers], 1):
        if tokens == out.shape[0]:
            # Rows that lie far apart are separate streams, and several streams read faster than one.
            spacing = tz.cdiv(count, streams)
            for offset in range(spacing):
                rows = [first + min(offset + stream * spacing, count - 1) for stream in range(streams)]
                for row, dots in zip(
                    rows, _dot_rows(w, rows, staged, tokens, decoder, is_free_of_nan), strict=True
                ):
                    for token, dot in enumerate(dots):
                        value = dot * factors[token]
                        out[token, row] = value if bias is None else value + bias.unchecked()[row]


@tz.function
def multiply(x: Matrix, w: Matrix, bias: tz.Tensor | None, out: tz.Tensor, is_free_of_nan: bool) -> None:
    decoder = decoder_for(w.data.dtype)
    (tokens, depth), rows, step = x.data.shape, w.data.shape[0], _step(decoder)
    staged = tz.workspace((tz.cdiv(depth, step), tokens, step), tz.float32)
    factors = tz.workspace(tokens, tz.float32)
    _stage_tokens[1](x, staged, factors, decoder)
    workers = tz.num_workers()
    workgroups = 1 if workers == 1 else workers * _WORKGROUPS_PER_WORKER
    share = max(tz.cdiv(rows, workgroups), tz.cdiv(_MIN_WORKGROUP_PRODUCTS, tokens * depth + 1))
    share = tz.cdiv(share, 12) * 12
    _stream_rows[tz.cdiv(rows, share)](w, staged, factors, bias, out, share, decoder, is_free_of_nan)
