"""Checks a checkpoint's names against a model's: which tensors are left over, and which make up experts."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import Weight

# Constants that older releases of transformers saved, and that models now compute.
_OBSOLETE = r"(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$"
# Scales for activations and for the KV cache, which no layer has a place for.
_CALIBRATION = r"[._](activation_scale|input_scale_ub|(input|output|kv|[qkv])(_global)?_(scale|zero_point))$"
# A multi-token-prediction layer is numbered after the last decoder layer, and has these beside its parts.
_MTP_PART = re.compile(r"(.*?\.[0-9]+)\.(?:eh_proj|enorm|hnorm)\.")
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_NAMES_SHOWN = 4


def is_obsolete(name: str) -> bool:
    return re.search(_OBSOLETE, name) is not None


def is_set_aside(value: Value, checkpoint: Checkpoint) -> bool:
    """Whether a quantiser added this tensor, and a model that has no place for it computes the same."""
    if value.name.endswith(".bias") and f"{value.name.removesuffix('bias')}qweight" in checkpoint.tensors:
        return not value.tensor.read_widened().any()  # AutoGPTQ used to give every layer a bias
    return checkpoint.is_quantized and re.search(_CALIBRATION, value.name) is not None


def is_router(path: str) -> bool:
    return not _ROUTERS.isdisjoint(path.split("."))


def summarize(names: Iterable[str]) -> str:
    """List a few names for a message, with the numbers of layers and experts starred if they vary."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", name)].append(name)
    labels = [starred if len(group) > 1 else group[0] for starred, group in groups.items()]
    more = f" and {len(labels) - _NAMES_SHOWN} more" if len(labels) > _NAMES_SHOWN else ""
    return ", ".join(repr(label)[1:-1] for label in labels[:_NAMES_SHOWN]) + more


def refuse_order(value: Value, place: str) -> None:
    """Raise if a value's columns are reordered, in a `place` where the activations cannot follow."""
    if value.encoding and value.encoding.order is not None:
        raise ValueError(f"{value.parts['groups']} reorders the columns, which is not supported in {place}")


def check_shape(value: Value, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{value} has shape {list(value.shape)}, but config.json needs {list(shape)}")


class Listed(NamedTuple):
    """One expert's value. `place` is 0 for the gate and 1 for the up, of `places` in all."""

    value: Value
    expert: int
    place: int
    places: int


def stacked(entries: list[Listed], shape: tuple[int, ...], checkpoint: Checkpoint) -> Weight:
    """Join the values of a layer's experts into a stack of `shape`, if all are there and alike."""
    first, experts = entries[0].value, shape[0]
    for value, expert, _, places in entries:
        if expert >= experts:
            raise ValueError(f"{value} has no place: config.json describes {experts} experts")
        check_shape(value, (shape[1] // places, *shape[2:]))
        refuse_order(value, "experts")
        if (value.encoding, value.tensor.dtype) != (first.encoding, first.tensor.dtype):
            raise ValueError(f"{value} is stored unlike {first.name}; a layer's experts should be alike")
    found = {(entry.expert, entry.place): entry.value for entry in entries}
    places = entries[0].places
    for expert in range(experts):
        for place in range(places):
            if (expert, place) not in found:
                raise ValueError(f"{checkpoint.weights_file} has no tensor {_absent(found, expert, place)}")
    members = tuple(tuple(found[expert, place] for place in range(places)) for expert in range(experts))
    return Weight(members, is_listed=True)


def _absent(found: Mapping[tuple[int, int], Value], expert: int, place: int) -> str:
    for (_, other_place), value in found.items():
        if other_place == place:
            return re.sub(r"(.*)\.[0-9]+\.", rf"\1.{expert}.", value.name)
    return f"to pair with {next(iter(found.values())).name}"


def unused_parts(
    used: Collection[str],
    spare: Mapping[str, Value],
    ignored: Collection[str],
    *,
    model: str,
    attributes: Collection[str] = (),
    base: str = "model",
) -> list[str]:
    """Name the subtrees of the checkpoint that hold the `spare` tensors, or raise if one may be needed.

    A subtree can be skipped if it is a multi-token-prediction layer, or lies outside the decoder layers under
    a name that is none of the `attributes` that the class `model` can have. `ignored` tensors are known to be
    unneeded.
    """
    if not spare:
        return []
    occupied = {prefix for name in used for prefix in _prefixes(name)}
    leaves = {name.rpartition(".")[0] for name in used if name.endswith(".weight")}
    mtp_layers = {match[1] for name in spare if (match := _MTP_PART.match(name))}
    parts: dict[str, None] = {}
    for name, value in spare.items():
        part = next((prefix for prefix in _prefixes(name) if prefix not in occupied), name)
        parent, _, last = part.rpartition(".")
        is_foreign = not (last in attributes or parent in leaves or any(map(str.isdigit, part.split("."))))
        if not (is_foreign or part in mtp_layers or name in ignored):
            raise ValueError(f"{value} has no place in the {model} that config.json describes")
        # Wrappers may store the decoder outside their base model, whose bare name would then mislead.
        parts[".".join(name.split(".")[:2]) if part == base else part] = None
    return list(parts)


def _prefixes(name: str) -> Iterator[str]:
    yield from (name[: dot.start()] for dot in re.finditer(r"\.", name))
    yield name
