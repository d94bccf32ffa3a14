"""Memory for keys and values, with the graph that was recorded on it.

Recording costs several steps' time, so a small room outlives its cache and serves the next. It is lent again
only once every view of it has gone.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from math import prod

import numpy as np
import torch

from terrazzo.integrations.transformers.running.decoder import Decoder
from terrazzo.integrations.transformers.running.replay import Replay

_LEAST_CAPACITY = 256
# Two, since a cropped cache still holds one room while it is copied into the next.
_KEPT_ROOMS, _KEPT_BYTES = 2, 128 << 20


def capacity_for(length: int) -> int:
    """The order of attention's sums follows from this, so it depends on nothing else."""
    return max(_LEAST_CAPACITY, 1 << length.bit_length())


class Room:
    """`tensor` is [layers, B, heads, capacity, width]. What lies past a cache's length may be anything."""

    def __init__(self, decoder: Decoder, sequences: int, capacity: int) -> None:
        self.sequences, self.capacity, self._dtype = sequences, capacity, decoder.dtype
        heads, width = decoder.attention.cache_shape
        self._shape = len(decoder.layers), sequences, heads, capacity, width
        # NumPy's zeros take no memory until they are written.
        self._bytes = np.zeros(prod(self._shape) * decoder.dtype.itemsize, np.uint8)
        self.is_small = len(self._bytes) <= _KEPT_BYTES
        self.tensor = self._as_tensor(self._bytes)
        self.replay = Replay(decoder, self.tensor)
        self._lease: Callable[[], object] = lambda: None

    def _as_tensor(self, array: np.typing.NDArray[np.uint8]) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(array).view(self._dtype).view(self._shape)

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
        size = sequences, capacity_for(length)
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
