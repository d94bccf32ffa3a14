"""One step's input: the new tokens of several sequences laid end to end, and where their caches are."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.models.rope import Rope
from terrazzo.models.weights import Tensor, view

Indices: TypeAlias = np.ndarray[Any, np.dtype[np.integer[Any]]]

# Each input starts on a cache line of their buffer.
_ALIGNMENT = 16
# In decode, RoPE's angles are computed for this many positions at a time.
_ANGLES_AHEAD = 32
# A sequence's cosines or sines: their place in the buffer, their number, and their values at those positions.
_Angles: TypeAlias = tuple[int, int, memoryview]


@dataclass(eq=False)
class PagedCache:
    """A layer's need to keep a row for each token, in a pool [pages, rows of a page, *shape].

    Caches with the same `window` share a page table. If `shape` has two axes, the first counts heads, and
    may be outermost in memory.

    Attributes:
        name: What the rows are, such as "keys".
        window: If set, a token reads only this many rows, its own included, so older pages may be freed.
        ratio: The tokens for each row. The last token of each such run writes the row.
        may_be_fp8: Whether the layer also takes a pool of `float8_e4m3fn`, in place of `dtype`.
        may_be_half: Whether the layer also takes a pool of float16 or bfloat16, if `dtype` is float32.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType
    window: int | None = None
    ratio: int = 1
    may_be_fp8: bool = False
    may_be_half: bool = False


@dataclass(eq=False)
class StateCache:
    """A recurrent layer's need to keep one state for each sequence, in a pool [slots, *shape].

    A sequence that has no earlier tokens starts from zeros, whatever its slot holds.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType


Cache: TypeAlias = PagedCache | StateCache
Need: TypeAlias = Cache | Rope


class Pages(NamedTuple):
    """A `PagedCache` in one step. Pages that no token of the step can read may be -1, or hold anything."""

    pool: Tensor
    table: Tensor  # [B, pages of a sequence]
    slots: Tensor  # [T]: the row that each token writes, counted through the pool, or -1


class Batch:
    """B sequences that gain T tokens in all. Activations are [T, width], one sequence after another.

    A model's calls depend only on the sizes given here. The rest lies in tensors, which `write` fills, so
    one graph serves every step of those sizes. The tensors are int32, and views of the one `buffer`.

    Args:
        needs: The model's caches and RoPEs.
        pools: The memory of each cache.
        sequences: B.
        tokens: T.
        outputs: For how many tokens logits are wanted; at least 1.
        max_length: A bound on the sequences' lengths after the step.
        mirror: Given the host's buffer, returns one on the model's device, to which the caller copies it.

    Attributes:
        tokens: [T], the token ids.
        query_indptr: [B + 1], where each sequence's tokens begin.
        lengths: [B], each sequence's tokens so far, the new ones included.
        sequence_ids: [T], the sequence of each token.
        indices: [T], how many tokens of its sequence precede each token.
        rows: [T], the numbers from 0.
        state_slots: [B], each sequence's slot in the pools of states.
        outputs: The tokens whose logits are wanted, in ascending order.
    """

    def __init__(
        self,
        needs: Iterable[Need],
        pools: Mapping[Cache, Tensor],
        *,
        sequences: int,
        tokens: int,
        outputs: int,
        max_length: int,
        mirror: Callable[[Any], Tensor] = lambda buffer: buffer,
    ) -> None:
        B, T = sequences, tokens
        self.pools, self.max_length = pools, max_length
        self._ropes = list(dict.fromkeys(each for each in needs if isinstance(each, Rope)))
        paged = [each for each in pools if isinstance(each, PagedCache)]
        self._page_sizes = {each.window: pools[each].shape[1] * each.ratio for each in paged}
        self._slot_kinds = list(dict.fromkeys((each.window, each.ratio) for each in paged))

        shapes: dict[Any, tuple[int, ...]] = dict.fromkeys(
            ("tokens", "sequence_ids", "indices", "rows"), (T,)
        )
        shapes |= {"query_indptr": (B + 1,), "lengths": (B,), "state_slots": (B,), "outputs": (outputs,)}
        shapes |= {window: (B, -(-max_length // size)) for window, size in self._page_sizes.items()}
        shapes |= dict.fromkeys(self._slot_kinds, (T,)) | {each: (2, T, each.pairs) for each in self._ropes}
        self.buffer = np.zeros(sum(_padded(shape) for shape in shapes.values()), np.int32)
        self.device_buffer = mirror(self.buffer)
        self._host, self._device = _carve(self.buffer, shapes), _carve(self.device_buffer, shapes)
        self._host["rows"][:] = np.arange(T)
        self._starts = dict(zip(shapes, accumulate(map(_padded, shapes.values()), initial=0), strict=False))
        # For each sequence, a position, and the angles from there on.
        self._ahead: list[tuple[int, list[_Angles]]] = [(-_ANGLES_AHEAD, [])] * B

        inputs = self._device
        self.tokens, self.sequence_ids = inputs["tokens"], inputs["sequence_ids"]
        self.indices, self.rows, self.outputs = inputs["indices"], inputs["rows"], inputs["outputs"]
        self.query_indptr, self.lengths = inputs["query_indptr"], inputs["lengths"]
        self.state_slots = inputs["state_slots"]

    def pages(self, cache: PagedCache) -> Pages:
        return Pages(self.pools[cache], self._device[cache.window], self._device[cache.window, cache.ratio])

    def angles(self, rope: Rope) -> tuple[Tensor, Tensor]:
        """Return each token's cosines and sines, [T, pairs] in float32."""
        return self._device[rope][0], self._device[rope][1]

    def write(
        self,
        tokens: Sequence[int] | Indices,
        counts: Sequence[int] | Indices,
        lengths: Sequence[int] | Indices,
        tables: Mapping[int | None, Sequence[Sequence[int] | Indices]],
        *,
        state_slots: Sequence[int] | Indices | int = 0,
        outputs: Sequence[int] | Indices | None = None,
        positions: Indices | None = None,
    ) -> None:
        """Fill the host's buffer for one step.

        Args:
            tokens: The new tokens of all sequences.
            counts: How many of them each sequence has; at least 1.
            lengths: Each sequence's tokens so far, the new ones included.
            tables: For each window among the caches, or None for none, the pages of each sequence.
            state_slots: Each sequence's slot in the pools of states.
            outputs: The tokens whose logits are wanted; by default the last of each sequence.
            positions: Each token's position for RoPE; by default its index in its sequence.
        """
        host = self._host
        host["tokens"][:], host["lengths"][:], host["state_slots"][:] = tokens, lengths, state_slots
        ends, owners, indices = host["query_indptr"][1:], host["sequence_ids"], host["indices"]
        np.cumsum(counts, out=ends)
        host["outputs"][:] = ends - 1 if outputs is None else outputs
        owners[:] = host["rows"][: len(ends)].repeat(counts)
        indices[:] = host["rows"] + (host["lengths"] - ends)[owners]
        for window in self._page_sizes:
            for row, pages in zip(host[window], tables[window], strict=True):
                row[: len(pages)], row[len(pages) :] = pages, -1
        for window, ratio in self._slot_kinds:
            size = self._page_sizes[window]
            page, within = np.divmod(indices, size)
            slots = host[window][owners, page] * (size // ratio) + within // ratio
            host[window, ratio][:] = slots if ratio == 1 else np.where(within % ratio == ratio - 1, slots, -1)
        for rope in self._ropes:
            rope.fill(indices if positions is None else positions, *host[rope])

    def write_decode(
        self,
        tokens: Sequence[int],
        lengths: Sequence[int],
        tables: "Mapping[int | None, Sequence[array[int]]]",
        state_slots: Sequence[int],
    ) -> None:
        """`write`, for a batch that serves one decode step after another.

        It calls no NumPy function. A step's weights evict their code from the CPU's caches, so that the dozen
        in `write` would cost more than all the rest of the host's work.
        """
        words, starts = self._decode_words, self._starts
        for b, (token, length, slot) in enumerate(zip(tokens, lengths, state_slots, strict=True)):
            index = length - 1
            words[starts["tokens"] + b], words[starts["state_slots"] + b] = token, slot
            words[starts["lengths"] + b], words[starts["indices"] + b] = length, index
            for window, size in self._page_sizes.items():
                pages, at = tables[window][b], starts[window] + b * -(-self.max_length // size)
                words[at : at + len(pages)] = pages
            for window, ratio in self._slot_kinds:
                size = self._page_sizes[window]
                row = (tables[window][b][index // size] * size + index % size) // ratio
                words[starts[window, ratio] + b] = -1 if length % ratio else row
            first, ahead = self._ahead[b]
            if not 0 <= index - first < _ANGLES_AHEAD:
                first, ahead = self._ahead[b] = index, self._angles_from(b, index)
            for at, pairs, angles in ahead:
                words[at : at + pairs] = angles[(index - first) * pairs : (index - first + 1) * pairs]

    @cached_property
    def _decode_words(self) -> memoryview:
        """The host's buffer, with the inputs that are the same in every decode step filled in."""
        host = self._host
        host["sequence_ids"][:] = host["outputs"][:] = host["rows"]
        host["query_indptr"][1:] = host["rows"] + 1
        return self.buffer.data

    def _angles_from(self, b: int, index: int) -> list[_Angles]:
        ahead = []
        for rope in self._ropes:
            angles = np.empty((2, _ANGLES_AHEAD, rope.pairs), np.float32)
            rope.fill(np.arange(index, index + _ANGLES_AHEAD), *angles)
            for part, values in enumerate(angles.view(np.int32).reshape(2, -1)):
                at = self._starts[rope] + (part * len(self._ahead) + b) * rope.pairs
                ahead.append((at, rope.pairs, values.data))
        return ahead


def _padded(shape: tuple[int, ...]) -> int:
    return -(-prod(shape) // _ALIGNMENT) * _ALIGNMENT


def _carve(buffer: Tensor, shapes: Mapping[Any, tuple[int, ...]]) -> dict[Any, Tensor]:
    """Cut a buffer of int32 into views of these shapes. Those of RoPE are seen as float32."""
    views, start = {}, 0
    for key, shape in shapes.items():
        piece = buffer[start : start + prod(shape)]
        views[key] = view(piece.view(np.float32) if isinstance(key, Rope) else piece, *shape)
        start += _padded(shape)
    return views
