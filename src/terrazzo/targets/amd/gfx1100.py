"""gfx1100 (RDNA 3, Radeon RX 7900 XTX)."""

from terrazzo.targets.amd.rdna import rdna3

GFX1100 = rdna3("gfx1100", units=48)
