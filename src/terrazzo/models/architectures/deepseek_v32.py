"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, but a token attends only to the keys that an indexer picks."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.models.architectures.deepseek_v3 import DeepseekV3
from terrazzo.models.config import Config
from terrazzo.models.layers.decoder import Mixer
from terrazzo.models.layers.indexer import Indexer, SharedIndexer
from terrazzo.models.layers.latent_attention import LatentAttention
from terrazzo.models.weights import Weights

_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")
_PATTERN = {"F": "full", "S": "shared"}


class DeepseekV32(DeepseekV3):
    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV3.defaults,
        "max_position_embeddings": 163840,
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "indexer_rope_interleave": False,
    }

    def __init__(self, config: Config, weights: Weights) -> None:
        layers = config.size("num_hidden_layers")
        config.per_layer("layer_types", _LAYER_TYPES, ["indexed_attention"] * layers)
        for key in ("rope_interleave", "indexer_rope_interleave"):  # transformers has only the default
            config.fix(key, self.defaults[key])
        super().__init__(config, weights)

    def is_dense(self, config: Config, index: int) -> bool:
        if "mlp_layer_types" in config:
            return config.per_layer("mlp_layer_types", ["dense", "sparse"], [])[index] == "dense"
        return super().is_dense(config, index)

    def indexer(self, config: Config, weights: Weights, index: int) -> Indexer | SharedIndexer:
        return Indexer(config, weights, interleaved=self.defaults["indexer_rope_interleave"])

    def mixer(self, config: Config, weights: Weights, index: int) -> Mixer:
        indexer = self.indexer(config, weights / "self_attn" / "indexer", index)
        return LatentAttention(config, weights / "self_attn", indexer=indexer)


class Glm5(DeepseekV32):
    """A layer may have no indexer of its own, and attend to the keys that the last one picked."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV32.defaults,
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    }
    # A config may make layers share that were trained with indexers of their own.
    unused = (r"\.self_attn\.indexer\.",)
    _leader: Indexer

    def indexer(self, config: Config, weights: Weights, index: int) -> Indexer | SharedIndexer:
        if _indexer_types(config)[index] == "shared":
            config.check(index > 0, "indexer_types", "give the first layer an indexer of its own")
            return SharedIndexer(self._leader)
        self._leader = Indexer(config, weights, interleaved=True)
        return self._leader


def _indexer_types(config: Config) -> list[str]:
    """Whether each layer's indexer is "full" or "shared", from any of the three ways to say it."""
    if "indexer_types" in config or "index_topk_pattern" not in config:
        period = max(config.size("index_topk_freq", 1, least=0), 1)
        offset, layers = config.size("index_skip_topk_offset", 2, least=0), config.size("num_hidden_layers")
        periodic = ["shared" if max(index - offset + 1, 0) % period else "full" for index in range(layers)]
        return config.per_layer("indexer_types", _PATTERN.values(), periodic)
    if isinstance(pattern := config.settings["index_topk_pattern"], str):
        spelled = [_PATTERN.get(letter, letter) for letter in pattern]
        config = Config({**config.settings, "index_topk_pattern": spelled}, config.source)
    return config.per_layer("index_topk_pattern", _PATTERN.values(), [])
