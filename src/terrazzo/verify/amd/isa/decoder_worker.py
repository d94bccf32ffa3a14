"""Runs LLVM's disassembler, helped where its versions differ. A script: it imports nothing of Terrazzo.

LLVM crashes on some words that are no instructions, so each request is decoded in a child of this process,
and a new child goes on past such a word. The arguments are the libraries to try. A request is a line
"chip generation wave-size bytes" and that many bytes; the reply is a line "size text" for each instruction.
"""

import contextlib
import ctypes
import ctypes.util
import functools
import itertools
import mmap
import os
import resource
import sys
from collections.abc import Callable, Iterator

OLDEST_LLVM = 22  # The first to know gfx1250.
_LONGEST = 20

_TENSOR_OPCODES = {0xD0310000: "tensor_load_to_lds", 0xD0314000: "tensor_store_from_lds"}
_TENSOR_OPCODE_MASK = 0xFC3FC000
_TENSOR_GROUP_WIDTHS = (4, 8, 4, 4)
_SCOPES = ("", " scope:SCOPE_SE", " scope:SCOPE_DEV", " scope:SCOPE_SYS")
_FIRST_TTMP_FIELD, _NULL_FIELD = 0x6C, 0x7C

# The second word of these encodings (VOP3, VOP3P) has three 9-bit sources. Newer assemblers fill the unused
# ones with the constant 0, older ones with s0 or v0, and each disassembler takes only its own filling.
_THREE_SOURCE_ENCODINGS = {9: range(0xD0, 0xD4), **dict.fromkeys((11, 12), (0xCC, *range(0xD4, 0xD8)))}
_FILLINGS = (0x000, 0x080, 0x100)
_SCALE_PREFIXES = (0xCC35, 0xCC3A)

# LLVM takes v_wmma_f32_32x16x128_f4 only with a bit set that means nothing to it. AMD's assembler clears it.
_WMMA_F4, _WMMA_F4_SPARE_BIT = 0xCC88, 1 << 14


_Decode = Callable[[bytes], tuple[int, str]]


def _load(paths: list[str]) -> ctypes.CDLL | None:
    system_names = (*(f"LLVM-{version}" for version in range(OLDEST_LLVM + 6, OLDEST_LLVM - 1, -1)), "LLVM")
    for path in filter(None, itertools.chain(paths, map(ctypes.util.find_library, system_names))):
        with contextlib.suppress(OSError, AttributeError):
            library, version = ctypes.CDLL(path), [ctypes.c_uint() for _ in range(3)]
            library.LLVMGetVersion(*map(ctypes.byref, version))
            if version[0].value >= OLDEST_LLVM:
                for part in ("TargetInfo", "Target", "TargetMC", "Disassembler"):
                    getattr(library, f"LLVMInitializeAMDGPU{part}")()
                return library
    return None


@functools.cache
def _disassembler(library: ctypes.CDLL, chip: str, generation: int, wave_size: int) -> _Decode:
    """A function that gives the size and the text of the first instruction, or a size of 0."""
    features = f"+wavefrontsize{wave_size},+real-true16" if generation > 9 else ""
    create, decode = library.LLVMCreateDisasmCPUFeatures, library.LLVMDisasmInstruction
    pointer, number = ctypes.c_void_p, ctypes.c_uint64
    create.restype, decode.restype = pointer, ctypes.c_size_t
    decode.argtypes = [pointer, ctypes.c_char_p, number, number, pointer, ctypes.c_size_t]
    context = create(b"amdgcn-amd-amdhsa", chip.encode(), features.encode(), None, 0, None, None)
    text = ctypes.create_string_buffer(512)

    def first_of(code: bytes) -> tuple[int, str]:
        size = decode(context, code, len(code), 0, text, len(text))
        return size, " ".join(text.value.decode(errors="replace").split()) if size else ""

    return first_of


def _decode_one(llvm: _Decode, chip: str, generation: int, code: bytes) -> tuple[int, str]:
    first, least = int.from_bytes(code[:4], "little"), 4
    if chip == "gfx1250":
        if first & _TENSOR_OPCODE_MASK in _TENSOR_OPCODES:
            return _decode_tensor_dma(_TENSOR_OPCODES[first & _TENSOR_OPCODE_MASK], code)
        least, matrix = (16, 8) if first >> 16 in _SCALE_PREFIXES else (4, 0)
        if (word := int.from_bytes(code[matrix : matrix + 4], "little")) >> 16 == _WMMA_F4:
            code = code[:matrix] + (word | _WMMA_F4_SPARE_BIT).to_bytes(4, "little") + code[matrix + 4 :]
    size, text = llvm(code)
    if size >= least:
        return size, text
    if first >> 24 in _THREE_SOURCE_ENCODINGS[generation] and len(code) >= 8:
        for refilled in _refillings(int.from_bytes(code[4:8], "little")):
            size, text = llvm(code[:4] + refilled.to_bytes(4, "little") + code[8:])
            if size >= least:
                return size, text
    return 0, ""


def _refillings(sources: int) -> Iterator[int]:
    """Yields the encoding with each filler in its last source, then its last two, then all three."""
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
        file, first = ("s", field) if field < _FIRST_TTMP_FIELD else ("ttmp", field - _FIRST_TTMP_FIELD)
        if field != _NULL_FIELD:
            groups.append(f"{file}[{first}:{first + width - 1}]")
    hint, scope = code[6] >> 4 & 7, _SCOPES[code[6] >> 2 & 3]
    return 12, f"{opcode} {', '.join(groups)}{f' th:{hint}' if hint else ''}{scope}"


def _reply(decode: _Decode, code: bytes) -> None:
    reached = ctypes.c_size_t.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_size_t)))  # Children share it.
    while reached.value < len(code):
        if os.fork() == 0:
            try:
                while (at := reached.value) < len(code):
                    size, text = decode(code[at : at + _LONGEST])
                    os.write(1, f"{size or 4} {text}\n".encode())
                    reached.value = at + (size or 4)
            finally:
                os._exit(0)
        os.wait()
        if reached.value < len(code):
            os.write(1, b"4 \n")
            reached.value += 4


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if (library := _load(sys.argv[1:])) is None:
        return
    os.write(1, b"ready\n")
    for line in sys.stdin.buffer:
        chip, *numbers = line.decode().split()
        generation, wave_size, size = map(int, numbers)
        llvm = _disassembler(library, chip, generation, wave_size)
        _reply(functools.partial(_decode_one, llvm, chip, generation), sys.stdin.buffer.read(size))


if __name__ == "__main__":
    _serve()
