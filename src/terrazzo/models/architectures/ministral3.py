"""Ministral 3, whose queries grow with their position, as Llama 4's do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention, head_width
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import dense_mlp
from terrazzo.models.rope import head_rope, rope_settings
from terrazzo.models.weights import Weights

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        settings = rope_settings(config, unset=_YARN)
        rope = head_rope(settings, head_width(config))
        window = config.size("sliding_window") if "sliding_window" in config else None
        attention = Attention(config, weights / "self_attn", rope=rope, window=window)
        beta = settings.number("llama_4_scaling_beta", is_positive=False)
        attention.query_rope = replace(
            rope, temperature=(beta, settings.size("original_max_position_embeddings"))
        )
        attention.needs += (attention.query_rope,)
        return attention

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return dense_mlp(config, weights / "mlp")
