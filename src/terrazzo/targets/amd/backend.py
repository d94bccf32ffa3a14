"""The AMD backend: LLVM's assembly, the chip's fix-ups, and the assembler and linker inside ziglang."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from terrazzo.diagnostics import warn_once
from terrazzo.ir.nodes import Function
from terrazzo.lang.core.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.targets.amd.emitter import AmdEmitter
from terrazzo.targets.amd.hazards import AMD, LLVM_MAJOR
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.assembly import InstructionMix, main_loop
from terrazzo.targets.gpu.target import kernel_symbol
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.backend import LlvmBackend

TRIPLE = "amdgcn-amd-amdhsa"
_ZIG = ("ziglang", "ziglang/zig", "gpu")
_KERNELS_START, _KERNELS_END = "\t.amdgpu_metadata\n---\namdhsa.kernels:\n", "amdhsa.target:"
_MAX_SPILLED_REGISTERS_BY_BRANCHES = 500_000


@dataclass(frozen=True)
class AmdBackend(LlvmBackend):
    """Builds HSA code objects. The three kinds of fix-up correct LLVM 22's output for one chip."""

    feature_fixups: tuple[str, ...] = ()  # LLVM features to turn off
    assembly_fixups: tuple[Callable[[str], str], ...] = ()
    code_fixups: tuple[Callable[[bytes, str], bytes], ...] = ()  # given the code object and its assembly

    name, driver, suffix = "rocm", "amd", "co"

    def toolchain(self) -> str:
        return f"{super().toolchain()}, ziglang {installed_tool(*_ZIG)[1]}"

    def render(self, function: Function, target: Target, symbol: str | None = None) -> str:
        return AmdEmitter(function, target).module_text(symbol or kernel_symbol(function))

    def translate(self, source: str) -> dict[str, str]:
        if (major := codegen.llvm_major()) != LLVM_MAJOR:
            warn_once(
                "The hazard fix-ups for AMD GPUs were written for LLVM %d, and llvmlite has LLVM %d; "
                "run terrazzo check on the binaries, or install llvmlite 0.50.",
                LLVM_MAJOR,
                major,
            )
        machine = replace(self.machine, features=self.machine.features + self.feature_fixups)
        assembly = codegen.generate(source, machine, "assembly").decode()
        for fix in self.assembly_fixups:
            assembly = fix(assembly)
        return {"llvm": source, "asm": assembly}

    def assemble(self, stages: Mapping[str, str]) -> tuple[bytes, Resources]:
        (zig, _), assembly = installed_tool(*_ZIG), stages["asm"]
        machine = ("-triple", TRIPLE, "-target-cpu", self.machine.cpu, "-mrelocation-model", "pic")
        with work_folder() as folder:
            (folder / "kernel.s").write_text(assembly)
            assembler = ("clang", "-cc1as", *machine, "-filetype", "obj")  # the driver would look for ROCm
            run_tool("the assembler", folder, zig, *assembler, "kernel.s", "-o", "kernel.o")
            linker = ("ld.lld", "-shared", "--no-undefined", "--threads=1")
            run_tool("the linker", folder, zig, *linker, "kernel.o", "-o", "kernel.co")
            code = (folder / "kernel.co").read_bytes()
        for fix in self.code_fixups:
            code = fix(code, assembly)
        return code, resources_of(assembly)

    def merge(self, assemblies: Sequence[str]) -> str:
        """Merged assembly has a single list of kernels, since not every loader reads a second one."""
        codes, entries, ending = [], [], ""
        for number, assembly in enumerate(assemblies):
            code, _, metadata = assembly.partition(_KERNELS_START)
            entry, _, ending = metadata.partition(_KERNELS_END)
            codes.append(re.sub(r"(?<![\w.])\.L", f".L{number}_", code))
            entries.append(entry)
        return "".join([*codes, _KERNELS_START, *entries, _KERNELS_END, ending])

    def max_grid(self, threads: int) -> tuple[int, int, int]:
        """A dispatch packet counts the threads along the first axis in 32 bits."""
        x, y, z = super().max_grid(threads)
        return min(x, ((1 << 32) - 1) // threads), y, z

    def check_compile_time(self, kernel: Function, target: Target, source: str) -> None:
        """LLVM's register allocator takes minutes to spill a large tile across many branches."""
        registers, branches = kernel.report["tile_registers"], source.count("br i1 ")
        is_slow = registers >= target.registers and registers * branches > _MAX_SPILLED_REGISTERS_BY_BRANCHES
        if is_slow and not codegen.is_time_limit_raised():
            raise CompileError(
                f"a tile of {kernel.name} takes {registers} registers in each thread, which has "
                f"{target.registers} on {target.name}, and spilling it across {branches:,} branches would "
                "take LLVM up to minutes; loop over smaller tiles, use more threads with tz.set_workgroup, "
                "or raise TERRAZZO_COMPILE_SECONDS"
            )

    def main_loop(self, code: bytes, assembly: str) -> InstructionMix | None:
        return main_loop(assembly, AMD)


def resources_of(assembly: str) -> Resources:
    """Read the first kernel's resources from the metadata, which is what the loader goes by."""
    metadata = assembly[assembly.rindex(".amdgpu_metadata") :]

    def field(name: str) -> int:
        found = re.search(rf"\.{name}: +(\d+)", metadata)
        return int(found[1]) if found else 0

    return Resources(
        vector_registers=field("vgpr_count"),
        accumulator_registers=field("agpr_count"),
        scalar_registers=field("sgpr_count"),
        spilled_registers=field("vgpr_spill_count"),
        spilled_scalar_registers=field("sgpr_spill_count"),
        private_bytes=field("private_segment_fixed_size"),
    )
