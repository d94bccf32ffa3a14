"""The race detector: shadow memory of the last accesses, checked against the happens-before order."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.ordering import IN_FLIGHT, THREAD, TIME_SHIFT, Ordering, time_of

Action = Literal["read", "write", "atomic", "workgroup atomic"]
# A cell has the stamp of its latest access of each kind. To find a clash with any of many readers it is
# enough to keep two more: the latest from another thread of the same workgroup, and from another one.
_LATEST, _OTHER_THREAD, _OTHER_WORKGROUP = range(3)
_READS, _WRITES, _ATOMICS, _LOCALS = ([(action, slot) for slot in range(3)] for action in get_args(Action))
# What each kind of access is checked against. A cell's other writers wrote the same as its latest.
_CLASHES: dict[Action, list[tuple[Action, int]]] = {
    "read": [_WRITES[_LATEST], *_ATOMICS, *_LOCALS],
    "write": [*_WRITES, *_READS, *_ATOMICS, *_LOCALS],
    "atomic": [*_WRITES, *_READS, *_LOCALS],
    "workgroup atomic": [*_WRITES, *_READS, *_ATOMICS, *_LOCALS],
}
_LARGEST_CELL = 64
_PAGE = 4096
_JOINT_WRITES_KEPT = 1024


class Touch(NamedTuple):
    """One step's accesses to one memory. Each row is `size` adjacent bytes."""

    action: Action
    op: Op
    places: Array
    size: int
    stamps: Array

    @property
    def threads(self) -> Array:
        return self.stamps & THREAD


class Values(NamedTuple):
    """The bytes that a write finds, stores and leaves."""

    before: Array
    written: Array
    after: Array


class Clash(NamedTuple):
    row: int
    byte: int  # within the row
    action: Action  # of the other access
    stamp: int


class History:
    """The shadow of one storage. Its cells shrink to the finest access, and pages are allocated on use."""

    def __init__(self, size: int, space: str, ordering: Ordering) -> None:
        self.space, self.ordering = space, ordering
        self.cell = _LARGEST_CELL
        self.page_starts = np.zeros(size // _PAGE + 1, np.int64)
        self.used = self.capacity = _PAGE  # so that a start of 0 can mean none
        self.stamps: dict[tuple[Action, int], Array] = {}
        # By time: the stores in which several threads wrote the same bytes.
        self.joint_writes: dict[int, Touch] = {}

    def _cells(self, touch: Touch) -> Array:
        spread = int(np.bitwise_or.reduce(touch.places)) | touch.size | self.cell
        if spread & -spread < self.cell:
            parts, self.cell = self.cell // (spread & -spread), spread & -spread
            self.stamps = {key: stamps.repeat(parts) for key, stamps in self.stamps.items()}
        places = touch.places[:, None] + np.arange(0, touch.size, self.cell)
        pages = places >> _PAGE.bit_length() - 1
        starts = self.page_starts[pages]
        if not starts.all():
            self._add_pages(np.unique(pages[starts == 0]))
            starts = self.page_starts[pages]
        cells: Array = (starts + (places & _PAGE - 1)) >> self.cell.bit_length() - 1
        return cells

    def _add_pages(self, pages: Array) -> None:
        self.page_starts[pages] = self.used + _PAGE * np.arange(len(pages))
        self.used += _PAGE * len(pages)
        if self.used > self.capacity:
            added = max(self.capacity, self.used - self.capacity)
            self.capacity += added
            self.stamps = {key: np.pad(each, (0, added // self.cell)) for key, each in self.stamps.items()}

    def _slot(self, action: Action, slot: int) -> Array:
        if (action, slot) not in self.stamps:
            self.stamps[action, slot] = np.zeros(self.capacity // self.cell, np.int64)
        return self.stamps[action, slot]

    def access(self, touch: Touch, values: Values | None = None) -> list[Clash]:
        """Records the accesses, and returns their races. Only a write has `values`."""
        cells = self._cells(touch)
        clashes, repeats = self._with_earlier(touch, cells, values)
        latest, stamps = self._slot(touch.action, _LATEST), touch.stamps[:, None]
        # A write that this one comes after needs no record of its own.
        earlier = latest[cells] if values is None else repeats
        latest[cells] = stamps
        winners = latest[cells]
        self._keep_others(touch.action, cells, earlier, winners)
        lost = winners != stamps
        if lost.any():
            self._keep_others(touch.action, cells, np.where(lost, stamps, 0), winners)
            if touch.action == "workgroup atomic":
                clashes += self._first(touch.action, winners, ~self._in_one_workgroup(winners, stamps))
            if values is not None:
                self.joint_writes[time_of(int(touch.stamps[0]))] = touch
                if len(self.joint_writes) > _JOINT_WRITES_KEPT:
                    del self.joint_writes[next(iter(self.joint_writes))]
                clashes += self._first("write", winners, lost & self._differ(values.written, values.after))
        return clashes

    def _in_one_workgroup(self, stamps: Array, others: Array) -> Array:
        return np.asarray((stamps ^ others) & THREAD < self.ordering.grid.workgroup_size)

    def _keep_others(self, action: Action, cells: Array, displaced: Array, winners: Array) -> None:
        if displaced.max() < self.ordering.settled[self.space]:
            return
        distance, size = (displaced ^ winners) & THREAD, self.ordering.grid.workgroup_size
        is_other = ((distance != 0) & (displaced != 0)) | (displaced >= IN_FLIGHT)
        for slot, is_kept in ((_OTHER_THREAD, distance < size), (_OTHER_WORKGROUP, distance >= size)):
            is_kept &= is_other
            if is_kept.any():
                self._slot(action, slot)[cells[is_kept]] = displaced[is_kept]

    def _with_earlier(self, touch: Touch, cells: Array, values: Values | None) -> tuple[list[Clash], Array]:
        """Finds races with earlier accesses, and the stamps of the writes that this one only repeats."""
        clashes: list[Clash] = []
        threads, repeats, superseded = touch.threads, np.zeros_like(cells), None
        for action, slot in _CLASHES[touch.action]:
            if (action, slot) not in self.stamps:
                continue
            earlier = self.stamps[action, slot][cells]
            if earlier.max() < self.ordering.settled[self.space]:
                continue
            if action == "write":
                is_harmless = self._are_harmless(touch, earlier, values)
                if slot == _LATEST:
                    repeats = np.where(is_harmless, earlier, 0)
                earlier[is_harmless] = 0
            elif superseded is not None:
                earlier[earlier < superseded] = 0
            if "atomic" in action and "atomic" in touch.action:
                earlier[self._in_one_workgroup(earlier, touch.stamps[:, None])] = 0
            unordered = self.ordering.unordered(earlier, threads, self.space)
            if unordered is not None:
                clashes += self._first(action, earlier, unordered)
            elif (action, slot) == ("write", _LATEST):
                superseded = earlier  # what came before these writes was checked against them
        return clashes, repeats

    def _are_harmless(self, touch: Touch, writes: Array, values: Values | None) -> Array:
        """Which races are benign: threads may store one value by one operation, and then read it back."""
        harmless = np.zeros(writes.shape, bool)
        if values is None and not self.joint_writes:
            return harmless
        times = writes >> TIME_SHIFT
        for time in np.unique(times[(writes != 0) & (writes < IN_FLIGHT)]).tolist():
            if values is not None and self.ordering.ops[time] is touch.op:
                harmless |= (times == time) & ~self._differ(values.before, values.written)
            elif values is None and time in self.joint_writes:
                harmless |= (times == time) & np.isin(
                    self._claims(touch), self._claims(self.joint_writes[time])
                )
        return harmless

    def _claims(self, touch: Touch) -> Array:
        """A number for each pair of a cell and the thread that touches it."""
        claims: Array = self._cells(touch) * (THREAD + 1) + touch.threads[:, None]
        return claims

    def _differ(self, some_bytes: Array, other_bytes: Array) -> Array:
        return np.asarray((some_bytes != other_bytes).reshape(len(some_bytes), -1, self.cell).any(axis=2))

    def _first(self, action: Action, stamps: Array, clashing: Array) -> list[Clash]:
        row, cell = divmod(int(clashing.argmax()), clashing.shape[1])
        return [Clash(row, cell * self.cell, action, int(stamps[row, cell]))] if clashing[row, cell] else []

    def land(self, touch: Touch, stamps: Array) -> None:
        """Gives new stamps to the accesses of a copy that has been awaited."""
        cells = self._cells(touch)
        for (action, _), kept in self.stamps.items():
            if action == touch.action:
                rows, columns = (kept[cells] == touch.stamps[:, None]).nonzero()
                kept[cells[rows, columns]] = stamps[rows]
