"""The threads of a launch: how the grid numbers them, and the groups that are converged at one step."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from terrazzo.ir.nodes import Op, Var
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.findings import Site, authors_line

MAX_THREADS = 1 << 24


class Grid:
    """Numbers threads workgroup by workgroup, with the workgroups of a cluster next to each other."""

    def __init__(self, kernel: DeviceKernel, sizes: Sequence[int]) -> None:
        self.sizes, self.cluster = tuple(sizes), kernel.cluster
        self.workgroups, self.cluster_size = prod(sizes), prod(kernel.cluster)
        # Numbers are padded to a power of two, with threads that never run.
        self.workgroup_size, self.wave_size = 1 << (kernel.threads - 1).bit_length(), kernel.target.wave_size
        self.threads = self.workgroups * self.workgroup_size
        if self.threads > MAX_THREADS:
            raise ValueError(
                f"the grid of {kernel.name} has {self.threads:,} threads; "
                f"a simulated launch should have at most {MAX_THREADS:,}"
            )

    def program_ids(self, workgroups: Any) -> list[Any]:
        cluster, member = divmod(workgroups, self.cluster_size)
        counts = [size // step for size, step in zip(self.sizes, self.cluster, strict=True)]
        outer = np.unravel_index(cluster, counts, order="F")
        inner = np.unravel_index(member, self.cluster, order="F")
        return [outer[axis] * step + inner[axis] for axis, step in enumerate(self.cluster)]

    def site(self, action: str, thread: Any, op: Op) -> Site:
        workgroup, within = divmod(int(thread), self.workgroup_size)
        across, down, deep = map(int, self.program_ids(workgroup))
        return Site(action, (across, down, deep), within, authors_line(op))


class ThreadGroup:
    """Converged threads. Values have a row for each thread of the batch, valid only under `mask`."""

    __slots__ = ("is_everyone", "mask", "place", "threads", "values")

    def __init__(self, place: int, mask: Array, values: dict[Var, Array]) -> None:
        self.place, self.mask, self.values = place, mask, values
        self.threads = mask.nonzero()[0]
        self.is_everyone = len(self.threads) == len(mask)

    def part(self, mask: Array) -> ThreadGroup:
        return ThreadGroup(self.place, mask, self.values.copy())

    def joined(self, other: ThreadGroup) -> ThreadGroup:
        """Reconverges two groups. A value that only one of them holds is dead, and is dropped."""
        chosen, theirs = self.mask[:, None], other.values
        values = {
            var: value if value is theirs[var] else np.where(chosen, value, theirs[var])
            for var, value in self.values.items()
            if var in theirs
        }
        return ThreadGroup(self.place, self.mask | other.mask, values)

    def own_rows(self, value: Array) -> Array:
        """The rows of `value` that belong to this group's threads."""
        if len(value) == 1:
            return value.repeat(len(self.threads), axis=0)
        return value if self.is_everyone else value[self.threads]

    def spread(self, rows: Array) -> Array:
        """The inverse of `own_rows`."""
        if self.is_everyone or len(rows) == 1:
            return rows
        value = np.zeros((len(self.mask), rows.shape[1]), rows.dtype)
        value[self.threads] = rows
        return value
