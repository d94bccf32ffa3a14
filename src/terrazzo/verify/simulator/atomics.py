"""Applies one step's atomic operations to memory."""

from __future__ import annotations

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.verify.simulator.arithmetic import Array, Computation, as_bytes, carrier, elementwise
from terrazzo.verify.simulator.memory import Storage


def _compare_exchange(old: Array, expected: Array, value: Array) -> Array:
    return np.where(old == expected, value, old)


_EXCHANGES: dict[str, Computation] = {
    "exchange": lambda old, value: value,
    "compare_exchange": _compare_exchange,
}


def update_in_turn(
    storage: Storage, places: Array, dtype: DType, combine: str, operands: list[Array]
) -> tuple[Array, bool]:
    """Serialises atomics that share an address. Returns the old values, and whether memory changed."""
    update = elementwise(combine, dtype) or _EXCHANGES[combine]
    found = np.empty((len(places), 1), carrier(dtype))

    def try_rows(rows: Array) -> Array:
        found[rows] = storage.read(places[rows], dtype.itemsize).view(found.dtype)
        return as_bytes(update(found[rows], *(each[rows] for each in operands)))

    by_place = places.argsort(kind="stable")
    turns = np.arange(len(places)) - places[by_place].searchsorted(places[by_place])
    queue, first = by_place[turns.argsort(kind="stable")], 0
    for turn, count in enumerate(np.bincount(turns).tolist()):
        # Of many threads that poll a flag or try a lock, few change it. So look ahead now and then.
        rest = queue[first:]
        if turn & (turn - 1) == 0 and try_rows(rest).tobytes() == found[rest].tobytes():
            return found, turn > 0
        storage.write(places[rest[:count]], try_rows(rest[:count]))
        first += count
    return found, True
