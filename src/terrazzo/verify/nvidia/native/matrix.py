"""Steps that add the product of two matrices to the accumulator, as the chips do.

A tensor core aligns a run of exact products, and the accumulator, to the largest exponent among them. It
drops the bits below a fixed width, adds, and truncates the sum (Xie et al., arXiv 2511.10909).
That is done in float32 and int32 where it changes no bit, which is called *narrow*, and else in float64.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import CHUNK, read, word, write
from terrazzo.verify.nvidia.native.panels import (
    ADDEND,
    MAX_K,
    MAX_PANELS,
    PANEL,
    PREPARED,
    RESULT,
    SCALES,
    A,
    B,
    from_half,
)
from terrazzo.verify.nvidia.native.state import LANES, Warp

HALF_BITS, WHOLE_BITS = 10, 52  # The `result_bits` of float16, and of integers.
MATRIX_WORDS = 2 * MAX_PANELS * PANEL  # `matrices` has the scaled factors as float64, placed as in `panels`.
_ROWS = 4  # Of the accumulator, which are summed side by side to hide latencies.
_EXPONENT, _BIAS, _NO_EXPONENT = 0x7FF << 52, 1023, -(1 << 20)

# Within these powers of two, narrow factors multiply exactly, and no sum or scale leaves float32's range.
_FACTOR_RANGE, _SUM_RANGE = 40, 100
_NARROW_BITS, _NARROW_TERMS = 25, 16  # So many products, cut to so many bits, add up within an int32.
# A narrow panel's scaled values are followed by their exponents, those of two k in a word. Each is held as in
# a bfloat16, less half of the bias, so that the sum of two is the exponent of a product.
_PAIRS, _HALF_BIAS, _NO_PAIR = PREPARED + MAX_K // 2 * CHUNK, 127 << 6, -(1 << 14)
_FIELD, _MAGNITUDE = 0xFF << 23, (1 << 31) - 1


class Product(NamedTuple):
    """The parameters of `accumulate`, which takes them in consecutive rows. Exponents are signed."""

    m: Any
    n: Any
    k: Any
    adds: Any  # Whether the accumulator counts.
    adds_halves: Any  # Whether it comes as float16.
    saturates: Any  # Integers otherwise wrap.
    negates: Any
    blocks: Any  # The scales in a row of A, or 0.
    run: Any  # Products that are aligned together.
    group: Any  # Products that are added exactly before that.
    kept_bits: Any  # Below the largest exponent.
    result_bits: Any  # Of the sum's fraction.
    zero_exponent: Any  # What a zero counts as.
    # The least normal exponents.
    a_exponent: Any
    b_exponent: Any
    scale_exponent: Any
    result_exponent: Any


@tz.function
def canonical(a: tz.Vector) -> tz.Vector:
    return tz.where(a != a, 0x7FFFFFFF, a.bitcast(tz.uint32))


@tz.function
def _truncated(x: tz.Vector) -> tz.Vector:
    return tz.where(x < 0.0, tz.ceil(x), tz.floor(x))


_TYPE = f"<{CHUNK} x double>"
_truncate = tz.Atom(
    "truncate",
    ((tz.float64, CHUNK),),
    (tz.float64, CHUNK),
    _truncated,
    llvm=f"%r = call {_TYPE} @llvm.trunc.v{CHUNK}f64({_TYPE} %0)\nret {_TYPE} %r",
)


@tz.function
def _converted(x: tz.Vector) -> tz.Vector:
    return x.to(tz.int32)


_to_int32 = tz.Atom(  # For values that are in range: `to` would saturate them, in four more instructions.
    "to_int32",
    ((tz.float32, CHUNK),),
    (tz.int32, CHUNK),
    _converted,
    llvm=f"%r = fptosi <{CHUNK} x float> %0 to <{CHUNK} x i32>\nret <{CHUNK} x i32> %r",
)


@tz.function
def _power(exponent: tz.Value) -> Any:
    return ((exponent.to(tz.int64) + _BIAS) << 52).bitcast(tz.float64)


@tz.function
def _larger(a: tz.Vector, b: Any) -> tz.Vector:
    return tz.where(a > b, a, b)  # One instruction, unlike a maximum that keeps NaN.


@tz.function
def _unit(x: tz.Vector, least: tz.Scalar) -> tz.Vector:
    """The power of two of each exponent, from `least` on. It is finite, so infinities and NaN stay so."""
    unit = _larger((x.bitcast(tz.int64) & _EXPONENT).bitcast(tz.float64), _power(least))
    return tz.where(unit < 2.0**128, unit, 2.0**128)


@tz.function
def _inverse(power: tz.Vector) -> tz.Vector:
    return ((2 * _BIAS << 52) - power.bitcast(tz.int64)).bitcast(tz.float64)


@tz.function
def _floats(warp: Warp, place: tz.Index) -> tz.Vector:
    return warp.machine.panels[tz.lanes(place, CHUNK)].bitcast(tz.float32)


@tz.function
def _panel(product: Product, number: tz.Index) -> tuple[tz.Index, tz.Scalar, tz.Scalar]:
    """The start, the least exponent and the sign of a panel, counting those of A and then those of B."""
    is_a = number < product.m // CHUNK
    start = tz.where(is_a, A, B - product.m // CHUNK * PANEL) + number * PANEL
    sign = tz.where(is_a & (product.negates != 0), -1.0, 1.0).to(tz.float32)
    return start, tz.where(is_a, product.a_exponent, product.b_exponent), sign


@tz.function
def _addend(warp: Warp, product: Product, at: tz.Index) -> tz.Vector:
    """Some words of the accumulator, as float32 or int32."""
    words = tz.where(product.adds != 0, warp.machine.panels[tz.lanes(ADDEND + at, CHUNK)], 0)
    return from_half(words).bitcast(tz.int32) if product.adds_halves else words


@tz.function
def _widen(warp: Warp, product: Product, number: tz.Index) -> None:
    """Scales a panel into `matrices`, and prepares its exponents."""
    panel, least, sign = _panel(product, number)
    for k in range(product.k):
        values = (_floats(warp, panel + k * CHUNK) * sign).to(tz.float64)
        units = _unit(values, least)
        if product.blocks:
            scales = _floats(warp, panel + SCALES + k * product.blocks // product.k * CHUNK).to(tz.float64)
            values *= scales
            units = tz.where(product.group > 1, 1.0, units) * _unit(scales, product.scale_exponent)
        exponents = tz.where(values == 0.0, _NO_EXPONENT, (units.bitcast(tz.int64) >> 52) - _BIAS)
        warp.machine.matrices[tz.lanes(panel + k * CHUNK, CHUNK)] = values
        warp.machine.panels[tz.lanes(panel + PREPARED + k * CHUNK, CHUNK)] = exponents.to(tz.int32)


@tz.function
def _exponent_of_sum(product: Product, total: tz.Vector) -> tz.Vector:
    narrow = total.to(tz.float32)  # Exact, but for integers, which keep bits to spare.
    exponent = tz.maximum((narrow.bitcast(tz.int32) >> 23 & 0xFF) - 127, product.result_exponent.to(tz.int32))
    return tz.where(narrow == 0.0, product.zero_exponent.to(tz.int32), exponent)


@tz.function
def _rounded(product: Product, total: tz.Vector) -> tz.Vector:
    last_place = _unit(total, product.result_exponent) * _power(-product.result_bits)
    total *= _inverse(last_place)
    is_half = product.result_bits == HALF_BITS  # Only float16 rounds to nearest.
    return (tz.rint(total) if is_half else _truncate(total)) * last_place + 0.0


@tz.function
def _add_wide_run(
    warp: Warp, product: Product, a: tz.Index, b: tz.Index, totals: list[tz.Vector]
) -> list[tz.Vector]:
    """Adds a run of products, of some rows from the place `a` on and of the columns at `b`, to `totals`."""
    panels, wide, end, rows = warp.machine.panels, warp.machine.matrices, CHUNK * product.run, range(_ROWS)
    tops = [_exponent_of_sum(product, total) for total in totals]
    for at in range(PREPARED, PREPARED + end, CHUNK):
        exponents = panels[tz.lanes(b + at, CHUNK)]
        tops = [tz.maximum(panels[a + at + row] + exponents, tops[row]) for row in rows]
    scales = [_power(product.kept_bits.to(tz.int32) - top) for top in tops]
    totals = [_truncate(totals[row] * scales[row]) for row in rows]
    for start in range(0, end, CHUNK * product.group):
        exact = [tz.splat(0.0, CHUNK, tz.float64) for _ in rows]
        for at in range(start, start + CHUNK * product.group, CHUNK):
            exact = [tz.fma(wide[a + at + row], wide[tz.lanes(b + at, CHUNK)], exact[row]) for row in rows]
        totals = [totals[row] + _truncate(exact[row] * scales[row]) for row in rows]
    return [_rounded(product, totals[row] * _inverse(scales[row])) for row in rows]


@tz.function
def _result(product: Product, total: tz.Vector) -> tz.Vector:
    if product.result_bits == WHOLE_BITS:
        # Adding this leaves an integer's low bits at the bottom of the float.
        return total.to(tz.int32) if product.saturates else (total + 1.5 * 2.0**52).bitcast(tz.int32)[::2]
    narrow = total.to(tz.float32)
    if product.result_bits == HALF_BITS:
        return tz.where(narrow != narrow, 0x7FFF, narrow.to(tz.float16).bitcast(tz.uint16).to(tz.int32))
    return canonical(narrow).bitcast(tz.int32)


@tz.function
def _add_wide(warp: Warp, product: Product) -> None:
    for number in range((product.m + product.n) // CHUNK):
        _widen(warp, product, number)
    is_whole = product.result_bits == WHOLE_BITS
    for top in range(0, product.m, _ROWS):
        for left in range(0, product.n, CHUNK):
            places = [(top + row) * product.n + left for row in range(_ROWS)]
            totals = [
                words.to(tz.float64) if is_whole else words.bitcast(tz.float32).to(tz.float64)
                for words in [_addend(warp, product, place) for place in places]
            ]
            a, b = A + top // CHUNK * PANEL + top % CHUNK, B + left // CHUNK * PANEL
            for at in range(0, CHUNK * product.k, CHUNK * product.run):
                totals = _add_wide_run(warp, product, a + at, b + at, totals)
            for row in tz.unrolled(_ROWS):
                warp.machine.panels[tz.lanes(RESULT + places[row], CHUNK)] = _result(product, totals[row])


class _Extent(NamedTuple):
    """The largest of some float32 magnitudes, and the least but for zeros, less one. Both are bits."""

    most: tz.Vector
    least: tz.Vector


@tz.function
def _no_extent() -> _Extent:
    return _Extent(tz.splat(0, CHUNK, tz.uint32), tz.splat(_MAGNITUDE, CHUNK, tz.uint32))


@tz.function
def _including(extent: _Extent, values: tz.Vector) -> _Extent:
    magnitude = values.bitcast(tz.uint32) & _MAGNITUDE
    return _Extent(tz.maximum(extent.most, magnitude), tz.minimum(extent.least, magnitude - 1))


@tz.function
def _exceeds(extent: _Extent, power: int) -> tz.Scalar | bool:
    return tz.any((extent.most >= 127 + power << 23) | (extent.least < 127 - power << 23))


@tz.function
def _paired_exponents(low: tz.Vector, high: tz.Vector) -> tz.Vector:
    fields = low.bitcast(tz.uint32) >> 16 | high.bitcast(tz.uint32) & 0xFFFF0000
    return fields.bitcast(tz.int16) & _FIELD >> 16


@tz.function
def _prepare_narrow(warp: Warp, product: Product) -> tz.Scalar | bool:
    """Prepares the panels, and starts the result from the accumulator. Returns whether all is in range."""
    panels, factors, sums = warp.machine.panels, _no_extent(), _no_extent()
    for number in range((product.m + product.n) // CHUNK):
        panel, least, sign = _panel(product, number)
        scales, floor = tz.splat(sign, CHUNK), (least + 127 << 7).to(tz.int16)
        if product.blocks:  # There is one, and it is a power of two.
            scales *= _floats(warp, panel + SCALES)
            factors = _including(factors, scales)
        offsets = _paired_exponents(scales, scales) - 3 * _HALF_BIAS
        for at in range(0, product.k // 2 * CHUNK, CHUNK):
            values = [_floats(warp, panel + 2 * at + half * CHUNK) for half in (0, 1)]
            for half in tz.unrolled(2):
                scaled = values[half] * scales
                factors = _including(factors, scaled)
                panels[tz.lanes(panel + PREPARED + 2 * at + half * CHUNK, CHUNK)] = scaled.bitcast(tz.int32)
            fields = _paired_exponents(*values)
            exponents = tz.where(fields == 0, _NO_PAIR, tz.maximum(fields, floor) + offsets)
            panels[tz.lanes(panel + _PAIRS + at, CHUNK)] = exponents.bitcast(tz.int32)
    for at in range(0, product.m * product.n, CHUNK):
        panels[tz.lanes(RESULT + at, CHUNK)] = words = _addend(warp, product, at)
        sums = _including(sums, words)
    return not (_exceeds(factors, _FACTOR_RANGE) or _exceeds(sums, _SUM_RANGE))


@tz.function
def _top_units(
    warp: Warp, product: Product, a: tz.Index, b: tz.Index, totals: list[tz.Vector]
) -> list[tz.Vector]:
    """For each sum, the bits of the power of two that its run is aligned to. `a` and `b` are at pairs."""
    panels, rows = warp.machine.panels, range(_ROWS)
    tops = [tz.maximum(total & _FIELD, 127 - _SUM_RANGE << 23).bitcast(tz.int16) for total in totals]
    for start in range(0, product.run // 2 * CHUNK, 2 * CHUNK):
        for at in start, start + CHUNK:
            columns = panels[tz.lanes(b + at, CHUNK)].bitcast(tz.int16)
            terms = [tz.splat(panels[a + at + row], CHUNK).bitcast(tz.int16) + columns for row in rows]
            tops = [tz.maximum(tops[row], terms[row]) for row in rows]
    return [tz.maximum(both & _FIELD, both << 16) for both in [top.bitcast(tz.int32) for top in tops]]


@tz.function
def _cut(total: tz.Vector, unit: tz.Vector, mask: tz.Scalar) -> tz.Vector:
    """The bits of so many units, as a float32 that is rounded towards zero, to the bits of `mask`."""
    size = abs(total).bitcast(tz.uint32)
    below = (size & ~(size >> 24)).bitcast(tz.int32).to(tz.float32)  # With no guard bit, it rounds down.
    return (below * unit.bitcast(tz.float32)).bitcast(tz.int32) & mask | total & ~_MAGNITUDE


@tz.function
def _add_narrow(warp: Warp, product: Product) -> tz.Scalar | bool:
    """Adds the products to the result. Returns whether every sum was sure to fit in an int32."""
    panels, rows, largest = warp.machine.panels, range(_ROWS), tz.splat(0, CHUNK, tz.int32)
    kept, mask = (product.kept_bits << 23).to(tz.int32), (-1 << (23 - product.result_bits & 31)).to(tz.int32)
    part = min(product.run, _NARROW_TERMS) * CHUNK
    for k in range(0, product.k * CHUNK, product.run * CHUNK):
        for top in range(0, product.m, _ROWS):
            a, b = A + top // CHUNK * PANEL + top % CHUNK, B
            for first in range(RESULT + top * product.n, RESULT + (top + 1) * product.n, CHUNK):
                places = [tz.lanes(first + row * product.n, CHUNK) for row in rows]
                totals = [panels[place] for place in places]
                tops = _top_units(warp, product, a + _PAIRS + k // 2, b + _PAIRS + k // 2, totals)
                scales = [(kept + (254 << 23) - each).bitcast(tz.float32) for each in tops]
                totals = [_to_int32(totals[row].bitcast(tz.float32) * scales[row]) for row in rows]
                for start in range(PREPARED + k, PREPARED + k + product.run * CHUNK, part):
                    sums = [tz.splat(0, CHUNK, tz.int32) for _ in rows]
                    for pair in range(start, start + part, 2 * CHUNK):
                        for at in pair, pair + CHUNK:
                            columns = _floats(warp, b + at)
                            terms = [panels[a + at + row].bitcast(tz.float32) * columns for row in rows]
                            sums = [sums[row] + _to_int32(terms[row] * scales[row]) for row in rows]
                    for row in tz.unrolled(_ROWS):
                        largest = tz.maximum(largest, abs(sums[row]))
                    totals = [totals[row] + sums[row] for row in rows]
                for row in tz.unrolled(_ROWS):
                    panels[places[row]] = _cut(totals[row], tops[row] - kept, mask)
                b += PANEL
    room = (1 << 31) - (2 << _NARROW_BITS)  # The accumulator takes the rest.
    return not tz.any(largest > tz.where(product.run > _NARROW_TERMS, room // 2, room).to(tz.int32))


@tz.function
def add_doubles(warp: Warp, out: tz.Index, sums: tz.Index, a: tz.Index, b: tz.Index, odd: tz.Index) -> None:
    """Adds four float64 products in turn, to the even or the odd columns of an 8x8 fragment."""
    for lane in range(0, warp.lanes, CHUNK):
        total, rows = read(warp, sums, lane, tz.float64), read(warp, a, lane, tz.float64)
        for k in tz.unrolled(4):
            sources = [8 * (each % 4) + 4 * odd + k for each in range(CHUNK)]
            columns = tz.vector([word(warp, b, each) | word(warp, b + 1, each) << 32 for each in sources])
            own = tz.permute(rows, [each & 4 | k for each in range(CHUNK)])
            total = tz.fma(own, columns.bitcast(tz.float64), total)
        write(warp, out, lane, total)


@tz.function
def accumulate(warp: Warp, parameters: tz.Index) -> None:
    """Makes the result in `panels`: A times B, plus the accumulator."""
    rows = range(len(Product._fields))
    product = Product(*[warp.file[(parameters + at) * LANES].bitcast(tz.int32).to(tz.int64) for at in rows])
    may_be_narrow = (product.kept_bits <= _NARROW_BITS) & (product.result_bits != HALF_BITS)
    if not (may_be_narrow and _prepare_narrow(warp, product) and _add_narrow(warp, product)):
        _add_wide(warp, product)
