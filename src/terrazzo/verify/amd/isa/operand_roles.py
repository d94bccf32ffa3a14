"""Which of an instruction's operands are destinations. The assembly syntax puts them first."""

import functools
import re

from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["destination_count"]

# The first pattern that matches the opcode gives the count; with none, it is 1.
_DESTINATIONS = (
    (r"v_(add|sub|subrev)c?_co_|v_(addc|subb|subbrev)_|v_div_scale|v_mad_(co_)?[iu]64_[iu]32", 2),
    (r"v_swap|v_permlane\d+_swap", 2),
    (r"s_(cmp|bitcmp|set|c?branch|wait|nop|sleep|endpgm|barrier|sendmsg(halt)?$|clause|delay|trap|rfe)", 0),
    (r"s_(add_pc|prefetch|buffer_prefetch|[id]cache|(buffer_|scratch_)?store|round_mode|denorm_mode)", 0),
    (r"s_(ttrace|(in|de)cperflevel|alloc_vgpr|wakeup|monitor_sleep|atc_probe|version|code_end)", 0),
    (r"ds_.*(read|load|rtn|permute|swizzle|append|consume)", 1),
    (r"ds_|tensor_|\w+_(store|prefetch)_|\w+_load_(lds|async_to_lds)_", 0),
)
_RETURNS = ("glc", "sc0")


@functools.cache
def _by_opcode(opcode: str) -> int:
    return next((count for pattern, count in _DESTINATIONS if re.match(pattern, opcode)), 1)


def destination_count(instruction: Instruction) -> int:
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if "lds" in modifiers:
        return 0
    if "_atomic_" in opcode and not opcode.startswith("ds_"):
        return int(any(flag in modifiers for flag in _RETURNS) or "RETURN" in str(modifiers.get("th")))
    if opcode.startswith("v_cmpx"):
        return len(instruction.operands) - 2  # From gfx10 on, it names no destination.
    return min(_by_opcode(opcode), len(instruction.operands))
