"""Warnings about the parts of a loaded model that take more time or memory than they might."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any

from terrazzo.diagnostics import warn_once
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.naming import summarize
from terrazzo.integrations.transformers.skeleton import Skeleton, is_router
from terrazzo.ops import QuantizedTensor

# Repeating f32 scales over groups narrower than this adds a quarter of a byte, or more, to each weight.
_NARROW_GROUP = 32
# Short convolutions, position biases and the like make up less of a model, and are not worth a warning.
_NEGLIGIBLE_SHARE = 0.01


def warn_of_slow_paths(skeleton: Skeleton, loaded: Mapping[str, Any]) -> None:
    keys_by_reason = defaultdict(list)
    for key in skeleton.slots:
        if key in loaded and (reason := _slow_path(skeleton, key, loaded[key])):
            keys_by_reason[reason].append(key)
    sizes = {key: prod(shape) for key, shape in skeleton.shapes.items()}
    for reason, keys in keys_by_reason.items():
        if sum(sizes[key] for key in keys) > _NEGLIGIBLE_SHARE * sum(sizes.values()):
            warn_once("%s: %s: %s", type(skeleton.model).__name__, summarize(keys), reason)


def _slow_path(skeleton: Skeleton, key: str, value: Any) -> str | None:
    weight = skeleton.weights[key]
    if isinstance(value, QuantizedTensor):
        stored, width = skeleton.block(key), value.scheme.block[1]
        if width is not None and width < _NARROW_GROUP and width != stored[1]:
            return (
                f"scales are repeated for every {width} weights, since no wider group fits the stored blocks"
            )
        return None
    if skeleton.is_foreign_matrix(key) and not is_router(key):
        return f"left to PyTorch, in {value.dtype}, since {_why_foreign(skeleton, key)}"
    if (
        (read := skeleton.reads.get(key))
        and value.ndim > 1
        and value.itemsize > weight.first.tensor.numpy_dtype.itemsize
    ):
        return f"expanded to {value.dtype}, since the model's code reads the weight's {read}"
    return None


def _why_foreign(skeleton: Skeleton, key: str) -> str:
    owner = skeleton.owner(key)
    if skeleton.is_recurrent:
        return "recurrent models compute with their matrices directly"
    if len(skeleton.shapes[key]) == 3 and (obstacle := Experts.obstacle(owner)):
        return obstacle
    return f"{type(owner).__name__} is neither a plain Linear layer nor plain experts"
