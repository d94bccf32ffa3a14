"""One launch of a kernel: its shape, its arguments' bytes, and the memory that it may touch."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from terrazzo.verify.amd.emulator.options import whole_number
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import Kernel

MAX_THREADS, MAX_CLUSTER, MAX_WORKGROUPS, MAX_SCRATCH_BYTES = 1024, 16, (1 << 32) - 1, 256 << 10
_MAX_PACKED_ID = 1 << 16  # gfx12 holds a workgroup's y and z in one register.
_USES_DYNAMIC_STACK, _DYNAMIC_STACK_BYTES = 1 << 11, 4096

Sizes = tuple[int, int, int]


class Buffer(NamedTuple):
    name: str
    address: int
    size: int
    writable: bool

    @classmethod
    def of(cls, name: str, array: np.ndarray, writable: bool = False) -> "Buffer":
        return cls(name, array.ctypes.data, array.nbytes, writable)


def aligned_zeros(size: int, alignment: int = 256) -> np.ndarray:
    memory = np.zeros(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def _sizes(value: Any, name: str, least: int) -> Sizes:
    sizes = [
        whole_number(size, name, least) for size in (value if isinstance(value, tuple | list) else [value])
    ]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} is {value}; it should have 1 to 3 sizes")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


@dataclass(frozen=True)
class Shape:
    grid: Sizes  # In workgroups.
    block: Sizes
    cluster: Sizes
    dynamic_lds: int
    lds_bytes: int
    scratch_bytes: int

    @classmethod
    def of(cls, kernel: Kernel, grid: Any, block: Any, cluster: Any, dynamic_lds: Any) -> "Shape":
        """The shape of a launch of `kernel`. Raises for any that the chip's driver would refuse."""
        descriptor, dynamic_lds = kernel.descriptor, whole_number(dynamic_lds, "dynamic_lds")
        cluster = kernel.metadata.get(".cluster_dims", 1) if cluster is None else cluster
        stack = _DYNAMIC_STACK_BYTES if descriptor.properties & _USES_DYNAMIC_STACK else 0
        sizes = _sizes(grid, "grid", 0), _sizes(block, "block", 1), _sizes(cluster, "cluster", 1)
        shape = cls(*sizes, dynamic_lds, descriptor.lds_bytes + dynamic_lds, descriptor.scratch_bytes + stack)
        shape._check(kernel)
        return shape

    @property
    def clusters(self) -> Sizes:
        x, y, z = (size // step for size, step in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    def _check(self, kernel: Kernel) -> None:
        chip, name, declared = (
            CHIPS[kernel.chip],
            kernel.name,
            kernel.metadata.get(".max_flat_workgroup_size"),
        )
        threads = min(declared, MAX_THREADS) if isinstance(declared, int) else MAX_THREADS
        limits = (
            ("block has {} threads", math.prod(self.block), threads),
            ("cluster has {} workgroups", math.prod(self.cluster), MAX_CLUSTER if chip.has_clusters else 1),
            ("grid has {} workgroups", math.prod(self.grid), MAX_WORKGROUPS),
            ("grid has {} along y or z", max(self.clusters[1:]) * (chip.generation > 9), _MAX_PACKED_ID),
            ("static and dynamic_lds come to {} bytes", self.lds_bytes, CHIPS[kernel.chip].lds_bytes),
            ("each lane has {} bytes of scratch", self.scratch_bytes, MAX_SCRATCH_BYTES),
        )
        for what, size, limit in limits:
            if size > limit:
                raise ValueError(f"{what.format(size)}; for {name} on {kernel.chip} the limit is {limit}")
        for what, key, given in (
            ("block", ".reqd_workgroup_size", self.block),
            ("cluster", ".cluster_dims", self.cluster),
        ):
            if (required := kernel.metadata.get(key)) and required != list(given):
                raise ValueError(f"{what} is {given}, but {name} was compiled for {required}")
        if any(size % step for size, step in zip(self.grid, self.cluster, strict=True)):
            raise ValueError(
                f"grid is {self.grid}; it should be a whole number of clusters of {self.cluster}"
            )

    @property
    def dimensions(self) -> int:
        return max((axis + 1 for axis in range(3) if self.grid[axis] * self.block[axis] > 1), default=1)

    def hidden_arguments(self) -> dict[str, int]:
        """The hidden kernel arguments' values, by their kind in the metadata. Those not listed are zero."""
        values = {"hidden_grid_dims": self.dimensions, "hidden_dynamic_lds_size": self.dynamic_lds}
        for axis, count, size in zip("xyz", self.grid, self.block, strict=True):
            values |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        return values

    def packet(self, kernarg: int) -> np.ndarray:
        """HSA's kernel dispatch packet."""
        threads = (count * size & 0xFFFFFFFF for count, size in zip(self.grid, self.block, strict=True))
        fields = (self.dimensions, *self.block, *threads, self.scratch_bytes, self.lds_bytes, kernarg)
        packet = aligned_zeros(64)
        struct.pack_into("<2x4H2x5I8xQ", packet.data, 0, *fields)
        return packet
