"""MLA for chips with many registers: the next tile of keys is on its way while this one is multiplied.

The queries stay in registers, and a tile lies in shared memory once, as both keys and values.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.gpu import product_dtype
from terrazzo.ops.attn.mla.kv_cache import (
    NO_PAGE,
    SCALE_GROUP,
    Caches,
    Location,
    Rows,
    TokenKeys,
    Widths,
    dequantize,
    token_keys,
)
from terrazzo.ops.attn.softmax import FLOAT_MAX, Scales, SplitKVEpilogue

# Of a row, each of _LANES threads moves _VECTOR values at a time, which makes a cache line of floats.
_LANES = _VECTOR = 8
_CHUNK = _LANES * _VECTOR
_ATOM_N = 16
_PADDING = 16  # After each row in shared memory, against bank conflicts.
# A lane reads this many values between two runs of matrix instructions, and stays this many ahead.
_STEP_VALUES, _AHEAD_VALUES = 16, 64


class Config(NamedTuple):
    heads: int
    keys: int
    threads: int
    split_kv_workgroups: int
    # Whether the queries wait in accumulator registers, for a workgroup that has a compute unit to itself.
    parks_queries: bool = False


# From the fewest heads up. They follow `tz.verify.estimate`.
CONFIGS = {
    "gfx942": (Config(16, 16, 128, 608), Config(64, 32, 256, 304, parks_queries=True)),
    "gfx950": (Config(16, 32, 256, 512), Config(64, 32, 256, 256, parks_queries=True)),
}


@tz.function
def suits(dtype: tz.DType) -> bool:
    return dtype is not tz.float32 and tz.target().name in CONFIGS


@tz.function
def config_for(max_heads: int, dtype: tz.DType) -> Config:
    return [each for each in CONFIGS[tz.target().name] if each.heads <= max_heads][-1]


@tz.function
def _my_rows(count: int) -> list[tz.Scalar]:
    """The rows of a tile that this thread moves. Where rows are few, threads past the last repeat some."""
    first = tz.thread_id().to(tz.int32) // _LANES
    return [(first + at) % count for at in range(0, count, tz.target().threads // _LANES)]


@tz.function
def _my_column() -> tz.Scalar:
    return tz.thread_id().to(tz.int32) % _LANES * _VECTOR


class _Part(NamedTuple):
    """This thread's part of each chunk of a row, as it is stored, and all of the row's scales."""

    chunks: list[tz.Vector]
    scales: tz.Vector | None

    @tz.function
    def floats(self, at: int, dtype: tz.DType) -> tz.Vector:
        if self.scales is None or self.chunks[at].dtype.bits > 8:
            return dequantize(self.chunks[at], None, dtype)
        pair = self.scales.bitcast(tz.uint16)[at] >> _my_column() // SCALE_GROUP * 8
        return dequantize(self.chunks[at], pair.to(tz.uint8).bitcast(self.scales.dtype), dtype)


@tz.function
def _read(rows: Rows, location: Location, widths: Widths) -> _Part:
    starts = range(0, widths.key, _CHUNK)
    chunks = [rows.read(location, k + _my_column(), _VECTOR, widths, rows.is_rope(k)) for k in starts]
    return _Part(chunks, None if rows.scales is None else rows.scales_of(location))


@tz.function
def _load_queries(q: Rows, token: tz.Index, heads: tz.Span, dtype: tz.DType, widths: Widths) -> list[tz.Tile]:
    """Load each chunk of the queries, through shared memory. Heads past the end repeat the last."""
    shared, own = tz.shared((len(heads), _CHUNK + _VECTOR), dtype).unchecked(), _my_rows(len(heads))
    rows = [_read(q, (token, min(heads.start + each, q.data.shape[1] - 1)), widths) for each in own]
    chunks: list[tz.Tile] = []
    for at in tz.unrolled(widths.key // _CHUNK):
        tz.barrier(memory="shared")
        if tz.thread_id() < len(heads) * _LANES:
            for head, part in zip(own, rows, strict=True):
                shared[head, tz.lanes(_my_column(), _VECTOR)] = part.floats(at, dtype)
        tz.barrier(memory="shared")
        chunks = [*chunks, shared[tz.span(0, len(heads)), tz.span(0, _CHUNK)]]
    return chunks


class _Gather(NamedTuple):
    """Brings tiles of keys into `rows`. Their pages are looked up a workgroup's worth at a time."""

    keys: TokenKeys
    first: tz.Index
    end: tz.Index
    pages: tz.Tensor
    slots: tz.Tensor
    rows: tz.Tensor
    masks: tz.Tensor  # What to add to each row's scores.
    widths: Widths

    @tz.function
    def _place(self, start: tz.Index) -> Any:
        done: Any = start - self.first
        return done.to(tz.int32) % tz.target().threads

    @tz.function
    def look_up(self, start: tz.Index) -> None:
        """Make sure of the pages of the tile at `start`. A barrier has to follow."""
        if self._place(start) == 0:
            self.pages[tz.thread_id()], self.slots[tz.thread_id()] = self.keys.locate(start + tz.thread_id())

    @tz.function
    def locate(self, start: tz.Index) -> list[Location]:
        places = [self._place(start) + each for each in _my_rows(self.rows.shape[0])]
        return [(self.pages[at], self.slots[at]) for at in places]

    @tz.function
    def fetch(self, start: tz.Index, locations: list[Location]) -> list[tuple[Any, _Part]]:
        """Start to load a tile. So that no load waits behind a branch, a masked key is read from page 0."""
        pool = self.keys.pool(start)
        return [(page != NO_PAGE, _read(pool, (max(page, 0), slot), self.widths)) for page, slot in locations]

    @tz.function
    def deposit(self, fetched: list[tuple[Any, _Part]]) -> None:
        for key, (is_valid, part) in zip(_my_rows(self.rows.shape[0]), fetched, strict=True):
            for at in tz.unrolled(len(part.chunks)):
                words = tz.where(is_valid, part.floats(at, self.rows.dtype).bitcast(tz.uint32), 0)
                self.rows[key, tz.lanes(at * _CHUNK + _my_column(), _VECTOR)] = words.bitcast(self.rows.dtype)
            if _my_column() == 0:
                self.masks[key] = tz.where(is_valid, 0.0, -math.inf)


@tz.function
def _deal_columns(tile: tz.Tile, first: int, second: int) -> tz.Tile:
    """Transpose each `first` x `second` block of a row's columns."""
    rows, columns = tile.shape
    blocks = tile.reshape(rows, columns // (first * second), first, second)
    return tz.transpose(blocks, (0, 1, 3, 2)).reshape(rows, columns)


@tz.function
def _interleave(config: Config, width: int, per_read: int, loads: int) -> None:
    """Order the product before this: its reads run ahead of its matrix instructions, with `loads` among them.

    The product takes `width` columns of the tile, of which a read gives each lane `per_read` values.
    """
    sharers = max(config.threads // tz.target().wave_size * _ATOM_N // config.heads, 1)
    values = max(config.keys * width // (sharers * tz.target().wave_size), 1)
    steps = max(values // _STEP_VALUES, 1)
    products = (
        _STEP_VALUES * tz.target().wave_size // (_ATOM_N * tz.target().matrix_atom(tz.bfloat16).shape[2])
    )
    tz.schedule_group("shared_read", _AHEAD_VALUES // per_read)
    for step in tz.unrolled(steps):
        tz.schedule_group("matrix", products)
        tz.schedule_group("shared_read", _STEP_VALUES // per_read)
        if (step + 1) * loads // steps > step * loads // steps:
            tz.schedule_group("global_read", (step + 1) * loads // steps - step * loads // steps)
    tz.schedule_fence()


@tz.kernel
def attend(
    q: Rows,
    caches: Caches,
    scales: Scales,
    epilogue: SplitKVEpilogue,
    widths: tz.Const[Widths],
    config: tz.Const[Config],
) -> None:
    """Attend for one token, one block of heads and one KV split."""
    tz.set_workgroup(config.threads)
    token, first_head, split = tz.program_id(0), tz.program_id(1) * config.heads, tz.program_id(2)
    heads, n, columns = tz.span(first_head, config.heads), tz.span(0, config.keys), tz.span(0, widths.value)
    dtype, scale = product_dtype(q, caches[0].pool), scales.of_scores()
    # With no transposing read, a lane takes a run of columns from each key, for as many matrix instructions.
    run = 1 if tz.target().matrix_loads else min(_VECTOR, widths.value // _ATOM_N)

    keys = token_keys(caches, token, config.keys)
    first, end = keys.split_range(split, tz.num_programs(2), config.keys)
    pages, slots = [tz.shared(config.threads, tz.int64).unchecked() for _ in range(2)]
    rows = tz.shared((config.keys, widths.key + _PADDING), dtype).unchecked()
    masks = tz.shared(config.keys, tz.float32).unchecked()
    gather = _Gather(keys, first, end, pages, slots, rows, masks, widths)
    gather.look_up(first)
    queries, park = _load_queries(q, token, heads, dtype, widths), tz.target().find_atom("park.b16x8")
    if park is not None and config.parks_queries:
        queries = [park(each.bitcast(tz.uint16)).bitcast(dtype) for each in queries]

    row_max, row_sum = tz.full(config.heads, -FLOAT_MAX, tz.float32), tz.zeros(config.heads)
    acc = tz.zeros((config.heads, widths.value))
    if first < end:
        fetched = gather.fetch(first, gather.locate(first))
        for start in range(first, end, config.keys):
            # The last step fetches its own tile again, which is in the cache, and costs no branch.
            later = start + config.keys if start + config.keys < end else start
            tz.barrier(memory="shared")
            gather.deposit(fetched)
            gather.look_up(later)
            tz.barrier(memory="shared")
            located = gather.locate(later)
            tz.schedule_fence()

            fetched = gather.fetch(later, located)
            scores = tz.zeros((config.heads, config.keys))
            for at, chunk in enumerate(queries):
                scores = tz.dot(chunk, rows[n, tz.span(at * _CHUNK, _CHUNK)].T, scores)
            _interleave(config, widths.key, _VECTOR, len(located) * len(queries))
            scores = tz.where(masks[n][None, :] == 0, scores * scale, -math.inf)
            old_max, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
            rescale, p = tz.exp2(old_max - row_max), tz.exp2(scores - row_max[:, None])
            row_sum = tz.fma(row_sum, rescale, tz.sum(p, axis=1))
            p, acc = p.to(dtype), acc * rescale[:, None]
            tz.schedule_fence()
            acc = tz.dot(p, _deal_columns(rows[n, columns], _ATOM_N, run), acc)
            _interleave(config, widths.value, _VECTOR if run > 1 else _VECTOR // 2, 0)

    factors = epilogue.finalize_split(split, token, heads, row_max, row_sum) * scales.of_values()
    epilogue.store(split, token, heads, columns, _deal_columns(acc * factors[:, None], run, _ATOM_N))
