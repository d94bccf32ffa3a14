"""The counted kernels: where each is in examples/, its float16 problem, and the float64 answer."""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import terrazzo as tz
from terrazzo.bench.examples import load_example
from terrazzo.bench.operands import Array

TOLERANCE = 2e-3  # four roundings to float16
GEMM_TILE = (128, 128, 64)
DEPTH, TOKENS, HEAD, COLUMNS = 1024, 512, 128, 4096


class Problem(NamedTuple):
    """One launch. Both contenders get the same grid, tiles and arrays. Triton needs sizes and strides."""

    grid: tuple[int, ...]
    ours: tuple[Any, ...]
    theirs: tuple[Any, ...]
    answers: Sequence[tuple[Array, Array]]  # each output, and what it should hold

    def error(self) -> float:
        """The worst output's relative L2 error."""
        errors = [
            np.linalg.norm(_wide(out) - answer) / np.linalg.norm(answer) for out, answer in self.answers
        ]
        return float(np.max(errors))


class Case(NamedTuple):
    name: str  # also that of Triton's kernel
    example: str
    kernel_name: str
    build: Callable[[np.random.Generator], Problem]

    def problem(self) -> Problem:
        """Fresh arrays, with the same values each time."""
        return self.build(np.random.default_rng(0))

    def kernel(self) -> Any:
        """The example's kernel, loaded afresh, so that nothing of it is compiled."""
        return load_example(self.example)[self.kernel_name]

    def peer(self) -> Any:
        return getattr(import_module("terrazzo.bench.counts.triton_kernels"), self.name)


CASES: dict[str, Case] = {}
_Build = Callable[[np.random.Generator], Problem]


def _case(example: str, kernel_name: str | None = None) -> Callable[[_Build], _Build]:
    def register(build: _Build) -> _Build:
        CASES[build.__name__] = Case(build.__name__, example, kernel_name or build.__name__, build)
        return build

    return register


def _normal(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape).astype(np.float16)


def _unwritten(*shape: int, dtype: type = np.float16) -> Array:
    return np.full(shape, np.nan, dtype)


def _wide(array: Array) -> Array:
    return array.astype(np.float64)


def _strides(*arrays: Array) -> list[int]:
    return [stride // array.itemsize for array in arrays for stride in array.strides]


def _softmax(scores: Array) -> Array:
    weights: Array = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _causal_scores(q: Array, k: Array) -> Array:
    return np.where(np.tri(TOKENS, dtype=bool), _wide(q) @ _wide(k).mT / math.sqrt(HEAD), -np.inf)


def _gemm(rng: np.random.Generator, grid: tuple[int, ...], dtype: type = np.float16) -> Problem:
    a, b = _normal(rng, 256, DEPTH), _normal(rng, DEPTH, 256)
    out: Array = np.zeros((256, 256), dtype)
    theirs = a, b, out, 256, 256, DEPTH, *_strides(a, b, out), *GEMM_TILE
    return Problem(grid, (a, b, out, *GEMM_TILE), theirs, [(out, _wide(a) @ _wide(b))])


@_case("03_matmul")
def matmul(rng: np.random.Generator) -> Problem:
    return _gemm(rng, (2, 2))


@_case("04_attention", "attend")
def attention(rng: np.random.Generator) -> Problem:
    (q, k, v), out, tile = _normal(rng, 3, 1, TOKENS, HEAD), _unwritten(1, TOKENS, HEAD), (HEAD, 128, 64)
    theirs = q, k, v, out, TOKENS, HEAD**-0.5, *_strides(q), *tile
    answer = _softmax(_causal_scores(q, k)) @ _wide(v)
    return Problem((TOKENS // 128, 1), (q, k, v, out, *tile), theirs, [(out, answer)])


@_case("02_softmax")
def softmax(rng: np.random.Generator) -> Problem:
    x, out = _normal(rng, 8, COLUMNS), _unwritten(8, COLUMNS)
    theirs = x, out, COLUMNS, COLUMNS, COLUMNS, COLUMNS
    return Problem((8,), (x, out, COLUMNS), theirs, [(out, _softmax(_wide(x)))])


def _normalized(x: Array) -> tuple[Array, Array, Array]:
    """Layer norm's normalised rows, their means and their reciprocal standard deviations."""
    means, rstds = _wide(x).mean(1), (_wide(x).var(1) + 1e-5) ** -0.5
    return (x - means[:, None]) * rstds[:, None], means, rstds


@_case("kernels/layer_norm")
def layer_norm(rng: np.random.Generator) -> Problem:
    x, (weight, bias), out = _normal(rng, 8, COLUMNS), _normal(rng, 2, COLUMNS), _unwritten(8, COLUMNS)
    statistics, (normal, means, rstds) = _unwritten(2, 8, dtype=np.float32), _normalized(x)
    tensors = x, weight, bias, out, *statistics
    answers = (out, normal * weight + bias), (statistics[0], means), (statistics[1], rstds)
    return Problem((8,), (*tensors, 1e-5, COLUMNS), (*tensors, COLUMNS, COLUMNS, 1e-5, COLUMNS), answers)


@_case("kernels/layer_norm")
def layer_norm_backward(rng: np.random.Generator) -> Problem:
    (x, dout), weight, dx = _normal(rng, 2, 32, COLUMNS), _normal(rng, COLUMNS), _unwritten(32, COLUMNS)
    shares, (normal, means, rstds) = _unwritten(2, 2, COLUMNS, dtype=np.float32), _normalized(x)
    tensors = x, weight, means.astype(np.float32), rstds.astype(np.float32), dout, dx, *shares
    dnormal = _wide(dout) * weight
    removed = normal * (dnormal * normal).mean(1, keepdims=True) + dnormal.mean(1, keepdims=True)
    sums = np.stack([dout * normal, dout]).reshape(2, 16, 2, COLUMNS).sum(1)
    answers = (dx, (dnormal - removed) * rstds[:, None]), (shares, sums)
    return Problem((2,), (*tensors, COLUMNS), (*tensors, COLUMNS, 32, COLUMNS, COLUMNS), answers)


def _flash(rng: np.random.Generator, inputs: str, outputs: str, *tile: int) -> Problem:
    """One kernel of flash attention. It reads the exact results of those before it, rounded."""
    q, k, v, dout = _wide(_normal(rng, 4, 1, TOKENS, HEAD))
    scores, scale = _causal_scores(q, k), HEAD**-0.5
    weights, lse = _softmax(scores), np.log2(np.exp(scores).sum(2))
    deltas = (weights @ v * dout).sum(2)
    dscores = weights * (dout @ v.mT - deltas[..., None]) * scale
    exact = {"q": q, "k": k, "v": v, "dout": dout, "out": weights @ v, "lse": lse, "deltas": deltas}
    exact |= {"dq": dscores @ k, "dk": dscores.mT @ q, "dv": weights.mT @ dout}
    arrays = {name: each.astype(np.float16 if each.ndim == 3 else np.float32) for name, each in exact.items()}
    for name in outputs.split():
        arrays[name].fill(np.nan)
    tensors = [arrays[name] for name in f"{inputs} {outputs}".split()]
    theirs = *tensors, scale, TOKENS, TOKENS * HEAD, HEAD, HEAD, *tile
    answers = [(arrays[name], exact[name]) for name in outputs.split()]
    return Problem((TOKENS // max(tile), 1), (*tensors, scale, HEAD, *tile), theirs, answers)


@_case("kernels/flash_attention")
def flash_attention(rng: np.random.Generator) -> Problem:
    return _flash(rng, "q k v", "out lse", 128, 64)


@_case("kernels/flash_attention")
def flash_attention_dq(rng: np.random.Generator) -> Problem:
    return _flash(rng, "q k v out dout lse", "deltas dq", 128, 32)


@_case("kernels/flash_attention")
def flash_attention_dkdv(rng: np.random.Generator) -> Problem:
    return _flash(rng, "q k v dout lse deltas", "dk dv", 32, 128)


@_case("kernels/persistent_gemm")
def persistent_gemm(rng: np.random.Generator) -> Problem:
    return _gemm(rng, (2,))


@_case("kernels/w4a16_gemm")
def w4a16_gemm(rng: np.random.Generator) -> Problem:
    a, codes, out = _normal(rng, 64, DEPTH), rng.integers(0, 16, (DEPTH, 256), np.int32), _unwritten(64, 256)
    scales = _normal(rng, DEPTH // 128, 256)
    zeros = rng.integers(0, 16, scales.shape).astype(np.float16)
    tensors, tile = (a, sum(codes[at::8] << 4 * at for at in range(8)), scales, zeros, out), (64, 128, 64)
    answer = a @ ((codes - _wide(zeros).repeat(128, 0)) * scales.repeat(128, 0))
    return Problem((1, 2), (*tensors, *tile), (*tensors, 64, 256, DEPTH, *tile), [(out, answer)])


@_case("kernels/cross_entropy")
def cross_entropy(rng: np.random.Generator) -> Problem:
    logits, labels = _normal(rng, 4, 32_000), rng.integers(0, 32_000, 4)
    losses, weights = _unwritten(4, dtype=np.float32), _softmax(_wide(logits))
    tensors, is_label = (logits, labels, losses), np.arange(32_000) == labels[:, None]
    answers = (losses, -np.log(weights[is_label])), (logits, weights - is_label)
    return Problem((4,), (*tensors, COLUMNS), (*tensors, 32_000, 32_000, COLUMNS), answers)


@_case("kernels/split_k_gemm")
def split_k_gemm(rng: np.random.Generator) -> Problem:
    return _gemm(rng, (2, 2, 2), np.float32)


@_case("kernels/grouped_gemm")
def grouped_gemm(rng: np.random.Generator) -> Problem:
    sizes = (128, 256, DEPTH), (200, 128, DEPTH // 2), (72, 128, DEPTH)
    memory = _normal(
        rng, len(sizes), 3, 256 * DEPTH
    )  # the emulator lets Triton's pointers reach only arguments
    groups = [
        (a[: m * k].reshape(m, k), b[: k * n].reshape(k, n), out[: m * n].reshape(m, n))
        for (a, b, out), (m, n, k) in zip(memory, sizes, strict=True)
    ]
    tables = [tz.Table(tensors) for tensors in zip(*groups, strict=True)]
    addresses = np.array([[tensor.ctypes.data for tensor in group] for group in groups])
    theirs = memory, addresses, np.array(sizes, np.int32), len(sizes), *GEMM_TILE
    return Problem((2,), (*tables, *GEMM_TILE), theirs, [(out, _wide(a) @ _wide(b)) for a, b, out in groups])


@_case("kernels/chunked_scan")
def chunked_scan(rng: np.random.Generator) -> Problem:
    gates, x = rng.uniform(0.9, 1, (4, COLUMNS)).astype(np.float16), _normal(rng, 4, COLUMNS)
    out, answer = _unwritten(4, COLUMNS), _wide(x)
    for step in range(1, COLUMNS):
        answer[:, step] += gates[:, step] * answer[:, step - 1]
    return Problem((4,), (gates, x, out, 1024), (gates, x, out, COLUMNS, COLUMNS, 1024), [(out, answer)])


@_case("kernels/dropout")
def dropout(rng: np.random.Generator) -> Problem:
    """Both contenders draw the same stream, so the mask is that of a run on the CPU."""
    x, out, kept = _normal(rng, 8192), _unwritten(8192), np.ones(8192, np.float32)
    CASES["dropout"].kernel()[8](kept, kept, 0.25, 7)
    answer = np.where(kept, _wide(x) / 0.75, 0)
    return Problem((8,), (x, out, 0.25, 7, 1024), (x, out, 8192, 0.25, 7, 1024), [(out, answer)])
