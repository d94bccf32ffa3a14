"""RMSNorm."""

from terrazzo.models.weights import Tensor, Weights
from terrazzo.ops.rowwise.norms import rms_norm


class RMSNorm:
    """RMSNorm along the last axis, with the gains `weight` of `weights`."""

    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = weights.tensor("weight", width), eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""
        pair: tuple[Tensor, Tensor] = rms_norm(x, self.weight, eps=self.eps, residual=residual)
        return pair
