"""State dicts in the checkpoint's own names and format, so that `save_pretrained` writes what was read.

Pickled models name the hooks `_to_stored` and `_from_stored`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from terrazzo.checkpoints.tensors import Array
from terrazzo.checkpoints.weights import Weight
from terrazzo.host.tensors import as_dtype, numpy_dtype
from terrazzo.integrations.transformers.experts import EXPERT_PARTS
from terrazzo.integrations.transformers.skeleton import Skeleton
from terrazzo.ops import QuantizedTensor


def to_torch(array: Array) -> torch.Tensor:
    """View a checkpoint's NumPy array as a torch tensor, without a copy."""
    # torch does not know ml_dtypes' types, but gives its own the same names.
    bits = torch.from_numpy(array.view(np.dtype(f"i{array.itemsize}")))
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return bits.view(dtype)


def to_numpy(tensor: torch.Tensor) -> Array:
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    array: Array = bits.numpy().view(numpy_dtype(as_dtype(tensor.dtype, "a weight's dtype")))
    return array


def weight_to_torch(content: Array | QuantizedTensor) -> Any:
    if not isinstance(content, QuantizedTensor):
        return to_torch(content)
    extras = {"offset": content.offset, "tensor_scale": content.tensor_scale}
    named = {name: to_torch(extra) for name, extra in extras.items() if extra is not None}
    return QuantizedTensor(to_torch(content.data), to_torch(content.scale), content.scheme, **named)


def keep_stored_form(skeleton: Skeleton) -> None:
    """Hook the model's state dict to undo the rearranging and decoding that transformers cannot undo."""
    if not any(weight.encoding or weight.is_transposed for weight in skeleton.weights.values()):
        return
    weights = {
        key: weight
        for key, weight in skeleton.weights.items()
        # Tied floats keep their names, by which `save_pretrained` drops all but one.
        if weight.encoding or (key not in skeleton.tied and (weight.is_rearranged or weight.names != [key]))
    }
    calibration = {value.name: to_torch(value.tensor.read()) for value in skeleton.calibration}
    model = skeleton.model
    model.register_state_dict_post_hook(partial(_to_stored, weights, calibration))  # type: ignore[no-untyped-call]
    model.register_load_state_dict_pre_hook(partial(_from_stored, weights, calibration))  # type: ignore[no-untyped-call]
    model._weight_conversions = []  # type: ignore[assignment]  # So nothing is renamed a second time.


def _to_stored(
    weights: Mapping[str, Weight],
    calibration: Mapping[str, torch.Tensor],
    model: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
) -> None:
    stored = dict(calibration)
    for key, weight in weights.items():
        tensor = state.get(prefix + key)
        if tensor is None or tensor.is_meta:  # A layer that has been wrapped has other keys.
            continue
        del state[prefix + key]
        if weight.encoding is None and not weight.is_rearranged:
            stored[weight.first.name] = tensor
            continue
        content: Any = to_numpy(tensor)
        if weight.encoding is not None:
            path, _, name = key.rpartition(".")
            scheme = getattr(model.get_submodule(path), EXPERT_PARTS.get(name, name)).scheme
            scale, extra = (state.pop(f"{prefix}{key}_{part}", None) for part in ("scale_inv", scheme.extra))
            named = {} if extra is None else {scheme.extra: to_numpy(extra)}
            content = QuantizedTensor(content, to_numpy(scale), scheme, **named)
        stored |= {name: to_torch(array) for name, array in weight.stored(content).items()}
    state.update({prefix + name: tensor for name, tensor in stored.items()})


def _from_stored(
    weights: Mapping[str, Weight],
    calibration: dict[str, torch.Tensor],
    model: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    calibration |= {name: state.pop(prefix + name) for name in calibration if prefix + name in state}
    ours: dict[str, torch.Tensor] = {}
    names = {name for weight in weights.values() for name in weight.names}
    stored = {name: state.pop(prefix + name) for name in names if prefix + name in state}
    for key, weight in weights.items():
        given = {name: stored[name] for name in weight.names if name in stored}
        if absent := [name for name in weight.names if name not in given]:
            if given:
                errors.append(f"{next(iter(given))} can only be loaded together with {absent[0]}")
            continue
        try:
            ours |= _read(key, weight, given)
        except (TypeError, ValueError) as error:
            errors.append(f"{weight.first.name}: {error}")
    state.update({prefix + key: tensor for key, tensor in ours.items()})


def _read(key: str, weight: Weight, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if weight.encoding is None and not weight.is_rearranged:
        return {key: given[weight.first.name]}
    content = weight.with_data({name: to_numpy(tensor) for name, tensor in given.items()}).read()
    if not isinstance(content, QuantizedTensor):
        return {key: to_torch(content)}
    parts = {
        key: content.data,
        f"{key}_scale_inv": content.scale,
        f"{key}_offset": content.offset,
        f"{key}_tensor_scale": content.tensor_scale,
    }
    return {name: to_torch(part) for name, part in parts.items() if part is not None}
