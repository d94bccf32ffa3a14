"""Turns machine code into `Instruction`s. LLVM decodes it, in a process of its own."""

import atexit
import contextlib
import functools
import importlib.util
import os
import struct
import subprocess
import sys
from pathlib import Path

from terrazzo.verify.amd.isa import decoder_worker
from terrazzo.verify.amd.isa.banks import resolve_banks
from terrazzo.verify.amd.isa.chips import Chip, chip_named
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.instructions import UNDECODED, Instruction
from terrazzo.verify.amd.isa.syntax import parse_instruction

__all__ = ["decode", "disassemble"]

MAX_CODE_BYTES = 16 << 20

_idle: list["subprocess.Popen[bytes]"] = []  # Workers that nobody is using.


def disassemble(kernel: Kernel) -> list[Instruction]:
    return decode(kernel.code, kernel.chip, kernel.address, kernel.descriptor.wave_size)


def decode(code: bytes, chip: str, address: int = 0, wave_size: int | None = None) -> list[Instruction]:
    """Every instruction of `code`, in order. A word that starts none has the opcode UNDECODED."""
    facts = chip_named(chip)
    if wave_size is not None and wave_size not in facts.vgpr_granules:
        raise ValueError(f"wave_size is {wave_size}, but {chip} has {list(facts.vgpr_granules)}")
    if len(code) > MAX_CODE_BYTES:
        raise ValueError(f"the code at {address:#x} has {len(code)} bytes; the limit is {MAX_CODE_BYTES}")
    instructions, at = [], 0
    for size, text in _texts(code[: len(code) // 4 * 4], facts, wave_size or next(iter(facts.vgpr_granules))):
        found = _parsed(text, code[at : at + size])
        if found.halves:
            found = found._replace(halves=tuple(half._replace(address=address + at) for half in found.halves))
        instructions.append(Instruction(address + at, *found[1:]))
        at += size
    return resolve_banks(instructions) if facts.has_vgpr_banks else instructions


@functools.lru_cache(maxsize=1 << 17)
def _parsed(text: bytes, code: bytes) -> Instruction:
    words = struct.unpack(f"<{len(code) // 4}I", code)
    with contextlib.suppress(ValueError):
        if text.strip():
            return parse_instruction(text.decode().strip(), words)
    listed = ", ".join(f"{word:#010x}" for word in words)
    return Instruction(0, words, f"{UNDECODED} {listed}", UNDECODED, "", (), {})


def _texts(code: bytes, chip: Chip, wave_size: int) -> list[tuple[int, bytes]]:
    worker, texts, left = _take_worker(), [], len(code)
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(f"{chip.name} {chip.generation} {wave_size} {len(code)}\n".encode() + code)
        worker.stdin.flush()
        while left:
            size, _, text = worker.stdout.readline().partition(b" ")
            if not size:
                raise OSError(f"the disassembler's process ended with status {worker.wait()}")
            texts.append((int(size), text))
            left -= int(size)
    except BaseException:  # An interrupt leaves a reply in the pipe.
        _stop(worker)
        raise
    _idle.append(worker)
    return texts


def _take_worker() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(LookupError):
        while (worker := _idle.pop()).poll() is not None:
            _stop(worker)
        return worker
    rocm = importlib.util.find_spec("rocm")
    folders = (rocm.submodule_search_locations or ()) if rocm else ()
    libraries = [path for folder in folders for path in Path(folder).glob("llvm/librocmllvm.so")]
    worker = subprocess.Popen(
        [sys.executable, "-I", "-S", decoder_worker.__file__, *libraries],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the parent to handle.
    )
    assert worker.stdout
    if not worker.stdout.readline():
        _stop(worker)
        raise ImportError(
            'no AMDGPU disassembler: run pip install ".[gpu]" in the Terrazzo checkout (on x86-64 Linux), '
            f"or install the system's libLLVM, version {decoder_worker.OLDEST_LLVM} or later"
        )
    return worker


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), worker:
        worker.kill()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


def _forget_after_fork() -> None:
    """Closes a forked child's pipes to the workers, which would otherwise never see their input end."""
    while _idle:
        with _idle.pop() as worker:
            worker.returncode = 0  # Not our child to wait for.


os.register_at_fork(after_in_child=_forget_after_fork)
