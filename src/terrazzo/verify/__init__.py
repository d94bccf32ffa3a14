"""Runs and checks kernels without their hardware."""

from terrazzo.verify.amd.emulator import EmulationError, Run, run_code_object
from terrazzo.verify.simulator import BankConflicts, Finding, Simulation, SimulationError, Site

__all__ = [
    "BankConflicts",
    "EmulationError",
    "Finding",
    "Run",
    "Simulation",
    "SimulationError",
    "Site",
    "run_code_object",
]
