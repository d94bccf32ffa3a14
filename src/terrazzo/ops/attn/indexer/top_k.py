"""Top-k by radix selection, in one kernel for all targets. A workgroup takes a row.

Histograms find the k-th largest logit, a byte at a time. A scan then places the logits that reach it.
"""

import math
from typing import Any

import terrazzo as tz
from terrazzo.ops.attn.indexer.kv_cache import Ranges
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, BlockTableKV

_GPU_THREADS, _THREAD_LOGITS = 512, 8
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_INFINITY, _ZERO_KEY, _NAN_KEY = 0x7F800000, 0x80000000, 0xFFFFFFFF
_MINUS_INFINITY_KEY = _ZERO_KEY - _INFINITY


@tz.function
def _radix_key(logit: tz.Value) -> tz.Value:
    """Map logits to uint32 radix keys of the same order. Both zeros are equal, and NaN is the highest."""
    bits = logit.to(tz.float32).bitcast(tz.int32)
    magnitude, sign = bits & 0x7FFFFFFF, bits >> 31
    key = ((magnitude ^ sign) - sign).bitcast(tz.uint32) + _ZERO_KEY
    return tz.where(magnitude > _INFINITY, _NAN_KEY, key)


@tz.function
def _tile_width() -> int:
    return tz.target().threads * _THREAD_LOGITS


@tz.function
def _load_keys(logits: tz.Tensor, index: Any) -> tz.Value:
    return _radix_key(logits.load(index, -math.inf))


@tz.function
def _count_digits(logits: tz.Tensor, shift: tz.Index, prefix: tz.Scalar) -> tz.Tile:
    """The histogram of one digit, over the keys whose higher digits are `prefix`."""
    higher = (prefix << _DIGIT_BITS).to(tz.uint32)
    if tz.target().is_gpu:
        total = tz.zeros(_DIGITS, tz.int32)
        for start in range(0, logits.shape[0], _tile_width()):
            total += tz.histogram(
                _load_keys(logits, tz.span(start, _tile_width())) >> shift ^ higher, _DIGITS
            )
        return total
    # A CPU is twice as quick if it skips whole vectors, and puts other keys in spare bins without a branch.
    lanes = tz.target().vector_bytes // 4
    counts, spare = (
        tz.shared(_DIGITS + lanes, tz.int32).unchecked(),
        tz.vector(range(lanes), tz.uint32) + _DIGITS,
    )
    for digit in range(_DIGITS + lanes):
        counts[digit] = 0
    for start in range(0, logits.shape[0], lanes):
        digits = _load_keys(logits, tz.lanes(start, lanes)) >> shift ^ higher
        if tz.any(digits < _DIGITS):
            for digit in tz.where(digits < _DIGITS, digits, spare):
                counts[digit] += 1
    return counts[tz.span(0, _DIGITS)]


@tz.function
def _threshold(logits: tz.Tensor, k: tz.Index) -> tuple[tz.Index, tz.Index]:
    """Find the key of the k-th largest of more than k logits, and how many of the top k have that key."""
    prefix: Any = 0  # a run-time scalar within the loop
    wanted = k
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = _count_digits(logits, shift, prefix)
        is_taken = tz.cumsum(counts, reverse=True) < wanted
        prefix = prefix << _DIGIT_BITS | _DIGITS - 1 - tz.sum(is_taken.to(tz.int32))
        wanted -= tz.sum(tz.where(is_taken, counts, 0))
    return prefix, wanted


@tz.function
def _write_by_scans(window: tz.Tensor, out: tz.Tensor, threshold: Any, ties: Any) -> tz.Index:
    least, count = threshold.to(tz.uint32), 0
    for start in range(0, window.shape[0], _tile_width()):
        positions = tz.span(start, _tile_width())
        keys = _load_keys(window, positions)
        # One scan counts both: the greater keys in the low half of a word, and the equal ones in the high.
        ranks = tz.cumsum((keys > least).to(tz.int32) + ((keys == least).to(tz.int32) << 16))
        slots = count - 1 + (ranks & 0xFFFF) + tz.minimum(ranks >> 16, ties.to(tz.int32))
        is_chosen = (keys > least) | ((keys == least) & (ranks >> 16 <= ties.to(tz.int32)))
        out[tz.where(is_chosen, slots, -1)] = positions.to(tz.int32)
        last = tz.max(ranks)
        taken = min(last >> 16, ties)
        count, ties = count + (last & 0xFFFF) + taken, ties - taken
    tz.barrier()
    return count


@tz.function
def _write_in_turn(window: tz.Tensor, out: tz.Tensor, threshold: Any, ties: Any) -> tz.Index:
    count = 0
    for position in range(window.shape[0]):
        key = _radix_key(window.unchecked()[position])
        if key >= threshold:
            if key > threshold or ties > 0:
                out[count] = position
                count += 1
            ties -= key == threshold
    return count


@tz.function
def _select(window: tz.Tensor, out: tz.Tensor) -> tz.Index:
    """Write the positions of the largest logits to `out` in ascending order, and return how many."""
    threshold, ties = _threshold(window, out.shape[0]) if window.shape[0] > out.shape[0] else (0, 0)
    if threshold <= _MINUS_INFINITY_KEY:
        threshold, ties = _MINUS_INFINITY_KEY, 0
    write = _write_by_scans if tz.target().is_gpu else _write_in_turn
    return write(window, out, threshold, ties)


@tz.kernel
def _top_k_kernel(
    logits: tz.Tensor,
    ranges: Ranges,
    relative: bool,
    out: tz.Tensor,
    values: tz.Tensor | None,
    threads: tz.Const[int],
) -> None:
    tz.set_workgroup(threads)
    row = tz.program_id(0)
    start, stop = ranges.of(row, logits.shape[1])
    window, columns = logits[row, start:stop], out[row]
    count = _select(window, columns)
    settled = count if values is None and (relative or start == 0) else 0
    for slot in range(settled + tz.thread_id(), columns.shape[0], tz.target().threads):
        position = columns[slot] if slot < count else -1
        columns[slot] = position if relative or position < 0 else start + position
        if values is not None:
            values[row, slot] = -math.inf if position < 0 else window[position].to(tz.float32)


@tz.kernel
def _top_k_rows_kernel(
    logits: tz.Tensor, cache: BlockTableKV, out: tz.Tensor, threads: tz.Const[int]
) -> None:
    """A token with no more keys than slots takes them all, and its logits are not read."""
    tz.set_workgroup(threads)
    token, k = tz.program_id(0), out.shape[1]
    keys, rows = cache.keys_of(token), out[token]
    count = _select(logits[token, : keys.length], rows) if keys.length > k else keys.length
    for slot in range(tz.thread_id(), k, tz.target().threads):
        position = rows[slot].to(tz.int64) if keys.length > k and slot < count else slot
        page, within = cache.locate(keys, position) if slot < count else (NO_PAGE, 0)
        rows[slot] = -1 if page == NO_PAGE else page * cache.pool.page_size() + within


@tz.function
def _threads() -> int:
    return _GPU_THREADS if tz.target().is_gpu else 1


@tz.function
def select_rows(logits: tz.Tensor, cache: BlockTableKV, out: tz.Tensor) -> None:
    """In a program: write the pool's rows of each token's best keys to `out`."""
    _top_k_rows_kernel[out.shape[0]](logits, cache, out, _threads())


@tz.program
def top_k_indices_program(
    logits: tz.Tensor,
    starts: tz.Tensor | None,
    ends: tz.Tensor | None,
    relative: bool,
    out: tz.Tensor,
    values: tz.Tensor | None,
) -> None:
    if out.shape[1] > 0:
        _top_k_kernel[logits.shape[0]](logits, Ranges(starts, ends), relative, out, values, _threads())
