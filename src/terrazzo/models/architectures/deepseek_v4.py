"""DeepSeek-V4: hyper-connections around compressed attention, and experts that some layers pick by token."""

from collections.abc import Mapping
from typing import Any, ClassVar

from terrazzo.formats.dtypes import float32
from terrazzo.models.batch import Batch
from terrazzo.models.config import Config
from terrazzo.models.layers.compressed_attention import CompressedAttention
from terrazzo.models.layers.hyper_connection import HyperConnection
from terrazzo.models.layers.mlp import GatedMLP, Router, check_silu, expert_count
from terrazzo.models.model import Model
from terrazzo.models.rope import Rope, head_rope, rope_settings
from terrazzo.models.weights import Tensor, Weights, view
from terrazzo.ops.fused_moe.operator import hash_route
from terrazzo.ops.rowwise.hyper_connections import expand_streams, start_streams
from terrazzo.ops.rowwise.pointwise import multiply_add
from terrazzo.ops.rowwise.tokens import gather_scale

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}


class Mixture:
    """Routed experts and a shared one. With `is_hashed`, a table gives the experts of each token id."""

    def __init__(self, config: Config, weights: Weights, *, is_hashed: bool) -> None:
        hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
        E, limit = expert_count(config), config.number("swiglu_limit")
        score = config.choice("scoring_func", ["sqrtsoftplus", "sigmoid"])
        self.scoring: dict[str, Any] = {"score": score, "scale": config.number("routed_scaling_factor")}
        bias = None if is_hashed else weights.tensor("gate.e_score_correction_bias", E)
        gate = weights.linear("gate", E, hidden)
        self.router = Router(config, gate, bias=bias, renormalize=True, **self.scoring)
        shape = config.size("vocab_size"), self.router.k
        self.table = weights.tensor("gate.tid2eid", *shape) if is_hashed else None
        self.experts = weights.experts("experts", E, hidden, width, limit=limit)
        self.shared = GatedMLP(
            weights / "shared_experts", hidden, width, bias=config.flag("mlp_bias"), limit=limit
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.table is None:
            routing = self.router(x)
        else:
            routing = hash_route(self.router.layer(x, float32), self.table, batch.tokens, **self.scoring)
        return multiply_add(self.shared(x), addend=self.experts(x, *routing))


class DeepseekV4(Model):
    defaults: ClassVar[Mapping[str, Any]] = {
        "compress_rope_theta": 160_000,
        "hc_eps": 1e-6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "head_dim": 512,
        "hidden_size": 4096,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 512,
        "max_position_embeddings": 1 << 20,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_attention_heads": 64,
        "num_experts_per_tok": 6,
        "num_hidden_layers": 43,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "q_lora_rank": 1024,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": 128,
        "swiglu_limit": 10,
        "vocab_size": 129_280,
    }
    # From DeepSeek's own names, which transformers also writes for the most part.
    renames: ClassVar[Mapping[str, str]] = {
        r"^(model\.)?embed\.": "model.embed_tokens.",
        r"^head\.": "lm_head.",
        r"^(layers\.|norm\.|hc_head|embed_tokens\.)": r"model.\1",
        r"\.hc_head_": ".hc_head.hc_",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn\.indexer\.(compressor\.)?": ".attn.compressor.indexer.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
        r"(attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
        r"\.ape$": ".position_bias",
        r"\.attn_sink$": ".sinks",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        _refuse_other_designs(config)
        body, shape = weights / "model", (self.vocab_size, config.size("hidden_size"))
        self.embedding, self.streams = body.embedding("embed_tokens", *shape), config.size("hc_mult")
        self.blocks: list[tuple[HyperConnection, CompressedAttention | Mixture]] = []
        needs = []
        for index, (kind, is_hashed) in enumerate(_layer_types(config)):
            layer, rope = body / "layers" / index, _rope(config, "main" if kind == SLIDING else "compress")
            attention = CompressedAttention(
                config, layer / "self_attn", rope, _ratio(config, kind), is_sparse=kind == SPARSE
            )
            mixture = Mixture(config, layer / "mlp", is_hashed=is_hashed)
            self.blocks += [
                (HyperConnection(config, layer / "attn_hc", layer / "input_layernorm"), attention),
                (HyperConnection(config, layer / "ffn_hc", layer / "post_attention_layernorm"), mixture),
            ]
            needs.append(attention.needs)
        self.layer_needs = needs
        self.hyper_head = HyperConnection(config, body / "hc_head", body / "norm", is_head=True)
        tied_to = self.embedding if config.flag("tie_word_embeddings") else None
        self.head = weights.lm_head("lm_head", *shape, tied_to=tied_to)

    def __call__(self, batch: Batch) -> Tensor:
        streams = start_streams(self.embedding(batch.tokens), self.streams)
        for connection, block in self.blocks:
            x, mixing = connection(streams)
            streams = expand_streams(block(x, batch), streams, mixing)
        if batch.outputs.shape != batch.tokens.shape:
            wanted = gather_scale(view(streams, streams.shape[0], -1), batch.outputs)
            streams = view(wanted, -1, *streams.shape[1:])
        return self.head(self.hyper_head(streams), float32)


def _refuse_other_designs(config: Config) -> None:
    check_silu(config)
    config.refuse("attention_bias")
    config.limit("num_key_value_heads", 1)
    config.limit("n_shared_experts", 1)
    config.fix("norm_topk_prob", True)


def _layer_types(config: Config) -> list[tuple[str, bool]]:
    """Each layer's kind of attention, and whether it routes by token id."""
    layers, hashed = config.size("num_hidden_layers"), config.size("num_hash_layers", 3, least=0)
    kinds = [SPARSE if index > 2 and index % 2 else HEAVY for index in range(layers)]
    if "compress_ratios" in config and "layer_types" not in config:
        ratios = config.integers("compress_ratios")[:layers]  # the rest are for MTP
        is_valid = len(ratios) == layers and set(ratios) <= set(_BY_RATIO)
        config.check(is_valid, "compress_ratios", f"list 0, 4 or 128 for each of {layers} layers")
        kinds = [_BY_RATIO[each] for each in ratios]
    mlps = ["hash_moe" if index < hashed else "moe" for index in range(layers)]
    mlps = config.per_layer("mlp_layer_types", ["hash_moe", "moe"], mlps)
    kinds = config.per_layer("layer_types", _BY_RATIO.values(), kinds)
    return [(kind, mlp == "hash_moe") for kind, mlp in zip(kinds, mlps, strict=True)]


def _ratio(config: Config, kind: str) -> int | None:
    if kind == SLIDING:
        return None
    older_key, usual = ("compress_rate_csa", 4) if kind == SPARSE else ("compress_rate_hca", 128)
    return config.size(older_key, config.section("compress_rates").size(kind, usual))


def _rope(config: Config, name: str) -> Rope:
    """The RoPE "main" or "compress". In the older keys, only the latter is stretched, and with no gain."""
    settings, D = rope_settings(config, name), config.size("head_dim")
    if name not in rope_settings(config):
        share = config.size("qk_rope_head_dim") / D if "qk_rope_head_dim" in config else 1 / 8
        own: dict[str, Any] = {"partial_rotary_factor": config.number("partial_rotary_factor", share)}
        if name == "main":
            own |= {"rope_type": "default", "rope_theta": config.number("rope_theta")}
        else:
            own["rope_theta"] = config.number("compress_rope_theta")
        settings = Config({"attention_factor": 1, **settings.settings, **own}, settings.source)
    return head_rope(settings, D, is_partial=True)
