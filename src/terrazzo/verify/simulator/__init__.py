"""Runs any target's thread IR in NumPy, and finds the mistakes that hardware would let through."""

from terrazzo.verify.simulator.banks import BankConflicts
from terrazzo.verify.simulator.findings import Finding, SimulationError, Site
from terrazzo.verify.simulator.simulation import Simulation, simulate

__all__ = ["BankConflicts", "Finding", "Simulation", "SimulationError", "Site", "simulate"]
