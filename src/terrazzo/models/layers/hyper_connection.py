"""Hyper-connections, which replace the residual sum: a token has several streams, and blocks mix them."""

from terrazzo.formats.dtypes import float32
from terrazzo.models.config import Config
from terrazzo.models.weights import Linear, Tensor, Weights, view
from terrazzo.ops.rowwise.hyper_connections import MAX_ITERATIONS, MAX_STREAMS, collapse_streams


class HyperConnection:
    """How one block reads the streams, through the RMSNorm of `norm`, and how they mix after it.

    With `is_head`, the block is the LM head, which only reads.
    """

    def __init__(self, config: Config, weights: Weights, norm: Weights, *, is_head: bool = False) -> None:
        n, hidden, iterations = (config.size(key) for key in ("hc_mult", "hidden_size", "hc_sinkhorn_iters"))
        config.limit("hc_mult", MAX_STREAMS)
        config.limit("hc_sinkhorn_iters", MAX_ITERATIONS)
        prefix, count, kinds = ("hc_", n, 1) if is_head else ("", (2 + n) * n, 3)
        self.projection = Linear(weights.tensor(f"{prefix}fn", count, n * hidden))
        self.scale, self.base = (
            weights.tensor(f"{prefix}scale", kinds),
            weights.tensor(f"{prefix}base", count),
        )
        self.gains, self.iterations = norm.tensor("weight", hidden), None if is_head else iterations
        self.eps, self.norm_eps = config.number("hc_eps"), config.number("rms_norm_eps")

    def __call__(self, streams: Tensor) -> Tensor:
        """Return the block's input, and except for the head the `mixing` that `expand_streams` takes."""
        projected = self.projection(view(streams, streams.shape[0], -1), float32)
        return collapse_streams(
            streams,
            projected,
            self.scale,
            self.base,
            self.gains,
            iterations=self.iterations,
            eps=self.eps,
            norm_eps=self.norm_eps,
        )
