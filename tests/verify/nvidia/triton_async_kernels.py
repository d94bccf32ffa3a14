"""Triton kernels that use TMA, wgmma, clusters and tcgen05: PTX that Terrazzo's compiler did not make.

`case(name, chip)` compiles one, and gives fresh arguments and the float64 answer. Importing this module skips
the test where Triton is absent.
"""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from triton_kernels import Launch, compile_for, normal, softmax_of, tl, triton, wide
from verify.nvidia.support import aligned

import terrazzo as tz
from terrazzo.verify.emulation.launches import aligned_zeros

gluon, gl = (pytest.importorskip(f"triton.experimental.gluon{part}") for part in ("", ".language"))
blackwell = gl.nvidia.blackwell
mbarrier, tma = blackwell.mbarrier, blackwell.tma


@triton.jit
def pointer_gemm(x, w, out, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLIP: tl.constexpr):
    """Stages through cp.async, so it computes its own swizzled addresses. FLIP's bits transpose x and w."""
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    cols = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, k, K):
        along = start + tl.arange(0, K)
        a = tl.load(x + (along[None, :] * n + rows if FLIP & 1 else rows * k + along[None, :]))
        b = tl.load(w + (along[:, None] * n + cols if FLIP & 2 else cols * k + along[:, None]))
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(out + rows * n + cols, total.to(tl.float32))


@triton.jit
def tma_gemm(x, w, out, k, FLIP: tl.constexpr, SPLIT: tl.constexpr, ROLES: tl.constexpr):
    """With SPLIT, a workgroup takes a share of K, and adds its tile to `out`."""
    M: tl.constexpr = out.block_shape[0]
    N: tl.constexpr = out.block_shape[1]
    K: tl.constexpr = x.block_shape[0 if FLIP & 1 else 1]
    top, left = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for step in tl.range(tl.cdiv(k, K * SPLIT), warp_specialize=ROLES):
        start = (step * SPLIT + tl.program_id(2)) * K
        a = x.load([start, top]).T if FLIP & 1 else x.load([top, start])
        b = w.load([start, left]) if FLIP & 2 else w.load([left, start]).T
        total = tl.dot(a, b, total)
    if SPLIT > 1:
        out.atomic_add([top, left], total.to(out.dtype))
    else:
        out.store([top, left], total.to(out.dtype))


@triton.jit
def device_map_gemm(x, w, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    xs = tl.make_tensor_descriptor(x, [m, k], [k, 1], [M, K])
    ws = tl.make_tensor_descriptor(w, [n, k], [k, 1], [N, K])
    outs = tl.make_tensor_descriptor(out, [m, n], [n, 1], [M, N])
    tma_gemm(xs, ws, outs, k, 0, 1, False)


@triton.jit
def tma_attention(q, k, v, out, length, scale):
    BLOCK: tl.constexpr = q.block_shape[1]
    STEP: tl.constexpr = k.block_shape[1]
    WIDTH: tl.constexpr = q.block_shape[2]
    head, top = tl.program_id(1), tl.program_id(0) * BLOCK
    queries = q.load([head, top, 0]).reshape(BLOCK, WIDTH)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, length, STEP):
        scores = tl.dot(queries, k.load([head, start, 0]).reshape(STEP, WIDTH).T) * scale
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = v.load([head, start, 0]).reshape(STEP, WIDTH)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
    out.store([head, top, 0], (total / mass[:, None]).to(tl.float16).reshape(1, BLOCK, WIDTH))


@triton.jit
def scaled_gemm(x, w, x_scale, w_scale, out, k, A: tl.constexpr, B: tl.constexpr, GROUP: tl.constexpr):
    """One tile of MX or NVFP4. Scales are in CUTLASS's blocks of 128 rows by 4, which tcgen05.cp moves."""
    N: tl.constexpr = w.block_shape[0]
    K: tl.constexpr = x.block_shape[1] * (2 if A == "e2m1" else 1)
    BLOCKS: tl.constexpr = K // GROUP // 4
    total = tl.zeros((128, N), tl.float32)
    for step in range(k // K):
        a, b = x.load([0, step * x.block_shape[1]]), w.load([0, step * w.block_shape[1]])
        a_scale = x_scale.load([0, 0, step * BLOCKS, 0, 0]).reshape(1, BLOCKS, 32, 4, 4)
        b_scale = w_scale.load([0, 0, step * BLOCKS, 0, 0]).reshape(N // 128, BLOCKS, 32, 4, 4)
        a_scale = a_scale.trans(0, 3, 2, 1, 4).reshape(128, K // GROUP)
        b_scale = b_scale.trans(0, 3, 2, 1, 4).reshape(N, K // GROUP)
        total = tl.dot_scaled(a, a_scale, A, b.T, b_scale, B, total)
    tl.store(out + tl.arange(0, 128)[:, None] * N + tl.arange(0, N)[None, :], total)


@gluon.jit
def cluster_gemm(x, w, out, k, PAIRS: gl.constexpr):
    """A cluster shares one tile, and multicasts operands. With PAIRS, two CTAs share each instruction."""
    M: gl.constexpr = out.block_shape[0]
    N: gl.constexpr = out.block_shape[1]
    shares: gl.constexpr = out.layout.cga_layout
    a = gl.allocate_shared_memory(x.dtype, x.block_shape, x.layout)
    b = gl.allocate_shared_memory(w.dtype, w.block_shape, w.layout)
    layout: gl.constexpr = blackwell.TensorMemoryLayout((M // gl.num_ctas(), N), 1, shares, PAIRS)
    total = blackwell.allocate_tensor_memory(gl.float32, [M, N], layout)
    full, empty = mbarrier.allocate_mbarrier(two_ctas=PAIRS), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=blackwell.tcgen05_mma_barrier_count([a, b], True, PAIRS))
    for step in range(k // x.block_shape[1]):
        mbarrier.expect(full, x.nbytes_per_cta + w.nbytes_per_cta)
        tma.async_load(x, [0, step * x.block_shape[1]], full, a)
        tma.async_load(w, [step * x.block_shape[1], 0], full, b, multicast=True)
        mbarrier.wait(full, step & 1, deps=[a, b])
        blackwell.tcgen05_mma(a, b, total, use_acc=step > 0, multicast=True, mbarriers=[empty])
        mbarrier.wait(empty, step & 1, deps=[a, b])
    staged = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    staged.store(total.load())
    blackwell.fence_async_shared()
    tma.async_store(out, [0, 0], staged)
    tma.store_wait(0)


_DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32, "fp8": ml_dtypes.float8_e4m3fn}
_DTYPES |= {"i8": np.int8, "u8": np.uint8}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}
_compile = functools.cache(
    lambda chip, function, types, constants, ctas: compile_for(
        chip, function, types, dict(constants), num_ctas=ctas
    )
)


class Boxed(NamedTuple):
    """An argument that is a descriptor, made on the host."""

    array: np.ndarray
    box: tuple
    layout: object = None  # In shared memory, for Gluon.


def _type_of(value):
    if isinstance(value, Boxed):
        layout = f",{value.layout!r}" if value.layout else ""
        return f"tensordesc<{_NAMES[value.array.dtype]}[{','.join(map(str, value.box))}]{layout}>"
    if isinstance(value, np.ndarray):
        return f"*{_NAMES[value.dtype]}"
    return "fp32" if isinstance(value, float) else "i32" if value % 16 else "i32:16"


def _launch(chip, function, grid, values, constants, output, expected, tolerance, ctas=1):
    """Passes the values as Triton's launcher does, with the boxes and swizzles that its compiler chose."""
    kernel = _compile(chip, function, " ".join(map(_type_of, values)), tuple(constants.items()), ctas)
    maps, args = iter(kernel.metadata.tensordesc_meta), []
    for value in values:
        if isinstance(value, Boxed):
            array, chosen = value.array, next(maps)
            swizzle, box = (0, 32, 64, 128)[chosen["swizzle"]], chosen["block_size"]
            args += [tz.verify.tensor_map(array, box, swizzle=swizzle, padded_fp4=chosen["fp4_padded"])]
            args += [
                *map(np.int32, array.shape),
                *(np.int64(each // array.itemsize) for each in array.strides),
            ]
        else:
            args += [{int: np.int32, float: np.float32}.get(type(value), np.asarray)(value)]
    scratch = aligned_zeros(kernel.metadata.global_scratch_size * np.prod(grid) + 16)
    return Launch(kernel, (grid[0] * ctas, *grid[1:]), (*args, scratch, None), output, expected, tolerance)


def _factors(rng, type, m, n, k, flip):
    x, w = (normal(rng, (rows, k), np.float32) * (30 if type == "i8" else 1) for rows in (m, n))
    x, w = x.astype(_DTYPES[type]), w.astype(_DTYPES[type])
    return aligned(x.T if flip & 1 else x), aligned(w.T if flip & 2 else w), wide(x) @ wide(w).T


def _tolerance(chip, type, out="fp32"):
    return 4e-3 if out == "bf16" else 2e-3 if type == "fp32" or (chip, type) == ("sm_90", "fp8") else 2e-6


def _pointers(rng, chip, type="bf16", tile=(64, 64, 64), flip=0):
    n, k = max(tile[:2]), 5 * tile[2]
    x, w, expected = _factors(rng, type, n, n, k, flip)
    out, constants = np.full((n, n), np.nan, np.float32), dict(zip("MNK", tile, strict=True), FLIP=flip)
    grid, values = (n // tile[0], n // tile[1]), (x, w, out, n, k)
    return _launch(chip, pointer_gemm, grid, values, constants, out, expected, _tolerance(chip, type))


def _tma(rng, chip, type="bf16", tile=(64, 64, 64), flip=0, out="fp32", split=1, roles=False, ctas=1):
    """Every size is ragged."""
    (rows, columns, step), edge = tile, 32 if type == "fp8" else 8
    m, n, k = 2 * rows - edge, 2 * columns - edge, 7 * step - edge
    x, w, expected = _factors(rng, type, m, n, k, flip)
    output = aligned(np.full((m, n), np.nan if split == 1 else 0, _DTYPES[out]))
    boxes = (rows, step)[:: -1 if flip & 1 else 1], (columns, step)[:: -1 if flip & 2 else 1], (rows, columns)
    values, constants = (
        (*map(Boxed, (x, w, output), boxes), k),
        {"FLIP": flip, "SPLIT": split, "ROLES": roles},
    )
    tolerance = _tolerance(chip, type, out)
    return _launch(chip, tma_gemm, (2, 2, split), values, constants, output, expected, tolerance, ctas)


def _cluster(rng, chip, rows, ctas, pairs, n=64, k=192):
    """Each CTA takes some `rows`. A pair splits w between its CTAs, and all else of w is multicast."""
    (x, w, expected), out = (
        _factors(rng, "fp16", rows * ctas, n, k, 2),
        aligned(np.zeros((rows * ctas, n), np.float32)),
    )
    down = [(1 << bit, 0) for bit in range(ctas.bit_length() - 1)]
    across = [(0, int(pairs and bit == 0)) for bit in range(len(down))]

    def boxed(array, box, shares):
        dtype = getattr(gl, array.dtype.name)
        return Boxed(array, box, gl.NVMMASharedLayout.get_default_for(list(box), dtype, cga_layout=shares))

    values = boxed(x, (len(x), 64), down), boxed(w, (64, n), across), boxed(out, out.shape, down), k
    return _launch(chip, cluster_gemm, (1,), values, {"PAIRS": pairs}, out, expected, 2e-6, ctas)


def _device_maps(rng, chip, m=100, n=80, k=208):
    (x, w, expected), out = _factors(rng, "bf16", m, n, k, 0), aligned(np.zeros((m, n), ml_dtypes.bfloat16))
    constants = {"M": 64, "N": 64, "K": 32}
    return _launch(chip, device_map_gemm, (2, 2), (x, w, out, m, n, k), constants, out, expected, 4e-3)


def _attention(rng, chip, length=320):
    q, k, v, out = (aligned(normal(rng, (2, length, 64), np.float16)) for _ in range(4))
    expected = softmax_of(wide(q) @ wide(k).swapaxes(1, 2) * 0.25) @ wide(v)
    values = *(Boxed(each, (1, 64, 64)) for each in (q, k, v, out)), length, 0.25
    return _launch(chip, tma_attention, (length // 64, 2), values, {}, out, expected, 1e-3)


def _scaled(rng, chip, a, b, group, n=128, step=128, k=640):
    def operand(type, rows):
        if type == "e4m3":
            codes = values = normal(rng, (rows, k), ml_dtypes.float8_e4m3fn)
        else:
            codes = rng.integers(0, 16, (rows, k), np.uint8)
            codes, values = codes[:, ::2] | codes[:, 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn)
        scales = rng.integers(124, 131, (rows, k // group), np.uint8)
        factors = np.exp2(wide(scales) - 127)
        if group == 16:
            scales = rng.uniform(0.2, 4, scales.shape).astype(ml_dtypes.float8_e4m3fn)
            factors = wide(scales)
        blocks = scales.reshape(rows // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)
        return (
            Boxed(aligned(codes), (rows, step * codes.shape[1] // k)),
            Boxed(
                aligned(blocks.reshape(1, rows // 128, -1, 2, 256)),
                (1, rows // 128, step // group // 4, 2, 256),
            ),
            wide(values) * factors.repeat(group, 1),
        )

    (x, x_scale, left), (w, w_scale, right) = operand(a, 128), operand(b, n)
    out, constants = np.full((128, n), np.nan, np.float32), {"A": a, "B": b, "GROUP": group}
    return _launch(
        chip, scaled_gemm, (1,), (x, w, x_scale, w_scale, out, k), constants, out, left @ right.T, 2e-6
    )


_BOTH = "sm_90 sm_100"
# Name: the chips, the problem, and its options. A tile's K, or with `flip` its M or N, sets the swizzle.
CASES = {
    "tma": (f"{_BOTH} sm_120", _tma, {"out": "bf16"}),
    "tma_transposed": (_BOTH, _tma, {"tile": (128, 128, 32), "flip": 3}),
    "tma_fp8": (_BOTH, _tma, {"type": "fp8", "tile": (64, 64, 128)}),
    "tma_split_k": ("sm_90", _tma, {"type": "fp16", "tile": (64, 16, 16), "flip": 2, "split": 2}),
    "tma_cluster": (_BOTH, _tma, {"tile": (256, 64, 64), "ctas": 2}),
    "tma_roles": (
        "sm_100",
        _tma,
        {"type": "fp16", "tile": (128, 64, 64), "flip": 2, "split": 2, "roles": True},
    ),
    "multicast": ("sm_100", _cluster, {"rows": 128, "ctas": 2, "pairs": False}),
    "pairs": ("sm_100", _cluster, {"rows": 128, "ctas": 4, "pairs": True}),
    "short_pairs": ("sm_100", _cluster, {"rows": 64, "ctas": 4, "pairs": True}),
    "device_maps": ("sm_90", _device_maps, {}),
    "attention": (_BOTH, _attention, {}),
    "pointers": (_BOTH, _pointers, {}),
    "pointers_transposed": (_BOTH, _pointers, {"tile": (128, 32, 32), "flip": 3}),
    "pointers_narrow": ("sm_90", _pointers, {"tile": (64, 16, 16), "flip": 2}),
    "pointers_tf32": (_BOTH, _pointers, {"type": "fp32", "tile": (64, 64, 16)}),
    "pointers_int8": (_BOTH, _pointers, {"type": "i8"}),
    "mx": ("sm_100", _scaled, {"a": "e4m3", "b": "e2m1", "group": 32}),
    "mxfp4": ("sm_100", _scaled, {"a": "e2m1", "b": "e2m1", "group": 32}),
    "nvfp4": ("sm_100", _scaled, {"a": "e2m1", "b": "e2m1", "group": 16, "n": 256}),
}


def case(name, chip):
    _, problem, options = CASES[name]
    return problem(np.random.default_rng(0), chip, **options)


def run(launch, text=None):
    kernel = launch.kernel
    text = (text or kernel.assembly).encode()
    return tz.verify.run_ptx(text, None, launch.grid, kernel.block, launch.args, kernel.dynamic_lds)
