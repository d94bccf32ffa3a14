"""Functions of `Lanes` that both instruction sets have."""

import math
from functools import partial, reduce

from terrazzo.verify.emulation.steps import Lanes, fma, is_nan, where


def count_ones(x: Lanes) -> Lanes:
    if x.width == 64:
        return count_ones(x.word(0)) + count_ones(x.word(1))
    x = x.bits - (x.bits >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (x + (x >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


def trailing_zeros(x: Lanes) -> Lanes:
    """Counts trailing zeros, giving -1 for zero."""
    return count_ones(~x & x - 1) | (x == 0)


def leading_zeros(x: Lanes) -> Lanes:
    """Counts leading zeros, giving -1 for zero."""
    filled = x.bits
    for step in range(x.width.bit_length() - 1):
        filled |= filled >> (1 << step)
    return x.width - count_ones(filled) | (x == 0)


def reverse_bits(x: Lanes) -> Lanes:
    if x.width == 64:
        return x.steps.join(reverse_bits(x.word(1)), reverse_bits(x.word(0)), kind="u64")
    for distance, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        x = x >> distance & mask | (x & mask) << distance
    return x.call("pick_bytes", x, 0x00010203)


def by_truth_table(table: int, values: list[Lanes], zero: Lanes) -> Lanes:
    """Applies a truth table bitwise. The first value is the highest bit of the table's index."""
    entries = 1 << len(values)
    if table in (0, (1 << entries) - 1):
        return zero.steps.all if table else zero
    if_set, if_clear = divmod(table, 1 << entries // 2)
    return where(values[0], *(by_truth_table(half, values[1:], zero) for half in (if_set, if_clear)))


def pack(low: Lanes, high: Lanes, *, bits: int = 16) -> Lanes:
    """Packs a low and a high field into one word."""
    return low.bits & (1 << bits) - 1 | high.bits << bits


def copy_sign(magnitude: Lanes, sign: Lanes) -> Lanes:
    return (abs(magnitude).bits | sign.bits & 1 << sign.width - 1).view(magnitude.kind)


def sine(turns: Lanes) -> Lanes:
    turns = turns - turns.call("rint")
    angle = (
        where(abs(turns) > 0.25, copy_sign(turns.steps.constant(0.5, "f64"), turns) - turns, turns) * math.tau
    )
    square, total = angle * angle, turns.steps.constant(0.0, "f64")
    for term in reversed(range(8)):
        total = fma(total, square, (-1) ** term / math.factorial(2 * term + 1))
    return total * angle


def _ignoring_nan(name: str, *values: Lanes) -> Lanes:
    return reduce(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, a.call(name, b))), values)


smallest, largest = partial(_ignoring_nan, "minimum"), partial(_ignoring_nan, "maximum")
