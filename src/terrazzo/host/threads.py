"""The threads that workgroups run on: our own pool, or PyTorch's OpenMP threads where they are loaded.

Two pools that spin on the same cores stall each other for milliseconds, hence the sharing.
While other processes keep the cores busy, OpenMP's barriers stall instead, and the pool uses its own threads.
"""

import ctypes
import operator
import os
import sys
import threading
from collections.abc import Iterator

from terrazzo.diagnostics import warn_once
from terrazzo.host.cores import allowed_cores, torch_openmp
from terrazzo.host.runtime import services
from terrazzo.interrupts import safe_contextmanager

MAX_THREADS = 1024
_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_max_threads")


class _Pool(ctypes.Structure):
    """%pool in host.ll."""

    _fields_ = (
        ("state", ctypes.c_int64 * 16),
        ("job", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("counters", ctypes.c_int64 * 3),
        ("retired", ctypes.c_int64),
        ("openmp_parallel", ctypes.c_void_p),
        ("openmp_threads", ctypes.c_void_p),
        ("mutex_and_condition", ctypes.c_int64 * 32),
        ("backoff", ctypes.c_int64 * 3),
    )


_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_takes_pool = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_lock = threading.RLock()
_chosen: int | None = None
# What each pool was asked for. It has fewer threads if the system would not give that many.
_settings: dict[int, tuple[int, int | None, int | None]] = {}
# Every context points here. Pools are never freed: their workers may outlive Python's objects.
current_pool = ctypes.c_void_p.from_address(_libc.calloc(1, ctypes.sizeof(ctypes.c_void_p)))
# The same, for streams. They never enter OpenMP, which would start a whole team for each of them.
stream_pool = ctypes.c_void_p.from_address(_libc.calloc(1, ctypes.sizeof(ctypes.c_void_p)))


def _checked(count: object, name: str) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"{name} is {count!r}; it should be an integer")
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"{name} is {count!r}; it should be from 1 to {MAX_THREADS}")
    return operator.index(count)


def _requested() -> int | None:
    text = os.environ.get("TERRAZZO_NUM_THREADS", "").strip()
    if _chosen is not None or not text:
        return _chosen
    if not text.isdecimal():
        raise ValueError(f"TERRAZZO_NUM_THREADS is {text!r}; it should be from 1 to {MAX_THREADS}")
    return _checked(int(text), "TERRAZZO_NUM_THREADS")


def _wanted() -> tuple[int, int | None, int | None]:
    """The pool's `threads`, `openmp_parallel` and `openmp_threads`."""
    requested, openmp = _requested(), torch_openmp()
    if openmp is None:
        return requested or allowed_cores(), None, None
    parallel, setting = (ctypes.cast(openmp[name], ctypes.c_void_p).value for name in _OPENMP_FUNCTIONS)
    return requested or allowed_cores(), parallel, None if requested else setting


def _new_pool(threads: int, openmp_parallel: int | None = None, openmp_threads: int | None = None) -> int:
    address = _libc.calloc(1, ctypes.sizeof(_Pool))
    pool = _Pool.from_address(address)
    pool.threads, pool.openmp_parallel, pool.openmp_threads = threads, openmp_parallel, openmp_threads
    _takes_pool(services()["pool_init"])(address)
    if pool.threads < threads:
        cause = "a limit on memory or processes, such as ulimit -v, leaves no room for more"
        warn_once("using %d threads, not %d: %s", pool.threads, threads, cause)
    _settings[address] = threads, openmp_parallel, openmp_threads
    return int(address)


def refresh_pool() -> None:
    """Makes the pool match the settings, and the libraries that are loaded now."""
    with _lock:
        wanted, old = _wanted(), current_pool.value
        if old and _settings[old] == wanted:
            return
        current_pool.value = _new_pool(*wanted)
        if old:
            _takes_pool(services()["pool_retire"])(old)
        if stream_pool.value:
            refresh_stream_pool()


def refresh_stream_pool() -> None:
    """Gives streams as many threads as a plain call on this thread would take."""
    count, old = threads_in_use(), stream_pool.value
    is_shared = not _Pool.from_address(current_pool.value or 0).openmp_parallel
    if old == current_pool.value or (old and not is_shared and _has_threads(old, count)):
        return
    with _lock:
        old, stream_pool.value = stream_pool.value, current_pool.value if is_shared else _new_pool(count)
        if old and old != stream_pool.value:
            _takes_pool(services()["pool_retire"])(old)


def _has_threads(address: int, count: int) -> bool:
    return _settings[address][0] == count and not _Pool.from_address(address).retired


def _replace_pool_after_fork() -> None:
    """The workers are gone, and their locks may be held."""
    global _lock
    _lock = threading.RLock()
    if current_pool.value:
        # The parent has found room for this many. Asking again would start them all in every child.
        count, address = _Pool.from_address(current_pool.value).threads, _new_pool(1)
        _Pool.from_address(address).threads, _settings[address] = count, (count, None, None)
        current_pool.value = address
        stream_pool.value = stream_pool.value and current_pool.value


os.register_at_fork(after_in_child=_replace_pool_after_fork)


def set_num_threads(n: int) -> None:
    """Sets how many threads run a kernel's workgroups. Results do not depend on it."""
    global _chosen
    with _lock:
        _chosen = _checked(n, "n")
        if current_pool.value:
            refresh_pool()


def get_num_threads() -> int:
    """The count that was set; else the allowed cores, and no more than PyTorch's setting if it is loaded."""
    if current_pool.value:
        refresh_pool()
        return threads_in_use()
    threads, _, setting = _wanted()
    return _capped(threads, setting)


@safe_contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Inside, kernels keep their threads and PyTorch's operators have one.

    For loops in which those operators are tiny: they gain nothing from threads, and stall on busy cores.
    """
    global _chosen
    torch, chosen = sys.modules["torch"], _chosen
    theirs = torch.get_num_threads()
    try:
        set_num_threads(get_num_threads())
        torch.set_num_threads(1)
        yield
    finally:
        _chosen = chosen
        torch.set_num_threads(theirs)
        refresh_pool()


def threads_in_use() -> int:
    """What a launch would take now. Unlike `get_num_threads`, it reads no files, so any call can ask."""
    if not current_pool.value:
        refresh_pool()
    pool = _Pool.from_address(current_pool.value or 0)
    return _capped(pool.threads, pool.openmp_threads)


def _capped(threads: int, setting: int | None) -> int:
    return min(threads, ctypes.CFUNCTYPE(ctypes.c_int)(setting)()) if setting else threads
