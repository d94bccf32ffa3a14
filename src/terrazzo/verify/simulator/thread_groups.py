"""Thread groups: the threads that are converged at one step."""

from __future__ import annotations

import numpy as np

from terrazzo.ir.nodes import Var
from terrazzo.verify.simulator.arithmetic import Array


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
