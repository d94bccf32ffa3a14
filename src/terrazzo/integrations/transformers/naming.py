"""Matches a checkpoint's tensors to a model's state dict by transformers' rules, and vets those left over."""

import dis
import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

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

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import Weight
from terrazzo.integrations.transformers.architectures import NotLoaded
from terrazzo.integrations.transformers.experts import can_be_listed

Shape: TypeAlias = tuple[int, ...]

# Constants that older releases of transformers saved, and that models now compute.
_OBSOLETE = r"(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$"

# Scales for activations and for the KV cache. Those stay floats here, and need none.
_CALIBRATION = r"[._](activation_scale|(input|output|kv|[qkv])(_global)?_(scale|zero_point))$"

_STACKING = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
_NAMES_SHOWN = 4
# A multi-token-prediction layer is numbered after the last decoder layer, and has these beside its parts.
_MTP_PART = re.compile(r"(.*?\.[0-9]+)\.(?:eh_proj|enorm|hnorm)\.")


class Matches(NamedTuple):
    """A checkpoint's weights by state-dict key, its calibration scales, and its unneeded subtrees."""

    weights: dict[str, Weight]
    calibration: list[Value]
    unused: list[str]


class _Listed(NamedTuple):
    """One expert's value. `place` is 0 for the gate and 1 for the up, of `places` in all."""

    value: Value
    expert: int
    place: int
    places: int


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


def is_obsolete(name: str) -> bool:
    return re.search(_OBSOLETE, name) is not None


def summarize(names: Iterable[str]) -> str:
    """List a few names for a message, with the numbers of layers and experts starred if they vary."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", name)].append(name)
    labels = [starred if len(group) > 1 else group[0] for starred, group in groups.items()]
    more = f" and {len(labels) - _NAMES_SHOWN} more" if len(labels) > _NAMES_SHOWN else ""
    return ", ".join(repr(label)[1:-1] for label in labels[:_NAMES_SHOWN]) + more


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
    listed = defaultdict[str, list[_Listed]](list)
    calibration, used, spare, ignored = [], [], {}, set()
    for name, value in checkpoint.values.items():
        key, pattern = rename(name)
        if key not in shapes:
            if checkpoint.is_quantized and re.search(_CALIBRATION, name):
                calibration.append(value)
            elif not is_obsolete(key):
                spare[name] = value
                if any(re.search(each, key) for each in skipped):
                    ignored.add(name)
            continue
        used.append(name)
        if key in weights or (pattern is None and key in listed):
            raise ValueError(f"{value} is {key}, which another tensor of the checkpoint is too")
        if pattern is None:
            weights[key] = Weight(((value,),))
            continue
        converter, numbers = rename.converters[pattern], re.findall(r"\.([0-9]+)(?=\.)", name)
        if _transposes_to_fit(converter):
            weights[key] = Weight(((value,),), is_transposed=value.shape != shapes[key])
        elif _stacks(converter) and numbers:
            patterns = converter.source_patterns
            listed[key].append(_Listed(value, int(numbers[-1]), patterns.index(pattern), len(patterns)))
        else:
            raise ValueError(
                f"{value} would have to be fused or split into {key}; {type(model).__name__} is not supported"
            )
    unused = unused_parts(model, used, spare, ignored)
    for key, entries in listed.items():
        weights[key] = _stacked(entries, shapes[key], checkpoint)
    return Matches(weights, calibration, unused)


def _transposes_to_fit(converter: WeightConverter) -> bool:
    """Whether a converter transposes each expert, unless the stack has the model's shape already."""
    step, *others = converter.operations
    return not others and type(step) is Transpose and step.check_dims and {step.dim0, step.dim1} == {1, 2}


def _stacks(converter: WeightConverter) -> bool:
    return [(type(step), getattr(step, "dim", None)) for step in converter.operations] in _STACKING


def _stacked(entries: list[_Listed], shape: Shape, checkpoint: Checkpoint) -> Weight:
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


def unused_parts(
    model: PreTrainedModel, used: Collection[str], spare: Mapping[str, Value], ignored: Collection[str]
) -> list[str]:
    """Name the subtrees of the checkpoint that hold the `spare` tensors, or raise if one may be needed.

    A subtree can be skipped if it is a multi-token-prediction layer, or lies outside the decoder layers under
    a name that the model has in no configuration. `ignored` tensors are known to be unneeded.
    """
    if not spare:
        return []
    occupied = {prefix for name in used for prefix in _prefixes(name)}
    leaves = {name.rpartition(".")[0] for name in used if name.endswith(".weight")}
    mtp_layers = {match[1] for name in spare if (match := _MTP_PART.match(name))}
    known = _attribute_names(model)
    parts: dict[str, None] = {}
    for name, value in spare.items():
        part = next((prefix for prefix in _prefixes(name) if prefix not in occupied), name)
        parent, _, last = part.rpartition(".")
        is_foreign = not (last in known or parent in leaves or any(map(str.isdigit, part.split("."))))
        if not (is_foreign or part in mtp_layers or name in ignored):
            raise ValueError(f"{value} has no place in the {type(model).__name__} that config.json describes")
        # Wrappers may store the decoder outside their base model, whose bare name would then mislead.
        parts[".".join(name.split(".")[:2]) if part == model.base_model_prefix else part] = None
    return list(parts)


def _prefixes(name: str) -> Iterator[str]:
    yield from (name[: dot.start()] for dot in re.finditer(r"\.", name))
    yield name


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
