"""Top-k by radix selection, in one kernel for all targets. A workgroup takes a row.

Histograms find the k-th largest logit, a byte at a time. Each thread then writes out what it holds above it.
"""

import math
from typing import Any

import terrazzo as tz
from terrazzo.ops.attn.indexer.sources import Ranges

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_INFINITY, _RANK_OF_ZERO, _RANK_OF_NAN = 0x7F800000, 0x80000000, 0xFFFFFFFF
_RANK_OF_MINUS_INFINITY = _RANK_OF_ZERO - _INFINITY


@tz.function
def _rank(logit: Any) -> Any:
    """An unsigned integer that orders as the logit does. Both zeros are equal, and NaN is the highest."""
    bits = logit.to(tz.float32).bitcast(tz.int32)
    magnitude, sign = bits & 0x7FFFFFFF, bits >> 31
    rank = ((magnitude ^ sign) - sign).bitcast(tz.uint32) + _RANK_OF_ZERO
    return tz.where(magnitude > _INFINITY, _RANK_OF_NAN, rank)


@tz.function
def _count(digits: Any, counts: tz.Tensor) -> None:
    """Leaves out those of _DIGITS or more. A CPU counts them in spare bins, since a branch is slower."""
    if tz.target().threads > 1:
        for digit in digits:
            if digit < _DIGITS:
                tz.atomic_add(counts, digit, 1)
    elif tz.any(digits < _DIGITS):
        for digit in tz.where(digits < _DIGITS, digits, tz.vector(range(len(digits)), tz.uint32) + _DIGITS):
            counts[digit] += 1


@tz.function
def _threshold(logits: tz.Tensor, k: Any) -> Any:
    """The rank of the k-th largest, and how many of that rank are among the k. There are more than k."""
    threads, lanes = tz.target().threads, tz.target().vector_bytes // 4
    counts, wanted = tz.shared(_DIGITS + lanes, tz.int32).unchecked(), k
    prefix: Any = 0
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        for digit in range(tz.thread_id(), _DIGITS + lanes, threads):
            counts[digit] = 0
        tz.barrier(memory="shared")
        for position in range(tz.thread_id() * lanes, logits.shape[0], threads * lanes):
            ranks = _rank(logits.load(tz.lanes(position, lanes), -math.inf))
            _count((ranks >> shift) ^ (prefix << _DIGIT_BITS).to(tz.uint32), counts)
        tz.barrier(memory="shared")
        digit = _DIGITS - 1
        while digit > 0 and counts[digit] < wanted:
            wanted, digit = wanted - counts[digit], digit - 1
        prefix = prefix << _DIGIT_BITS | digit
        tz.barrier(memory="shared")
    return prefix, wanted


@tz.function
def _counts_before(logits: tz.Tensor, first: Any, end: Any, threshold: Any) -> Any:
    """How many logits of earlier threads are above the threshold, and how many are at it."""
    if tz.target().threads == 1:
        return 0, 0
    counts, above, equal = tz.shared((2, tz.target().threads), tz.int32).unchecked(), 0, 0
    for position in range(first, end):
        rank = _rank(logits.unchecked()[position])
        above, equal = above + (rank > threshold), equal + (rank == threshold)
    counts[0, tz.thread_id()], counts[1, tz.thread_id()] = above, equal
    tz.barrier(memory="shared")
    above, equal = 0, 0
    for thread in range(tz.thread_id()):
        above, equal = above + counts[0, thread], equal + counts[1, thread]
    return above, equal


@tz.kernel
def _select(
    logits: tz.Tensor, ranges: Ranges, relative: bool, out: tz.Tensor, values: tz.Tensor | None
) -> None:
    row, k, threads = tz.program_id(0), out.shape[1], tz.target().threads
    start, stop = ranges.of(row, logits.shape[1])
    own = logits[row, start:stop]
    threshold, ties = _threshold(own, k) if own.shape[0] > k else (0, 0)
    if threshold <= _RANK_OF_MINUS_INFINITY:
        threshold, ties = _RANK_OF_MINUS_INFINITY, 0

    share = tz.cdiv(own.shape[0], threads)
    first, end = tz.thread_id() * share, min((tz.thread_id() + 1) * share, own.shape[0])
    above, equal = _counts_before(own, first, end, threshold)
    place = above + min(equal, ties)
    for position in range(first, end):
        rank = _rank(own.unchecked()[position])
        if rank >= threshold:
            if rank > threshold or equal < ties:
                _write(out, values, row, place, position if relative else start + position, own[position])
                place += 1
            equal += rank == threshold
    for unused in range(tz.shuffle(place, threads - 1) + tz.thread_id(), k, threads):
        _write(out, values, row, unused, -1, -math.inf)


@tz.function
def _write(out: tz.Tensor, values: Any, row: Any, place: Any, index: Any, logit: Any) -> None:
    out[row, place] = index
    if values is not None:
        values[row, place] = logit


@tz.program
def top_k_program(
    logits: tz.Tensor,
    starts: tz.Tensor | None,
    ends: tz.Tensor | None,
    relative: bool,
    out: tz.Tensor,
    values: tz.Tensor | None,
) -> None:
    if out.shape[1] > 0:
        _select[logits.shape[0]](logits, Ranges(starts, ends), relative, out, values)
