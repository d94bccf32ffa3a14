"""The JIT: `tz.kernel` and `tz.program`, the cache, devices, streams, graphs and autotuning."""

from functools import partial
from typing import TYPE_CHECKING

from terrazzo.host.provider import synchronize
from terrazzo.host.threads import get_num_threads, set_num_threads
from terrazzo.moves import submodule
from terrazzo.runtime.jit.entry_points import Kernel, Program, kernel, program

__all__ = ["Kernel", "Program", "get_num_threads", "kernel", "program", "set_num_threads", "synchronize"]

if not TYPE_CHECKING:
    __getattr__ = partial(submodule, __name__)
