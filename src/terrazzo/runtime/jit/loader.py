"""Gets machine code for an LLVM module, and links it into this process for good."""

import os
import threading
from collections.abc import Sequence
from functools import cache as remembered
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from terrazzo.host import cache
from terrazzo.host.runtime import immortal
from terrazzo.lang.errors import CompileError
from terrazzo.runtime.jit import printing
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.codegen import Machine

TOOLCHAIN = (llvmlite.__version__, llvm.llvm_version_info)

_lock = threading.RLock()
_libraries: dict[str, Any] = {}

# A fork must not catch LLVM halfway through linking.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@remembered
def _jit() -> Any:
    printing.install()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink maps each object as one block. RuntimeDyld, the default, maps each section apart, and aborts the
    # process when code and constants land over 2 GiB from each other.
    return immortal(llvm.create_lljit_compiler(use_jit_link=True))  # it names a missing symbol on stderr


def load(key: str, symbols: Sequence[str], code: bytes | None = None) -> list[int] | None:
    """Return the symbols' addresses, or None if the object is neither loaded, given nor cached."""
    with _lock:
        if key not in _libraries:
            code = code or cache.read("objects", key)
            if code is None:
                return None
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for symbol in symbols:
                builder.export_symbol(symbol)
            try:
                _libraries[key] = immortal(builder.link(_jit(), os.urandom(8).hex()))
            except RuntimeError as error:
                raise CompileError(f"the compiled code needs a symbol that does not exist: {error}") from None
        return [_libraries[key][symbol] for symbol in symbols]


def build(text: str, machine: Machine, symbols: Sequence[str]) -> tuple[str, list[int]]:
    """Compile and load an LLVM module. Return its object's key in the cache, and the symbols' addresses."""
    key = cache.key_of(text, machine, TOOLCHAIN, codegen.options_key())
    addresses = load(key, symbols)
    if addresses is None:
        code = codegen.generate(text, machine)
        addresses = load(key, symbols, code)
        cache.write("objects", key, code)
    assert addresses is not None
    return key, addresses
