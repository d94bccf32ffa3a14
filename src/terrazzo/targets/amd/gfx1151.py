"""gfx1151 (RDNA 3.5, Radeon 8060S in Ryzen AI Max)."""

from terrazzo.targets.amd.rdna import rdna3

GFX1151 = rdna3("gfx1151", units=20)
