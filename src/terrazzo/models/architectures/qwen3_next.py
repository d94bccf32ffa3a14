"""Qwen3-Next and Qwen3.5: layers of Gated DeltaNet, with gated attention in every few.

Qwen3.5's M-RoPE gives a text token one position on all three axes, so here it is plain RoPE.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.architectures.qwen import Qwen2
from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention
from terrazzo.models.layers.decoder import FeedForward, Mixer
from terrazzo.models.layers.gated_delta import GatedDeltaNet, InterleavedDeltaNet, SplitDeltaNet
from terrazzo.models.layers.mlp import qwen_feed_forward
from terrazzo.models.layers.norm import ZeroCenteredRMSNorm
from terrazzo.models.weights import Weights

_LINEAR, _FULL = "linear_attention", "full_attention"
_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


class Qwen35(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**_DEFAULTS, "num_key_value_heads": 4}
    norm_type = ZeroCenteredRMSNorm
    delta_net: type[GatedDeltaNet] = SplitDeltaNet

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        interval = config.size("full_attention_interval", 4)
        kind = _LINEAR if (index + 1) % interval else _FULL
        if "layer_types" in config:
            kind = config.per_layer("layer_types", [_LINEAR, _FULL], [])[index]
        if kind == _LINEAR:
            return self.delta_net(config, weights / "linear_attn")
        bias = config.flag("attention_bias")
        return Attention(
            config,
            weights / "self_attn",
            bias=bias,
            output_bias=bias,
            qk_norm=ZeroCenteredRMSNorm,
            partial_rope=True,
            gated=True,
        )


class Qwen35Moe(Qwen35):
    defaults: ClassVar[Mapping[str, Any]] = {**_DEFAULTS, "num_experts_per_tok": 8}

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        # Configs carry these keys over from Qwen3-Next, but transformers does not read them.
        fixed = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
        config = Config({**config.settings, **fixed}, config.source)
        return qwen_feed_forward(config, weights / "mlp", index, shared=True)


class Qwen3Next(Qwen35):
    defaults: ClassVar[Mapping[str, Any]] = {**_DEFAULTS, "num_experts_per_tok": 10, "norm_topk_prob": True}
    delta_net = InterleavedDeltaNet

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return qwen_feed_forward(config, weights / "mlp", index, shared=True)
