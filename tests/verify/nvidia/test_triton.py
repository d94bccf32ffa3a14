"""Triton's PTX for the chips whose matrix unit is `mma` gives the right numbers, and no false alarm."""

import re

import ml_dtypes
import numpy as np
import pytest
from tiers import slow
from triton_kernels import NAMES, compile_for, launch, tl, triton

import terrazzo as tz

pytestmark = slow


def run(problem, ptx=None):
    kernel = problem.kernel
    arguments = problem.grid, kernel.block, problem.args, kernel.dynamic_lds
    return tz.verify.run_ptx(ptx or kernel.binary, kernel.name, *arguments)


# Triton has no e4m3 for sm_80.
CASES = [("sm_120", name) for name in NAMES]
CASES += [("sm_80", name) for name in NAMES if name not in ("gemm_fp8", "dot_scaled")]


@pytest.mark.parametrize(("chip", "name"), CASES)
def test_right_numbers(chip, name):
    problem = launch(name, chip)
    assert run(problem).chip.startswith(chip)
    assert problem.error() < problem.tolerance


@pytest.mark.parametrize(
    ("name", "opcode", "kind"),
    [
        ("softmax", "bar.sync", "shared race"),
        ("gemm_bf16", "bar.sync", "shared race"),
        ("gemm_bf16", "cp.async.wait_group", "missing wait|shared race"),
        ("gemm_bf16", "cp.async.commit_group", "missing wait|shared race"),
        ("attention", "cp.async.wait_group", "missing wait|shared race"),
    ],
)
def test_a_kernel_without_its_synchronisation_is_caught(name, opcode, kind):
    problem = launch(name, "sm_80")
    with pytest.raises(tz.verify.EmulationError, match=f"^({kind})"):
        run(problem, re.sub(rf"{re.escape(opcode)}[^;]*;", "", problem.kernel.assembly).encode())


@triton.jit
def product(a, b, out):
    rows, cols = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.dot(
        tl.load(a + rows * 32 + cols), tl.load(b + rows * 32 + cols), out_dtype=out.dtype.element_ty
    )
    tl.store(out + rows * 32 + cols, total)


@pytest.mark.parametrize(
    ("types", "factors", "sums", "opcode"),
    [
        ("*fp16 *fp16 *fp16", np.float16, np.float16, "f16.f16.f16.f16"),
        ("*fp32 *fp32 *fp32", np.float32, np.float32, "tf32"),
        ("*fp64 *fp64 *fp64", np.float64, np.float64, "f64"),
        ("*i8 *i8 *i32", np.int8, np.int32, "s8"),
    ],
)
def test_each_type_of_product(types, factors, sums, opcode):
    kernel, out = compile_for("sm_80", product, types), np.zeros((32, 32), sums)
    assert re.search(rf"mma\.sync\S*\.{opcode}", kernel.assembly)
    a, b = np.random.default_rng(0).integers(-7, 8, (2, 32, 32))
    args = [a.astype(factors), b.astype(factors), out, None, None]
    tz.verify.run_ptx(kernel.binary, None, 1, kernel.block, args, kernel.dynamic_lds)
    np.testing.assert_array_equal(out, a @ b)


@triton.jit
def scaled_product(
    a, b, a_scales, b_scales, out, FORMAT: tl.constexpr, BYTES: tl.constexpr, GROUPS: tl.constexpr
):
    rows, along, groups = (
        tl.arange(0, 64)[:, None],
        tl.arange(0, BYTES)[None, :],
        tl.arange(0, GROUPS)[None, :],
    )
    left, right = tl.load(a + rows * BYTES + along), tl.load(b + rows * BYTES + along).T
    left_scales, right_scales = (
        tl.load(a_scales + rows * GROUPS + groups),
        tl.load(b_scales + rows * GROUPS + groups),
    )
    total = tl.dot_scaled(left, left_scales, FORMAT, right, right_scales, FORMAT)
    tl.store(out + rows * 64 + tl.arange(0, 64)[None, :], total)


@pytest.mark.parametrize(
    ("format", "block", "kind"), [("e4m3", 32, "scale_vec::1X"), ("e2m1", 32, "2X"), ("e2m1", 16, "4X")]
)
def test_block_scaled_products(format, block, kind):
    rng, is_fp4, scale = np.random.default_rng(0), format == "e2m1", "*fp8" if block == 16 else "*u8"
    constants = {"FORMAT": format, "BYTES": 128 >> is_fp4, "GROUPS": 128 // block}
    kernel = compile_for("sm_120", scaled_product, f"*u8 *u8 {scale} {scale} *fp32", constants)
    assert re.search(rf"mma\.sync\S*{kind}", kernel.assembly)
    values = (2 * rng.standard_normal((2, 64, 128))).astype(
        ml_dtypes.float4_e2m1fn if is_fp4 else ml_dtypes.float8_e4m3fn
    )
    scales = np.exp2(rng.uniform(-3, 3, (2, 64, 128 // block)))
    scales = scales.astype(ml_dtypes.float8_e4m3fn if block == 16 else ml_dtypes.float8_e8m0fnu)
    codes, out = values.view(np.uint8), np.zeros((64, 64), np.float32)
    codes = codes[..., ::2] | codes[..., 1::2] << 4 if is_fp4 else codes
    tz.verify.run_ptx(
        kernel.binary, None, 1, kernel.block, [*codes, *scales, out, None, None], kernel.dynamic_lds
    )
    a, b = values.astype(np.float64) * scales.astype(np.float64).repeat(block, -1)
    assert np.linalg.norm(out - a @ b.T) < 1e-6 * np.linalg.norm(a @ b.T)
