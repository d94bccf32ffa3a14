"""Attention on every GPU. A workgroup decodes a tile of one token's rows to 16-bit floats in shared memory.

Decoding is exact, so rows of every format meet the same two matrix products.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.mla.rows import VALUE_WIDTH, Rows
from terrazzo.ops.mla.softmax import Results, Scales, closing, opening, weight
from terrazzo.ops.mla.sources import NOWHERE, Walk, walk_of

# A thread moves this many adjacent values of a row: 16 bytes in shared memory, which is also the padding.
_RUN = 8
# It takes the same columns of this many keys, so that it can also write them transposed, as whole words.
_KEYS_TOGETHER = 4
# Scores are summed over this many columns at a time.
_CHUNK = 64
MIN_SPLIT_KEYS = 128


class Config(NamedTuple):
    """Chosen from static figures; none has been timed."""

    heads: int
    keys: int
    threads: int
    queries_in_registers: bool
    # Keys are split until there are about this many workgroups.
    workgroups: int


CONFIGS = {
    "gfx942": Config(64, 16, 256, True, 608),
    "gfx950": Config(64, 32, 256, True, 512),
    "gfx1201": Config(16, 16, 128, False, 64),
    "gfx1250": Config(64, 32, 256, False, 512),
    "sm_90": Config(64, 32, 256, False, 264),
}


@tz.function
def config_for(group: int) -> Config:
    config = CONFIGS[tz.target().name]
    return Config(min(config.heads, group), *config[1:])


@tz.function
def _product_dtype(q: tz.DType, kv: tz.DType) -> tz.DType:
    return tz.float16 if tz.float16 in (q, kv) else tz.bfloat16


@tz.function
def _stage_queries(q: Rows, token: Any, first_head: Any, left: int, staged: tz.Tensor) -> None:
    """From column `left` on. Heads past the last repeat it."""
    across = staged.shape[1] // _RUN - 1
    for item in range(tz.thread_id(), staged.shape[0] * across, tz.target().threads):
        head, column = _quotient_and_remainder(item, across, _RUN)
        source = min(first_head + head, q.data.shape[1] - 1)
        staged[head, tz.lanes(column, _RUN)] = q.load(token, source, left + column, _RUN, staged.dtype)


@tz.function
def _quotient_and_remainder(item: Any, across: int, step: int) -> Any:
    """Of a small number, in 32 bits. The remainder counts steps."""
    down, rest = divmod(item.to(tz.uint32), across)
    return down, rest * step


@tz.function
def _held_chunk(q: Rows, token: Any, first_head: Any, left: int, staged: tz.Tensor) -> Any:
    tz.barrier(memory="shared")
    _stage_queries(q, token, first_head, left, staged)
    tz.barrier(memory="shared")
    return staged[tz.span(0, staged.shape[0]), tz.span(0, _CHUNK)]


@tz.function
def _locate(walk: Walk, start: Any, end: Any, pages: tz.Tensor, slots: tz.Tensor) -> None:
    key = tz.thread_id()
    if key < pages.shape[0]:
        pages[key], slots[key] = walk.locate(start + key) if start + key < end else (NOWHERE, 0)


@tz.function
def _run_of(pool: Rows, page: Any, slot: Any, column: Any, dtype: tz.DType) -> Any:
    return tz.splat(0, _RUN, dtype) if page == NOWHERE else pool.load(page, slot, column, _RUN, dtype)


@tz.function
def _gather(walk: Walk, start: Any, pages: Any, slots: Any, keys: tz.Tensor, values: tz.Tensor) -> None:
    """`keys` is [key, column], and `values` is [column, key]: each product reads along its own depth."""
    groups, across = keys.shape[0] // _KEYS_TOGETHER, keys.shape[1] // _RUN - 1
    for item in range(tz.thread_id(), groups * across, tz.target().threads):
        number, first = _quotient_and_remainder(item, groups, _KEYS_TOGETHER)
        column, own = number * _RUN, [first + n for n in range(_KEYS_TOGETHER)]
        runs = [_run_of(walk.pool(start + key), pages[key], slots[key], column, keys.dtype) for key in own]
        for key, run in zip(own, runs, strict=True):
            keys[key, tz.lanes(column, _RUN)] = run
        if column < VALUE_WIDTH:
            for n in tz.unrolled(_RUN):
                values[column + n, tz.lanes(first, _KEYS_TOGETHER)] = tz.concat(*runs)[n::_RUN]


@tz.kernel
def attend(
    q: Rows,
    sources: Any,
    sink: tz.Tensor | None,
    scales: Scales,
    results: Results,
    width: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """One token, one group of heads and one split."""
    tz.set_workgroup(config.threads)
    token, first_head, split = tz.program_id(0), tz.program_id(1) * config.heads, tz.program_id(2)
    dtype = _product_dtype(q.dtype(), sources[0].pool.dtype())
    keys = tz.shared((config.keys, width + _RUN), dtype).unchecked()
    values = tz.shared((VALUE_WIDTH, config.keys + _RUN), dtype).unchecked()
    pages, slots = [tz.shared(config.keys, tz.int64).unchecked() for _ in range(2)]
    heads, all_keys, columns = (
        tz.span(first_head, config.heads),
        tz.span(0, config.keys),
        tz.span(0, VALUE_WIDTH),
    )

    staged_width = _CHUNK if config.queries_in_registers else width
    staged = tz.shared((config.heads, staged_width + _RUN), dtype).unchecked()
    if config.queries_in_registers:
        held = [_held_chunk(q, token, first_head, left, staged) for left in range(0, width, _CHUNK)]
    else:
        _stage_queries(q, token, first_head, 0, staged)

    walk, factor = walk_of(sources, token), scales.of_scores()
    first, end = walk.share(split, tz.num_programs(2), config.keys)
    peak, mass = opening(sink, heads, split, tz.zeros(config.heads))
    total = tz.zeros((config.heads, VALUE_WIDTH))
    for start in range(first, end, config.keys):
        _locate(walk, start, end, pages, slots)
        tz.barrier(memory="shared")
        _gather(walk, start, pages, slots, keys, values)
        is_named = pages[all_keys] != NOWHERE
        tz.barrier(memory="shared")

        scores = tz.zeros((config.heads, config.keys))
        for number in tz.unrolled(width // _CHUNK):
            chunk = tz.span(number * _CHUNK, _CHUNK)
            queries = held[number] if config.queries_in_registers else staged[tz.span(0, config.heads), chunk]
            scores = tz.dot(queries, keys[all_keys, chunk].T, scores)
        scores = tz.where(is_named[None, :], scores * factor, -math.inf)
        earlier, peak = peak, tz.maximum(peak, tz.max(scores, axis=1))
        shrinkage, weights = weight(earlier, peak), weight(scores, peak[:, None])
        mass = tz.fma(mass, shrinkage, tz.sum(weights, axis=1))
        total = tz.dot(weights.to(dtype), values[columns, all_keys].T, total * shrinkage[:, None])

    factors, lse = closing(peak, mass)
    results.store_lse(split, token, heads, lse)
    results.store_values(split, token, heads, columns, total * (factors * scales.of_values())[:, None])
