import ml_dtypes
import numpy as np
import pytest

from terrazzo.bench import memory
from terrazzo.bench.memory import PeakMemory, Rotation, aligned_copy


def test_distinct_copies_pass_the_cache_several_times(quick_bench):
    weight = np.ones(10_000, np.uint8)
    copies = Rotation(lambda: aligned_copy(weight), lambda copy: copy.nbytes)
    addresses = {copies.next().ctypes.data for _ in range(3 * copies.copies)}
    assert copies.out_of_cache and len(addresses) == copies.copies
    assert copies.copies * weight.nbytes >= memory.CACHE_PASSES * memory.last_level_cache()


def test_tiny_weights_are_marked_as_in_cache():
    copies = Rotation(object, lambda copy: 1)
    assert copies.copies == memory.MAX_COPIES and not copies.out_of_cache


def test_copies_start_on_a_cache_line():
    original = np.arange(15).reshape(3, 5).astype(ml_dtypes.bfloat16).T
    copy = aligned_copy(original)
    assert copy.ctypes.data % 64 == 0 and copy.flags.c_contiguous
    assert copy.dtype == original.dtype and np.array_equal(copy, original)


def test_a_freed_temporary_is_seen_and_an_earlier_peak_is_not():
    np.ones(128 << 20, np.uint8)
    try:
        peak = PeakMemory()
    except OSError:
        pytest.skip("this system cannot reset peak memory")
    np.ones(32 << 20, np.uint8)
    assert 24 << 20 < peak.extra() < 64 << 20
