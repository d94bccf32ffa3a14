"""Where transformers' cache layers keep each kind of cache that an architecture has.

transformers counts a sequence's columns, its left padding included. A mirror serves all the layers that have
one kind of cache, from a stack [layers, B, rows, *shape], or [layers, B, *shape] for states.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowCompressedLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from terrazzo.integrations.transformers.adapter.guard import require

_COMPRESSED = (DynamicCompressedLayer, DynamicSlidingWindowCompressedLayer)


class Place(NamedTuple):
    """How a cache lies in a buffer: each sequence's left padding, and the column of row 0 under a window."""

    padding: list[int]
    origin: int


def held_columns(layer: Any) -> int:
    keys = getattr(layer, "keys", None)
    return keys.shape[-2] if isinstance(keys, Tensor) and keys.ndim == 4 else 0


def _checked(theirs: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    is_plain = type(theirs) in (Tensor, torch.nn.Parameter) and theirs.is_cpu
    is_alike = is_plain and (theirs.shape, theirs.dtype) == (tuple(shape), dtype)
    require(is_alike, "the cache's tensors have another shape or type")
    require(not (theirs.requires_grad and torch.is_grad_enabled()), "gradients are wanted")
    plain: Tensor = theirs.detach()
    return plain


class Mirror(ABC):
    """Keeps one tensor of each of `layers` equal to a stack.

    Attributes:
        kinds: The classes of layer that have this tensor.
        is_view: Whether the layers hold views. Copies may be edited too, so they are read before each step.
    """

    kinds: tuple[type, ...]
    is_view = True

    def __init__(self, layers: list[Any], stack: Tensor, place: Place) -> None:
        for layer in layers:
            require(type(layer) in self.kinds, f"its cache has a {type(layer).__name__}")
        self._layers, self._stack, self._place = layers, stack, place
        self._published: Sequence[Tensor] = ()

    @abstractmethod
    def held(self) -> Iterator[Any]:
        """Yield the tensor that each layer holds now."""

    @abstractmethod
    def load(self, length: int) -> None:
        """Copy the layers' tensors, which should stand for `length` columns, into the stack."""

    @abstractmethod
    def publish(self, length: int) -> None:
        """Give the layers their tensors for `length` columns."""

    def is_current(self) -> bool:
        return all(map(is_, self.held(), self._published))

    def _copy_to(self, stack: Tensor) -> None:
        for ours, theirs in zip(stack, self.held(), strict=True):
            ours.copy_(_checked(theirs, ours.shape, ours.dtype))


class Columns(Mirror):
    """The layers' `keys` or `values`, [B, heads, columns, width]. A sliding layer holds only the last."""

    kinds = (DynamicLayer, DynamicSlidingWindowLayer, *_COMPRESSED)

    def __init__(self, layers: list[Any], stack: Tensor, place: Place, name: str, window: int | None) -> None:
        super().__init__(layers, stack.transpose(2, 3), place)
        self._name, self._window, self._origin = name, window, place.origin if window else 0
        kinds = {
            (getattr(each, "sliding_window", None), getattr(each, "record_past", False)) for each in layers
        }
        (self._slides, is_recording), *others = kinds
        require(not others and self._slides in (None, window), "the cache has another sliding window")
        self._most_held = window - 1 if window and self._slides and not is_recording else None

    def held(self) -> Iterator[Any]:
        return map(attrgetter(self._name), self._layers)

    def _between(self, start: int, stop: int) -> Tensor:
        return self._stack.narrow(3, start - self._origin, stop - start)

    def load(self, length: int) -> None:
        self._first = length - held_columns(self._layers[0])
        oldest_read = max(length - self._window + 1, 0) if self._window else 0
        is_even = all(each.get_seq_length() == length for each in self._layers)
        require(is_even and self._origin <= self._first <= oldest_read, "the cache's layers differ in length")
        if length:
            self._copy_to(self._between(self._first, length))
        # No step writes the padding, and transformers' attention would multiply a NaN there by its zero.
        for sequence, padding in enumerate(self._place.padding):
            if padding > length:
                self._between(length, padding)[:, sequence].zero_()

    def publish(self, length: int) -> None:
        first = self._first if self._most_held is None else max(self._first, length - self._most_held)
        self._published = self._between(first, length).unbind()
        for layer, view in zip(self._layers, self._published, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(view, view)
            setattr(layer, self._name, view)
            if self._slides:
                layer.cumulative_length = length


class Compressed(Mirror):
    """The layers' `compressed_states`, [B, rows, width]: a row for every `ratio` tokens, with no padding."""

    kinds = _COMPRESSED

    def __init__(self, layers: list[Any], stack: Tensor, place: Place, name: str, ratio: int) -> None:
        super().__init__(layers, stack, place)
        self._name, self._ratio = name, ratio
        # With a row for each token, the pool shares the page table of the keys, and so their padding.
        self.is_view = ratio > 1 or not any(place.padding)

    def held(self) -> Iterator[Any]:
        return (each.compressed_states.get(self._name) for each in self._layers)

    def _pairs(self, copy: Tensor, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        for sequence, padding in enumerate(self._place.padding):
            rows = self._stack[:, sequence, padding:length]
            yield rows, copy[:, sequence, : rows.shape[1]]

    def load(self, length: int) -> None:
        rows = -(-length // self._ratio)
        if self._ratio > 1:
            self._stack[:, :, rows:].zero_()  # transformers also holds, and masks, a row that is not complete
        if length and self.is_view:
            self._copy_to(self._stack[:, :, :rows])
        elif length:
            self._copy_to(copy := torch.empty_like(self._stack[:, :, :rows]))
            for ours, theirs in self._pairs(copy, length):
                ours.copy_(theirs)

    def publish(self, length: int) -> None:
        states = self._stack[:, :, : -(-length // self._ratio)]
        if not self.is_view:
            for ours, theirs in self._pairs(states := torch.zeros_like(states), length):
                theirs.copy_(ours)
        self._published = states.unbind()
        for layer, tensor in zip(self._layers, self._published, strict=True):
            layer.compressed_states[self._name] = tensor


class Tails(Mirror):
    """The layers' `compression_tails`, [B, window, kv and gate]: what the next compressed row is made of."""

    kinds, is_view = _COMPRESSED, False

    def __init__(
        self,
        layers: list[Any],
        stacks: Sequence[Tensor],
        place: Place,
        name: str,
        sizes: tuple[int, int],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(layers, stacks[0], place)
        require(not any(each.record_past for each in layers), "the cache records its past")
        self._stacks, self._name, (self._window, self._ratio), self._dtype = stacks, name, sizes, dtype

    def held(self) -> Iterator[Any]:
        return (each.compression_tails.get(self._name) for each in self._layers)

    def _zeros(self) -> Tensor:
        layers, sequences, _, width = self._stack.shape
        return self._stack.new_zeros(layers, sequences, self._window, 2 * width, dtype=self._dtype)

    def _pairs(self, tails: Tensor, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        for sequence, padding in enumerate(self._place.padding):
            tokens, shift = max(length - padding, 0), padding - self._place.origin
            first = (tokens // self._ratio + 1) * self._ratio - self._window
            start = max(first, 0)
            for stack, half in zip(self._stacks, tails[:, sequence].chunk(2, -1), strict=True):
                yield (
                    stack[:, sequence, start + shift : tokens + shift],
                    half[:, start - first : tokens - first],
                )

    def load(self, length: int) -> None:
        if length:
            self._copy_to(tails := self._zeros())
            for ours, theirs in self._pairs(tails, length):
                ours.copy_(theirs)

    def publish(self, length: int) -> None:
        for ours, theirs in self._pairs(tails := self._zeros(), length):
            theirs.copy_(ours)
        self._published = tails.unbind()
        for layer, tail in zip(self._layers, self._published, strict=True):
            layer.compression_tails[self._name] = tail


class States(Mirror):
    """The layers' `conv_states` or `recurrent_states`, which a step updates in place."""

    kinds = (LinearAttentionLayer,)

    def __init__(self, layers: list[Any], stack: Tensor, place: Place, name: str) -> None:
        super().__init__(layers, stack, place)
        require(not any(each.record_past for each in layers), "the cache records its past")
        self._name, self._published = name, stack.unbind()

    def held(self) -> Iterator[Any]:
        return (getattr(each, self._name)[0] for each in self._layers)

    def load(self, length: int) -> None:
        found = {(int(each.get_seq_length()), each.has_previous_state[0]) for each in self._layers}
        require(found == {(length, length > 0)}, "the cache's layers differ in length")
        if length:
            self._copy_to(self._stack)

    def publish(self, length: int) -> None:
        for layer, state in zip(self._layers, self._published, strict=True):
            getattr(layer, self._name)[0] = state
            getattr(layer, f"is_{self._name}_initialized")[0] = True
        if self._name == "conv_states":
            for layer, count in zip(
                self._layers, torch.full((len(self._layers),), length, device="cpu"), strict=True
            ):
                layer.dtype, layer.device, layer.conv_kernel_size[0] = (
                    state.dtype,
                    state.device,
                    state.shape[-1],
                )
                layer.has_previous_state[0], layer.cumulative_length_linear = True, count


def mirrors_of(
    layers: list[Any],
    stacks: Mapping[str, Tensor],
    caches: Mapping[str, Any],
    place: Place,
    latent_width: int,
) -> Iterator[Mirror]:
    """Yield the mirrors of layers that have the same caches. `stacks` and `caches` are by their names."""
    for name, cache in caches.items():
        stack = stacks[name]
        match name:
            case "keys" | "values":
                yield Columns(layers, stack, place, name, cache.window)
            case "latents":
                yield Columns(layers, stack[..., :latent_width], place, "keys", None)
                yield Columns(layers, stack[..., latent_width:], place, "values", None)
            case (
                "window"
            ):  # DeepSeek-V4's keys are its values, and it reads only the keys, which so load last
                for held in "values", "keys":
                    yield Columns(layers, stack.unsqueeze(3), place, held, cache.window)
            case "index_keys":
                yield Compressed(layers, stack.flatten(3), place, "indexer", 1)
            case "compressor" | "indexer":
                yield Compressed(layers, stack, place, name, cache.ratio)
                halves, sizes = (
                    [stacks[f"{name}_{half}"] for half in ("kv", "gate")],
                    (caches[f"{name}_kv"].window, cache.ratio),
                )
                yield Tails(layers, halves, place, name, sizes, stacks["window"].dtype)
            case "conv":
                yield States(layers, stack.mT, place, "conv_states")
            case "recurrent":
                yield States(layers, stack, place, "recurrent_states")
            case _:
                require(name.rpartition("_")[0] in caches, f"transformers' cache has no place for {name}")
