"""LLVM IR to machine code. LLVM aborts on some errors, so it runs in a process of its own."""

import atexit
import marshal
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import llvmlite

from terrazzo.lang.errors import CompileError

_SCRIPT = Path(__file__).with_name("codegen_worker.py")


@dataclass(frozen=True)
class Machine:
    """What LLVM generates code for."""

    triple: str
    cpu: str
    features: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")


class _Worker:
    def __init__(self) -> None:
        self.errors = tempfile.TemporaryFile() if _has_temporary_folder() else None  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_SCRIPT), str(Path(llvmlite.__file__).parents[1])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,  # a forked child must have nothing of ours to flush
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    def ask(self, request: tuple[str, ...]) -> bytes | str:
        assert self.process.stdin and self.process.stdout
        try:
            with open(self.process.stdin.fileno(), "wb", closefd=False) as pipe:
                marshal.dump(request, pipe)
            with open(self.process.stdout.fileno(), "rb", closefd=False) as pipe:
                reply: bytes | str = marshal.load(pipe)
        except (EOFError, OSError):
            self.process.wait()
            if self.errors is None:
                return "it stopped"
            self.errors.seek(0)
            return self.errors.read(2000).decode(errors="replace")
        return reply

    def close(self) -> None:
        """Lets go of the pipes; the process ends when no one holds them."""
        for stream in (self.process.stdin, self.process.stdout, self.errors):
            if stream is not None:
                stream.close()


def _has_temporary_folder() -> bool:
    with suppress(OSError):
        return bool(tempfile.gettempdir())
    return False


_lock = threading.RLock()
_worker: _Worker | None = None
compilations = 0


def start() -> _Worker:
    """Call this early: the worker loads LLVM while the caller traces."""
    global _worker
    with _lock:
        if _worker is not None and _worker.process.poll() is not None:
            _stop()
        _worker = _worker or _Worker()
        return _worker


@atexit.register
def _stop() -> None:
    global _worker
    if _worker is not None:
        _worker.process.kill()
        _worker.process.wait()
        _worker.close()
        _worker = None


def _forget_after_fork() -> None:
    global _lock, _worker
    if _worker is not None:
        _worker.close()
        _worker.process.returncode = 0  # not our child to wait for
    _lock, _worker = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_after_fork)


def options_key() -> bytes:
    """Changes whenever the way in which LLVM is run does."""
    return _SCRIPT.read_bytes()


def generate(text: str, machine: Machine, output: Literal["object", "assembly"] = "object") -> bytes:
    global compilations
    features = ",".join(f"+{feature}" for feature in machine.features)
    with _lock:
        try:
            reply = start().ask((text, machine.triple, machine.cpu, features, output))
        except BaseException:  # an interrupt leaves a reply in the pipe
            _stop()
            raise
        compilations += 1
    if isinstance(reply, str):
        raise CompileError(f"LLVM could not compile this for {machine.triple}: {reply.strip()}")
    return reply
