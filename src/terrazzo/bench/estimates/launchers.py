"""The grids and arguments with which AITER launches its GEMM, MoE and MLA binaries on gfx942 and gfx950."""

import mmap
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

THREADS = 256
_FIELD_BYTES = 16  # Every argument is padded to this.
_MAX_SIZE, _MAX_TENSOR_BYTES = (1 << 31) - 1, 1 << 40


class Launch(NamedTuple):
    path: Path
    kernel_name: str | None
    grid: tuple[int, int, int]
    block: int
    kernarg: bytes
    buffers: dict[str, np.ndarray]
    clears_output: bool  # The launcher zeroes `out` first, since the kernel adds to it.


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


def _launch(
    path: Path,
    grid: tuple[int, int, int],
    fields: Sequence[str | int | float],
    buffers: dict[str, np.ndarray],
    clears_output: bool = False,
) -> Launch:
    kernarg = b"".join(_field(value, buffers) for value in fields)
    return Launch(path, None, grid, THREADS, kernarg, buffers, clears_output)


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
) -> Launch:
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
    return _launch(path, grid, plan.fields, buffers, plan.clears_output)._replace(kernel_name=kernel_name)


def _sorted_by_expert(ids: np.ndarray, weights: np.ndarray, block_m: int) -> dict[str, np.ndarray]:
    """Each expert's (choice, token) pairs and weights, padded to whole blocks; and each block's expert."""
    (tokens, top_k), order = ids.shape, np.argsort(ids, axis=None, kind="stable")
    counts = np.bincount(ids.ravel())
    padding = -counts % block_m
    places = np.arange(ids.size) + (padding.cumsum() - padding).repeat(counts)
    slots = np.full(ids.size + padding.sum(), top_k << 24 | tokens, np.int32)
    slot_weights = np.zeros(len(slots), np.float32)
    slots[places], slot_weights[places] = order % top_k << 24 | order // top_k, weights.ravel()[order]
    experts = np.arange(len(counts), dtype=np.int32).repeat((counts + padding) // block_m)
    totals = np.array([len(slots), tokens], np.int32)
    return {"slots": slots, "slot_weights": slot_weights, "experts": experts, "totals": totals}


def moe_launch(
    path: Path, tensors: Mapping[str, np.ndarray], ids: np.ndarray, weights: np.ndarray, resident: int
) -> Launch:
    """The launch of a one-stage `fmoe` binary, which adds to `out`. Its name gives its tile.

    `tensors` are out, x, w1, w2, x_scale, w1_scale and w2_scale, in the kernel's own layout. A persistent
    binary gets `resident` workgroups.
    """
    block_m, block_n = map(int, re.findall(r"_(\d+)x(\d+)", path.stem)[0])
    buffers, (experts, dim, inner) = (
        {**tensors, **_sorted_by_expert(ids, weights, block_m)},
        tensors["w2"].shape,
    )
    tiles = _ceil(inner, block_n)
    persistent = resident // tiles * tiles if "_ps" in path.stem else 0
    fields: list[str | int | float] = ["out", "x", "w1", "totals", "w2", "x_scale", "w1_scale", "w2_scale"]
    fields += ["smooth", "slots", "slot_weights", "experts", dim, inner, len(ids), experts, dim, dim, inner]
    fields += [2 * dim, *(tensors[name].strides[0] for name in ("w1", "w2", "w1_scale", "w2_scale"))]
    fields += [4 * inner, ids.shape[1], persistent, tiles]
    grid = (persistent, 1, 1) if persistent else (tiles, len(buffers["experts"]), 1)
    return _launch(path, grid, fields, buffers, clears_output=True)


def mla_launch(path: Path, tensors: Mapping[str, np.ndarray], tile: int, splits: int, scale: float) -> Launch:
    """The launch of an `mla` or `mla_v4` binary whose workgroups take `tile` heads, on pages of one key.

    `tensors` are out, q, kv, pages, and each request's q_starts and k_starts; for FP8, q_scale and kv_scale;
    and for `mla_v4`, q_rope, kv_rope and sink. If the launch's buffers have `partial`, another kernel has to
    merge that by `lse`. A `tile` of 0 is for a persistent binary, which also takes work and work_starts.
    """
    (rows, heads, _), requests = tensors["q"].shape, len(tensors["q_starts"]) - 1
    tokens, is_final = rows // requests, splits == 1 and "subQ16" not in path.stem
    buffers = {**tensors, "last_lengths": np.ones(requests, np.int32)}
    for name, width in {"lse": 1, **({} if is_final else {"partial": 512})}.items():
        buffers[name] = np.empty((rows, splits, heads, width), np.float32)
    if tile:
        grid = _ceil(heads * tokens, tile), requests, splits
        buffers["schedule"] = np.arange(requests + 1, dtype=np.int32) * splits
    else:  # Workgroups find their lists of work through a table of pointers.
        grid, lists = (len(tensors["work_starts"]) - 1, 1, 1), (tensors["work_starts"], tensors["work"])
        buffers["schedule"] = np.array([each.ctypes.data for each in lists] + [0] * 8, np.uint64)
    # Some of the binaries in this folder take the heads where the others take the rows of queries.
    counts_heads = path.match("gfx950/*/*") and (heads == 8 if tile else heads * tokens >= 64)
    fields: list[str | int | float] = [
        "out" if is_final else "partial",
        "lse",
        "q",
        "kv",
        "k_starts",
        "pages",
    ]
    fields += ["last_lengths", scale, heads if counts_heads else heads * tokens, splits if tile else 1]
    if "q_rope" in tensors:
        fields += [0, 0, 0, "q_starts", "schedule", int(is_final), "q_rope", "kv_rope", "sink", 0, 0]
    else:
        fields += [tokens * tensors["q"].strides[0], tensors["kv"].strides[0], 0, "q_starts", "schedule"]
        fields += [0 if tile else "out", "q_scale", "kv_scale", int(is_final or not tile), 0, 0, 1, 0]
    return _launch(path, grid, fields, buffers)
