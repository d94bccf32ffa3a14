"""`Backend`: the one interface between the compiler and the tools that build code for a family of chips.

Compilation is three steps, and any tools can stand behind them:

    thread IR --render--> source text --translate--> further text stages --assemble--> binary

Code outside a vendor's folder asks `target.backend` what it can do, and never asks whose it is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from terrazzo.ir.nodes import Function, Op
from terrazzo.lang.hardware.target import Target

if TYPE_CHECKING:
    from terrazzo.targets.gpu.assembly import InstructionMix, Listing


@dataclass(frozen=True)
class Resources:
    """The 32-bit registers and the private memory that one thread of a compiled kernel uses."""

    vector_registers: int = 0  # including the accumulators; 0 if the tools do not report registers
    accumulator_registers: int = 0
    scalar_registers: int | None = None
    spilled_registers: int = 0  # vector registers, to private memory; ptxas counts the words stored
    spilled_scalar_registers: int = 0  # to lanes of vector registers
    private_bytes: int = 0
    # Why the tools made each asynchronous matrix instruction wait for the last, in their words, if they did.
    serialized: str = ""

    @property
    def spills(self) -> int:
        """The spilled registers, vector and scalar."""
        return self.spilled_registers + self.spilled_scalar_registers


class Backend(ABC):
    """Turns thread IR into a binary. An instance holds one chip's code-generation options.

    On a GPU the unit of compilation is a kernel, whose parameters `targets.gpu.target` describes. On a CPU
    it is a program together with its kernels.
    """

    name: ClassVar[str]  # selects all of the backend's chips in `terrazzo build --targets`
    driver: ClassVar[str | None] = None  # the GPU driver that loads the binaries, if there is one
    suffix: ClassVar[str]  # of a binary's file name
    stages: ClassVar[tuple[str, ...]]  # the text stages in order, starting with the one that `render` makes
    comment: ClassVar[str] = "//"  # starts a comment in the stages before the last
    has_dynamic_shared_memory: ClassVar[bool] = False  # whether a launch must ask for the shared memory

    @abstractmethod
    def toolchain(self) -> str:
        """Name the tools and their versions, for cache keys. Raise ImportError if a tool is missing."""

    @abstractmethod
    def render(self, function: Function, target: Target, symbol: str | None = None) -> str:
        """Write thread IR as the first stage's text, which exports `symbol` or a default. Needs no tools."""

    def translate(self, source: str) -> dict[str, str]:
        """Return the text of every stage by name, given the first."""
        return {self.stages[0]: source}

    @abstractmethod
    def assemble(self, stages: Mapping[str, str]) -> tuple[bytes, Resources]:
        """Return the binary and its first kernel's resources. After `merge`, only the last stage is given."""

    def merge(self, assemblies: Sequence[str]) -> str:
        """Join the last stage of several kernels, whose symbols differ, so that they assemble as one."""
        return "\n".join(assemblies)

    def options(self) -> dict[str, Any]:
        """Return the code-generation options that a bundle's manifest records."""
        return {}

    def max_grid(self, threads: int) -> tuple[int, int, int]:
        """Return the most workgroups of this size that a launch can have along each axis."""
        return (1 << 31) - 1, 65535, 65535

    def check_compile_time(self, kernel: Function, target: Target, source: str) -> None:  # noqa: B027
        """Raise CompileError if the tools would take minutes over this kernel."""

    def forward_architecture(self) -> str:
        """Name the architecture by which the code also serves later chips. It is empty if it serves none."""
        return ""

    def oldest_drivers(self) -> tuple[str, ...]:
        """Return the oldest driver for the binary and for the last stage's text, if drivers compile that."""
        return ()

    def driver_compiles(self, version: str, *, runs_binary: bool) -> bool:
        """Whether a driver, such as "CUDA 12.8", gets the last stage's text in place of the binary.

        `runs_binary` says that the chip could run the binary. Raise RuntimeError if the driver takes neither.
        """
        return False

    def listing(self, code: bytes, assembly: str) -> Listing | None:
        """Read a kernel's instructions, given its binary and its last stage's text."""
        return None

    def numbered_listing(self, kernel: Function, target: Target, numbers: Mapping[Op, int]) -> Listing | None:
        """Compile a kernel again, with a line table that gives each operation's number as its line."""
        return None

    def main_loop(self, code: bytes, assembly: str) -> InstructionMix | None:
        """Count the instructions of the main loop of the kernel's `listing`."""
        listing = self.listing(code, assembly)
        return listing.main_loop() if listing else None
