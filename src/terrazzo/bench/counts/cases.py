"""The counted kernels: where each is in examples/, its float16 problem, and the float64 answer."""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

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


@_case("03_matmul")
def matmul(rng: np.random.Generator) -> Problem:
    a, b, out = _normal(rng, 256, DEPTH), _normal(rng, DEPTH, 256), _unwritten(256, 256)
    theirs = a, b, out, 256, 256, DEPTH, *_strides(a, b, out), *GEMM_TILE
    return Problem((2, 2), (a, b, out, *GEMM_TILE), theirs, [(out, _wide(a) @ _wide(b))])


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
