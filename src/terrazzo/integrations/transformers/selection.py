"""Which of a model's matrices to quantise."""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from terrazzo.integrations.transformers.skeleton import Skeleton

# Routers are tiny, and a small error in one picks another expert.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


@dataclass(frozen=True)
class Selection:
    """Both by the checkpoint's own names."""

    weights: frozenset[str]
    float_modules: list[str]


def select(skeleton: Skeleton) -> Selection:
    _refuse_other_matrices(skeleton)
    model = skeleton.model
    if skeleton.is_recurrent:
        raise ValueError(f"{type(model).__name__} cannot be quantised: recurrent models are not supported")
    keep_float = _ROUTERS.union(model._keep_in_fp32_modules or (), model._keep_in_fp32_modules_strict or ())
    uses = Counter(tensor.name for tensor in skeleton.sources.values())
    weights, float_modules = set(), set()
    for key, tensor in skeleton.sources.items():
        if not key.endswith(".weight"):
            continue
        tied = uses[tensor.name] > 1
        is_output = skeleton.owner(key) is model.get_output_embeddings()  # type: ignore[no-untyped-call]
        sensitive = any(f".{name}." in f".{key}" for name in keep_float)
        if skeleton.is_linear_weight(key) and not (tied or is_output or sensitive):
            weights.add(tensor.name)
        else:
            # A tied output matrix has no name in the checkpoint, but readers must still skip it.
            float_modules.add((key if tied else tensor.name).removesuffix(".weight"))
    if not weights:
        raise ValueError(f"{skeleton.checkpoint.folder} has no Linear layers to quantise")
    # Readers skip everything beneath a listed module.
    leaves = [
        module for module in float_modules if not any(name.startswith(f"{module}.") for name in weights)
    ]
    return Selection(frozenset(weights), sorted(leaves))


def _refuse_other_matrices(skeleton: Skeleton) -> None:
    for key, parameter in skeleton.model.named_parameters():
        owner = skeleton.owner(key)
        is_matrix = sum(size > 1 for size in parameter.shape) > 1
        is_norm = "Norm" in type(owner).__name__
        if is_matrix and not (skeleton.is_linear_weight(key) or isinstance(owner, nn.Embedding) or is_norm):
            raise ValueError(
                f"{type(skeleton.model).__name__} cannot be quantised: {skeleton.sources[key]} "
                f"belongs to a {type(owner).__name__}, and only Linear layers are supported"
            )
