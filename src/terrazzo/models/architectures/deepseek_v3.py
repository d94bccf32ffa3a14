"""DeepSeek-V3 and R1, and Kimi-K2: latent attention, a few dense layers, and then grouped experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.config import Config
from terrazzo.models.layers.decoder import Decoder, FeedForward, Mixer
from terrazzo.models.layers.latent_attention import LatentAttention
from terrazzo.models.layers.mlp import dense_mlp, grouped_moe
from terrazzo.models.weights import Weights


class DeepseekV3(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    # transformers saves the layers of Kimi-K2.5 under this name.
    renames: ClassVar[Mapping[str, str]] = {r"^model\.blocks\.": "model.layers."}

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        return LatentAttention(config, weights / "self_attn", interleaved=config.flag("rope_interleave"))

    def is_dense(self, config: Config, index: int) -> bool:
        return index < config.size("first_k_dense_replace", least=0)

    def feed_forward(self, config: Config, weights: Weights, index: int) -> FeedForward:
        return (dense_mlp if self.is_dense(config, index) else grouped_moe)(config, weights / "mlp")
