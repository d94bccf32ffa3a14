"""Runs and checks kernels without their hardware."""

from terrazzo.verify.simulator import BankConflicts, Finding, Simulation, SimulationError, Site

__all__ = ["BankConflicts", "Finding", "Simulation", "SimulationError", "Site"]
