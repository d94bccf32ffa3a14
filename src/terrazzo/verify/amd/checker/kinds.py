"""Instruction classes for the hazard rules, as bit flags. They are plain integers, for speed."""

import functools
import re

_bits = (1 << at for at in range(64))
VALU, SALU, SMEM, DS, VMEM, TENSOR = (next(_bits) for _ in range(6))
# Of VALU.
PLAIN, TRANSCENDENTAL, DOUBLE, DOT, MFMA, WMMA, NOP = (next(_bits) for _ in range(7))
DPP, LANE_READ, LANE_WRITE, PERMLANE, COMPARE_EXEC, DIV_FMAS = (next(_bits) for _ in range(6))
# Of VMEM: how it is addressed, and what counts it.
BUFFER, GLOBAL, FLAT, LOAD, STORE, ASYNC, PREFETCH = (next(_bits) for _ in range(7))
# Others.
ACCESSES_LDS, COPIES_TO_LDS, WRITES_LDS, NEEDS_M0, ARRIVES, DEPARTS, MESSAGE = (next(_bits) for _ in range(7))
SETREG, GETREG, SETS_BANKS, DRAINS_XCNT, ACCUMULATES, INDEXED, RETIRES_LAST = (next(_bits) for _ in range(7))

MEMORY = VMEM | DS
ORDINARY = PLAIN | TRANSCENDENTAL | DOUBLE | DOT  # VALU that does something, and is no matrix instruction.

_VMEM = "(t?buffer|global|flat|scratch|cluster|image)_"
_SMEM = r"s_((buffer_|scratch_)?(load|store|atomic)|dcache|mem(real)?time|atc_|get_barrier_state)"

# Each instruction is of the first class here that matches its opcode...
_UNITS = (
    ("v_nop", VALU | NOP),
    ("v_s?mfma", VALU | MFMA),
    ("v_s?wmma", VALU | WMMA),
    ("v_dot", VALU | DOT),
    ("v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_", VALU | TRANSCENDENTAL),
    ("v_.*_f64|v_(mul|min|max)_[iu]64", VALU | DOUBLE),
    ("v_", VALU | PLAIN),
    ("ds_", DS),
    ("tensor_", TENSOR),
    ("buffer_(inv|wbinvl1)", 0),
    ("buffer_gl[01]_inv", VMEM),
    (_VMEM + "prefetch", VMEM | PREFETCH),
    (_VMEM + ".*_async_", VMEM | ASYNC),
    (_VMEM + "(store|wb)", VMEM | STORE),
    (_VMEM, VMEM | LOAD),
    ("s_(buffer_)?prefetch", SMEM | PREFETCH),
    (_SMEM, SMEM),
    ("s_", SALU),
)
# ...and of every class here that does.
_TRAITS = (
    ("v_read(first)?lane", LANE_READ),
    ("v_writelane", LANE_WRITE),
    ("v_permlane", PERMLANE),
    ("v_cmpx", COMPARE_EXEC),
    ("v_div_fmas", DIV_FMAS),
    ("t?buffer_|image_", BUFFER),
    ("(global|flat|scratch|cluster)_", GLOBAL),
    ("flat_", FLAT),
    (r"ds_(?!b?permute|swizzle|nop)|\w+_(load_lds_|to_lds|from_lds)", ACCESSES_LDS),
    (r"\w+_load_(lds_|async_to_lds|to_lds)", COPIES_TO_LDS),
    (r"ds_(?!read|load|b?permute|swizzle|nop|bvh|param|direct|atomic_(async_)?barrier)", WRITES_LDS),
    (r"[sv]_movrel|s_sendmsg(halt)?$|s_ttracedata$|ds_\w+_addtid|\w+_load_lds_|cluster_", NEEDS_M0),
    ("s_barrier(_signal.*)?$", ARRIVES),
    ("s_barrier(_wait)?$", DEPARTS),
    ("s_sendmsg_rtn|s_barrier_signal_isfirst", MESSAGE),
    ("s_setreg", SETREG),
    ("s_getreg", GETREG),
    ("s_set_vgpr_msb", SETS_BANKS),
    ("s_(c?branch|call|s(et|wap)_?pc|add_pc|[gs]etreg|sendmsg|barrier_|trap|set_vgpr_msb)", DRAINS_XCNT),
    (
        r"v_(pk_)?f?mac_|v_dot\d(ac)?c_|v_s(mf|wm)mac|v_swap|v_permlane\d+_swap|(s_|s_buffer_|buffer_)atomic",
        ACCUMULATES,
    ),
    ("s_(addk|mulk|cmov|bitset|fmac)", ACCUMULATES),
    ("[sv]_(mov|swap)rel", INDEXED),
    (r"v_s?wmma_(scale\d*_)?[fi]32_(?!16x16x4_)", RETIRES_LAST),  # XDL, with 8 result registers or more.
)


@functools.cache
def kind_of(opcode: str) -> int:
    unit = next((kind for pattern, kind in _UNITS if re.match(pattern, opcode)), 0)
    return unit | sum({kind for pattern, kind in _TRAITS if re.match(pattern, opcode)})
