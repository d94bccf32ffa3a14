"""MiniMax-M2: one norm across all heads of q and one across k's, partial RoPE, and a sigmoid router."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.architectures.mistral import Mixtral
from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention, head_width
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import expert_count, plain_moe
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.weights import Tensor, Weights, project, view


class _Attention(Attention):
    # The norms need every head, so under tensor parallelism each rank runs the whole block. Only the experts,
    # which hold nearly all of the weights, are divided.
    can_split = False

    def __init__(self, config: Config, weights: Weights) -> None:
        rotated = config.size("rotary_dim", head_width(config)) / head_width(config)
        super().__init__(config.with_defaults({"partial_rotary_factor": rotated}), weights, partial_rope=True)
        eps = config.number("rms_norm_eps")
        self.q_norm = RMSNorm(weights / "q_norm", self.qkv[0].out_features, eps)
        self.k_norm = RMSNorm(weights / "k_norm", self.qkv[1].out_features, eps)

    def heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = project(self.qkv, x)
        q, k, v = (view(each, x.shape[0], -1, self.width) for each in (self.q_norm(q), self.k_norm(k), v))
        return q, k, v, None


class MiniMaxM2(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 196_608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    renames = Mixtral.renames

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        config.refuse("sliding_window")
        config.choice("qk_norm_type", ["per_layer"], "per_layer")
        config.fix("use_qk_norm", True)
        return _Attention(config, weights / "self_attn")

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        config.refuse("shared_intermediate_size")
        config.fix("use_routing_bias", True)
        score = config.choice("scoring_func", ["sigmoid"], "sigmoid")
        bias = weights.tensor("mlp.e_score_correction_bias", expert_count(config))
        width = config.size("intermediate_size")
        return plain_moe(config, weights / "mlp", "gate", width, score=score, bias=bias, renormalize=True)
