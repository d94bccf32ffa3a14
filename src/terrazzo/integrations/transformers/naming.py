"""Matches a checkpoint's tensors to a model's state dict by transformers' rules, and vets those left over."""

import dis
import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from terrazzo.checkpoints.names import Listed, is_obsolete, is_set_aside, stacked, unused_parts
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import Array
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import Shard, Weight
from terrazzo.integrations.transformers.architectures import NotLoaded
from terrazzo.integrations.transformers.experts import can_be_listed

Shape: TypeAlias = tuple[int, ...]

_STACKING = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


class Matches(NamedTuple):
    """A checkpoint's weights by state-dict key, its calibration scales, and its unneeded subtrees."""

    weights: dict[str, Weight]
    calibration: list[Value]
    unused: list[str]


@dataclass(frozen=True)
class Concatenated(Weight):
    """Float tensors that are joined along their first axis, as Kimi-Linear's three convolutions are."""

    is_rearranged = True

    @property
    def shape(self) -> Shape:
        return (len(self.values) * self.first.shape[0], *self.first.shape[1:])

    def with_data(self, arrays: Mapping[str, Array]) -> Weight:
        return Concatenated(super().with_data(arrays).members)

    def read(self, shard: Shard | None = None) -> Array:
        if shard is not None:
            raise ValueError(f"{self} is joined to other tensors, and cannot be split over ranks")
        return np.concatenate([value.tensor.read() for value in self.values])

    def stored(self, content: Any) -> dict[str, Array]:
        return dict(zip(self.names, np.split(content, len(self.values)), strict=True))


class Renamer:
    """Maps the name of a tensor on disk to its key in a model's state dict."""

    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        if any(map(can_be_listed, model.modules())):
            # compressed-tensors has a Linear layer for each expert, even where float checkpoints have stacks.
            transforms += [
                WeightConverter(
                    [f"experts.*.{name}.weight" for name in names],
                    f"experts.{stack}",
                    [MergeModulelist(0), Concatenate(1)][: len(names)],
                )
                for stack, names in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"]))
            ]
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.converters = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._prefix, self._slots = model.base_model_prefix, model.state_dict()

    def __call__(self, name: str) -> tuple[str, str | None]:
        """Return a tensor's key, and the pattern of the converter that makes it, if any."""
        key, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self._slots)
        return (name, None) if key not in self._slots and name in self._slots else (key, pattern)


def match_names(checkpoint: Checkpoint, model: PreTrainedModel, shapes: Mapping[str, Shape]) -> Matches:
    """Match a checkpoint's values to the keys of `shapes`, which has experts as [E, N, K]."""
    rename = Renamer(model)
    skipped = list(model._keys_to_ignore_on_load_unexpected or ())
    if model.base_model is model:
        skipped.append(r"^lm_head\.")
    for path, module in model.named_modules():
        if isinstance(module, NotLoaded):
            skipped.append(rf"^{re.escape(path)}\.")

    weights: dict[str, Weight] = {}
    listed = defaultdict[str, list[Listed]](list)
    joined = defaultdict[str, list[Listed]](list)
    calibration, used, spare, ignored = [], [], {}, set()
    for name, value in checkpoint.values.items():
        key, pattern = rename(name)
        if key not in shapes:
            if is_set_aside(value, checkpoint):
                calibration.append(value)
            elif not is_obsolete(key):
                spare[name] = value
                if any(re.search(each, key) for each in skipped):
                    ignored.add(name)
            continue
        used.append(name)
        if key in weights or (pattern is None and (key in listed or key in joined)):
            raise ValueError(f"{value} is {key}, which another tensor of the checkpoint is too")
        if pattern is None:
            weights[key] = Weight(((value,),))
            continue
        converter, numbers = rename.converters[pattern], re.findall(r"\.([0-9]+)(?=\.)", name)
        place = converter.source_patterns.index(pattern), len(converter.source_patterns)
        if _transposes_to_fit(converter):
            weights[key] = Weight(((value,),), is_transposed=value.shape != shapes[key])
        elif _steps(converter) in _STACKING and numbers:
            listed[key].append(Listed(value, int(numbers[-1]), *place))
        elif _steps(converter) == [(Concatenate, 0)] and key.endswith("conv1d.weight") and not value.encoding:
            joined[key].append(Listed(value, 0, *place))
        else:
            raise ValueError(
                f"{value} would have to be fused or split into {key}; {type(model).__name__} is not supported"
            )
    attributes, base = _attribute_names(model) if spare else (), model.base_model_prefix
    unused = unused_parts(used, spare, ignored, model=type(model).__name__, attributes=attributes, base=base)
    for key, entries in listed.items():
        weights[key] = stacked(entries, shapes[key], checkpoint)
    for key, entries in joined.items():
        weights[key] = Concatenated(stacked(entries, (1, *shapes[key]), checkpoint).members)
    return Matches(weights, calibration, unused)


def _transposes_to_fit(converter: WeightConverter) -> bool:
    """Whether a converter transposes each expert, unless the stack has the model's shape already."""
    step, *others = converter.operations
    return not others and type(step) is Transpose and step.check_dims and {step.dim0, step.dim1} == {1, 2}


def _steps(converter: WeightConverter) -> list[tuple[type, int | None]]:
    return [(type(step), getattr(step, "dim", None)) for step in converter.operations]


def _attribute_names(module: nn.Module) -> set[str]:
    """Return every attribute that constructors outside the layer stacks can assign, whatever the config."""
    names = {
        instruction.argval
        for base in type(module).__mro__
        if base.__module__.startswith("transformers.models.") and "__init__" in vars(base)
        for instruction in dis.get_instructions(inspect.unwrap(vars(base)["__init__"]))
        if instruction.opname == "STORE_ATTR"
    }
    for name, child in module.named_children():
        if isinstance(child, NotLoaded):
            names.discard(name)
        elif not isinstance(child, nn.ModuleList):
            names |= _attribute_names(child)
    return names
