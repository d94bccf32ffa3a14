"""Every target by name. The CLI, bundles, benchmarks and devices take their lists of chips from here.

Importing this module builds the atoms of every GPU, so code that may run on a CPU alone imports it late.
"""

from terrazzo.targets.amd.gfx942 import GFX942
from terrazzo.targets.amd.gfx950 import GFX950
from terrazzo.targets.amd.gfx1201 import GFX1201
from terrazzo.targets.amd.gfx1250 import GFX1250
from terrazzo.targets.cpu.paths import PATHS, CpuTarget
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.nvidia.sm_90 import SM_90

CHIPS = {chip.name: chip for chip in (GFX942, GFX950, GFX1201, GFX1250, SM_90)}


def register(chip: GpuTarget) -> None:
    """Add a GPU that is defined outside this package."""
    if chip.name in CHIPS or chip.name in PATHS:
        raise ValueError(f"there is already a target named {chip.name}")
    CHIPS[chip.name] = chip


def chip_named(name: str, option: str = "--target") -> GpuTarget:
    """Look up a GPU. The error for an unknown name blames `option`."""
    if name not in CHIPS:
        raise ValueError(f"{option} is {name!r}; it should be one of {', '.join(CHIPS)}")
    return CHIPS[name]


def target_named(name: str) -> CpuTarget | GpuTarget:
    """Look up a CPU path or a GPU."""
    targets: dict[str, CpuTarget | GpuTarget] = {**PATHS, **CHIPS}
    if not isinstance(name, str) or name not in targets:
        raise ValueError(f"target is {name!r}; it should be one of {', '.join(targets)}")
    return targets[name]
