"""Memory for keys and values, with the graph that was recorded on it.

Recording costs several steps' time, so a small room outlives its cache and serves the next. It is lent again
only once every view of it has gone.
"""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import prod

import numpy as np
import torch

from terrazzo.integrations.transformers.running.decoder import Decoder
from terrazzo.integrations.transformers.running.replay import Replay

_LEAST_CAPACITY = 256
# Past this many sequences, the unfilled part of the cache takes no memory.
_FEW_SEQUENCES = 8
# Past this many, a step is too long for a graph to speed it up, and a graph keeps every layer's temporaries.
MOST_RECORDED_SEQUENCES = 64
# Two, since a cropped cache still holds one room while it is copied into the next.
_KEPT_ROOMS, _KEPT_BYTES = 2, 128 << 20


def capacity_for(sequences: int, length: int) -> int:
    """Tokens of KV cache for each sequence. It fixes the order of attention's sums, so no history counts."""
    least = _LEAST_CAPACITY if sequences <= MOST_RECORDED_SEQUENCES else _LEAST_CAPACITY // 8
    return max(least, 1 << length.bit_length())


def _small_pages(size: int) -> np.typing.NDArray[np.uint8]:
    """Zeros that take memory only where they are written. NumPy would ask for huge pages."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Room:
    """`tensor` is [layers, B, heads, capacity, width]. What lies past a cache's length may be anything."""

    def __init__(self, decoder: Decoder, sequences: int, capacity: int) -> None:
        self.sequences, self.capacity, self._dtype = sequences, capacity, decoder.dtype
        heads, width = decoder.attention.cache_shape
        # With tokens outside heads, the part that a sequence has filled is one run of pages.
        self._is_token_major = sequences > _FEW_SEQUENCES
        inner = (capacity, heads) if self._is_token_major else (heads, capacity)
        self._shape = len(decoder.layers), sequences, *inner, width
        size = prod(self._shape) * decoder.dtype.itemsize
        self._bytes = _small_pages(size) if self._is_token_major else np.zeros(size, np.uint8)
        self.is_small = size <= _KEPT_BYTES
        self.tensor = self._as_tensor(self._bytes)
        self.replay = Replay(decoder, self.tensor)
        self._lease: Callable[[], object] = lambda: None

    def _as_tensor(self, array: np.typing.NDArray[np.uint8]) -> torch.Tensor:
        with torch.inference_mode(False):
            tensor = torch.from_numpy(array).view(self._dtype).view(self._shape)
            return tensor.transpose(2, 3) if self._is_token_major else tensor

    def lend(self) -> torch.Tensor:
        """`tensor` again, but through an array of its own, which lives as long as any view of it does."""
        self._lease = weakref.ref(lease := self._bytes.view())
        return self._as_tensor(lease)

    @property
    def is_lent(self) -> bool:
        return self._lease() is not None


class Rooms:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._lock = decoder, threading.Lock()
        self._kept: deque[Room] = deque(maxlen=_KEPT_ROOMS)

    def lend(self, sequences: int, length: int) -> tuple[Room, torch.Tensor]:
        size = sequences, capacity_for(sequences, length)
        with self._lock:
            for room in self._kept:
                if (room.sequences, room.capacity) == size and not room.is_lent:
                    self._kept.remove(room)
                    break
            else:
                room = Room(self._decoder, *size)
            if room.is_small:
                self._kept.append(room)
            return room, room.lend()
