"""A whole causal language model as a sequence of operator calls, with no PyTorch arithmetic between them."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import terrazzo as tz
from terrazzo.formats import get_scheme
from terrazzo.integrations.torch.parts import Parts, member, unpacked_parts
from terrazzo.integrations.torch.stored import Recordable
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.layers import FloatEmbedding, FloatLinear, QuantizedLinear
from terrazzo.integrations.transformers.running.fast_path import (
    ATTENTION,
    FLOATS,
    is_gated_mlp,
    is_known_router,
    is_off,
    is_rms_norm,
    original_class,
    route,
)
from terrazzo.integrations.transformers.stock import activation_name, is_hooked, is_unpatched
from terrazzo.ops import (
    QuantizedTensor,
    attention,
    batched_linear,
    gather_scale,
    moe_route,
    paged_mla,
    rms_norm,
    scatter_add,
    silu_mul,
)
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH
from terrazzo.ops.gemm.fused_qkv import fused_qkv
from terrazzo.ops.gemm.operator import linear_transposed
from terrazzo.ops.rowwise.rotary import rotate_and_append

Indices = np.ndarray[Any, np.dtype[np.int64]]

# The latent and rotated widths that `paged_mla` is built for. Small models fit `attention`.
_PUBLISHED_WIDTHS = 512, 64


class Step:
    """The inputs of one pass, in which B sequences each gain T tokens. Activations are [B * T, width].

    The inputs lie in tensors, so that one graph serves many steps. They are written through NumPy, which is
    quicker than torch and ignores inference mode.
    """

    def __init__(self, sequences: int, tokens: int, factors: Iterable[float]) -> None:
        self.shape, count = (sequences, tokens), sequences * tokens
        self.tokens = torch.zeros(count, dtype=torch.int64)
        # Cosines and sines, [P, pairs], and each token's row of them.
        self.angles: Any = None
        # The places that the cache has filled, without and with the new tokens; and how many are masked.
        self.past, self.lengths, self.padding = (
            torch.zeros(size, dtype=torch.int64) for size in (1, sequences, sequences)
        )
        self._arrays = [each.numpy() for each in (self.tokens, self.past, self.lengths, self.padding)]
        # These are made beforehand, since torch may compute nothing while a graph records.
        self.rows = torch.arange(count)
        self.factors = {each: torch.full((count,), each, dtype=torch.float32) for each in factors}
        self.latent: Any = None

    def write(self, tokens: Indices, past: int, padding: Indices | int) -> None:
        values = tokens.ravel(), past, past + self.shape[1], padding
        for array, value in zip(self._arrays, values, strict=True):
            array[:] = value

    def heads(self, x: torch.Tensor, width: int) -> torch.Tensor:
        return x.view(*self.shape, -1, width)

    def last(self, x: torch.Tensor, count: int) -> torch.Tensor:
        """Return the rows of x that belong to each sequence's last `count` tokens."""
        return x.view(*self.shape, -1)[:, -count:].flatten(0, 1).contiguous()

    def scaled(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        result: torch.Tensor = x if factor == 1 else gather_scale(x, self.rows, self.factors[factor])
        return result


class Unsupported(Exception):
    """The whole-model decoder cannot run this model or call; the message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _checked_stock(module: nn.Module, *names: str) -> Any:
    """Return the module, after requiring that its class is transformers' own and has one of `names`."""
    kind = original_class(module)
    is_stock = kind.__module__.startswith("transformers.models.") and is_unpatched(kind.forward)
    require(is_stock and kind.__name__ in names, f"{kind.__name__} is not transformers' own {names[0]}")
    return module


def _checked_linear(module: nn.Module) -> Any:
    is_known = type(module) in (QuantizedLinear, FloatLinear) or isinstance(module, Recordable)
    require(is_known, f"a linear layer is a {type(module).__name__}")
    return module


def _checked_norm(module: Any, dtype: torch.dtype) -> Any:
    require(is_rms_norm(module), f"a norm is a {type(module).__name__}")
    require(module.weight.dtype == dtype, f"a norm is in {module.weight.dtype}, and activations in {dtype}")
    return module


def project(layer: Any, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = layer.forward(x)
    return result


def project_each(layers: Sequence[Any], x: torch.Tensor) -> Sequence[torch.Tensor]:
    """Multiply x by several layers, which for one token is a single fused GEMV."""
    if len(x) > 1 or any(isinstance(each, Recordable) for each in layers):
        return [project(each, x) for each in layers]
    weights, biases = [each.weight for each in layers], [each.bias for each in layers]
    results: Sequence[torch.Tensor] = fused_qkv(x, weights, biases)
    return results


def normalize(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    return rms_norm(x, norm.weight, eps=norm.variance_epsilon, residual=residual)


# Attention


class GroupedQueryAttention:
    """One layer's GQA. Its KV cache is [B, heads, S, width], with the key heads before the value heads."""

    supports_prefill = True

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        layers = module.q_proj, module.k_proj, module.v_proj, module.o_proj
        *self.projections, self.output = map(_checked_linear, layers)
        self.norms = [
            _checked_norm(getattr(module, name), dtype)
            for name in ("q_norm", "k_norm")
            if hasattr(module, name)
        ]
        self.rotated_width = self.width = module.head_dim
        self.scale = module.scaling
        self.cache_shape = 2 * module.k_proj.out_features // self.width, self.width
        require(self.width <= MAX_WIDTH, f"heads are {self.width} wide")

    @staticmethod
    def keys_and_values(cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split a cache, with any leading axes, into the two views that transformers holds."""
        return cache.chunk(2, -3)

    def prepare(self, step: Step, capacity: int) -> None:
        """Do nothing: unlike latent attention, GQA needs no page table."""

    def __call__(self, x: torch.Tensor, step: Step, cache: torch.Tensor) -> torch.Tensor:
        q, k, v = (step.heads(each, self.width) for each in project_each(self.projections, x))
        if self.norms:
            q, k = map(normalize, self.norms, (q, k))
        keys, values = cache.transpose(1, 2).chunk(2, 2)
        q = rotate_and_append((q, k, v), (keys, values), step.angles, step.past)
        mixed = attention(q, keys, values, lengths=step.lengths, starts=step.padding, scale=self.scale)
        return project(self.output, mixed.view(len(x), -1))


def _split(matrix: torch.Tensor, heads: int, key_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    stack = torch.unflatten(matrix, 0, (heads, -1))
    return stack[:, :key_rows], stack[:, key_rows:]


def _split_by_rows(weight: QuantizedTensor, heads: int, key_width: int) -> list[Any]:
    """Split a weight whose blocks may straddle heads, by giving each row a copy of its blocks' scales."""
    (data, scale, extra), scheme = unpacked_parts(weight), weight.scheme
    height, width = scheme.block
    if height != 1:
        scale = scale.repeat_interleave(height or len(data), 0)[: len(data)]
        scheme = get_scheme("fp8-row" if width is None else f"fp8-group{width}")
    extras: Any = extra, extra
    if extra is not None and scheme.extra == "offset":
        extras = [each.contiguous() for each in _split(extra, heads, key_width)]
    elif extra is not None:
        extras = [extra.reshape(1, 1, 1).repeat(heads, 1, 1)] * 2
    halves = zip(_split(data, heads, key_width), _split(scale, heads, key_width), extras, strict=True)
    return [
        Parts(codes.contiguous(), scales.contiguous(), other, scheme.name).packed()
        for codes, scales, other in halves
    ]


class Absorption:
    """MLA's up-projection `weight` [H * (key + value), latent], split by head and still quantised.

    Operands and results are [H, B, width].
    """

    def __init__(self, weight: Any, heads: int, key_width: int) -> None:
        self._latent_width = weight.shape[1]
        self._transposed_keys: Any = None
        self._values: Any
        if not isinstance(weight, QuantizedTensor):
            keys, self._values = _split(weight.detach(), heads, key_width)
            self._transposed_keys = keys.mT
            return
        height, width = weight.scheme.block
        if height and height == width and key_width % height == weight.shape[0] // heads % height == 0:
            keys, values = _split(weight.data, heads, key_width)
            key_scales, value_scales = _split(weight.scale, heads, key_width // height)
            self._transposed_keys = QuantizedTensor(keys.mT, key_scales.mT, weight.scheme).packed()
            self._values = QuantizedTensor(values, value_scales, weight.scheme).packed()
        else:  # scales that run along rows have no transposed form
            keys, self._values = _split_by_rows(weight, heads, key_width)
            self._keys = [member(keys, head) for head in range(heads)]

    def to_latent(self, queries: torch.Tensor) -> Any:
        if self._transposed_keys is not None:
            return batched_linear(queries, self._transposed_keys)
        results = queries.new_empty((*queries.shape[:2], self._latent_width))
        for result, query, keys in zip(results, queries, self._keys, strict=True):
            tz.copy(result, linear_transposed(query, keys))
        return results

    def to_values(self, latents: torch.Tensor) -> Any:
        return batched_linear(latents, self._values)


class _PageTable(NamedTuple):
    """Each sequence's cache rows, as `paged_mla` takes them, and the permutation from [H, B] to [B, H]."""

    rows: torch.Tensor
    offsets: torch.Tensor
    by_sequence: torch.Tensor


class LatentAttention:
    """One layer's MLA, for decode. Its KV cache is [B, 1, S, width]: the latent, then the rotated key.

    Expanding the cache to keys and values would cost a GEMM for every past token. Instead the up-projection
    is absorbed: its key half multiplies the query, its value half the result, and all heads share the cache.
    """

    # With many queries, expanding the cache once is the less work. That is what transformers' layer does.
    supports_prefill = False

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        has_low_rank = module.q_lora_rank is not None
        first = module.q_a_proj if has_low_rank else module.q_proj
        layers = first, module.kv_a_proj_with_mqa, module.kv_b_proj, module.o_proj
        *self.projections, self.expansion, self.output = map(_checked_linear, layers)
        self.query_norm = _checked_norm(module.q_a_layernorm, dtype) if has_low_rank else None
        self.query_expansion = _checked_linear(module.q_b_proj) if has_low_rank else None
        self.latent_norm = _checked_norm(module.kv_a_layernorm, dtype)
        self.widths = module.kv_lora_rank, module.qk_rope_head_dim
        self.key_width, self.rotated_width = module.qk_nope_head_dim, module.qk_rope_head_dim
        self.heads = self.expansion.out_features // (self.key_width + module.v_head_dim)
        self.cache_shape = 1, sum(self.widths)
        self.scale, self.is_interleaved = module.scaling, bool(module.config.rope_interleave)
        require(self.expansion.bias is None and module.num_key_value_groups == 1, "heads share their keys")
        is_served = self.widths == _PUBLISHED_WIDTHS or sum(self.widths) <= MAX_WIDTH
        require(is_served, f"the latent and rotated widths are {self.widths}")
        self.absorption = Absorption(self.expansion.weight, self.heads, self.key_width)

    def keys_and_values(self, cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split a cache, with any leading axes, into the two views that transformers holds."""
        return cache[..., : self.widths[0]], cache[..., self.widths[0] :]

    def prepare(self, step: Step, capacity: int) -> None:
        """Write the step's page table, once for all layers, after `Step.write`."""
        sequences = step.shape[0]
        if step.latent is None:
            sizes = sequences * capacity, sequences + 1
            listed, bounds = (torch.zeros(size, dtype=torch.int64) for size in sizes)
            by_sequence = torch.arange(self.heads * sequences).view(self.heads, sequences).T.flatten()
            step.latent = _PageTable(listed, bounds, by_sequence)
        spans = enumerate(zip(step.padding.tolist(), step.lengths.tolist(), strict=True))
        rows = [np.arange(*span) + sequence * capacity for sequence, span in spans]
        offsets = step.latent.offsets.numpy()
        np.cumsum([len(each) for each in rows], out=offsets[1:])
        np.concatenate(rows, out=step.latent.rows.numpy()[: offsets[-1]])

    def __call__(self, x: torch.Tensor, step: Step, cache: torch.Tensor) -> torch.Tensor:
        q, compressed = project_each(self.projections, x)
        if self.query_expansion is not None:
            q = project(self.query_expansion, normalize(self.query_norm, q))
        q, rows = step.heads(q, self.key_width + self.rotated_width), cache.transpose(1, 2)
        latent, rotated = self.keys_and_values(step.heads(compressed, sum(self.widths)))
        old_latents, old_rotated = self.keys_and_values(rows)
        absorbed = self.absorption.to_latent(q[:, 0, :, : self.key_width].transpose(0, 1))
        q = rotate_and_append(
            (q[..., self.key_width :], rotated, normalize(self.latent_norm, latent)),
            (old_rotated, old_latents),
            step.angles,
            step.past,
            interleaved=self.is_interleaved,
            prefix=absorbed.transpose(0, 1)[:, None],
        )
        if self.widths == _PUBLISHED_WIDTHS:
            pool = cache.view(-1, cache.shape[-1])
            mixed = paged_mla(q[:, 0], pool, step.latent.rows, step.latent.offsets, scale=self.scale)
        else:
            limits: dict[str, Any] = {"lengths": step.lengths, "starts": step.padding}
            mixed = attention(q, rows, old_latents, scale=self.scale, **limits)[:, 0]
        values = self.absorption.to_values(mixed.transpose(0, 1)).flatten(0, 1)
        if len(x) > 1:
            values = gather_scale(values, step.latent.by_sequence)
        return project(self.output, values.view(len(x), -1))


# The model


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


def is_static(module: nn.Module) -> bool:
    """Whether a module's state is fixed. Dynamic kinds of RoPE change their frequencies with the length."""
    return vars(module).get("rope_type", "default") in ("default", "linear", "llama3", "yarn")


class DenseMLP:
    def __init__(self, mlp: Any) -> None:
        require(is_gated_mlp(mlp), f"an MLP is a {type(mlp).__name__}")
        require(activation_name(mlp.act_fn) == "silu", f"the activation is {type(mlp.act_fn).__name__}")
        *self.gate_and_up, self.down = map(_checked_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))

    def __call__(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        return project(self.down, silu_mul(*project_each(self.gate_and_up, x)))


class SparseMoE:
    """A mixture-of-experts block, with DeepSeek's shared experts and Qwen2's gate on them."""

    def __init__(self, block: Any, prefix: str) -> None:
        _checked_stock(block, f"{prefix}SparseMoeBlock", f"{prefix}MoE")
        self.router, self.experts = block.router if hasattr(block, "router") else block.gate, block.experts
        require(is_known_router(self.router), f"a router is a {type(self.router).__name__}")
        is_known = type(self.experts) is Experts or isinstance(self.experts, Recordable)
        require(is_known, f"the experts are a {type(self.experts).__name__}")
        shared = getattr(block, "shared_experts", getattr(block, "shared_expert", None))
        self.shared = None if shared is None else DenseMLP(shared)
        gate = getattr(block, "shared_expert_gate", None)
        self.shared_gate = None if gate is None else _checked_linear(gate)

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
        _checked_stock(layer, f"{family.prefix}DecoderLayer")
        self.attention = family.attention(_checked_stock(layer.self_attn, f"{family.prefix}Attention"), dtype)
        require(layer.self_attn.layer_idx == index, "the layers have been reordered")
        require(layer.self_attn.is_causal, "attention is not causal")
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        self.feedforward = SparseMoE(block, family.prefix) if hasattr(block, "experts") else DenseMLP(block)
        self.norms = [
            _checked_norm(each, dtype) for each in (layer.input_layernorm, layer.post_attention_layernorm)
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
        _check_settings(_checked_stock(model, f"{family.prefix}ForCausalLM"))
        body = _checked_stock(model.model, f"{family.prefix}Model")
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
        self.norm, self.head = _checked_norm(body.norm, self.dtype), _checked_linear(model.lm_head)
        self.rotary = _checked_stock(body.rotary_emb, f"{family.prefix}RotaryEmbedding")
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
