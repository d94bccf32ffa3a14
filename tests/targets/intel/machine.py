"""A machine with Intel GPUs: the real SYCL runtime on the CPU, which queues.cpp makes pass for a GPU."""

import ctypes
import inspect
import os
import subprocess
import traceback
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from targets.intel import opencl, tools


def _give(address, value):
    c_uint64.from_address(address).value = value


class Machine:
    vendor, chips = "intel", ("xpu", "xpu")

    def __init__(self, folder):
        libraries, library = tools.FOLDER / "lib", folder / "libsycl.so.9.mock"
        os.environ["OCL_ICD_FILENAMES"] = str(libraries / "libintelocl.so")
        opencl.runtime()
        command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", Path(__file__).with_name("queues.cpp")]
        command += [f"-I{tools.FOLDER}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lsycl"]
        subprocess.run([*command, "-o", library], check=True)
        self.sycl = ctypes.CDLL(str(library))
        self.sycl.new_queue.restype = self.sycl.add_gate.restype = c_void_p
        self.streams = [self.new_queue() for _ in self.chips]
        self._callbacks = [self._serve(self.prepare), self._serve(self.change_options)]
        self.memory, self.in_use, self.more_options = [], {}, b""

    def _serve(self, method):
        def serve(*words):
            try:
                method(*words)
            except BaseException:
                traceback.print_exc()
                return 1
            return 0

        callback = CFUNCTYPE(c_int, *[c_uint64] * len(inspect.signature(method).parameters))(serve)
        c_void_p.in_dll(self.sycl, method.__name__).value = ctypes.cast(callback, c_void_p).value
        return callback

    def prepare(self, image, size, module, module_size):
        self._image = ctypes.string_at(image, size)
        self._module, self._options = opencl.prepared(self._image)
        _give(module, ctypes.cast(self._module, c_void_p).value)
        _give(module_size, len(self._module))

    def change_options(self, given, changed):
        assert ctypes.string_at(given).decode() in (opencl.OPTIONS, tools.options_for(self._image))
        self._options += self.more_options
        _give(changed, ctypes.cast(self._options, c_void_p).value)

    def new_queue(self, is_in_order=True, has_own_context=False):
        return self.sycl.new_queue(is_in_order, has_own_context)

    def map(self, address, size, owner):
        """Kernels reach all of the host's memory. PyTorch would reuse it only in a queue's order."""
        self.memory.append(owner)

    def drain(self, ordinal):
        self.sycl.wait_for(c_void_p(self.streams[ordinal]))

    def copy(self, to, source):
        """Queue a copy on the first GPU's current stream, as PyTorch does its own work."""
        self.memory.append(source)
        addresses = self.streams[0], to.data_ptr(), source.data_ptr()
        self.sycl.copy(*map(c_void_p, addresses), c_size_t(to.nbytes))

    @contextmanager
    def held_up(self):
        """Keep the first GPU's current stream from running what is queued meanwhile."""
        gate = self.sycl.add_gate(c_void_p(self.streams[0]))
        try:
            yield
        finally:
            self.sycl.open_gate(c_void_p(gate))
