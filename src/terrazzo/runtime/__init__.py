"""Runs kernels and programs: argument binding, the cache, launches, threads, streams and graphs."""

from terrazzo.runtime.devices import synchronize
from terrazzo.runtime.entry_points import Kernel, Program, kernel, program
from terrazzo.runtime.threads import get_num_threads, set_num_threads

__all__ = ["Kernel", "Program", "get_num_threads", "kernel", "program", "set_num_threads", "synchronize"]
