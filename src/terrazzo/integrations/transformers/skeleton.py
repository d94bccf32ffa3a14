"""A model without weights, matched against a checkpoint's tensors before any of them is read."""

import re
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from terrazzo.checkpoints.encodings import Block
from terrazzo.checkpoints.quantizing import Quantized
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS, StoredTensor
from terrazzo.checkpoints.weights import Weight
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.metadata import blaming, read_config
from terrazzo.integrations.transformers.naming import match_names

# These compute with their Linear layers' matrices directly, instead of calling the layers.
_RECURRENT = {"falcon_mamba", "jamba", "mamba", "mamba2", "rwkv", "xlstm", "zamba"}

# The parameters of transformers' experts, and what `Experts` calls them.
EXPERT_PARTS = {
    "gate_up_proj": "w1",
    "up_proj": "w1",
    "down_proj": "w2",
    "gate_up_proj_bias": "bias1",
    "up_proj_bias": "bias1",
    "down_proj_bias": "bias2",
}

_COMPARED_BYTES = 1 << 20


class Skeleton:
    """`weights` has the source of each key of the model's state dict; tied keys share one.

    `shapes` are those that the weights take when read, which for experts is as `Experts` wants them.
    """

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel) -> None:
        self.checkpoint, self.model = checkpoint, model
        self.is_recurrent = model.config.model_type in _RECURRENT
        self.experts = {path for path, module in model.named_modules() if _are_plain_experts(module)}
        self.slots: dict[str, torch.Tensor] = model.state_dict()
        self.shapes = {key: self._shape(key) for key in self.slots}
        self.weights, self.calibration = match_names(checkpoint, model, self.slots)
        self._share_tied()
        for key in self.weights:
            self.weights[key] = self._arranged(key)
        for key in self.slots:
            self._check(key)

    def owner(self, key: str) -> Any:
        return self.model.get_submodule(key.rpartition(".")[0])

    def is_linear_weight(self, key: str) -> bool:
        # A subclass of Linear may do anything with its matrix.
        return key.endswith(".weight") and type(self.owner(key)) is nn.Linear

    def expert_part(self, key: str) -> str | None:
        path, _, name = key.rpartition(".")
        return EXPERT_PARTS[name] if path in self.experts else None

    def is_matrix(self, key: str) -> bool:
        """Whether our operators multiply by it, so that it can stay as it is stored."""
        return not self.is_recurrent and (self.is_linear_weight(key) or self.expert_part(key) in ("w1", "w2"))

    def block(self, key: str) -> Block:
        """The rows and columns that share a scale."""
        weight = self.weights[key]
        if isinstance(weight, Quantized):
            return weight.scheme.block
        return (1, 1) if weight.encoding is None else weight.encoding.block

    def _is_transposed(self, key: str) -> bool:
        return self.expert_part(key) in ("w1", "w2") and self.owner(key).is_transposed

    def _shape(self, key: str) -> tuple[int, ...]:
        slot = self.slots[key]
        return tuple((slot.mT if self._is_transposed(key) else slot).shape)

    def _arranged(self, key: str) -> Weight:
        weight = self.weights[key]
        if self.expert_part(key) is None:
            return weight
        experts, encoding = self.owner(key), weight.encoding
        is_transposed = self._is_transposed(key) and not (encoding and encoding.codes_suffix == "_blocks")
        if is_transposed and (encoding or weight.is_listed):
            raise ValueError(f"{weight} is transposed, which is supported only for a stack of floats")
        is_interleaved = self.expert_part(key) in ("w1", "bias1") and not experts.is_concatenated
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
            if slot.is_meta or not any(re.search(pattern, key) for pattern in optional):
                raise ValueError(f"{self.checkpoint.weights_file} has no tensor {key}")
        elif weight.shape != self.shapes[key]:
            actual, wanted = (
                (weight.first.shape, slot.shape) if weight.is_transposed else (weight.shape, self.shapes[key])
            )
            raise ValueError(f"{weight} has shape {list(actual)}, but config.json needs {list(wanted)}")
        elif weight.encoding is not None:
            if not self.is_matrix(key):
                raise ValueError(
                    f"{weight} is quantised, which is supported in Linear layers and plain experts, "
                    f"but not in the {type(self.owner(key)).__name__} of a {type(self.model).__name__}"
                )
        elif slot.is_floating_point() and weight.first.tensor.dtype not in FLOATS:
            raise ValueError(
                f"{weight} has type {weight.first.tensor.dtype}; supported are {', '.join(FLOATS)}"
            )


def _are_plain_experts(module: nn.Module) -> bool:
    return Experts.can_replace(module) and module.state_dict().keys() <= EXPERT_PARTS.keys()


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Skeleton:
    config = read_config(checkpoint)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{checkpoint.config_file}: {config.model_type} is not a causal language model")
    # Buffers stay real, since checkpoints do not hold those that are computed, such as rotary frequencies.
    with (
        init_empty_weights(include_buffers=False),
        blaming(f"{checkpoint.config_file} describes no valid model"),
    ):
        # Implementations are reset because a config can name one that is code on the hub.
        model: PreTrainedModel = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config,
            dtype=dtype,
            trust_remote_code=False,
            attn_implementation=None,
            experts_implementation=None,
        )
    return Skeleton(checkpoint, model)


def _same_content(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype not in FLOATS:
        return False
    if not first.nbytes or not first.shape:
        return bool((first.read() == second.read()).all())
    step = max(1, first.shape[0] * _COMPARED_BYTES // first.nbytes)
    return all(
        first.rows(start, start + step).read().tobytes() == second.rows(start, start + step).read().tobytes()
        for start in range(0, first.shape[0], step)
    )
