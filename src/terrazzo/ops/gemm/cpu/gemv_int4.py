"""A few tokens and packed 4-bit weights, where decoding to floats would take longer than memory does.

The codes become small unsigned integers, and meet the tokens in byte products. For that, each *step* of a
token becomes a *term*: a power of two times integers of a few signed bytes, its *limbs*. The few values that
are too small beside their neighbours to keep their bits leave *remainders*, which are multiplied as floats.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float4_e2m1fn, int4
from terrazzo.ops.decoders import quickest_decoder
from terrazzo.ops.gemm.cpu.gemv import workgroup_share
from terrazzo.ops.gemm.cpu.pack_a import (
    add_offsets,
    allocate_sums,
    power_of_two,
    store_sums,
    summed_run,
    token_block,
)
from terrazzo.ops.gemm.cpu.x86_atoms import has_byte_products, look_up, pair_products, pair_sums, pinned
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.packing import CACHE_LINE, band_rows
from terrazzo.ops.quantization.blocks import largest_magnitude

_CELL_CODES = 8
# A value leaves a remainder unless the limbs hold it to this share of itself.
_TOLERANCE = 2.0**-18
_STREAMS = 2
_PREFETCH_BYTES = 2048


class _Integers(NamedTuple):
    """A code's value is `(unsigned - bias) * unit`. `unsigned` is from the table, else `code ^ bias`."""

    table: tuple[int, ...] | None
    bias: int
    unit: float
    # The products of a longer step could overflow 16 bits.
    step: int


_INTEGERS = {
    int4: _Integers(None, 7, -1.0, 64),  # negated, since int16 has -2**15 and not 2**15
    float4_e2m1fn: _Integers((12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), 12, 0.5, 32),
}


class LimbFormat(NamedTuple):
    """A term is a row of words: for each cell, nibble and limb, four bytes; then what the methods place."""

    limbs: int
    step: int
    integers: _Integers
    summed_run: int

    @tz.function
    def starts(self) -> int:
        """For each limb, two 16-bit sums that take away what the bias adds."""
        return self.step // 4 * self.limbs

    @tz.function
    def factor(self) -> int:
        return self.starts() + self.limbs


class Terms(NamedTuple):
    words: tz.Tensor  # [token, step, word]
    remainders: tz.Tensor  # [token, remainder, 2]: its k, and its value's bits
    counts: tz.Tensor  # [token], of remainders
    sums: Any  # [group, token] where the weights have offsets, else None

    @tz.function
    def from_token(self, first: Any) -> "Terms":
        sums = None if self.sums is None else self.sums[:, first:]
        return Terms(self.words[first:], self.remainders[first:], self.counts[first:], sums)


@tz.function
def suits(w: Matrix) -> bool:
    return (
        w.element() in _INTEGERS and w.packing is not None and not w.packing.has_nan and has_byte_products()
    )


@tz.function
def format_for(x: Matrix, w: Matrix) -> LimbFormat:
    """With these limbs, a few in a hundred Gaussian values leave remainders."""
    limbs, integers = (
        3 if x.element() in (tz.float32, tz.float16) or x.has_offset() else 2,
        _INTEGERS[w.element()],
    )
    return LimbFormat(limbs, min(integers.step, w.group()), integers, summed_run(w))


@tz.function
def allocate_terms(w: Matrix, count: Any, format: LimbFormat) -> Terms:
    tz.require(w.depth <= tz.int32.max, f"K is {w.depth}; it should be at most {tz.int32.max}")
    words = tz.workspace((count, tz.cdiv(w.depth, format.step), format.factor() + 1), tz.int32)
    sums = allocate_sums(w.depth, count, format.summed_run)
    return Terms(words, tz.workspace((count, w.depth + 1, 2), tz.int32), tz.workspace(count, tz.int32), sums)


@tz.function
def _write_term(words: tz.Tensor, values: Any, scale: Any, format: LimbFormat) -> Any:
    """For finite values. Returns what the term leaves of them."""
    # Signed limbs reach a little less than a power of two, so the largest is first raised by a 64th.
    top = (largest_magnitude(values).bitcast(tz.int32) + (1 << 17) >> 23) - 127
    exponent = tz.maximum(top - (8 * format.limbs - 2), -125)
    integers, factor = tz.rint(values * power_of_two(-exponent)), power_of_two(exponent)

    offset = sum([0x80 << 8 * limb for limb in range(format.limbs)])
    digits = (integers.to(tz.int32) + offset ^ offset).bitcast(tz.int8)
    order = [
        4 * (2 * byte + nibble) + limb
        for nibble in range(2)
        for limb in range(format.limbs)
        for byte in range(4)
    ]
    starts = tz.splat(0, 4 * format.limbs, tz.int16)
    for cell in tz.unrolled(format.step // _CELL_CODES):
        ordered = tz.permute(digits[4 * _CELL_CODES * cell : 4 * _CELL_CODES * (cell + 1)], order)
        words[tz.lanes(2 * format.limbs * cell, 2 * format.limbs)] = ordered.bitcast(tz.int32)
        pairs = ordered.bitcast(tz.int16)
        starts = (pairs << 8 >> 8) + (pairs >> 8) + starts
    starts = (starts[: 2 * format.limbs] + starts[2 * format.limbs :]) * -format.integers.bias
    words[tz.lanes(format.starts(), format.limbs)] = starts.bitcast(tz.int32)
    words[format.factor()] = (factor * format.integers.unit * scale).bitcast(tz.int32)
    return tz.fma(integers, -factor, values)


@tz.function
def stage_terms(x: Matrix, row: Any, terms: Terms, token: Any, format: LimbFormat) -> None:
    words, remainders, count = terms.words.unchecked()[token], terms.remainders.unchecked()[token], 0
    held = tz.private(DEPTH, tz.float32).unchecked()
    for block in range(tz.cdiv(x.depth, DEPTH)):
        tile, scale = token_block(x, row, block)
        held[tz.span(0, DEPTH)] = tile.reshape(DEPTH)
        if terms.sums is not None:
            store_sums(terms.sums, tile, scale, block, token, format.summed_run)
        for start in range(0, min(DEPTH, x.depth - block * DEPTH), format.step):
            values, first = held[tz.lanes(start, format.step)], block * DEPTH + start
            is_finite = abs(values) < math.inf
            finite = tz.where(is_finite, values, 0.0)
            rest = tz.where(
                is_finite, _write_term(words[first // format.step], finite, scale, format), values
            )
            is_held = abs(rest) <= abs(finite) * _TOLERANCE
            if not tz.all(is_held):
                held[tz.lanes(start, format.step)] = tz.where(is_held, 0.0, rest)
                for k in range(min(format.step, x.depth - first)):
                    remainders[count, 0], remainders[count, 1] = (
                        first + k,
                        (held[start + k] * scale).bitcast(tz.int32),
                    )
                    count += held[start + k] != 0
    terms.counts.unchecked()[token] = count


@tz.function
def _broadcast(word: Any, dtype: tz.DType) -> Any:
    return tz.splat(word, band_rows()).bitcast(dtype)


@tz.function
def _unsigned(cell: Any, integers: _Integers) -> Any:
    """The low nibbles, and the high ones."""
    table = integers.table
    pairs = (cell ^ 0x11 * integers.bias if table is None else cell).bitcast(tz.uint16)
    halves = [(pairs >> shift).bitcast(tz.uint8) & 15 for shift in (0, 4)]
    if table is None:
        return halves
    return [look_up(tz.vector(table * (len(cell) // 16), tz.uint8), each) for each in halves]


@tz.function
def _join(sums: Any) -> Any:
    """The limbs' sums as one float for each row. Two limbs are exact."""
    low = (pair_sums(sums[0], 1) + pair_sums(sums[1], 256)).to(tz.float32)
    return low if len(sums) == 2 else tz.fma(pair_sums(sums[2], 1).to(tz.float32), 65536.0, low)


@tz.function
def _scales(w: Matrix, band: Any, group: Any) -> Any:
    """Packing has ruled out NaN among 8-bit scales."""
    stored = w.scale.unchecked()[band, tz.lanes(group * band_rows(), band_rows())]
    if stored.dtype.is_power_of_two:
        return tz.maximum(stored.bitcast(tz.uint8).to(tz.int32) << 23, 1 << 22).bitcast(tz.float32)
    return stored.to(tz.float32)


@tz.function
def _term_totals(w: Matrix, bands: Any, terms: tz.Tensor, format: LimbFormat) -> Any:
    width, cells = tz.target().vector_bytes, format.step // _CELL_CODES
    streams, totals = [w.data.unchecked()[band] for band in bands], [tz.splat(0.0, band_rows())] * len(bands)
    for step in range(terms.shape[0]):
        term, sources = terms[step], [stream[step * cells * width :] for stream in streams]
        for source in sources:
            for line in tz.unrolled(0, cells * width, CACHE_LINE):
                tz.prefetch(source, _PREFETCH_BYTES + line)
        sums = [[_broadcast(term[format.starts() + limb], tz.int16) for limb in range(format.limbs)]] * len(
            bands
        )
        for cell in tz.unrolled(cells):
            codes = [_unsigned(source[tz.lanes(cell * width, width)], format.integers) for source in sources]
            for nibble in tz.unrolled(2):
                words = term[(2 * cell + nibble) * format.limbs :]
                limbs = [_broadcast(words[limb], tz.int8) for limb in range(format.limbs)]
                sums = [
                    [
                        pinned(total + pair_products(each[nibble], limb))
                        for limb, total in zip(limbs, by_limb, strict=True)
                    ]
                    for each, by_limb in zip(codes, sums, strict=True)
                ]
        factor, group = term[format.factor()].bitcast(tz.float32), step // (w.group() // format.step)
        totals = [
            tz.fma(_join(by_limb) * factor, _scales(w, band, group), total)
            for band, by_limb, total in zip(bands, sums, totals, strict=True)
        ]
    return totals


@tz.function
def _column(w: Matrix, band: Any, k: Any) -> Any:
    """One weight of each row of a band, without its scale."""
    width = tz.target().vector_bytes
    words = w.data.unchecked()[band, tz.lanes(k // _CELL_CODES * width, width)].bitcast(tz.uint32)
    decoder, lowest = quickest_decoder(w.element()), words >> k % _CELL_CODES * 4
    return decoder.decode(lowest.bitcast(tz.uint8))[: band_rows()] * 2.0**decoder.exponent


@tz.function
def _add_remainders(w: Matrix, bands: Any, totals: Any, remainders: tz.Tensor, count: Any) -> Any:
    for number in range(count):
        k, value = remainders[number, 0].to(tz.uint32).to(tz.int64), remainders[number, 1].bitcast(tz.float32)
        totals = [
            tz.fma(_column(w, band, k) * value, _scales(w, band, k // w.group()), total)
            for band, total in zip(bands, totals, strict=True)
        ]
    return totals


@tz.function
def multiply_bands(
    w: Matrix, terms: Terms, out: Any, count: Any, first: Any, ours: Any, format: LimbFormat
) -> None:
    """Takes `ours` bands from `first`. Tokens after the first find the weights in the cache."""
    spacing, lanes = tz.cdiv(ours, _STREAMS), band_rows()
    for offset in range(spacing):
        bands = [first + min(offset + stream * spacing, ours - 1) for stream in range(_STREAMS)]
        for token in range(count):
            words, remainders, found = [each.unchecked()[token] for each in terms[:3]]
            totals = _add_remainders(w, bands, _term_totals(w, bands, words, format), remainders, found)
            for stream, (band, total) in enumerate(zip(bands, totals, strict=True)):
                if offset + stream * spacing < ours:
                    scaled = total * w.tensor_scales(band * lanes, lanes)
                    result = add_offsets(scaled, w, band * lanes, terms.sums, token)
                    out.store(token, tz.lanes(band * lanes, lanes), result)


@tz.kernel
def _stage(x: Matrix, terms: Terms, format: tz.Const[LimbFormat]) -> None:
    stage_terms(x, tz.program_id(0), terms, tz.program_id(0), format)


@tz.kernel
def _stream(w: Matrix, terms: Terms, out: Output, share: int, format: tz.Const[LimbFormat]) -> None:
    first = tz.program_id(0) * share
    multiply_bands(w, terms, out, out.data.shape[0], first, min(share, w.data.shape[0] - first), format)


@tz.function
def multiply(x: Matrix, w: Matrix, out: Output, terms: Terms, format: LimbFormat) -> None:
    _stage[x.rows](x, terms, format)
    share = workgroup_share(w, x.rows, _STREAMS)
    _stream[tz.cdiv(w.data.shape[0], share)](w, terms, out, share, format)
