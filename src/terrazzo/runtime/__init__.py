"""Runs kernels and programs: argument binding, the cache, launches, threads, streams and graphs."""

from terrazzo.runtime.devices import synchronize
from terrazzo.runtime.entry_points import Kernel, Program, kernel, program
from terrazzo.runtime.streams.copies import copy
from terrazzo.runtime.streams.graph import Graph
from terrazzo.runtime.streams.stream import Event, Stream
from terrazzo.runtime.threads import get_num_threads, set_num_threads

__all__ = [
    "Event",
    "Graph",
    "Kernel",
    "Program",
    "Stream",
    "copy",
    "get_num_threads",
    "kernel",
    "program",
    "set_num_threads",
    "synchronize",
]
