"""Integer arithmetic, logic, shifts and bit fields."""

import operator
from collections.abc import Callable
from functools import partial

from terrazzo.verify.emulation.arithmetic import by_truth_table, count_ones, leading_zeros, pack, reverse_bits
from terrazzo.verify.emulation.steps import Lanes, where
from terrazzo.verify.nvidia.operands import Operands, number
from terrazzo.verify.nvidia.semantics.table import INTEGERS, SIGNED, UNTYPED, instruction
from terrazzo.verify.nvidia.syntax import BITS

_WIDE, _LOGICAL, _PAIRS = "s32 u32 s64 u64", f"pred {UNTYPED}", "s16x2 u16x2"


def _elementwise(types: str, sources: int, function: Callable[..., Lanes], op: Operands) -> None:
    type = op.type(types)
    d, *operands = op.operands(1 + sources)
    element, values = type.removesuffix("x2"), [op.bits(each, type) for each in operands]
    results = [function(*(number(value, element) for value in values))]
    if type != element:
        results.append(function(*(number(value >> 16, element) for value in values)))
    if op.name in ("min", "max") and op.take("relu"):
        results = [each.maximum(0) for each in results]
    op.write(d, type, results[0] if type == element else pack(*results))


def _define(name: str, types: str, sources: int, function: Callable[..., Lanes]) -> None:
    instruction(name, floats=False)(partial(_elementwise, types, sources, function))


def _divide(a: Lanes, b: Lanes) -> Lanes:
    if a.kind[0] == "u":
        return a // b
    quotient = (abs(a).bits // abs(b).bits).view(a.kind)
    return where((a < 0) ^ (b < 0), -quotient, quotient)


_define("and", _LOGICAL, 2, operator.and_)
_define("or", _LOGICAL, 2, operator.or_)
_define("xor", _LOGICAL, 2, operator.xor)
_define("not", _LOGICAL, 1, operator.invert)
_define("cnot", UNTYPED, 1, lambda a: ((a == 0) & 1).to(a.kind))
_define("neg", SIGNED, 1, operator.neg)
_define("abs", SIGNED, 1, abs)
_define("min", f"{INTEGERS} {_PAIRS}", 2, Lanes.minimum)
_define("max", f"{INTEGERS} {_PAIRS}", 2, Lanes.maximum)
_define("div", INTEGERS, 2, _divide)
_define("rem", INTEGERS, 2, lambda a, b: a - _divide(a, b) * b)
_define("sad", INTEGERS, 3, lambda a, b, c: a.maximum(b) - a.minimum(b) + c)
_define("brev", "b32 b64", 1, reverse_bits)


def _carrying_sum(op: Operands, a: Lanes, b: Lanes, subtracts: bool) -> Lanes:
    """Adds or subtracts. A name that ends in c takes the carry flag in, and `.cc` sets it."""
    takes_carry, sets_carry = op.name.endswith("c"), op.take("cc")
    total = partial_sum = a - b if subtracts else a + b
    if takes_carry or sets_carry:
        flag = Lanes(op.steps, op.storage.row_of(op.storage.carry))
        if takes_carry:
            carry = (flag & 1).to(a.kind)
            total = total - carry if subtracts else total + carry
        if sets_carry:
            pairs = (partial_sum, a), (total, partial_sum)
            first, second = (new.bits > old.bits if subtracts else new.bits < old.bits for new, old in pairs)
            op.writes.append((flag.row, first | second))
    return total


@instruction("add sub addc subc", floats=False)
def _add(op: Operands) -> None:
    combine = operator.sub if op.name.startswith("sub") else operator.add
    if op.take("sat"):
        _elementwise("s32", 2, lambda a, b: combine(a.to("i64"), b.to("i64")).saturate(32, signed=True), op)
    else:
        _elementwise(
            f"{INTEGERS} {_PAIRS}", 2, lambda a, b: _carrying_sum(op, a, b, combine is operator.sub), op
        )


def _high_product(a: Lanes, b: Lanes, bits: int) -> Lanes:
    if bits < 64:
        return a * b >> 16 if bits == 16 else (a.to("i64") * b.to("i64")).word(1).view(a.kind)
    (a_low, a_high), (b_low, b_high) = ([each.word(at).to("u64") for at in (0, 1)] for each in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
    return high - (a >> 63 & b) - (b >> 63 & a) if a.kind == "i64" else high


@instruction("mul mad madc mul24 mad24", floats=False)
def _multiply(op: Operands) -> None:
    is_short = op.name.endswith("24")
    part = op.need("lo", "hi") if is_short else op.need("lo", "hi", "wide")
    type = op.type("s32 u32" if is_short else "s16 u16 s32 u32" if part == "wide" else INTEGERS)
    d, first, second, *addend = op.operands(3 + op.name.startswith("mad"))
    a, b = op.read(first, type), op.read(second, type)
    if is_short:
        a, b = (each.field(0, 24, signed=type == "s32").to("i64") for each in (a, b))
        product = (a * b >> 16 * (part == "hi")).word(0)
    elif part == "wide":
        type = f"{type[0]}{2 * BITS[type]}"
        product = a.to("i64") * b.to("i64") if BITS[type] == 64 else a * b
    else:
        product = a * b if part == "lo" else _high_product(a, b, BITS[type])
    op.write(d, type, _carrying_sum(op, product, op.read(addend[0], type), False) if addend else product)


@instruction("dp4a dp2a")
def _dot(op: Operands) -> None:
    signs, (d, *sources) = [op.type("s32 u32") == "s32" for _ in range(2)], op.operands(4)
    a, b, total = (op.bits(each, "b32") for each in sources)
    count = int(op.name[2])
    first = 16 if count == 2 and op.need("lo", "hi") == "hi" else 0
    for at in range(count):
        total += a.field(32 // count * at, 32 // count, signs[0]) * b.field(first + 8 * at, 8, signs[1])
    op.write(d, "b32", total)


def _shifted(x: Lanes, count: Lanes, is_left: bool) -> Lanes:
    """Shifts, with counts that are clamped to the width."""
    if is_left or x.kind[0] == "u":
        return where(count < x.width, x << count if is_left else x >> count, 0)
    return x >> count.minimum(x.width - 1)


@instruction("shl shr")
def _shift(op: Operands) -> None:
    type, (d, a, count) = op.type(f"{UNTYPED} {INTEGERS}"), op.operands(3)
    x, is_left = op.read(a, type), op.name == "shl"
    if isinstance(count, int) and 0 <= count < x.width:
        op.write(d, type, x << count if is_left else x >> count)
    else:
        op.write(d, type, _shifted(x, op.read(count, "u32"), is_left))


@instruction("shf")
def _funnel_shift(op: Operands) -> None:
    type, (d, *sources) = op.type("b32"), op.operands(4)
    low, high, count = (op.bits(each, type) for each in sources)
    count = count & 31 if op.need("wrap", "clamp") == "wrap" else count.minimum(32)
    both = op.steps.join(low, high, kind="u64")
    op.write(d, type, (both << count).word(1) if op.need("l", "r") == "l" else (both >> count).word(0))


@instruction("lop3")
def _logic(op: Operands) -> None:
    type, (d, *sources, table) = op.type("b32"), op.operands(5)
    values = [op.bits(each, type) for each in sources]
    op.write(d, type, by_truth_table(op.immediate(table) & 0xFF, values, op.steps.zero))


@instruction("popc clz bfind")
def _count(op: Operands) -> None:
    type, (d, a) = op.type(_WIDE if op.name == "bfind" else "b32 b64"), op.operands(2)
    x = op.read(a, type)
    if op.name == "popc":
        result = count_ones(x)
    elif op.name == "clz":
        result = leading_zeros(x).minimum(x.width)
    else:
        zeros = leading_zeros(x ^ x >> x.width - 1 if type[0] == "s" else x)
        result = zeros if op.take("shiftamt") else x.width - 1 - zeros | (zeros == -1)
    op.write(d, "u32", result)


def _low_bits(count: Lanes, kind: str) -> Lanes:
    return ~_shifted(count.steps.constant(-1, kind), count, is_left=True)


def _extract(x: Lanes, first: Lanes, count: Lanes) -> Lanes:
    """A bit field of `x`, sign-extended if `x` is signed."""
    spare = x.width - count.minimum(x.width)
    return where(count == 0, 0, _shifted(x, first, is_left=False) << spare >> spare)


@instruction("bfe")
def _extract_field(op: Operands) -> None:
    type, (d, a, *field) = op.type(_WIDE), op.operands(4)
    op.write(d, type, _extract(op.read(a, type), *(op.read(each, "u8") for each in field)))


@instruction("bfi")
def _insert_field(op: Operands) -> None:
    type, (d, a, b, *field) = op.type("b32 b64"), op.operands(5)
    new, old, (first, count) = op.read(a, type), op.read(b, type), (op.read(each, "u8") for each in field)
    mask = _shifted(_low_bits(count, new.kind), first, is_left=True)
    op.write(d, type, new << first & mask | old & ~mask)


@instruction("szext bmsk")
def _extend_or_mask(op: Operands) -> None:
    type, (d, a, b) = op.type("b32" if op.name == "bmsk" else "s32 u32"), op.operands(3)
    limit = 31 if op.need("wrap", "clamp") == "wrap" else -1
    x, count = op.read(a, type), op.read(b, "u32") & limit
    if op.name == "bmsk":
        op.write(d, type, _shifted(_low_bits(count, "u32"), x & limit, is_left=True))
    else:
        op.write(d, type, _extract(x, op.steps.zero, count))


@instruction("prmt")
def _permute(op: Operands) -> None:
    type, (d, *sources) = op.type("b32"), op.operands(4)
    low, high, nibbles = (op.bits(each, type) for each in sources)
    if isinstance(known := sources[2], int) and not known & 0x8888:
        op.write(
            d, type, high.call("pick_bytes", low, sum((known >> 4 * at & 7) << 8 * at for at in range(4)))
        )
        return
    selectors = nibbles & 0xFF | (nibbles & 0xFF00) << 8
    selectors = (selectors | selectors << 4) & 0x0F0F0F0F
    picked = high.call("pick_bytes", low, selectors & 0x07070707)
    signs = (picked >> 7 & 0x01010101) * 0xFF
    op.write(d, type, where((selectors >> 3 & 0x01010101) * 0xFF, signs, picked))
