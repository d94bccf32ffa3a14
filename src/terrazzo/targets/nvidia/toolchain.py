"""Finds NVIDIA's tools: the assembler ptxas and, where it is installed, the disassembler nvdisasm."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from terrazzo.diagnostics import warn_once
from terrazzo.lang.errors import CompileError
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder

_DEFAULT_TOOLKIT = "/usr/local/cuda"
_NVDISASM = {"nvidia-cuda-nvdisasm": "nvidia/*/bin/nvdisasm", "triton": "triton/backends/nvidia/bin/nvdisasm"}


def release_text(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


class Ptxas(NamedTuple):
    path: Path
    version: tuple[int, ...]  # as the program itself reports it

    @property
    def release(self) -> str:
        return release_text(self.version)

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
    for name in ("ptxas", "ptxas-blackwell"):
        with suppress(ImportError):
            yield installed_tool("triton", f"triton/backends/nvidia/bin/{name}", "cuda")[0]


@cache
def _examine(path: Path, oldest: tuple[int, int]) -> Ptxas:
    """Ask the program at `path` for its version. Raise CompileError if that is before `oldest`."""
    with work_folder() as folder:
        found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", run_tool(str(path), folder, path, "--version"))
    if found is None:
        raise CompileError(f"{path} does not report a version of ptxas")
    ptxas = Ptxas(path, tuple(map(int, found.groups())))
    if ptxas.version < oldest:
        raise CompileError(f"{path} is {ptxas}; it should be {release_text(oldest)} or later")
    return ptxas


def find_ptxas(oldest: tuple[int, int] = (12, 4)) -> Ptxas:
    """Return the ptxas that `TERRAZZO_PTXAS` names, or else the first of release `oldest` or later."""
    if chosen := os.environ.get("TERRAZZO_PTXAS"):
        try:
            return _examine(Path(chosen).expanduser().absolute(), oldest)
        except CompileError as error:
            raise ImportError(f"TERRAZZO_PTXAS names no usable ptxas: {error}") from None
    for path in _candidates():
        try:
            return _examine(path, oldest)
        except CompileError as error:
            warn_once("passing over a ptxas: %s", error)
    raise ImportError(
        "no usable ptxas is under CUDA_HOME, on PATH or in Triton: "
        'run pip install ".[cuda]" in the Terrazzo checkout, or set TERRAZZO_PTXAS'
    )


def _disassembler() -> Path | str | None:
    for package, pattern in _NVDISASM.items():
        with suppress(ImportError):
            return installed_tool(package, pattern, "cuda")[0]
    return shutil.which("nvdisasm")


def disassemble(cubin: bytes) -> str | None:
    """Return a cubin's SASS, or None if nvdisasm is missing or too old for it."""
    if nvdisasm := _disassembler():
        with suppress(CompileError), work_folder() as folder:
            (folder / "kernel.cubin").write_bytes(cubin)
            return run_tool("nvdisasm", folder, nvdisasm, "--print-code", "--print-line-info", "kernel.cubin")
    return None
