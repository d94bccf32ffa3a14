"""From LLVM's assembly to a linked code object, with the assembler and the linker inside ziglang."""

import re
from collections.abc import Sequence
from dataclasses import replace

from terrazzo.targets.amd import TRIPLE
from terrazzo.targets.amd.fixups import FIXUPS, Fixups
from terrazzo.targets.gpu.resources import Resources
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder
from terrazzo.targets.llvm import codegen

_ZIG = ("ziglang", "ziglang/zig", "gpu")
_KERNELS_START, _KERNELS_END = "\t.amdgpu_metadata\n---\namdhsa.kernels:\n", "amdhsa.target:"


def version() -> str:
    return f"ziglang {installed_tool(*_ZIG)[1]}"


def generate(llvm_ir: str, target: GpuTarget) -> str:
    fixups = FIXUPS.get(target.name, Fixups())
    machine = replace(target.machine, features=target.machine.features + fixups.features)
    assembly = codegen.generate(llvm_ir, machine, "assembly").decode()
    for fix in fixups.of_assembly:
        assembly = fix(assembly)
    return assembly


def assemble(assembly: str, target: GpuTarget) -> tuple[bytes, Resources]:
    """The code object, and what its first kernel takes."""
    zig, _ = installed_tool(*_ZIG)
    machine = ("-triple", TRIPLE, "-target-cpu", target.machine.cpu, "-mrelocation-model", "pic")
    with work_folder() as folder:
        (folder / "kernel.s").write_text(assembly)
        assembler = ("clang", "-cc1as", *machine, "-filetype", "obj")  # the driver would look for ROCm
        run_tool("the assembler", folder, zig, *assembler, "kernel.s", "-o", "kernel.o")
        linker = ("ld.lld", "-shared", "--no-undefined", "--threads=1")
        run_tool("the linker", folder, zig, *linker, "kernel.o", "-o", "kernel.co")
        code = (folder / "kernel.co").read_bytes()
    for fix in FIXUPS.get(target.name, Fixups()).of_code:
        code = fix(code, assembly)
    return code, resources_of(assembly)


def resources_of(assembly: str) -> Resources:
    """From the metadata, which is what the loader goes by."""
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


def merge(assemblies: Sequence[str]) -> str:
    """One file with the code of all, and one list of kernels: not every loader reads a second."""
    codes, entries, ending = [], [], ""
    for number, assembly in enumerate(assemblies):
        code, _, metadata = assembly.partition(_KERNELS_START)
        entry, _, ending = metadata.partition(_KERNELS_END)
        codes.append(re.sub(r"(?<![\w.])\.L", f".L{number}_", code))
        entries.append(entry)
    return "".join([*codes, _KERNELS_START, *entries, _KERNELS_END, ending])
