import terrazzo as tz
from terrazzo.bench import streams
from terrazzo.runtime import threads


def test_every_contender_is_checked_and_timed(monkeypatch, quick_bench):
    monkeypatch.setattr(streams, "LAUNCHES", 10)
    monkeypatch.setattr(threads, "_chosen", threads._chosen)  # the benchmark sets it
    before = tz.get_num_threads()
    goals = [*streams.overlap((128, 256), 3, [1], seconds=1e-6), *streams.launches(seconds=1e-6)]
    assert [goal.name for goal in goals] == ["Double buffering"] * min(2, before) + ["A launch"] * 4
    assert all(goal.value > 0 for goal in goals) and tz.get_num_threads() == before
