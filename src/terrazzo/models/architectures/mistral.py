"""Mistral, Ministral and Mixtral."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention, layer_window
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import dense_mlp, plain_moe
from terrazzo.models.weights import Weights


class Mistral(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        window = layer_window(config, index, "sliding_window" in config)
        return Attention(config, weights / "self_attn", window=window)

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return dense_mlp(config, weights / "mlp")


class Mixtral(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    renames: ClassVar[Mapping[str, str]] = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    }

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        window = config.size("sliding_window") if "sliding_window" in config else None
        return Attention(config, weights / "self_attn", window=window)

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return plain_moe(config, weights / "mlp", "gate", config.size("intermediate_size"), renormalize=True)
