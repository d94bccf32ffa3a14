"""A program as an LLVM module for a CPU, where a device runs the kernels."""

from __future__ import annotations

from functools import partial

from terrazzo.ir.nodes import Function, Op
from terrazzo.targets.cpu import abi
from terrazzo.targets.cpu.lowering import CpuEmitter, emit_module
from terrazzo.targets.cpu.paths import CpuTarget
from terrazzo.targets.llvm.emitter import Module


def emit_offloaded(program: Function, host: CpuTarget) -> str:
    """Its launches number the kernels as `program.with_kernels()` does."""
    return emit_module(program, host, partial(_OffloadEmitter, program.with_kernels()))


class _OffloadEmitter(CpuEmitter):
    def __init__(self, kernels: list[Function], module: Module, target: CpuTarget) -> None:
        super().__init__(module, target)
        self.kernels = kernels

    def ask(self, result: str, service: str, *arguments: str) -> str:
        """A device's service has failed unless it clears the status, so no failure can pass for success."""
        self.do(f"store i64 {abi.DEVICE_FAILED}, ptr {self.field('status')}")
        answer = super().ask(result, service, *arguments)
        self.return_if_failed()
        return answer

    def emit_launch(self, op: Op) -> None:
        number = self.kernels.index(op.attrs["kernel"])
        self.ask("i64", "launch", f"i64 {number}", f"ptr {self.launch_data(op, zeroed=True)}")
