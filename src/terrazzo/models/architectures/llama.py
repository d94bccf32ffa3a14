"""Llama, and the models that share its config, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import dense_mlp
from terrazzo.models.weights import Weights


class Llama(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        bias = config.flag("attention_bias")
        return Attention(config, weights / "self_attn", bias=bias, output_bias=bias)

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return dense_mlp(config, weights / "mlp", bias=config.flag("mlp_bias"))
