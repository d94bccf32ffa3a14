"""Branches, waits, barriers and the hardware registers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from terrazzo.verify.amd.emulator.native import interpreter, ordering, state
from terrazzo.verify.amd.emulator.operands import Operands, Translator, is_zero
from terrazzo.verify.amd.emulator.semantics.table import instruction
from terrazzo.verify.amd.isa import chips
from terrazzo.verify.amd.isa.instructions import EXEC, VCC, Constant, Instruction, signed, waits_of
from terrazzo.verify.emulation.steps import Lanes, Unsupported, look_up, where

_BARRIERS = {-1: state.WORKGROUP_BARRIER, -3: state.CLUSTER_BARRIER}
_DEALLOCATE_VGPRS = 3


@instruction("{s,v,ds}_nop s_{clause,delay_alu,setprio,setprio_inc_wg,wakeup,set_vgpr_msb,version}")
@instruction("s_wait_{alu,xcnt,storecnt,expcnt,samplecnt,bvhcnt,event}")
@instruction("s_waitcnt_{depctr,vscnt,expcnt} s_set_inst_prefetch_distance {s_gl1,buffer_gl0,buffer_gl1}_inv")
@instruction("s_icache_inv s_{in,de}cperflevel s_ttracedata{,_imm}")
@instruction("s_dcache_{inv,wb}{,_vol} s_prefetch_{inst,data}{,_pc_rel} s_buffer_prefetch_data")
@instruction("{global,flat}_prefetch_b8 global_{wb,wbinv}")
def _nothing(op: Operands) -> None:
    """A no-op here: timing, caches and prefetches change no value, and the decoder resolves banks."""
    op.unread.clear()


@instruction("buffer_{inv,wbl2,wbinvl1,wbinvl1_vol} global_inv")
def _counted_cache_operation(op: Operands) -> None:
    _nothing(op)
    op.translator.issue(state.VECTOR, op.steps.all, op.steps.zero)


@instruction("s_sendmsg")
def _send_message(op: Operands) -> None:
    if op.chip.generation == 9 or op.instruction.immediate != _DEALLOCATE_VGPRS:
        raise Unsupported("this message is not emulated")


@instruction("s_sleep{,_var} s_monitor_sleep")
def _sleep(op: Operands) -> None:
    op.steps.do(interpreter.give_way)


@instruction("s_endpgm")
def _end(op: Operands) -> None:
    op.steps.do(ordering.end)


@instruction("s_{trap,sethalt,code_end}")
def _trap(op: Operands) -> None:
    op.steps.fail_if(op.steps.all, "trap", "the wave stops here with a trap")


def _branch(condition: Callable[[Translator], Lanes], op: Operands) -> None:
    if op.translator.indexed_slots:
        raise Unsupported("a branch between s_set_gpr_idx_on and s_set_gpr_idx_off is not emulated")
    target, taken = op.instruction.branch_target, condition(op.translator)
    if target is not None and target in op.translator.index_at:
        op.steps.do(interpreter.jump, taken, op.steps.constant(op.translator.index_at[target]))
    else:
        op.steps.fail_if(taken, "wild jump", f"no instruction starts at its target, {target:#x}")


_CONDITIONS: dict[str, Callable[[Translator], Lanes]] = {
    "branch": lambda translator: translator.steps.all,
    "cbranch_scc0": lambda translator: ~translator.steps.scc,
    "cbranch_scc1": lambda translator: translator.steps.scc,
    "cbranch_vccz": lambda translator: is_zero(translator, VCC),
    "cbranch_vccnz": lambda translator: ~is_zero(translator, VCC),
    "cbranch_execz": lambda translator: is_zero(translator, EXEC),
    "cbranch_execnz": lambda translator: ~is_zero(translator, EXEC),
}
for _name, _condition in _CONDITIONS.items():
    instruction(f"s_{_name}")(partial(_branch, _condition))


def _next_address(op: Operands) -> Lanes:
    return op.steps.image + (op.instruction.address + op.instruction.size)


def _indices_by_word(translator: Translator) -> np.ndarray:
    """Maps each code word to the index of the instruction that starts there, or 0, for indirect jumps."""
    addresses = np.array(list(translator.index_at))
    table = np.zeros((addresses.max() - addresses.min()) // 4 + 2, np.uint32)
    table[(addresses - addresses.min()) // 4] = list(translator.index_at.values())
    return table


def _jump_to(op: Operands, address: Lanes) -> None:
    first, last = min(op.translator.index_at), max(op.translator.index_at)
    in_image = address - op.steps.image
    word = ((in_image - first).minimum(last - first + 4) >> 2).word(0)
    index = look_up(op.steps.table(_indices_by_word, op.translator), word)
    op.steps.fail_if(index == 0, "wild jump", "no instruction starts at its target, {:#x}", in_image)
    op.steps.do(interpreter.jump, op.steps.all, index)


@instruction("s_getpc_b64 s_get_pc_i64")
def _get_pc(op: Operands) -> None:
    op.put(0, _next_address(op), 2)


@instruction("s_setpc_b64 s_set_pc_i64")
def _set_pc(op: Operands) -> None:
    _jump_to(op, op.read(0, "u64"))


@instruction("s_add_pc_i64")
def _add_pc(op: Operands) -> None:
    _jump_to(op, _next_address(op) + op.read(0, "i64"))


@instruction("s_swappc_b64 s_swap_pc_i64")
def _call_address(op: Operands) -> None:
    _jump_to(op, op.read(1, "u64"))
    _get_pc(op)


@instruction("s_call_{b,i}64")
def _call(op: Operands) -> None:
    _branch(_CONDITIONS["branch"], op)
    _get_pc(op)


_QUEUES_OF_COUNTER = {
    "vmcnt": (state.VECTOR,),
    "lgkmcnt": (state.LDS, state.SCALAR),
    "loadcnt": (state.VECTOR,),
    "dscnt": (state.LDS,),
    "kmcnt": (state.SCALAR,),
    "asynccnt": (state.ASYNC_LOAD, state.ASYNC_STORE),
    "tensorcnt": (state.TENSOR,),
}


@instruction("s_waitcnt{,_vmcnt,_lgkmcnt} s_wait_{{load,ds,km,async,tensor}cnt,{load,store}cnt_dscnt,idle}")
def _wait(op: Operands) -> None:
    if op.instruction.opcode == "s_waitcnt" and op.chip.generation >= 12:
        raise Unsupported("this chip has a wait instruction for each counter instead")
    op.unread.clear()  # Counts are read from the encoding: LLVM's versions print them differently.
    for counter, count in waits_of(op.instruction):
        outstanding = count & 63  # The chip reads six bits.
        for queue in _QUEUES_OF_COUNTER.get(counter, ()):
            if queue != state.SCALAR or outstanding == 0:  # Scalar loads return in any order.
                op.steps.do(ordering.retire, queue, outstanding)


def _barrier(op: Operands) -> int:
    operand = op.operand(0)
    number = signed(int(operand.value), 16) if isinstance(operand, Constant) else None
    if number not in _BARRIERS:
        raise Unsupported("named barriers are not emulated")
    return _BARRIERS[number]


@instruction("s_barrier")
def _signal_and_wait(op: Operands) -> None:
    op.steps.make(ordering.signal, state.WORKGROUP_BARRIER)
    op.steps.do(ordering.wait_at, state.WORKGROUP_BARRIER)


@instruction("s_barrier_signal{,_isfirst}")
def _signal(op: Operands) -> None:
    is_first = op.steps.make(ordering.signal, _barrier(op))
    if op.instruction.opcode.endswith("isfirst"):
        op.translator.write(state.SCC, is_first)


@instruction("s_barrier_wait")
def _wait_at_barrier(op: Operands) -> None:
    op.steps.do(ordering.wait_at, _barrier(op))


def may_change_float_mode(instruction: Instruction) -> bool:
    if not instruction.opcode.startswith("s_setreg"):
        return instruction.opcode == "s_denorm_mode"
    return bool(instruction.field_mask(chips.MODE_REGISTER) & (0xFF | chips.SATURATES_NARROW_FLOATS))


def set_mode(translator: Translator, value: Lanes, first: int, count: int) -> None:
    steps = translator.steps
    mode = where(steps.constant((1 << count) - 1 << first), value << first, steps.mode)
    message = "the float mode is {:#x}; only rounding to nearest, with f16 and f64 subnormals, is emulated"
    steps.fail_if(mode & chips.FIXED_MODE_BITS != chips.FIXED_MODE, "unsupported", message, mode & 0xFF)
    translator.write(state.MODE, mode)


@instruction("s_setreg{,_imm32}_b32")
def _set_register(op: Operands) -> None:
    register, first, count = op.instruction.hardware_register
    if register == chips.MODE_REGISTER:
        set_mode(op.translator, op.read(1, "u32"), first, count)
    elif register != chips.SCHEDULING_REGISTER or op.chip.generation < 12:
        raise Unsupported("this hardware register is not emulated")


@instruction("s_{round,denorm}_mode")
def _set_float_mode(op: Operands) -> None:
    first = 4 if "denorm" in op.instruction.opcode else 0
    set_mode(op.translator, op.steps.constant(op.instruction.immediate), first, 4)


@instruction("s_setvskip")
def _skip_vectors(op: Operands) -> None:
    set_mode(op.translator, op.read(0, "u32") >> op.read(1, "u32"), chips.VSKIP_BIT, 1)


@instruction("s_getreg_b32")
def _get_register(op: Operands) -> None:
    register, first, count = op.instruction.hardware_register
    if register == chips.MODE_REGISTER:
        value = op.steps.mode
    elif register == chips.CLUSTER_REGISTER and op.chip.has_clusters:
        in_cluster = (op.steps.cluster_size > 1) & 1
        value = in_cluster << 6 | op.steps.rank << 21
    else:
        raise Unsupported("this hardware register is not emulated")
    op.put(0, value.field(first, min(count, 32 - first)))
