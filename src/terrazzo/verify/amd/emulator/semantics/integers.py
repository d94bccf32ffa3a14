"""Integer and bitwise instructions, vector and scalar."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics.table import alu, instruction, packed, type_in
from terrazzo.verify.amd.isa.instructions import EXEC
from terrazzo.verify.emulation.arithmetic import (
    by_truth_table,
    count_ones,
    leading_zeros,
    pack,
    reverse_bits,
    trailing_zeros,
)
from terrazzo.verify.emulation.steps import Lanes, where


def _leading_sign_bits(x: Lanes) -> Lanes:
    return leading_zeros(x ^ x >> x.width - 1)


def _extract(x: Lanes, first: Lanes, count: Lanes) -> Lanes:
    """Extracts a bit field of `x`, sign-extended if `x` is signed."""
    spare = x.width - count.bits.minimum(x.width)
    return where(count == 0, 0, x >> first << spare >> spare)


def _field_mask(count: Lanes, first: Lanes, kind: str = "u32") -> Lanes:
    return (count.steps.constant(1, kind) << count) - 1 << first


def _high_product(a: Lanes, b: Lanes) -> Lanes:
    return (a.to("i64") * b.to("i64")).word(1)


def _add_with_carry(a: Lanes, b: Lanes, carry: Lanes | None = None) -> tuple[Lanes, Lanes]:
    """Returns the sum and the carry-out. Carries are masks."""
    total = a + b
    return (total, total < a) if carry is None else (total - carry, (total < a) | (carry & (total == -1)))


def _subtract_with_borrow(a: Lanes, b: Lanes, borrow: Lanes | None = None) -> tuple[Lanes, Lanes]:
    return (a - b, a < b) if borrow is None else (a - b + borrow, (a < b) | (borrow & (a == b)))


_ANY = "{i,u}{16,32}"

# Vector instructions


def _low_24(x: Lanes) -> Lanes:
    return x.field(0, 24, signed=x.kind == "i32")


def median(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return a.minimum(b).maximum(a.maximum(b).minimum(c))


def _wide_multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return a.to(c.kind) * b.to(c.kind) + c


def _wide_multiply_add_with_carry(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    product = a.to(c.kind) * b.to(c.kind)
    total = product + c
    if c.kind == "u64":
        return total, total < c
    return total, (product & c | (product ^ c) & ~total) < 0  # The sign of the 65-bit sum.


def _funnel(high: Lanes, low: Lanes, count: Lanes) -> Lanes:
    return (low.steps.join(low, high, kind="u64") >> count).word(0)


def _saturating_add(bits: int, a: Lanes, b: Lanes) -> Lanes:
    return (a.to("i64") + b.to("i64")).saturate(bits, signed=a.kind == "i32").view(a.kind)


def _shift_and_pack(low: int, a: Lanes, b: Lanes, count: Lanes) -> Lanes:
    return pack((a >> count).clamp(low, low + 255), (b >> count).clamp(low, low + 255), bits=8)


def _count_lower_lanes(first_lane: int, mask: Lanes, start: Lanes) -> Lanes:
    below = [(1 << lane) - 1 >> first_lane for lane in range(mask.steps.lanes)]
    return count_ones(mask & mask.steps.per_lane(below)) + start


alu("v_mov_b{16,32,64} v_accvgpr_{read,write,mov}_b32", "T -> T", lambda a: a)
alu("v_cndmask_b{16,32}", "T T mask -> T", lambda a, b, mask: where(mask, b, a))

alu(f"v_add{{,_nc}}_{_ANY} v_add_nc_u64", "T T -> T", operator.add, saturates=True)
alu(f"v_sub{{,_nc}}_{_ANY} v_sub_nc_u64", "T T -> T", operator.sub, saturates=True)
alu("v_subrev_u{16,32} v_subrev_nc_u32", "T T -> T", lambda a, b: b - a, saturates=True)
alu("v_add_co_u32", "T T -> T mask", _add_with_carry)
alu("v_sub_co_u32", "T T -> T mask", _subtract_with_borrow)
alu("v_subrev_co_u32", "T T -> T mask", lambda a, b: _subtract_with_borrow(b, a))
alu("v_{addc_co,add_co_ci}_u32", "T T mask -> T mask", _add_with_carry)
alu("v_{subb_co,sub_co_ci}_u32", "T T mask -> T mask", _subtract_with_borrow)
alu("v_{subbrev_co,subrev_co_ci}_u32", "T T mask -> T mask", lambda a, b, c: _subtract_with_borrow(b, a, c))
alu("v_add3_u32", "T T T -> T", lambda a, b, c: a + b + c)
alu("v_xad_u32", "T T T -> T", lambda a, b, c: (a ^ b) + c)
alu("v_add_lshl_u32", "T T T -> T", lambda a, b, c: a + b << c)
alu("v_lshl_add_u32", "T T T -> T", lambda a, b, c: (a << b) + c)
alu("v_lshl_add_u64", "T u32 T -> T", lambda a, b, c: (a << (b & 7)) + c)
alu("v_sad_u32", "T T T -> T", lambda a, b, c: a.maximum(b) - a.minimum(b) + c)

alu("v_mul_lo_u{16,32} v_mul_u64", "T T -> T", operator.mul)
alu("v_mul_hi_{i,u}32", "T T -> T", _high_product)
alu("v_mul_{i32_i24,u32_u24}", "T T -> T", lambda a, b: _low_24(a) * _low_24(b))
alu("v_mul_hi_{i32_i24,u32_u24}", "T T -> T", lambda a, b: _high_product(_low_24(a), _low_24(b)))
alu("v_mad_{i32_i24,u32_u24}", "T T T -> T", lambda a, b, c: _low_24(a) * _low_24(b) + c)
alu("v_mad{,_legacy}_{i,u}16 v_mad_u32", "T T T -> T", lambda a, b, c: a * b + c, saturates=True)
alu("v_mad_u32_u16", "T T u32 -> u32", lambda a, b, c: a * b + c, saturates=True)
alu("v_mad_i32_i16", "T T i32 -> i32", lambda a, b, c: a * b + c, saturates=True)
alu("v_mad{,_co}_u64_u32", "T T u64 -> u64 mask", _wide_multiply_add_with_carry)
alu("v_mad{,_co}_i64_i32", "T T i64 -> i64 mask", _wide_multiply_add_with_carry)
alu("v_mad_nc_u64_u32", "T T u64 -> u64", _wide_multiply_add)
alu("v_mad_nc_i64_i32", "T T i64 -> i64", _wide_multiply_add)

alu("v_min_{i,u}{16,32,64}", "T T -> T", Lanes.minimum)
alu("v_max_{i,u}{16,32,64}", "T T -> T", Lanes.maximum)
alu(f"v_min3_{_ANY}", "T T T -> T", lambda a, b, c: a.minimum(b).minimum(c))
alu(f"v_max3_{_ANY}", "T T T -> T", lambda a, b, c: a.maximum(b).maximum(c))
alu(f"v_med3_{_ANY}", "T T T -> T", median)
alu("v_minmax_{i,u}32", "T T T -> T", lambda a, b, c: a.minimum(b).maximum(c))
alu("v_maxmin_{i,u}32", "T T T -> T", lambda a, b, c: a.maximum(b).minimum(c))


alu("v_add_min_{i,u}32", "T T T -> T", lambda a, b, c: _saturating_add(32, a, b).minimum(c))
alu("v_add_max_{i,u}32", "T T T -> T", lambda a, b, c: _saturating_add(32, a, b).maximum(c))

alu("v_and_b{16,32}", "T T -> T", operator.and_)
alu("v_or_b{16,32}", "T T -> T", operator.or_)
alu("v_xor_b{16,32}", "T T -> T", operator.xor)
alu("v_not_b{16,32}", "T -> T", operator.invert)
alu("v_xnor_b32", "T T -> T", lambda a, b: ~(a ^ b))
alu("v_or3_b32", "T T T -> T", lambda a, b, c: a | b | c)
alu("v_xor3_b32", "T T T -> T", lambda a, b, c: a ^ b ^ c)
alu("v_and_or_b32", "T T T -> T", lambda a, b, c: a & b | c)
alu("v_lshl_or_b32", "T T T -> T", lambda a, b, c: a << b | c)

alu("v_lshlrev_b{32,64}", "u32 T -> T", lambda count, a: a << count)
alu("v_lshrrev_b{32,64} v_ashrrev_i{32,64}", "u32 T -> T", lambda count, a: a >> count)
alu("v_lshlrev_b16", "u16 T -> T", lambda count, a: a << (count & 15))
alu("v_lshrrev_b16 v_ashrrev_i16", "u16 T -> T", lambda count, a: a >> (count & 15))
alu("v_alignbit_b32", "T T T -> T", lambda a, b, count: _funnel(a, b, count & 31))
alu("v_alignbyte_b32", "T T T -> T", lambda a, b, count: _funnel(a, b, (count & 3) * 8))
alu("v_ashr_pk_i8_i32", "T T u32 -> u16", partial(_shift_and_pack, -128))
alu("v_ashr_pk_u8_i32", "T T u32 -> u16", partial(_shift_and_pack, 0))

alu("v_bfe_{i,u}32", "T u32 u32 -> T", lambda a, first, count: _extract(a, first, count & 31))
alu("v_bfi_b32", "T T T -> T", where)
alu("v_bfm_b32", "T T -> T", _field_mask)
alu("v_bfrev_b32", "T -> T", reverse_bits)
alu("v_perm_b32", "T T T -> T", lambda high, low, selectors: high.call("pick_bytes", low, selectors))
alu("v_bcnt_u32_b32", "T T -> T", lambda a, start: count_ones(a) + start)
alu("v_ffbh_u32 v_clz_i32_u32", "T -> T", leading_zeros)
alu("v_ffbl_b32 v_ctz_i32_b32", "T -> T", trailing_zeros)
alu("v_ffbh_i32 v_cls_i32", "T -> T", _leading_sign_bits)
alu("v_mbcnt_lo_u32_b32", "T T -> T", partial(_count_lower_lanes, 0))
alu("v_mbcnt_hi_u32_b32", "T T -> T", partial(_count_lower_lanes, 32))

packed("v_pk_add_{i,u}16", 2, operator.add, saturates=True)
packed("v_pk_sub_{i,u}16", 2, operator.sub, saturates=True)
packed("v_pk_mul_lo_u16", 2, operator.mul)
packed("v_pk_mad_{i,u}16", 3, lambda a, b, c: a * b + c, saturates=True)
packed("v_pk_min_{i,u}16", 2, Lanes.minimum)
packed("v_pk_max_{i,u}16", 2, Lanes.maximum)
packed("v_pk_min3_{i,u}16", 3, lambda a, b, c: a.minimum(b).minimum(c))
packed("v_pk_max3_{i,u}16", 3, lambda a, b, c: a.maximum(b).maximum(c))
packed("v_pk_add_min_{i,u}16", 3, lambda a, b, c: _saturating_add(16, a, b).minimum(c))
packed("v_pk_add_max_{i,u}16", 3, lambda a, b, c: _saturating_add(16, a, b).maximum(c))
packed("v_pk_lshlrev_b16", 2, lambda count, a: a << (count & 15))
packed("v_pk_lshrrev_b16 v_pk_ashrrev_i16", 2, lambda count, a: a >> (count & 15))


@instruction("v_bitop3_b{16,32} v_bitop2_b32")
def _bit_operation(op: Operands) -> None:
    type = type_in(op.instruction.opcode)
    values = [op.read(index, type) if index < op.count else op.steps.zero for index in (1, 2, 3)]
    op.write(0, type, by_truth_table(op.modifier("bitop3"), values, op.steps.zero), keeps_other_half=True)


@instruction("v_pk_mov_b32")
def _move_pair(op: Operands) -> None:
    op.modifier("op_sel_hi")
    words = [op.bits(1 + slot, "u64" if op.operand(1 + slot)[0] in ("v", "s") else "u32") for slot in (0, 1)]
    halves = (word.to("u64").word(op.selector("op_sel", slot)) for slot, word in enumerate(words))
    op.put(0, op.steps.join(*halves), 2)


@instruction("v_swap_b{16,32}")
def _swap(op: Operands) -> None:
    type = type_in(op.instruction.opcode)
    first, second = op.read(0, type), op.read(1, type)
    op.write(0, type, second)
    op.write(1, type, first)


@instruction("v_dot{2_i32_i16,2_u32_u16,2c_i32_i16} v_dot4{_i32_i8,_u32_u8,c_i32_i8,_i32_iu8}")
@instruction("v_dot8{_i32_i4,_u32_u4,c_i32_i4,_i32_iu4}")
def _dot(op: Operands) -> None:
    _, shape, type, element = op.instruction.opcode.split("_")
    width = int(element.lstrip("iu"))
    signed = [op.selector("neg_lo", slot) if element[:2] == "iu" else element[0] == "i" for slot in (0, 1)]
    a, b = op.read(1, "u32"), op.read(2, "u32")
    total = op.read(0 if shape.endswith("c") else 3, type)
    products = [
        a.field(first, width, bool(signed[0])).view(type) * b.field(first, width, bool(signed[1]))
        for first in range(0, 32, width)
    ]
    if op.modifier("clamp"):
        total = reduce(operator.add, (each.to("i64") for each in (total, *products)))
        op.write(0, type, total.saturate(32, signed=type == "i32").word(0))
    else:
        op.write(0, type, reduce(operator.add, products, total))


# Scalar instructions


def _tested(function: Callable[..., Lanes]) -> Callable[..., tuple[Lanes, Lanes]]:
    """Wraps a scalar operation so that it also sets SCC, to whether its result is non-zero."""

    def semantics(*values: Any) -> tuple[Lanes, Lanes]:
        result = function(*values)
        return result, result != 0

    return semantics


def _signed_add(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    total = a + b
    return total, (a ^ total) & (b ^ total) < 0


def _signed_subtract(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    difference = a - b
    return difference, (a ^ b) & (a ^ difference) < 0


def _shift_and_add(count: int, a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    total = (a.to("u64") << count) + b.to("u64")
    return total.word(0), total.word(1) != 0


def _change_exec(function: Callable[..., Lanes], saves_old: bool, kind: str, op: Operands) -> None:
    old = Lanes(op.steps, EXEC, kind)
    new = function(op.read(1, kind), old)
    op.write(0, kind, old if saves_old else new)
    for at in range(old.width // 32):
        op.translator.write(EXEC + at, new.word(at))
    op.translator.write(state.SCC, new != 0)


_LOGIC: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "{andn2,and_not1}": lambda a, b: a & ~b,
    "{orn2,or_not1}": lambda a, b: a | ~b,
    "{andn1,and_not0}": lambda a, b: ~a & b,
    "{orn1,or_not0}": lambda a, b: ~a | b,
}
for _name, _function in _LOGIC.items():
    if "not0" not in _name:
        alu(f"s_{_name}_b{{32,64}}", "T T -> T scc", _tested(_function))
    for _bits in (32, 64):
        instruction(f"s_{_name}_saveexec_b{_bits}")(partial(_change_exec, _function, True, f"u{_bits}"))
        if "and_not" in _name:
            instruction(f"s_{_name}_wrexec_b{_bits}")(partial(_change_exec, _function, False, f"u{_bits}"))

alu("s_mov_b{32,64}", "T -> T", lambda a: a)
alu("s_movk_i32", "k16 -> T", lambda a: a)
alu("s_cmov_b{32,64}", "scc T old -> T", where)
alu("s_cmovk_i32", "scc k16 old -> T", where)
alu("s_cselect_b{32,64}", "scc T T -> T", where)
alu("s_not_b{32,64}", "T -> T scc", _tested(operator.invert))

alu("s_add{,_co}_u32", "T T -> T scc", _add_with_carry)
alu("s_sub{,_co}_u32", "T T -> T scc", _subtract_with_borrow)
alu("s_{addc,add_co_ci}_u32", "T T scc -> T scc", _add_with_carry)
alu("s_{subb,sub_co_ci}_u32", "T T scc -> T scc", _subtract_with_borrow)
alu("s_add{,_co}_i32", "T T -> T scc", _signed_add)
alu("s_sub{,_co}_i32", "T T -> T scc", _signed_subtract)
alu("s_addk{,_co}_i32", "old k16 -> T scc", _signed_add)
alu("s_add_nc_u64", "T T -> T", operator.add)
alu("s_sub_nc_u64", "T T -> T", operator.sub)
alu("s_mul_{i32,u64}", "T T -> T", operator.mul)
alu("s_mulk_i32", "old k16 -> T", operator.mul)
alu("s_mul_hi_{i,u}32", "T T -> T", _high_product)
alu("s_min_{i,u}32", "T T -> T scc", lambda a, b: (a.minimum(b), a < b))
alu("s_max_{i,u}32", "T T -> T scc", lambda a, b: (a.maximum(b), a >= b))
alu("s_abs_i32", "T -> T scc", _tested(abs))
alu("s_absdiff_i32", "T T -> T scc", _tested(lambda a, b: abs(a - b)))
for _count in (1, 2, 3, 4):
    alu(f"s_lshl{_count}_add_u32", "T T -> T scc", partial(_shift_and_add, _count))

alu("s_lshl_b{32,64}", "T u32 -> T scc", _tested(operator.lshift))
alu("s_lshr_b{32,64} s_ashr_i{32,64}", "T u32 -> T scc", _tested(operator.rshift))
alu("s_bfe_{i,u}{32,64}", "T u32 -> T scc", _tested(lambda a, b: _extract(a, b, b.field(16, 7))))
alu("s_bfm_b32", "u32 u32 -> T", _field_mask)
alu("s_bfm_b64", "u32 u32 -> T", partial(_field_mask, kind="u64"))
alu("s_brev_b{32,64}", "T -> T", reverse_bits)
alu("s_bcnt1_i32_b{32,64}", "T -> u32 scc", _tested(count_ones))
alu("s_bcnt0_i32_b{32,64}", "T -> u32 scc", _tested(lambda a: count_ones(~a)))
alu("s_{ff1,ctz}_i32_b{32,64}", "T -> u32", trailing_zeros)
alu("s_ff0_i32_b{32,64}", "T -> u32", lambda a: trailing_zeros(~a))
alu("s_flbit_i32_b{32,64} s_clz_i32_u{32,64}", "T -> u32", leading_zeros)
alu("s_{flbit,cls}_i32{,_i64}", "T -> u32", _leading_sign_bits)
alu("s_sext_i32_i8", "u32 -> i32", lambda a: a.field(0, 8, signed=True))
alu("s_sext_i32_i16", "u32 -> i32", lambda a: a.field(0, 16, signed=True))
alu("s_bitset1_b{32,64}", "old u32 -> T", lambda old, bit: old | old.steps.constant(1, old.kind) << bit)
alu("s_bitset0_b{32,64}", "old u32 -> T", lambda old, bit: old & ~(old.steps.constant(1, old.kind) << bit))
alu("s_bitcmp1_b{32,64}", "T u32 -> scc", lambda a, bit: a >> bit & 1 == 1)
alu("s_bitcmp0_b{32,64}", "T u32 -> scc", lambda a, bit: a >> bit & 1 == 0)

alu("s_pack_ll_b32_b16", "u32 u32 -> u32", pack)
alu("s_pack_lh_b32_b16", "u32 u32 -> u32", lambda a, b: pack(a, b >> 16))
alu("s_pack_hl_b32_b16", "u32 u32 -> u32", lambda a, b: pack(a >> 16, b))
alu("s_pack_hh_b32_b16", "u32 u32 -> u32", lambda a, b: pack(a >> 16, b >> 16))
