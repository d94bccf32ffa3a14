"""The part of a tensor that one process reads."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from terrazzo.checkpoints.tensors import Array

# For each axis, the runs to keep, one after another, or None for all of it.
Share: TypeAlias = tuple[Sequence[range] | None, ...]


def indices_of(share: Share | None, shape: tuple[int, ...], name: str) -> list[Array]:
    """For each axis, what is kept."""
    share = (None,) * len(shape) if share is None else share
    if len(share) != len(shape):
        raise ValueError(f"the share of {name} has {len(share)} axes, but its shape is {list(shape)}")
    indices = []
    for runs, size in zip(share, shape, strict=True):
        kept = np.arange(size) if runs is None else np.array([index for run in runs for index in run], int)
        if runs is not None and not (len(kept) and kept.min() >= 0 and kept.max() < size):
            raise ValueError(f"the share {share} of {name} is empty, or not within its shape {list(shape)}")
        indices.append(kept)
    return indices


def as_slice(indices: Array) -> slice | Array:
    """Indexing with a slice copies nothing."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if len(indices) and step > 0 and (np.diff(indices) == step).all():
        return slice(int(indices[0]), int(indices[-1]) + 1, step)
    return indices
