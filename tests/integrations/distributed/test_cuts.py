from itertools import product

from terrazzo.integrations.distributed.cuts import cut, least_unit


def test_runs_cover_the_axis_in_whole_blocks_and_are_even():
    for size, unit, count in product([*range(1, 40), 256, 331, 576, 1536], [1, 2, 16, 128], range(1, 10)):
        runs = cut(size, unit, count)
        assert (runs is None) == (size <= unit * (count - 1))
        if runs is not None:
            assert [index for run in runs for index in run] == list(range(size))
            assert len(runs) == count and all(len(run) and run.start % unit == 0 for run in runs)
            assert max(map(len, runs)) - min(map(len, runs)) <= unit


def test_a_unit_fills_whole_blocks_of_every_matrix():
    assert least_unit([(192, 128), (64, 128)]) == 2
    assert least_unit([(192, 128), (256, 128), (128, 1)]) == 2
    assert least_unit([(48, 32), (1, 128)]) == 128
