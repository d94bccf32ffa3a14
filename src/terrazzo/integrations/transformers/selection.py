"""Which of a model's matrices to quantise, and into which format."""

from collections import Counter
from math import prod

from torch import nn

from terrazzo.checkpoints.convert import Conversion
from terrazzo.checkpoints.quantizing import Target, experts_only_target, target_for
from terrazzo.formats import Scheme
from terrazzo.integrations.transformers.skeleton import Skeleton

# Routers are tiny, and a small error in one picks another expert.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def select(skeleton: Skeleton, scheme: Scheme) -> Conversion:
    """Its weights are by the keys of the model's state dict."""
    if skeleton.is_recurrent:
        name = type(skeleton.model).__name__
        raise ValueError(f"{name} cannot be quantised: recurrent models are not supported")
    _refuse_other_matrices(skeleton)
    keys, target = _with_target(skeleton, _candidates(skeleton), scheme)
    weights = {key: skeleton.weights[key] for key in keys if target.can_hold(skeleton.shapes[key][-1])}
    misfits = [value.name for key in keys if key not in weights for value in skeleton.weights[key].values]
    if not weights:
        reason = f"whose rows are a multiple of {target.encoding.block[1]} long" if keys else "to quantise"
        raise ValueError(f"{skeleton.checkpoint.folder} has no Linear layers or experts {reason}")
    settings = target.settings(target.encoding, _float_modules(skeleton, set(weights)))
    return Conversion(target, weights, misfits, settings)


def _candidates(skeleton: Skeleton) -> list[str]:
    model = skeleton.model
    keep_float = _ROUTERS.union(model._keep_in_fp32_modules or (), model._keep_in_fp32_modules_strict or ())
    output = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    uses = Counter(weight.first.name for weight in skeleton.weights.values())
    return [
        key
        for key in skeleton.slots
        if skeleton.is_matrix(key)
        and uses[skeleton.weights[key].first.name] == 1
        and skeleton.owner(key) is not output
        and not any(f".{name}." in f".{key}" for name in keep_float)
    ]


def _with_target(skeleton: Skeleton, keys: list[str], scheme: Scheme) -> tuple[list[str], Target]:
    transposed = [key for key in keys if skeleton.weights[key].is_transposed]
    if not transposed:
        return keys, target_for(scheme, {skeleton.shapes[key][-1] for key in keys})
    if scheme != "mxfp4":
        raise ValueError(
            f"scheme is {scheme.name!r}, but {skeleton.weights[transposed[0]]} is transposed, "
            "and checkpoints hold such experts only in mxfp4"
        )
    return transposed, experts_only_target(scheme)


def _float_modules(skeleton: Skeleton, quantized: set[str]) -> list[str]:
    """Some readers look for the checkpoint's names, and some for the model's."""

    def modules(keys: set[str]) -> set[str]:
        stored = [value.name for key in keys for value in skeleton.weights[key].values]
        return {name.rpartition(".")[0] for name in (*keys, *stored)}

    floats = {key for key in skeleton.weights if key.endswith(".weight") or skeleton.is_matrix(key)}
    # Readers skip everything beneath a listed module.
    words = [module.split(".") for module in modules(quantized)]
    parents = {".".join(each[:count]) for each in words for count in range(len(each) + 1)}
    return sorted(modules(floats - quantized) - parents)


def _refuse_other_matrices(skeleton: Skeleton) -> None:
    """A few, such as routers and short convolutions, can stay as they are."""
    sizes = {key: prod(shape) for key, shape in skeleton.shapes.items() if key in skeleton.weights}
    ours = {key for key in sizes if skeleton.is_matrix(key)}
    others = [
        key
        for key in sizes
        if len(skeleton.shapes[key]) > 1
        and key not in ours
        and not isinstance(skeleton.owner(key), nn.Embedding)
    ]
    output = skeleton.model.get_output_embeddings()  # type: ignore[no-untyped-call]
    if sum(sizes[key] for key in others) > sum(
        sizes[key] for key in ours if skeleton.owner(key) is not output
    ):
        largest = max(others, key=sizes.__getitem__)
        raise ValueError(
            f"{type(skeleton.model).__name__} cannot be quantised: {skeleton.weights[largest]} belongs to a "
            f"{type(skeleton.owner(largest)).__name__}, but only Linear layers and experts are supported"
        )
