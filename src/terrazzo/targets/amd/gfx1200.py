"""gfx1200 (RDNA 4, Radeon RX 9060 XT)."""

from terrazzo.targets.amd.rdna import rdna4

GFX1200 = rdna4("gfx1200", units=16)
