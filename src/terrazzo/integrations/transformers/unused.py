"""Telling tensors that the text model does not need from those that a wrong config leaves over."""

import dis
import inspect
import re
from collections.abc import Collection, Iterator, Mapping

from torch import nn
from transformers import PreTrainedModel

from terrazzo.checkpoints.values import Value
from terrazzo.integrations.transformers.architectures import NotLoaded

# A multi-token-prediction layer is numbered after the last decoder layer, and has these beside its parts.
_MTP_PART = re.compile(r"(.*?\.[0-9]+)\.(?:eh_proj|enorm|hnorm)\.")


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
    """What the constructors of the modules outside the layer stacks can assign, whatever the config."""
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
