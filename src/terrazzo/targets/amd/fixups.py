"""What LLVM 22 leaves out of its assembly for a chip that is newer than it."""

import re

_REPLAY_MODE = "\ts_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1\n"
_FIRST_ACCESS = "\ts_mov_b64 s[64:65], 0\n\tv_nop\n\tglobal_prefetch_b8 v0, s[64:65] scope:SCOPE_SE\n"


def fix_assembly(assembly: str, chip: str) -> str:
    if chip != "gfx1250":
        return assembly
    return re.sub(
        rf"(?m)^(\w+:\n)(?:{re.escape(_REPLAY_MODE)})?",
        rf"\1{_REPLAY_MODE}{_FIRST_ACCESS}",
        assembly,
        count=1,
    )
