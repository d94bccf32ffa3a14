import pytest

from terrazzo.bench.operators.benchmark import Measurement
from terrazzo.bench.operators.linear import linear_goals


def judge(medians, share=0.8, out_of_cache=True):
    measurements = [
        Measurement("linear", "8x8", 1, m, name, median, 0.1, 6, 0.0, True, None, share, 0.5, 2, out_of_cache)
        for name, by_batch in medians.items()
        for m, median in by_batch.items()
    ]
    return {(goal.name, goal.target): goal for goal in linear_goals(measurements)}


def test_a_range_is_judged_at_its_worst_size_against_the_fastest_rival():
    goals = judge(
        {
            "terrazzo": {2: 1.0, 16: 5.0},
            "torch-f32": {2: 4.0, 16: 11.0},
            "torch-f32-packed": {2: 3.0, 16: 7.0},
            "numpy-f32": {2: 1.0, 16: 1.0},
        }
    )
    goal = goals["M = 2 to 16", "1.5x torch f32 and bf16"]
    assert (goal.measured, goal.met) == ("1.40x torch-f32-packed at M = 16", False)
    assert goals["Every M", "1x FP8 peers"].met is None


def test_fast_is_judged_apart_from_exact():
    goals = judge({"terrazzo": {512: 104.0}, "terrazzo-fast": {512: 90.0}, "torch-f32": {512: 100.0}})
    assert goals["M = 512, exact", "0.95x torch f32 and bf16"].met is True
    assert goals["M = 512, fast", "1.2x torch f32"].met is False


@pytest.mark.parametrize(
    ("share", "out_of_cache", "met"), [(0.8, True, True), (0.7, True, False), (2, False, None)]
)
def test_bandwidth_counts_only_out_of_cache(share, out_of_cache, met):
    assert judge({"terrazzo": {1: 1.0}}, share, out_of_cache)["M = 1", "75% of read bandwidth"].met is met


@pytest.mark.parametrize(("times", "met"), [((1.0, 2.0, 1.95), True), ((2.0, 1.93, 1.86), False)])
def test_every_pair_of_sizes_is_ordered_within_the_allowance(times, met):
    goals = judge({"terrazzo": dict(zip((2, 3, 4), times, strict=True))})
    assert goals["No M slower than a larger M", "at most 1.05x, for noise"].met is met
