from terrazzo.ops.gemm.cpu.dispatch import CpuOverride as CpuVariation  # TEMPORARY
from terrazzo.ops.gemm.gpu.configs import GpuOverride

__all__ = ["CpuVariation", "GpuVariation"]


class GpuVariation(GpuOverride):  # TEMPORARY
    def __new__(cls, tile: int, more_stages: int = 0, splitting: int = 1) -> "GpuVariation":
        return tuple.__new__(cls, (tile, more_stages, splitting))
