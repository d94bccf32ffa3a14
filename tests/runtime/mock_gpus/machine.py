"""Mock GPUs behind the mock drivers. Work waits in a queue until the host synchronises, as it may on a GPU.

Kernels run on the emulators: AMD's code objects, and the PTX that a cubin was assembled from.
"""

import ctypes
import subprocess
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from runtime.mock_gpus.scheduler import Scheduler

import terrazzo as tz
from terrazzo.host.abi import MAX_MAP_RANK, TensorMapSlots
from terrazzo.host.devices import Device
from terrazzo.host.regions import Region
from terrazzo.host.scopes import PRIVATE, use_scope
from terrazzo.runtime.devices import Launch
from terrazzo.runtime.gpus.gpu import gpu_at
from terrazzo.verify.nvidia import tensor_maps

INVALID, OUT_OF_MEMORY = 1, 2  # in both vendors' numbering
MEMORY_BYTES = 1 << 32
UNITS = 4
DRIVERS = {
    "amd": ("hip.c", "triton", "triton/backends/amd/include", "libamdhip64.so.7"),
    "nvidia": ("cuda.c", "nvidia-cuda-runtime", "nvidia/cu13/include", "libcuda.so.1"),
}

# Devices take the last region for the error record; here that lies in mapped memory.
_UNUSED_RECORD = Region("nothing", 0, tz.uint8, (0,), (1,), False)
_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_word, _int = ctypes.c_uint64.from_address, ctypes.c_int.from_address


def _words(address, count):
    return (ctypes.c_uint64 * count).from_address(address)


@dataclass
class Function:
    ordinal: int
    image: int
    symbol: str
    shared_limit: int = 48 << 10

    @property
    def is_ptx(self):
        return ctypes.string_at(self.image, 4) != b"\x7fELF"


class Launched(NamedTuple):
    symbol: str
    ordinal: int
    stream: int
    grid: tuple[int, ...]
    cluster: tuple[int, ...]
    shared_bytes: int


def build_driver(vendor, folder):
    """Compile and load a vendor's mock driver. It then answers to the real library's name."""
    source, package, headers, name = DRIVERS[vendor]
    include, library = metadata.distribution(package).locate_file(headers), folder / name
    command = ["cc", "-shared", "-fPIC", "-Werror=incompatible-pointer-types", f"-I{include}", "-o", library]
    subprocess.run([*command, f"-Wl,-soname,{library.name}", Path(__file__).with_name(source)], check=True)
    return ctypes.CDLL(str(library))


class Machine(Scheduler):
    def __init__(self, vendor, chips, library):
        super().__init__()
        self.vendor, self.chips, self.library = vendor, chips, library
        # NVIDIA's driver starts with no context, and AMD's on the first GPU.
        self.contexts = [None if vendor == "nvidia" else 0]
        self.functions, self.launched, self.pinned = [], [], set()
        self.memory, self.pooled = {}, {}
        self.synchronisations = 0
        self.refusals, self.mistakes = {}, []
        self.hook = _HOOK(self.serve)
        ctypes.c_void_p.in_dll(library, "machine").value = ctypes.cast(self.hook, ctypes.c_void_p).value

    def serve(self, name, words):
        action = getattr(self, name.decode())
        try:
            assert not self.is_in_host_function, f"a host function calls the driver: {name.decode()}"
            return self.refusals.get(name.decode()) or action(*words[: action.__code__.co_argcount - 1]) or 0
        except Exception as error:
            self.mistakes.append(error)
            return INVALID

    @property
    def ordinal(self):
        assert self.contexts[-1] is not None, "no context is current"
        return self.contexts[-1]

    def map(self, address, size, owner):
        """Makes host memory a GPU's."""
        if size:
            self.memory[address] = Region("memory", address, tz.uint8, (size,), (1,), True), owner

    def count(self, result):
        _int(result).value = len(self.chips)

    def describe(self, ordinal, name, chip, units):
        for address, text in ((name, b"Mock GPU"), (chip, self.chips[ordinal].encode())):
            ctypes.memmove(address, text, len(text) + 1)
        _int(units).value = UNITS

    def push(self, ordinal):
        self.contexts.append(ordinal)

    def pop(self):
        self.contexts.pop()

    def get_current(self, result):
        _int(result).value = self.ordinal

    def set_current(self, ordinal):
        self.contexts[-1] = ordinal

    def exchange_capture_mode(self, mode, relaxed):
        self.capture_mode, _int(mode).value, self.relaxed = _int(mode).value, self.capture_mode, relaxed

    def load(self, result, image):
        self.check_outside_capture()
        assert ctypes.string_at(image, 4) == b"\x7fELF" or b"\n.target sm_" in ctypes.string_at(image)
        _word(result).value = image

    def get_function(self, result, module, symbol):
        self.functions.append(Function(self.ordinal, module, ctypes.string_at(symbol).decode()))
        _word(result).value = len(self.functions)

    def allow_shared_bytes(self, function, size):
        self.functions[function - 1].shared_limit = size

    def new_memory(self, result, size):
        memory = np.full(size + 256, 0xA5, np.uint8)
        _word(result).value = address = memory.ctypes.data + -memory.ctypes.data % 256
        self.map(address, size, memory)
        return address

    def allocate(self, result, size, stream):
        if size > MEMORY_BYTES:
            return OUT_OF_MEMORY
        self.pooled[self.new_memory(result, size)] = self.ordinal

    def free(self, address, stream):
        assert self.pooled.pop(address) == self.ordinal
        self.enqueue(stream, partial(self.memory.pop, address))

    def memory_info(self, free, total):
        used = sum(self.memory[at][0].size for at, ordinal in self.pooled.items() if ordinal == self.ordinal)
        _word(free).value, _word(total).value = MEMORY_BYTES - used, MEMORY_BYTES

    def allocate_mapped(self, result, size):
        self.check_outside_capture()
        self.pinned.add(self.new_memory(result, size))

    def free_mapped(self, address):
        self.pinned.remove(address)
        del self.memory[address]

    def copy(self, to, source, size, stream):
        def move():
            for address in (to, source):
                assert any(0 <= address - at <= each.size - size for at, (each, _) in self.memory.items()), (
                    "the memory is pageable, or has been freed"
                )
            ctypes.memmove(to, source, size)

        self.enqueue(stream, move)

    def encode_map(self, result, address, itemsize, rank, swizzle, sizes, strides, box, steps):
        """A map is opaque, so the mock's holds the slots that the emulator takes."""
        sizes, strides = _words(sizes, rank), _words(strides, rank - 1)
        box, steps = (list((ctypes.c_uint32 * rank).from_address(each)) for each in (box, steps))
        tensor_maps.encode(address, f"uint{8 * itemsize}", sizes, strides, box, swizzle)
        assert {*steps, *box[2:]} == {1}
        padding = [0] * (MAX_MAP_RANK - rank)
        fields = address, itemsize, rank, swizzle, *(*box, 1)[:2], *sizes, *padding, *strides, *padding, 0
        _words(result, TensorMapSlots.COUNT)[:] = fields
        last = sum((size - 1) * stride for size, stride in zip(sizes, (itemsize, *strides), strict=True))
        if last + itemsize < 128 << 10:  # the bug in the release notes of NVIDIA's driver 595
            _words(result, 2)[1] |= 1 << 21

    def launch(self, handle, across, down, deep, threads, shared_bytes, stream, pointers, x, y, z):
        function, grid = self.functions[handle - 1], (across, down, deep)
        loaded = gpu_at(Device(self.vendor, self.ordinal)).loaded
        kernel = next(kernel for kernel, native in loaded.items() if native.function == handle)
        code = kernel.binary.assembly.encode() if function.is_ptx else kernel.binary.code
        assert function.ordinal == self.ordinal and ctypes.string_at(function.image, len(code)) == code
        x, y, z = kernel.cluster if self.vendor == "nvidia" else (x, y, z)  # a cubin holds its own
        assert (threads, (x, y, z)) == (kernel.threads, kernel.cluster)
        assert function.shared_limit >= shared_bytes == (self.vendor == "nvidia") * kernel.shared_bytes
        maps = [TensorMapSlots.COUNT] * kernel.tensor_maps
        counts = [1] * (3 + kernel.parameters - sum(maps)) + maps + [1]
        places = zip(_words(pointers, len(counts)), counts, strict=True)
        slots = tuple(slot for address, count in places for slot in _words(address, count))
        assert slots[:3] == grid
        self.launched.append(Launched(function.symbol, self.ordinal, stream, grid, (x, y, z), shared_bytes))
        self.enqueue(stream, partial(self.run, kernel, slots))

    def run(self, kernel, slots):
        memory = tuple(region for region, _ in self.memory.values())
        with tz.emulate(kernel.target.name) as device:
            pass
        with use_scope(PRIVATE):
            device.run(Launch(kernel, slots, (*memory, _UNUSED_RECORD)))

    def synchronize(self):
        assert not self.is_capturing and not self.captured_streams, "this ends a graph's capture"
        self.synchronisations += 1
        self.drain(self.ordinal)
