"""Tile layouts in the compiler, for CPUs and GPUs alike: their representation, and their assignment."""
