"""DeepSeek's latent attention, for one new token of each sequence.

Expanding the cache to keys and values would cost a matrix product for every past token. Instead the keys'
half of that matrix multiplies the query, the values' half the result, and all heads attend to the cache.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from terrazzo.integrations.transformers.running.absorption import Absorption
from terrazzo.integrations.transformers.running.parts import (
    checked_linear,
    checked_norm,
    normalize,
    project,
    project_each,
    require,
)
from terrazzo.integrations.transformers.running.step import Step
from terrazzo.ops import attention, gather_scale, paged_mla
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH
from terrazzo.ops.rowwise.rotary.appending import rotate_and_append

# The latent and rotated widths that `paged_mla` is built for. Small models fit `attention`.
_PUBLISHED_WIDTHS = 512, 64


class _Lookups(NamedTuple):
    """Each sequence's rows of the cache, as `paged_mla` takes them; and [H, B] in the order of [B, H]."""

    rows: torch.Tensor
    offsets: torch.Tensor
    by_sequence: torch.Tensor


class Latent:
    """A layer's share of the cache is [B, 1, S, width]: the latent, and then the rotated key."""

    # With many queries, expanding the cache once is the less work. That is what transformers' layer does.
    serves_prompts = False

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
        """As transformers holds them, with any leading axes."""
        return cache[..., : self.widths[0]], cache[..., self.widths[0] :]

    def prepare(self, step: Step, capacity: int) -> None:
        """Once for all layers, after the step has been written."""
        sequences = step.shape[0]
        if step.latent is None:
            sizes = sequences * capacity, sequences + 1
            listed, bounds = (torch.zeros(size, dtype=torch.int64) for size in sizes)
            by_sequence = torch.arange(self.heads * sequences).view(self.heads, sequences).T.flatten()
            step.latent = _Lookups(listed, bounds, by_sequence)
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
