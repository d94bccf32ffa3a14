"""gpt-oss: attention sinks, a window in every other layer, and clamped SwiGLU experts with biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention, head_width, layer_window
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import MoE, Router, expert_count
from terrazzo.models.rope import head_rope, rope_settings
from terrazzo.models.weights import Weights

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_SWIGLU_ALPHA = 1.702


class GptOss(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7,
    }

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        bias, window = config.flag("attention_bias"), layer_window(config, index, index % 2 == 0)
        rope = head_rope(rope_settings(config, unset=_YARN), head_width(config))
        return Attention(
            config, weights / "self_attn", bias=bias, output_bias=bias, rope=rope, window=window, sinks=True
        )

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        config.fix("swiglu_alpha", _SWIGLU_ALPHA)
        E, hidden, width = expert_count(config), config.size("hidden_size"), config.size("intermediate_size")
        limit = config.number("swiglu_limit")
        return MoE(
            Router(config, weights.linear("mlp.router", E, hidden, bias=True), renormalize=True),
            (weights / "mlp").experts(
                "experts", E, hidden, width, bias=True, activation="swiglu", limit=limit
            ),
        )
