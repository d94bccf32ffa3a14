"""The machine code in a cubin as text, where NVIDIA's disassembler is installed."""

import shutil
from contextlib import suppress
from pathlib import Path

from terrazzo.lang.core.errors import CompileError
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder

_PACKAGES = {"nvidia-cuda-nvdisasm": "nvidia/*/bin/nvdisasm", "triton": "triton/backends/nvidia/bin/nvdisasm"}


def _disassembler() -> Path | str | None:
    for package, pattern in _PACKAGES.items():
        with suppress(ImportError):
            return installed_tool(package, pattern, "cuda")[0]
    return shutil.which("nvdisasm")


def disassemble(cubin: bytes) -> str | None:
    """None if there is no nvdisasm, or it is too old for this cubin."""
    if nvdisasm := _disassembler():
        with suppress(CompileError), work_folder() as folder:
            (folder / "kernel.cubin").write_bytes(cubin)
            return run_tool("nvdisasm", folder, nvdisasm, "--print-code", "kernel.cubin")
    return None
