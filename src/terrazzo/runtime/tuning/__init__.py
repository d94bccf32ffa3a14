"""Chooses among a kernel's or a program's constants by checking and timing them."""

from terrazzo.runtime.tuning.decorator import TunedKernel, TunedProgram, autotune
from terrazzo.runtime.tuning.records import Outcome, Tuning

__all__ = ["Outcome", "TunedKernel", "TunedProgram", "Tuning", "autotune"]
