"""A whole causal language model as a sequence of operator calls, with no PyTorch arithmetic between them."""

import sys
from typing import Any, NamedTuple

import torch

from terrazzo.integrations.torch.stored import Recordable
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.layers import FloatEmbedding
from terrazzo.integrations.transformers.running.attention import GroupedQueryAttention, LatentAttention
from terrazzo.integrations.transformers.running.fast_path import ATTENTION, FLOATS, is_off, original_class
from terrazzo.integrations.transformers.running.layerwise import is_gated_mlp, is_known_router, route
from terrazzo.integrations.transformers.running.step import (
    Step,
    checked_linear,
    checked_norm,
    checked_stock,
    normalize,
    project,
    project_each,
    require,
)
from terrazzo.integrations.transformers.stock import activation_name, is_hooked
from terrazzo.ops import gather_scale, moe_route, scatter_add, silu_mul


class Family(NamedTuple):
    """An architecture: the prefix of its class names, its attention, and whether it has Granite's gains."""

    prefix: str
    attention: type[GroupedQueryAttention | LatentAttention] = GroupedQueryAttention
    has_multipliers: bool = False


# The tests hold each of these to transformers' own code.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "mixtral": Family("Mixtral"),
    "qwen2": Family("Qwen2"),
    "qwen2_moe": Family("Qwen2Moe"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "granite": Family("Granite", has_multipliers=True),
    "granitemoe": Family("GraniteMoe", has_multipliers=True),
    "deepseek_v3": Family("DeepseekV3", LatentAttention),
}
RECORDED_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def family_of(model: Any) -> Family | None:
    family = FAMILIES.get(model.config.model_type)
    return family if family and original_class(model).__name__ == f"{family.prefix}ForCausalLM" else None


class DenseMLP:
    def __init__(self, mlp: Any) -> None:
        require(is_gated_mlp(mlp), f"an MLP is a {type(mlp).__name__}")
        require(activation_name(mlp.act_fn) == "silu", f"the activation is {type(mlp.act_fn).__name__}")
        *self.gate_and_up, self.down = map(checked_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))

    def __call__(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        return project(self.down, silu_mul(*project_each(self.gate_and_up, x)))


class SparseMoE:
    """A mixture-of-experts block, with DeepSeek's shared experts and Qwen2's gate on them."""

    def __init__(self, block: Any, prefix: str) -> None:
        checked_stock(block, f"{prefix}SparseMoeBlock", f"{prefix}MoE")
        self.router, self.experts = block.router if hasattr(block, "router") else block.gate, block.experts
        require(is_known_router(self.router), f"a router is a {type(self.router).__name__}")
        is_known = type(self.experts) is Experts or isinstance(self.experts, Recordable)
        require(is_known, f"the experts are a {type(self.experts).__name__}")
        shared = getattr(block, "shared_experts", getattr(block, "shared_expert", None))
        self.shared = None if shared is None else DenseMLP(shared)
        gate = getattr(block, "shared_expert_gate", None)
        self.shared_gate = None if gate is None else checked_linear(gate)

    def __call__(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        _, weights, ids = route(self.router, x)
        result: torch.Tensor = self.experts.forward(x, ids, weights)
        if self.shared is not None:
            shared = self.shared(x, step)
            if self.shared_gate is not None:
                gates, _ = moe_route(project(self.shared_gate, x), 1, score="sigmoid")
                shared = gather_scale(shared, step.rows, gates.view(-1))
            scatter_add(result, shared, step.rows)
        return result


class _Layer:
    def __init__(self, layer: Any, index: int, family: Family, dtype: torch.dtype) -> None:
        checked_stock(layer, f"{family.prefix}DecoderLayer")
        self.attention = family.attention(checked_stock(layer.self_attn, f"{family.prefix}Attention"), dtype)
        require(layer.self_attn.layer_idx == index, "the layers have been reordered")
        require(layer.self_attn.is_causal, "attention is not causal")
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        self.feedforward = SparseMoE(block, family.prefix) if hasattr(block, "experts") else DenseMLP(block)
        self.norms = [
            checked_norm(each, dtype) for each in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self.gain = float(layer.residual_multiplier) if family.has_multipliers else 1.0


def _check_settings(model: Any) -> None:
    config = model.config
    require(config._attn_implementation == ATTENTION, f"attention is {config._attn_implementation!r}")
    require(all(is_off(getattr(config, name, None)) for name in RECORDED_OUTPUTS), "outputs are recorded")
    require(getattr(config, "is_causal", True), "attention is not causal")
    kinds = set(getattr(config, "layer_types", None) or ())
    has_window = getattr(config, "sliding_window", None) or kinds - {"full_attention"}
    require(not has_window, "attention has a sliding window")
    for name, function in vars(sys.modules[type(model).__module__]).items():
        if name.startswith(("apply_rotary_pos_emb", "rotate_half")):
            require(getattr(function, "__module__", "") == type(model).__module__, f"{name} has been patched")
    for name, module in model.named_modules():
        require(not module.training, "it is in training mode")
        require(module is model or not is_hooked(module), f"{name} has a hook")


class Decoder:
    """A model's forward pass as operator calls. Raises Unsupported if it would differ from the model's."""

    def __init__(self, model: Any) -> None:
        family = FAMILIES[model.config.model_type]
        _check_settings(checked_stock(model, f"{family.prefix}ForCausalLM"))
        body = checked_stock(model.model, f"{family.prefix}Model")
        self.embedding = body.embed_tokens
        if not isinstance(table := self.embedding, Recordable):
            is_plain = type(table) is FloatEmbedding and table.max_norm is None
            require(is_plain and table.scale == 1, f"the embedding is a {type(table).__name__}")
        self.dtype = self.embedding.activation_type.dtype
        require(
            self.dtype in FLOATS and self.embedding.activation_type.is_cpu, "it is not in floats on the CPU"
        )
        layers = list(body.layers)[: model.config.num_hidden_layers]
        self.layers = [_Layer(each, index, family, self.dtype) for index, each in enumerate(layers)]
        self.norm, self.head = checked_norm(body.norm, self.dtype), checked_linear(model.lm_head)
        self.rotary = checked_stock(body.rotary_emb, f"{family.prefix}RotaryEmbedding")
        shapes = {(each.attention.cache_shape, each.attention.rotated_width) for each in self.layers}
        require(len(shapes) == 1, "the layers' heads differ")
        self.attention = self.layers[0].attention
        require(self.attention.rotated_width == 2 * len(self.rotary.inv_freq), "RoPE covers part of a head")
        self.embedding_gain = float(body.embedding_multiplier) if family.has_multipliers else 1.0
        self.logits_divisor = model.config.logits_scaling if family.has_multipliers else 1

    def new_step(self, sequences: int, tokens: int) -> Step:
        return Step(sequences, tokens, {self.embedding_gain, *(each.gain for each in self.layers)})

    def angles(self, positions: torch.Tensor) -> list[torch.Tensor]:
        """Return RoPE's cosines and sines, [B * T, pairs], for positions [B, T], from the model's module."""
        tables = self.rotary.forward(torch.empty(0, dtype=torch.float32), positions)
        return [each.flatten(0, 1)[:, : each.shape[-1] // 2] for each in tables]

    def hidden_states(self, step: Step, cache: torch.Tensor, kept: int = 0) -> torch.Tensor:
        """Run the layers, and return the hidden states of the last `kept` tokens, or of all if it is 0."""
        if isinstance(self.embedding, Recordable):
            residual = step.scaled(self.embedding.forward(step.tokens), self.embedding_gain)
        else:
            gains = step.factors[self.embedding_gain]
            residual = gather_scale(self.embedding.weight, step.tokens, gains, out_dtype=self.dtype)
        x: torch.Tensor = normalize(self.layers[0].norms[0], residual)
        following = [*(each.norms[0] for each in self.layers[1:]), self.norm]
        for layer, own_cache, next_norm in zip(self.layers, cache, following, strict=True):
            update = step.scaled(layer.attention(x, step, own_cache), layer.gain)
            if layer is self.layers[-1] and 0 < kept < step.shape[1]:  # nothing more reads the other tokens
                update, residual = (step.last(each, kept) for each in (update, residual))
                step = self.new_step(step.shape[0], kept)
            x, residual = normalize(layer.norms[1], update, residual)
            update = step.scaled(layer.feedforward(x, step), layer.gain)
            x, residual = normalize(next_norm, update, residual)
        return x.view(*step.shape, -1)

    def unscaled_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return project(self.head, hidden_states)
