"""The KV cache: preallocated buffers, the decode graph of each, and the views that a `DynamicCache` holds.

Recording a graph costs several steps, so a small buffer outlives its cache and serves the next one, once
every view of it has gone. A buffer is only appended to, so a view that a caller keeps stays valid. Any other
change to a cache, as by beam search or `crop`, gives it new tensors, which are copied into a new buffer.
"""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import prod
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

import terrazzo as tz
from terrazzo.integrations.transformers.running.decoder import Decoder, Indices, is_static
from terrazzo.integrations.transformers.running.fast_path import are_plain

# RoPE's angles are computed for this many steps at a time.
_STEPS_AHEAD = 128
_MIN_CAPACITY = 256
# Past this many sequences, the unfilled part of the cache takes no memory.
_MAX_HEAD_MAJOR_BATCH = 8
# Past this many, a step is too long for a graph to speed it up, and a graph keeps every layer's temporaries.
MAX_GRAPH_BATCH = 64
# Two, since a cropped cache still holds one buffer while it is copied into the next.
_KEPT_BUFFERS, _KEPT_BYTES = 2, 128 << 20
_KEYS, _VALUES = attrgetter("keys"), attrgetter("values")


class DecodeGraph:
    """A decode step as one `tz.Graph`, which serves every cache that lies in the same buffer."""

    def __init__(self, decoder: Decoder, cache: torch.Tensor) -> None:
        self._decoder, self._cache, sequences = decoder, cache, cache.shape[1]
        self._step = decoder.new_step(sequences, 1)
        self._ahead = _STEPS_AHEAD if is_static(decoder.rotary) else 1
        self._tables = np.zeros((2, sequences * self._ahead, len(decoder.rotary.inv_freq)), np.float32)
        self._first_rows = np.arange(sequences) * self._ahead
        self._rows = self._first_rows.copy()
        self._step.angles = *torch.from_numpy(self._tables), torch.from_numpy(self._rows)
        self._first_positions: Indices | None = None
        self._frequencies = decoder.rotary.inv_freq.clone()
        self._graph: tz.Graph | None = None

    def _select_angles(self, positions: Indices) -> None:
        frequencies = self._decoder.rotary.inv_freq
        if self._first_positions is not None and self._ahead > 1 and frequencies.equal(self._frequencies):
            steps = positions - self._first_positions
            if all(0 <= each < self._ahead for each in steps.tolist()):
                np.add(self._first_rows, steps, out=self._rows)
                return
        tables = self._decoder.angles(torch.from_numpy(positions[:, None] + np.arange(self._ahead)))
        self._first_positions = None  # so that an interrupt leaves the tables invalid, and not mislabelled
        self._tables[:], self._rows[:] = [each.numpy() for each in tables], self._first_rows
        self._frequencies = frequencies.clone()
        self._first_positions = positions.copy()

    def __call__(
        self, tokens: Indices, positions: Indices, past: int, padding: Indices | int
    ) -> torch.Tensor:
        """Run one step, recording the graph the first time, and return the unscaled logits."""
        decoder, step = self._decoder, self._step
        step.write(tokens, past, padding)
        decoder.attention.prepare(step, self._cache.shape[-2])
        self._select_angles(positions[:, 0])
        if self._graph is None:
            graph = tz.Graph()
            with graph.record():
                self._logits = decoder.unscaled_logits(decoder.hidden_states(step, self._cache))
            self._graph = graph
        else:
            self._graph.replay()
        return self._logits.clone()


def capacity_for(sequences: int, length: int) -> int:
    """Choose a buffer's tokens per sequence. Attention's rounding depends on it, so past calls must not."""
    least = _MIN_CAPACITY if sequences <= MAX_GRAPH_BATCH else _MIN_CAPACITY // 8
    return max(least, 1 << length.bit_length())


def _small_pages(size: int) -> np.typing.NDArray[np.uint8]:
    """Allocate zeros that take memory only where they are written; NumPy would ask for huge pages."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class KVBuffer:
    """Keys and values, [layers, B, heads, capacity, width], undefined past a cache's length."""

    def __init__(self, decoder: Decoder, sequences: int, capacity: int) -> None:
        self.sequences, self.capacity, self._dtype = sequences, capacity, decoder.dtype
        heads, width = decoder.attention.cache_shape
        # With tokens outside heads, the part that a sequence has filled is one run of pages.
        self._is_token_major = sequences > _MAX_HEAD_MAJOR_BATCH
        inner = (capacity, heads) if self._is_token_major else (heads, capacity)
        self._shape = len(decoder.layers), sequences, *inner, width
        size = prod(self._shape) * decoder.dtype.itemsize
        self._bytes = _small_pages(size) if self._is_token_major else np.zeros(size, np.uint8)
        self.is_small = size <= _KEPT_BYTES
        self.tensor = self._as_tensor(self._bytes)
        self.decode = DecodeGraph(decoder, self.tensor)
        self._lease: Callable[[], object] = lambda: None

    def _as_tensor(self, array: np.typing.NDArray[np.uint8]) -> torch.Tensor:
        with torch.inference_mode(False):
            tensor = torch.from_numpy(array).view(self._dtype).view(self._shape)
            return tensor.transpose(2, 3) if self._is_token_major else tensor

    def lend(self) -> torch.Tensor:
        """Return a view of `tensor`. The buffer `is_lent` as long as that view, or any view of it, lives."""
        self._lease = weakref.ref(lease := self._bytes.view())
        return self._as_tensor(lease)

    @property
    def is_lent(self) -> bool:
        return self._lease() is not None


class KVBufferPool:
    """Lends buffers, and keeps the latest small ones with their graphs."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._lock = decoder, threading.Lock()
        self._kept: deque[KVBuffer] = deque(maxlen=_KEPT_BUFFERS)

    def lend(self, sequences: int, length: int) -> tuple[KVBuffer, torch.Tensor]:
        size = sequences, capacity_for(sequences, length)
        with self._lock:
            for buffer in self._kept:
                if (buffer.sequences, buffer.capacity) == size and not buffer.is_lent:
                    self._kept.remove(buffer)
                    break
            else:
                buffer = KVBuffer(self._decoder, *size)
            if buffer.is_small:
                self._kept.append(buffer)
            return buffer, buffer.lend()


def layers_of(cache: Any, count: int) -> list[Any] | None:
    """Return the layers of a plain `DynamicCache`, creating them if it has none; None for other caches."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [DynamicLayer() for _ in range(count)]  # type: ignore[no-untyped-call]
    is_plain = len(cache.layers) == count and set(map(type, cache.layers)) == {DynamicLayer}
    return cache.layers if is_plain else None


class CacheBinding:
    """Ties one `DynamicCache` to the buffer that its layers view."""

    def __init__(self, decoder: Decoder, buffer: KVBuffer, lent: torch.Tensor) -> None:
        self.buffer, self.length = buffer, 0
        with torch.inference_mode(False):
            self._halves = decoder.attention.keys_and_values(lent)
        self._published: list[tuple[torch.Tensor, ...]] = []

    def backs(self, layers: list[Any]) -> bool:
        """Whether the layers still hold the published views, and those have not moved to shared memory."""
        keys, values = self._published
        return (
            all(map(is_, map(_KEYS, layers), keys))
            and all(map(is_, map(_VALUES, layers), values))
            and self._halves[0].data_ptr() == self.buffer.tensor.data_ptr()
        )

    def fits(self, sequences: int, length: int) -> bool:
        return (self.buffer.sequences, self.buffer.capacity) == (sequences, capacity_for(sequences, length))

    def copy_from(self, layers: list[Any], length: int) -> bool:
        """Copy the layers' keys and values into the buffer. False if their shapes or types do not fit."""
        if length == 0:
            return not any(each.get_seq_length() for each in layers)
        for half, getter in zip(self._halves, (_KEYS, _VALUES), strict=True):
            for ours, theirs in zip(half[..., :length, :], map(getter, layers), strict=True):
                if not are_plain(theirs) or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
                    return False
                ours.copy_(theirs.detach())
        return True

    def publish(self, layers: list[Any], length: int) -> None:
        """Give the layers views of `length` tokens, in such a way that Ctrl-C leaves a valid state."""
        self._published, self.length = [half.narrow(-2, 0, length).unbind() for half in self._halves], length
        for layer, keys, values in zip(layers, *self._published, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
