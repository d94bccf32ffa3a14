"""Attention on every GPU. A workgroup decodes a tile of one token's rows to 16-bit floats in shared memory.

Decoding is exact, so rows of every format meet the same two matrix products.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.mla.rows import VALUE_WIDTH, Rows
from terrazzo.ops.mla.softmax import Results, Scales, closing, opening, weight
from terrazzo.ops.mla.sources import NOWHERE, walk_of

# A thread moves this many adjacent values of a row: 16 bytes in shared memory.
_RUN = 8
# It takes the same columns of this many keys, so that it can also write them transposed, as whole words.
_KEYS_TOGETHER = 4
# This many threads go along a row. More would crowd the banks in the transposed writes; fewer, in the others.
_NEIGHBOURS = 4
# Scores are summed over this many columns at a time.
_CHUNK = 64
MIN_SPLIT_KEYS = 128


class Config(NamedTuple):
    """Chosen from static figures; none has been timed."""

    heads: int
    keys: int
    threads: int
    queries_in_registers: bool
    # After a row of keys or queries, and after one of transposed values: no product's reads then conflict.
    padding: tuple[int, int]
    # Keys are split until there are about this many workgroups.
    workgroups: int


CONFIGS = {
    "gfx942": Config(64, 16, 256, True, (16, 4), 608),
    "gfx950": Config(64, 32, 256, True, (16, 8), 512),
    "gfx1201": Config(16, 16, 128, False, (8, 8), 64),
    "gfx1250": Config(64, 32, 256, False, (8, 8), 512),
    "sm_90": Config(32, 32, 256, False, (32, 0), 264),
}


@tz.function
def config_for(group: int) -> Config:
    config = CONFIGS[tz.target().name]
    return Config(min(config.heads, group), *config[1:])


@tz.function
def _product_dtype(q: tz.DType, kv: tz.DType) -> tz.DType:
    return tz.float16 if tz.float16 in (q, kv) else tz.bfloat16


@tz.function
def _narrow(item: Any) -> Any:
    """A GPU computes in 64 bits at half speed or less."""
    return item.to(tz.uint32)


@tz.function
def _stage_queries(q: Rows, token: Any, first_head: Any, left: int, width: int, staged: tz.Tensor) -> None:
    """`width` columns from `left` on. Heads past the last repeat it."""
    for item in range(tz.thread_id(), staged.shape[0] * width // _RUN, tz.target().threads):
        head, run = divmod(_narrow(item), width // _RUN)
        place = token, min(first_head + head, q.data.shape[1] - 1)
        (staged[head, tz.lanes(run * _RUN, _RUN)],) = q.load([place], left + run * _RUN, _RUN, staged.dtype)


@tz.function
def _held_chunk(q: Rows, token: Any, first_head: Any, left: int, staged: tz.Tensor) -> Any:
    tz.barrier(memory="shared")
    _stage_queries(q, token, first_head, left, _CHUNK, staged)
    tz.barrier(memory="shared")
    return staged[tz.span(0, staged.shape[0]), tz.span(0, _CHUNK)]


@tz.function
def _gather(pool: Rows, width: int, pages: Any, slots: Any, keys: tz.Tensor, values: tz.Tensor) -> None:
    """`keys` is [key, column], and `values` is [column, key]: each product reads along its own depth.

    A key that is skipped is read from page 0 and then cleared, so that no load waits behind a branch.
    """
    groups = keys.shape[0] // _KEYS_TOGETHER
    for item in range(tz.thread_id(), groups * width // _RUN, tz.target().threads):
        rest, neighbour = divmod(_narrow(item), _NEIGHBOURS)
        number, group = divmod(rest, groups)
        column = (number * _NEIGHBOURS + neighbour) * _RUN
        own = [group * _KEYS_TOGETHER + n for n in range(_KEYS_TOGETHER)]
        runs = pool.load([(max(pages[key], 0), slots[key]) for key in own], column, _RUN, keys.dtype)
        runs = [
            tz.where(pages[key] == NOWHERE, 0, run.bitcast(tz.uint32)).bitcast(keys.dtype)
            for key, run in zip(own, runs, strict=True)
        ]
        for key, run in zip(own, runs, strict=True):
            keys[key, tz.lanes(column, _RUN)] = run
        if column < VALUE_WIDTH:
            for n in tz.unrolled(_RUN):
                values[column + n, tz.lanes(own[0], _KEYS_TOGETHER)] = tz.concat(*runs)[n::_RUN]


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
    keys = tz.shared((config.keys, width + config.padding[0]), dtype).unchecked()
    values = tz.shared((VALUE_WIDTH, config.keys + config.padding[1]), dtype).unchecked()
    pages, slots = [tz.shared(config.keys, tz.int64).unchecked() for _ in range(2)]
    heads, all_keys, columns = (
        tz.span(first_head, config.heads),
        tz.span(0, config.keys),
        tz.span(0, VALUE_WIDTH),
    )

    staged_width = _CHUNK if config.queries_in_registers else width
    staged = tz.shared((config.heads, staged_width + config.padding[0]), dtype).unchecked()
    if config.queries_in_registers:
        held = [_held_chunk(q, token, first_head, left, staged) for left in range(0, width, _CHUNK)]
    else:
        _stage_queries(q, token, first_head, 0, width, staged)

    walk, factor = walk_of(sources, token, config.keys), scales.of_scores()
    first, end = walk.share(split, tz.num_programs(2), config.keys)
    peak, mass = opening(sink, heads, split, tz.zeros(config.heads))
    total = tz.zeros((config.heads, VALUE_WIDTH))
    for start in range(first, end, config.keys):
        if tz.thread_id() < config.keys:
            pages[tz.thread_id()], slots[tz.thread_id()] = walk.locate(start + tz.thread_id())
        tz.barrier(memory="shared")
        _gather(walk.pool(start), width, pages, slots, keys, values)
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
