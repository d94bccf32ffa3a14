"""What the schedules of the experts' layers are given."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.fused_moe.activations import Activation
from terrazzo.ops.fused_moe.sorting import Runs
from terrazzo.ops.gemm.operands import Matrix


class Layer(NamedTuple):
    weights: Matrix  # a stack
    bias: Any  # [experts, rows], or None

    @tz.function
    def biased(self, products: Any, expert: Any, rows: Any) -> Any:
        return products if self.bias is None else products + self.bias[expert, rows]


class Routed(NamedTuple):
    """The tokens from `first_token` on, sorted."""

    runs: Runs
    weights: tz.Tensor  # [tokens, k]
    first_token: Any

    @tz.function
    def token_and_slot(self, place: Any) -> Any:
        """The token counts from `first_token`."""
        pair, slots = self.runs.pairs.unchecked()[place].to(tz.uint32), self.weights.shape[1].to(tz.uint32)
        return [each.to(tz.int64) for each in divmod(pair, slots)]

    @tz.function
    def weight(self, place: Any) -> Any:
        return self.weights.unchecked()[*self.token_and_slot(place)].to(tz.float32)


class Variant(NamedTuple):
    """The options that are compiled in."""

    activation: Activation
    # Whether the router's weights multiply the first layer's products, and not the second's results.
    weighs_first: bool
    # Whether the up rows start at a multiple of any tile's rows. Only GPUs ask.
    is_aligned: bool

    @tz.function
    def halves(self) -> int:
        return 2 if self.activation.is_gated else 1
