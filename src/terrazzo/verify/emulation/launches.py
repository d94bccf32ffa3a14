"""What a launch needs on either emulator: its options and arguments, and turns for its clusters."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from terrazzo.host.provider import target_named, use_target
from terrazzo.host.tensors import adopt
from terrazzo.runtime.devices import HostDevice, Launch
from terrazzo.verify.emulation.native import rows

POINTER_BYTES = 8
_SLICE = 1 << 20  # Instructions between returns to Python, where Ctrl-C takes effect.
_RESIDENT_BYTES, MAX_RESIDENT = 2 << 30, 512
_NEAR_BYTES = 1 << 32

Sizes = tuple[int, int, int]
Buffers = Sequence[Any] | Mapping[str, Any]


def whole_number(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is {value!r:.80}; it should be an int")
    if value < least:
        raise ValueError(f"{name} is {value}; it should be at least {least}")
    return int(value)


class Options(NamedTuple):
    races: bool
    max_instructions: int  # For one workgroup, or one cluster.

    @classmethod
    def of(cls, races: Any, max_instructions: Any) -> "Options":
        if not isinstance(races, bool):
            raise TypeError(f"races is {races!r:.80}; it should be True or False")
        return cls(races, min(whole_number(max_instructions, "max_instructions", 1), 1 << 62))


class Buffer(NamedTuple):
    name: str
    address: int
    size: int
    writable: bool

    @classmethod
    def of(cls, name: str, array: np.ndarray, writable: bool = False) -> "Buffer":
        return cls(name, array.ctypes.data, array.nbytes, writable)


def aligned_zeros(size: int, alignment: int = 256) -> np.ndarray:
    return aligned(np.zeros, size, alignment)


def aligned(allocate: Callable[..., np.ndarray], size: int, alignment: int = 256) -> np.ndarray:
    memory = allocate(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def three_sizes(value: Any, name: str, least: int) -> Sizes:
    given = value if isinstance(value, tuple | list) else [value]
    sizes = [whole_number(size, name, least) for size in given]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} is {value}; it should have 1 to 3 sizes")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def encode_tensor(tensor: Any, name: str) -> tuple[Any, int, Buffer]:
    """Returns the tensor to keep alive, its address, and the buffer that spans all its elements."""
    tensor, library = adopt(tensor, name)
    if isinstance(tensor, np.ndarray):  # Of any dtype, also those that the language lacks.
        if tensor.dtype.hasobject:
            raise TypeError(f"{name} holds Python objects; it should hold numbers")
        address, size, strides = tensor.ctypes.data, tensor.itemsize, tensor.strides
    else:
        torch: Any = sys.modules.get("torch")
        is_narrow = torch is not None and torch.is_tensor(tensor) and tensor.itemsize == 1
        signature, (address, *layout) = library.read(tensor.view(torch.uint8) if is_narrow else tensor, name)
        if signature.device is not None:
            raise ValueError(f"{name} is on a GPU; the emulator takes tensors on the CPU")
        size = signature.dtype.itemsize
        strides = tuple(stride * size for stride in layout[signature.ndim :])
    reaches = [(count - 1) * stride for count, stride in zip(tensor.shape, strides, strict=True)]
    lowest = address + sum(min(reach, 0) for reach in reaches)
    span = 0 if 0 in tensor.shape else sum(map(abs, reaches)) + size
    return tensor, address, Buffer(name, lowest, span, library.is_writable(tensor))


def encode_arguments(args: Sequence[Any]) -> tuple[list[bytes], list[Buffer], list[Any]]:
    """Returns each argument's bytes (none for a null pointer), the tensors' buffers, and their owners."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}; it should be a list or a tuple")
    encoded, buffers, owners = [], [], []
    for number, value in enumerate(args):
        name = f"args[{number}]"
        if isinstance(value, np.generic | bytes):
            encoded.append(bytes(value) if isinstance(value, bytes) else value.tobytes())
        elif isinstance(value, int | float):
            raise TypeError(f"{name} is the Python number {value}; give it a width, as in np.int32({value})")
        elif value is None:
            encoded.append(b"")
        else:
            owner, address, buffer = encode_tensor(value, name)
            encoded.append(address.to_bytes(POINTER_BYTES, "little"))
            buffers.append(buffer)
            owners.append(owner)
    return encoded, buffers, owners


def encode_buffers(tensors: Buffers) -> tuple[list[Buffer], list[Any]]:
    """Returns the buffers of further tensors that a kernel may touch, and their owners."""
    if not isinstance(tensors, tuple | list | Mapping):
        raise TypeError(f"buffers is a {type(tensors).__name__}; it should be a list or a dict of tensors")
    named = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
    encoded = [encode_tensor(tensor, f"buffers[{key!r}]") for key, tensor in named if tensor is not None]
    return [buffer for _, _, buffer in encoded], [owner for owner, _, _ in encoded]


def whereabouts(address: int, buffers: Sequence[Buffer], is_read_only: bool) -> str:
    """Ends the sentence about a wild global access, with the nearest buffer."""
    nearest = min(
        buffers, key=lambda each: max(each.address - address, address - each.address - each.size + 1)
    )
    offset = address - nearest.address
    if is_read_only:
        return f"and writes to {nearest.name}, which is read-only"
    if abs(offset) > nearest.size + _NEAR_BYTES:
        return "far from every buffer"
    return f"which is offset {offset} in {nearest.name}, of {nearest.size} bytes"


class Resident:
    """A machine that holds one cluster at a time, and takes the launch's next when that one ends."""

    status: np.ndarray
    nbytes: int

    @property
    def age(self) -> int:
        """The instructions that this machine's current cluster has run."""
        return int(self.status[rows.AGE])

    @property
    def executed(self) -> int:
        return int(self.status[rows.EXECUTED])

    @property
    def is_idle(self) -> bool:
        return not self.status[rows.LIVE_WAVES]

    def run(self, fuel: int) -> None:
        """Runs about `fuel` instructions."""
        raise NotImplementedError


def run_grid(new_machine: Callable[[], Resident], clusters: np.ndarray) -> int:
    """Runs the clusters from `clusters[0]` up to `clusters[1]`, and returns the instructions executed."""
    machines, executed = [new_machine()], 0
    most = min(_RESIDENT_BYTES // machines[0].nbytes, MAX_RESIDENT)
    while machines:
        # The oldest has half of the time, so that an endless loop is found as soon in a large grid.
        oldest, share = max(machines, key=lambda machine: machine.age), _SLICE // len(machines)
        with use_target(None):
            for machine in machines:
                machine.run(_SLICE if machine is oldest else share)
        unstarted = int(clusters[1] - clusters[0])
        if not unstarted:
            executed += sum(machine.executed for machine in machines if machine.is_idle)
            machines = [machine for machine in machines if not machine.is_idle]
        elif oldest.age >= _SLICE and all(machine.age >= share for machine in machines):
            # They may be polling for a workgroup that the chip would be running beside them.
            more = min(len(machines), unstarted, most - len(machines))
            machines += [new_machine() for _ in range(more)]
    return executed


class Emulator(HostDevice):
    """The device of `tz.emulate`. `launches` and `instructions` count what it has run."""

    def __init__(
        self, target: str, options: Options, run: Callable[[Launch, list[Buffer], Options], int]
    ) -> None:
        super().__init__(target_named(target))
        self._options, self._run = options, run
        self.launches = self.instructions = 0

    def run(self, launch: Launch) -> None:
        buffers = [Buffer(each.name, each.address, each.size, each.is_written) for each in launch.memory]
        self.instructions += self._run(launch, buffers, self._options)
        self.launches += 1
