"""Tiles on a GPU, where each thread of a workgroup keeps its fragment of a tile in registers."""
