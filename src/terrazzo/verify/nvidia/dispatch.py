"""One launch of a kernel: its shape, its arguments, and the image that holds those and its variables."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from terrazzo.verify.emulation.launches import (
    POINTER_BYTES,
    Buffer,
    Buffers,
    Sizes,
    aligned_zeros,
    encode_arguments,
    encode_buffers,
    encode_tensor,
    three_sizes,
    whole_number,
)
from terrazzo.verify.nvidia.native import state
from terrazzo.verify.nvidia.syntax import BITS, Float, Function, Name, Operand, Variable
from terrazzo.verify.nvidia.tensor_maps import TensorMap
from terrazzo.verify.nvidia.translation import Translation

MAX_THREADS, MAX_CLUSTER, MAX_CTAS, MAX_ACROSS = 1024, 16, (1 << 31) - 1, 65535
MAX_LOCAL_BYTES, MAX_IMAGE_BYTES = 64 << 10, 1 << 30


class Shape(NamedTuple):
    grid: Sizes  # In CTAs.
    block: Sizes
    cluster: Sizes
    dynamic_shared: int

    @classmethod
    def of(cls, program: Translation, grid: Any, block: Any, cluster: Any, dynamic_shared: Any) -> "Shape":
        """The shape of a launch of `program`. Raises for any that the driver would refuse."""
        cluster = program.kernel.directives.get("reqnctapercluster", 1) if cluster is None else cluster
        sizes = (
            three_sizes(grid, "grid", 0),
            three_sizes(block, "block", 1),
            three_sizes(cluster, "cluster", 1),
        )
        shape = cls(*sizes, whole_number(dynamic_shared, "dynamic_shared"))
        shape._check(program)
        return shape

    @property
    def clusters(self) -> Sizes:
        x, y, z = (size // step for size, step in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    @property
    def cta_warps(self) -> int:
        return -(-math.prod(self.block) // state.LANES)

    def _check(self, program: Translation) -> None:
        name, directives, target = program.kernel.name, program.kernel.directives, program.target
        threads = min(math.prod(directives.get("maxntid", [MAX_THREADS])), MAX_THREADS)
        ctas = min([*directives.get("maxclusterrank", ()), MAX_CLUSTER if target.number >= 90 else 1])
        shared = program.dynamic_shared_offset - state.FIRST_SHARED + self.dynamic_shared
        image = max((at + each.size for each, at in program.image.items()), default=0)
        for what, size, limit in (
            ("block has {} threads", math.prod(self.block), threads),
            ("cluster has {} CTAs", math.prod(self.cluster), ctas),
            ("grid has {} CTAs", math.prod(self.grid), MAX_CTAS),
            ("grid has {} along y or z", max(self.grid[1:]), MAX_ACROSS),
            ("static and dynamic_shared come to {} bytes", shared, target.shared_bytes),
            ("each thread has {} bytes of local memory", program.local_bytes, MAX_LOCAL_BYTES),
            ("the parameters and variables take {} bytes", image, MAX_IMAGE_BYTES),
        ):
            if size > limit:
                raise ValueError(f"{what.format(size)}; for {name} on {target.name} the limit is {limit}")
        for what, key, given in (
            ("block", "reqntid", self.block),
            ("cluster", "reqnctapercluster", self.cluster),
        ):
            if (required := directives.get(key)) and (*required, 1, 1)[:3] != given:
                raise ValueError(f"{what} is {given}, but {name} was compiled for {required}")
        if any(size % step for size, step in zip(self.grid, self.cluster, strict=True)):
            raise ValueError(
                f"grid is {self.grid}; it should be a whole number of clusters of {self.cluster}"
            )


class Arguments(NamedTuple):
    values: list[bytes]  # One for each parameter.
    buffers: list[Buffer]
    owners: list[Any]  # What keeps the buffers alive.


def parameter_sizes(kernel: Function) -> list[int]:
    return [each.size for each in kernel.parameters if isinstance(each, Variable)]


def pack_arguments(kernel: Function, args: Sequence[Any], others: Buffers) -> Arguments:
    """Matches `args` with the parameters. Several values may fill a struct, laid out as in C."""
    encoded, buffers, owners = encode_arguments(args)
    for at, each in enumerate(args):
        if isinstance(each, TensorMap):
            buffers.append(encode_tensor(each.tensor, f"the tensor of args[{at}]")[2])
    sizes, values, number = parameter_sizes(kernel), [], 0
    wrong_count = f"args has {len(args)} values, but {kernel.name} takes {len(sizes)} arguments"
    for size in sizes:
        data, alignment = b"", 1
        while len(data) + -len(data) % alignment < size:
            if number == len(encoded):
                raise ValueError(wrong_count)
            value, number = encoded[number] or bytes(POINTER_BYTES), number + 1
            own = min(len(value) & -len(value), POINTER_BYTES)
            data, alignment = data + bytes(-len(data) % own) + value, max(alignment, own)
            if len(data) > size or (len(encoded) == len(sizes) and len(data) < size):
                raise TypeError(f"args[{number - 1}] has {len(value)} bytes, but {kernel.name} takes {size}")
        values.append(data)
    if number < len(encoded):
        raise ValueError(wrong_count)
    further, their_owners = encode_buffers(others)
    return Arguments(values, buffers + further, owners + their_owners)


def load_image(program: Translation, arguments: Sequence[bytes]) -> tuple[np.ndarray, list[Buffer]]:
    """Lays out the parameters and the module's variables, which start afresh at each launch."""
    size = max((at + each.size for each, at in program.image.items()), default=0)
    image = aligned_zeros(size + state.GRANULE, 4096)

    def bits(value: Operand, width: int) -> int:
        if isinstance(value, Name) and isinstance(found := program.module.scope.find(value.text), Variable):
            return int(image.ctypes.data) + program.image[found] + value.offset
        if isinstance(value, Float):
            return value.as_width(max(width, 16))
        assert isinstance(value, int)
        return value

    given, buffers = dict(zip(program.kernel.parameters, arguments, strict=True)), []
    for variable, offset in program.image.items():
        width, stored = BITS[variable.type], image[offset : offset + variable.size]
        data = given.get(variable) or b"".join(
            (bits(value, width) % (1 << width)).to_bytes(width // 8, "little") for value in variable.initial
        )
        stored[: len(data)] = np.frombuffer(data, np.uint8)
        buffers.append(Buffer.of(variable.name, stored, variable.space == "global"))
    return image, [*buffers, Buffer.of("the module", image[:0])]
