"""LLVM IR to machine code. LLVM aborts on some errors, so it runs in a process of its own."""

import atexit
import marshal
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import llvmlite

from terrazzo.lang.errors import CompileError
from terrazzo.targets.backend import Backend

_SCRIPT = Path(__file__).with_name("codegen_worker.py")
_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)
_SHOWN_BYTES = 2000
_DEFAULT_SECONDS = 120


@dataclass(frozen=True)
class Machine:
    """An LLVM target machine: its triple, its processor and its features."""

    triple: str
    cpu: str
    features: tuple[str, ...] = ()  # one that starts with "-" is turned off

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")


class _Worker:
    def __init__(self) -> None:
        import subprocess  # these are slow to import, and a warm cache needs no worker
        import tempfile

        self.errors = None
        with suppress(FileNotFoundError):  # there is no usable temporary folder
            self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_SCRIPT), str(Path(llvmlite.__file__).parents[1])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,  # a forked child must have nothing of ours to flush
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    def ask(self, request: tuple[int | str, ...]) -> bytes | str:
        """Send a request, and return the code as bytes or the error as a string."""
        assert self.process.stdin and self.process.stdout
        earlier_output = os.fstat(self.errors.fileno()).st_size if self.errors else 0
        try:
            unsent = memoryview(marshal.dumps(request))
            while unsent:
                unsent = unsent[os.write(self.process.stdin.fileno(), unsent) :]
            with open(self.process.stdout.fileno(), "rb", closefd=False) as pipe:
                reply: bytes | str = marshal.load(pipe)
        except (EOFError, OSError):
            status = self.process.wait()
            output = os.pread(self.errors.fileno(), _SHOWN_BYTES, earlier_output) if self.errors else b""
            return output.decode(errors="replace").strip() or f"its process ended with status {status}"
        return reply

    def close(self) -> None:
        """Close the pipes. The process exits when no one holds them."""
        for stream in (self.process.stdin, self.process.stdout, self.errors):
            if stream is not None:
                stream.close()


_lock = threading.RLock()
_worker: _Worker | None = None
compilations = 0


def start() -> _Worker:
    """Start the worker if need be. Called early, this lets it load LLVM while the caller traces."""
    global _worker
    with _lock:
        if _worker is not None and _worker.process.poll() is not None:
            _stop()
        try:
            _worker = _worker or _Worker()
        except OSError as error:
            raise CompileError(f"cannot start the process that runs LLVM: {error}") from None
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
    """Return a cache key that changes with LLVM's pass options."""
    return _SCRIPT.read_bytes()


def llvm_major() -> int:
    from llvmlite.binding import llvm_version_info

    return int(llvm_version_info[0])


def is_time_limit_raised() -> bool:
    """Whether the user allows LLVM longer than the default, so that slow compiles should be tried."""
    return not 0 < _time_limit() <= _DEFAULT_SECONDS


def _time_limit() -> int:
    """Return the seconds of CPU time that LLVM may spend on one module, or 0 for no limit."""
    text = os.environ.get("TERRAZZO_COMPILE_SECONDS", "").strip() or str(_DEFAULT_SECONDS)
    if not text.isdecimal() or len(text) > 6:
        raise ValueError(
            f"TERRAZZO_COMPILE_SECONDS is {text!r}; it should be a whole number from 0 to 999999"
        )
    return int(text)


def generate(text: str, machine: Machine, output: Literal["object", "assembly"] = "object") -> bytes:
    """Optimise and compile an LLVM module in the worker process."""
    global compilations
    features = ",".join(feature if feature.startswith("-") else f"+{feature}" for feature in machine.features)
    seconds = _time_limit()
    request = (seconds, text, machine.triple, machine.cpu, features, output)
    with _lock:
        try:
            worker = start()
            reply = worker.ask(request)
            if worker.process.returncode in _KILLED_FROM_OUTSIDE:
                worker = start()
                reply = worker.ask(request)
        except BaseException:  # an interrupt leaves a reply in the pipe
            _stop()
            raise
        compilations += 1
        if machine.architecture == "spirv64":  # LLVM keeps its labels' numbers, and may give one out twice
            _stop()
    if worker.process.returncode == -signal.SIGPROF:
        raise CompileError(
            f"LLVM did not finish {len(text.splitlines()):,} lines of IR for {machine.cpu} in {seconds} s; "
            "use smaller tiles, or range() in place of tz.unrolled(), or raise TERRAZZO_COMPILE_SECONDS"
        )
    if isinstance(reply, str):
        raise CompileError(f"LLVM could not compile this for {machine.triple}: {reply.strip()}")
    return reply


@dataclass(frozen=True)
class LlvmBackend(Backend):
    """A backend that renders LLVM IR, and has LLVM translate that into assembly for `machine`."""

    machine: Machine

    stages = ("llvm", "asm")
    comment = ";"

    def toolchain(self) -> str:
        return f"llvmlite {llvmlite.__version__}"

    def translate(self, source: str) -> dict[str, str]:
        return {"llvm": source, "asm": generate(source, self.machine, "assembly").decode()}

    def options(self) -> dict[str, Any]:
        return asdict(self.machine)
