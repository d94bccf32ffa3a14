"""Attention on every GPU. A workgroup gathers a tile of one token's rows into shared memory.

Rows decode exactly to 16-bit floats, so every format meets the same two matrix products. Where the matrix
unit takes MXFP8, and both queries and keys are that, the first product reads their codes as they are.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.gpu_tiles import FLOAT_CHUNK, RUN, Staged, allocate, coded_columns, product
from terrazzo.ops.attn.mla.rows import VALUE_WIDTH, Rows
from terrazzo.ops.attn.mla.softmax import LARGEST, Results, Scales, weight
from terrazzo.ops.attn.mla.sources import NOWHERE, walk_of

# A thread takes the same columns of this many keys, so that it can write them transposed, as whole words.
_KEYS_TOGETHER = 4
# This many threads go along a row. More would crowd the banks in the transposed writes; fewer, in the others.
_NEIGHBOURS = 4
MIN_SPLIT_KEYS = 128


class Config(NamedTuple):
    """Chosen from static figures; none has been timed."""

    heads: int
    keys: int
    threads: int
    queries_in_registers: bool
    # Against bank conflicts: after a row of keys or queries, and after one of transposed values.
    padding: tuple[int, int]
    # Keys are split until there are about this many workgroups.
    workgroups: int
    multiplies_mxfp8: bool = False


CONFIGS = {
    "gfx942": Config(64, 16, 256, True, (16, 4), 608),
    "gfx950": Config(64, 32, 256, True, (16, 8), 512, multiplies_mxfp8=True),
    "gfx1201": Config(16, 16, 128, False, (8, 8), 64),
    "gfx1250": Config(64, 32, 256, False, (8, 8), 512, multiplies_mxfp8=True),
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
def _stage_queries(q: Rows, token: Any, heads: Any, left: int, staged: Staged, dtype: tz.DType) -> None:
    """From column `left` on. Heads past the last repeat it."""
    tz.barrier(memory="shared")
    for item in range(tz.thread_id(), len(heads) * staged.width // RUN, tz.target().threads):
        head, run = divmod(_narrow(item), staged.width // RUN)
        place = token, min(heads.start + head, q.data.shape[1] - 1)
        staged.write(head, run * RUN, q.load([place], left + run * RUN, RUN, dtype)[0])
    tz.barrier(memory="shared")


@tz.function
def _gather(pool: Rows, pages: tz.Tensor, slots: tz.Tensor, keys: Staged, values: tz.Tensor) -> None:
    """`keys` is [key, column], and `values` is [column, key]: each product reads along its own depth.

    So that no load waits behind a branch, a skipped key is read from page 0. Its value is cleared here, and
    its score later.
    """
    groups = pages.shape[0] // _KEYS_TOGETHER
    for item in range(tz.thread_id(), groups * keys.width // RUN, tz.target().threads):
        rest, neighbour = divmod(_narrow(item), _NEIGHBOURS)
        number, group = divmod(rest, groups)
        column = (number * _NEIGHBOURS + neighbour) * RUN
        own = [group * _KEYS_TOGETHER + n for n in range(_KEYS_TOGETHER)]
        runs = pool.load([(max(pages[key], 0), slots[key]) for key in own], column, RUN, values.dtype)
        for key, run in zip(own, runs, strict=True):
            keys.write(key, column, run)
        if column < VALUE_WIDTH:
            words = [
                tz.where(pages[key] == NOWHERE, 0, run.values.bitcast(tz.uint32))
                for key, run in zip(own, runs, strict=True)
            ]
            square = tz.concat(*words).bitcast(values.dtype)
            for n in tz.unrolled(RUN):
                values[column + n, tz.lanes(own[0], _KEYS_TOGETHER)] = square[n::RUN]


@tz.kernel
def attend(
    q: Rows,
    sources: Any,
    scales: Scales,
    results: Results,
    width: tz.Const[int],
    config: tz.Const[Config],
) -> None:
    """One token, one group of heads and one split."""
    tz.set_workgroup(config.threads)
    token, first_head, split = tz.program_id(0), tz.program_id(1) * config.heads, tz.program_id(2)
    dtype = _product_dtype(q.dtype(), sources[0].pool.dtype())
    is_alike = coded_columns(q) == coded_columns(sources[0].pool)
    coded = coded_columns(q) if config.multiplies_mxfp8 and is_alike else 0
    keys = allocate(config.keys, width, coded, dtype, config.padding[0])
    values = tz.shared((VALUE_WIDTH, config.keys + config.padding[1]), dtype).unchecked()
    pages, slots = [tz.shared(config.keys, tz.int64).unchecked() for _ in range(2)]
    heads = tz.span(first_head, config.heads)
    all_keys, columns = tz.span(0, config.keys), tz.span(0, VALUE_WIDTH)

    # Floats that are bound for registers go through a little shared memory at a time.
    step = FLOAT_CHUNK if config.queries_in_registers and not coded else width
    queries = allocate(config.heads, step, coded, dtype, config.padding[0])
    held: list[Any] = []
    for left in tz.unrolled(0, width, step):
        _stage_queries(q, token, heads, left, queries, dtype)
        held = held + queries.chunks() if config.queries_in_registers else held

    walk, factor = walk_of(sources, token, config.keys), scales.of_scores()
    first, end = walk.share(split, tz.num_programs(2), config.keys)
    peak, mass = tz.full(config.heads, -LARGEST, tz.float32), tz.zeros(config.heads)
    total = tz.zeros((config.heads, VALUE_WIDTH))
    for start in range(first, end, config.keys):
        if tz.thread_id() < config.keys:
            pages[tz.thread_id()], slots[tz.thread_id()] = walk.locate(start + tz.thread_id())
        tz.barrier(memory="shared")
        _gather(walk.pool(start), pages, slots, keys, values)
        is_named = pages[all_keys] != NOWHERE
        tz.barrier(memory="shared")

        scores = product(held or queries.chunks(), keys.chunks())
        scores = tz.where(is_named[None, :], scores * factor, -math.inf)
        earlier, peak = peak, tz.maximum(peak, tz.max(scores, axis=1))
        shrinkage, weights = weight(earlier, peak), weight(scores, peak[:, None])
        mass = tz.fma(mass, shrinkage, tz.sum(weights, axis=1))
        total = tz.dot(weights.to(dtype), values[columns, all_keys].T, total * shrinkage[:, None])

    factors = results.conclude_split(split, token, heads, peak, mass) * scales.of_values()
    results.store_values(split, token, heads, columns, total * factors[:, None])
