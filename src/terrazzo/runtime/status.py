"""What the runtime has found and chosen, for `terrazzo info`."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from terrazzo.host import cache, numa
from terrazzo.host.threads import allowed_cores, get_num_threads, torch_openmp
from terrazzo.runtime.gpus.gpu import find_gpus
from terrazzo.targets.cpu.host import host_paths, host_target
from terrazzo.targets.llvm import codegen


def cpu_name() -> str:
    """Return the CPU's brand, and LLVM's name for its model."""
    brand = platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        brand = next(
            (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), brand
        )
    return f"{brand} ({llvm.get_host_cpu_name()})"


def _cache_status() -> dict[str, Any]:
    folder, sizes = cache.folder().absolute(), []
    with suppress(OSError):
        sizes = [path.stat().st_size for path in folder.glob("objects/[!.]*")]
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    return {"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes), "writable": writable}


def gpu_status() -> dict[str, Any]:
    """Describe this machine's GPUs, and for each chip the tools that build its binaries, or None."""
    from terrazzo.targets.registry import CHIPS

    toolchains: dict[str, str | None] = dict.fromkeys(CHIPS)
    for name, chip in CHIPS.items():
        with suppress(ImportError):
            toolchains[name] = chip.backend.toolchain()
    return {"gpus": find_gpus(), "toolchains": toolchains}


def status() -> dict[str, Any]:
    """Describe the CPU, its code path, the thread pool and the cache."""
    return {
        "cpu": cpu_name(),
        "path": host_target().name,
        "paths": list(host_paths()),
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        "threads": get_num_threads(),
        "allowed_cores": allowed_cores(),
        "pool": "PyTorch's OpenMP threads" if torch_openmp() else "Terrazzo's own threads",
        "numa": str(numa.plan()),
        "cache": _cache_status(),
        "compilations": codegen.compilations,
    }
