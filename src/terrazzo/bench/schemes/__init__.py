"""The benchmarks of `linear` in the integer and 4-bit schemes."""

from terrazzo.bench.schemes.suites import SCHEME_SUITES

__all__ = ["SCHEME_SUITES"]
