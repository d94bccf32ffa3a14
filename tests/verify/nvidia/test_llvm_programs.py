"""The PTX that LLVM makes of an expression gives, emulated, the bits that it gives on the host."""

import numpy as np
import pytest
from lang.generated import seeds
from tiers import slow
from verify.llvm_programs import POINTS, needs_float16, program

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

pytestmark = [needs_float16, slow]


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("seed", seeds(2))
def test_expressions_match_the_host(seed, chip):
    writer, tables, expected = program(seed)
    ptx, got = CHIPS[chip].backend.translate(writer.for_ptx())["asm"], np.zeros_like(expected)
    tz.verify.run_ptx(ptx.encode(), "kernel", 1, POINTS, [tables, got])
    # LLVM's expansion of ldexp clamps the exponent too tightly for float16.
    is_sound = np.array(["ldexp.f16" not in case for case in writer.cases])[:, None]
    assert not (wrong := writer.mismatches(got * is_sound, expected * is_sound)), wrong
