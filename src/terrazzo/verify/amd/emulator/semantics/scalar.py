"""Scalar integer instructions. The scalar float ones are listed with their vector forms."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics import bits
from terrazzo.verify.amd.emulator.semantics.table import alu, instruction, pack
from terrazzo.verify.amd.emulator.steps import Lanes, where
from terrazzo.verify.amd.isa.instructions import EXEC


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

alu("s_add{,_co}_u32", "T T -> T scc", bits.add_with_carry)
alu("s_sub{,_co}_u32", "T T -> T scc", bits.subtract_with_borrow)
alu("s_{addc,add_co_ci}_u32", "T T scc -> T scc", bits.add_with_carry)
alu("s_{subb,sub_co_ci}_u32", "T T scc -> T scc", bits.subtract_with_borrow)
alu("s_add{,_co}_i32", "T T -> T scc", _signed_add)
alu("s_sub{,_co}_i32", "T T -> T scc", _signed_subtract)
alu("s_addk{,_co}_i32", "old k16 -> T scc", _signed_add)
alu("s_add_nc_u64", "T T -> T", operator.add)
alu("s_sub_nc_u64", "T T -> T", operator.sub)
alu("s_mul_{i32,u64}", "T T -> T", operator.mul)
alu("s_mulk_i32", "old k16 -> T", operator.mul)
alu("s_mul_hi_{i,u}32", "T T -> T", bits.high_product)
alu("s_min_{i,u}32", "T T -> T scc", lambda a, b: (a.minimum(b), a < b))
alu("s_max_{i,u}32", "T T -> T scc", lambda a, b: (a.maximum(b), a >= b))
alu("s_abs_i32", "T -> T scc", _tested(abs))
alu("s_absdiff_i32", "T T -> T scc", _tested(lambda a, b: abs(a - b)))
for _count in (1, 2, 3, 4):
    alu(f"s_lshl{_count}_add_u32", "T T -> T scc", partial(_shift_and_add, _count))

alu("s_lshl_b{32,64}", "T u32 -> T scc", _tested(operator.lshift))
alu("s_lshr_b{32,64} s_ashr_i{32,64}", "T u32 -> T scc", _tested(operator.rshift))
alu("s_bfe_{i,u}{32,64}", "T u32 -> T scc", _tested(lambda a, b: bits.extract(a, b, b.field(16, 7))))
alu("s_bfm_b32", "u32 u32 -> T", bits.field_mask)
alu("s_bfm_b64", "u32 u32 -> T", partial(bits.field_mask, kind="u64"))
alu("s_brev_b{32,64}", "T -> T", bits.reverse)
alu("s_bcnt1_i32_b{32,64}", "T -> u32 scc", _tested(bits.count_ones))
alu("s_bcnt0_i32_b{32,64}", "T -> u32 scc", _tested(lambda a: bits.count_ones(~a)))
alu("s_{ff1,ctz}_i32_b{32,64}", "T -> u32", bits.trailing_zeros)
alu("s_ff0_i32_b{32,64}", "T -> u32", lambda a: bits.trailing_zeros(~a))
alu("s_flbit_i32_b{32,64} s_clz_i32_u{32,64}", "T -> u32", bits.leading_zeros)
alu("s_{flbit,cls}_i32{,_i64}", "T -> u32", bits.leading_sign_bits)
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
