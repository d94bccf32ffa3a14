"""The targets that a bundle can be built for, and each one's flavours."""

from __future__ import annotations

import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from terrazzo.bundle.store import manifest
from terrazzo.diagnostics import choose
from terrazzo.runtime.device_kernels import AnyTarget
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, OPTIONAL_FEATURES, PATHS, CpuTarget
from terrazzo.targets.llvm.codegen import Machine
from terrazzo.targets.registry import CHIPS
from terrazzo.verify.binaries import can_emulate


class Platform(NamedTuple):
    name: str
    triple: str
    linker_target: str  # names the oldest system that can load the result
    suffix: str


LINUX_X86 = Platform("linux-x86_64", "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.28", "so")
LINUX_ARM = Platform("linux-aarch64", "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.28", "so")
MACOS_ARM = Platform("macos-arm64", "arm64-apple-macosx12.0.0", "aarch64-macos.12.0", "dylib")
HOST_PLATFORM = f"{'macos' if sys.platform == 'darwin' else sys.platform}-{platform.machine()}"


@dataclass(frozen=True, eq=False)
class Flavour:
    """A target's code for one kind of machine. The JIT does not emit the same for all CPUs of a path."""

    name: str
    platform: Platform
    chip: AnyTarget
    features: tuple[str, ...] = ()  # that the CPU needs, or a GPU's `forward_architecture`

    @property
    def target(self) -> str:
        return self.name.partition("+")[0]

    @property
    def host(self) -> CpuTarget:
        """The CPU path that runs the program itself."""
        return self.chip if isinstance(self.chip, CpuTarget) else PATHS["generic"]

    @property
    def verification(self) -> str:
        """The strongest way in which this machine can test the flavour's code."""
        if not isinstance(self.chip, CpuTarget):
            return "emulated" if can_emulate(self.chip) else "simulated"
        here = {feature for path in host_paths().values() for feature in path.machine.features}
        is_runnable = self.platform.name == HOST_PLATFORM and here >= set(self.chip.machine.features)
        return "run natively" if is_runnable else "simulated"

    def facts(self) -> dict[str, Any]:
        """The facts that `current_target` gives inside a bundle."""
        names = ("name", "is_gpu", "wave_size", "vector_bytes", "fast_subnormals", "converts_float16")
        return {name: getattr(self.chip, name) for name in names if hasattr(self.chip, name)}

    def record(self) -> manifest.Flavour:
        return {
            "name": self.name,
            "target": self.target,
            "platform": self.platform.name,
            "features": list(self.features),
            "caps": self._caps(),
            "facts": self.facts(),
        }

    def _caps(self) -> list[str]:
        """The values of TERRAZZO_CPU that allow this flavour."""
        if not isinstance(self.chip, CpuTarget):
            return []
        names, architecture = list(PATHS), self.chip.machine.architecture
        later = names[names.index(self.chip.name) :]
        return [
            name
            for name in later
            if self.name == "generic" or PATHS[name].machine.architecture == architecture
        ]


def _x86(name: str, *, for_amd: bool = False) -> tuple[Flavour, ...]:
    """An x86 path's flavours. `+amd` decodes through subnormals, and is detected by AMD's SSE4a."""
    path = PATHS[name]
    tuned = Flavour(
        f"{name}+amd", LINUX_X86, replace(path, fast_subnormals=True), (*path.machine.features, "sse4a")
    )
    return (*[tuned] * for_amd, Flavour(name, LINUX_X86, path, path.machine.features))


def _arm(name: str, system: Platform) -> tuple[Flavour, ...]:
    def flavour(title: str, features: tuple[str, ...]) -> Flavour:
        path = PATHS["neon"].on(Machine(system.triple, "generic", features))
        return Flavour(title, system, path.fitted(features), features)

    features = PATHS["neon"].machine.features
    plain = tuple(each for each in features if each not in OPTIONAL_FEATURES)
    return flavour(f"{name}+bf16", features), flavour(name, plain)


def _extended(name: str, system: Platform) -> dict[str, tuple[Flavour, ...]]:
    """The target for a path with its optional atoms. A new flavour instead would rule out old builds."""
    path = EXTENDED_PATHS[name]
    name = name.replace("neon", "neon-macos") if system is MACOS_ARM else name
    chip = path.on(replace(path.machine, triple=system.triple))
    return {name: (Flavour(name, system, chip, chip.machine.features),)}


# A machine takes the first flavour that it can run.
TARGETS: dict[str, tuple[Flavour, ...]] = {
    **_extended("amx-int8", LINUX_X86),
    "amx": _x86("amx"),
    "avx512-bf16": _x86("avx512-bf16", for_amd=True),
    **_extended("avx512-vnni", LINUX_X86),
    "avx512": _x86("avx512"),
    **_extended("avx2-vnni", LINUX_X86),
    "avx2": _x86("avx2", for_amd=True),
    "generic": _x86("generic"),
    **_extended("neon-i8mm", LINUX_ARM),
    **_extended("neon-dotprod", LINUX_ARM),
    "neon": _arm("neon", LINUX_ARM),
    **_extended("neon-i8mm", MACOS_ARM),
    **_extended("neon-dotprod", MACOS_ARM),
    "neon-macos": _arm("neon-macos", MACOS_ARM),
    **{
        name: (Flavour(name, LINUX_X86, chip, (*chip.backend.forward_architecture().split(),)),)
        for name, chip in CHIPS.items()
    },
}

# Only their vendor's group has these: a kernel that builds for `cuda` or `all` need not fit a smaller chip.
_LATER_CHIPS = ("gfx1100", "gfx1151", "gfx1200", "sm_80", "sm_89", "sm_100", "sm_120", "xpu")


def targets_named(names: Sequence[str], key: str) -> list[str]:
    """Expand names of targets, of groups, and `host`, the best target for this CPU. Errors blame `key`."""
    if not names:
        raise ValueError(f"{key} is empty; name one, such as host")
    known: dict[str, list[str]] = {name: [name] for name in TARGETS}
    for name, flavours in TARGETS.items():
        if name.replace("-macos", "") in EXTENDED_PATHS:  # these are in no group
            continue
        plain = flavours[-1]
        groups = ["all", *([CHIPS[name].backend.name] if name in CHIPS else ["cpu", plain.platform.name])]
        if name in CHIPS:
            groups = [str(CHIPS[name].backend.driver), *groups * (name not in _LATER_CHIPS)]
        for group in groups:
            known.setdefault(group, []).append(name)
        if plain.verification == "run natively":
            known.setdefault("host", [name])
    chosen = {target for name in names for target in known[choose(name, known, key)]}
    return [name for name in TARGETS if name in chosen]
