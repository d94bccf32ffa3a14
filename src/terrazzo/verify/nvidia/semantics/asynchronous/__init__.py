"""The instructions of Hopper and Blackwell that run beside a warp, or reach beyond its CTA.

Those that move much data are loops of steps, in which each lane takes a chunk of 16 bytes. So their accesses
are bounded and checked for races by the same steps as any other.
"""

from terrazzo.verify.nvidia.semantics.asynchronous import (  # noqa: F401
    clusters,
    mbarriers,
    tcgen05,
    tensor_memory,
    tma,
    wgmma,
)
