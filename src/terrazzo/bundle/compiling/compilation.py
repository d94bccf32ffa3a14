"""A program, compiled for one GPU: its text at each stage, its report, and one binary of all its kernels."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from terrazzo.bundle.compiling.arguments import bind_arguments, split_assignments
from terrazzo.bundle.compiling.operators import LinearOptions, linear_call
from terrazzo.bundle.compiling.user_file import opened
from terrazzo.diagnostics import warn_once
from terrazzo.runtime.jit.entry_points import Kernel, Program
from terrazzo.runtime.jit.float_mode import default_float_mode
from terrazzo.targets.gpu.binary import Binary, build, link, merged_assembly, toolchain_key
from terrazzo.targets.gpu.chips import CHIPS
from terrazzo.targets.gpu.lowering import emit_kernel, kernel_symbol, kernel_symbols
from terrazzo.targets.gpu.report import KernelReport
from terrazzo.targets.gpu.target import GpuTarget

if TYPE_CHECKING:
    from terrazzo.verify.amd.checker.findings import Report

Stage = Literal["ir", "thread-ir", "llvm", "asm"]


def chip_named(name: str, option: str = "--target") -> GpuTarget:
    if name not in CHIPS:
        raise ValueError(f"{option} is {name!r}; it should be one of {', '.join(CHIPS)}")
    return CHIPS[name]


class Compilation:
    """Binaries are built when they are first asked for. The disk cache plays no part."""

    @default_float_mode()
    def __init__(self, function: Kernel | Program, arguments: Mapping[str, Any], target: GpuTarget) -> None:
        self.name, self.target = function.python.__name__, target
        bound = function.signature.bind_partial()
        bound.arguments.update(arguments)
        self._traced = function.report(target.name)(*bound.args, **bound.kwargs)
        if not self._traced.kernels:
            raise ValueError(f"{self.name} launches no kernel, so there is nothing to compile for a GPU")
        # Launches from several places may be of the same code.
        distinct = {
            emit_kernel(each.function, target.with_workgroup(each.threads)): each.function
            for each in self._traced.kernels
        }
        self.kernels = dict(zip(kernel_symbols([*distinct.values()]), distinct.values(), strict=True))
        self._modules = {
            symbol: text.replace(f'@"{kernel_symbol(kernel)}"', f'@"{symbol}"')
            for text, (symbol, kernel) in zip(distinct, self.kernels.items(), strict=True)
        }

    @cached_property
    def binaries(self) -> list[Binary]:
        return [build(self.kernels[name], self.target, name, text) for name, text in self._modules.items()]

    @cached_property
    def reports(self) -> list[KernelReport]:
        return [
            KernelReport.of(each, self.target, self.kernels[each.symbol].report["conversions"])
            for each in self.binaries
        ]

    @cached_property
    def hazards(self) -> Report | None:
        """What the checker finds in an AMD binary, or None where it cannot run."""
        if self.target.vendor != "amd":
            return None
        try:
            from terrazzo.verify.amd.checker import check_code_object

            return check_code_object(self.link())
        except ImportError as error:
            warn_once("The binary was not checked for hazards: %s.", error)
            return None

    @property
    def verdict(self) -> str:
        return self.hazards.verdict if self.hazards else "not checked"

    def link(self) -> bytes:
        return link(self.binaries, self.target)

    def text(self, stage: Stage) -> str:
        if stage == "asm":
            return merged_assembly(self.binaries, self.target)
        if stage == "llvm":
            return "\n".join(f"; The module of {symbol}\n{text}" for symbol, text in self._modules.items())
        return self._traced.tile_ir if stage == "ir" else self._traced.thread_ir

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "target": self.target.name,
            "toolchain": toolchain_key(self.target),
            "hazards": self.verdict,
            "kernels": [report.as_dict() for report in self.reports],
        }

    def __str__(self) -> str:
        heading = f"{self.name} for {self.target.name}: static figures, read from the binary"
        return "\n\n".join([heading, *map(str, self.reports), f"Hazards: {self.verdict}"])


def compile_source(
    source: str, assignments: Sequence[str], target: str, options: LinearOptions
) -> Compilation:
    """`source` is `linear`, or FILE.py:NAME."""
    chip, given = chip_named(target), split_assignments(assignments)
    if source == "linear":
        if given:
            raise ValueError(f"linear takes options such as --weights, not {assignments[0]!r}; see --help")
        return Compilation(*linear_call(options), chip)
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not file:
        raise ValueError(f"the source is {source!r}; it should be linear, or FILE.py:NAME")
    if options != LinearOptions():
        raise ValueError(f"linear's options do not apply to {source}; give its arguments as NAME=VALUE")
    with opened(Path(file), name) as found:
        arguments = bind_arguments(found.function, given, found.first_call, found.names)
        return Compilation(found.function, arguments, chip)


def check_output(path: Path, source: str) -> None:
    """Before any time is spent."""
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--output is {path}; it should be a file in a folder that exists")
    file = source.rpartition(":")[0]
    if path.exists() and os.path.exists(file) and path.samefile(file):
        raise ValueError(f"--output is {path}, which is the source; choose another name")
