"""What the machine, its control groups (v2 or v1) and `ulimit` allow this process: CPU time and memory."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Where each version mounts its memory controller; its limit and its use; and its count of cached files.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "(?:in)?active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def text_of(path: Path) -> str:
    """Return the text of a system file, which is empty if it cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _groups(root: Path, controller: str) -> set[str]:
    """Return this process's control group, and each one above it."""
    groups = {""}
    for line in text_of(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            groups.update(str(each).lstrip("/") for each in (Path(group), *Path(group).parents))
    return groups


def cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU limit of each of this process's control groups, in cores."""
    for group in _groups(root, "cpu"):
        limits = [text_of(root / "sys/fs/cgroup" / group / "cpu.max").split()]
        for mount in ("cpu", "cpu,cpuacct"):
            folder = root / "sys/fs/cgroup" / mount / group
            limits.append([text_of(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
        for limit in limits:
            with suppress(ValueError, ZeroDivisionError):  # absent, or "max"
                quota, period = map(int, limit)
                if quota > 0:
                    yield quota / period


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process could still take. Cached files count as free."""
    available = re.search(r"^MemAvailable: +(\d+) kB", text_of(root / "proc/meminfo"), re.MULTILINE)
    # Only Linux says what is free. Elsewhere, take half of the machine to be.
    free = (
        int(available[1]) << 10
        if available
        else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    )
    for group in _groups(root, "memory"):
        for mount, limit, used, cached in _MEMORY_FILES:
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(ValueError):  # absent, or "max"
                left = int(text_of(folder / limit)) - int(text_of(folder / used))
                files = re.findall(rf"^{cached} (\d+)", text_of(folder / "memory.stat"), re.MULTILINE)
                free = min(free, left + sum(map(int, files)))
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        mapped = re.search(rf"^{field}:\s+(\d+) kB", text_of(root / "proc/self/status"), re.MULTILINE)
        if mapped and (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - (int(mapped[1]) << 10))
    return max(free, 0)
