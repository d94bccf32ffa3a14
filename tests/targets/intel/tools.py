"""Intel's and Khronos' tools, which `make test-xpu` installs in the folder that TERRAZZO_XPU_TOOLS names."""

import functools
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

FOLDER = Path(os.environ.get("TERRAZZO_XPU_TOOLS", "")).resolve()
IS_INSTALLED = "TERRAZZO_XPU_TOOLS" in os.environ
DEBIAN = FOLDER / "debian/usr"
EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
REASON = "needs Intel's tools: run `make test-xpu`"

needed = pytest.mark.skipif(not IS_INSTALLED, reason=REASON)


def options_for(module):
    """As host/native/sycl.c passes them, for up to 512 threads."""
    registers = "256-GRF-per-thread" if b"_matrix_mad_" in module else "enable-auto-large-GRF-mode"
    return f"{EXACT_DIVISION} -cl-intel-{registers}"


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


class MachineCode(NamedTuple):
    text: str
    spills: bool

    def per_dpas(self):
        """The instructions for each `dpas`, in the shortest of the loops that have the most."""
        lines = self.text.splitlines()
        labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
        loops = [
            [each for each in lines[labels[label] : number + 1] if not each.endswith(":")]
            for number, line in enumerate(lines)
            for label in re.findall(r"\bL\d+\b", line)
            if labels.get(label, number) < number
        ]
        count, length = max((sum("dpas" in each for each in loop), -len(loop)) for loop in loops)
        return -length / count


@functools.cache
def machine_code(module):
    """Compile a module of one kernel for the Data Center GPU Max, and disassemble it."""
    with holding(module) as folder:
        arguments = "-spirv_input", "-file", "0.spv", "-device", "pvc", "-options", options_for(module)
        log = run(folder, "ocloc", "compile", *arguments, "-output", "kernel", "-output_no_suffix")
        run(folder, "ocloc", "disasm", "-file", "kernel", "-dump", "parts", "-device", "pvc")
        (code,) = folder.glob("parts/*_KernelHeap.dat")
        text = run(folder, "iga64", "-d", "-p=xehpc", code)
    return MachineCode(text, "spilled" in log or "scratch" in text)
