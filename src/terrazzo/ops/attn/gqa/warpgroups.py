"""Prefill on chips with warpgroup matrix instructions, after FlashAttention-3.

One role loads Q, K and V into rings: whole tiles of a dense cache by TMA, and all else row by row. The other
starts a tile's Q K together with the last tile's P V, so that the softmax runs under a product. Its two
warpgroups share no barrier in the loop, and fill each other's gaps. The workgroups are persistent.
Values over 128 wide take so many registers that a workgroup has one tile, and one product in flight.
"""

from typing import Any, NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import tile_width
from terrazzo.ops.attn.gqa.tiles import Problem, QueryTile, empty_softmax

BLOCK_M = 128
_MOST_STAGES = 3

# Of Q, K and V.
_Rings: TypeAlias = tuple[tz.Ring, tz.Ring, tz.Ring]


@tz.function
def suits(problem: Problem) -> bool:
    """Whether the target has what this schedule needs, and the operands can be copied as they are."""
    target, q, cache = tz.target(), problem.queries.q, problem.cache
    if not (target.has_tma and target.warpgroup_atoms and q.dtype.bits == 16 and cache.k.dtype is q.dtype):
        return False
    fits: bool = tz.can_feed(q, 1) and tz.can_map(cache.k) and tz.can_map(cache.v)
    return fits


@tz.function
def _is_wide(problem: Problem) -> bool:
    """Whether the sums leave no registers for a loop over tiles, or for two products at once."""
    return problem.cache.geometry.widths[1] > 128


@tz.function
def grid_for(problem: Problem, tiles: tz.Index) -> tz.Index:
    return tiles if _is_wide(problem) else tz.persistent_grid(tiles)


class _Rows(NamedTuple):
    """The rows that fill a buffer. -1 gives zeros."""

    tile: QueryTile
    start: Any
    end: Any

    @tz.function
    def of_query(self, row: tz.Index) -> tz.Index:
        found: tz.Index = self.tile.queries.row(self.tile.head, self.tile.first + row)
        return found

    @tz.function
    def of_key(self, row: Any) -> tz.Index:
        tile, key = self.tile, self.start + row
        if tile.cache.table is None:  # a tensor map's rows fit 32 bits
            first, count = (tile.padding + self.start).to(tz.int32), (self.end - self.start).to(tz.int32)
            return tz.where(row.to(tz.int32) < count, first + row.to(tz.int32), -1).to(tz.int64)
        position = (tile.padding + min(key, self.end - 1)) & (1 << 63) - 1  # spares the division a sign
        found = tile.cache.row_of(tile.head.sequence, position)
        return tz.where(key < self.end, found, -1)


@tz.function
def _turns(problem: Problem, tiles: tz.Scalar) -> tz.Index:
    return 1 if _is_wide(problem) else tz.cdiv(tiles, max(tz.num_programs(0).to(tz.uint32), 1))


@tz.function
def _tile_at(problem: Problem, turn: Any, tiles: tz.Scalar) -> QueryTile:
    """Turns go back and forth over the workgroups, which evens out tiles of falling length."""
    count, own = tz.num_programs(0).to(tz.uint32), tz.program_id(0).to(tz.uint32)
    number = turn.to(tz.uint32) * count + (count - 1 - own if turn & 1 else own)
    head, first = problem.queries.tile_at(min(number, tiles - 1), BLOCK_M)
    return problem.tile(
        head, first if number < tiles else head.tokens * problem.cache.geometry.group, BLOCK_M
    )


@tz.function
def _fill(ring: tz.Ring, gather: tz.RowGather, is_mapped: bool = False) -> None:
    gather.load(ring.acquire()[0], 0, ring.barrier)
    if is_mapped:  # its readers expect TMA's writes, so these have to land before the commit's fence
        tz.commit_copies()
        tz.await_copies()
    ring.commit()


@tz.function
def _gather(rings: _Rings, problem: Problem, tiles: tz.Scalar, block_n: int, is_mapped: bool) -> None:
    widths = [tile_width(each) for each in problem.cache.geometry.widths]
    for turn in range(_turns(problem, tiles)):
        tile = _tile_at(problem, turn, tiles)
        if not problem.is_in_prefill(tile):
            continue
        (begin, end), head = tile.key_range(), tile.head
        if begin >= end:
            continue
        _fill(rings[0], tz.RowGather(problem.queries.q, (BLOCK_M, widths[0]), _Rows(tile, 0, 0).of_query))
        sources = problem.cache.matrices(head.sequence, head.kv_head)
        for start in range(begin, end, block_n):
            if is_mapped and start + block_n <= tile.length:
                for ring in rings[1:]:
                    ring.put((head.sequence, head.kv_head, tile.padding + start, 0))
                continue
            rows = _Rows(tile, start, end).of_key
            for ring, source, width in zip(rings[1:], sources, widths, strict=True):
                _fill(ring, tz.RowGather(source, (block_n, width), rows), is_mapped)


@tz.function
def _whole(buffer: tz.Tensor) -> tz.Tile:
    whole: tz.Tile = buffer[tz.span(0, buffer.shape[0]), tz.span(0, buffer.shape[1])]
    return whole


@tz.function
def _attend(rings: _Rings, problem: Problem, tiles: tz.Scalar, block_n: int) -> None:
    (queries, keys, values), dtype, is_wide = rings, problem.queries.q.dtype, _is_wide(problem)
    for turn in range(_turns(problem, tiles)):
        tile = _tile_at(problem, turn, tiles)
        if not problem.is_in_prefill(tile):
            continue
        state, acc = empty_softmax(BLOCK_M), tz.zeros((BLOCK_M, tile_width(problem.cache.geometry.widths[1])))
        begin, end = tile.key_range()
        # The shuffle shows that the loop is uniform, which keeps the matrices' addresses in scalar registers.
        steps = tz.wave_shuffle(tz.cdiv(end - begin, block_n).to(tz.int32), 0)
        if steps > 0:
            (q,), (k,) = queries.wait(), keys.wait()
            products = tz.dot(_whole(q), _whole(k).T)
            keys.release()
            state, p, _ = state.step(tile.scores(products, begin))
            weights, (v,) = p.to(dtype), values.wait()
            for step in range(1, steps):
                if is_wide:
                    acc = tz.dot(weights, _whole(v), acc)
                    values.release()
                (k,) = keys.wait()
                products = tz.dot(_whole(q), _whole(k).T)
                if not is_wide:
                    acc = tz.dot(weights, _whole(v), acc)
                state, p, rescale = state.step(tile.scores(products, begin + step * block_n))
                # A release waits for P V. This wait's loop keeps ptxas from moving that above the softmax.
                (v,) = values.wait()
                keys.release()
                if not is_wide:
                    values.release()
                weights, acc = p.to(dtype), acc * rescale[:, None]
            queries.release()
            acc = tz.dot(weights, _whole(v), acc)
            values.release()
        if is_wide:  # found again, which the shuffle hides from LLVM, so as not to be kept through the loop
            tile = _tile_at(problem, turn, tz.wave_shuffle(tiles, 0))
        tile.store(acc, state)


@tz.function
def _by_heads(dense: tz.Tensor) -> tz.Tensor:
    shape, stride = [(each[0], each[2], each[1], each[3]) for each in (dense.shape, dense.layout.stride)]
    return tz.Tensor(dense.pointer, tz.Layout(shape, stride))


@tz.kernel(fast_math=True)
def prefill_in_roles(problem: Problem, tiles: int) -> None:
    tz.set_workgroup(384)
    problem = problem.with_constant_widths()
    dtype, widths = problem.queries.q.dtype, [tile_width(each) for each in problem.cache.geometry.widths]
    # The tanh of a softcap needs registers beside the scores'.
    block_n = (128 if max(widths) <= 128 else 64) // (1 if problem.softmax.softcap is None else 2)
    room = tz.target().ring_bytes // dtype.itemsize - BLOCK_M * widths[0]
    stages = min(room // (block_n * sum(widths)), _MOST_STAGES)
    queries = tz.Ring(((BLOCK_M, widths[0]), dtype), stages=1)
    is_mapped, shapes = problem.cache.table is None, [(block_n, each) for each in widths]
    keys, values = [
        tz.Ring(tz.TensorMap(_by_heads(source), shape) if is_mapped else (shape, dtype), stages=stages)
        for source, shape in zip(problem.cache[:2], shapes, strict=True)
    ]
    count: Any = tiles
    # Unsigned words take half the registers of indices, and divide without a call.
    arguments = (queries, keys, values), problem, count.to(tz.uint32), block_n
    # A softcap, or a window's masks on the largest tile, takes registers that would serve to gather pages.
    is_masked = problem.softmax.window is not None and problem.cache.geometry.widths == (128, 128)
    registers = (224, 56) if is_masked or problem.softmax.softcap is not None else (216, 72)
    tz.run_roles(
        tz.Role(_attend, *arguments, threads=256, registers=registers[0]),
        tz.Role(_gather, *arguments, is_mapped, threads=128, registers=registers[1]),
    )
