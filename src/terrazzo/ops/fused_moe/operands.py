"""What the MoE's two GEMMs are given: the experts' layers, the routing, and the activation between them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.fused_moe.sorting import SortedPairs
from terrazzo.ops.gemm.operands import Indexer, Matrix
from terrazzo.ops.rowwise.activations import gelu_tanh

_Softcaps: TypeAlias = tuple[float, float] | Any  # None for the activations that take none
_Factors: TypeAlias = tuple[tz.Value, tz.Value]


@tz.function
def _silu(gate: tz.Value, up: tz.Value, softcaps: _Softcaps) -> _Factors:
    return gate * tz.sigmoid(gate), up


@tz.function
def _gelu(gate: tz.Value, up: tz.Value, softcaps: _Softcaps) -> _Factors:
    return gate * 0.5 * (1 + tz.erf(gate * math.sqrt(0.5))), up


@tz.function
def _gelu_tanh(gate: tz.Value, up: tz.Value, softcaps: _Softcaps) -> _Factors:
    return gelu_tanh(gate), up


@tz.function
def _relu2(gate: tz.Value, up: tz.Value, softcaps: _Softcaps) -> _Factors:
    return tz.where(gate < 0, 0.0, gate * gate), up


@tz.function
def _swiglu(gate: tz.Value, up: tz.Value, softcaps: _Softcaps) -> _Factors:
    return gate * tz.sigmoid(1.702 * gate), up + 1


@tz.function
def _situv2(gate: tz.Value, up: tz.Value, softcaps: _Softcaps) -> _Factors:
    capped_gate, capped_up = [cap * tz.tanh(x / cap) for x, cap in zip((gate, up), softcaps, strict=True)]
    return capped_gate * tz.sigmoid(gate), capped_up


# Each maps the gate and up projections, as float32 vectors or tiles, to the two factors of the result.
ACTIVATIONS = {
    "silu": _silu,
    "gelu": _gelu,
    "swiglu": _swiglu,
    "situv2": _situv2,
    "gelu_tanh": _gelu_tanh,
    "relu2": _relu2,
}


class Activation(NamedTuple):
    """An activation, with the clamp that `limit` puts on its inputs."""

    factors: Callable[[tz.Value, tz.Value, _Softcaps], _Factors]
    is_gated: bool
    limit: float | None
    softcaps: tuple[float, float] | None

    @tz.function
    def apply(self, halves: list[tz.Value]) -> tz.Value:
        """Activate `[gate, up]`, or `[gate]` if the activation is not gated."""
        gate, up = halves[0], halves[-1]
        if self.limit is not None:
            gate, up = tz.minimum(gate, self.limit), tz.clamp(up, -self.limit, self.limit)
        gate, up = self.factors(gate, up, self.softcaps)
        return gate * up if self.is_gated else gate


class Variant(NamedTuple):
    """The MoE's compile-time options."""

    activation: Activation
    # Whether the routing weights multiply the first GEMM's output, and not the second's.
    weighs_first: bool
    # Whether w1's up projection starts at a multiple of any `block_n`. Only GPUs ask.
    is_aligned: bool
    precision: str = "exact"

    @tz.function
    def halves(self) -> int:
        return 2 if self.activation.is_gated else 1


class Layer(NamedTuple):
    """One linear layer of every expert."""

    weights: Matrix  # [experts, N, K]
    bias: tz.Tensor | None  # [experts, N]

    @tz.function
    def add_bias(self, acc: tz.Value, expert: tz.Index, n: Indexer) -> tz.Value:
        return acc if self.bias is None else acc + self.bias[expert, n]


class Routing(NamedTuple):
    """The sorted routing of the chunk of tokens that starts at `first_token`."""

    sorted: SortedPairs
    weights: tz.Tensor  # [tokens, k]
    first_token: tz.Index

    @tz.function
    def token_and_slot(self, position: tz.Index) -> list[tz.Scalar]:
        """The token, counted from `first_token`, and the top-k slot at a sorted position."""
        pair, k = self.sorted.pairs.unchecked()[position].to(tz.uint32), self.weights.shape[1].to(tz.uint32)
        return [each.to(tz.int64) for each in divmod(pair, k)]

    @tz.function
    def weight(self, position: tz.Index) -> tz.Scalar:
        return self.weights.unchecked()[*self.token_and_slot(position)].to(tz.float32)
