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
from terrazzo.ops.packing import band_rows, packed_cell, rearrange

# By (vector registers, their bytes): how many streams run together for one token, for two, and so on.
_STREAMS = {(16, 16): (4, 3, 2, 2), (16, 32): (4, 3, 2, 2, 2), (32, 16): (8, 4, 4, 3), (32, 64): (4, 4, 4, 4)}
_PREFETCH_BYTES = 1024
_CACHE_LINE = 64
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
def _multiply_bands(w: Matrix, bands: Any, tokens: Tokens, count: int, out: Output, decoder: Decoder) -> None:
    lanes, width = band_rows(), tz.target().vector_bytes
    streams, zeros = (
        [w.data.unchecked()[band] for band in bands],
        [[tz.splat(0.0, lanes)] * count] * len(bands),
    )
    totals, cells = zeros, min(2, _CACHE_LINE // width)
    for block in range(tokens.values.shape[0]):
        sums, values = zeros, tokens.values.unchecked()[block]
        for start in range(0, min(DEPTH, w.depth - block * DEPTH), 4 * cells):
            line = (block * DEPTH + start) * lanes
            for stream in streams:
                tz.prefetch(stream, line + _PREFETCH_BYTES)
            for cell in tz.unrolled(cells):
                decoded = [
                    _decode_cell(each[tz.lanes(line + cell * width, width)], decoder) for each in streams
                ]
                for k in tz.unrolled(4):
                    weights = [each[k * lanes : (k + 1) * lanes] for each in decoded]
                    x = [values[token * DEPTH + start + 4 * cell + k] for token in range(count)]
                    sums = _fma_each(weights, x, sums)
        totals = _add_scaled(
            totals, sums, [w.scales_of(band * lanes, lanes, block) for band in bands], tokens, block
        )
    results = tz.private((len(bands), count, lanes), tz.float32).unchecked()
    for stream, row in enumerate(totals):
        for token, total in enumerate(row):
            results[stream, token, tz.lanes(0, lanes)] = total
    for stream in range(len(bands)):  # loops, so that the masked store is compiled once
        for token in range(count):
            out.store(
                token,
                tz.lanes(tz.vector(bands)[stream] * lanes, lanes),
                results[stream, token, tz.lanes(0, lanes)],
            )


@tz.function
def _decode_cell(cell: Any, decoder: Decoder) -> Any:
    """One vector for each k, end to end."""
    if decoder is SAFE:
        cell = rearrange(cell, packed_cell(cell.dtype), Layout((band_rows(), 4)))
    return decoder.decode(cell)


@tz.function
def _row_step(raws: Any, values: tz.Tensor, sums: Any, largest: Any, decoder: Decoder) -> Any:
    """Adds the products of one register of each row to `sums`, and keeps each row's largest codes."""
    lanes, decoded = band_rows(), [decoder.decode(raw) for raw in raws]
    for k in tz.unrolled(0, len(raws[0]), lanes):
        x = [values[tz.lanes(token * DEPTH + k, lanes)] for token in range(len(sums[0]))]
        sums = _fma_each([each[k : k + lanes] for each in decoded], x, sums)
    if decoder.hides_nan:
        largest = [tz.maximum(each, magnitude_codes(raw)) for each, raw in zip(largest, raws, strict=True)]
    return sums, largest


@tz.function
def _multiply_rows(w: Matrix, rows: Any, tokens: Tokens, count: int, out: Output, decoder: Decoder) -> None:
    lanes, step, itemsize = band_rows(), tz.target().vector_bytes, w.data.dtype.itemsize
    streams, zeros = [w.data.unchecked()[row] for row in rows], [[tz.splat(0.0, lanes)] * count] * len(rows)
    totals, largest = zeros, [tz.splat(0, step, tz.uint8)] * len(rows)
    values, whole = tokens.values.unchecked(), w.depth - w.depth % step
    for block in range(tz.cdiv(whole, DEPTH)):
        for stream in streams:
            for line in tz.unrolled(0, DEPTH * itemsize, _CACHE_LINE):
                tz.prefetch(stream, block * DEPTH + (_PREFETCH_BYTES + line) // itemsize)
        sums = zeros
        for start in range(0, min(DEPTH, whole - block * DEPTH), step):
            raws = [stream[tz.lanes(block * DEPTH + start, step)] for stream in streams]
            sums, largest = _row_step(raws, values[block, start:], sums, largest, decoder)
        totals = _add_scaled(totals, sums, [w.scale_of(row, block) for row in rows], tokens, block)
    if whole < w.depth:
        raws, (block, start) = w.load_edges(tz.vector(rows), tz.lanes(whole, step)), divmod(whole, DEPTH)
        sums, largest = _row_step(raws, values[block, start:], zeros, largest, decoder)
        totals = _add_scaled(totals, sums, [w.scale_of(row, block) for row in rows], tokens, block)
    for row, row_totals, codes in zip(rows, totals, largest, strict=True):
        has_nan = decoder.hides_nan and tz.max(codes) == NAN_MAGNITUDE
        for token, total in enumerate(row_totals):
            out.store(token, row, tz.where(has_nan, math.nan, tz.sum(total)))


@tz.kernel
def _stream(
    w: Matrix, tokens: Tokens, out: Output, share: int, decoder: tz.Const[Decoder], most: tz.Const[int]
) -> None:
    """Takes `share` rows, or bands. Each count of tokens has code of its own."""
    first, multiply = tz.program_id(0) * share, _multiply_rows if w.packing is None else _multiply_bands
    ours = min(share, w.data.shape[0] - first)
    for count, streams in enumerate(_stream_counts()[:most], 1):
        if count == out.data.shape[0]:
            spacing = tz.cdiv(ours, streams)
            for offset in range(spacing):
                starts = [first + min(offset + stream * spacing, ours - 1) for stream in range(streams)]
                multiply(w, starts, tokens, count, out, decoder)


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
