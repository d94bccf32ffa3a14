"""What it takes to make LLVM 22's output right for each chip."""

import re
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from terrazzo.lang.core.errors import CompileError
from terrazzo.targets.amd.hazards import (
    limit_tensor_copies,
    separate_across_branches,
    separate_from_mode_writes,
    separate_from_transcendentals,
    separate_from_wmma,
    separate_unlike_mfmas,
    wait_around_vcc_hi,
)


class Fixups(NamedTuple):
    features: tuple[str, ...] = ()  # LLVM's
    of_assembly: tuple[Callable[[str], str], ...] = ()
    of_code: tuple[Callable[[bytes, str], bytes], ...] = ()  # they get the assembly too


_REPLAY_MODE = "\ts_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1\n"
# The hardware fills no register as high as s64, and the no-op lets the write land before the access.
_FIRST_ACCESS = "\ts_mov_b64 s[64:65], 0\n\tv_nop\n\tglobal_prefetch_b8 v0, s[64:65] scope:SCOPE_SE\n"
_LEAST_SCALAR_REGISTERS = {".amdhsa_next_free_sgpr": 66, ".sgpr_count:": 68}  # the second includes VCC

# The opcodes of both halves of v_wmma_scale or v_wmma_scale16, and two encodings of a source.
_SCALED_WMMA = re.compile(rb"(?=..[\x35\x3a]\xcc......[\x33\x88]\xcc)", re.DOTALL)
_V0, _ZERO = 0x100, 0x80
_FLAGS_OFFSET, _XNACK_BITS = 48, 0x300


def add_entry_prologue(assembly: str) -> str:
    """A wave's first vector memory access must stand outside any clause (LLVM PRs 208467 and 210874)."""
    entry = rf"(?m)^(\w+:\n)(?:{re.escape(_REPLAY_MODE)})?"
    assembly = re.sub(entry, rf"\1{_REPLAY_MODE}{_FIRST_ACCESS}", assembly, count=1)

    def raised(count: re.Match[str]) -> str:
        return f"{count[1]} {max(int(count[2]), _LEAST_SCALAR_REGISTERS[count[1]])}"

    return re.sub(rf"({'|'.join(map(re.escape, _LEAST_SCALAR_REGISTERS))}) +(\d+)", raised, assembly)


def encode_scaled_wmma(code: bytes, assembly: str) -> bytes:
    """Its unused source is now the constant 0 (LLVM PR 178404), for which the assembler has no syntax."""
    expected, fixed, found = assembly.count("\tv_wmma_scale"), bytearray(code), 0
    for match in _SCALED_WMMA.finditer(code) if expected else ():
        (sources,) = struct.unpack_from("<I", code, match.start() + 4)
        if match.start() % 4 == 0 and sources >> 18 & 0x1FF == _V0:
            struct.pack_into("<I", fixed, match.start() + 4, sources ^ (_V0 ^ _ZERO) << 18)
            found += 1
    if found != expected:
        raise CompileError(f"the assembler made {found} scaled WMMAs of the known form out of {expected}")
    return bytes(fixed)


def drop_xnack_mode(code: bytes, assembly: str) -> bytes:
    """XNACK is always on, so the ELF flags no longer name a mode for it (LLVM PR 204523)."""
    fixed = bytearray(code)
    (flags,) = struct.unpack_from("<I", code, _FLAGS_OFFSET)
    struct.pack_into("<I", fixed, _FLAGS_OFFSET, flags & ~_XNACK_BITS)
    return bytes(fixed)


FIXUPS = {
    "gfx942": Fixups(of_assembly=(separate_unlike_mfmas, partial(separate_across_branches, chip="gfx942"))),
    "gfx950": Fixups(of_assembly=(separate_unlike_mfmas, partial(separate_across_branches, chip="gfx950"))),
    "gfx1201": Fixups(of_assembly=(wait_around_vcc_hi,)),
    "gfx1250": Fixups(
        # These read the wrong half of an inline constant as LLVM 22 writes them (LLVM PRs 183487 and 209861).
        features=("-fma-mix-bf16-insts", "-bf16-pk-insts", "-bf16-trans-insts"),
        of_assembly=(
            add_entry_prologue,
            separate_from_mode_writes,
            separate_from_wmma,
            separate_from_transcendentals,
            limit_tensor_copies,
        ),
        of_code=(encode_scaled_wmma, drop_xnack_mode),
    ),
}
