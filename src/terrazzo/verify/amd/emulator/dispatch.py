"""One launch of a kernel: its options, its shape, its kernarg segment, and the memory that it may touch."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import Argument, Kernel
from terrazzo.verify.emulation.launches import (
    POINTER_BYTES,
    Buffer,
    Buffers,
    Sizes,
    aligned_zeros,
    encode_arguments,
    encode_buffers,
    three_sizes,
    whole_number,
)

MAX_THREADS, MAX_CLUSTER, MAX_WORKGROUPS, MAX_SCRATCH_BYTES = 1024, 16, (1 << 32) - 1, 256 << 10
_MAX_PACKED_ID = 1 << 16  # gfx12 holds a workgroup's y and z in one register.
_DYNAMIC_STACK_BYTES = 4096
MAX_KERNARG_BYTES = 1 << 20
_CACHE_LINE = 64  # Compilers load whole groups of arguments, past the last one.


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
        stack = _DYNAMIC_STACK_BYTES if descriptor.has_dynamic_stack else 0
        sizes = (
            three_sizes(grid, "grid", 0),
            three_sizes(block, "block", 1),
            three_sizes(cluster, "cluster", 1),
        )
        shape = cls(*sizes, dynamic_lds, descriptor.lds_bytes + dynamic_lds, descriptor.scratch_bytes + stack)
        shape._check(kernel)
        return shape

    @property
    def clusters(self) -> Sizes:
        x, y, z = (size // step for size, step in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    def _check(self, kernel: Kernel) -> None:
        chip, name = CHIPS[kernel.chip], kernel.name
        declared = kernel.metadata.get(".max_flat_workgroup_size")
        threads = min(declared, MAX_THREADS) if isinstance(declared, int) else MAX_THREADS
        limits = (
            ("block has {} threads", math.prod(self.block), threads),
            ("cluster has {} workgroups", math.prod(self.cluster), MAX_CLUSTER if chip.has_clusters else 1),
            ("grid has {} workgroups", math.prod(self.grid), MAX_WORKGROUPS),
            ("grid has {} along y or z", max(self.clusters[1:]) * (chip.generation >= 12), _MAX_PACKED_ID),
            ("static and dynamic_lds come to {} bytes", self.lds_bytes, chip.lds_bytes),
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

    def waves(self, kernel: Kernel) -> int:
        """The waves of one workgroup."""
        return -(-math.prod(self.block) // kernel.descriptor.wave_size)

    def workgroup(self, cluster: int, rank: int) -> Sizes:
        """The coordinates of a workgroup, from its cluster's number and its own within that."""
        first = np.multiply(np.unravel_index(cluster, self.clusters, order="F"), self.cluster)
        x, y, z = (first + np.unravel_index(rank, self.cluster, order="F")).tolist()
        return x, y, z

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


class Arguments(NamedTuple):
    data: bytes
    buffers: list[Buffer]
    owners: list[Any]  # What keeps the buffers alive.


def _declared(kernel: Kernel, count: int) -> list[Argument]:
    """The kernel's explicit arguments. A caller may leave out the padding that hand-written kernels list."""
    explicit = [each for each in kernel.arguments if not each.kind.startswith("hidden")]
    unpadded = [each for each in explicit if not _is_padding(each)]
    return unpadded if count == len(unpadded) else explicit


def _is_padding(argument: Argument) -> bool:
    return argument.name.lower().lstrip("_").startswith("pad")


def pack_arguments(kernel: Kernel, args: Sequence[Any] | bytes, buffers: Buffers = ()) -> Arguments:
    """Lays `args` out for the kernarg segment, as the kernel's metadata describes it. Bytes go as they are.

    `buffers` are further tensors that the kernel may touch.
    """
    if isinstance(args, bytes | bytearray | memoryview):
        packed = Arguments(bytes(args), [], [])
    else:
        encoded, reached, owners = encode_arguments(args)
        data = _as_declared(kernel, encoded) if kernel.arguments else _in_turn(encoded)
        packed = Arguments(data, reached, owners)
    further, their_owners = encode_buffers(buffers)
    return Arguments(packed.data, packed.buffers + further, packed.owners + their_owners)


def _in_turn(values: list[bytes], data: bytes = b"") -> bytes:
    """Appends `values` to `data` as the fields of a C struct. An empty value is a null pointer."""
    for value in values:
        value = value or bytes(POINTER_BYTES)
        data += bytes(-len(data) % min(len(value) & -len(value), POINTER_BYTES)) + value
    return data


def _as_declared(kernel: Kernel, values: list[bytes]) -> bytes:
    """Packs `values` at the metadata's offsets. Several values may fill one argument, such as a struct."""
    declared, data, number = _declared(kernel, len(values)), b"", 0
    wrong_count = f"args has {len(values)} values, but {kernel.name} takes {len(declared)} arguments"
    for argument in declared:
        end, first = _check_size(kernel, argument.offset + argument.size), number
        data = data.ljust(argument.offset, b"\0")
        while len(data) < end:
            if number == len(values):
                raise ValueError(wrong_count)
            value = values[number] or bytes(argument.size if _is_padding(argument) else POINTER_BYTES)
            is_whole = number == first and len(value) == argument.size
            data, number = data + value if is_whole else _in_turn([value], data), number + 1
            is_pointer = argument.kind == "global_buffer"
            if len(data) > end or (not is_whole and (is_pointer or len(values) <= len(declared))):
                wanted = "a tensor or None" if is_pointer else f"{argument.size} bytes"
                raise TypeError(
                    f"args[{number - 1}] has {len(value)} bytes, but {kernel.name} takes {wanted}"
                )
    if number < len(values):
        raise ValueError(wrong_count)
    return data


def _check_size(kernel: Kernel, size: int) -> int:
    if not 0 <= size <= MAX_KERNARG_BYTES:
        raise ValueError(
            f"the arguments of {kernel.name} take {size} bytes; the limit is {MAX_KERNARG_BYTES}"
        )
    return size


def kernarg_segment(kernel: Kernel, explicit: bytes, shape: Shape) -> np.ndarray:
    ends = [each.offset + each.size for each in kernel.arguments]
    size = _check_size(kernel, max(len(explicit), kernel.descriptor.kernarg_bytes, *ends))
    segment, hidden = aligned_zeros(size + -size % _CACHE_LINE), shape.hidden_arguments()
    segment[: len(explicit)] = np.frombuffer(explicit, np.uint8)
    for each in kernel.arguments:
        if each.kind in hidden and each.offset >= 0 and each.size > 0:
            value = hidden[each.kind] % 256**each.size
            segment[each.offset : each.offset + each.size] = list(value.to_bytes(each.size, "little"))
    return segment
