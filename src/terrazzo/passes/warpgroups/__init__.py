"""Dots on warpgroup atoms: their operands in shared memory, their expansion, and the waits for them."""
