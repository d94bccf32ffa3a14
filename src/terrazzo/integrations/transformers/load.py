"""Filling a model from a checkpoint, one tensor at a time."""

import os
from typing import get_args

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from terrazzo.checkpoints import fp8
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import Array
from terrazzo.formats import Scheme
from terrazzo.integrations.transformers.layers import FloatEmbedding, FloatLinear, Precision, QuantizedLinear
from terrazzo.integrations.transformers.metadata import read_generation_config
from terrazzo.integrations.transformers.selection import select
from terrazzo.integrations.transformers.skeleton import Skeleton
from terrazzo.ops import QuantizedTensor

_ACTIVATION_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def load_model(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    precision: Precision = "exact",
) -> PreTrainedModel:
    """Load a causal language model for inference, with its matrices kept as they are stored.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face hub, with float or FP8 safetensors.
        scheme: Quantise a float checkpoint to this scheme while loading, such as "fp8-block128".
        dtype: The type of the activations: torch.float32, torch.bfloat16 or torch.float16.
        precision: "exact" or "fast", as in `terrazzo.ops.linear`.
    """
    if dtype not in _ACTIVATION_TYPES:
        raise ValueError(f"dtype is {dtype!r}; it should be one of {_ACTIVATION_TYPES}")
    if precision not in get_args(Precision):
        raise ValueError(f"precision is {precision!r}; it should be one of {get_args(Precision)}")
    wanted = None if scheme is None else fp8.storable_scheme(scheme)
    checkpoint = Checkpoint(name_or_folder)
    if wanted and checkpoint.scheme and wanted.name != checkpoint.scheme.name:
        raise ValueError(f"scheme is {scheme!r}, but {checkpoint.folder} is already {checkpoint.scheme.name}")

    skeleton = Skeleton(checkpoint, dtype)
    model = skeleton.model
    model.generation_config = read_generation_config(checkpoint) or model.generation_config
    quantized = frozenset(checkpoint.scales)
    if wanted and not checkpoint.scheme:
        selection = select(skeleton)
        quantized = selection.weights
        model.config.quantization_config = fp8.quantization_config(wanted, selection.float_modules)

    _load_floats(skeleton, quantized)
    _replace_layers(skeleton, quantized, checkpoint.scheme or wanted, dtype, precision)
    model.requires_grad_(False)
    model.eval()  # type: ignore[no-untyped-call]
    return model


def _load_floats(skeleton: Skeleton, quantized: frozenset[str]) -> None:
    sources = {key: tensor for key, tensor in skeleton.sources.items() if tensor.name not in quantized}
    # Only our layers take a type other than the activations', so sharing with any other layer converts.
    types = {
        tensor.name: _parameter_type(skeleton, key)
        for key, tensor in sources.items()
        if not _can_stay_as_stored(skeleton, key)
    }
    loaded: dict[str, torch.Tensor] = {}
    for key, tensor in sources.items():
        owner, attribute = skeleton.owner(key), key.rpartition(".")[2]
        if tensor.name not in loaded:
            value = _to_torch(tensor.read())
            value = value.to(types.get(tensor.name, value.dtype))
            is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
            loaded[tensor.name] = nn.Parameter(value, requires_grad=False) if is_parameter else value
        setattr(owner, attribute, loaded[tensor.name])


def _can_stay_as_stored(skeleton: Skeleton, key: str) -> bool:
    if skeleton.is_recurrent:
        return False
    return skeleton.is_linear_weight(key) or FloatEmbedding.can_replace(skeleton.owner(key))


def _parameter_type(skeleton: Skeleton, key: str) -> torch.dtype:
    """The type that transformers would give it: models mark what must stay in f32."""
    dtype = skeleton.slots[key].dtype
    keep_f32 = set(skeleton.model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        keep_f32.update(skeleton.model._keep_in_fp32_modules or ())
    return torch.float32 if dtype.is_floating_point and any(name in key for name in keep_f32) else dtype


def _replace_layers(
    skeleton: Skeleton,
    quantized: frozenset[str],
    scheme: Scheme | None,
    dtype: torch.dtype,
    precision: Precision,
) -> None:
    for key, tensor in skeleton.sources.items():
        original = skeleton.owner(key)
        layer: nn.Module
        if isinstance(original, nn.Linear) and skeleton.is_linear_weight(key):
            if scheme and tensor.name in quantized:
                stored = skeleton.checkpoint.read_quantized(tensor.name, scheme)
                weight = QuantizedTensor(_to_torch(stored.data), _to_torch(stored.scale), scheme.name)
                layer = QuantizedLinear(weight, original.bias, precision)
            else:
                layer = FloatLinear(original.weight, original.bias, precision)
        elif isinstance(original, nn.Embedding) and FloatEmbedding.can_replace(original):
            layer = FloatEmbedding(original, dtype)
        else:
            continue
        skeleton.model.set_submodule(key.rpartition(".")[0], layer)


def _to_torch(array: Array) -> torch.Tensor:
    # torch does not know ml_dtypes' types, but gives its own the same names.
    bits = torch.from_numpy(array.view(np.dtype(f"i{array.itemsize}")))
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return bits.view(dtype)
