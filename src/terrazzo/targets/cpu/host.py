"""Detects the host CPU's features, and chooses its path."""

import ctypes
import os
import sys
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from terrazzo.diagnostics import warn_once
from terrazzo.targets.cpu.paths import OPTIONAL_FEATURES, PATHS, CpuTarget
from terrazzo.targets.llvm.codegen import Machine

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# By LLVM's name: the entry and the bit in Linux's auxiliary vector, and the sysctl of macOS.
_ARM_FEATURES = {
    "dotprod": (_AT_HWCAP, 20, b"hw.optional.arm.FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, b"hw.optional.arm.FEAT_I8MM"),
    "bf16": (_AT_HWCAP2, 14, b"hw.optional.arm.FEAT_BF16"),
}


def _may_use_amx() -> bool:
    """Ask Linux for the AMX tile registers. It kills a process that touches them without asking."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and bool(ctypes.CDLL(None).syscall(*request) == 0)


def _arm_has(feature: str) -> bool:
    """Ask the operating system, since LLVM does not report these features."""
    libc, (entry, bit, sysctl) = ctypes.CDLL(None), _ARM_FEATURES[feature]
    if sys.platform == "darwin":
        present, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        answer = ctypes.byref(present), ctypes.byref(size)
        failed = libc.sysctlbyname(sysctl, *answer, None, ctypes.c_size_t(0))
        return not failed and bool(present.value)
    return sys.platform == "linux" and bool(libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def _reported_features() -> set[str]:
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()


def _features(architecture: str) -> set[str]:
    if architecture == "aarch64":
        return {"neon", *filter(_arm_has, _ARM_FEATURES)}
    found = _reported_features()
    if "amx-tile" in found and not _may_use_amx():
        found.remove("amx-tile")
    return found


@cache
def host_paths() -> dict[str, CpuTarget]:
    """Return the paths that run natively on this host, from the slowest to the fastest."""
    triple = llvm.get_process_triple()
    architecture = Machine(triple, "").architecture
    features = _features(architecture)
    # Intel's cores take about 150 cycles over a subnormal operand. SSE4a is found only on AMD's.
    fast_subnormals = "sse4a" in features or architecture == "aarch64"
    paths = {}
    for name, path in PATHS.items():
        suits = name == "generic" or path.machine.architecture == architecture
        if suits and set(path.machine.features) - OPTIONAL_FEATURES <= features:
            native = path.on(replace(path.machine, triple=triple)).fitted(features)
            paths[name] = replace(native, fast_subnormals=fast_subnormals)
    return paths


def check_runnable(target: CpuTarget) -> None:
    """Refuse a target whose code could use an instruction that this CPU lacks."""
    wanted, paths = target.machine, host_paths()
    for machine in (path.machine for path in paths.values()):
        if replace(machine, features=wanted.features) == wanted and {*wanted.features} <= {*machine.features}:
            return
    raise ValueError(
        f"target is {target.name} for {wanted.triple}, which cannot run here; "
        f"it should be for the machine of one of this host's paths: {', '.join(paths)}"
    )


@cache
def host_target() -> CpuTarget:
    """Return this host's fastest path that TERRAZZO_CPU allows."""
    cap = os.environ.get("TERRAZZO_CPU", "").strip().lower()
    if cap and cap not in PATHS:
        raise ValueError(f"TERRAZZO_CPU is {cap!r}; it should be one of {', '.join(PATHS)}")
    paths = list(host_paths().values())
    if cap:
        ceiling, ranks = PATHS[cap].machine.architecture, list(PATHS)
        allowed = [path for path in paths[1:] if path.machine.architecture == ceiling]
        paths = [paths[0], *(path for path in allowed if ranks.index(path.name) <= ranks.index(cap))]
    if not cap:  # whoever sets a cap has chosen the path
        _warn_if_slow(paths[-1])
    return paths[-1]


def _warn_if_slow(chosen: CpuTarget) -> None:
    reported = _reported_features()
    if chosen.name == "generic":
        lacked = ", ".join(sorted(set(PATHS["avx2"].machine.features) - reported))
        is_x86 = chosen.machine.architecture == "x86_64"
        reason = (
            f"the CPU does not report {lacked}" if is_x86 else f"there is none for {chosen.machine.triple}"
        )
        warn_once("Kernels take the slow generic CPU path, and no tuned one: %s.", reason)
    elif chosen.name != "amx" and reported.issuperset(PATHS["amx"].machine.features):
        warn_once(
            "Kernels take the %s path and not amx: the system denied this process the AMX tile registers "
            "(they need Linux 5.16 or later, and a sandbox that allows arch_prctl).",
            chosen.name,
        )
