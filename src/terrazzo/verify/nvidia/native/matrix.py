"""Steps that decode the operands of matrix instructions to float64, and add their product as the chips do.

A tensor core aligns a run of exact products, and the accumulator, to the largest exponent among them. It
drops the bits below a fixed width, adds, and truncates the sum (Xie et al., arXiv 2511.10909).
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native import products
from terrazzo.verify.emulation.native.products import ACCUMULATOR, SCALES
from terrazzo.verify.emulation.native.rows import CHUNK, read, word, write
from terrazzo.verify.nvidia.native.state import LANES, Warp

FLOAT32, TF32, FLOAT64, INT32, FLOAT16, BFLOAT16 = range(-6, 0)  # In place of a table of the codes' values.
A_SCALES, B_SCALES = SCALES, SCALES + 1024  # Each is held as [block][row].
# A panel is CHUNK columns of B, or rows of A, for each k. B's one comes first. `matrices` has their values
# after its own words, and `panels` has their exponents and their values as float32, chunk by chunk.
_PANEL, _WIDE = 64 * CHUNK, products.MATRIX_WORDS
_ALL_PANELS = (1 + 128 // CHUNK) * _PANEL
MATRIX_WORDS, PANEL_WORDS = _WIDE + _ALL_PANELS, 2 * _ALL_PANELS
_ROWS = 4  # Of the accumulator, which are summed side by side to hide latencies.
_NARROW_RANGE = 2.0**40  # Within it, a product of two factors is exact in float32.
_NARROW_BITS, _NARROW_TERMS = 25, 16  # So many products, cut to so many bits, add up within an int32.
_EXPONENT, _BIAS, _NO_EXPONENT = 0x7FF << 52, 1023, -(1 << 20)


class Product(NamedTuple):
    """The parameters of `accumulate`, which takes them in consecutive rows. Exponents are signed."""

    m: Any
    n: Any
    k: Any
    adds: Any  # Whether the accumulator counts.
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
def unpack(
    warp: Warp,
    matrix: tz.Index,
    first: tz.Index,
    count: tz.Index,
    bits: tz.Scalar,
    values: tz.Index,
    starts: tz.Index,
    strides: tz.Index,
) -> None:
    """Decodes `count` elements of each lane, from row `first` on. A lane with a negative start has none."""
    stride, mask = word(warp, strides, 0), ((1 << (bits & 31)) - 1).to(tz.uint32)
    for lane in range(0, warp.lanes, CHUNK):
        own = [
            warp.file[starts * LANES + lane + each].bitcast(tz.int32).to(tz.int64) for each in range(CHUNK)
        ]
        places = [tz.where(start < 0, _WIDE, matrix + start) for start in own]  # No panel is in use yet.
        for at in range(count):
            row, shift = first + (at * bits >> 5), (at * bits & 31).to(tz.uint32)
            codes = read(warp, row, lane, tz.uint32) >> shift
            if values == FLOAT16:
                decoded = codes.to(tz.uint16).bitcast(tz.float16).to(tz.float32).to(tz.float64)
            elif values >= 0:
                codes = (codes | read(warp, row + 1, lane, tz.uint32) << 1 << 31 - shift) & mask
                entries = tz.vector([warp.tables[values + code.to(tz.int64)] for code in codes])
                decoded = entries.bitcast(tz.float32).to(tz.float64)
            elif values == FLOAT64:
                decoded = read(warp, row, lane, tz.float64)
            elif values == INT32:
                decoded = codes.bitcast(tz.int32).to(tz.float64)
            else:
                codes = tz.where(
                    values == BFLOAT16, codes << 16, tz.where(values == TF32, codes >> 13 << 13, codes)
                )
                decoded = codes.bitcast(tz.float32).to(tz.float64)
            for each in tz.unrolled(CHUNK):
                warp.matrices[places[each] + at * stride] = decoded[each]


@tz.function
def canonical(a: tz.Vector) -> tz.Vector:
    return tz.where(a != a, 0x7FFFFFFF, a.bitcast(tz.uint32))


@tz.function
def pack(warp: Warp, out: tz.Index, first: tz.Index, offsets: tz.Index, is_float32: tz.Index) -> None:
    """Reads one element of the accumulator for each lane, as a float32 with canonical NaN, or a float64."""
    for lane in range(0, warp.lanes, CHUNK):
        places = [ACCUMULATOR + first + word(warp, offsets, lane + each) for each in range(CHUNK)]
        values = tz.vector([warp.matrices[place] for place in places])
        if is_float32:
            write(warp, out, lane, canonical(values.to(tz.float32)))
        else:
            write(warp, out, lane, values)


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
def _fill_panel(
    warp: Warp, product: Product, is_a: tz.Scalar | bool, first: tz.Index, panel: tz.Index
) -> tz.Scalar | bool:
    """Scales some rows of A or columns of B into a panel. Returns whether all are in the narrow range."""
    matrices, width = warp.matrices, tz.where(is_a, product.m, product.n)
    is_wide = tz.splat(0, CHUNK, tz.int32) != 0
    for k in range(product.k):
        values = matrices[tz.lanes(tz.where(is_a, products.A, products.B) + k * width + first, CHUNK)]
        units = _unit(values, tz.where(is_a, product.a_exponent, product.b_exponent))
        if product.blocks:
            at = tz.where(is_a, A_SCALES, B_SCALES) + k * product.blocks // product.k * width + first
            scales = matrices[tz.lanes(at, CHUNK)]
            values *= scales
            units = tz.where(product.group > 1, 1.0, units) * _unit(scales, product.scale_exponent)
        values *= tz.where(is_a & (product.negates != 0), -1.0, 1.0)
        exponents = tz.where(values == 0.0, _NO_EXPONENT, (units.bitcast(tz.int64) >> 52) - _BIAS).to(
            tz.int32
        )
        narrow, at = values.to(tz.float32), panel + CHUNK * k
        is_inside = (abs(narrow) > 1 / _NARROW_RANGE) & (abs(narrow) < _NARROW_RANGE)
        is_wide |= ~is_inside & (exponents != _NO_EXPONENT)
        matrices[tz.lanes(_WIDE + at, CHUNK)] = values
        warp.machine.panels[tz.lanes(2 * at, CHUNK)] = exponents
        warp.machine.panels[tz.lanes(2 * at + CHUNK, CHUNK)] = narrow.bitcast(tz.int32)
    return not tz.any(is_wide)


@tz.function
def _exponent_of_sum(product: Product, total: tz.Vector) -> tz.Vector:
    narrow = total.to(tz.float32)  # Exact, but for integers, which keep bits to spare.
    exponent = tz.maximum((narrow.bitcast(tz.int32) >> 23 & 0xFF) - 127, product.result_exponent.to(tz.int32))
    return tz.where(narrow == 0.0, product.zero_exponent.to(tz.int32), exponent)


@tz.function
def _rounded(product: Product, total: tz.Vector) -> tz.Vector:
    last_place = _unit(total, product.result_exponent) * _power(-product.result_bits)
    total *= _inverse(last_place)
    is_half = product.result_bits == 10  # Only float16 rounds to nearest.
    return (tz.rint(total) if is_half else _truncate(total)) * last_place + 0.0


@tz.function
def _add_run(
    warp: Warp,
    product: Product,
    is_narrow: tz.Scalar | bool,
    a: tz.Index,
    b: tz.Index,
    totals: list[tz.Vector],
) -> list[tz.Vector]:
    """Adds a run of products, of some rows from `a` on in a panel of A, and of B's panel, to `totals`."""
    panels, wide, end, rows = warp.machine.panels, warp.matrices, CHUNK * product.run, range(len(totals))
    own = 2 * a - (a & CHUNK - 1)  # In `panels`.
    tops = [_exponent_of_sum(product, total) for total in totals]
    for at in range(0, 2 * end, 2 * CHUNK):
        exponents = panels[tz.lanes(2 * b + at, CHUNK)]
        tops = [tz.maximum(panels[own + at + row] + exponents, tops[row]) for row in rows]
    shifts = [product.kept_bits.to(tz.int32) - top for top in tops]
    totals = [_truncate(totals[row] * _power(shifts[row])) for row in rows]
    if is_narrow:  # A shift passes float32's range only if every product is zero.
        scales = [(tz.minimum(shift, 127) + 127 << 23).bitcast(tz.float32) for shift in shifts]
        for start in range(0, end, CHUNK * _NARROW_TERMS):
            sums = [tz.splat(0, CHUNK, tz.int32) for _ in rows]
            for at in range(2 * start + CHUNK, 2 * min(start + CHUNK * _NARROW_TERMS, end), 2 * CHUNK):
                values = panels[tz.lanes(2 * b + at, CHUNK)].bitcast(tz.float32)
                terms = [panels[own + at + row].bitcast(tz.float32) * values for row in rows]
                sums = [sums[row] + _to_int32(terms[row] * scales[row]) for row in rows]
            totals = [totals[row] + sums[row].to(tz.float64) for row in rows]
    else:
        for start in range(_WIDE, _WIDE + end, CHUNK * product.group):
            exact = [tz.splat(0.0, CHUNK, tz.float64) for _ in rows]
            for at in range(start, start + CHUNK * product.group, CHUNK):
                exact = [
                    tz.fma(wide[a + at + row], wide[tz.lanes(b + at, CHUNK)], exact[row]) for row in rows
                ]
            totals = [totals[row] + _truncate(exact[row] * _power(shifts[row])) for row in rows]
    return [_rounded(product, totals[row] * _inverse(_power(shifts[row]))) for row in rows]


@tz.function
def accumulate(warp: Warp, parameters: tz.Index) -> None:
    """Adds A times B to the accumulator. Products are float32 where that changes no bit, and else float64."""
    rows = range(len(Product._fields))
    product = Product(*[warp.file[(parameters + at) * LANES].bitcast(tz.int32).to(tz.int64) for at in rows])
    is_a_narrow = (product.group == 1) & (product.kept_bits <= _NARROW_BITS)
    for first in range(-product.m, product.n, CHUNK):  # All of A's panels, and then B's one by one.
        is_a = first < 0
        panel = tz.where(is_a, (1 + (first + product.m) // CHUNK) * _PANEL, 0)
        is_narrow = is_a_narrow & _fill_panel(
            warp, product, is_a, tz.where(is_a, first + product.m, first), panel
        )
        if is_a:
            is_a_narrow = is_narrow
            continue
        for at in range(0, CHUNK * product.k, CHUNK * product.run):
            for top in range(0, product.m, _ROWS):
                places = [
                    tz.lanes(ACCUMULATOR + (top + row) * product.n + first, CHUNK) for row in range(_ROWS)
                ]
                totals = [tz.where((product.adds | at) != 0, warp.matrices[place], 0.0) for place in places]
                a = (1 + top // CHUNK) * _PANEL + top % CHUNK
                totals = _add_run(warp, product, is_narrow, a + at, at, totals)
                for row in tz.unrolled(_ROWS):
                    warp.matrices[places[row]] = totals[row]
