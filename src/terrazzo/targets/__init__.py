"""Code generation: the `Backend` interface, and a folder of chips, atoms and tools for each vendor.

Nothing here is public. Kernels see a chip through `tz.target()`.
"""
