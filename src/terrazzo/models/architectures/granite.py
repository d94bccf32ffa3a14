"""Granite and Granite MoE: Llama with four multipliers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.architectures.llama import Llama
from terrazzo.models.config import Config
from terrazzo.models.layers.attention import Attention
from terrazzo.models.layers.decoder import FeedForward, Mixer
from terrazzo.models.layers.mlp import plain_moe
from terrazzo.models.weights import Weights


class Granite(Llama):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.embedding_gain = config.number("embedding_multiplier", 1)
        self.branch_gain = config.number("residual_multiplier", 1)
        self.logits_gain = 1 / config.number("logits_scaling", 1)

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        bias, scale = config.flag("attention_bias"), config.number("attention_multiplier", 1)
        return Attention(config, weights / "self_attn", bias=bias, output_bias=bias, scale=scale)


class GraniteMoe(Granite):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Granite.defaults,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    renames: ClassVar[Mapping[str, str]] = {
        r"\.input_linear\.weight$": ".experts.gate_up_proj",
        r"\.output_linear\.weight$": ".experts.down_proj",
        r"\.router\.layer\.": ".router.",
    }

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        width = config.size("intermediate_size")
        return plain_moe(config, weights / "block_sparse_moe", "router", width, renormalize=True)
