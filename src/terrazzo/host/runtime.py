"""Builds `host.ll`, the native thread pool and workspace arena."""

from functools import cache
from pathlib import Path
from string import Template

from terrazzo.runtime.jit import loader
from terrazzo.targets.cpu import abi
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.llvm.codegen import Machine

_SYMBOLS = ("pool_init", "pool_retire", "parallel_for", "workers", "allocate", "release", "swap_float_mode")
_OPEN = 1 << 31


def module_text(machine: Machine) -> str:
    text = "\n".join(Path(__file__).with_name(f"{name}.ll").read_text() for name in ("clock", "host"))
    return abi.prelude(machine) + Template(text).substitute(
        STATUS_FIELD=abi.CONTEXT_FIELDS.index("status"),
        OPEN=_OPEN,
        NEXT_GENERATION_AND_OPEN=(1 << 32) + _OPEN,
        SPIN_HINT=abi.SPIN_HINT[machine.architecture],
        SPINS=8192,  # a few hundred microseconds: enough to span the Python between two launches
        CHUNKS_PER_THREAD=16,
        MONOTONIC=1,  # on Linux, the only system whose OpenMP threads are shared
        STALL_NS=1_000_000,  # more than waking a thread takes, and less than a time slice
        TIME_PER_STALL=4,  # so stalls may take a quarter of the time
        MAX_DEBT_NS=30_000_000,  # or 10 ms at once
        BACKOFF_PER_DEBT=8,
        MAX_BACKOFF_NS=4_000_000_000,
        KEPT_BYTES=64 << 20,
        BEYOND_ANY_MEMORY=1 << 60,
    )


@cache
def services() -> dict[str, int]:
    """The address of each native function."""
    machine = host_paths()["generic"].machine
    _, addresses = loader.build(module_text(machine), machine, [f"terrazzo_{name}" for name in _SYMBOLS])
    return dict(zip(_SYMBOLS, addresses, strict=True))
