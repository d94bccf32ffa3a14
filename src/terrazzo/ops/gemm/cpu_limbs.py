"""A few tokens and packed 4-bit weights, where decoding to floats would take longer than memory does.

The codes become small unsigned integers, and meet the tokens in byte products. For that, each *step* of a
token, the values that share a scale, is cut into a *term*: a power of two times integers of a few signed
bytes, its *limbs*. Where a step's values are so far apart that one loses bits, the rest makes another term.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float4_e2m1fn, int4
from terrazzo.ops.gemm.cpu_byte_atoms import has_byte_products, look_up, pair_products, pair_sums
from terrazzo.ops.gemm.cpu_streams import workgroup_share
from terrazzo.ops.gemm.cpu_tokens import add_offsets, power_of_two, token_block
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.ops.packing import CACHE_LINE, band_rows
from terrazzo.ops.quantization.blocks import largest_magnitude

# The products of a longer step could overflow 16 bits.
_MAX_STEP = 32
_CELL_CODES = 8
# Terms are added until each value is right to this share of itself, or there are this many.
_TOLERANCE, _MAX_TERMS = 2.0**-18, 3
_STREAMS = 2
_PREFETCH_BYTES = 2048


class _Integers(NamedTuple):
    """A code's value is `(table[code] - bias) * unit`. With no table, the code's top bit is flipped."""

    table: tuple[int, ...] | None
    bias: int
    unit: float


_INTEGERS = {
    int4: _Integers(None, 8, 1.0),
    float4_e2m1fn: _Integers((12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), 12, 0.5),
}


class LimbFormat(NamedTuple):
    """A term is a row of words: for each cell, nibble and limb, four bytes; then what the methods place."""

    limbs: int
    step: int
    integers: _Integers

    @tz.function
    def starts(self) -> int:
        """For each limb, two 16-bit sums that take away what the bias adds."""
        return self.step // 4 * self.limbs

    @tz.function
    def factor(self) -> int:
        return self.starts() + self.limbs

    @tz.function
    def place(self) -> int:
        """Which step of K the term belongs to."""
        return self.factor() + 1


class Terms(NamedTuple):
    words: tz.Tensor  # [token, term, word]
    counts: tz.Tensor  # [token]
    sums: Any  # [block, token] where the weights have offsets, else None

    @tz.function
    def from_token(self, first: Any) -> "Terms":
        return Terms(
            self.words[first:], self.counts[first:], None if self.sums is None else self.sums[:, first:]
        )


@tz.function
def suits(w: Matrix) -> bool:
    return (
        w.element() in _INTEGERS and w.packing is not None and not w.packing.has_nan and has_byte_products()
    )


@tz.function
def format_for(x: Matrix, w: Matrix) -> LimbFormat:
    """The limbs hold a token's own bits and about a dozen more, so that second terms are rare."""
    limbs = 4 if x.element() is tz.float32 or x.has_offset() else 3
    return LimbFormat(limbs, min(_MAX_STEP, w.group()), _INTEGERS[w.element()])


@tz.function
def allocate_terms(w: Matrix, count: Any, format: LimbFormat) -> Terms:
    words = tz.workspace((count, _MAX_TERMS * tz.cdiv(w.depth, format.step), format.place() + 1), tz.int32)
    sums = tz.workspace((tz.cdiv(w.depth, DEPTH), count), tz.float32) if w.has_offset() else None
    return Terms(words, tz.workspace(count, tz.int32), sums)


@tz.function
def _write_term(words: tz.Tensor, values: Any, scale: Any, format: LimbFormat) -> Any:
    """Returns what the term leaves of the values."""
    largest = largest_magnitude(values)
    # Signed limbs reach a little less than a power of two, so the largest is first raised by a 64th.
    top = (tz.minimum(largest.bitcast(tz.int32), 0x7F800000) + (1 << 17) >> 23) - 127
    exponent = tz.maximum(top - (8 * format.limbs - 2), -149)
    half = exponent >> 1  # either power alone may be outside float32
    integers = tz.rint(values * power_of_two(-half) * power_of_two(half - exponent))
    factor = power_of_two(half) * power_of_two(exponent - half)

    offset = sum([0x80 << 8 * limb for limb in range(format.limbs)])
    digits = (integers.to(tz.int32).bitcast(tz.uint32) + offset ^ offset).bitcast(tz.int8)
    order = [
        4 * (cell + 2 * byte + nibble) + limb
        for cell in range(0, format.step, _CELL_CODES)
        for nibble in range(2)
        for limb in range(format.limbs)
        for byte in range(4)
    ]
    digits, width = tz.permute(digits, order), 2 * format.limbs
    pairs = digits[0::2].to(tz.int16) + digits[1::2].to(tz.int16)
    starts = sum([pairs[at : at + width] for at in range(0, len(pairs), width)]) * -format.integers.bias
    words[tz.lanes(0, format.starts())] = digits.bitcast(tz.int32)
    words[tz.lanes(format.starts(), format.limbs)] = starts.bitcast(tz.int32)
    words[format.factor()] = (factor * scale + largest * 0.0).bitcast(tz.int32)  # NaN unless all are finite
    return tz.fma(integers, -factor, values)


@tz.function
def stage_terms(x: Matrix, row: Any, terms: Terms, token: Any, format: LimbFormat) -> None:
    count, words, held = 0, terms.words.unchecked()[token], tz.private((1, DEPTH), tz.float32).unchecked()
    for block in range(tz.cdiv(x.depth, DEPTH)):
        tile, scale = token_block(x, row, block)
        held[tz.span(0, 1), tz.span(0, DEPTH)] = tile
        if terms.sums is not None:
            terms.sums.unchecked()[block, token] = tz.sum(tile) * scale
        for start in range(0, min(DEPTH, x.depth - block * DEPTH), format.step):
            values = held[0, tz.lanes(start, format.step)]
            rest = values
            for _ in range(_MAX_TERMS):
                rest = _write_term(words[count], rest, scale, format)
                words[count, format.place()] = (block * DEPTH + start) // format.step
                count += 1
                if not tz.any(abs(rest) > abs(values) * _TOLERANCE):
                    break
    terms.counts.unchecked()[token] = count


@tz.function
def _broadcast(word: Any, dtype: tz.DType) -> Any:
    return tz.splat(word, band_rows()).bitcast(dtype)


@tz.function
def _unsigned(cell: Any, nibble: int, table: Any) -> Any:
    flipped = cell ^ 0x88 if table is None else cell
    codes = (flipped.bitcast(tz.uint16) >> 4 * nibble).bitcast(tz.uint8) & 15
    return codes if table is None else look_up(tz.vector(table * (len(cell) // 16), tz.uint8), codes)


@tz.function
def _join(sums: Any) -> Any:
    """The limbs' sums as one float for each row. Two limbs at a time are exact."""
    low = (pair_sums(sums[0], 1) + pair_sums(sums[1], 256)).to(tz.float32)
    high = pair_sums(sums[2], 1) + (pair_sums(sums[3], 256) if len(sums) > 3 else 0)
    return tz.fma(high.to(tz.float32), 65536.0, low)


@tz.function
def _scales(w: Matrix, band: Any, group: Any) -> Any:
    """Packing has ruled out NaN among 8-bit scales."""
    stored = w.scale.unchecked()[band, tz.lanes(group * band_rows(), band_rows())]
    if stored.dtype.is_power_of_two:
        return tz.maximum(stored.bitcast(tz.uint8).to(tz.int32) << 23, 1 << 22).bitcast(tz.float32)
    return stored.to(tz.float32)


@tz.function
def _band_totals(w: Matrix, bands: Any, terms: tz.Tensor, count: Any, format: LimbFormat) -> Any:
    width, cells = tz.target().vector_bytes, format.step // _CELL_CODES
    streams, totals = [w.data.unchecked()[band] for band in bands], [tz.splat(0.0, band_rows())] * len(bands)
    for number in range(count):
        term = terms[number]
        place = term[format.place()].to(tz.uint32).to(tz.int64)
        sources = [stream[place * cells * width :] for stream in streams]
        for source in sources:
            for line in tz.unrolled(0, cells * width, CACHE_LINE):
                tz.prefetch(source, _PREFETCH_BYTES + line)
        sums = [[_broadcast(term[format.starts() + limb], tz.int16) for limb in range(format.limbs)]] * len(
            bands
        )
        for run in tz.unrolled(2 * cells):
            raws = [source[tz.lanes(run // 2 * width, width)] for source in sources]
            codes = [_unsigned(raw, run % 2, format.integers.table) for raw in raws]
            limbs = [_broadcast(term[run * format.limbs + limb], tz.int8) for limb in range(format.limbs)]
            sums = [
                [total + pair_products(each, limb) for limb, total in zip(limbs, by_limb, strict=True)]
                for each, by_limb in zip(codes, sums, strict=True)
            ]
        factor, group = term[format.factor()].bitcast(tz.float32), place // (w.group() // format.step)
        totals = [
            tz.fma(_join(by_limb) * factor, _scales(w, band, group), total)
            for band, by_limb, total in zip(bands, sums, totals, strict=True)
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
            totals = _band_totals(
                w, bands, terms.words.unchecked()[token], terms.counts.unchecked()[token], format
            )
            for stream, (band, total) in enumerate(zip(bands, totals, strict=True)):
                if offset + stream * spacing < ours:
                    scaled = total * format.integers.unit * w.tensor_scale()
                    out.store(
                        token,
                        tz.lanes(band * lanes, lanes),
                        add_offsets(scaled, w, band * lanes, terms.sums, token),
                    )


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
