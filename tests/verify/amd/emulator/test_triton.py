"""Binaries from another compiler give the right numbers, and no false alarm."""

import amd_assembly  # noqa: F401  (skips without the gpu extra)
import ml_dtypes
import numpy as np
import pytest
from triton_kernels import CHIPS, NAMES, compile_for, launch, tl, triton

import terrazzo as tz
from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import disassemble

S_NOP = (0xBF800000).to_bytes(4, "little")


def run(problem, binary=None):
    kernel = problem.kernel
    arguments = problem.grid, kernel.block, problem.args, kernel.dynamic_lds
    return tz.verify.run_code_object(binary or kernel.binary, kernel.name, *arguments)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", NAMES)
def test_right_numbers(name, chip):
    problem = launch(name, chip)
    assert run(problem).chip == chip
    assert problem.error() < problem.tolerance


def without(binary, *opcodes):
    kernel = read_code_object(binary).kernel()
    code = b"".join(
        S_NOP if each.opcode in opcodes else kernel.code[each.address - kernel.address :][: each.size]
        for each in disassemble(kernel)
    )
    assert code != kernel.code
    return binary.replace(kernel.code, code)


@pytest.mark.parametrize(
    ("chip", "opcodes", "kind"),
    [
        ("gfx942", "s_barrier", "LDS race"),
        ("gfx950", "s_barrier", "LDS race"),
        ("gfx950", "s_waitcnt", "missing wait"),
        ("gfx1250", "s_barrier_signal s_barrier_wait", "LDS race"),
        ("gfx1100", "s_barrier", "LDS race"),
        ("gfx1100", "s_waitcnt", "missing wait"),
        ("gfx1250", "s_barrier_signal", "deadlock"),
        ("gfx1250", "s_wait_dscnt", "missing wait"),
        ("gfx1250", "s_wait_asynccnt", "missing wait|LDS race"),
    ],
)
def test_a_gemm_without_its_synchronisation_is_caught(chip, opcodes, kind):
    problem = launch("gemm_fp8", chip)
    with pytest.raises(tz.verify.EmulationError, match=f"^({kind})"):
        run(problem, without(problem.kernel.binary, *opcodes.split()))


@triton.jit
def double_tiles(x, out, depth, m, n, stride):
    source = tl.make_tensor_descriptor(x, [depth, m, n], [m * stride, stride, 1], [2, 16, 32])
    result = tl.make_tensor_descriptor(out, [depth, m + 1, n], [(m + 1) * stride, stride, 1], [2, 16, 32])
    at = [tl.program_id(0) * 2, tl.program_id(1) * 16, tl.program_id(2) * 32]
    result.store(at, source.load(at) * 2 + 1)


def test_tensor_dma_in_three_dimensions_with_ragged_edges():
    kernel = compile_for("gfx1250", double_tiles, "*fp16 *fp16 i32 i32 i32 i32:16")
    assert "tensor_load_to_lds" in kernel.assembly and "tensor_store_from_lds" in kernel.assembly
    x = np.random.default_rng(0).integers(-99, 99, (3, 21, 48)).astype(np.float16)
    out, expected = np.full((2, 3, 22, 48), -1, np.float16)
    args = [x, out, *map(np.int32, (3, 21, 43, 48)), None, None]
    tz.verify.run_code_object(kernel.binary, kernel.name, (2, 2, 2), kernel.block, args, kernel.dynamic_lds)
    expected[:, :21, :43], expected[:, 21, :43] = 2 * x[:, :, :43] + 1, 1
    np.testing.assert_array_equal(out, expected)


@triton.jit
def through_fp8(x, codes, out):
    at = tl.arange(0, 2048)
    rounded = tl.load(x + at).to(codes.dtype.element_ty)
    tl.store(codes + at, rounded)
    tl.store(out + at, rounded.to(tl.float32))


@pytest.mark.parametrize("chip", CHIPS)
def test_conversions_to_and_from_fp8(chip):
    rng, fp8 = (
        np.random.default_rng(0),
        ml_dtypes.float8_e4m3fnuz if chip == "gfx942" else ml_dtypes.float8_e4m3fn,
    )
    x = (rng.standard_normal(2048) * 4.0 ** rng.integers(-5, 5, 2048)).astype(np.float32)
    kernel, codes, out = (
        compile_for(chip, through_fp8, "*fp32 *fp8 *fp32"),
        np.zeros(2048, fp8),
        np.zeros_like(x),
    )
    tz.verify.run_code_object(
        kernel.binary, None, 1, kernel.block, [x, codes, out, None, None], kernel.dynamic_lds
    )
    largest = float(ml_dtypes.finfo(fp8).max)
    np.testing.assert_array_equal(out, x.clip(-largest, largest).astype(fp8).astype(np.float32))
    np.testing.assert_array_equal(codes.astype(np.float32), out)
