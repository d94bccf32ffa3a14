"""How far one model's predictions are from another's: the KL divergence over passages of text."""

from collections.abc import Mapping, Sequence
from math import lcm
from typing import Any

import numpy as np

from terrazzo.checkpoints.tensors import Array
from terrazzo.formats.dtypes import DType
from terrazzo.host.memory import aligned_empty
from terrazzo.host.tensors import numpy_dtype
from terrazzo.models.batch import Batch, Cache, PagedCache, StateCache
from terrazzo.models.model import Model

_PAGE_TOKENS = 16
# So few rows of logits stay in the CPU's caches.
_ROWS = 4


def prefill(
    model: Model,
    passages: Sequence[Sequence[int]],
    rows: range | None = None,
    dtypes: Mapping[Cache, DType] | None = None,
) -> Array:
    """Run passages from their start, in one step on the CPU, and return the logits of `rows`, or of all.

    No later step reads the caches, so all layers share the memory of one's. A cache has its own dtype,
    or that in `dtypes`.
    """
    B, lengths = len(passages), [len(each) for each in passages]
    paged = [each for each in model.needs if isinstance(each, PagedCache)]
    page = lcm(_PAGE_TOKENS, *(each.ratio for each in paged))
    table = np.arange(B * -(-max(lengths) // page)).reshape(B, -1)
    memory: dict[tuple[int, tuple[int, ...], DType], Array] = {}
    pools: dict[Cache, Array] = {}
    for needs in model.layer_needs:
        for place, cache in enumerate(needs):
            if isinstance(cache, PagedCache | StateCache):
                leading = (table.size, page // cache.ratio) if isinstance(cache, PagedCache) else (B,)
                dtype = dtypes[cache] if dtypes else cache.dtype
                if (key := (place, (*leading, *cache.shape), dtype)) not in memory:
                    memory[key] = aligned_empty(key[1], numpy_dtype(dtype))
                pools[cache] = memory[key]
    T, outputs = sum(lengths), range(sum(lengths)) if rows is None else rows
    batch = Batch(model.needs, pools, sequences=B, tokens=T, outputs=len(outputs), max_length=max(lengths))
    tables: dict[int | None, Any] = {each.window: table for each in paged}
    batch.write(np.concatenate(passages), lengths, lengths, tables, state_slots=range(B), outputs=outputs)
    logits: Array = model(batch)
    return logits


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def divergences(reference: Array, logits: Array) -> Array:
    """Return KL(reference || other) in nats, for each row of two arrays of logits."""
    result = np.empty(len(logits))
    for start in range(0, len(logits), _ROWS):
        p, q = (log_softmax(each[start : start + _ROWS]) for each in (reference, logits))
        result[start : start + _ROWS] = (np.exp(p) * (p - q)).sum(axis=-1)
    return result


def mean_divergences(pairs: Sequence[tuple[Model, Model]], passages: Sequence[Sequence[int]]) -> list[float]:
    """Return each pair's mean KL(first || second), over every token of the passages."""
    models, totals = dict.fromkeys(model for pair in pairs for model in pair), np.zeros(len(pairs))
    for passage in passages:
        logits = {model: prefill(model, [passage]) for model in models}
        totals += [divergences(logits[first], logits[second]).sum() for first, second in pairs]
        logits.clear()  # Before the next are computed.
    return [float(total) / sum(map(len, passages)) for total in totals]
