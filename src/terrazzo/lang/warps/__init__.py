"""Warp-specialised kernels: roles, the mbarriers and rings between them, and the copies that fill those."""
