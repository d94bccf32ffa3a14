"""MLA's KV cache: the formats of its rows, and the sparse indices or page tables that find a token's keys.

Whatever the index tensors hold, a lookup reads only inside them and yields only rows that exist.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import tile_width
from terrazzo.ops.gemm.operands import OptionalTensor
from terrazzo.ops.packing import CACHE_LINE

# The first columns of a key's row, its latent, are also its value. These are the published widths, and the
# largest.
VALUE_WIDTH = 512
WIDTHS = (512, 576)
# A DeepSeek-V4 row is PACKED_CODES codes, their scales, and padding. Its RoPE part lies in a second tensor.
PACKED_CODES, ROPE_WIDTH, SCALE_GROUP = 448, 64, 32
# The page of a key that is masked out.
NO_PAGE = -1

# A row's page, and its slot in that page.
Location: TypeAlias = tuple[tz.Index, tz.Index]


class Widths(NamedTuple):
    """The widths of a kernel's tiles of keys and of values, and whether stored rows are narrower."""

    key: int
    value: int
    is_padded: bool


@tz.function
def padded_widths(key: int, value: int, multiple: int) -> Widths:
    values = tile_width(value, multiple)
    keys = max(tz.cdiv(key, multiple) * multiple, values)
    return Widths(keys, values, keys != key)


@tz.function
def _convert_exactly(values: tz.Vector, dtype: tz.DType) -> tz.Vector:
    """Convert values that have no more significant bits than `dtype`, so that bfloat16 needs no rounding."""
    if dtype is tz.bfloat16 and values.dtype is not dtype:
        return values.to(tz.float32).bitcast(dtype)[1::2]
    return values.to(dtype)


@tz.function
def dequantize(values: tz.Vector, scale: tz.Scalar | None, dtype: tz.DType) -> tz.Vector:
    return _convert_exactly(values if scale is None else values * scale.to(tz.float32), dtype)


@tz.function
def _row(tensor: tz.Tensor, location: Location, is_masked: bool = False) -> tz.Tensor:
    return (tensor if is_masked else tensor.unchecked())[location[0] if tensor.ndim == 2 else location]


class Fragment(NamedTuple):
    """Some adjacent values of a row. Rows with scales also give the codes, which are 0 in the RoPE part."""

    values: tz.Vector
    codes: tz.Vector | None = None
    scale: tz.Scalar | None = None


class Rows(NamedTuple):
    """Queries or keys. Each tensor is [pages, slots, columns], or [pages, columns] for pages of one row.

    `scales` has an E8M0 byte for each SCALE_GROUP of `data`, or if `is_coarse` for each two. `rope` replaces
    `data` from PACKED_CODES on.
    """

    data: tz.Tensor
    scales: OptionalTensor
    rope: OptionalTensor
    is_coarse: Literal[True] | None = None  # None, unlike False, is still a constant inside a kernel

    @tz.function
    def values_per_scale(self) -> int:
        return SCALE_GROUP if self.is_coarse is None else 2 * SCALE_GROUP

    @tz.function
    def page_size(self) -> tz.Index:
        return 1 if self.data.ndim == 2 else self.data.shape[1]

    @tz.function
    def size(self) -> tz.Index:
        return self.data.shape[0] * self.page_size()

    @tz.function
    def dtype(self) -> tz.DType:
        """The narrowest type that holds the dequantised values."""
        return self.data.dtype if self.scales is None else tz.bfloat16

    @tz.function
    def is_rope(self, column: tz.Index) -> bool:
        return self.rope is not None and column >= PACKED_CODES

    @tz.function
    def read(
        self, location: Location, column: tz.Index, count: int, widths: Widths, in_rope: bool
    ) -> tz.Vector:
        """Read `count` values of a row as they are stored; padding is 0."""
        if in_rope:
            return _row(self.rope, location)[tz.lanes(column - PACKED_CODES, count)]
        return _row(self.data, location, widths.is_padded)[tz.lanes(column, count)]

    @tz.function
    def scale_at(self, location: Location, column: tz.Index) -> tz.Scalar:
        scale: tz.Scalar = _row(self.scales, location)[column // self.values_per_scale()]
        return scale

    @tz.function
    def scales_of(self, location: Location) -> tz.Vector:
        """The scale of each SCALE_GROUP of a row."""
        stored = _row(self.scales, location)[tz.lanes(0, VALUE_WIDTH // self.values_per_scale())]
        if self.is_coarse is None:
            return stored
        return (stored.bitcast(tz.uint8).to(tz.uint16) * 0x101).bitcast(stored.dtype)  # each byte twice

    @tz.function
    def load(
        self, locations: list[Location], column: tz.Index, count: int, dtype: tz.DType, widths: Widths
    ) -> list[Fragment]:
        """Dequantise `count` values of each row. `count` divides `column` and SCALE_GROUP."""
        if self.is_rope(column):
            stored = [self.read(each, column, count, widths, in_rope=True) for each in locations]
            zeros, one = tz.splat(0, count, self.data.dtype), tz.splat(1, 1, tz.float8_e8m0fnu)[0]
            return [Fragment(_convert_exactly(each, dtype), zeros, one) for each in stored]
        stored = [self.read(each, column, count, widths, in_rope=False) for each in locations]
        if self.scales is None:
            return [Fragment(_convert_exactly(each, dtype)) for each in stored]
        scales = [self.scale_at(each, column) for each in locations]
        return [
            Fragment(dequantize(codes, scale, dtype), codes, scale)
            for codes, scale in zip(stored, scales, strict=True)
        ]

    @tz.function
    def prefetch(self, location: Location, width: int) -> None:
        for tensor, columns in ((self.data, width), (self.rope, ROPE_WIDTH)):
            if tensor is not None:
                # A row that does not start on a cache line ends on one more.
                for column in [*range(0, columns, CACHE_LINE // tensor.dtype.itemsize), columns - 1]:
                    tz.prefetch(_row(tensor, location), column)


@tz.function
def rows_of(data: tz.Tensor, rope: OptionalTensor, scales: OptionalTensor) -> Rows:
    """Make `Rows` of an operator's tensors, dropping any axis for their one KV head."""
    data, rope, scales = [t[:, :, 0] if t is not None and t.ndim == 4 else t for t in (data, rope, scales)]
    is_coarse: Literal[True] | None = None if rope is None or scales is None else True
    if rope is not None and scales is None:
        scales = data[:, PACKED_CODES:] if data.ndim == 2 else data[:, :, PACKED_CODES:]
    if scales is None:
        return Rows(data, None, None)
    codes = data.view(tz.float8_e4m3fn) if data.dtype is tz.uint8 else data
    return Rows(codes, scales.view(tz.float8_e8m0fnu), rope, is_coarse)


class KeyList(NamedTuple):
    """One token's row indices or page table, its number of keys, and the first one's place in the table."""

    indices: tz.Tensor
    length: tz.Index
    first: tz.Index = 0


@tz.function
def _csr_row(indices: tz.Tensor, indptr: tz.Tensor | None, row: tz.Index) -> tz.Tensor:
    """One row of `indices`, which is ragged if there is an `indptr`, and else a matrix."""
    if indptr is None:
        return indices.unchecked()[row]
    first, end = [indptr.unchecked()[row + i].to(tz.int64) for i in (0, 1)]
    return indices[max(first, 0) : max(end, 0)].unchecked()


@tz.function
def _check_indptr(name: str, indptr: tz.Tensor, count: tz.Index, limit: tz.Index, what: str) -> None:
    previous = 0
    for i in range(count + 1):
        offset = indptr[i]
        tz.require(
            previous <= offset <= limit,
            f"{name}[{i}] is {offset}; it should be from {previous} to {limit}, the number of {what}",
        )
        previous = offset


@tz.function
def _check_indices(
    name: str, indices: tz.Tensor, owner: str, row: tz.Index, limit: tz.Index, what: str
) -> None:
    for i in range(indices.shape[0]):
        index = indices[i]
        tz.require(index < limit, f"{name} has {index} for {owner} {row}, but its pool has {limit} {what}")


class SparseKV(NamedTuple):
    """A KV pool in which each token lists the rows that it attends to."""

    pool: Rows
    indices: tz.Tensor
    indptr: tz.Tensor | None

    @tz.function
    def keys_of(self, token: tz.Index) -> KeyList:
        indices = _csr_row(self.indices, self.indptr, token)
        return KeyList(indices, indices.shape[0])

    @tz.function
    def locate(self, keys: KeyList, position: tz.Index) -> Location:
        row = keys.indices[position].to(tz.int64)
        return divmod(row, max(self.pool.page_size(), 1)) if 0 <= row < self.pool.size() else (NO_PAGE, 0)

    @tz.function
    def mean_length(self, tokens: tz.Index) -> tz.Index:
        return self.indices.shape[1] if self.indptr is None else self.indices.shape[0] // tokens

    @tz.function
    def check(self, tokens: tz.Index, prefix: str) -> None:
        if self.indptr is not None:
            _check_indptr(prefix + "indptr", self.indptr, tokens, self.indices.shape[0], "indices")
        rows = self.pool.size()
        for token in range(tokens):
            _check_indices(prefix + "indices", self.keys_of(token).indices, "token", token, rows, "rows")


@tz.function
def locate_in_pages(table: tz.Tensor, position: tz.Index, pool: tz.Tensor, page_size: tz.Index) -> Location:
    """Find a sequence's row, at a position that its page table covers."""
    entry, slot = divmod(position, max(page_size, 1))
    page = table[entry].to(tz.int64)
    return page if 0 <= page < pool.shape[0] else NO_PAGE, slot


class Shard(NamedTuple):
    """One rank's part of each sequence, whose keys are dealt in turn to `ranks`. `indptr` counts them all."""

    indptr: Any
    ranks: int
    rank: int

    @tz.function
    def keys_before(self, sequence: tz.Index, later: tz.Index) -> tz.Index:
        """How many of a sequence's keys this rank holds, but for the `later` last ones."""
        first, end = [self.indptr.unchecked()[sequence + i].to(tz.int64) for i in (0, 1)]
        return tz.cdiv(max(end - first - later - self.rank, 0), max(self.ranks, 1))


class PagedKV(NamedTuple):
    """A KV pool with a page table for each sequence. A sequence's queries are its last tokens."""

    pool: Rows
    indices: tz.Tensor
    indptr: tz.Tensor
    query_indptr: tz.Tensor | None
    last_page_lens: tz.Tensor | None
    causal: bool
    shard: Shard | None = None

    @tz.function
    def sequences(self) -> tz.Index:
        return self.indptr.shape[0] - 1

    @tz.function
    def _find_sequence(self, token: tz.Index) -> tuple[tz.Index, tz.Index]:
        """Binary-search for a query's sequence. Also returns how many of the sequence's queries follow it."""
        if self.query_indptr is None:
            return token, 0
        ends, low, high = self.query_indptr.unchecked()[1:], 0, self.sequences() - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if ends[middle] <= token else (low, middle)
        return low, max(ends[low], token + 1) - (token + 1)

    @tz.function
    def keys_of(self, token: tz.Index) -> KeyList:
        (sequence, later), size = self._find_sequence(token), self.pool.page_size()
        pages = _csr_row(self.indices, self.indptr, sequence)
        length = pages.shape[0] * size
        if self.last_page_lens is not None and size > 1:
            length -= size - tz.clamp(self.last_page_lens.unchecked()[sequence].to(tz.int64), 0, size)
        if self.shard is not None:
            later = max(length - self.shard.keys_before(sequence, later), 0)
        return KeyList(pages, max(length - later if self.causal else length, 0))

    @tz.function
    def locate(self, keys: KeyList, position: tz.Index) -> Location:
        return locate_in_pages(keys.indices, position, self.pool.data, self.pool.page_size())

    @tz.function
    def mean_length(self, tokens: tz.Index) -> tz.Index:
        return self.indices.shape[0] * self.pool.page_size() // self.sequences()

    @tz.function
    def check(self, tokens: tz.Index, prefix: str) -> None:
        count, size = self.sequences(), self.pool.page_size()
        _check_indptr("indptr", self.indptr, count, self.indices.shape[0], "indices")
        if self.query_indptr is not None:
            _check_indptr("query_indptr", self.query_indptr, count, tokens, "queries")
            first, last = self.query_indptr[0], self.query_indptr[count]
            tz.require(
                first == 0 and last == tokens,
                f"query_indptr runs from {first} to {last}; it should run from 0 to {tokens}, as q does",
            )
        for sequence in range(count):
            pages = _csr_row(self.indices, self.indptr, sequence)
            _check_indices("indices", pages, "sequence", sequence, self.pool.data.shape[0], "pages")
            if self.last_page_lens is not None and size > 1 and pages.shape[0] > 0:
                filled = self.last_page_lens[sequence]
                tz.require(
                    0 <= filled <= size,
                    f"last_page_lens[{sequence}] is {filled}; it should be from 0 to {size}, the page size",
                )


class BlockTableKV(NamedTuple):
    """A KV pool with a block table, for a flat batch in which each token names its sequence and its index.

    There is a row for each `ratio` tokens. A token sees the last `window` complete ones, or with 0 all.
    """

    pool: Rows
    table: tz.Tensor
    sequence_ids: tz.Tensor
    indices: tz.Tensor
    ratio: int
    window: int

    @tz.function
    def capacity(self) -> tz.Index:
        return self.table.shape[1] * self.pool.page_size()

    @tz.function
    def sequence_of(self, token: tz.Index) -> tz.Index:
        return tz.clamp(self.sequence_ids.unchecked()[token].to(tz.int64), 0, self.table.shape[0] - 1)

    @tz.function
    def keys_of(self, token: tz.Index) -> KeyList:
        rows = (self.indices.unchecked()[token].to(tz.int64) + 1) // max(self.ratio, 1)
        end = tz.clamp(rows, 0, self.capacity())
        first = max(end - self.window, 0) if self.window > 0 else 0
        return KeyList(self.table.unchecked()[self.sequence_of(token)], end - first, first)

    @tz.function
    def locate(self, keys: KeyList, position: tz.Index) -> Location:
        return locate_in_pages(keys.indices, keys.first + position, self.pool.data, self.pool.page_size())

    @tz.function
    def mean_length(self, tokens: tz.Index) -> tz.Index:
        return min(self.window, self.capacity()) if self.window > 0 else self.capacity()

    @tz.function
    def check(self, tokens: tz.Index, prefix: str) -> None:
        count, size = self.table.shape[0], max(self.pool.page_size(), 1)
        for token in range(tokens):
            sequence, index = self.sequence_ids[token], self.indices[token]
            tz.require(
                0 <= sequence < count,
                f"sequence_ids[{token}] is {sequence}, but {prefix}table has {count} sequences",
            )
            tz.require(
                index >= 0 and (index + 1) // self.ratio <= self.capacity(),
                f"indices[{token}] is {index}, but {prefix}table holds {self.capacity() * self.ratio} tokens",
            )
            pages, length, first = self.keys_of(token)
            seen = pages[first // size : tz.cdiv(first + length, size)]
            _check_indices(prefix + "table", seen, "sequence", sequence, self.pool.data.shape[0], "pages")


# The main cache, and optionally a second one whose keys follow the first's.
Caches: TypeAlias = tuple[SparseKV | PagedKV | BlockTableKV, ...]


class TokenKeys(NamedTuple):
    """All of one token's keys: the first cache's from position 0, and any second cache's from `boundary`."""

    caches: Caches
    lists: list[KeyList]
    boundary: tz.Index

    @tz.function
    def split_range(self, split: tz.Index, splits: tz.Index, multiple: int) -> tuple[tz.Index, tz.Index]:
        """The start and the end of one KV split's positions."""
        length = self.boundary + sum(keys.length for keys in self.lists[1:])
        size = tz.cdiv(length, max(splits * multiple, 1)) * multiple
        return min(split * size, length), min(split * size + size, length)

    @tz.function
    def _locate_in(self, which: int, position: tz.Index) -> Location:
        keys = self.lists[which]
        return self.caches[which].locate(keys, position) if position < keys.length else (NO_PAGE, 0)

    @tz.function
    def locate(self, position: tz.Index) -> Location:
        """Find a key's row in `pool(position)`."""
        if len(self.caches) > 1 and position >= self.boundary:
            return self._locate_in(1, position - self.boundary)
        return self._locate_in(0, position)

    @tz.function
    def pool(self, position: tz.Index) -> Rows:
        """The pool that a position belongs to. For a position within a split, it has at least one row."""
        if len(self.caches) > 1 and position >= self.boundary:
            return self.caches[1].pool
        return self.caches[0].pool


@tz.function
def token_keys(caches: Caches, token: tz.Index, block_n: int) -> TokenKeys:
    """Look up a token's keys, so that no aligned tile of `block_n` positions spans both caches."""
    lists: list[KeyList] = []
    for cache in caches:
        indices, length, first = cache.keys_of(token)
        lists = [*lists, KeyList(indices, length if cache.pool.size() > 0 else 0, first)]
    return TokenKeys(caches, lists, tz.cdiv(lists[0].length, block_n) * block_n)
