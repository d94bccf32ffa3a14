"""A few tokens: the weights go from memory through the registers once, as several streams.

Rows that lie far apart are separate streams, and a core reads several streams faster than one. Packed
weights stream in bands, with the lanes along the output; others in rows, with the lanes along K.
"""

import math
from typing import Any

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.decoders import NAN_MAGNITUDE, SAFE, Decoder, magnitude_codes, quickest_decoder
from terrazzo.ops.gemm.cpu_tokens import TokenFormat, Tokens, allocate_tokens, stage_tokens
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.packing import CACHE_LINE, band_rows, packed_cell, rearrange

# By (vector registers, their bytes): how many streams run together for one token, for two, and so on.
_STREAMS = {(16, 16): (4, 3, 2, 2), (16, 32): (3, 3, 2, 2, 2), (32, 16): (6, 4, 4, 3), (32, 64): (4, 4, 4, 4)}
_PREFETCH_BYTES = 2560
# A workgroup should outlast the microsecond that handing it to another thread takes.
_MIN_WORKGROUP_PRODUCTS = 1 << 15
_WORKGROUPS_PER_WORKER = 8


@tz.function
def _stream_counts() -> tuple[int, ...]:
    return _STREAMS[tz.target().registers, tz.target().vector_bytes]


@tz.function
def max_tokens() -> int:
    return len(_stream_counts())


@tz.function
def _fma_each(weights: Any, values: Any, sums: Any) -> Any:
    """sums[stream][token] + weights[stream] * values[token]."""
    return [
        [tz.fma(weight, value, total) for value, total in zip(values, totals, strict=True)]
        for weight, totals in zip(weights, sums, strict=True)
    ]


@tz.function
def _add_scaled(totals: Any, sums: Any, scales: Any, tokens: Tokens, block: Any) -> Any:
    return [
        [tz.fma(part, tokens.scaled(scale, block, token), total[token]) for token, part in enumerate(parts)]
        for parts, total, scale in zip(sums, totals, scales, strict=True)
    ]


@tz.function
def _decode_cell(cell: Any, decoder: Decoder) -> Any:
    """One vector for each k, end to end."""
    if decoder is SAFE:
        cell = rearrange(cell, packed_cell(cell.dtype), Layout((band_rows(), 4)))
    return decoder.decode(cell)


@tz.function
def _cell_step(cells: Any, x: tz.Tensor, sums: Any, count: int, decoder: Decoder) -> Any:
    """Adds the products of one cell of each band to sums[stream][token]."""
    lanes, decoded = band_rows(), [_decode_cell(cell, decoder) for cell in cells]
    for k in tz.unrolled(4):
        factors = [tz.splat(x[token * DEPTH + k], lanes) for token in range(count)]
        sums = _fma_each([each[k * lanes : (k + 1) * lanes] for each in decoded], factors, sums)
    return sums


@tz.function
def _single_cell_step(cell: Any, factors: Any, sums: Any, decoder: Decoder) -> Any:
    """For one token, a band alternates between two sums: with one, it would wait on each FMA."""
    lanes, decoded, (even, odd) = band_rows(), _decode_cell(cell, decoder), sums
    for k, factor in enumerate(factors):
        even, odd = odd, tz.fma(decoded[k * lanes : (k + 1) * lanes], factor, even)
    return [even, odd]


@tz.function
def _band_totals(w: Matrix, bands: Any, tokens: Tokens, count: int, decoder: Decoder) -> Any:
    """totals[stream][token]: the results for the rows of each band."""
    lanes, width = band_rows(), tz.target().vector_bytes
    streams, zero = [w.data.unchecked()[band] for band in bands], tz.splat(0.0, lanes)
    totals, unroll = [[zero] * count] * len(bands), min(2, CACHE_LINE // width)
    for block in range(tokens.values.shape[0]):
        sums = [[zero] * max(2, count)] * len(bands)
        for start in range(0, min(DEPTH, w.depth - block * DEPTH), 4 * unroll):
            line, x = (block * DEPTH + start) * lanes, tokens.values.unchecked()[block, start:]
            for stream in streams:
                tz.prefetch(stream, line + _PREFETCH_BYTES)
            for cell in tz.unrolled(unroll):
                cells = [stream[tz.lanes(line + cell * width, width)] for stream in streams]
                if count == 1:
                    factors = [tz.splat(x[4 * cell + k], lanes) for k in range(4)]
                    sums = [
                        _single_cell_step(each, factors, pair, decoder)
                        for each, pair in zip(cells, sums, strict=True)
                    ]
                else:
                    sums = _cell_step(cells, x[4 * cell :], sums, count, decoder)
        sums = [[even + odd] for even, odd in sums] if count == 1 else sums
        scales = [w.scales_of(band * lanes, lanes, block) for band in bands]
        totals = _add_scaled(totals, sums, scales, tokens, block)
    return totals


@tz.function
def _row_step(raws: Any, values: tz.Tensor, sums: Any, decoder: Decoder) -> Any:
    """Adds the products of one register of each row to sums[stream][token]."""
    lanes, decoded = band_rows(), [decoder.decode(raw) for raw in raws]
    for k in tz.unrolled(0, len(raws[0]), lanes):
        x = [values[tz.lanes(token * DEPTH + k, lanes)] for token in range(len(sums[0]))]
        sums = _fma_each([each[k : k + lanes] for each in decoded], x, sums)
    return sums


@tz.function
def _row_totals(w: Matrix, rows: Any, tokens: Tokens, count: int, decoder: Decoder, codes: tz.Tensor) -> Any:
    """totals[stream][token], over the registers that a row fills. `codes` gets each row's largest."""
    lanes, step, itemsize = band_rows(), tz.target().vector_bytes, w.data.dtype.itemsize
    streams, zeros = [w.data.unchecked()[row] for row in rows], [[tz.splat(0.0, lanes)] * count] * len(rows)
    totals, largest = zeros, [tz.splat(0, step, tz.uint8)] * len(rows)
    values, whole = tokens.values.unchecked(), w.depth - w.depth % step
    for block in range(tz.cdiv(whole, DEPTH)):
        sums, sources = zeros, [stream[block * DEPTH :] for stream in streams]
        for source in sources:
            for line in tz.unrolled(0, DEPTH * itemsize, CACHE_LINE):
                tz.prefetch(source, (_PREFETCH_BYTES + line) // itemsize)
        for start in range(0, min(DEPTH, whole - block * DEPTH), step):
            raws = [source[tz.lanes(start, step)] for source in sources]
            sums = _row_step(raws, values[block, start:], sums, decoder)
            if decoder.hides_nan:
                largest = [tz.maximum(a, magnitude_codes(raw)) for a, raw in zip(largest, raws, strict=True)]
        totals = _add_scaled(totals, sums, [w.scale_of(row, block) for row in rows], tokens, block)
    for stream, each in enumerate(largest):
        codes[stream, tz.lanes(0, step)] = each
    return totals


@tz.function
def _finish_row(
    w: Matrix, row: Any, tokens: Tokens, token: Any, total: Any, codes: Any, decoder: Decoder
) -> Any:
    """Adds the register that the row does not fill, sums the lanes, and brings back a hidden NaN."""
    whole = w.depth - w.depth % len(codes)
    if whole < w.depth:
        raw, (block, start) = w.data[row, tz.lanes(whole, len(codes))], divmod(whole, DEPTH)
        values = tokens.values.unchecked()[block, token * DEPTH + start :]
        rest = _row_step([raw], values, [[tz.splat(0.0, len(total))]], decoder)[0][0]
        total = tz.fma(rest, tokens.scaled(w.scale_of(row, block), block, token), total)
        codes = tz.maximum(codes, magnitude_codes(raw)) if decoder.hides_nan else codes
    return tz.where(decoder.hides_nan and tz.max(codes) == NAN_MAGNITUDE, math.nan, tz.sum(total))


@tz.kernel
def _stream(
    w: Matrix, tokens: Tokens, out: Output, share: int, decoder: tz.Const[Decoder], most: tz.Const[int]
) -> None:
    """Takes `share` rows, or bands. Only the inner loops are compiled for each count of tokens."""
    counts, count, first = _stream_counts()[:most], out.data.shape[0], tz.program_id(0) * share
    ours, streams = min(share, w.data.shape[0] - first), tz.vector(counts)[count - 1]
    spacing, floats, register = tz.cdiv(ours, streams), tz.lanes(0, band_rows()), tz.lanes(0, 4 * band_rows())
    totals = tz.private((max(counts), most, len(floats)), tz.float32).unchecked()
    codes = tz.private((max(counts), len(register)), tz.uint8).unchecked()
    for offset in range(spacing):
        starts = [first + min(offset + stream * spacing, ours - 1) for stream in range(max(counts))]
        for fixed, together in enumerate(counts, 1):
            if fixed == count:
                if w.packing is None:
                    found = _row_totals(w, starts[:together], tokens, fixed, decoder, codes)
                else:
                    found = _band_totals(w, starts[:together], tokens, fixed, decoder)
                for stream, each in enumerate(found):
                    totals[stream].reshape(most * len(floats))[tz.lanes(0, fixed * len(floats))] = tz.concat(
                        *each
                    )
        for stream in range(tz.cdiv(ours - offset, spacing)):
            start = first + offset + stream * spacing
            for token in range(count):
                total = totals[stream, token, floats]
                if w.packing is None:
                    out.store(
                        token,
                        start,
                        _finish_row(w, start, tokens, token, total, codes[stream, register], decoder),
                    )
                else:
                    out.store(token, tz.lanes(start * len(floats), len(floats)), total)


@tz.function
def multiply(x: Matrix, w: Matrix, out: Output, most: int) -> None:
    """For 1 to `most` tokens."""
    decoder = SAFE if w.packing is not None and w.packing.has_nan else quickest_decoder(w.data.dtype)
    format = TokenFormat(decoder=decoder, is_in_decoded_order=w.packing is None and decoder.parts > 1)
    tokens = allocate_tokens(x, x.rows, format)
    stage_tokens(x, 0, x.rows, tokens, format)
    workers, streams = tz.num_workers(), tz.vector(_stream_counts())[x.rows - 1]
    share = tz.cdiv(w.data.shape[0], 1 if workers == 1 else workers * _WORKGROUPS_PER_WORKER)
    share = max(share, tz.cdiv(_MIN_WORKGROUP_PRODUCTS, x.rows * w.data.shape[1] + 1))
    share = tz.cdiv(share, streams) * streams
    _stream[tz.cdiv(w.data.shape[0], share)](w, tokens, out, share, decoder, most)
