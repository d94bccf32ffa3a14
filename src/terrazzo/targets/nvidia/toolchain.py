"""From PTX to a cubin, with the ptxas of nvidia-cuda-nvcc."""

import re
from collections.abc import Sequence

from terrazzo.lang.errors import CompileError
from terrazzo.targets import codegen
from terrazzo.targets.gpu.resources import Resources
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder

_PTXAS = ("nvidia-cuda-nvcc", "nvidia/*/bin/ptxas", "cuda")
_HEADER_END = ".address_size 64\n"
_SHARED_ARRAY = re.compile(r"^\.extern \.shared .*\n", re.MULTILINE)


def version() -> str:
    return f"nvidia-cuda-nvcc {installed_tool(*_PTXAS)[1]}"


def generate(llvm_ir: str, target: GpuTarget) -> str:
    return codegen.generate(llvm_ir, target.machine, "assembly").decode()


def assemble(assembly: str, target: GpuTarget) -> tuple[bytes, Resources]:
    """The cubin, and what the first kernel that ptxas compiled takes."""
    ptxas, _ = installed_tool(*_PTXAS)
    # ptxas would supply some of these itself, such as malloc.
    if undefined := re.search(r"^\.extern \.func\s+(?:\(.*?\)\s*)?([\w$]+)", assembly, re.MULTILINE):
        raise CompileError(f"the compiled code needs a symbol that does not exist: {undefined[1]}")
    with work_folder() as folder:
        (folder / "kernel.ptx").write_text(assembly)
        options = ("--verbose", "--gpu-name", target.machine.cpu)
        log = run_tool("ptxas", folder, ptxas, *options, "kernel.ptx", "-o", "kernel.cubin")
        return (folder / "kernel.cubin").read_bytes(), resources_of(log)


def resources_of(log: str) -> Resources:
    """From what `ptxas --verbose` prints."""

    def figure(name: str) -> int:
        found = re.search(rf"(\d+) {name}", log)
        if found is None:
            raise CompileError(f"ptxas did not report the {name}: {log.strip()}")
        return int(found[1])

    return Resources(
        vector_registers=figure("registers"),
        accumulator_registers=0,
        scalar_registers=None,
        spilled_registers=figure("bytes spill stores") // 4,
        spilled_scalar_registers=0,
        private_bytes=figure("bytes stack frame"),
    )


def merge(assemblies: Sequence[str]) -> str:
    """One module. Labels are local to a kernel, and all kernels name the same dynamic shared memory."""
    header = assemblies[0].partition(_HEADER_END)[0] + _HEADER_END
    bodies = "".join(assembly.partition(_HEADER_END)[2] for assembly in assemblies)
    return "".join([header, *_SHARED_ARRAY.findall(bodies)[:1], _SHARED_ARRAY.sub("", bodies)])
