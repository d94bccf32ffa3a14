"""This machine's limits, measured with kernels in our own language, on the current threads."""

from collections.abc import Callable
from functools import partial

import numpy as np

import terrazzo as tz
from terrazzo.bench.timing import burst

# Several times any last-level cache that one process gets.
_BUFFER_BYTES = 768 << 20
# Short readings, shared out as they go, find the quiet moments of a busy machine as an operator's calls do.
_PIECES, _WORKGROUPS_PER_THREAD = 8, 8
_STREAM_COUNTS = (1, 2, 4, 8)
_PREFETCH_DISTANCES = (0, 512)
_LINE_WORDS = 16
_FMA_STEPS = 1 << 22


@tz.kernel
def _read(words: tz.Tensor, out: tz.Tensor, streams: tz.Const[int], prefetch_bytes: tz.Const[int]) -> None:
    # Streams that start a multiple of 4 KiB apart would share cache sets.
    length = (words.shape[0] // (tz.num_programs(0) * streams * _LINE_WORDS) - 1 | 1) * _LINE_WORDS
    mine = words.unchecked()[tz.program_id(0) * streams * length :]
    seen = tz.splat(0, _LINE_WORDS, tz.int32)
    for start in range(0, length, _LINE_WORDS):
        for stream in tz.unrolled(streams):
            if prefetch_bytes:
                tz.prefetch(mine, stream * length + start + prefetch_bytes // 4)
            seen ^= mine[tz.lanes(stream * length + start, _LINE_WORDS)]
    out[tz.program_id(0)] = tz.sum(seen)


@tz.kernel
def _multiply_add(seeds: tz.Tensor, out: tz.Tensor, operations: tz.Tensor) -> None:
    lanes, chains = tz.target().vector_bytes // 4, tz.target().registers * 3 // 4
    totals = [tz.splat(seeds[chain], lanes) for chain in range(chains)]
    a, b = seeds[tz.lanes(0, lanes)], seeds[tz.lanes(1, lanes)]
    for _ in range(_FMA_STEPS):
        totals = [tz.fma(total, a, b) for total in totals]
    out[tz.program_id(0)] = tz.sum(sum(totals))
    operations[tz.program_id(0)] = 2 * lanes * chains * _FMA_STEPS


def _best_time(call: Callable[[], None], repeats: int) -> float:
    return min(burst(call, 0)[0] for _ in range(repeats))


def read_bandwidth() -> float:
    """Measure bytes a second from main memory, with the best of several access patterns."""
    workgroups = tz.get_num_threads() * _WORKGROUPS_PER_THREAD
    pieces, out = np.ones((_PIECES, _BUFFER_BYTES // _PIECES // 4), np.int32), np.empty(workgroups, np.int32)
    return (_BUFFER_BYTES // _PIECES) / min(
        _best_time(partial(_read[workgroups], piece, out, streams, distance), 1)
        for streams in _STREAM_COUNTS * 2
        for distance in _PREFETCH_DISTANCES
        for piece in pieces
    )


def fma_peak() -> float:
    """Measure float32 operations a second, counting a multiply-add as two."""
    threads = tz.get_num_threads()
    seeds = np.linspace(0.25, 0.75, 64, dtype=np.float32)
    out, operations = np.empty(threads, np.float32), np.empty(threads, np.int64)
    seconds = _best_time(partial(_multiply_add[threads], seeds, out, operations), 20)
    return int(operations.sum()) / seconds
