"""Decodes and prints the wait instructions, `s_waitcnt` and `s_wait_*`."""

from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["wait_text", "waits_of"]

# Counter: its first bit and its count of bits. All ones means no wait.
_ALU_FIELDS = {"sa_sdst": (0, 1), "va_vcc": (1, 1), "vm_vsrc": (2, 3), "va_sdst": (9, 3), "va_vdst": (12, 4)}
_OWN_INSTRUCTIONS = ("loadcnt", "storecnt", "dscnt", "kmcnt", "xcnt", "asynccnt", "tensorcnt")
_FIELDS = {
    "s_wait_alu": _ALU_FIELDS,
    "s_wait_loadcnt_dscnt": {"loadcnt": (8, 6), "dscnt": (0, 6)},
    "s_wait_storecnt_dscnt": {"storecnt": (8, 6), "dscnt": (0, 6)},
    **{f"s_wait_{counter}": {counter: (0, 16)} for counter in _OWN_INSTRUCTIONS},
}
_EVERYTHING = tuple((counter, 0) for counter in (*_OWN_INSTRUCTIONS, *_ALU_FIELDS))


def waits_of(instruction: Instruction) -> tuple[tuple[str, int], ...]:
    """The counters that an instruction waits on, each with the operations that it leaves in flight."""
    if not instruction.opcode.startswith("s_wait"):
        return ()
    bits = instruction.immediate
    if instruction.opcode == "s_wait_idle":
        return _EVERYTHING
    if instruction.opcode == "s_waitcnt":
        counts = (("vmcnt", bits & 15 | bits >> 14 << 4, 63), ("lgkmcnt", bits >> 8 & 15, 15))
        return tuple((counter, count) for counter, count, most in counts if count < most)
    return tuple(
        (counter, count)
        for counter, (first, width) in _FIELDS.get(instruction.opcode, {}).items()
        if (count := bits >> first & (1 << width) - 1) < (1 << width) - 1
    )


def wait_text(counter: str, count: int) -> str:
    if counter in _ALU_FIELDS:
        return f"s_wait_alu depctr_{counter}({count})"
    return f"s_wait_{counter} {count}" if counter in _OWN_INSTRUCTIONS else f"s_waitcnt {counter}({count})"
