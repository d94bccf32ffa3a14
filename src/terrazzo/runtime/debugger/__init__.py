"""Stepping through a kernel in pdb: a debug build runs on the CPU, and Python frames follow it."""
