"""Which rows a token attends to. A source gives each token a list of keys, and finds their rows.

Whatever the index tensors hold, a source reads only inside them and names only rows that exist.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.rows import Rows

# The page of a key that is skipped.
NOWHERE = -1


class Keys(NamedTuple):
    """One token's list in one source."""

    indices: tz.Tensor
    length: Any


@tz.function
def _segment(indices: tz.Tensor, indptr: Any, number: Any) -> Any:
    if indptr is None:
        return indices.unchecked()[number]
    first, end = [indptr.unchecked()[number + n].to(tz.int64) for n in (0, 1)]
    return indices[max(first, 0) : max(end, 0)].unchecked()


@tz.function
def _check_offsets(name: str, offsets: tz.Tensor, count: Any, limit: Any, what: str) -> None:
    previous = 0
    for number in range(count + 1):
        offset = offsets[number]
        tz.require(
            previous <= offset <= limit,
            f"{name}[{number}] is {offset}; it should be from {previous} to {limit}, the number of {what}",
        )
        previous = offset


@tz.function
def _check_indices(name: str, indices: tz.Tensor, owner: str, number: Any, limit: Any, what: str) -> None:
    for position in range(indices.shape[0]):
        index = indices[position]
        tz.require(index < limit, f"{name} has {index} for {owner} {number}, but its pool has {limit} {what}")


class ListedRows(NamedTuple):
    """Each token names its own rows."""

    pool: Rows
    indices: Any
    indptr: Any

    @tz.function
    def keys_of(self, token: Any) -> Keys:
        indices = _segment(self.indices, self.indptr, token)
        return Keys(indices, indices.shape[0])

    @tz.function
    def locate(self, keys: Keys, position: Any) -> Any:
        row = keys.indices[position].to(tz.int64)
        return divmod(row, max(self.pool.page_size(), 1)) if 0 <= row < self.pool.size() else (NOWHERE, 0)

    @tz.function
    def typical_length(self, tokens: Any) -> Any:
        return self.indices.shape[1] if self.indptr is None else self.indices.shape[0] // tokens

    @tz.function
    def check(self, tokens: Any, prefix: str) -> None:
        if self.indptr is not None:
            _check_offsets(prefix + "indptr", self.indptr, tokens, self.indices.shape[0], "indices")
        rows = self.pool.size()
        for token in range(tokens):
            _check_indices(prefix + "indices", self.keys_of(token).indices, "token", token, rows, "rows")


class PagedRows(NamedTuple):
    """Each sequence names its pages. Its queries are its last tokens."""

    pool: Rows
    indices: tz.Tensor
    indptr: Any
    query_indptr: Any
    last_page_lens: Any
    causal: Any

    @tz.function
    def sequences(self) -> Any:
        return self.indptr.shape[0] - 1

    @tz.function
    def _sequence_of(self, token: Any) -> Any:
        """Its number, and how many of its queries follow the token."""
        if self.query_indptr is None:
            return token, 0
        ends, low, high = self.query_indptr.unchecked()[1:], 0, self.sequences() - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if ends[middle] <= token else (low, middle)
        return low, max(ends[low], token + 1) - (token + 1)

    @tz.function
    def keys_of(self, token: Any) -> Keys:
        (sequence, later), size = self._sequence_of(token), self.pool.page_size()
        pages = _segment(self.indices, self.indptr, sequence)
        length = pages.shape[0] * size
        if self.last_page_lens is not None and size > 1:
            length -= size - tz.clamp(self.last_page_lens.unchecked()[sequence].to(tz.int64), 0, size)
        return Keys(pages, max(length - later if self.causal else length, 0))

    @tz.function
    def locate(self, keys: Keys, position: Any) -> Any:
        number, slot = divmod(position, max(self.pool.page_size(), 1))
        page = keys.indices[number].to(tz.int64)
        return page if 0 <= page < self.pool.data.shape[0] else NOWHERE, slot

    @tz.function
    def typical_length(self, tokens: Any) -> Any:
        return self.indices.shape[0] * self.pool.page_size() // self.sequences()

    @tz.function
    def check(self, tokens: Any, prefix: str) -> None:
        count, size = self.sequences(), self.pool.page_size()
        _check_offsets("indptr", self.indptr, count, self.indices.shape[0], "indices")
        if self.query_indptr is not None:
            _check_offsets("query_indptr", self.query_indptr, count, tokens, "queries")
            first, last = self.query_indptr[0], self.query_indptr[count]
            tz.require(
                first == 0 and last == tokens,
                f"query_indptr runs from {first} to {last}; it should run from 0 to {tokens}, as q does",
            )
        for sequence in range(count):
            pages = _segment(self.indices, self.indptr, sequence)
            _check_indices("indices", pages, "sequence", sequence, self.pool.data.shape[0], "pages")
            if self.last_page_lens is not None and size > 1 and pages.shape[0] > 0:
                filled = self.last_page_lens[sequence]
                tz.require(
                    0 <= filled <= size,
                    f"last_page_lens[{sequence}] is {filled}; it should be from 0 to {size}, the page size",
                )


class Walk(NamedTuple):
    """One token's keys: the first source's from position 0, and the second's, if any, from `boundary`."""

    sources: Any
    lists: Any
    boundary: Any

    @tz.function
    def share(self, split: Any, splits: Any, multiple: int) -> Any:
        """The positions from which and up to which one split goes."""
        length = self.boundary + sum(keys.length for keys in self.lists[1:])
        size = tz.cdiv(length, max(splits * multiple, 1)) * multiple
        return min(split * size, length), min(split * size + size, length)

    @tz.function
    def locate(self, position: Any) -> Any:
        """The key's page and slot, in `pool(position)`."""
        if len(self.sources) > 1 and position >= self.boundary:
            return _locate(self.sources[1], self.lists[1], position - self.boundary)
        return _locate(self.sources[0], self.lists[0], position)

    @tz.function
    def pool(self, position: Any) -> Any:
        """It has at least one row, if the position is in a share."""
        if len(self.sources) > 1 and position >= self.boundary:
            return self.sources[1].pool
        return self.sources[0].pool


@tz.function
def _locate(source: Any, keys: Keys, position: Any) -> Any:
    return source.locate(keys, position) if position < keys.length else (NOWHERE, 0)


@tz.function
def _keys_of(source: Any, token: Any) -> Keys:
    indices, length = source.keys_of(token)
    return Keys(indices, length if source.pool.size() > 0 else 0)


@tz.function
def walk_of(sources: Any, token: Any, tile: int) -> Walk:
    """No aligned run of `tile` positions has keys of both sources."""
    lists = [_keys_of(source, token) for source in sources]
    return Walk(sources, lists, tz.cdiv(lists[0].length, tile) * tile)
