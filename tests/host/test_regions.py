"""Overlap of strided tensors, against NumPy's exact solver."""

import numpy as np

from terrazzo.host.tensors import adopt, region_of


def random_view(memory, random):
    view = memory.view(random.choice(["u1", "u2", "u4"])).reshape(6, 10, -1)
    steps = random.choice([-3, -1, 1, 2, 3, 5], 3)
    starts = [random.integers(size) for size in view.shape]
    return view[tuple(map(slice, starts, [None] * 3, steps))].transpose(random.permutation(3))


def test_regions_meet_exactly_when_they_share_a_byte():
    memory, random = np.zeros(6 * 10 * 24, np.uint8), np.random.default_rng(0)
    answers = set()
    for _ in range(1000):
        views = random_view(memory, random), random_view(memory, random)
        first, second = (region_of("x", *adopt(each, "x")[1].read(each, "x"), False) for each in views)
        assert first.meets(second) == np.shares_memory(*views)
        answers.add(first.meets(second))
    assert answers == {False, True}


def test_interleaved_columns_of_a_large_matrix_do_not_meet():
    matrix = np.empty((1 << 20, 4), np.uint8)
    views = matrix[::2, ::2], matrix[::3, 1::2]
    first, second = (region_of("x", *adopt(each, "x")[1].read(each, "x"), False) for each in views)
    assert not first.meets(second)
