"""What a program compiles to, for any target, without running it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from terrazzo.ir.printer import print_function
from terrazzo.passes import lower_to_threads
from terrazzo.runtime.device_kernels import AnyTarget, DeviceKernel, Outline
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.float_mode import default_float_mode
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.lowering import emit_module
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.llvm import codegen


@dataclass(frozen=True)
class Report:
    """A program at each stage of compilation. For a GPU, `llvm_ir` and `assembly` are its kernels'."""

    tile_ir: str
    thread_ir: str
    llvm_ir: str
    conversions: int  # between tile layouts, added by the compiler
    scratch_bytes: int  # the most that one workgroup takes
    # One for each launch in the program's source. For a GPU, each has a `binary`.
    kernels: tuple[DeviceKernel, ...]
    target: AnyTarget

    @classmethod
    @default_float_mode()
    def of(cls, key: CompileKey, target: AnyTarget) -> Report:
        program = key.trace(target)
        tile_ir = print_function(program)
        lower_to_threads(program, target, host_target() if isinstance(target, GpuTarget) else target)
        functions = program.with_kernels()
        conversions = sum(each.report["conversions"] for each in functions)
        scratch_bytes = max(each.report["scratch_bytes"] for each in functions)
        if isinstance(target, GpuTarget):
            from terrazzo.targets.gpu.lowering import emit_kernel

            llvm_ir = "\n".join(
                emit_kernel(each, target.with_workgroup(each.threads)) for each in functions[:-1]
            )
        else:
            llvm_ir = emit_module(program, target)
        kernels = tuple(
            DeviceKernel(Outline.of(each), target, partial(functions.__getitem__, number))
            for number, each in enumerate(functions[:-1])
        )
        return cls(tile_ir, print_function(program), llvm_ir, conversions, scratch_bytes, kernels, target)

    @property
    def assembly(self) -> str:
        if isinstance(self.target, GpuTarget):
            return "\n".join(kernel.binary.assembly for kernel in self.kernels)
        return codegen.generate(self.llvm_ir, self.target.machine, "assembly").decode()

    def __repr__(self) -> str:
        return f"Report(conversions={self.conversions}, scratch_bytes={self.scratch_bytes})"
