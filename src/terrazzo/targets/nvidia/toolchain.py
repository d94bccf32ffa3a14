"""From PTX to a cubin, with NVIDIA's ptxas."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from terrazzo.diagnostics import warn_once
from terrazzo.lang.core.errors import CompileError
from terrazzo.targets.gpu.resources import Resources
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder
from terrazzo.targets.llvm import codegen

_OLDEST_PTXAS = (12, 4)  # the first that reads PTX ISA 8.4, which the targets emit
_DEFAULT_TOOLKIT = "/usr/local/cuda"
_HEADER_END = ".address_size 64\n"
_SHARED_ARRAY = re.compile(r"^\.extern \.shared .*\n", re.MULTILINE)


class Ptxas(NamedTuple):
    path: Path
    version: tuple[int, ...]  # as the program itself reports it

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return f"ptxas {self.release}"


def _candidates() -> Iterator[Path]:
    """Yield each ptxas on this machine, in order of preference."""
    with suppress(ImportError):
        yield installed_tool("nvidia-cuda-nvcc", "nvidia/*/bin/ptxas", "cuda")[0]
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    for folders in (toolkit and f"{toolkit}/bin", os.environ.get("PATH"), f"{_DEFAULT_TOOLKIT}/bin"):
        if folders and (found := shutil.which("ptxas", path=folders)):
            yield Path(found).absolute()
    with suppress(ImportError):
        yield installed_tool("triton", "triton/backends/nvidia/bin/ptxas", "cuda")[0]


@cache
def _examine(path: Path) -> Ptxas:
    """Ask the program at `path` for its version. Raise CompileError if it cannot assemble our PTX."""
    with work_folder() as folder:
        found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", run_tool(str(path), folder, path, "--version"))
    if found is None:
        raise CompileError(f"{path} does not report a version of ptxas")
    ptxas = Ptxas(path, tuple(map(int, found.groups())))
    if ptxas.version < _OLDEST_PTXAS:
        raise CompileError(f"{path} is {ptxas}; it should be {'.'.join(map(str, _OLDEST_PTXAS))} or later")
    return ptxas


def find_ptxas() -> Ptxas:
    """Return the ptxas that `TERRAZZO_PTXAS` names, or else the first usable one on this machine."""
    if chosen := os.environ.get("TERRAZZO_PTXAS"):
        try:
            return _examine(Path(chosen).expanduser().absolute())
        except CompileError as error:
            raise ImportError(f"TERRAZZO_PTXAS names no usable ptxas: {error}") from None
    for path in _candidates():
        try:
            return _examine(path)
        except CompileError as error:
            warn_once("passing over a ptxas: %s", error)
    raise ImportError(
        "no usable ptxas is under CUDA_HOME, on PATH or in Triton: "
        'run pip install ".[cuda]" in the Terrazzo checkout, or set TERRAZZO_PTXAS'
    )


def version() -> str:
    """Name the chosen ptxas by NVIDIA's package for it, as manifests and tuning records do."""
    return f"nvidia-cuda-nvcc {find_ptxas().release}"


def generate(llvm_ir: str, target: GpuTarget) -> str:
    return codegen.generate(llvm_ir, target.machine, "assembly").decode()


def assemble(assembly: str, target: GpuTarget) -> tuple[bytes, Resources]:
    """The cubin, and what the first kernel that ptxas compiled takes."""
    ptxas = find_ptxas().path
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
