"""How many cores this process may use, and whose threads are already on them."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/self/stat
_IMPORTED_BY = os.getpid()
_OMP_PAUSE_SOFT = 1


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU limit of this process's control group and of each above it, in cgroup v2 and v1."""
    groups = {""}
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups.update(str(each).lstrip("/") for each in (Path(group), *Path(group).parents))
    for group in groups:
        limits = [_text(root / "sys/fs/cgroup" / group / "cpu.max").split()]
        for mount in ("cpu", "cpu,cpuacct"):
            folder = root / "sys/fs/cgroup" / mount / group
            limits.append([_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
        for limit in limits:
            with suppress(ValueError, ZeroDivisionError):  # absent, or "max"
                quota, period = map(int, limit)
                if quota > 0:
                    yield quota / period


def allowed_cores(root: Path = Path("/")) -> int:
    """Return the number of cores in the affinity mask, or the container's CPU quota if that is less."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([visible, *_quotas(root)])))


def _was_forked() -> bool:
    """Return whether this process was forked. Sandboxes such as gVisor hide a fork before the import."""
    if os.getpid() != _IMPORTED_BY:
        return True
    fields = _text(Path("/proc/self/stat")).rpartition(")")[2].split()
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
