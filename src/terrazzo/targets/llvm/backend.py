"""The part of `Backend` that is common to the CPU, AMD and NVIDIA, whose code LLVM generates."""

from dataclasses import asdict, dataclass
from typing import Any

import llvmlite

from terrazzo.targets.backend import Backend
from terrazzo.targets.llvm import codegen


@dataclass(frozen=True)
class LlvmBackend(Backend):
    """A backend that renders LLVM IR, and has LLVM translate that into assembly for `machine`."""

    machine: codegen.Machine

    stages = ("llvm", "asm")
    comment = ";"

    def toolchain(self) -> str:
        return f"llvmlite {llvmlite.__version__}"

    def translate(self, source: str) -> dict[str, str]:
        return {"llvm": source, "asm": codegen.generate(source, self.machine, "assembly").decode()}

    def options(self) -> dict[str, Any]:
        return asdict(self.machine)
