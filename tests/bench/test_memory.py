import numpy as np
import pytest

from terrazzo.bench.memory import PeakMemory


def test_a_freed_temporary_is_seen_and_an_earlier_peak_is_not():
    np.ones(128 << 20, np.uint8)
    try:
        peak = PeakMemory()
    except OSError:
        pytest.skip("this system cannot reset peak memory")
    np.ones(32 << 20, np.uint8)
    assert 24 << 20 < peak.extra() < 64 << 20
