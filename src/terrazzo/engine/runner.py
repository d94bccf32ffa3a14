"""Runs a model's steps on the pools of its KV cache: decode as a replayed graph, and the rest eagerly.

`Runner.run` and `Runner.copy_page` are all that the engine does to a device's model and pools, and they take
plain data. So under tensor parallelism, each rank needs only to be given the same calls in the same order.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from terrazzo.engine.cache_layout import CacheLayout, Group
from terrazzo.engine.placement import Placement
from terrazzo.engine.sequence import Sequence
from terrazzo.formats.dtypes import float32
from terrazzo.host.memory import Recycler, recycling
from terrazzo.host.provider import chosen_target
from terrazzo.models.batch import Batch, Cache
from terrazzo.models.model import Model
from terrazzo.models.weights import Tensor
from terrazzo.runtime.devices import chosen_device
from terrazzo.runtime.streams.dispatch import copy
from terrazzo.runtime.streams.graph import Graph

S = TypeVar("S", bound=Sequence)

MAX_GRAPHS = 32
# Recording costs a few steps, so it waits until a size has come up this often.
_EAGER_STEPS = 2
_MIN_BUCKET = 256


class Step(NamedTuple):
    """The arguments of `Batch.write`. `output_counts` says how many of `outputs` each sequence has."""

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
        windows = [group.window for group in layout.groups if group.page_size]
        step = cls(array("i"), [*counts.values()], [], {window: [] for window in windows}, [], [], [])
        for sequence, count in counts.items():
            length = sequence.computed + count
            rows = max(min(length - sequence.first_output, count), 1)
            step.tokens.extend(sequence.tokens[sequence.computed : length])
            step.lengths.append(length)
            step.state_slots.append(sequence.state_slot)
            step.outputs.extend(range(len(step.tokens) - rows, len(step.tokens)))
            step.output_counts.append(rows)
            for group, table in zip(layout.groups, sequence.tables, strict=False):
                step.tables[group.window].append(table[: -(-length // group.page_size)])
        return step


@dataclass
class _Decode:
    """The inputs of the decode steps of one size, and in time their graph."""

    batch: Batch
    logits: Tensor
    graph: Graph | None = None
    uses: int = 0


class Runner:
    """A model, its pools and its graphs."""

    def __init__(self, model: Model, layout: CacheLayout, placement: Placement) -> None:
        self.model, self.layout, self._placement, self._needs = model, layout, placement, model.needs
        self.pools = {cache: self._pool(group, cache) for group in layout.groups for cache in group.dtypes}
        self._logits = placement.empty((layout.max_sequences, model.vocab_size), float32)
        self._decodes: OrderedDict[Hashable, _Decode] = OrderedDict()
        # No result outlives its step, so all graphs share their memory.
        self._eager_memory, self._graph_memory = Recycler(), Recycler(reuses_in_graphs=True)

    def _pool(self, group: Group, cache: Cache) -> Tensor:
        shape, dtype = (group.pages, *group.page_shape(cache)), group.dtypes[cache]
        if self._placement.device is not None or not group.page_size or len(cache.shape) != 2:
            return self._placement.empty(shape, dtype)
        # Head-major: a CPU thread attends with one KV head at a time, and its prefetcher wants long runs.
        pages, rows, heads, width = shape
        return self._placement.empty((heads, pages, rows, width), dtype).transpose(1, 2, 0, 3)

    def run(self, step: Step) -> Tensor:
        """Extend the caches, and return the logits of `step.outputs`, which last until the next step."""
        sizes = len(step.counts), len(step.tokens), len(step.outputs), _bucket(max(step.lengths))
        decode = self._decode(sizes) if sizes[0] == sizes[1] else None
        batch = decode.batch if decode else self._batch(*sizes)
        batch.write(*step[:4], state_slots=step.state_slots, outputs=step.outputs)
        if decode is None or decode.uses < _EAGER_STEPS:
            with recycling(self._eager_memory):
                logits = self._forward(batch)
            if decode:
                decode.uses += 1
            return logits
        if decode.graph is None:
            with recycling(self._graph_memory), Graph().record() as graph:
                copy(decode.logits, self._forward(batch))
            decode.graph = graph
        else:
            decode.graph.replay()
        return decode.logits

    def copy_page(self, group: int, source: int, destination: int) -> None:
        """Copy one page, or one recurrent state, in every cache of a group."""
        for cache in self.layout.groups[group].dtypes:
            copy(self.pools[cache][destination], self.pools[cache][source])

    def _forward(self, batch: Batch) -> Tensor:
        if batch.device_buffer is not batch.buffer:
            copy(batch.device_buffer, batch.buffer)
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

    def _decode(self, sizes: tuple[int, int, int, int]) -> _Decode:
        # A graph runs wherever it was recorded, so one from outside `tz.emulate` does not serve inside.
        key = sizes, chosen_target.get(), chosen_device.get()
        if key not in self._decodes:
            if len(self._decodes) >= MAX_GRAPHS:
                self._decodes.popitem(last=False)
            self._decodes[key] = _Decode(self._batch(*sizes), self._logits[: sizes[0]])
        self._decodes.move_to_end(key)
        return self._decodes[key]


def _bucket(length: int) -> int:
    return max(_MIN_BUCKET, 1 << (length - 1).bit_length())
