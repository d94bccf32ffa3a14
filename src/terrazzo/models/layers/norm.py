"""RMSNorm."""

from terrazzo.models.weights import Tensor, Weights
from terrazzo.ops.rowwise.norms import decoder_norm


class RMSNorm:
    """RMSNorm along the last axis, with the gains `weight` of `weights`."""

    offset = 0.0

    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = weights.tensor("weight", width), eps

    def __call__(self, x: Tensor) -> Tensor:
        return decoder_norm(x, self.weight, self.eps, self.offset)

    def after_adding(self, x: Tensor, residual: Tensor, gain: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the norm of `x * gain + residual`, and that sum."""
        pair: tuple[Tensor, Tensor] = decoder_norm(x, self.weight, self.eps, self.offset, residual, gain)
        return pair


class ZeroCenteredRMSNorm(RMSNorm):
    """RMSNorm whose gains are `1 + weight`, as in Gemma and Qwen3-Next."""

    offset = 1.0
