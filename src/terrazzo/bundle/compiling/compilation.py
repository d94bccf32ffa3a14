"""A program, compiled for one GPU: its text at each stage, its report, and one binary of all its kernels."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terrazzo.bundle.compiling.arguments import LinearOptions, linear_call, split_assignments
from terrazzo.bundle.compiling.user_file import opened
from terrazzo.diagnostics import warn_once
from terrazzo.host.binder import GRID
from terrazzo.host.runtime import default_float_mode
from terrazzo.ir.nodes import Function
from terrazzo.ir.printer import print_function
from terrazzo.runtime.jit.entry_points import Kernel, Program
from terrazzo.targets.gpu.binary import Binary, build, kernel_symbols, link, merged_assembly
from terrazzo.targets.gpu.report import KernelReport, describe_variants
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.registry import chip_named
from terrazzo.verify.amd.timing import estimating
from terrazzo.verify.amd.timing.report import SHOWN, Estimate
from terrazzo.verify.binaries import can_check, check_hazards
from terrazzo.verify.emulation.outcomes import EmulationError

if TYPE_CHECKING:
    from terrazzo.verify.amd.checker.findings import Report


class Compilation:
    """The result of `terrazzo compile`. Binaries are built on first use, and never read from the cache."""

    @default_float_mode()
    def __init__(
        self,
        function: Kernel | Program,
        arguments: Mapping[str, Any],
        target: GpuTarget,
        specialized: bool = False,
    ) -> None:
        """With `specialized`, each kernel that has such a variant is replaced by it."""
        self.name, self.target, self._is_specialized = function.python.__name__, target, specialized
        bound = function.signature.bind_partial()
        bound.arguments.update(arguments)
        self._call = function, bound, tuple(arguments[each.name] for each in GRID if each.name in arguments)
        # Of the launches, or why there are none. Empty until `estimate` is called.
        self.estimates: list[Estimate] | str = ""
        self._traced = function.report(target.name)(*bound.args, **bound.kwargs)
        if not self._traced.kernels:
            raise ValueError(f"{self.name} launches no kernel, so there is nothing to compile for a GPU")
        chosen = [each.specialized or each if specialized else each for each in self._traced.kernels]
        # Launches from several places may be of the same code.
        self._launched = [*{self._render(each.function): each for each in chosen}.values()]
        distinct = [each.function for each in self._launched]
        self.kernels = dict(zip(kernel_symbols(distinct), distinct, strict=True))

    def _render(self, kernel: Function, symbol: str | None = None) -> str:
        return self.target.backend.render(kernel, self.target.with_workgroup(kernel.threads), symbol)

    @cached_property
    @default_float_mode()
    def _sources(self) -> dict[str, str]:
        return {symbol: self._render(kernel, symbol) for symbol, kernel in self.kernels.items()}

    @cached_property
    def binaries(self) -> list[Binary]:
        return [build(self.kernels[name], self.target, name, text) for name, text in self._sources.items()]

    @cached_property
    def reports(self) -> list[KernelReport]:
        return [KernelReport.of(each, self.target, self.kernels[each.symbol]) for each in self.binaries]

    @cached_property
    @default_float_mode()
    def _variants(self) -> list[tuple[KernelReport, KernelReport | None]]:
        """Each kernel's report, and that of its specialised variant, which is no part of the binary."""

        def report_of(kernel: Function, symbol: str) -> KernelReport:
            target = self.target.with_workgroup(kernel.threads)
            return KernelReport.of(build(kernel, target, symbol), target, kernel)

        return [
            (general, report_of(each.specialized.function, general.symbol) if each.specialized else None)
            for general, each in zip(self.reports, self._launched, strict=True)
        ]

    @cached_property
    def hazards(self) -> Report | None:
        """The hazard checker's report on the binary, or None where the checker cannot run."""
        if not can_check(self.target):
            return None
        try:
            return check_hazards(self.link(), self.target)
        except ImportError as error:
            warn_once("The binary was not checked for hazards: %s.", error)
            return None

    def estimate(self, call_text: str) -> None:
        """Estimate the time of the call, whose arguments have to be of their real sizes."""
        (function, bound, grid), self.call_text = self._call, call_text
        try:
            with estimating(self.target.name) as gpu:
                (function[grid] if isinstance(function, Kernel) else function)(*bound.args, **bound.kwargs)
            self.estimates = gpu.estimates or "the call launches nothing"
        except (ImportError, ValueError, TypeError, IndexError, AssertionError, EmulationError) as error:
            self.estimates = str(error)

    @property
    def verdict(self) -> str:
        return self.hazards.verdict if self.hazards else "not checked"

    def link(self) -> bytes:
        return link(self.binaries, self.target)

    def text(self, stage: str) -> str:
        """Return the IR, or a stage of the backend. "source" and "asm" also name its first and its last."""
        if stage == "thread-ir" and self._is_specialized:
            return "\n".join(map(print_function, self.kernels.values()))
        if stage in ("ir", "thread-ir"):
            return self._traced.tile_ir if stage == "ir" else self._traced.thread_ir
        backend = self.target.backend
        stage = {"source": backend.stages[0], "asm": backend.stages[-1]}.get(stage, stage)
        if stage not in backend.stages:
            raise ValueError(f"{self.target.name} has no {stage} stage; use --emit source or --emit asm")
        if stage == backend.stages[-1]:
            return merged_assembly(self.binaries, self.target)
        is_first = stage == backend.stages[0]  # which needs no tools
        texts = self._sources if is_first else {each.symbol: each.stages[stage] for each in self.binaries}
        return "\n".join(f"{backend.comment} The module of {name}\n{text}" for name, text in texts.items())

    def as_dict(self, *, brief: bool = False) -> dict[str, Any]:
        kernels = [report.as_dict(with_hot_path=False) for report in self.reports]
        for kernel, (general, specialized) in zip(kernels, () if brief else self._variants, strict=False):
            kernel.update({"specialized": specialized.as_dict()} if specialized else general.as_dict())
        estimate = {}
        if isinstance(self.estimates, list):
            launches = [each.as_json(SHOWN) for each in self.estimates]
            total = sum(each.microseconds for each in self.estimates)
            estimate = {"estimate": {"microseconds": total, "launches": launches}}
        return {
            "name": self.name,
            "target": self.target.name,
            "toolchain": self.target.backend.toolchain(),
            "hazards": self.verdict,
            "kernels": kernels,
            **estimate,
        }

    def describe(self, *, brief: bool = False) -> str:
        heading = f"{self.name} for {self.target.name}: static figures, read from the binary"
        if brief:
            kernels = [report.describe(with_hot_path=False) for report in self.reports]
        else:
            kernels = [describe_variants(*pair) for pair in self._variants]
        if isinstance(self.estimates, list):
            kernels.append("\n".join([f"Estimated time of {self.call_text}:", *map(str, self.estimates)]))
        elif self.estimates:
            kernels.append(f"No estimate of the time: {self.estimates}")
        return "\n\n".join([heading, *kernels, f"Hazards: {self.verdict}"])


def compile_source(
    source: str,
    assignments: Sequence[str],
    target: str,
    options: LinearOptions,
    specialized: bool = False,
    estimates: bool = False,
) -> Compilation:
    """Compile `source`, which is `linear` or FILE.py:NAME, with the command line's arguments."""
    chip, given = chip_named(target), split_assignments(assignments)
    estimates &= can_check(chip)
    if source == "linear":
        if given:
            raise ValueError(f"linear takes options such as --weights, not {assignments[0]!r}; see --help")
        compilation = Compilation(*linear_call(options), chip, specialized)
        if estimates:
            compilation.estimate(f"MxNxK = {options.shape}")
        return compilation
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not file:
        raise ValueError(f"the source is {source!r}; it should be linear, or FILE.py:NAME")
    if options != LinearOptions():
        raise ValueError(f"linear's options do not apply to {source}; give its arguments as NAME=VALUE")
    with opened(Path(file), name, given) as call:
        compilation = Compilation(*call, chip, specialized)
        if estimates and not given:  # Only the file's own call has sizes.
            compilation.estimate("the file's first call")
        return compilation


def check_output(path: Path, source: str) -> None:
    """Refuse an unusable --output path before any time is spent on compiling."""
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--output is {path}; it should be a file in a folder that exists")
    file = source.rpartition(":")[0]
    if path.exists() and os.path.exists(file) and path.samefile(file):
        raise ValueError(f"--output is {path}, which is the source; choose another name")
