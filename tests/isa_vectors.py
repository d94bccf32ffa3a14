"""Register contents for AMD's matrix instructions: seeded ones, and those from AMD's emulator if present.

A case maps `a`, `b`, `c`, `d` and any `scale_a` and `scale_b` to uint32 arrays of [trial, lane, register].
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

OUTSIDE = Path(__file__).parents[2] / "shared/vectors/isa"
TRIALS = 4
BF16, E4M3, FNUZ, E2M1 = (
    getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float4_e2m1fn")
)


class Instruction(NamedTuple):
    """Lane `r + size * g` holds A[r, k] and B[k, r] as its element v, where k is `k_of(g, v)`."""

    dtype: type
    size: int
    depth: int
    k_of: Callable


INSTRUCTIONS = {
    "gfx942_v_mfma_f32_16x16x32_fp8_fp8": Instruction(FNUZ, 16, 32, lambda g, v: 8 * g + v),
    "gfx942_v_mfma_f32_32x32x16_fp8_fp8": Instruction(FNUZ, 32, 16, lambda g, v: 8 * g + v),
    "gfx942_v_mfma_f32_16x16x16_bf16": Instruction(BF16, 16, 16, lambda g, v: 4 * g + v),
    "gfx942_v_mfma_i32_16x16x32_i8": Instruction(np.int8, 16, 32, lambda g, v: 8 * g + v),
    "gfx950_v_mfma_f32_16x16x32_bf16": Instruction(BF16, 16, 32, lambda g, v: 8 * g + v),
    "gfx950_v_mfma_scale_f32_16x16x128_f8f6f4_fp8": Instruction(
        E4M3, 16, 128, lambda g, v: 64 * (v // 16) + 16 * g + v % 16
    ),
    "gfx950_v_mfma_scale_f32_16x16x128_f8f6f4_fp4": Instruction(E2M1, 16, 128, lambda g, v: 32 * g + v),
    "gfx1250_v_wmma_f32_16x16x32_bf16": Instruction(BF16, 16, 32, lambda g, v: 16 * (v // 8) + 8 * g + v % 8),
    "gfx1250_v_wmma_f32_16x16x128_fp8_fp8": Instruction(
        E4M3, 16, 128, lambda g, v: 32 * (v // 16) + 16 * g + v % 16
    ),
    "gfx1250_v_wmma_scale_f32_16x16x128_f8f6f4_fp8": Instruction(
        E4M3, 16, 128, lambda g, v: 32 * (v // 16) + 16 * g + v % 16
    ),
    "gfx1250_v_wmma_scale_f32_16x16x128_f8f6f4_fp4": Instruction(
        E2M1, 16, 128, lambda g, v: 64 * (v // 32) + 32 * g + v % 32
    ),
}


def _registers(elements):
    if elements.dtype == E2M1:
        codes = elements.view(np.uint8)
        elements = codes[..., ::2] | codes[..., 1::2] << 4
    return np.ascontiguousarray(elements).view(np.uint32)


def _factors(scale_bytes, is_mfma):
    """[trial, row, k] from [trial, lane, byte]. The bytes and lanes that are not read must have no effect."""
    row, block = np.arange(16)[:, None], np.arange(128) // 32
    exponents = scale_bytes[:, row + 16 * block, 0] if is_mfma else scale_bytes[:, row, block]
    return 2.0 ** (exponents.astype(np.int64) - 127)


def seeded(name):
    """Every partial sum is exact in float32, so results compare exactly."""
    (dtype, size, depth, k_of), rng, is_mfma = INSTRUCTIONS[name], np.random.default_rng(0), "mfma" in name
    lanes = 64 if is_mfma else 32
    g, r = np.divmod(np.arange(lanes)[:, None], size)
    v, w = np.arange(size * depth // lanes), np.arange(size * size // lanes)
    k, i = k_of(g, v), 8 * (w // 4) + 4 * g + w % 4 if is_mfma else 8 * g + w

    if dtype is np.int8:
        a, b = rng.integers(-128, 128, (2, TRIALS, size, depth)).astype(np.float64)
    else:
        a, b = (rng.integers(-12, 13, (2, TRIALS, size, depth)) / 2).astype(dtype).astype(np.float64)
    c = rng.integers(-99, 100, (TRIALS, size, size)).astype(np.int32 if dtype is np.int8 else np.float32)
    if dtype in (E4M3, FNUZ):  # the last trial has subnormal codes
        a[-1], c[-1] = a[-1] * 2 * float(ml_dtypes.finfo(dtype).smallest_subnormal), 0
    case = {"a": _registers(a.astype(dtype)[:, r, k]), "b": _registers(b.astype(dtype)[:, r, k])}
    if "scale" in name:
        scales = rng.integers(125, 130, (2, TRIALS, lanes, 4), np.uint8)
        case["scale_a"], case["scale_b"] = scales.view(np.uint32)
        a, b = a * _factors(scales[0], is_mfma), b * _factors(scales[1], is_mfma)
    d = (a @ b.transpose(0, 2, 1) + c).astype(c.dtype)
    return case | {"c": _registers(c[:, i, r]), "d": _registers(d[:, i, r])}


def outside(name):
    if not OUTSIDE.is_dir():
        pytest.skip("needs ../shared/vectors")
    return dict(np.load(OUTSIDE / f"{name}.npz"))


def each_case(test):
    """Run `test(name, source)` for each instruction, where `source(name)` gives its case."""
    return pytest.mark.parametrize("name", INSTRUCTIONS)(
        pytest.mark.parametrize("source", [seeded, outside])(test)
    )
