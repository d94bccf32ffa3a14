"""The cores that this process may use, and the threads that run workgroups. The pool is native/pool.c."""

import ctypes
import math
import operator
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_int, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

from terrazzo.diagnostics import warn_once
from terrazzo.host import runtime
from terrazzo.host.limits import cpu_quotas, text_of
from terrazzo.interrupts import safe_contextmanager

MAX_THREADS = 1024
MAX_CPUS = 1024  # the bits of tzrt_cpus
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/self/stat
_IMPORTED_BY = os.getpid()
_OMP_PAUSE_SOFT = 1


def allowed_cores(root: Path = Path("/")) -> int:
    """Return the number of cores in the affinity mask, or the container's CPU quota if that is less."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([visible, *cpu_quotas(root)])))


def _was_forked() -> bool:
    """Return whether this process was forked. Sandboxes such as gVisor hide a fork before the import."""
    if os.getpid() != _IMPORTED_BY:
        return True
    fields = text_of(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def torch_openmp() -> ctypes.CDLL | None:
    """Return PyTorch's OpenMP runtime, if it is loaded and safe to use: after a fork, GNU OpenMP hangs."""
    extension = getattr(sys.modules.get("torch._C"), "__file__", None)
    if extension is None or sys.platform != "linux" or _was_forked():
        return None
    return _openmp_of(extension)


@cache
def _openmp_of(extension: str) -> ctypes.CDLL | None:
    library = ctypes.CDLL(extension)  # a look-up searches its dependencies, and so finds torch's own copy
    if not hasattr(library, "GOMP_parallel"):
        return None
    # A child would wait for ever for the parent's threads. Once they have ended, each side starts its own.
    if hasattr(library, "omp_pause_resource_all"):
        os.register_at_fork(before=partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT))
    return library


class _Settings(ctypes.Structure):
    _fields_ = (
        ("threads", c_int64),
        *((name, c_void_p) for name in ("openmp_parallel", "openmp_threads", "nodes")),
    )


class _Pool(ctypes.Structure):
    """The first fields of tzrt_pool."""

    _fields_ = (("wanted", _Settings), ("granted", _Settings), ("avoid_openmp_until", c_int64))


_api = runtime.Functions(
    configure_pool=(POINTER(_Pool), c_int, c_void_p, c_void_p),
    refresh_stream_pool=(POINTER(_Pool),),
    get_num_threads=(c_int,),
)
_is_configured = False


def _chosen() -> c_int:
    """Return the runtime's variable for the count that the user set, which is 0 if none was."""
    return c_int.from_address(runtime.address_of("chosen_threads"))


def _checked(pointer: Any) -> _Pool:
    if not pointer:
        raise ValueError(runtime.last_message().decode(errors="replace"))
    pool: _Pool = pointer.contents
    if pool.granted.threads < pool.wanted.threads:
        cause = "a limit on memory or processes, such as ulimit -v, leaves no room for more"
        warn_once("using %d threads, not %d: %s", pool.granted.threads, pool.wanted.threads, cause)
    return pool


def refresh_pool() -> _Pool:
    """Make the thread pool match the settings, and borrow PyTorch's OpenMP threads if they are loaded."""
    global _is_configured
    openmp = torch_openmp()
    borrowed = [openmp and openmp[name] for name in ("GOMP_parallel", "omp_get_max_threads")]
    pool = _checked(_api.configure_pool(allowed_cores(), *borrowed))
    _is_configured = True
    return pool


def refresh_stream_pool() -> None:
    """Give streams as many threads as a plain call on this thread would take."""
    if not _is_configured:
        refresh_pool()
    _checked(_api.refresh_stream_pool())


@cache
def _native_nodes(nodes: tuple[frozenset[int], ...]) -> int:
    """Return the address of a tzrt_nodes. Equal nodes have one address, so they keep their pool."""
    masks = [sum(1 << cpu for cpu in cpus).to_bytes(MAX_CPUS // 8, "little") for cpus in nodes]
    packed = ctypes.create_string_buffer(b"".join([len(nodes).to_bytes(8, "little"), *masks]))
    return ctypes.addressof(runtime.immortal(packed))


def bind_to_nodes(nodes: tuple[frozenset[int], ...]) -> None:
    """Spread the pool's own threads over NUMA nodes, each given by its CPUs. With no nodes, unbind them."""
    c_void_p.from_address(runtime.address_of("chosen_nodes")).value = _native_nodes(nodes) if nodes else None
    refresh_pool()


def is_bound_to_nodes() -> bool:
    return c_void_p.from_address(runtime.address_of("chosen_nodes")).value is not None


def threads_in_use() -> int:
    """Return the threads that a launch would take now. Unlike `get_num_threads`, this reads no files."""
    if not _is_configured:
        refresh_pool()
    return int(_api.get_num_threads())


def get_num_threads() -> int:
    """Return how many threads run a kernel's workgroups.

    Unless a count was set, these are the allowed cores, and no more than PyTorch's setting if it is loaded.
    """
    refresh_pool()
    return threads_in_use()


def set_num_threads(n: int) -> None:
    """Set how many threads run a kernel's workgroups. Results do not depend on the count."""
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n is {n!r}; it should be an integer")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"n is {n!r}; it should be from 1 to {MAX_THREADS}")
    _chosen().value = operator.index(n)
    refresh_pool()


@safe_contextmanager
def keeping_num_threads() -> Iterator[None]:
    """Undo, when the block ends, any `set_num_threads` inside it."""
    chosen = _chosen()
    count = chosen.value
    try:
        yield
    finally:
        chosen.value = count
        refresh_pool()


@safe_contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Give PyTorch's operators one thread inside the block, while kernels keep all of theirs.

    For loops in which those operators are tiny: they gain nothing from threads, and stall on busy cores.
    """
    torch = sys.modules["torch"]
    theirs = torch.get_num_threads()
    with keeping_num_threads():
        try:
            set_num_threads(get_num_threads())
            torch.set_num_threads(1)
            yield
        finally:
            torch.set_num_threads(theirs)
