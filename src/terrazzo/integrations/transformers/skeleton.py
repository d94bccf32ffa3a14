"""A model without weights, matched against a checkpoint's tensors before any of them is read."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from terrazzo.checkpoints.names import refuse_order
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS, StoredTensor
from terrazzo.checkpoints.weights import TransposedFp8, Weight
from terrazzo.integrations.transformers.architectures import build_text_model, check_counts, compute_buffers
from terrazzo.integrations.transformers.experts import EXPERT_PARTS, Experts, is_llama4_experts
from terrazzo.integrations.transformers.layers import FloatEmbedding
from terrazzo.integrations.transformers.naming import match_names
from terrazzo.integrations.transformers.stock import is_grouped_linear, weight_reads

# These compute with their Linear layers' matrices directly, instead of calling the layers.
_RECURRENT = {"falcon_mamba", "jamba", "mamba", "mamba2", "rwkv", "xlstm", "zamba"}


class Skeleton:
    """A model on the meta device, with the source of each of its tensors.

    Attributes:
        weights: The source of each key of the state dict.
        shapes: The shape that each weight has once read, which for experts is [E, N, K].
        tied: The keys that share their source with another.
        reads: The keys whose dtype or values the model's own code reads.
    """

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel) -> None:
        check_counts(model, checkpoint)
        self.checkpoint, self.model = checkpoint, model
        model.eval()  # type: ignore[no-untyped-call]
        self.reads = weight_reads(model)
        self.is_recurrent = model.config.model_type in _RECURRENT
        self.experts = {path for path, module in model.named_modules() if _are_plain_experts(module)}
        self.slots: dict[str, torch.Tensor] = model.state_dict()
        self.shapes = {key: self._shape(key) for key in self.slots}
        self.weights, self.calibration, self.unused = match_names(checkpoint, model, self.shapes)
        self._share_tied()
        uses = Counter(weight.first.name for weight in self.weights.values())
        self.tied = {key for key, weight in self.weights.items() if uses[weight.first.name] > 1}
        for key in self.weights:
            self.weights[key] = self._arranged(key)
        for key in self.slots:
            self._check(key)

    def owner(self, key: str) -> Any:
        return self.model.get_submodule(key.rpartition(".")[0])

    def is_linear_weight(self, key: str) -> bool:
        # Any other subclass of Linear may do anything with its matrix.
        owner = self.owner(key)
        return key.endswith(".weight") and (type(owner) is nn.Linear or is_grouped_linear(owner))

    def expert_part(self, key: str) -> str | None:
        path, _, name = key.rpartition(".")
        return EXPERT_PARTS[name] if path in self.experts else None

    def is_matrix(self, key: str) -> bool:
        """Whether Terrazzo's operators multiply by this weight, so that it can stay as it is stored."""
        return not self.is_recurrent and (self.is_linear_weight(key) or self.expert_part(key) in ("w1", "w2"))

    def is_table(self, key: str) -> bool:
        """Whether this weight's rows are only looked up, so that it can stay as it is stored."""
        return not self.is_recurrent and key not in self.reads and FloatEmbedding.can_replace(self.owner(key))

    def is_foreign_matrix(self, key: str) -> bool:
        """Whether this weight has several axes, and PyTorch rather than Terrazzo computes with it."""
        is_ours = self.is_matrix(key) or self.expert_part(key) or isinstance(self.owner(key), nn.Embedding)
        return sum(size > 1 for size in self.shapes[key]) > 1 and self.is_parameter(key) and not is_ours

    def is_parameter(self, key: str) -> bool:
        return isinstance(getattr(self.owner(key), key.rpartition(".")[2]), nn.Parameter)

    def is_transposed(self, key: str) -> bool:
        """Whether this weight is a stack of experts that the model holds as [E, K, N]."""
        if self.expert_part(key) not in ("w1", "w2"):
            return False
        return is_llama4_experts(experts := self.owner(key)) or experts.is_transposed

    def _shape(self, key: str) -> tuple[int, ...]:
        slot = self.slots[key]
        return tuple((slot.mT if self.is_transposed(key) else slot).shape)

    def _arranged(self, key: str) -> Weight:
        weight = self.weights[key]
        if self.expert_part(key) is None:
            return weight
        experts, encoding = self.owner(key), weight.encoding
        is_llama4 = is_llama4_experts(experts)
        is_upright = (is_llama4 and weight.is_listed) or (encoding and encoding.codes_suffix == "_blocks")
        is_transposed = weight.is_transposed or (self.is_transposed(key) and not is_upright)
        is_interleaved = self.expert_part(key) in ("w1", "bias1") and not (
            is_llama4 or experts.is_concatenated
        )
        if is_transposed and (encoding or weight.is_listed):
            if not TransposedFp8.can_read(weight):
                raise ValueError(
                    f"{weight} is transposed, which is supported only for a stack of floats or FP8"
                )
            return TransposedFp8(weight.members, is_interleaved=is_interleaved)
        return replace(weight, is_interleaved=is_interleaved, is_transposed=is_transposed)

    def _share_tied(self) -> None:
        for key, partner in self.model.all_tied_weights_keys.items():
            ours, theirs = self.weights.get(key), self.weights.get(partner)
            # Like transformers, leave them apart if the checkpoint holds two different matrices.
            if (shared := theirs or ours) and (
                not ours or not theirs or _same_content(ours.first.tensor, theirs.first.tensor)
            ):
                self.weights[key] = self.weights[partner] = shared

    def _check(self, key: str) -> None:
        weight, slot = self.weights.get(key), self.slots[key]
        if weight is None:
            optional = self.model._keys_to_ignore_on_load_missing or ()
            if self.is_parameter(key) or not any(re.search(pattern, key) for pattern in optional):
                raise ValueError(f"{self.checkpoint.weights_file} has no tensor {key}")
        elif weight.shape != self.shapes[key]:
            actual, wanted = (
                (weight.first.shape, slot.shape) if weight.is_transposed else (weight.shape, self.shapes[key])
            )
            raise ValueError(f"{weight} has shape {list(actual)}, but config.json needs {list(wanted)}")
        elif weight.encoding is not None:
            if not (self.is_matrix(key) or self.is_table(key)):
                raise ValueError(
                    f"{weight} is quantised, which is supported in Linear layers, experts and embeddings, "
                    f"but not in the {type(self.owner(key)).__name__} of a {type(self.model).__name__}"
                )
            if type(self.owner(key)) is not nn.Linear or key in self.reads:
                refuse_order(weight.first, f"this model's {type(self.owner(key)).__name__}")
        elif slot.is_floating_point() and weight.first.tensor.dtype not in FLOATS:
            raise ValueError(
                f"{weight} has type {weight.first.tensor.dtype}; supported are {', '.join(FLOATS)}"
            )


def _are_plain_experts(module: nn.Module) -> bool:
    return Experts.obstacle(module) is None and module.state_dict().keys() <= EXPERT_PARTS.keys()


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Skeleton:
    model = build_text_model(checkpoint, dtype)
    # Matched first, so that the checkpoint's shapes bound what is then allocated.
    skeleton = Skeleton(checkpoint, model)
    compute_buffers(model, checkpoint)
    return skeleton


def _same_content(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype not in FLOATS:
        return False
    pairs = zip(first.slabs(), second.slabs(), strict=True)
    return all(ours.read().tobytes() == theirs.read().tobytes() for ours, theirs in pairs)
