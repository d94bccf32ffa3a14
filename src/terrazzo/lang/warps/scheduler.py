"""The tile scheduler of a persistent kernel, in which each workgroup computes many tiles of the result."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import int32, int64, uint32
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import cast, scalar_index
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.grid import num_programs, num_workers, program_id
from terrazzo.lang.ops.instructions import checked_number
from terrazzo.lang.ops.maths import cdiv, maximum, minimum

_MAX_GROUP = 1024


def persistent_grid(tiles: Any, cluster: int = 1) -> Any:
    """In a program: a grid of whole clusters for this many tiles, with at most a workgroup a worker."""
    checked_number("cluster", cluster, 1, _MAX_GROUP)
    return (
        minimum(maximum(num_workers() // cluster, 1), cdiv(scalar_index(tiles, "tiles"), cluster)) * cluster
    )


class TileScheduler:
    """Shares `rows` by `columns` tiles among the workgroups along the grid's first axis.

    This workgroup takes `turns` of them, and `scheduler[turn]` is each one's (row, column). Tiles are taken
    in bands of `group` along `axis`, so that those in progress share their operands in the L2 cache.
    A cluster takes neighbours along `axis`, of which the last may lie past the edge.
    """

    def __init__(self, rows: Any, columns: Any, group: int = 8, axis: int = 0) -> None:
        only_in("kernel", "a tz.TileScheduler")
        self._size, *others = current().function.cluster
        if others != [1, 1]:
            raise CompileError("a tz.TileScheduler needs clusters that lie along the grid's first axis")
        self._axis = checked_number("axis", axis, 0, 1)
        self._group = cdiv(checked_number("group", group, 1, _MAX_GROUP), self._size)
        sizes = scalar_index(rows, "rows"), scalar_index(columns, "columns")
        along, across = cdiv(sizes[axis], self._size), sizes[1 - axis]
        is_small = ((along | across) >> 31 == 0) & ((along + self._group) * across <= int32.max)
        check(is_small, ValueError, "cannot schedule ", sizes[0], " by ", sizes[1], " tiles")
        # A GPU divides unsigned words far faster than indices.
        self._along, self._across = (maximum(cast(each, uint32), 1) for each in (along, across))
        self._first, self._step = (cast(each(), uint32) // self._size for each in (program_id, num_programs))
        left = cast(along * across, uint32) + (self._step - 1 - self._first)
        self.turns = cast(left // maximum(self._step, 1), int64)

    def __getitem__(self, turn: Any) -> tuple[Any, Any]:
        number = self._first + cast(scalar_index(turn, "turn"), uint32) * self._step
        band, within = divmod(number, maximum(self._across * self._group, 1))
        top = band * self._group
        across, down = divmod(within, maximum(minimum(self._along - top, self._group), 1))
        along = cast(top + down, int64) * self._size + program_id() % self._size
        return (cast(across, int64), along) if self._axis else (along, cast(across, int64))
