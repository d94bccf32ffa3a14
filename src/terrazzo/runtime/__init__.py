"""Runs kernels and programs: argument binding, the cache, launches, threads, streams and graphs."""

from terrazzo.host.threads import get_num_threads, set_num_threads
from terrazzo.runtime.devices import synchronize
from terrazzo.runtime.jit.entry_points import Kernel, Program, kernel, program

__all__ = ["Kernel", "Program", "get_num_threads", "kernel", "program", "set_num_threads", "synchronize"]
