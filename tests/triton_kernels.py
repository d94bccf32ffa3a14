"""Triton kernels, cross-compiled without a GPU: AMD binaries and PTX that Terrazzo's compiler did not make.

`compiled(name, chip)` gives the binary, once a process. `launch(name, chip)` adds fresh arguments and the
float64 answer. Importing this module skips the test where Triton is absent.
"""

import functools
import os
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ.get("TERRAZZO_CACHE", "."), "triton"))
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
triton = pytest.importorskip("triton")
tl = triton.language

WAVE_SIZES = {
    "gfx942": 64,
    "gfx950": 64,
    "gfx1250": 32,
    "gfx1201": 32,
    "gfx1100": 32,
    "gfx1151": 32,
    "gfx1200": 32,
}
CHIPS = tuple(WAVE_SIZES)


@triton.jit
def vector_add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    row = tl.load(x + at, cols < n, other=float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), cols < n)


@triton.jit
def layer_norm(x, weight, bias, out, n, epsilon, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    row = tl.load(x + at, cols < n, other=0.0).to(tl.float32)
    centred = tl.where(cols < n, row - tl.sum(row, 0) / n, 0.0)
    normal = centred / tl.sqrt(tl.sum(centred * centred, 0) / n + epsilon)
    result = normal * tl.load(weight + cols, cols < n) + tl.load(bias + cols, cols < n)
    tl.store(out + at, result.to(tl.float16), cols < n)


@triton.jit
def gemm_bf16(x, w, out, m, n, k, BLOCK: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, STEP):
        along = start + tl.arange(0, STEP)
        a = tl.load(x + rows * k + along[None, :], rows < m, other=0.0)
        b = tl.load(w + cols * k + along[:, None], cols < n, other=0.0)
        total = tl.dot(a, b, total)
    tl.store(out + rows * n + cols, total.to(tl.bfloat16), (rows < m) & (cols < n))


@triton.jit
def gemm_fp8(x, w, x_scale, w_scale, out, n, k, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    blocks = k // 128
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for block in range(blocks):
        along = block * 128 + tl.arange(0, 128)
        product = tl.dot(tl.load(x + rows * k + along[None, :]), tl.load(w + cols * k + along[:, None]))
        scale = tl.load(w_scale + tl.program_id(1) * BLOCK // 128 * blocks + block)
        total += product * (tl.load(x_scale + rows * blocks + block) * scale)
    tl.store(out + rows * n + cols, total)


@triton.jit
def dot_scaled(x, w, x_scale, w_scale, out, n, k, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, 128):
        a = tl.load(x + rows[:, None] * k + start + tl.arange(0, 128)[None, :])
        b = tl.load(w + cols[None, :] * (k // 2) + start // 2 + tl.arange(0, 64)[:, None])
        groups = start // 32 + tl.arange(0, 4)[None, :]
        a_scale = tl.load(x_scale + rows[:, None] * (k // 32) + groups)
        b_scale = tl.load(w_scale + cols[:, None] * (k // 32) + groups)
        total = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, "e2m1", total)
    tl.store(out + rows[:, None] * n + cols[None, :], total)


@triton.jit
def attention(q, k, v, out, length, scale, BLOCK: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + head + rows[:, None] * WIDTH)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, STEP):
        keys = start + tl.arange(0, STEP)
        scores = tl.dot(queries, tl.load(k + head + keys[:, None] * WIDTH).T) * scale
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + head + keys[:, None] * WIDTH)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
    tl.store(out + head + rows[:, None] * WIDTH, (total / mass[:, None]).to(tl.float16))


# Name: the function, its run-time parameters' types (":16" promises a multiple of 16), its constants.
KERNELS = {
    "vector_add": (vector_add, "*fp32 *fp32 *fp32 i32", {"BLOCK": 1024}),
    "softmax": (softmax, "*fp32 *fp32 i32", {"BLOCK": 1024}),
    "layer_norm": (layer_norm, "*fp16 *fp32 *fp32 *fp16 i32:16 fp32", {"BLOCK": 1024}),
    "gemm_bf16": (gemm_bf16, "*bf16 *bf16 *bf16 i32 i32:16 i32:16", {"BLOCK": 64, "STEP": 64}),
    "gemm_fp8": (gemm_fp8, "*fp8 *fp8 *fp32 *fp32 *fp32 i32:16 i32:16", {"BLOCK": 128}),
    "dot_scaled": (dot_scaled, "*u8 *u8 *u8 *u8 *fp32 i32:16 i32:16", {"BLOCK": 32}),
    "attention": (attention, "*fp16 *fp16 *fp16 *fp16 i32:16 fp32", {"BLOCK": 64, "STEP": 32, "WIDTH": 64}),
}
NAMES = tuple(KERNELS)


@dataclass(frozen=True)
class Compiled:
    name: str
    binary: bytes
    assembly: str
    block: int
    dynamic_lds: int
    metadata: object = None


@functools.cache
def compiled(name, chip):
    return compile_for(chip, *KERNELS[name])


def compile_for(chip, function, types, constants=None, **options):
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    name, constants = function.__name__, constants or {}
    types = types.replace("fp8", "fp8e4b8" if chip == "gfx942" else "fp8e4nv")
    types = re.split(r"(?<!,) ", types)  # A layout has spaces after its commas.
    signature = dict(zip(function.arg_names, (kind.removesuffix(":16") for kind in types), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    attributes = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind.endswith(":16")}
    for at, kind in enumerate(types):
        if kind.startswith("*"):
            # A 32-bit range lets Triton use buffer instructions; the others keep global ones.
            small = [["tt.pointer_range", 32]] if name in ("softmax", "gemm_bf16", "gemm_fp8") else []
            attributes[(at,)] = [["tt.divisibility", 16], *small]
    source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
        function, signature, constants, attributes
    )
    if chip.startswith("sm_"):
        kernel = triton.compile(source, GPUTarget("cuda", int(chip.removeprefix("sm_")), 32), options)
        ptx, metadata = kernel.asm["ptx"], kernel.metadata
        return Compiled(name, ptx.encode(), ptx, metadata.num_warps * 32, metadata.shared, metadata)
    kernel = triton.compile(source, GPUTarget("hip", chip, WAVE_SIZES[chip]))
    block = kernel.metadata.num_warps * WAVE_SIZES[chip]
    return Compiled(name, kernel.asm["hsaco"], kernel.asm["amdgcn"], block, kernel.metadata.shared)


@dataclass(frozen=True)
class Launch:
    """`args` are in kernarg order and hold `output`, whose rows must be within `tolerance` of `expected`."""

    kernel: Compiled
    grid: tuple
    args: tuple
    output: np.ndarray
    expected: np.ndarray
    tolerance: float

    def error(self):
        """The worst row's relative L2 error."""
        difference = self.output.astype(np.float64) - self.expected
        return np.max(np.linalg.norm(difference, axis=-1) / np.linalg.norm(self.expected, axis=-1))


def launch(name, chip, **sizes):
    grid, args, output, expected, tolerance = PROBLEMS[name](np.random.default_rng(0), chip, **sizes)
    scalars = {int: np.int32, float: np.float32}
    args = tuple(scalars[type(value)](value) if type(value) in scalars else value for value in args)
    # Triton appends two pointers to scratch memory, which these kernels do not use.
    return Launch(compiled(name, chip), grid, (*args, None, None), output, expected, tolerance)


def wide(array):
    return array.astype(np.float64)


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype)


def softmax_of(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def vector_add_problem(rng, chip, n=2500):
    x, y, out = normal(rng, n, np.float32), normal(rng, n, np.float32), np.full(n, np.nan, np.float32)
    return (-(-n // 1024),), (x, y, out, n), out, wide(x) + wide(y), 1e-7


def softmax_problem(rng, chip, m=5, n=781):
    x, out = 3 * normal(rng, (m, n), np.float32), np.full((m, n), np.nan, np.float32)
    return (m,), (x, out, n), out, softmax_of(wide(x)), 2e-6


def layer_norm_problem(rng, chip, m=5, n=784):
    x, out = normal(rng, (m, n), np.float16) + np.float16(1), np.full((m, n), np.nan, np.float16)
    weight, bias = normal(rng, n, np.float32), normal(rng, n, np.float32)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    expected = centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + 1e-5) * weight + bias
    return (m,), (x, weight, bias, out, n, 1e-5), out, expected, 5e-4


def gemm_bf16_problem(rng, chip, m=100, n=80, k=256):
    x, w = normal(rng, (m, k), ml_dtypes.bfloat16), normal(rng, (n, k), ml_dtypes.bfloat16)
    out = np.full((m, n), np.nan, ml_dtypes.bfloat16)
    return (-(-m // 64), -(-n // 64)), (x, w, out, m, n, k), out, wide(x) @ wide(w).T, 4e-3


def gemm_fp8_problem(rng, chip, m=256, n=256, k=384):
    fp8 = ml_dtypes.float8_e4m3fnuz if chip == "gfx942" else ml_dtypes.float8_e4m3fn
    x, w = normal(rng, (m, k), fp8), normal(rng, (n, k), fp8)
    x_scale = np.exp2(rng.uniform(-3, 3, (m, k // 128))).astype(np.float32)
    w_scale = np.exp2(rng.uniform(-3, 3, (n // 128, k // 128))).astype(np.float32)
    expected = (wide(x) * x_scale.repeat(128, 1)) @ (wide(w) * w_scale.repeat(128, 0).repeat(128, 1)).T
    out = np.full((m, n), np.nan, np.float32)
    args = (x.view(np.uint8), w.view(np.uint8), x_scale, w_scale, out, n, k)
    return (m // 128, n // 128), args, out, expected, 1e-5


def dot_scaled_problem(rng, chip, m=64, n=64, k=384):
    x, codes = normal(rng, (m, k), ml_dtypes.float8_e4m3fn), rng.integers(0, 16, (n, k), np.uint8)
    x_scale, w_scale = (rng.integers(124, 131, (rows, k // 32), np.uint8) for rows in (m, n))
    a = wide(x) * np.exp2(wide(x_scale) - 127).repeat(32, 1)
    b = wide(codes.view(ml_dtypes.float4_e2m1fn)) * np.exp2(wide(w_scale) - 127).repeat(32, 1)
    out = np.full((m, n), np.nan, np.float32)
    args = (x.view(np.uint8), codes[:, ::2] | codes[:, 1::2] << 4, x_scale, w_scale, out, n, k)
    return (m // 32, n // 32), args, out, a @ b.T, 1e-5


def attention_problem(rng, chip, heads=2, length=128):
    q, k, v = (normal(rng, (heads, length, 64), np.float16) for _ in range(3))
    scores = np.where(np.tri(length, dtype=bool), wide(q) @ wide(k).swapaxes(1, 2) * 0.25, -np.inf)
    out = np.full(q.shape, np.nan, np.float16)
    return (length // 64, heads), (q, k, v, out, length, 0.25), out, softmax_of(scores) @ wide(v), 1e-3


PROBLEMS = {name: globals()[f"{name}_problem"] for name in NAMES}
