"""The grids and kernel arguments with which AITER launches its hand-written GEMMs on gfx942 and gfx950."""

import mmap
import re
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

THREADS = 256
_FIELD_BYTES = 16  # Every argument is padded to this.
_MAX_SIZE, _MAX_TENSOR_BYTES = (1 << 31) - 1, 1 << 40


class GemmLaunch(NamedTuple):
    path: Path
    kernel_name: str | None
    grid: tuple[int, int, int]
    block: int
    kernarg: bytes
    buffers: dict[str, np.ndarray]
    clears_output: bool  # The launcher zeroes `out` first, since the splits of K add to it.


class _Problem(NamedTuple):
    m: int
    n: int
    k: int
    split: int
    bias: bool
    out_bytes: int  # Of an element.


class _Plan(NamedTuple):
    sizes: dict[str, int]  # Of the tensors, in bytes.
    fields: list[str | int | float]  # A string is a tensor's address, or null if there is no such tensor.
    splits: tuple[int, int]  # Of K, along the grid's x and z.
    clears_output: bool


def _ceil(size: int, step: int) -> int:
    return -(-size // step)


def _fp4(problem: _Problem) -> _Plan:
    m, n, k, log2_split = problem[:4]
    rows, scales = _ceil(m, 32) * 32, _ceil(k, 256) * 8
    sizes = {"out": 2 * rows * n, "a": m * k // 2, "b": n * k // 2}
    sizes |= {"a_scale": _ceil(m, 256) * 256 * scales, "b_scale": _ceil(n, 256) * 256 * scales}
    fields: list[str | int | float] = ["out", "bias", "a", "b", 1.0, 0.0, 0, 0, n, 0, k, 0, k, 0, m, n, k]
    fields += ["a_scale", "b_scale", scales, 0, scales, 0, log2_split]
    splits = _ceil(k, _ceil(max(k >> log2_split, 1), 256) * 256)
    return _Plan(sizes, fields, (1, splits), log2_split > 0)


def _bf16(problem: _Problem) -> _Plan:
    m, n, k, split, bias, out_bytes = problem
    split, row = max(min(split, 16, k // 64), 1), n * out_bytes
    sizes = {"out": m * row, "a": 2 * m * k, "b": 2 * n * k}
    sizes |= ({"bias": 4 * n} if bias else {}) | ({"semaphore": 4096} if split > 1 else {})
    fields: list[str | int | float] = ["out", "c", "a", "b", 1.0, 0.0, row, 0, row, 0, 2 * k, 0, 2 * k, 0]
    fields += [m, n, k, split, int(out_bytes == 2), "bias", int(bias), "semaphore"]
    return _Plan(sizes, fields, (1, split), False)


def _eight_bit(problem: _Problem, a_scales: int, b_scales: int, *extra: int) -> _Plan:
    m, n, k, split = *problem[:3], max(problem.split, 1)
    sizes = {"out": 2 * m * n, "a": m * k, "b": n * k, "a_scale": 4 * a_scales, "b_scale": 4 * b_scales}
    sizes["bias"] = 4 * n
    return _Plan(sizes, [*sizes, m, n, k, k, k, 2 * n, split, *extra], (split, 1), split > 1)


def _int8(problem: _Problem) -> _Plan:
    return _eight_bit(problem, problem.m, problem.n)


def _fp8_blockscale(problem: _Problem) -> _Plan:
    m, n, k = problem.m, _ceil(problem.n, 128), _ceil(problem.k, 128)
    return _eight_bit(problem, m * k, n * k, m, n, k)


# By the name of the folder that holds the binaries.
FAMILIES: dict[str, Callable[[_Problem], _Plan]] = {
    "f4gemm": _fp4,
    "bf16gemm": _bf16,
    "i8gemm": _int8,
    "fp8gemm_blockscale": _fp8_blockscale,
}


def _zeros(size: int) -> np.ndarray:
    """Read-only zeros, which take no memory."""
    if size > _MAX_TENSOR_BYTES:
        raise ValueError(f"a tensor would have {size} bytes; the limit is {_MAX_TENSOR_BYTES}")
    return np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)


def _field(value: str | int | float, buffers: Mapping[str, np.ndarray]) -> bytes:
    if isinstance(value, str):
        value = buffers[value].ctypes.data if value in buffers else 0
    return struct.pack("<f" if isinstance(value, float) else "<Q", value).ljust(_FIELD_BYTES, b"\0")


def gemm_launch(
    checkout: str | Path,
    binary_path: str,
    m: int,
    n: int,
    k: int,
    *,
    split: int = 0,
    bias: bool = False,
    out_dtype: str = "bfloat16",
    kernel_name: str | None = None,
    tensors: Mapping[str, np.ndarray] | None = None,
) -> GemmLaunch:
    """The launch of `out = a @ b.T` by a binary of an AITER checkout, whose name gives its tile.

    `split` is AITER's `splitK`. `tensors` may give any of out, a, b, a_scale, b_scale, bias and semaphore, in
    the kernel's own layout. The others are read-only zeros, which is enough for an estimate.
    """
    path = Path(checkout, binary_path)
    tile = re.search(r"_([1-9]\d*)x([1-9]\d*)", path.stem)
    if path.parent.name not in FAMILIES or not tile:
        raise ValueError(f"{binary_path!r} is no GEMM of the families {', '.join(FAMILIES)}")
    for name, size, least in (("M", m, 1), ("N", n, 1), ("K", k, 1), ("split", split, 0)):
        if not least <= size <= _MAX_SIZE:
            raise ValueError(f"{name} is {size}; it should be from {least} to {_MAX_SIZE}")
    plan = FAMILIES[path.parent.name](_Problem(m, n, k, split, bias, 4 if "32" in out_dtype else 2))
    given = tensors or {}
    buffers = {name: given[name] if name in given else _zeros(size) for name, size in plan.sizes.items()}
    grid = _ceil(n, int(tile[2])) * plan.splits[0], _ceil(m, int(tile[1])), plan.splits[1]
    kernarg = b"".join(_field(value, buffers) for value in plan.fields)
    return GemmLaunch(path, kernel_name, grid, THREADS, kernarg, buffers, plan.clears_output)
