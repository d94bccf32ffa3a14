"""A machine with Intel GPUs: the real SYCL runtime, and a mock Level Zero that runs kernels on OpenCL."""

import ctypes
import inspect
import os
import subprocess
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

from targets.intel import opencl, tools

from terrazzo.runtime.devices import aligned_workspace

_HERE = Path(__file__).parent
BUILD_FAILURE, _UNKNOWN = 0x70000004, 0x7FFFFFFE


def _library(folder, name, compiler, source, *options):
    command = [compiler, "-w", "-shared", "-fPIC", _HERE / source, *options, "-o", folder / name]
    subprocess.run([*command, f"-I{tools.DEBIAN}/include"], check=True)
    return ctypes.CDLL(str(folder / name))


def _give(address, value):
    c_uint64.from_address(address).value = value


class Machine:
    vendor, chips = "intel", ("xpu", "xpu", "xpu")

    def __init__(self, folder):
        libraries = tools.FOLDER / "lib"
        os.environ["OCL_ICD_FILENAMES"] = str(libraries / "libintelocl.so")
        opencl.runtime()
        options = f"-I{tools.FOLDER}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lsycl"
        self.sycl = _library(folder, "libsycl.so.mock", "c++", "queues.cpp", "-std=c++17", *options)
        for name in ("new_queue", "context_of", "device_of"):
            getattr(self.sycl, name).restype = c_void_p
        self.streams = [self.sycl.new_queue() for _ in self.chips]
        self.driver = _library(folder, "libze_loader.so.mock", "cc", "level_zero.c")
        self._callback = CFUNCTYPE(c_int, c_char_p, POINTER(c_uint64))(self._serve)
        c_void_p.in_dll(self.driver, "machine").value = ctypes.cast(self._callback, c_void_p).value
        self.objects, self.memory, self.lists, self.refusals, self.launches = [None], {}, [], {}, 0

    def _serve(self, action, words):
        method = getattr(self, action.decode())
        try:
            if action.decode() in self.refusals:
                return self.refusals[action.decode()]
            method(*words[: len(inspect.signature(method).parameters)])
        except BaseException:
            traceback.print_exc()
            return _UNKNOWN
        return 0

    def _new(self, handle, **fields):
        _give(handle, len(self.objects))
        self.objects.append(SimpleNamespace(**fields))

    def map(self, address, size, owner):
        """The runtime reaches all of the host's memory."""

    def drain(self, ordinal):
        """Launches have ended when they return."""

    def create_list(self, context, device, handle):
        self.lists.append((context, device))
        self._new(handle)

    def create_module(self, image, size, options, handle):
        assert ctypes.string_at(options).decode() in (opencl.OPTIONS, tools.OPTIONS)
        self._new(handle, code=ctypes.string_at(image, size))

    def create_kernel(self, module, symbol, handle):
        built = opencl.runtime().kernel(self.objects[module].code, ctypes.string_at(symbol).decode())
        self._new(handle, built=built, slots={}, reaches_memory=False)

    def set_threads(self, kernel, threads):
        self.objects[kernel].threads = threads

    def allow_addresses(self, kernel):
        self.objects[kernel].reaches_memory = True

    def set_argument(self, kernel, number, value):
        self.objects[kernel].slots[number] = value

    def launch(self, handle, x, y, z):
        kernel, self.launches = self.objects[handle], self.launches + 1
        assert kernel.reaches_memory
        slots = [kernel.slots[number] for number in range(len(kernel.slots))]
        opencl.runtime().run(kernel.built, slots, (x, y, z), kernel.threads)

    def allocate(self, size, result):
        address, self.memory[address] = aligned_workspace(size)
        _give(result, address)

    def free(self, address):
        del self.memory[address]
