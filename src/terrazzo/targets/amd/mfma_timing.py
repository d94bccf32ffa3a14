"""How long an MFMA keeps its registers busy, from LLVM's SISchedule.td and GCNHazardRecognizer.

The checker has a table of its own, so that it can find a mistake in this one.
"""

import functools
import re
from typing import Literal, NamedTuple

# The first pattern that matches the opcode gives the passes, of 4 cycles each.
_PASSES = (
    ("f64_4x4x", 4),
    ("f64_16x16x", 8),
    ("_4x4x", 2),
    ("smfmac_.32_16x16x", 4),
    ("smfmac_.32_32x32x", 8),
    ("16x16x[14]_", 8),
    ("16x16x", 4),
    ("32x32x4_xf32", 8),
    ("32x32x[124]_", 16),
    ("32x32x", 8),
)
_FIRST_NARROW_FORMAT = 2  # Of f8f6f4's codes; an 8-bit operand doubles the passes.


class MfmaTiming(NamedTuple):
    passes: int
    unit: Literal["xdl", "single", "double"]  # the last two are for inputs of those precisions
    latency: int  # wait states before a vector instruction may use the result


@functools.cache
def mfma_timing(opcode: str, chip: str, cbsz: int = 0, blgp: int = 0) -> MfmaTiming:
    """The timing of an MFMA. In the f8f6f4 forms, `cbsz` and `blgp` are the formats of A and B."""
    passes = next(value for pattern, value in _PASSES if re.search(pattern, opcode))
    if opcode.endswith("_f64"):
        passes = 16 if passes == 8 and chip == "gfx950" else passes
        return MfmaTiming(passes, "double", passes + (3 if passes > 4 else 2))
    if opcode.endswith("_f32"):
        return MfmaTiming(passes, "single", passes + 2)
    if opcode.endswith("f8f6f4") and min(cbsz, blgp) < _FIRST_NARROW_FORMAT:
        passes *= 2
    return MfmaTiming(passes, "xdl", passes + 3 + (chip == "gfx950" and passes > 2))
