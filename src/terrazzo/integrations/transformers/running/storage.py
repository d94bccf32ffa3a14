"""Keys and values with room to grow, behind an ordinary `DynamicCache`.

The cache's layers hold views of one tensor, which is only ever appended to, so a view that a caller has kept
stays right. Whatever else changes a cache, such as beam search or `crop`, gives its layers other tensors.
That is noticed, and those are then copied into new storage.
"""

from operator import attrgetter, is_
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from terrazzo.integrations.transformers.running.decoder import Decoder
from terrazzo.integrations.transformers.running.rooms import Room, capacity_for
from terrazzo.integrations.transformers.running.shortcuts import are_plain

_KEYS, _VALUES = attrgetter("keys"), attrgetter("values")


def layers_of(cache: Any, count: int) -> list[Any] | None:
    """None for any other kind of cache. One that was made without a config gains its layers."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [DynamicLayer() for _ in range(count)]  # type: ignore[no-untyped-call]
    is_plain = len(cache.layers) == count and set(map(type, cache.layers)) == {DynamicLayer}
    return cache.layers if is_plain else None


class Storage:
    """One cache's use of a room."""

    def __init__(self, decoder: Decoder, room: Room, lent: torch.Tensor) -> None:
        self.room, self.length = room, 0
        with torch.inference_mode(False):
            self._halves = decoder.attention.keys_and_values(lent)
        self._shown: list[tuple[torch.Tensor, ...]] = []

    def is_behind(self, layers: list[Any]) -> bool:
        """Whether they still hold what `show` gave them, and that has not moved, as to shared memory."""
        keys, values = self._shown
        return (
            all(map(is_, map(_KEYS, layers), keys))
            and all(map(is_, map(_VALUES, layers), values))
            and self._halves[0].data_ptr() == self.room.tensor.data_ptr()
        )

    def suits(self, sequences: int, length: int) -> bool:
        return (self.room.sequences, self.room.capacity) == (sequences, capacity_for(sequences, length))

    def take_over(self, layers: list[Any], length: int) -> bool:
        """Copies what the layers hold, unless any of it is not as this decoder would have left it."""
        if length == 0:
            return not any(each.get_seq_length() for each in layers)
        for half, getter in zip(self._halves, (_KEYS, _VALUES), strict=True):
            for ours, theirs in zip(half[..., :length, :], map(getter, layers), strict=True):
                if not are_plain(theirs) or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
                    return False
        for half, getter in zip(self._halves, (_KEYS, _VALUES), strict=True):
            for index, layer in enumerate(layers):
                half[index, ..., :length, :] = getter(layer).detach()
        return True

    def show(self, layers: list[Any], length: int) -> None:
        """Gives the layers views of this length. Both fields change in one step, which no Ctrl-C splits."""
        self._shown, self.length = [half.narrow(-2, 0, length).unbind() for half in self._halves], length
        for layer, keys, values in zip(layers, *self._shown, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
