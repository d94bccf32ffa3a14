"""GLM-4.5 to GLM-4.7: GQA with RoPE on half of each head, and DeepSeek-V3's experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import dense_mlp, grouped_moe
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.weights import Weights


class Glm4Moe(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "num_experts_per_tok": 8,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
    }

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        bias, norm = config.flag("attention_bias"), RMSNorm if config.flag("use_qk_norm") else None
        return Attention(config, weights / "self_attn", bias=bias, qk_norm=norm, partial_rope=True)

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        is_dense = index < config.size("first_k_dense_replace", least=0)
        return dense_mlp(config, weights / "mlp") if is_dense else grouped_moe(config, weights / "mlp")
