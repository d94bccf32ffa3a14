"""Operations on bits that scalar and vector instructions share."""

from terrazzo.verify.amd.emulator.steps import Lanes, where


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


def leading_sign_bits(x: Lanes) -> Lanes:
    return leading_zeros(x ^ x >> x.width - 1)


def reverse(x: Lanes) -> Lanes:
    if x.width == 64:
        return x.steps.join(reverse(x.word(1)), reverse(x.word(0)), kind="u64")
    for distance, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        x = x >> distance & mask | (x & mask) << distance
    return x.call("pick_bytes", x, 0x00010203)


def extract(x: Lanes, first: Lanes, count: Lanes) -> Lanes:
    """Extracts a bit field of `x`, sign-extended if `x` is signed."""
    spare = x.width - count.bits.minimum(x.width)
    return where(count == 0, 0, x >> first << spare >> spare)


def field_mask(count: Lanes, first: Lanes, kind: str = "u32") -> Lanes:
    return (count.steps.constant(1, kind) << count) - 1 << first


def high_product(a: Lanes, b: Lanes) -> Lanes:
    return (a.to("i64") * b.to("i64")).word(1)


def add_with_carry(a: Lanes, b: Lanes, carry: Lanes | None = None) -> tuple[Lanes, Lanes]:
    """Returns the sum and the carry-out. Carries are masks."""
    total = a + b
    return (total, total < a) if carry is None else (total - carry, (total < a) | (carry & (total == -1)))


def subtract_with_borrow(a: Lanes, b: Lanes, borrow: Lanes | None = None) -> tuple[Lanes, Lanes]:
    return (a - b, a < b) if borrow is None else (a - b + borrow, (a < b) | (borrow & (a == b)))
