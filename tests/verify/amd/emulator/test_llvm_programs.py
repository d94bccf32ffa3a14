"""What LLVM makes of an expression for each chip gives, emulated, the bits that it gives on the host."""

import ctypes
import functools

import numpy as np
import pytest
from amd_assembly import CHIPS
from lang.generated import seeds
from verify.amd.emulator.llvm_programs import POINTS, Writer, inputs
from verify.amd.emulator.support import compile_llvm

import terrazzo as tz
from terrazzo.runtime.jit import loader
from terrazzo.targets.cpu.host import host_target

pytestmark = pytest.mark.skipif(not host_target().converts_float16, reason="the host has no float16")


@functools.cache
def program(seed):
    """Seed 0 has every operation on its own."""
    writer = Writer(seed)
    writer.every_operation() if seed == 0 else writer.random_expressions(120)
    tables, expected = inputs(seed), np.zeros((len(writer.cases), POINTS), np.uint64)
    _, (address,) = loader.build(writer.for_host(), host_target().machine, ["point"])
    on_host = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)(address)
    for point in range(POINTS):
        on_host(tables.ctypes.data, expected.ctypes.data, point)
    return writer, tables, expected


@pytest.mark.parametrize("is_uniform", [False, True], ids=["vector", "scalar"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", seeds(2))
def test_expressions_match_the_host(seed, chip, is_uniform):
    writer, tables, expected = program(seed)
    binary = compile_llvm(writer.for_gpu(is_uniform), chip, true16=seed % 2)
    got = np.zeros_like(expected)
    tz.verify.run_code_object(binary, "kernel", *((POINTS, 1) if is_uniform else (1, POINTS)), [tables, got])
    wrong = [
        f"{writer.cases[case]}\nat {point}: {got[case, point]:#x}, not {expected[case, point]:#x}"
        for case, point in dict(np.argwhere(got != expected).tolist()).items()
    ]
    assert not wrong, "\n\n".join(wrong)
