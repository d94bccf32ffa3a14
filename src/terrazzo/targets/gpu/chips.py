"""Every GPU target, by name."""

from terrazzo.targets.amd.cdna import GFX942, GFX950
from terrazzo.targets.amd.gfx1201 import GFX1201
from terrazzo.targets.amd.gfx1250 import GFX1250
from terrazzo.targets.nvidia.sm_90 import SM_90

CHIPS = {chip.name: chip for chip in (GFX942, GFX950, GFX1201, GFX1250, SM_90)}
