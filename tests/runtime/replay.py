"""A pytest plugin that runs each emulated launch again on the real GPU, and lets the test judge that result.

It keeps the tests of the chips whose code this GPU runs, and counts the launches whose every bit is the
emulator's. The emulator goes first, so a kernel that would hang or fault never reaches the GPU.
"""

import ctypes
import re
import struct
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from terrazzo.host import abi
from terrazzo.host.devices import Device
from terrazzo.host.provider import use_target
from terrazzo.runtime.gpus.gpu import DEFAULT_STREAM, GpuProgram, find_gpus, gpu_at
from terrazzo.runtime.streams.queues import raise_first
from terrazzo.targets.registry import CHIPS
from terrazzo.verify.emulation.launches import Emulator

PAGE = 4096
Launcher = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_char_p)
ANY_CHIP = re.compile("|".join(CHIPS))


def runnable_chips(gpu):
    return {
        name
        for name, chip in CHIPS.items()
        if chip.backend.driver == gpu.device.vendor and gpu.fit(name, chip.backend.forward_architecture())
    }


def bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def host_memory(regions):
    """The bytes that the regions span, as arrays that do not overlap."""
    spans = []
    for start, end in sorted((each.address, each.address + each.size) for each in regions if each.size):
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return [bytes_at(start, end - start) for start, end in spans]


def launch_alone(gpu, kernel, slots):
    """Launch a kernel through a program that does nothing else."""
    packed = struct.pack(f"={len(slots)}Q", *slots)
    entry = abi.Entry(
        lambda context, _: Launcher(abi.Context.from_address(context).launch)(context, 0, packed)
    )
    with mock.patch.object(gpu, "target", kernel.target), use_target(None):
        GpuProgram(gpu, ctypes.cast(entry, ctypes.c_void_p).value, [kernel]).run(b"")
        raise_first(gpu.wait())


def run_on_gpu(gpu, launch, memory, contents):
    """Run a launch as if `memory` held `contents`, and write the results into those."""
    size = PAGE + sum(len(each) + 2 * PAGE for each in memory)
    (block, _owner), staging = gpu.allocate(size), gpu.fetch("allocate_pinned", size)
    staged, slots, offsets, end = bytes_at(staging, size), list(launch.arguments), [], 0
    for array, content in zip(memory, contents, strict=True):
        start = array.ctypes.data
        offsets.append(offset := end + PAGE + (start - block - end) % PAGE)  # keeps the alignment
        staged[offset : (end := offset + len(array))] = content
        for number, slot in enumerate(launch.arguments):
            if start <= slot <= start + len(array):
                slots[number] = block + offset + slot - start
    gpu.call("copy", block, staging, size, DEFAULT_STREAM)
    launch_alone(gpu, launch.kernel, [*launch.grid, *slots])
    gpu.call("copy", staging, block, size, DEFAULT_STREAM)
    gpu.synchronize()
    for offset, content in zip(offsets, contents, strict=True):
        content[:] = staged[offset : offset + len(content)]
    gpu.call("free_pinned", staging)


class Replay:
    def __init__(self, gpu):
        self.gpu, self.chips = gpu, runnable_chips(gpu)
        self.launches, self.inexact = Counter(), Counter()

    def pytest_collection_modifyitems(self, items):
        def is_wanted(item):
            way = (
                item.name if ANY_CHIP.search(item.name) else f"{item.name} {getattr(item.module, 'WAY', '')}"
            )
            chips = ANY_CHIP.findall(way)
            return "simulated" not in way and (self.chips.intersection(chips) if chips else "emulated" in way)

        items[:] = filter(is_wanted, items)

    @pytest.fixture(autouse=True)
    def replayed(self, request):
        emulate = Emulator.run

        def run(device, launch):
            *regions, errors = launch.memory
            memory = host_memory(regions)
            results = [each.copy() for each in memory]
            emulate(device, launch)
            has_failed = ctypes.c_int64.from_address(errors.address).value
            if device.target.name not in self.chips or has_failed or launch.kernel.prints:
                return
            with mock.patch.object(Emulator, "run", emulate):  # a mock GPU runs on it
                run_on_gpu(self.gpu, launch, memory, results)
            differing = [pair for pair in zip(memory, results, strict=True) if not np.array_equal(*pair)]
            for emulated, result in differing:
                emulated[:] = result
            request.node.user_properties.append(
                ("replay", (device.target.name, launch.kernel.name, bool(differing)))
            )

        with mock.patch.object(Emulator, "run", run):
            yield

    def pytest_runtest_logreport(self, report):
        for key, value in report.user_properties if report.when == "teardown" else ():
            if key == "replay":
                chip, kernel, differs = value
                self.launches[chip] += 1
                self.inexact[chip, kernel] += differs

    def pytest_terminal_summary(self, terminalreporter):
        for chip, count in sorted(self.launches.items()):
            inexact = {kernel: n for (each, kernel), n in sorted(self.inexact.items()) if each == chip and n}
            terminalreporter.write_line(
                f"{chip} on {self.gpu.name}: {count - sum(inexact.values())} of {count} launches gave the "
                f"emulator's bits; the others: {inexact}"
            )


def pytest_configure(config):
    gpus = [each for each in find_gpus() if each["supported"]]
    if not gpus:
        raise pytest.UsageError("replaying the emulated tests needs a supported GPU")
    vendor = "nvidia" if gpus[0]["device"].startswith("cuda") else "amd"
    config.pluginmanager.register(Replay(gpu_at(Device(vendor, 0))))
