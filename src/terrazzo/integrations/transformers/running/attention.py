"""The decoder's attention blocks: grouped-query attention, and DeepSeek's multi-head latent attention."""

from typing import Any, NamedTuple

import numpy as np
import torch

import terrazzo as tz
from terrazzo.formats import get_scheme
from terrazzo.integrations.torch.parts import Parts, member, unpacked_parts
from terrazzo.integrations.transformers.running.step import (
    Step,
    checked_linear,
    checked_norm,
    normalize,
    project,
    project_each,
    require,
)
from terrazzo.ops import QuantizedTensor, attention, batched_linear, gather_scale, paged_mla
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH
from terrazzo.ops.gemm.operator import linear_transposed
from terrazzo.ops.rowwise.rotary import rotate_and_append

# The latent and rotated widths that `paged_mla` is built for. Small models fit `attention`.
_PUBLISHED_WIDTHS = 512, 64


class GroupedQueryAttention:
    """One layer's GQA. Its KV cache is [B, heads, S, width], with the key heads before the value heads."""

    supports_prefill = True

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        layers = module.q_proj, module.k_proj, module.v_proj, module.o_proj
        *self.projections, self.output = map(checked_linear, layers)
        self.norms = [
            checked_norm(getattr(module, name), dtype)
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
        *self.projections, self.expansion, self.output = map(checked_linear, layers)
        self.query_norm = checked_norm(module.q_a_layernorm, dtype) if has_low_rank else None
        self.query_expansion = checked_linear(module.q_b_proj) if has_low_rank else None
        self.latent_norm = checked_norm(module.kv_a_layernorm, dtype)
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
