"""Numbers the threads of a launch: workgroup by workgroup, with those of a cluster next to each other."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.verify.simulator.findings import Site, authors_line

MAX_THREADS = 1 << 24


class Grid:
    def __init__(self, kernel: DeviceKernel, sizes: Sequence[int]) -> None:
        self.sizes, self.cluster = tuple(sizes), kernel.cluster
        self.workgroups, self.cluster_size = prod(sizes), prod(kernel.cluster)
        self.workgroup_size, self.wave_size = kernel.threads, kernel.target.wave_size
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
