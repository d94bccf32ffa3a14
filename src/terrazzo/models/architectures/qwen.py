"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention, layer_window
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.mlp import dense_mlp, qwen_feed_forward
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.weights import Weights


class Qwen2(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def slides(self, index: int, max_window_layers: int) -> bool:
        return index >= max_window_layers

    def window(self, config: Config, index: int) -> int | None:
        is_on = config.flag("use_sliding_window") and "sliding_window" in config
        layers = config.size("max_window_layers", least=0) if is_on else 0
        window = layer_window(config, index, is_on and self.slides(index, layers))
        config.check(is_on or window is None, "use_sliding_window", "be true, as layer_types has a window")
        return window

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        return Attention(config, weights / "self_attn", bias=True, window=self.window(config, index))

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return dense_mlp(config, weights / "mlp")


class Qwen2Moe(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "num_experts_per_tok": 4}

    def slides(self, index: int, max_window_layers: int) -> bool:
        return index % 2 == 0 and index < max_window_layers

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        bias = config.flag("qkv_bias", True)
        return Attention(config, weights / "self_attn", bias=bias, window=self.window(config, index))

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return qwen_feed_forward(config, weights / "mlp", index, shared=True)


class Qwen3(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        bias, window = config.flag("attention_bias"), self.window(config, index)
        return Attention(
            config, weights / "self_attn", bias=bias, output_bias=bias, qk_norm=RMSNorm, window=window
        )


class Qwen3Moe(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "num_experts_per_tok": 8}

    def window(self, config: Config, index: int) -> int | None:
        is_on = config.flag("use_sliding_window") and "sliding_window" in config
        return config.size("sliding_window") if is_on else None

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return qwen_feed_forward(config, weights / "mlp", index, shared=False)
