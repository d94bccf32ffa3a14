"""A model without weights, matched against a checkpoint's tensors before any of them is read."""

import re

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS, StoredTensor
from terrazzo.integrations.transformers.metadata import blaming, read_config

# Constants that older releases of transformers saved, and that models now compute.
_OBSOLETE = r"(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$"

# These compute with their Linear layers' matrices directly, instead of calling the layers.
_RECURRENT = {"falcon_mamba", "jamba", "mamba", "mamba2", "rwkv", "xlstm", "zamba"}


class Skeleton:
    """`sources` gives the stored tensor for each key of the model's state dict; tied keys share one."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> None:
        self.checkpoint = checkpoint
        self.model = _build(checkpoint, dtype)
        self.is_recurrent = self.model.config.model_type in _RECURRENT
        self.slots: dict[str, torch.Tensor] = self.model.state_dict()
        self.sources = self._match_names()
        self._share_tied()
        for key, slot in self.slots.items():
            self._check(key, slot)

    def owner(self, key: str) -> nn.Module:
        return self.model.get_submodule(key.rpartition(".")[0])

    def is_linear_weight(self, key: str) -> bool:
        # A subclass of Linear may do anything with its matrix.
        return key.endswith(".weight") and type(self.owner(key)) is nn.Linear

    def _match_names(self) -> dict[str, StoredTensor]:
        transforms = get_model_conversion_mapping(self.model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        ignored = [_OBSOLETE, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        architecture = type(self.model).__name__
        sources = {}
        for name, tensor in self.checkpoint.tensors.items():
            key, converter = rename_source_key(
                name, renamings, converters, self.model.base_model_prefix, self.slots
            )
            if key not in self.slots and name in self.slots:
                key, converter = name, None
            if key in self.slots:
                if converter is not None:
                    raise ValueError(
                        f"{tensor} would have to be fused or split into {key}; "
                        f"{architecture} is not supported"
                    )
                sources[key] = tensor
            elif not any(re.search(pattern, key) for pattern in ignored):
                raise ValueError(f"{tensor} has no place in the {architecture} that config.json describes")
        return sources

    def _share_tied(self) -> None:
        for key, partner in self.model.all_tied_weights_keys.items():
            ours, theirs = self.sources.get(key), self.sources.get(partner)
            # Like transformers, leave them apart if the checkpoint holds two different matrices.
            if (shared := theirs or ours) and (not ours or not theirs or _same_content(ours, theirs)):
                self.sources[key] = self.sources[partner] = shared

    def _check(self, key: str, slot: torch.Tensor) -> None:
        tensor = self.sources.get(key)
        if tensor is None:
            optional = self.model._keys_to_ignore_on_load_missing or ()
            if slot.is_meta or not any(re.search(pattern, key) for pattern in optional):
                raise ValueError(f"{self.checkpoint.weights_file} has no tensor {key}")
        elif tensor.shape != tuple(slot.shape):
            raise ValueError(
                f"{tensor} has shape {list(tensor.shape)}, but config.json needs {list(slot.shape)}"
            )
        elif tensor.name in self.checkpoint.scales:
            if not self.is_linear_weight(key):
                kind = type(self.owner(key)).__name__
                raise ValueError(f"{tensor} is FP8, which is supported in Linear layers but not in {kind}")
        elif slot.is_floating_point() and tensor.dtype not in FLOATS:
            raise ValueError(f"{tensor} has type {tensor.dtype}; supported are {', '.join(FLOATS)}")


def _build(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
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
    return model


def _same_content(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype not in FLOATS:
        return False
    return bool((first.read() == second.read()).all())
