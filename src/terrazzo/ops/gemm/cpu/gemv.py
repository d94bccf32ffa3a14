"""A few tokens: the weights go from memory through the registers once, as several streams.

Rows that lie far apart are separate streams, and a core reads several streams faster than one. Packed
weights stream in bands, with the lanes along the output; others in rows, with the lanes along K.
"""

import math
from typing import Any

import terrazzo as tz
from terrazzo.layout import Layout
from terrazzo.ops.decoders import NAN_MAGNITUDE, SAFE, Decoder, magnitude_codes, quickest_decoder
from terrazzo.ops.gemm.cpu import gemv_kn as cpu_columns
from terrazzo.ops.gemm.cpu.pack_a import (
    TokenFormat,
    Tokens,
    has_inner_scales,
    is_integral,
    stage_tokens,
    summed_run,
)
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.packing import CACHE_LINE, band_rows, packed_cell, rearrange

# By (vector registers, their bytes): how many streams run together for one token, for two, and so on.
_STREAMS = {(16, 16): (4, 3, 2, 2), (16, 32): (3, 3, 2, 2, 2), (32, 16): (6, 4, 4, 3), (32, 64): (4, 4, 4, 4)}
# Where every count has the same streams, further passes can take more tokens while the weights are in cache.
# Up to this many beat panels of float32.
_PASSES = {(32, 64): 2}
_PREFETCH_BYTES = 2560
# A workgroup should outlast the microsecond that handing it to another thread takes.
_MIN_WORKGROUP_PRODUCTS = 1 << 15
_WORKGROUPS_PER_WORKER = 8


@tz.function
def _stream_counts() -> tuple[int, ...]:
    return _STREAMS[tz.target().registers, tz.target().vector_bytes]


@tz.function
def max_tokens(w: Matrix, panel_dtype: tz.DType) -> int:
    if w.is_column_major():
        return cpu_columns.MAX_TOKENS
    passes = _PASSES.get((tz.target().registers, tz.target().vector_bytes), 1)
    return len(_stream_counts()) * (passes if w.packing is not None and panel_dtype is tz.float32 else 1)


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
        [tokens.accumulate(total[token], part, scale, block, token) for token, part in enumerate(parts)]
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
    for k in tz.unrolled(len(decoded[0]) // lanes):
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
def _zero_totals(streams: int, count: int, format: TokenFormat) -> Any:
    return [[tz.splat(0, band_rows(), tz.int32 if format.is_integral else tz.float32)] * count] * streams


@tz.function
def _band_totals(
    w: Matrix, bands: Any, tokens: Tokens, count: int, decoder: Decoder, format: TokenFormat
) -> Any:
    """totals[stream][token]: the results for the rows of each band."""
    lanes, width, codes = band_rows(), tz.target().vector_bytes, w.codes_per_element()
    streams, zero = [w.data.unchecked()[band] for band in bands], tz.splat(0.0, lanes)
    totals, unroll = _zero_totals(len(bands), count, format), max(1, min(2, CACHE_LINE // width) // codes)
    tensor_scales = [w.tensor_scales(band * lanes, lanes) for band in bands]
    for group in range(tz.cdiv(w.depth, w.group())):
        (block, inner), first = divmod(group, DEPTH // w.group()), group * w.group()
        sums, values = (
            [[zero] * max(2, count)] * len(bands),
            tokens.values.unchecked()[block, inner * w.group() :],
        )
        for start in range(0, min(w.group(), w.depth - first), 4 * codes * unroll):
            line, x = (first + start) * (lanes // codes), values[start:]
            for stream in streams:
                tz.prefetch(stream, line + _PREFETCH_BYTES)
            for cell in tz.unrolled(unroll):
                cells = [stream[tz.lanes(line + cell * width, width)] for stream in streams]
                if count == 1:
                    factors = [tz.splat(x[4 * codes * cell + k], lanes) for k in range(4 * codes)]
                    sums = [
                        _single_cell_step(each, factors, pair, decoder)
                        for each, pair in zip(cells, sums, strict=True)
                    ]
                else:
                    sums = _cell_step(cells, x[4 * codes * cell :], sums, count, decoder)
        sums = [[even + odd] for even, odd in sums] if count == 1 else sums
        scales = [
            w.block_scales(band * lanes, lanes, group) * outer
            for band, outer in zip(bands, tensor_scales, strict=True)
        ]
        totals = _add_scaled(totals, sums, scales, tokens, block)
    return totals


@tz.function
def _add_inner_scaled(
    totals: Any,
    w: Matrix,
    rows: Any,
    raws: Any,
    start: Any,
    tokens: Tokens,
    decoder: Decoder,
    is_inside: bool,
) -> Any:
    """Adds the products of the register of each row that begins at K = `start`, which has several scales.

    A decoder of several parts keeps each lane within one group, so the whole register makes one sum.
    """
    lanes, decoded, block = band_rows(), [decoder.decode(raw) for raw in raws], start // DEPTH
    size, zeros = len(decoded[0]), [[tz.splat(0.0, lanes)] * len(totals[0])] * len(rows)
    groups = tz.lanes(start // w.group(), tz.cdiv(size, w.group()))
    stored = [
        w.scale.unchecked()[row, groups] if is_inside else w.scale[row].load(groups, 1.0) for row in rows
    ]
    run = size if decoder.parts > 1 else min(size, w.group())
    for first in tz.unrolled(0, size, run):
        values = tokens.values.unchecked()[block, start % DEPTH + first :]
        sums = _row_step([each[first : first + run] for each in decoded], values, zeros)
        by_lane = [(first + lane * decoder.parts) // w.group() for lane in range(lanes)]
        scales = [
            tz.permute(each.to(tz.float32), by_lane) * w.tensor_scales(row, 1)
            for row, each in zip(rows, stored, strict=True)
        ]
        totals = _add_scaled(totals, sums, scales, tokens, block)
    return totals


@tz.function
def _row_step(decoded: Any, values: tz.Tensor, sums: Any) -> Any:
    """Adds the products of one register of each row to sums[stream][token]."""
    lanes = band_rows()
    for k in tz.unrolled(0, len(decoded[0]), lanes):
        x = [values[tz.lanes(token * DEPTH + k, lanes)] for token in range(len(sums[0]))]
        sums = _fma_each([each[k : k + lanes] for each in decoded], x, sums)
    return sums


@tz.function
def _row_totals(
    w: Matrix, rows: Any, tokens: Tokens, count: int, decoder: Decoder, format: TokenFormat, codes: tz.Tensor
) -> Any:
    """totals[stream][token], over the registers that a row fills. `codes` gets each row's largest."""
    lanes, step, itemsize = band_rows(), tz.target().vector_bytes, w.data.dtype.itemsize
    streams, zeros = [w.data.unchecked()[row] for row in rows], [[tz.splat(0.0, lanes)] * count] * len(rows)
    totals, largest = _zero_totals(len(rows), count, format), [tz.splat(0, step, tz.uint8)] * len(rows)
    values, whole = tokens.values.unchecked(), w.data.shape[1] - w.data.shape[1] % step
    stored = DEPTH // w.codes_per_element()
    for block in range(tz.cdiv(whole, stored)):
        sums, sources = zeros, [stream[block * stored :] for stream in streams]
        for source in sources:
            for line in tz.unrolled(0, stored * itemsize, CACHE_LINE):
                tz.prefetch(source, (_PREFETCH_BYTES + line) // itemsize)
        for start in range(0, min(stored, whole - block * stored), step):
            raws, k = [source[tz.lanes(start, step)] for source in sources], start * w.codes_per_element()
            if has_inner_scales(w):
                totals = _add_inner_scaled(totals, w, rows, raws, block * DEPTH + k, tokens, decoder, True)
            else:
                sums = _row_step([decoder.decode(raw) for raw in raws], values[block, k:], sums)
            if decoder.hides_nan:
                largest = [tz.maximum(a, magnitude_codes(raw)) for a, raw in zip(largest, raws, strict=True)]
        if not has_inner_scales(w):
            totals = _add_scaled(totals, sums, [w.scale_of(row, block) for row in rows], tokens, block)
    for stream, each in enumerate(largest):
        codes[stream, tz.lanes(0, step)] = each
    return totals


@tz.function
def _finish_row(
    w: Matrix, row: Any, tokens: Tokens, token: Any, total: Any, codes: Any, decoder: Decoder
) -> Any:
    """Adds the register that the row does not fill, sums the lanes, and brings back a hidden NaN."""
    whole = w.data.shape[1] - w.data.shape[1] % len(codes)
    if whole < w.data.shape[1]:
        raw, k = w.data[row, tz.lanes(whole, len(codes))], whole * w.codes_per_element()
        own, block = tokens.from_token(token), k // DEPTH
        if has_inner_scales(w):
            total = _add_inner_scaled([[total]], w, [row], [raw], k, own, decoder, False)[0][0]
        else:
            values, zero = own.values[block, k % DEPTH :], tz.splat(0.0, len(total))
            rest = _row_step([decoder.decode(raw)], values, [[zero]])[0][0]
            total = own.accumulate(total, rest, w.scale_of(row, block), block, 0)
        codes = tz.maximum(codes, magnitude_codes(raw)) if decoder.hides_nan else codes
    result = tokens.finish(tz.sum(total), w, row, token)
    return tz.where(decoder.hides_nan and tz.max(codes) == NAN_MAGNITUDE, math.nan, result)


@tz.function
def _decoder_for(w: Matrix) -> Decoder:
    decoder = quickest_decoder(w.element())
    return SAFE if decoder.hides_nan and w.packing is not None and w.packing.has_nan else decoder


@tz.function
def format_for(x: Matrix, w: Matrix) -> TokenFormat:
    decoder, run = _decoder_for(w), 0
    if w.packing is None and decoder.parts > 1 and not w.is_column_major():
        run = tz.target().vector_bytes * w.codes_per_element()
    return TokenFormat(
        decoder=decoder, decoded_run=run, is_integral=is_integral(x, w), summed_run=summed_run(w)
    )


@tz.function
def multiply_streams(
    w: Matrix, tokens: Tokens, out: Any, count: Any, first: Any, ours: Any, format: TokenFormat, most: int
) -> None:
    """Takes `ours` rows, or bands, from `first`. Only inner loops are compiled for each count of tokens."""
    if w.is_column_major():
        return cpu_columns.multiply_few(w, tokens, out, count, first, ours)
    counts = _stream_counts()[:most]
    spacing = tz.cdiv(ours, tz.vector(counts)[min(count, len(counts)) - 1])
    for offset in range(spacing):
        for token in range(0, count, len(counts)) if most > len(counts) else [0]:
            some = token, min(count - token, len(counts))
            _pass(w, tokens, out, some, first + offset, ours - offset, spacing, format, counts)


@tz.function
def _pass(
    w: Matrix,
    tokens: Tokens,
    out: Any,
    some: Any,
    first: Any,
    left: Any,
    spacing: Any,
    format: TokenFormat,
    counts: Any,
) -> None:
    """`some` is a first token and a count. Streams lie `spacing` apart, in the `left` rows or bands."""
    (first_token, count), decoder, most = some, _decoder_for(w), len(counts)
    floats, register = tz.lanes(0, band_rows()), tz.lanes(0, 4 * band_rows())
    dtype, tokens = tz.int32 if format.is_integral else tz.float32, tokens.from_token(first_token)
    totals = tz.private((max(counts), most, len(floats)), dtype).unchecked()
    codes = tz.private((max(counts), len(register)), tz.uint8).unchecked()
    starts = [first + min(stream * spacing, left - 1) for stream in range(max(counts))]
    for fixed, together in enumerate(counts, 1):
        if fixed == count:
            if w.packing is None:
                found = _row_totals(w, starts[:together], tokens, fixed, decoder, format, codes)
            else:
                found = _band_totals(w, starts[:together], tokens, fixed, decoder, format)
            for stream, each in enumerate(found):
                totals[stream].reshape(most * len(floats))[tz.lanes(0, fixed * len(floats))] = tz.concat(
                    *each
                )
    for stream in range(tz.cdiv(left, spacing)):
        start = first + stream * spacing
        for token in range(count):
            total = totals[stream, token, floats]
            if w.packing is None:
                result = _finish_row(w, start, tokens, token, total, codes[stream, register], decoder)
                out.store(first_token + token, start, result)
            else:
                top = start * len(floats)
                out.store(
                    first_token + token, tz.lanes(top, len(floats)), tokens.finish(total, w, top, token)
                )


@tz.kernel
def _stream(
    w: Matrix, tokens: Tokens, out: Output, share: int, format: tz.Const[TokenFormat], most: tz.Const[int]
) -> None:
    first = tz.program_id(0) * share
    multiply_streams(
        w, tokens, out, out.data.shape[0], first, min(share, w.data.shape[0] - first), format, most
    )


@tz.function
def workgroup_share(w: Matrix, count: Any, streams: Any) -> Any:
    """How many rows, or bands, a workgroup takes."""
    workers = tz.num_workers()
    each = 1 if w.is_column_major() else _WORKGROUPS_PER_WORKER  # columns want long runs of memory
    share = tz.cdiv(w.data.shape[0], 1 if workers == 1 else workers * each)
    share = max(share, tz.cdiv(_MIN_WORKGROUP_PRODUCTS, count * w.data.shape[1] + 1))
    return tz.cdiv(share, streams) * streams


@tz.function
def multiply(x: Matrix, w: Matrix, out: Output, tokens: Tokens, format: TokenFormat, most: int) -> None:
    """For 1 to `most` tokens."""
    stage_tokens(x, 0, x.rows, tokens, format)
    counts = _stream_counts()
    together = cpu_columns.SHARE if w.is_column_major() else tz.vector(counts)[min(x.rows, len(counts)) - 1]
    share = workgroup_share(w, x.rows, together)
    _stream[tz.cdiv(w.data.shape[0], share)](w, tokens, out, share, format, most)
