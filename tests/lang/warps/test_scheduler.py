"""The persistent tile scheduler."""

import numpy as np
import pytest
from gpu_support import running

import terrazzo as tz


@tz.kernel
def record(log, rows: int, columns: int, cluster: tz.Const[int], axis: tz.Const[int]):
    tz.set_workgroup(64, cluster=(cluster,))
    tiles = tz.TileScheduler(rows, columns, group=4, axis=axis)
    for turn in range(tiles.turns):
        log[turn, tz.program_id(0), 0], log[turn, tz.program_id(0), 1] = tiles[turn]


def in_bands(along, across, cluster):
    along += -along % cluster
    return [
        (i, j) for top in range(0, along, 4) for j in range(across) for i in range(top, min(top + 4, along))
    ]


@pytest.mark.parametrize(("way", "cluster", "axis"), [(None, 1, 0), ("simulated sm_90", 2, 1)])
def test_tiles_are_taken_once_each_in_bands(way, cluster, axis):
    for along, across in ((9, 5), (4, 1), (1, 3), (0, 3), (3, 0)):
        log = np.full((12, 6, 2), -1)
        with running(way):
            record[6](log, *(along, across)[:: -1 if axis else 1], cluster, axis)
        taken = [tuple(each[:: -1 if axis else 1]) for each in log.reshape(-1, 2).tolist()]
        wanted = in_bands(along, across, cluster)
        assert taken == wanted + [(-1, -1)] * (len(taken) - len(wanted))


@pytest.mark.parametrize("sizes", [(-1, 2), (1 << 20, 1 << 20), (1 << 40, 1 << 40)])
def test_too_many_tiles_are_refused(sizes):
    with pytest.raises(ValueError, match="cannot schedule"):
        record[1](np.zeros((1, 1, 2), np.int64), *sizes, 1, 0)


def test_a_persistent_grid_is_whole_clusters_that_run_at_once():
    @tz.kernel
    def count(out):
        out[0] = tz.num_programs(0)

    @tz.program
    def launch(out, tiles: int):
        count[tz.persistent_grid(tiles, cluster=8)](out)

    out = np.zeros(1, np.int64)
    with tz.simulate("sm_90") as device:
        for tiles, wanted in ((9, 16), (10**6, device.workers() // 8 * 8)):
            launch(out, tiles)
            assert out[0] == wanted
