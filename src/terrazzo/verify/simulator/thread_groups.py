"""Groups of threads that are at the same step."""

from __future__ import annotations

import numpy as np

from terrazzo.ir.nodes import Var
from terrazzo.verify.simulator.arithmetic import Array


class Strand:
    """Its values have rows for all the threads of the batch; only those under `mask` mean anything."""

    __slots__ = ("is_everyone", "mask", "place", "threads", "values")

    def __init__(self, place: int, mask: Array, values: dict[Var, Array]) -> None:
        self.place, self.mask, self.values = place, mask, values
        self.threads = mask.nonzero()[0]
        self.is_everyone = len(self.threads) == len(mask)

    def part(self, mask: Array) -> Strand:
        return Strand(self.place, mask, self.values.copy())

    def joined(self, other: Strand) -> Strand:
        """What only one of the two holds is no longer needed."""
        chosen, theirs = self.mask[:, None], other.values
        values = {
            var: value if value is theirs[var] else np.where(chosen, value, theirs[var])
            for var, value in self.values.items()
            if var in theirs
        }
        return Strand(self.place, self.mask | other.mask, values)

    def own_rows(self, value: Array) -> Array:
        """One row for each of its threads."""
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
