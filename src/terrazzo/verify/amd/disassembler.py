"""Turns machine code into `Instruction`s. LLVM decodes it, helped where its versions differ."""

import functools
import struct
import threading
from collections.abc import Iterator

from terrazzo.verify.amd.banks import resolve_banks
from terrazzo.verify.amd.chips import CHIPS, Chip, chip_named
from terrazzo.verify.amd.code_object import Kernel
from terrazzo.verify.amd.instructions import TTMP, UNDECODED, Instruction
from terrazzo.verify.amd.llvm_library import LlvmDisassembler
from terrazzo.verify.amd.syntax import parse_instruction

__all__ = ["decode", "disassemble"]

_LONGEST = 20
_lock = threading.Lock()

_TENSOR_OPCODES = {0xD0310000: "tensor_load_to_lds", 0xD0314000: "tensor_store_from_lds"}
_TENSOR_OPCODE_MASK = 0xFC3FC000
_TENSOR_GROUP_WIDTHS = (4, 8, 4, 4)
_SCOPES = ("", " scope:SCOPE_SE", " scope:SCOPE_DEV", " scope:SCOPE_SYS")
_NULL_FIELD = 0x7C

# The second word of these encodings (VOP3, VOP3P) has three 9-bit sources. Newer assemblers fill the unused
# ones with the constant 0, older ones with s0 or v0, and each disassembler takes only its own filling.
_THREE_SOURCE_ENCODINGS = {9: range(0xD0, 0xD4), 12: (0xCC, *range(0xD4, 0xD8))}
_FILLINGS = (0x000, 0x080, 0x100)
_SCALE_PREFIXES = (0xCC35, 0xCC3A)

# LLVM takes v_wmma_f32_32x16x128_f4 only with a bit set that means nothing to it. AMD's assembler clears it.
_WMMA_F4, _WMMA_F4_SPARE_BIT = 0xCC88, 1 << 14


def disassemble(kernel: Kernel) -> list[Instruction]:
    return decode(kernel.code, kernel.chip, kernel.address, kernel.descriptor.wave_size)


def decode(code: bytes, chip: str, address: int = 0, wave_size: int | None = None) -> list[Instruction]:
    """Every instruction of `code`, in order. A word that starts none has the opcode UNDECODED."""
    facts = chip_named(chip)
    llvm = _llvm(chip, wave_size or next(iter(facts.vgpr_granules)))
    instructions, at = [], 0
    with _lock:
        while at + 4 <= len(code):
            window = code[at : at + _LONGEST]
            size, text = _decode_one(llvm, facts, window)
            found = _parsed(text, window[: size or 4])
            if found.halves:
                found = found._replace(halves=tuple(h._replace(address=address + at) for h in found.halves))
            instructions.append(Instruction(address + at, *found[1:]))
            at += found.size
    return resolve_banks(instructions) if facts.has_vgpr_banks else instructions


@functools.cache
def _llvm(chip: str, wave_size: int) -> LlvmDisassembler:
    features = f"+wavefrontsize{wave_size},+real-true16" if CHIPS[chip].generation == 12 else ""
    return LlvmDisassembler(chip, features)


@functools.lru_cache(maxsize=1 << 17)
def _parsed(text: str, code: bytes) -> Instruction:
    words = struct.unpack(f"<{len(code) // 4}I", code)
    try:
        if text:
            return parse_instruction(text, words)
    except ValueError:
        pass
    return Instruction(
        0, words, f"{UNDECODED} {', '.join(f'{w:#010x}' for w in words)}", UNDECODED, "", (), {}
    )


def _decode_one(llvm: LlvmDisassembler, chip: Chip, code: bytes) -> tuple[int, str]:
    first = int.from_bytes(code[:4], "little")
    if chip.has_tensor_dma and first & _TENSOR_OPCODE_MASK in _TENSOR_OPCODES:
        return _decode_tensor_dma(_TENSOR_OPCODES[first & _TENSOR_OPCODE_MASK], code)
    least = 16 if chip.has_tensor_dma and first >> 16 in _SCALE_PREFIXES else 4
    matrix = 8 if least == 16 else 0
    if (
        chip.has_tensor_dma
        and (word := int.from_bytes(code[matrix : matrix + 4], "little")) >> 16 == _WMMA_F4
    ):
        code = code[:matrix] + (word | _WMMA_F4_SPARE_BIT).to_bytes(4, "little") + code[matrix + 4 :]
    size, text = llvm.decode(code)
    if size >= least:
        return size, text
    if first >> 24 in _THREE_SOURCE_ENCODINGS[chip.generation] and len(code) >= 8:
        for refilled in _refillings(int.from_bytes(code[4:8], "little")):
            size, text = llvm.decode(code[:4] + refilled.to_bytes(4, "little") + code[8:])
            if size >= least:
                return size, text
    return 0, ""


def _refillings(sources: int) -> Iterator[int]:
    """The word with its last source filled in each way, then its last two, then all three."""
    for used in (2, 1, 0):
        if sources >> 9 * used & 0x1FF not in _FILLINGS:
            return
        shifts = range(9 * used, 27, 9)
        kept = sources & ~sum(0x1FF << shift for shift in shifts)
        yield from (kept | sum(filling << shift for shift in shifts) for filling in _FILLINGS)


def _decode_tensor_dma(opcode: str, code: bytes) -> tuple[int, str]:
    fields = code[8:12]
    if len(fields) < 4 or max(fields) > _NULL_FIELD or _NULL_FIELD in fields[:2]:
        return 0, ""
    groups = []
    for field, width in zip(fields, _TENSOR_GROUP_WIDTHS, strict=True):
        file, first = ("s", field) if field < TTMP else ("ttmp", field - TTMP)
        if field != _NULL_FIELD:
            groups.append(f"{file}[{first}:{first + width - 1}]")
    hint, scope = code[6] >> 4 & 7, _SCOPES[code[6] >> 2 & 3]
    return 12, f"{opcode} {', '.join(groups)}{f' th:{hint}' if hint else ''}{scope}"
