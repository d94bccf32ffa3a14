"""gfx1201 (RDNA 4, Radeon RX 9070)."""

from terrazzo.targets.amd.rdna import rdna4

GFX1201 = rdna4("gfx1201", units=32)
