"""MLA on chips with warpgroup matrix instructions and TMA, as three roles that rings join.

    gather  --- KV rows ---> score: S = Q K, and the online softmax
       |                       | P, and each head's rescaling
       +------- KV rows ---> accumulate: O += P V

A job is one token, 64 heads and one KV split. A persistent workgroup loads each job's first rows under the
epilogue of the last, whose result leaves by TMA through the stages of its last tile.

Shared memory limits how far loads run ahead. So a tile passes through it in strips of columns, each of which
is refilled as soon as P V has read it, and a strip of Q stays in registers to make room for one more.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.decoding import RowDecoder, own_rows
from terrazzo.ops.attn.mla.gpu import product_dtype
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, Caches, Location, Rows, Widths, token_keys
from terrazzo.ops.attn.softmax import FLOAT_MAX, Scales, SplitKVEpilogue, view_at

HEADS, KEYS = 64, 64
# A workgroup fills a compute unit's shared memory, so the keys are split for one workgroup each.
SPLIT_KV_WORKGROUPS = 132
# The columns of a stage, and of one P V.
_STRIP = 256
# Of the accumulating, scoring and gathering threads. Decoding takes those that would hold a strip of Q.
_REGISTERS, _REGISTERS_TO_DECODE = (160, 136, 56), (160, 96, 96)


@tz.function
def suits(dtype: tz.DType, widths: Widths) -> bool:
    """Whether the target has what this schedule needs, for these operands."""
    target = tz.target()
    return target.has_tma and bool(target.warpgroup_atoms) and dtype.bits == 16 and widths.value >= _STRIP


@tz.function
def _needs_decoding(rows: Rows) -> bool:
    return rows.data.dtype.bits == 8


@tz.function
def can_attend(q: Rows, caches: Caches) -> bool:
    """Whether all rows are aligned, and some pool has a page 0 for masked keys to read."""
    fits: bool = max([each.pool.size() for each in caches]) > 0
    for rows in (q, *[each.pool for each in caches]):
        fits = fits and tz.can_map(rows.data) and (rows.rope is None or tz.can_map(rows.rope))
    return fits


@tz.function
def _has_even_jobs(caches: Caches) -> bool:
    """Whether every token lists as many keys, in a matrix. The hardware deals out uneven jobs better."""
    return min([each.indices.ndim for each in caches]) == 2


class _Job(NamedTuple):
    token: tz.Index
    first_head: tz.Index
    tiles: tz.Index  # at least one, though all its keys may be masked

    @tz.function
    def head(self, row: tz.Index) -> tz.Index:
        return self.first_head + row

    @tz.function
    def heads(self) -> tz.Span:
        return tz.span(self.first_head, HEADS)


class _Plan(NamedTuple):
    widths: Widths
    held: int  # the columns of Q that stay in registers
    by_tma: bool  # whether TMA stores the result, of which there is then one split
    turns: Any  # this workgroup's jobs


class _Rings(NamedTuple):
    jobs: tz.Ring
    queries: tz.Ring  # the columns of Q that are not in registers
    tails: tz.Ring  # a tile's pages and slots, and any columns of its keys that are not values
    strips: tz.Ring
    weights: tz.Ring  # P, and each head's factor for the sums so far
    factors: tz.Ring  # those that normalise the result


@tz.function
def _uniform(number: Any) -> tz.Scalar:
    """The shuffle shows that a wave agrees, so that its loops keep their addresses in scalar registers."""
    return tz.wave_shuffle(number.to(tz.int32), 0)


@tz.function
def _next_job(rings: _Rings) -> _Job:
    (fields,) = rings.jobs.wait()
    job = _Job(*[_uniform(fields[each]) for each in range(len(_Job._fields))])
    rings.jobs.release()
    return job


# Gather


@tz.function
def _load_queries(rings: _Rings, q: Rows, job: _Job, held: int, widths: Widths) -> None:
    if held:
        rows = tz.RowGather(q.data.unchecked()[job.token], (HEADS, held), job.head)
        rows.load(rings.strips.acquire()[0], 0, rings.strips.barrier)
        rings.strips.commit()
    if _needs_decoding(q):
        heads = [min(job.head(row), q.data.shape[1] - 1) for row in own_rows(HEADS)]
        decoder = RowDecoder(q, [(job.token, head) for head in heads], widths)
        decoder.load(rings.queries.acquire()[0], 0, rings.queries.barrier)
        rings.queries.commit()
    else:
        rings.queries.put((job.token, job.first_head, held))


@tz.function
def _start_tile(tails: tz.Ring, pool: Rows, location: Location, widths: Widths) -> tz.RowGather | RowDecoder:
    """Share out the keys' locations, of which each thread has one, and load the tail. Returns the rows."""
    pages, slots, *buffers = [each.unchecked() for each in tails.acquire()]
    if tz.thread_id() < KEYS:
        pages[tz.thread_id()], slots[tz.thread_id()] = location
    tz.barrier(memory="shared")
    rows: list[tz.RowGather | RowDecoder]
    if _needs_decoding(pool):
        rows = [RowDecoder(pool, [(pages[row], slots[row]) for row in own_rows(KEYS)], widths)]
    else:
        indices, shapes = (pages, slots)[: pool.data.ndim - 1], [each.shape for each in buffers]
        rows = [tz.RowGather(pool.data, shape, indices) for shape in ((KEYS, _STRIP), *shapes)]
    for buffer in buffers:
        rows[-1].load(buffer, widths.value, tails.barrier)
    tails.commit()
    return rows[0]


@tz.function
def _gather(rings: _Rings, plan: _Plan, jobs: tz.TileScheduler, q: Rows, caches: Caches) -> None:
    """Announce each job, and load its queries and then each tile of its rows."""
    key, widths = tz.thread_id() % KEYS, plan.widths
    split, splits = (0, 1) if plan.by_tma else (tz.program_id(1), tz.num_programs(1))
    for turn in range(plan.turns):
        token, block = jobs[turn]
        keys = token_keys(caches, token, KEYS)
        first, end = keys.split_range(split, splits, KEYS)
        job = _Job(token, block * HEADS, _uniform(max(tz.cdiv(end - first, KEYS), 1)))
        location = keys.locate(first + key)
        (fields,) = rings.jobs.acquire()
        if tz.thread_id() == 0:
            fields[0], fields[1], fields[2] = job
        rings.jobs.commit()
        _load_queries(rings, q, job, plan.held, widths)
        for tile in range(job.tiles):
            start = first + tile * KEYS
            # The tile of a job with no keys lies past them all, where the last pool may be empty.
            pool = keys.pool(start) if caches[-1].pool.size() > 0 else caches[0].pool
            rows = _start_tile(rings.tails, pool, location, widths)
            for left in tz.unrolled(0, widths.value, _STRIP):
                if left + _STRIP == widths.value:  # the longest wait follows, and hides this load
                    location = keys.locate(start + KEYS + key)
                rows.load(rings.strips.acquire()[0], left, rings.strips.barrier)
                rings.strips.commit()


# Score


@tz.function
def _scores(
    rings: _Rings, held: tz.Tile | None, rest: tz.Tensor, scale: tz.Scalar, widths: Widths
) -> tz.Tile:
    """Compute the next tile's masked scores, from the columns of Q in registers and the `rest`."""
    m, n, skipped = tz.span(0, HEADS), tz.span(0, KEYS), widths.key - rest.shape[1]
    (pages, _, *tails), scores = rings.tails.wait(), None
    for k in tails:
        scores = tz.dot(rest[m, tz.span(widths.value - skipped, k.shape[1])], k[n, tz.span(0, k.shape[1])].T)
    for left in tz.unrolled(0, widths.value, _STRIP):
        (k,) = rings.strips.wait()
        a = held if held is not None and left == 0 else rest[m, tz.span(left - skipped, _STRIP)]
        scores = tz.dot(a, k[n, tz.span(0, _STRIP)].T, scores)
    scores = tz.where(pages[n][None, :] != NO_PAGE, scores * scale, -math.inf)
    rings.tails.release()
    for _ in tz.unrolled(0, widths.value, _STRIP):
        rings.strips.release()
    return scores


@tz.function
def _score(rings: _Rings, plan: _Plan, scales: Scales, epilogue: SplitKVEpilogue) -> None:
    """Send each tile's P with the factor for the sums so far, and last the factor that normalises them."""
    scale = scales.of_scores()
    for _ in range(plan.turns):
        job, in_registers = _next_job(rings), None
        if plan.held:
            in_registers = rings.strips.wait()[0][tz.span(0, HEADS), tz.span(0, plan.held)]
            rings.strips.release()
        (rest,) = rings.queries.wait()
        row_max, row_sum = tz.full(HEADS, -FLOAT_MAX, tz.float32), tz.zeros(HEADS)
        for _ in range(job.tiles):
            scores = _scores(rings, in_registers, rest, scale, plan.widths)
            old_max, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
            rescale, p = tz.exp2(old_max - row_max), tz.exp2(scores - row_max[:, None])
            rings.weights.put(p.to(rest.dtype), rescale)
            row_sum = tz.fma(row_sum, rescale, tz.sum(p, axis=1))
        rings.queries.release()
        factors = epilogue.finalize_split(tz.program_id(1), job.token, job.heads(), row_max, row_sum)
        rings.factors.put(factors * scales.of_values())


# Accumulate


@tz.function
def _add_tile(rings: _Rings, accs: list[tz.Tile], releases: bool) -> tuple[list[tz.Tile], list[tz.Tensor]]:
    """Add one tile's P V to each strip of the result. Also returns the tile's stages."""
    stages, m, n = [rings.strips.wait()[0] for _ in accs], tz.span(0, HEADS), tz.span(0, KEYS)
    p, rescale = rings.weights.wait()
    sums: list[tz.Tile] = []
    for v, acc in zip(stages, [each * rescale[m][:, None] for each in accs], strict=True):
        sums = [*sums, tz.dot(p[m, n], v[n, tz.span(0, _STRIP)], acc)]
        if releases:
            rings.strips.release()
    rings.weights.release()
    return sums, stages


@tz.function
def _store_by_tma(
    rings: _Rings, job: _Job, accs: list[tz.Tile], stages: list[tz.Tensor], out: tz.Tensor
) -> None:
    """Normalise a job's sums, and send them through its last tile's stages, which are then released."""
    m = tz.span(0, HEADS)
    factors = rings.factors.wait()[0][m][:, None]
    rings.factors.release()
    tz.barrier(memory="shared")  # slower waves may still be reading V
    for number, (acc, stage) in enumerate(zip(accs, stages, strict=True)):
        stage[m, tz.span(0, _STRIP)] = (acc * factors).to(out.dtype)
        tz.TensorMap(out, (HEADS, _STRIP)).store((job.token, job.first_head, number * _STRIP), stage)
    tz.await_stores()
    for _ in stages:
        rings.strips.release()


@tz.function
def _store_from_registers(rings: _Rings, job: _Job, accs: list[tz.Tile], out: tz.Tensor) -> None:
    """Normalise the sums of a workgroup's only job, and store them."""
    factors, rows = rings.factors.wait()[0][tz.span(0, HEADS)][:, None], view_at(out, job.token)
    for number, acc in enumerate(accs):
        rows[job.heads(), tz.span(number * _STRIP, _STRIP)] = acc * factors


@tz.function
def _accumulate(rings: _Rings, plan: _Plan, epilogue: SplitKVEpilogue) -> None:
    """Sum each job's P V, and store it."""
    for _ in range(plan.turns):
        job = _next_job(rings)
        if plan.held:
            rings.strips.wait()
            rings.strips.release()
        accs = [tz.zeros((HEADS, _STRIP)) for _ in range(plan.widths.value // _STRIP)]
        for _ in range(job.tiles - 1 if plan.by_tma else job.tiles):
            accs = _add_tile(rings, accs, releases=True)[0]
        if plan.by_tma:
            _store_by_tma(rings, job, *_add_tile(rings, accs, releases=False), epilogue.out)
        elif epilogue.partial_out.shape[0] > 0:
            _store_from_registers(rings, job, accs, view_at(epilogue.partial_out, tz.program_id(1)))
        else:
            _store_from_registers(rings, job, accs, epilogue.out)


@tz.kernel(fast_math=True)
def attend_in_roles(
    q: Rows,
    caches: Caches,
    scales: Scales,
    epilogue: SplitKVEpilogue,
    widths: tz.Const[Widths],
    by_tma: tz.Const[bool],
) -> None:
    """Only a kernel that stores `by_tma` has the registers to be persistent."""
    tz.set_workgroup(512)
    dtype, (tokens, heads, _) = product_dtype(q, caches[0].pool), q.data.shape
    decodes = _needs_decoding(q) or _needs_decoding(caches[0].pool)
    held, tail = 0 if decodes or widths.key == _STRIP else _STRIP, widths.key - widths.value
    rest, words, per_head = (HEADS, widths.key - held), ((KEYS,), tz.int32), ((HEADS,), tz.float32)
    # The strips take the columns that Q, two tails and P leave.
    room = tz.target().ring_bytes // (KEYS * dtype.itemsize) - rest[1] - 2 * tail - KEYS
    rings = _Rings(
        tz.Ring(((len(_Job._fields),), tz.int32), stages=2),
        tz.Ring((rest, dtype) if _needs_decoding(q) else tz.TensorMap(q.data, rest), stages=1),
        tz.Ring(words, words, *[((KEYS, tail), dtype)] * (tail > 0), stages=2),
        tz.Ring(((KEYS, _STRIP), dtype), stages=room // _STRIP),
        tz.Ring(((HEADS, KEYS), dtype), per_head, stages=1),
        tz.Ring(per_head, stages=1),
    )
    # A token's blocks of heads are neighbours, so that they share its rows in the L2 cache.
    jobs = tz.TileScheduler(tokens, tz.cdiv(heads, HEADS), group=1)
    plan = _Plan(widths, held, by_tma, jobs.turns if by_tma and _has_even_jobs(caches) else 1)
    registers = _REGISTERS_TO_DECODE if decodes else _REGISTERS
    tz.run_roles(
        tz.Role(_accumulate, rings, plan, epilogue, threads=256, registers=registers[0]),
        tz.Role(_score, rings, plan, scales, epilogue, threads=128, registers=registers[1]),
        tz.Role(_gather, rings, plan, jobs, q, caches, threads=128, registers=registers[2]),
    )


@tz.function
def launch(
    q: Rows, caches: Caches, scales: Scales, epilogue: SplitKVEpilogue, splits: tz.Index, widths: Widths
) -> None:
    """Attend, for operands of which `can_attend` holds."""
    jobs, out = q.data.shape[0] * tz.cdiv(q.data.shape[1], HEADS), epilogue.out
    # The stages hold q's dtype, unless q is FP8, for which this kernel would spill.
    if out.dtype is q.data.dtype and tz.can_map(out) and splits == 1:
        grid = tz.persistent_grid(jobs) if _has_even_jobs(caches) else jobs
        attend_in_roles[grid](q, caches, scales, epilogue, widths, True)
    else:
        attend_in_roles[jobs, splits](q, caches, scales, epilogue, widths, False)
