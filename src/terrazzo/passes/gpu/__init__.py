"""Tiles on workgroups of many threads: each thread keeps its part in registers."""
