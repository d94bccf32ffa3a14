"""Steps that decode the operands of matrix instructions to float64, and add their product as the chips do.

A tensor core aligns a run of exact products, and the accumulator, to the largest exponent among them. It
drops the bits below a fixed width, adds, and truncates the sum (Xie et al., arXiv 2511.10909).
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native import products
from terrazzo.verify.emulation.native.products import ACCUMULATOR, SCALES
from terrazzo.verify.emulation.native.rows import CHUNK, word
from terrazzo.verify.nvidia.native.state import LANES, Warp

FLOAT32, TF32, FLOAT64, INT32 = -1, -2, -3, -4  # In place of a table of what each code is worth.
A_SCALES, B_SCALES = SCALES, SCALES + 1024  # Each is held as [block][row].
# Panels of CHUNK rows of A, and one of B's columns. For each k, one has its values, and then their units.
_PANEL = 64 * 2 * CHUNK
_B_PANEL, _A_PANELS = products.MATRIX_WORDS, products.MATRIX_WORDS + _PANEL
MATRIX_WORDS = _A_PANELS + 128 // CHUNK * _PANEL
_EXPONENT, _BIAS = 0x7FF << 52, 1023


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
    bits: tz.Index,
    values: tz.Index,
    starts: tz.Index,
    strides: tz.Index,
) -> None:
    """Decodes `count` elements of each lane, from row `first` on. A lane with a negative start has none."""
    stride = word(warp, strides, 0)
    for at in range(count):
        row, shift, to = first + (at * bits >> 5), at * bits & 31, matrix + at * stride
        for lane in range(warp.lanes):
            start = warp.file[starts * LANES + lane].bitcast(tz.int32).to(tz.int64)
            if start >= 0:
                code = (word(warp, row, lane) | word(warp, row + 1, lane) << 32) >> shift
                if values >= 0:
                    entry = warp.tables[values + (code & ((1 << (bits & 31)) - 1))]
                    warp.matrices[to + start] = entry.bitcast(tz.float32)
                elif values == FLOAT64:
                    warp.matrices[to + start] = code.bitcast(tz.float64)
                elif values == INT32:
                    warp.matrices[to + start] = code.to(tz.int32).to(tz.float64)
                else:
                    code &= tz.where(values == TF32, ~0x1FFF, -1)
                    warp.matrices[to + start] = code.to(tz.int32).bitcast(tz.float32)


@tz.function
def pack(warp: Warp, out: tz.Index, first: tz.Index, offsets: tz.Index) -> None:
    """Reads one element of the accumulator for each lane, as a float64."""
    for lane in range(warp.lanes):
        bits = warp.matrices[ACCUMULATOR + first + word(warp, offsets, lane)].bitcast(tz.uint64)
        warp.file[out * LANES + lane] = bits.to(tz.uint32)
        warp.file[(out + 1) * LANES + lane] = (bits >> 32).to(tz.uint32)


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
def _power(exponent: tz.Scalar) -> tz.Scalar:
    return ((exponent + _BIAS) << 52).bitcast(tz.float64)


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
) -> None:
    matrices, width = warp.matrices, tz.where(is_a, product.m, product.n)
    for k in range(product.k):
        values = matrices[tz.lanes(tz.where(is_a, products.A, products.B) + k * width + first, CHUNK)]
        units = _unit(values, tz.where(is_a, product.a_exponent, product.b_exponent))
        if product.blocks:
            at = tz.where(is_a, A_SCALES, B_SCALES) + k * product.blocks // product.k * width + first
            scales = matrices[tz.lanes(at, CHUNK)]
            values *= scales
            units = tz.where(product.group > 1, 1.0, units) * _unit(scales, product.scale_exponent)
        values = tz.where(is_a & (product.negates != 0), -values, values)
        matrices[tz.lanes(panel + 2 * CHUNK * k, CHUNK)] = values
        matrices[tz.lanes(panel + 2 * CHUNK * k + CHUNK, CHUNK)] = tz.where(values == 0.0, 0.0, units)


@tz.function
def _add_run(warp: Warp, product: Product, a: tz.Index, b: tz.Index, total: tz.Vector) -> tz.Vector:
    """Adds a run of products, of one row of A and a panel of B, to `total`."""
    matrices, end = warp.matrices, 2 * CHUNK * product.run
    top = tz.where(total == 0.0, _power(product.zero_exponent), _unit(total, product.result_exponent))
    other = top
    for at in range(CHUNK, end, 4 * CHUNK):
        top = _larger(matrices[a + at] * matrices[tz.lanes(b + at, CHUNK)], top)
        other = _larger(matrices[a + at + 2 * CHUNK] * matrices[tz.lanes(b + at + 2 * CHUNK, CHUNK)], other)
    last_place = _larger(top, other) * _power(-product.kept_bits)
    scale = _inverse(last_place)
    total = _truncate(total * scale)
    if product.group == 1:
        for at in range(0, end, 2 * CHUNK):
            total += _truncate(matrices[a + at] * matrices[tz.lanes(b + at, CHUNK)] * scale)
    else:
        for start in range(0, end, 2 * CHUNK * product.group):
            exact = tz.splat(0.0, CHUNK, tz.float64)
            for at in range(start, start + 2 * CHUNK * product.group, 2 * CHUNK):
                exact += matrices[a + at] * matrices[tz.lanes(b + at, CHUNK)]
            total += _truncate(exact * scale)
    total *= last_place
    last_place = _unit(total, product.result_exponent) * _power(-product.result_bits)
    total *= _inverse(last_place)
    is_half = product.result_bits == 10  # Only float16 rounds to nearest.
    return (tz.rint(total) if is_half else _truncate(total)) * last_place + 0.0


@tz.function
def accumulate(warp: Warp, parameters: tz.Index) -> None:
    """Adds A times B to the accumulator."""
    rows = range(len(Product._fields))
    product = Product(*[warp.file[(parameters + at) * LANES].bitcast(tz.int32).to(tz.int64) for at in rows])
    for first in range(-product.m, product.n, CHUNK):  # All of A's panels, and then B's one by one.
        is_a = first < 0
        panel = tz.where(is_a, _A_PANELS + (first + product.m) // CHUNK * _PANEL, _B_PANEL)
        _fill_panel(warp, product, is_a, tz.where(is_a, first + product.m, first), panel)
        for row in range(tz.where(is_a, 0, product.m)):
            place = tz.lanes(ACCUMULATOR + row * product.n + first, CHUNK)
            total = tz.where(product.adds != 0, warp.matrices[place], 0.0)
            a = _A_PANELS + row // CHUNK * _PANEL + row % CHUNK
            for at in range(0, 2 * CHUNK * product.k, 2 * CHUNK * product.run):
                total = _add_run(warp, product, a + at, _B_PANEL + at, total)
            warp.matrices[place] = total
