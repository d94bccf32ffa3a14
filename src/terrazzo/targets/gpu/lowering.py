"""From a kernel's thread IR to its LLVM module, on any GPU."""

import re
from collections.abc import Sequence
from itertools import count

from terrazzo.ir.nodes import Function
from terrazzo.targets.amd.emitter import AmdEmitter
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.nvidia.emitter import NvidiaEmitter

_EMITTERS = {"amd": AmdEmitter, "nvidia": NvidiaEmitter}


def kernel_symbol(kernel: Function) -> str:
    """PTX takes only ASCII names, and reserves some plain words."""
    return "tz_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name.lstrip("_"))


def kernel_symbols(kernels: Sequence[Function]) -> list[str]:
    """Distinct symbols for the kernels of one program: those that share a name are numbered in order."""
    plain = [kernel_symbol(kernel) for kernel in kernels]
    symbols: list[str] = []
    for name in plain:
        numbered = (f"{name}_{number}" for number in count())
        free = (each for each in numbered if each not in plain and each not in symbols)
        symbols.append(name if plain.count(name) == 1 else next(free))
    return symbols


def emit_kernel(kernel: Function, target: GpuTarget, symbol: str | None = None) -> str:
    """The module exports `symbol`, or `kernel_symbol(kernel)`; `gpu.emitter` describes its parameters."""
    return _EMITTERS[target.vendor](kernel, target).module_text(symbol or kernel_symbol(kernel))
