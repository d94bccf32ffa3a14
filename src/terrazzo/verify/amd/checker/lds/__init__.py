"""Finds LDS races and overruns from the addresses that follow from thread ids and constants alone."""

from terrazzo.verify.amd.checker.lds.check import check_lds

__all__ = ["check_lds"]
