"""Every target by name. The CLI, bundles, benchmarks and devices take their lists of chips from here.

Importing this module builds the atoms of every GPU, so code that may run on a CPU alone imports it late.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

from terrazzo.targets import amd, intel, nvidia
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, PATHS, CpuTarget
from terrazzo.targets.gpu.target import GpuTarget


def _chips_in(vendor: ModuleType, prefix: str) -> dict[str, GpuTarget]:
    """Load a vendor's chips in the order of their numbers. The file `gfx950.py` defines `GFX950`."""
    names = [each.name for each in pkgutil.iter_modules(vendor.__path__) if each.name.startswith(prefix)]
    names.sort(key=lambda name: (len(name), name))
    return {name: getattr(import_module(f"{vendor.__name__}.{name}"), name.upper()) for name in names}


CHIPS = _chips_in(amd, "gfx") | _chips_in(nvidia, "sm_") | _chips_in(intel, "xpu")


def register(chip: GpuTarget) -> None:
    """Add a GPU that is defined outside this package."""
    if chip.name in (*CHIPS, *PATHS, *EXTENDED_PATHS):
        raise ValueError(f"there is already a target named {chip.name}")
    CHIPS[chip.name] = chip


def chip_named(name: str, option: str = "--target") -> GpuTarget:
    """Look up a GPU. The error for an unknown name blames `option`."""
    if name not in CHIPS:
        raise ValueError(f"{option} is {name!r}; it should be one of {', '.join(CHIPS)}")
    return CHIPS[name]


def target_named(name: str) -> CpuTarget | GpuTarget:
    """Look up a CPU path or a GPU."""
    targets: dict[str, CpuTarget | GpuTarget] = {**PATHS, **EXTENDED_PATHS, **CHIPS}
    if not isinstance(name, str) or name not in targets:
        raise ValueError(f"target is {name!r}; it should be one of {', '.join(targets)}")
    return targets[name]
