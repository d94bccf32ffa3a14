"""Top-k by radix selection, in one kernel for all targets. A workgroup takes a row.

Histograms find the k-th largest logit, a byte at a time. Each thread then writes its logits that reach it.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.indexer.kv_cache import Ranges
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, BlockTableKV, KeyList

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
def _histogram(digits: tz.Vector, counts: tz.Tensor) -> None:
    """Add the digits below _DIGITS to a histogram. A CPU puts the rest in spare bins, to avoid a branch."""
    if tz.target().threads > 1:
        for digit in digits:
            if digit < _DIGITS:
                tz.atomic_add(counts, digit, 1)
    elif tz.any(digits < _DIGITS):
        for digit in tz.where(digits < _DIGITS, digits, tz.vector(range(len(digits)), tz.uint32) + _DIGITS):
            counts[digit] += 1


@tz.function
def _threshold(logits: tz.Tensor, k: tz.Index) -> tuple[tz.Index, tz.Index]:
    """Find the key of the k-th largest of more than k logits, and how many of the top k have that key."""
    threads, lanes = tz.target().threads, tz.target().vector_bytes // 4
    counts, wanted = tz.shared(_DIGITS + lanes, tz.int32).unchecked(), k
    prefix: Any = 0  # a run-time scalar within the loop
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        for digit in range(tz.thread_id(), _DIGITS + lanes, threads):
            counts[digit] = 0
        tz.barrier(memory="shared")
        for position in range(tz.thread_id() * lanes, logits.shape[0], threads * lanes):
            keys = _radix_key(logits.load(tz.lanes(position, lanes), -math.inf))
            _histogram((keys >> shift) ^ (prefix << _DIGIT_BITS).to(tz.uint32), counts)
        tz.barrier(memory="shared")
        digit = _DIGITS - 1
        while digit > 0 and counts[digit] < wanted:
            wanted, digit = wanted - counts[digit], digit - 1
        prefix = prefix << _DIGIT_BITS | digit
        tz.barrier(memory="shared")
    return prefix, wanted


@tz.function
def _exclusive_counts(
    logits: tz.Tensor, first: tz.Index, end: tz.Index, threshold: tz.Index
) -> tuple[tz.Index, tz.Index]:
    """Count the earlier threads' logits that are above the threshold, and those that are equal to it."""
    if tz.target().threads == 1:
        return 0, 0
    counts, above, equal = tz.shared((2, tz.target().threads), tz.int32).unchecked(), 0, 0
    for position in range(first, end):
        key = _radix_key(logits.unchecked()[position])
        above, equal = above + (key > threshold), equal + (key == threshold)
    counts[0, tz.thread_id()], counts[1, tz.thread_id()] = above, equal
    tz.barrier(memory="shared")
    above, equal = 0, 0
    for thread in range(tz.thread_id()):
        above, equal = above + counts[0, thread], equal + counts[1, thread]
    return above, equal


class _Columns(NamedTuple):
    """One token's results: columns counted from `start`, and perhaps their logits."""

    out: tz.Tensor
    values: tz.Tensor | None
    start: tz.Index

    @tz.function
    def write(self, slot: tz.Index, position: tz.Index, logit: float | tz.Scalar) -> None:
        self.out[slot] = -1 if position < 0 else self.start + position
        if self.values is not None:
            self.values[slot] = logit


class _PoolRows(NamedTuple):
    """One token's results: the rows of the pool that its page table gives."""

    out: tz.Tensor
    cache: BlockTableKV
    keys: KeyList

    @tz.function
    def write(self, slot: tz.Index, position: tz.Index, logit: float | tz.Scalar) -> None:
        page, within = self.cache.locate(self.keys, position) if position >= 0 else (NO_PAGE, 0)
        self.out[slot] = -1 if page == NO_PAGE else page * self.cache.pool.page_size() + within


@tz.function
def _select(window: tz.Tensor, results: _Columns | _PoolRows) -> None:
    """Write the positions of the largest logits in ascending order, and -1 in the slots that remain."""
    k, threads = results.out.shape[0], tz.target().threads
    threshold, ties = _threshold(window, k) if window.shape[0] > k else (0, 0)
    if threshold <= _MINUS_INFINITY_KEY:
        threshold, ties = _MINUS_INFINITY_KEY, 0

    per_thread = tz.cdiv(window.shape[0], threads)
    first, end = tz.thread_id() * per_thread, min((tz.thread_id() + 1) * per_thread, window.shape[0])
    above, equal = _exclusive_counts(window, first, end, threshold)
    slot = above + min(equal, ties)
    for position in range(first, end):
        key = _radix_key(window.unchecked()[position])
        if key >= threshold:
            if key > threshold or equal < ties:
                results.write(slot, position, window[position])
                slot += 1
            equal += key == threshold
    for unused in range(tz.shuffle(slot, threads - 1) + tz.thread_id(), k, threads):
        results.write(unused, -1, -math.inf)


@tz.kernel
def _top_k_kernel(
    logits: tz.Tensor, ranges: Ranges, relative: bool, out: tz.Tensor, values: tz.Tensor | None
) -> None:
    row = tz.program_id(0)
    start, stop = ranges.of(row, logits.shape[1])
    results = _Columns(out[row], None if values is None else values[row], 0 if relative else start)
    _select(logits[row, start:stop], results)


@tz.kernel
def top_k_rows_kernel(logits: tz.Tensor, cache: BlockTableKV, out: tz.Tensor) -> None:
    """A token with no more keys than slots takes them all, and its logits are not read."""
    token, k = tz.program_id(0), out.shape[1]
    results = _PoolRows(out[token], cache, cache.keys_of(token))
    if results.keys.length > k:
        _select(logits[token, : results.keys.length], results)
    else:
        for slot in range(tz.thread_id(), k, tz.target().threads):
            results.write(slot, slot if slot < results.keys.length else -1, 0.0)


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
        _top_k_kernel[logits.shape[0]](logits, Ranges(starts, ends), relative, out, values)
