import pytest

from terrazzo.bench import memory, timing
from terrazzo.bench.operators import roofline


@pytest.fixture
def quick_bench(monkeypatch: pytest.MonkeyPatch) -> None:
    """A tiny cache to rotate out of, few rounds, and a roofline that takes no time."""
    monkeypatch.setattr(memory, "last_level_cache", lambda: 32 << 10)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    monkeypatch.setattr(timing, "LONGEST_SETTLE", 0.0)
    monkeypatch.setattr(roofline, "read_bandwidth", lambda: 30e9)
    monkeypatch.setattr(roofline, "fma_peak", lambda: 100e9)
