"""The sizes of a loaded model's matrices: their bits a weight, and the bytes that a decode step reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from terrazzo.models.layers.mlp import Router
from terrazzo.models.model import Model
from terrazzo.models.weights import Embedding, Experts, Matrix
from terrazzo.ops.quantized_tensor import QuantizedTensor


@dataclass(frozen=True)
class Footprint:
    """A model's matrices. An embedding table, of which a step looks up one row, is counted apart.

    Attributes:
        weights: The number of weights that are multiplied, the output matrix included.
        nbytes: Their bytes as they are held, with scales and padding.
        step_bytes: Those that one token reads: of routed experts, only the share that it chooses.
        table_weights: The number of weights in embedding tables, tied or not.
    """

    weights: int
    nbytes: int
    step_bytes: int
    table_weights: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def has_experts(self) -> bool:
        return self.step_bytes < self.nbytes


def footprint_of(model: Model) -> Footprint:
    found = list(_matrices(model, 1.0, set()))
    multiplied = [(matrix, share) for matrix, share in found if share]
    return Footprint(
        sum(prod(matrix.shape) for matrix, _ in multiplied),
        sum(matrix.nbytes for matrix, _ in multiplied),
        round(sum(matrix.nbytes * share for matrix, share in multiplied)),
        sum(prod(matrix.shape) for matrix, share in found if not share),
    )


def _matrices(part: object, share: float, seen: set[int]) -> Iterator[tuple[Matrix, float]]:
    """Yield each matrix under a layer once, with the share of it that a token reads."""
    if id(part) in seen:
        return
    seen.add(id(part))
    if isinstance(part, Embedding):
        yield part.table, 0.0
    elif isinstance(part, QuantizedTensor | np.ndarray):
        if isinstance(part, QuantizedTensor) or (part.ndim > 1 and part.dtype.kind != "i"):
            yield part, share
    elif isinstance(part, list | tuple | dict):
        for each in part.values() if isinstance(part, dict) else part:
            yield from _matrices(each, share, seen)
    elif type(part).__module__.startswith("terrazzo.models."):
        members = getattr(part, "__dict__", {}).values()
        chosen = [each.k / each.layer.out_features for each in members if isinstance(each, Router)]
        for each in members:
            yield from _matrices(each, chosen[0] if isinstance(each, Experts) else share, seen)
