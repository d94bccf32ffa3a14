"""Runs xpu's SPIR-V on Intel's OpenCL runtime for CPUs.

That has no DPAS, so each module is linked, unchanged, with one that defines the DPAS functions by the atoms'
bodies.
"""

import ctypes
import functools
import os
import re
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest
from targets.intel import tools
from targets.intel.unoptimized import can_run_unoptimized, unoptimized

from terrazzo.ir.types import vector_type
from terrazzo.passes import lower_atom
from terrazzo.runtime.devices import HostDevice, use_device
from terrazzo.targets.gpu.emitter import as_word_type
from terrazzo.targets.intel.backend import IntelEmitter
from terrazzo.targets.intel.xpu import XPU

OPTIONS = tools.EXACT_DIVISION  # a CPU has no choice of registers
_CPU, _BUILD_LOG = 2, 0x1183
# The runtime takes 20 times as long to optimise a module as to translate it, and minutes for the largest.
_OPTIMIZED_BYTES = int(os.environ.get("TERRAZZO_XPU_OPTIMIZED_BYTES", 32 << 10))


def configure():
    os.environ["CL_CONFIG_CPU_FORCE_LOCAL_MEM_SIZE"] = f"{XPU.shared_bytes >> 10}KB"
    # Where its pass sycl-kernel-reduce-cross-barrier-values copies instructions, it reads stale memory, and
    # crashes now and then. With glibc's MALLOC_PERTURB_, it does so each time on the `sample` operator.
    os.environ["CL_CONFIG_LLVM_OPTIONS"] = "-sycl-barrier-copy-instruction-threshold=0"


def function_of(atom):
    return re.search(r"@(\w+)", atom.llvm)[1]


class _BodyEmitter(IntelEmitter):
    """Writes an atom's body as the function that the atom's text calls."""

    def function_text(self, atom):
        a, b, c = self.kernel.body.params
        passed = vector_type(XPU.atoms[0].operand_dtype, 8), as_word_type(b.type), c.type
        for var, type, name in zip((a, b, c), passed, ("%a", "%b", "%c"), strict=True):
            lanes = self.from_lanes(type, self.from_llvm_vector(type, name))
            self.values[var] = self.recast(lanes, type, var.type)
        self.block(self.kernel.body)
        parameters = ", ".join(
            f"{self.spell(type)} %{name}" for type, name in zip(passed, "abc", strict=True)
        )
        head = f"define spir_func {self.spell(c.type)} @{function_of(atom)}({parameters}) noinline #0 {{"
        return "\n".join(
            [*self.module.definitions, head, self.text(), "}", "attributes #0 = {convergent nounwind}"]
        )

    def emit_thread_id(self, op):
        """A body asks only for its lane. spirv-link would not merge the kernel's variable with this one's."""
        return self.let(f"zext i32 {self.builtin('i32', '_Z22get_sub_group_local_idv')} to i64")

    def shuffle_word(self, word, lane):
        """The runtime compiles a broadcast far more quickly than a shuffle."""
        if not lane.isdigit():
            return super().shuffle_word(word, lane)
        value = self.builtin("i32", "_Z19sub_group_broadcastij", f"i32 {word}", f"i32 {lane}")
        self.lines[-1] += " willreturn memory(read)"
        return value

    def emit_return(self, op):
        lanes = [self.values[each] for each in self.scalars(*op.operands)]
        type = op.operands[0].type
        self.do(f"ret {self.spell(type)} {self.to_llvm_vector(type.dtype, lanes)}")


@functools.cache
def body_module(atom):
    text = _BodyEmitter(lower_atom(atom, XPU), XPU).function_text(atom)
    return XPU.backend.assemble({"llvm": text})[0]


def prepared(module):
    """Validate a module. Return it as the runtime takes it, and the options to build it with."""
    tools.validate(module)
    is_large = len(module) > _OPTIMIZED_BYTES
    if bodies := [body_module(atom) for atom in XPU.atoms if function_of(atom).encode() in module]:
        module = tools.link(module, *bodies)
    if not (is_large and can_run_unoptimized(module)):
        return module, OPTIONS.encode()
    return unoptimized(module), f"{OPTIONS} -cl-opt-disable".encode()


class Runtime:
    """One context and one queue. Its kernels reach any of the process's memory."""

    def __init__(self):
        configure()
        self.library = ctypes.CDLL(str(tools.FOLDER / "lib/libintelocl.so"))
        platform, self.device = c_void_p(), c_void_p()
        self.call("clGetPlatformIDs", 1, byref(platform), None)
        self.call("clGetDeviceIDs", platform, c_uint64(_CPU), 1, byref(self.device), None)
        self.context = self.create("clCreateContext", None, 1, byref(self.device), None, None)
        self.queue = self.create("clCreateCommandQueueWithProperties", self.context, self.device, None)

    def call(self, name, *arguments):
        status = getattr(self.library, name)(*arguments)
        assert not status, f"{name} failed with {status}"

    def create(self, name, *arguments):
        function, status = getattr(self.library, name), c_int()
        function.restype = c_void_p
        handle = function(*arguments, byref(status))
        assert not status.value, f"{name} failed with {status.value}"
        return c_void_p(handle)

    @functools.cache  # noqa: B019
    def kernel(self, module, symbol):
        module, options = prepared(module)
        program = self.create("clCreateProgramWithIL", self.context, module, c_size_t(len(module)))
        if self.library.clBuildProgram(program, 1, byref(self.device), options, None, None):
            log = ctypes.create_string_buffer(1 << 20)
            self.call(
                "clGetProgramBuildInfo", program, self.device, _BUILD_LOG, c_size_t(len(log)), log, None
            )
            raise AssertionError(f"{symbol} did not build: {log.value.decode()[:2000]}")
        return self.create("clCreateKernel", program, symbol.encode())

    def run(self, kernel, slots, grid, threads):
        for number, slot in enumerate(slots):
            self.call("clSetKernelArg", kernel, number, c_size_t(8), byref(c_uint64(slot)))
        whole, group = (c_size_t * 3)(grid[0] * threads, *grid[1:]), (c_size_t * 3)(threads, 1, 1)
        self.call("clEnqueueNDRangeKernel", self.queue, kernel, 3, None, whole, group, 0, None, None)
        self.call("clFinish", self.queue)


runtime = functools.cache(Runtime)


class OpenClDevice(HostDevice):
    def run(self, launch):
        binary = launch.kernel.binary
        runtime().run(runtime().kernel(binary.code, binary.symbol), launch.slots, launch.grid, binary.threads)


def on_opencl():
    if not tools.IS_INSTALLED:
        pytest.skip(tools.REASON)
    return use_device(OpenClDevice(XPU))
