"""From a kernel's thread IR to its LLVM module, on any GPU."""

import re

from terrazzo.ir.nodes import Function
from terrazzo.targets.amd.emitter import AmdEmitter
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.nvidia.emitter import NvidiaEmitter

_EMITTERS = {"amd": AmdEmitter, "nvidia": NvidiaEmitter}


def kernel_symbol(kernel: Function) -> str:
    """PTX takes only ASCII names, and reserves some plain words."""
    return "tz_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name.lstrip("_"))


def emit_kernel(kernel: Function, target: GpuTarget) -> str:
    """The module exports `kernel_symbol(kernel)`; `gpu.emitter` describes its parameters."""
    return _EMITTERS[target.vendor](kernel, target).module_text(kernel_symbol(kernel))
