"""LLVM's AMDGPU disassembler, through its C interface."""

import ctypes
import ctypes.util
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path

__all__ = ["LlvmDisassembler"]

_OLDEST_LLVM = 22  # The first to know gfx1250.
_SYSTEM_NAMES = [f"LLVM-{version}" for version in range(_OLDEST_LLVM + 6, _OLDEST_LLVM - 1, -1)] + ["LLVM"]


def _candidates() -> Iterator[str]:
    if (rocm := importlib.util.find_spec("rocm")) is not None:
        for folder in rocm.submodule_search_locations or ():
            yield from map(str, Path(folder).glob("llvm/librocmllvm.so"))
    yield from filter(None, map(ctypes.util.find_library, _SYSTEM_NAMES))


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _candidates():
        try:
            library = ctypes.CDLL(path)
            major = ctypes.c_uint()
            library.LLVMGetVersion(ctypes.byref(major), None, None)
            if major.value < _OLDEST_LLVM:
                continue
            for part in ("TargetInfo", "Target", "TargetMC", "Disassembler"):
                getattr(library, f"LLVMInitializeAMDGPU{part}")()
        except (OSError, AttributeError):
            continue
        return library
    raise ImportError(
        'no AMDGPU disassembler: run pip install ".[gpu]" in the Terrazzo checkout (on x86-64 Linux), '
        f"or install the system's libLLVM, version {_OLDEST_LLVM} or later"
    )


class LlvmDisassembler:
    def __init__(self, chip: str, features: str) -> None:
        create = _library().LLVMCreateDisasmCPUFeatures
        create.restype = ctypes.c_void_p
        arguments = (b"amdgcn-amd-amdhsa", chip.encode(), features.encode(), None, 0, None, None)
        self._context = ctypes.c_void_p(create(*arguments))
        self._decode = _library().LLVMDisasmInstruction
        self._decode.restype = ctypes.c_size_t
        pointer, number = ctypes.c_void_p, ctypes.c_uint64
        self._decode.argtypes = [pointer, ctypes.c_char_p, number, number, pointer, ctypes.c_size_t]
        self._text = ctypes.create_string_buffer(512)

    def decode(self, code: bytes) -> tuple[int, str]:
        """The size and the text of the first instruction; the size is 0 if there is none."""
        size = self._decode(self._context, code, len(code), 0, self._text, len(self._text))
        return size, self._text.value.decode(errors="replace").strip() if size else ""
