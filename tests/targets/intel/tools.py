"""Intel's and Khronos' tools, which `make test-xpu` installs in the folder that TERRAZZO_XPU_TOOLS names."""

import functools
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("TERRAZZO_XPU_TOOLS", "")).resolve()
IS_INSTALLED = "TERRAZZO_XPU_TOOLS" in os.environ
DEBIAN = FOLDER / "debian/usr"
# As host/native/level_zero.c passes them.
OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt -cl-intel-enable-auto-large-GRF-mode"
REASON = "needs Intel's tools: run `make test-xpu`"

needed = pytest.mark.skipif(not IS_INSTALLED, reason=REASON)


@contextmanager
def holding(*modules):
    """Make a folder with these as 0.spv, 1.spv and so on."""
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as folder:
        for number, module in enumerate(modules):
            Path(folder, f"{number}.spv").write_bytes(module)
        yield Path(folder)


def run(folder, tool, *arguments):
    environment = {"LD_LIBRARY_PATH": str(DEBIAN / "lib/x86_64-linux-gnu"), "HOME": str(folder)}
    command = [DEBIAN / "bin" / tool, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert not done.returncode, f"{tool} failed: {done.stdout[-2000:]}{done.stderr[:2000]}"
    return done.stdout


def validate(module):
    with holding(module) as folder:
        run(folder, "spirv-val", "0.spv")


def link(*modules):
    with holding(*modules) as folder:
        run(folder, "spirv-link", *(f"{number}.spv" for number in range(len(modules))), "-o", "all.spv")
        return (folder / "all.spv").read_bytes()


@functools.cache
def machine_code(module):
    """Compile a module of one kernel for the Data Center GPU Max, and disassemble it."""
    with holding(module) as folder:
        arguments = "-spirv_input", "-file", "0.spv", "-device", "pvc", "-options", OPTIONS
        run(folder, "ocloc", "compile", *arguments, "-output", "kernel", "-output_no_suffix")
        run(folder, "ocloc", "disasm", "-file", "kernel", "-dump", "parts", "-device", "pvc")
        (code,) = folder.glob("parts/*_KernelHeap.dat")
        return run(folder, "iga64", "-d", "-p=xehpc", code)
