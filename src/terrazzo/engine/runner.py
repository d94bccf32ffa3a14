"""Runs a model's steps on the pools of its KV cache: decode as a replayed graph, and the rest eagerly.

A `Runner`'s `run`, `decode` and `copy_page` are all that the engine does to a model and its pools, and they
take plain data. So under tensor parallelism, each rank needs only the same calls in the same order.
"""

from array import array
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from itertools import chain
from struct import Struct
from typing import NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from terrazzo.engine.cache_layout import CacheLayout, Group
from terrazzo.engine.placement import Placement
from terrazzo.engine.sequence import Sequence
from terrazzo.formats.dtypes import float32
from terrazzo.host.memory import Recycler, recycling
from terrazzo.models.batch import Batch, Cache
from terrazzo.models.model import Model
from terrazzo.models.weights import Tensor
from terrazzo.ops.sampling.draw import sample
from terrazzo.runtime.streams.backlog import deferring
from terrazzo.runtime.streams.dispatch import copy
from terrazzo.runtime.streams.graph import Graph

S = TypeVar("S", bound=Sequence)

MAX_GRAPHS = 32
# Recording costs a few steps, so it waits until a size has come up this often.
_EAGER_STEPS = 2
_MIN_BUCKET = 256


# The arguments of `tz.ops.sample` for one row: a uniform number, the temperature, top-p, min-p and top-k.
Draw: TypeAlias = tuple[float, float, float, float, int]


class Step(NamedTuple):
    """The arguments of `Batch.write`, and for each sequence how many of `outputs` are its own."""

    tokens: "array[int]"
    counts: list[int]
    lengths: list[int]
    tables: "dict[int | None, list[array[int]]]"
    state_slots: list[int]
    outputs: list[int]
    output_counts: list[int]

    @classmethod
    def of(cls, counts: Mapping[S, int], layout: CacheLayout) -> Self:
        """The step that computes the next tokens of each sequence. Each has logits at least for its last."""
        step = cls(array("i"), [*counts.values()], [], {}, [], [], [])
        for sequence, count in counts.items():
            length = sequence.computed + count
            rows = 1 if count == 1 else max(min(length - sequence.first_output, count), 1)
            step.tokens.extend(sequence.tokens[sequence.computed : length])
            step.lengths.append(length)
            step.state_slots.append(sequence.state_slot)
            step.outputs.extend(range(len(step.tokens) - rows, len(step.tokens)))
            step.output_counts.append(rows)
            for at, table in enumerate(sequence.tables):
                group = layout.groups[at]
                step.tables.setdefault(group.window, []).append(table[: -(-length // group.page_size)])
        return step


class _Decode:
    """The decode steps of one size: their inputs and results, at fixed addresses, and in time their graph.

    They fill `logits`; or, if that is None, they draw `tokens`.
    """

    def __init__(self, batch: Batch, logits: Tensor | None, placement: Placement) -> None:
        self.batch, self.logits, B = batch, logits, batch.tokens.shape[0]
        self.graph: Graph | None = None
        self.uses = 0
        self.tokens, self.draws = np.zeros(B, np.int32), np.zeros((5, B), np.int32)
        self._device_draws = placement.upload(self.draws)
        self._pack = partial(Struct(f"={4 * B}f{B}i").pack_into, self.draws.data, 0)

    def write_draws(self, draws: list[Draw]) -> None:
        self._pack(*chain(*zip(*draws, strict=True)))

    def finish(self, logits: Tensor) -> None:
        if self.logits is not None:
            copy(self.logits, logits)
            return
        draws = _mirrored(self._device_draws, self.draws)
        uniforms, temperature, top_p, min_p = (draws[at].view(np.float32) for at in range(4))
        copy(
            self.tokens,
            sample(logits, uniforms, temperature=temperature, top_k=draws[4], top_p=top_p, min_p=min_p),
        )


class Runner:
    """A model, its pools and its graphs."""

    def __init__(self, model: Model, layout: CacheLayout, placement: Placement) -> None:
        self.model, self.layout, self._placement, self._needs = model, layout, placement, model.needs
        self.pools = {cache: self._pool(group, cache) for group in layout.groups for cache in group.dtypes}
        self._logits = placement.empty((layout.max_sequences, model.vocab_size), float32)
        self._decodes: OrderedDict[tuple[int, int, bool], _Decode] = OrderedDict()
        # No result outlives its step, so all graphs share their memory.
        self._eager_memory, self._graph_memory = (Recycler(reuses_in_graphs=True) for _ in range(2))

    def _pool(self, group: Group, cache: Cache) -> Tensor:
        shape, dtype = (group.pages, *group.page_shape(cache)), group.dtypes[cache]
        if self._placement.device is not None or not group.page_size or len(cache.shape) != 2:
            return self._placement.empty(shape, dtype)
        # Head-major: a CPU thread attends with one KV head at a time, and its prefetcher wants long runs.
        pages, rows, heads, width = shape
        return self._placement.empty((heads, pages, rows, width), dtype).transpose(1, 2, 0, 3)

    def run(self, step: Step) -> Tensor:
        """Extend the caches, and return the logits of `step.outputs`, which last until the next step."""
        if len(step.tokens) == len(step.counts):
            return self._run_decode(step, None).logits
        batch = self._batch(len(step.counts), len(step.tokens), len(step.outputs), _bucket(max(step.lengths)))
        batch.write(*step[:4], state_slots=step.state_slots, outputs=step.outputs)
        # A GPU's launches are queued in any case.
        with (recycling if self._placement.device else deferring)(self._eager_memory):
            return self._forward(batch)

    def decode(self, step: Step, draws: list[Draw]) -> list[int]:
        """Run a step of one token a sequence, and sample in the same graph. A token of -1 means NaN."""
        tokens: list[int] = self._run_decode(step, draws).tokens.tolist()
        return tokens

    def _run_decode(self, step: Step, draws: list[Draw] | None) -> _Decode:
        decode = self._decode(len(step.tokens), _bucket(max(step.lengths)), draws is None)
        decode.batch.write_decode(step.tokens, step.lengths, step.tables, step.state_slots)
        if draws is not None:
            decode.write_draws(draws)
        if decode.graph is not None:
            decode.graph.replay()
        elif decode.uses < _EAGER_STEPS:
            with recycling(self._eager_memory):
                decode.finish(self._forward(decode.batch))
            decode.uses += 1
        else:
            with recycling(self._graph_memory), Graph().record() as graph:
                decode.finish(self._forward(decode.batch))
            decode.graph = graph
        return decode

    def copy_page(self, group: int, source: int, destination: int) -> None:
        """Copy one page, or one recurrent state, in every cache of a group."""
        for cache in self.layout.groups[group].dtypes:
            copy(self.pools[cache][destination], self.pools[cache][source])

    def _forward(self, batch: Batch) -> Tensor:
        _mirrored(batch.device_buffer, batch.buffer)
        return self.model(batch)

    def _batch(self, sequences: int, tokens: int, outputs: int, max_length: int) -> Batch:
        return Batch(
            self._needs,
            self.pools,
            sequences=sequences,
            tokens=tokens,
            outputs=outputs,
            max_length=max_length,
            mirror=self._placement.upload,
        )

    def _decode(self, B: int, max_length: int, keeps_logits: bool) -> _Decode:
        key = B, max_length, keeps_logits
        if key not in self._decodes:
            if len(self._decodes) >= MAX_GRAPHS:
                self._decodes.popitem(last=False)
            logits = self._logits[:B] if keeps_logits else None
            self._decodes[key] = _Decode(self._batch(B, B, B, max_length), logits, self._placement)
        self._decodes.move_to_end(key)
        return self._decodes[key]


def _mirrored(mirror: Tensor, buffer: Tensor) -> Tensor:
    """Bring a device's copy of a host buffer up to date. On the CPU, the two are one."""
    if mirror is not buffer:
        copy(mirror, buffer)
    return mirror


def _bucket(length: int) -> int:
    return max(_MIN_BUCKET, 1 << (length - 1).bit_length())
