"""Runs and checks kernels without their hardware."""

import importlib
from typing import TYPE_CHECKING

from terrazzo.verify.amd.emulator import run_code_object
from terrazzo.verify.amd.timing import estimate, estimating
from terrazzo.verify.amd.timing.report import Estimate, Stall
from terrazzo.verify.emulation.outcomes import EmulationError, Run
from terrazzo.verify.emulation.stops import Breakpoint, WaveState
from terrazzo.verify.nvidia import run_ptx
from terrazzo.verify.nvidia.tensor_maps import tensor_map
from terrazzo.verify.simulator import BankConflicts, Finding, Simulation, SimulationError, Site

if TYPE_CHECKING:
    from terrazzo.verify.amd.checker import check_code_object
    from terrazzo.verify.amd.diff import diff_code_objects
else:

    def __getattr__(name: str) -> object:
        """These are imported on first use, since they need the `gpu` extra."""
        packages = {"check_code_object": "checker", "diff_code_objects": "diff"}
        if name not in packages:
            raise AttributeError(f"module 'terrazzo.verify' has no attribute {name!r}")
        return getattr(importlib.import_module(f"terrazzo.verify.amd.{packages[name]}"), name)


__all__ = [
    "BankConflicts",
    "Breakpoint",
    "EmulationError",
    "Estimate",
    "Finding",
    "Run",
    "Simulation",
    "SimulationError",
    "Site",
    "Stall",
    "WaveState",
    "check_code_object",
    "diff_code_objects",
    "estimate",
    "estimating",
    "run_code_object",
    "run_ptx",
    "tensor_map",
]
