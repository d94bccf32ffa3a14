"""The integer instructions that addresses are made of, on Python integers and NumPy arrays alike.

They are named without `s_` or `v_`, and without `_co` and `_nc`. Results are cut to 32 bits afterwards.
"""

import operator
from collections.abc import Callable
from typing import Any

__all__ = ["ALL_ONES", "COMPARISONS", "OPERATIONS", "SCALAR_CONDITIONS", "Word", "signed", "truth_table"]

Word = Any
ALL_ONES = 0xFFFFFFFF


def signed(word: Word, bits: int = 32) -> Word:
    return (word & (1 << bits) - 1 ^ 1 << bits - 1) - (1 << bits - 1)


def _select(condition: Word, if_true: Word, if_false: Word) -> Word:
    return if_false + (if_true - if_false) * condition


def _left(word: Word, count: Word) -> Word:
    return word << (count & 31)


def _right(word: Word, count: Word) -> Word:
    return word >> (count & 31)


def _field(word: Word, first: Word, count: Word | None = None) -> Word:
    count = first >> 16 & 63 if count is None else count & 31  # The scalar form packs the two together.
    return _right(word, first) & (1 << count) - 1


def _signed_field(word: Word, *field: Word) -> Word:
    sign = _field(ALL_ONES, *field) + 1 >> 1
    return (_field(word, *field) ^ sign) - sign


def truth_table(table: int) -> Callable[..., Word]:
    def apply(a: Word, b: Word, c: Word = 0) -> Word:
        rows = (row for row in range(8) if table >> row & 1)
        return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)

    return apply


_GROUPS: dict[str, Callable[..., Word]] = {
    "mov_b32 mov_b64 accvgpr_read_b32 accvgpr_write_b32": lambda a: a,
    "movk_i32": lambda a: signed(a, 16),
    "not_b32 not_b64": operator.invert,
    "and_b32 and_b64": operator.and_,
    "or_b32 or_b64": operator.or_,
    "xor_b32 xor_b64": operator.xor,
    "andn2_b32 andn2_b64 and_not1_b32 and_not1_b64": lambda a, b: a & ~b,
    "orn2_b32 orn2_b64 or_not1_b32 or_not1_b64": lambda a, b: a | ~b,
    "or3_b32": lambda a, b, c: a | b | c,
    "xor3_b32": lambda a, b, c: a ^ b ^ c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "bfi_b32": lambda a, b, c: a & b | ~a & c,
    "bfe_u32": _field,
    "bfe_i32": _signed_field,
    "lshl_b32": _left,
    "lshr_b32": _right,
    "ashr_i32": lambda a, b: _right(signed(a), b),
    "lshlrev_b32": lambda a, b: _left(b, a),
    "lshrrev_b32": lambda a, b: _right(b, a),
    "ashrrev_i32": lambda a, b: _right(signed(b), a),
    "lshl_or_b32": lambda a, b, c: _left(a, b) | c,
    "lshl_add_u32": lambda a, b, c: _left(a, b) + c,
    "add_lshl_u32": lambda a, b, c: _left(a + b, c),
    "lshl1_add_u32": lambda a, b: 2 * a + b,
    "lshl2_add_u32": lambda a, b: 4 * a + b,
    "lshl3_add_u32": lambda a, b: 8 * a + b,
    "lshl4_add_u32": lambda a, b: 16 * a + b,
    "add_u32 add_i32": operator.add,
    "addk_i32": lambda a, b: a + signed(b, 16),
    "add3_u32": lambda a, b, c: a + b + c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "sub_u32 sub_i32": operator.sub,
    "subrev_u32": lambda a, b: b - a,
    "mul_i32 mul_lo_u32": operator.mul,
    "mulk_i32": lambda a, b: a * signed(b, 16),
    "mul_hi_u32": lambda a, b: a * b >> 32,
    "mul_hi_i32": lambda a, b: signed(a) * signed(b) >> 32,
    "mad_u32": lambda a, b, c: a * b + c,
    "mul_u32_u24 mad_u32_u24": lambda a, b, c=0: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c,
    "mul_i32_i24 mad_i32_i24": lambda a, b, c=0: signed(a, 24) * signed(b, 24) + c,
    "min_u32": lambda a, b: _select(a < b, a, b),
    "max_u32": lambda a, b: _select(a > b, a, b),
    "min_i32": lambda a, b: _select(signed(a) < signed(b), a, b),
    "max_i32": lambda a, b: _select(signed(a) > signed(b), a, b),
}
OPERATIONS = {name: operation for names, operation in _GROUPS.items() for name in names.split()}

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS["lg"] = operator.ne

# By how a scalar instruction's name starts: it keeps SCC, or sets it if its result is not zero.
SCALAR_CONDITIONS = {
    "kept": (
        *("mov", "mul", "cselect", "load", "buffer_load", "get", "set", "clause", "prefetch"),
        *("wait", "nop", "delay", "branch", "cbranch", "barrier"),
    ),
    "nonzero": ("not", "and", "or", "xor", "bfe", "lshl_", "lshr", "ashr"),
}
