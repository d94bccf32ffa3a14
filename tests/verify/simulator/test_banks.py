"""Bank conflicts, against cases that can be worked out by hand."""

import numpy as np
import pytest

import terrazzo as tz


@tz.kernel
def strided_reads(out, stride: int, lanes: tz.Const[int], readers: int):
    me, words = tz.thread_id(), tz.shared(8192, tz.int32)
    for start in range(me, 8192, 256):
        words[start] = 1
    tz.barrier()
    for _ in range(3):
        if me < readers:
            out[me] = tz.sum(words[tz.lanes(me % 32 * stride, lanes)])  # read


def conflicts(target, *arguments):
    with tz.simulate(target) as run:
        strided_reads[1](np.zeros(256, int), *arguments)
    return run.bank_conflicts


@pytest.mark.parametrize(
    ("stride", "lanes", "lost"),
    [(0, 1, 0), (1, 1, 0), (33, 1, 0), (2, 1, 1), (32, 1, 31), (4, 4, 0), (32, 4, 4 * 7), (8, 8, 2 * 4)],
)
def test_each_wave_loses_a_cycle_for_each_further_word_of_a_bank(stride, lanes, lost):
    assert sum(line.lost_cycles for line in conflicts("sm_90", stride, lanes, 256)) == lost * 8 * 3


def test_conflicts_are_counted_by_line_for_the_lanes_that_run():
    (line,) = conflicts("sm_90", 32, 1, 32 + 5)
    assert line.location.text.endswith("# read") and line.is_in_loop and not line.is_write
    assert (line.instructions, line.lost_cycles) == (2 * 3, (31 + 4) * 3)
    assert str(line).endswith("6 reads in a loop lose 105 cycles")


def test_the_banks_are_the_targets():
    assert conflicts("gfx1250", 2, 1, 256) == []
    assert conflicts("gfx1250", 64, 1, 32)[0].lost_cycles == 31 * 3
