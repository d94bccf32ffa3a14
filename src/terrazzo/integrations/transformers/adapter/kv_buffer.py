"""The KV cache: preallocated buffers, the decode graph of each, and their binding to a `DynamicCache`.

Recording a graph costs several steps, so a small buffer outlives its cache and serves the next one, once
every view of it has gone. Rows are only appended, so a view that a caller keeps stays valid. Any other change
to a cache, as by beam search or `crop`, gives it new tensors, which are copied into a new buffer.

Each sequence has one run of pages. Its page table skips its left padding, for which a page is a single row.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from math import lcm, prod
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

import terrazzo as tz
from terrazzo.host.memory import aligned_bytes, sparse_bytes
from terrazzo.host.tensors import numpy_dtype
from terrazzo.integrations.transformers.adapter.cache_layers import Mirror, Place, held_columns, mirrors_of
from terrazzo.integrations.transformers.adapter.guard import require
from terrazzo.models.batch import Batch, Cache, Indices, Need, PagedCache
from terrazzo.models.rope import Rope
from terrazzo.models.weights import Tensor, view

_PAGE, _MIN_CAPACITY = 16, 256
# A cache under a window has room for at least this many new tokens. Then its last ones move to a new buffer.
_SPARE_ROWS = 1024
# Past this many sequences, the unfilled part of the cache takes no memory.
_MAX_HEAD_MAJOR_BATCH = 8
# Past this many, a step is too long for a graph to speed it up, and a graph keeps every layer's temporaries.
MAX_GRAPH_BATCH = 64
# Two, since a cropped cache still holds one buffer while it is copied into the next.
_KEPT_BUFFERS, _KEPT_BYTES = 2, 128 << 20


class Layout(NamedTuple):
    """A buffer's sizes. A sequence has `capacity` columns, or `recent` ones in the caches with a window."""

    sequences: int
    capacity: int
    recent: int
    is_padded: bool

    def columns(self, window: int | None) -> int:
        return self.recent if window else self.capacity


class _Alike(NamedTuple):
    """The layers that have the same kinds of cache: their indices, and by name the cache of each."""

    indices: list[int]
    caches: dict[str, list[Cache]]


class _Stack:
    """The memory of one kind of cache, seen as [layers, B, rows, *shape], or without rows for states."""

    def __init__(self, cache: Cache, layers: int, layout: Layout) -> None:
        rows = [layout.columns(cache.window) // cache.ratio] if isinstance(cache, PagedCache) else []
        shape, is_many = (
            (layers, layout.sequences, *rows, *cache.shape),
            layout.sequences > _MAX_HEAD_MAJOR_BATCH,
        )
        # Attention reads a head's rows faster as one run. But otherwise a sequence's filled part is one.
        order = (0, 3, 1, 2, 4) if rows and len(shape) == 5 and not is_many else range(len(shape))
        self._shape, self._axes = [shape[axis] for axis in order], np.argsort(order).tolist()
        self._dtype, size = getattr(torch, cache.dtype.name), prod(shape) * cache.dtype.itemsize
        self.bytes = np.frombuffer((sparse_bytes if is_many else aligned_bytes)(size), np.uint8)
        self.array = self.bytes.view(numpy_dtype(cache.dtype)).reshape(self._shape).transpose(self._axes)
        self.address = self.bytes.ctypes.data
        self.lease: Callable[[], object] = lambda: None

    def lend(self) -> torch.Tensor:
        """Return the stack as a tensor. `lease()` is not None as long as that, or any view of it, lives."""
        self.lease = weakref.ref(lease := self.bytes.view())
        return torch.from_numpy(lease).view(self._dtype).view(self._shape).permute(self._axes)


class KVBuffer:
    """The pools of all of a model's caches, undefined past a cache's length.

    Attributes:
        page_sizes: For each window, the tokens of a page.
        recording: The batch, the graph and the logits of a decode step, once one has run.
    """

    def __init__(self, groups: Sequence[_Alike], layout: Layout, ratios: dict[int | None, int]) -> None:
        self.layout = layout
        self.recording: tuple[Batch, tz.Graph, torch.Tensor] | None = None
        least = 1 if layout.is_padded else _PAGE
        self.page_sizes = {window: lcm(least, ratio) for window, ratio in ratios.items()}
        self.stacks = [
            {name: _Stack(caches[0], len(caches), layout) for name, caches in group.caches.items()}
            for group in groups
        ]
        self.pools = {
            cache: self._pool(cache, array)
            for group, stacks in zip(groups, self.stacks, strict=True)
            for name, stack in stacks.items()
            for cache, array in zip(group.caches[name], stack.array, strict=True)
        }
        self.all_stacks = [stack for stacks in self.stacks for stack in stacks.values()]
        self.is_small = sum(each.bytes.size for each in self.all_stacks) <= _KEPT_BYTES

    def _pool(self, cache: Cache, array: Tensor) -> Tensor:
        if not isinstance(cache, PagedCache):
            return array
        return view(array, -1, self.page_sizes[cache.window] // cache.ratio, *cache.shape)

    @property
    def is_lent(self) -> bool:
        return any(each.lease() is not None for each in self.all_stacks)


class Binding:
    """Ties the layers of one `DynamicCache` to the buffer that they view.

    Attributes:
        tables: For each window, the pages of each sequence.
    """

    def __init__(self, pool: "KVBufferPool", buffer: KVBuffer, layers: list[Any], place: Place) -> None:
        self.buffer, self.place, self._layers, self._length = buffer, place, list(layers), -1
        self._recording = self._flags()
        lent = [{name: stack.lend() for name, stack in stacks.items()} for stacks in buffer.stacks]
        self._lent = [tensor for tensors in lent for tensor in tensors.values()]
        self._addresses = [each.address for each in buffer.all_stacks]
        self.tables = {window: self._table(window, ratio) for window, ratio in pool.ratios.items()}
        self._mirrors: list[Mirror] = []
        for (indices, caches), stacks in zip(pool.groups, lent, strict=True):
            own, kinds = [layers[each] for each in indices], {name: each[0] for name, each in caches.items()}
            self._mirrors += mirrors_of(own, stacks, kinds, place, pool.latent_width)

    def _flags(self) -> list[bool]:
        return [getattr(each, "record_past", False) for each in self._layers]

    def _table(self, window: int | None, ratio: int) -> list[Indices]:
        layout, size = self.buffer.layout, self.buffer.page_sizes[window]
        # transformers keeps compressed rows without the padding.
        padding = np.array(self.place.padding)[:, None] * (ratio == 1)
        pages = (padding - (self.place.origin if window else 0)) // size + np.arange(layout.capacity // size)
        run = layout.columns(window) // size
        table = np.where((pages >= 0) & (pages < run), pages + run * np.arange(layout.sequences)[:, None], -1)
        return list(table.astype(np.int32))

    def backs(self, layers: list[Any], length: int) -> bool:
        """Whether the layers still hold what was published, and that has not moved to shared memory."""
        return (
            (layers, length, self._flags()) == (self._layers, self._length, self._recording)
            and all(each.is_current() for each in self._mirrors)
            and list(map(torch.Tensor.data_ptr, self._lent)) == self._addresses
        )

    def load(self, length: int) -> None:
        """Copy into the buffer whatever the layers hold that is not a view of it."""
        for mirror in self._mirrors:
            if length != self._length or not mirror.is_view:
                mirror.load(length)

    def publish(self, length: int) -> None:
        self._length = length
        for mirror in self._mirrors:
            mirror.publish(length)


class KVBufferPool:
    """Binds caches to buffers, and keeps the latest small buffers with their graphs.

    Args:
        layer_needs: Those of the architecture.
        latent_width: In latent attention, how many features of a row transformers calls the key.
    """

    def __init__(self, layer_needs: Sequence[Sequence[Need]], latent_width: int) -> None:
        groups = defaultdict[object, _Alike](lambda: _Alike([], defaultdict(list)))
        self.ratios: dict[int | None, int] = {}
        self._windowed: int | None = None
        for index, needs in enumerate(layer_needs):
            caches = [each for each in needs if not isinstance(each, Rope)]
            group = groups[tuple(tuple(vars(each).values()) for each in caches)]
            group.indices.append(index)
            for cache in caches:
                group.caches[cache.name].append(cache)
                if isinstance(cache, PagedCache):
                    self.ratios[cache.window] = lcm(self.ratios.get(cache.window, 1), cache.ratio)
                    self._windowed = index if cache.window else self._windowed
        self.groups, self.latent_width, self._layers = list(groups.values()), latent_width, len(layer_needs)
        self.is_compressed = any(ratio > 1 for ratio in self.ratios.values())
        self._widest, self._unit = (
            max(filter(None, self.ratios), default=0),
            lcm(_PAGE, *self.ratios.values()),
        )
        self._lock, self._kept = threading.Lock(), deque[KVBuffer](maxlen=_KEPT_BUFFERS)

    def layers_of(self, cache: Any) -> list[Any]:
        """Return the layers of a plain `DynamicCache`, and create them if it has none."""
        reason = f"its {type(cache).__name__} is not a plain DynamicCache"
        require(type(cache) is DynamicCache and not cache.offloading, reason)
        if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
            cache.layers += [DynamicLayer() for _ in range(self._layers)]  # type: ignore[no-untyped-call]
        require(len(cache.layers) == self._layers, reason)
        layers: list[Any] = cache.layers
        return layers

    def bind(
        self, layers: list[Any], past: int, count: int, padding: list[int], previous: Binding | None
    ) -> Binding:
        """Return a binding that holds the `past` columns of the layers, and has room for `count` more."""
        sequences, oldest = len(padding), past
        capacity = recent = self._capacity(sequences, past + count)
        if self._windowed is not None:
            oldest = max(past - max(held_columns(layers[self._windowed]), self._widest - 1), 0)
            recent = min(capacity, self._capacity(sequences, past - oldest + _PAGE + max(count, _SPARE_ROWS)))
        layout, binding = Layout(sequences, capacity, recent, any(padding)), previous
        if not (
            binding
            and (binding.buffer.layout, binding.place.padding) == (layout, padding)
            and past + count <= binding.place.origin + recent
            and binding.backs(layers, past)
        ):
            binding = self._lend(layout, layers, Place(padding, oldest // _PAGE * _PAGE))
        binding.load(past)
        return binding

    def _capacity(self, sequences: int, length: int) -> int:
        """Choose the columns of a sequence. Attention's rounding depends on them, so past calls must not."""
        least = _MIN_CAPACITY if sequences <= MAX_GRAPH_BATCH else _MIN_CAPACITY // 8
        return -(-max(least, 1 << length.bit_length()) // self._unit) * self._unit

    def _lend(self, layout: Layout, layers: list[Any], place: Place) -> Binding:
        with self._lock, torch.inference_mode(False):
            for buffer in self._kept:
                if buffer.layout == layout and not buffer.is_lent:
                    self._kept.remove(buffer)
                    break
            else:
                buffer = KVBuffer(self.groups, layout, self.ratios)
            if buffer.is_small:
                self._kept.append(buffer)
            return Binding(self, buffer, layers, place)
