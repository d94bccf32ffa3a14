"""Static analysis of AMD binaries: finds missing waits and hazards on the control-flow graph."""

from terrazzo.verify.amd.checker.check import check_code_object, check_kernel, rules_named
from terrazzo.verify.amd.checker.findings import Doubt, Finding, KernelReport, Report, Rule

__all__ = [
    "Doubt",
    "Finding",
    "KernelReport",
    "Report",
    "Rule",
    "check_code_object",
    "check_kernel",
    "rules_named",
]
