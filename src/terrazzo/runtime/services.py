"""Builds `host.ll`, the native thread pool and workspace arena."""

from functools import cache
from pathlib import Path
from string import Template

from terrazzo.runtime import loader
from terrazzo.targets.codegen import Machine
from terrazzo.targets.cpu import abi
from terrazzo.targets.cpu.host import host_paths

_SYMBOLS = ("pool_init", "pool_retire", "parallel_for", "workers", "allocate", "release", "swap_float_mode")
_OPEN = 1 << 31


def module_text(machine: Machine) -> str:
    return abi.prelude(machine) + Template(Path(__file__).with_name("host.ll").read_text()).substitute(
        STATUS_FIELD=abi.CONTEXT_FIELDS.index("status"),
        OPEN=_OPEN,
        NEXT_GENERATION_AND_OPEN=(1 << 32) + _OPEN,
        SPIN_HINT=abi.SPIN_HINT[machine.architecture],
        SPINS=8192,  # a few hundred microseconds: enough to span the Python between two launches
        CHUNKS_PER_THREAD=16,
        KEPT_BYTES=64 << 20,
        BEYOND_ANY_MEMORY=1 << 60,
    )


@cache
def services() -> dict[str, int]:
    """The address of each native function."""
    machine = host_paths()["generic"].machine
    _, addresses = loader.build(module_text(machine), machine, [f"terrazzo_{name}" for name in _SYMBOLS])
    return dict(zip(_SYMBOLS, addresses, strict=True))
