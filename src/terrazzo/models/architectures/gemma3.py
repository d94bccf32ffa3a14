"""Gemma 3's text model: local layers between global ones, and a norm on both sides of each block."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention, head_width, layer_window
from terrazzo.models.layers.decoder import Decoder, FeedForward, Layer, Mixer
from terrazzo.models.layers.mlp import GatedMLP
from terrazzo.models.layers.norm import ZeroCenteredRMSNorm
from terrazzo.models.rope import Rope, head_rope, rope_settings
from terrazzo.models.weights import Weights


class Gemma3(Decoder):
    # The configs of the multimodal checkpoints leave most sizes to these.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    }
    norm_type = ZeroCenteredRMSNorm

    def __init__(self, config: Config, weights: Weights) -> None:
        # transformers skips a cap on Gemma 3's scores, and vLLM applies it. No published config has one.
        config.refuse("use_bidirectional_attention", "attn_logit_softcapping")
        super().__init__(config, weights)
        self.max_length = config.size("max_position_embeddings")  # which has the scaling in it already
        self.embedding_gain = config.size("hidden_size") ** 0.5
        if "final_logit_softcapping" in config:
            self.logits_softcap = config.number("final_logit_softcapping")

    def layer(self, config: Config, weights: Weights, index: int) -> Layer:
        return Layer(
            self.norm(config, weights / "input_layernorm"),
            self.mixer(config, weights, index),
            self.norm(config, weights / "pre_feedforward_layernorm"),
            self.feed_forward(config, weights, index),
            after_mixer=self.norm(config, weights / "post_attention_layernorm"),
            after_feed_forward=self.norm(config, weights / "post_feedforward_layernorm"),
        )

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        window = layer_window(config, index, (index + 1) % config.size("sliding_window_pattern", 6) > 0)
        bias = config.flag("attention_bias")
        return Attention(
            config,
            weights / "self_attn",
            bias=bias,
            output_bias=bias,
            qk_norm=ZeroCenteredRMSNorm,
            rope=_rope(config, is_local=window is not None),
            window=window,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
        )

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        config.choice("hidden_activation", ["gelu_pytorch_tanh", "gelu_new"], "gelu_pytorch_tanh")
        sizes = config.size("hidden_size"), config.size("intermediate_size")
        return GatedMLP(weights / "mlp", *sizes, activation="gelu_tanh")


def _rope(config: Config, *, is_local: bool) -> Rope:
    """In older configs, `rope_theta` and `rope_scaling` are those of the global layers alone."""
    own = config.section("rope_parameters").section("sliding_attention" if is_local else "full_attention")
    scaling = {} if is_local else config.section("rope_scaling").settings
    theta = config.number("rope_local_base_freq", 1e4) if is_local else config.number("rope_theta", 1e6)
    keys = {"rope_scaling": None, "rope_parameters": {"rope_theta": theta, **own.settings, **scaling}}
    return head_rope(rope_settings(Config({**config.settings, **keys}, config.source)), head_width(config))
