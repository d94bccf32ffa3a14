"""Which of a checkpoint's values make up each key of a model's state dict, by transformers' own rules."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import Weight

# Constants that older releases of transformers saved, and that models now compute.
_OBSOLETE = r"(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$"

# Scales for activations and for the KV cache. Those stay floats here, and need none.
_CALIBRATION = r"[._](activation_scale|(input|output|kv|[qkv])(_global)?_(scale|zero_point))$"

_STACKING = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


class Matches(NamedTuple):
    weights: dict[str, Weight]
    calibration: list[Value]


class _Listed(NamedTuple):
    """One expert's value. `place` is 0 for the gate and 1 for the up, of `places` in all."""

    value: Value
    expert: int
    place: int
    places: int


def match_names(checkpoint: Checkpoint, model: PreTrainedModel, slots: dict[str, torch.Tensor]) -> Matches:
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    ignored = [_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    if model.base_model is model:
        ignored.append(r"^lm_head\.")

    matches, listed = Matches({}, []), defaultdict[str, list[_Listed]](list)
    for name, value in checkpoint.values.items():
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, slots)
        if key not in slots and name in slots:
            key, pattern = name, None
        if key not in slots:
            if checkpoint.is_quantized and re.search(_CALIBRATION, name):
                matches.calibration.append(value)
            elif not any(re.search(each, key) for each in ignored):
                raise ValueError(
                    f"{value} has no place in the {type(model).__name__} that config.json describes"
                )
        elif key in matches.weights or (pattern is None and key in listed):
            raise ValueError(f"{value} is {key}, which another tensor of the checkpoint is too")
        elif pattern is None:
            matches.weights[key] = Weight(((value,),))
        else:
            converter, numbers = by_pattern[pattern], re.findall(r"\.([0-9]+)(?=\.)", name)
            if not _stacks(converter) or not numbers:
                raise ValueError(
                    f"{value} would have to be fused or split into {key}; "
                    f"{type(model).__name__} is not supported"
                )
            patterns = converter.source_patterns
            listed[key].append(_Listed(value, int(numbers[-1]), patterns.index(pattern), len(patterns)))
    for key, entries in listed.items():
        matches.weights[key] = _stacked(entries, slots[key].shape, checkpoint)
    return matches


def _stacks(converter: WeightConverter) -> bool:
    return [(type(step), getattr(step, "dim", None)) for step in converter.operations] in _STACKING


def _stacked(entries: list[_Listed], shape: torch.Size, checkpoint: Checkpoint) -> Weight:
    first, experts = entries[0].value, shape[0]
    wanted = (shape[1] // entries[0].places, *shape[2:])
    for value, expert, _, _ in entries:
        if expert >= experts:
            raise ValueError(f"{value} has no place: config.json describes {experts} experts")
        if value.shape != wanted:
            raise ValueError(f"{value} has shape {list(value.shape)}, but config.json needs {list(wanted)}")
        if (value.encoding, value.tensor.dtype) != (first.encoding, first.tensor.dtype):
            raise ValueError(f"{value} is stored unlike {first.name}; a layer's experts should be alike")
    found = {(entry.expert, entry.place): entry.value for entry in entries}
    places = range(entries[0].places)
    for expert in range(experts):
        for place in places:
            if (expert, place) not in found:
                raise ValueError(f"{checkpoint.weights_file} has no tensor {_absent(found, expert, place)}")
    members = tuple(tuple(found[expert, place] for place in places) for expert in range(experts))
    return Weight(members, is_listed=True)


def _absent(found: Mapping[tuple[int, int], Value], expert: int, place: int) -> str:
    for (_, other_place), value in found.items():
        if other_place == place:
            return re.sub(r"(.*)\.[0-9]+\.", rf"\1.{expert}.", value.name)
    return f"to pair with {next(iter(found.values())).name}"
