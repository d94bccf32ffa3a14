"""Tiles on a CPU, where a workgroup is one thread: tile operations become loops over vectors."""
