"""What LLVM makes of an expression for each chip gives, emulated, the bits that it gives on the host."""

import numpy as np
import pytest
from amd_assembly import CHIPS
from lang.generated import seeds
from verify.amd.emulator.support import compile_llvm
from verify.llvm_programs import POINTS, needs_float16, program

import terrazzo as tz

pytestmark = needs_float16


@pytest.mark.parametrize("is_uniform", [False, True], ids=["vector", "scalar"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", seeds(2))
def test_expressions_match_the_host(seed, chip, is_uniform):
    writer, tables, expected = program(seed)
    binary = compile_llvm(writer.for_gpu(is_uniform), chip, true16=seed % 2)
    got = np.zeros_like(expected)
    tz.verify.run_code_object(binary, "kernel", *((POINTS, 1) if is_uniform else (1, POINTS)), [tables, got])
    assert not (wrong := writer.mismatches(got, expected)), wrong
