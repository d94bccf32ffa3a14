"""Loads, stores and atomics, and the checks that each of them goes through."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from terrazzo.formats.dtypes import DType, bool_
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ir.spec import ACQUIRING, RELEASING
from terrazzo.ir.types import Type
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.verify.simulator.arithmetic import Array, Computation, as_bytes, carrier, elementwise
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.launches import Batch
from terrazzo.verify.simulator.memory import Allocation, Storage
from terrazzo.verify.simulator.ordering import (
    BY_WAVE,
    CHANNEL,
    CHANNEL_SHIFT,
    IN_FLIGHT,
    THREAD,
    TIME_SHIFT,
    time_of,
)
from terrazzo.verify.simulator.races import Action, Clash, History, Touch, Values
from terrazzo.verify.simulator.threads import ThreadGroup


def _compare_exchange(old: Array, expected: Array, value: Array) -> Array:
    return np.where(old == expected, value, old)


_EXCHANGES: dict[str, Computation] = {
    "exchange": lambda old, value: value,
    "compare_exchange": _compare_exchange,
}


def _update_of(combine: str, dtype: DType) -> Computation:
    compute = elementwise(combine, dtype)
    if compute is None or dtype.bits >= 32:
        return compute or _EXCHANGES[combine]

    def on_halves(*operands: Array) -> Array:
        wide = compute(*(each.view(numpy_dtype(dtype)).astype(np.float32) for each in operands))
        return wide.astype(numpy_dtype(dtype)).view(carrier(dtype))

    return on_halves


def update_in_turn(
    storage: Storage, places: Array, dtype: DType, combine: str, operands: list[Array]
) -> tuple[Array, bool]:
    """Serialises atomics that share an address. Returns the old values, and whether memory changed."""
    update, found = _update_of(combine, dtype), np.empty(operands[0].shape, carrier(dtype))

    def try_rows(rows: Array) -> Array:
        found[rows] = storage.read(places[rows], found[0].nbytes).view(found.dtype)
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


_COPIES = ("copy", "tma_load", "tma_store")
_VERBS = {
    "read": ("reads", "read"),
    "write": ("writes", "wrote"),
    "atomic": ("atomically updates", "updated"),
    "workgroup atomic": (
        "atomically updates, in its workgroup's scope,",
        "updated, in its workgroup's scope,",
    ),
}


@dataclass
class AtomRun:
    """An atom whose body is running. The body's accesses are those of its step."""

    step: Step
    # For the stamps of a copy.
    flags: int = 0
    touches: list[tuple[History, Touch]] = field(default_factory=list)

    @classmethod
    def of_engine(cls, step: Step) -> AtomRun:
        """A TMA copy, which is in flight, and uses no thread's banks."""
        return cls(step, IN_FLIGHT | BY_WAVE)


class _Rows(NamedTuple):
    """Accesses of `size` adjacent bytes each."""

    step: Step
    threads: Array
    pointers: Array
    size: int
    alignment: int
    # Which element of its thread's vector each is, if they move one at a time.
    elements: Array | None = None

    def only(self, kept: Array) -> _Rows:
        elements = None if self.elements is None else self.elements[kept]
        return self._replace(threads=self.threads[kept], pointers=self.pointers[kept], elements=elements)


def _typed(data: Array, dtype: DType) -> Array:
    return data != 0 if dtype is bool_ else data.view(carrier(dtype))


def _with_nans_of(after: Array, written: Array, dtype: DType) -> Array:
    """Threads that store NaNs store the same value, though `a + b` and `b + a` may differ in their bits."""
    if carrier(dtype).kind != "f":
        return written
    ours, theirs = _typed(written, dtype), _typed(after, dtype)
    return as_bytes(np.where(np.isnan(ours) & np.isnan(theirs), theirs, ours))


class Accesses:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.atom: AtomRun | None = None
        # How many steps have written to memory, and how many of those were atomics that changed it.
        self.writes = self.signals = 0

    # Operations

    def load(self, step: Step, group: ThreadGroup, pointer: Array) -> Array:
        type = step.op.result.type
        return _typed(self.load_bytes(step, group, pointer, type.size * type.dtype.itemsize), type.dtype)

    def load_matrix(self, step: Step, group: ThreadGroup, pointer: Array) -> Array:
        sources = step.op.attrs["atom"].sources()
        runs = group.own_rows(self.load(step, group, pointer))
        return group.spread(
            np.ascontiguousarray(runs.reshape(-1, len(sources))[:, sources]).reshape(runs.shape)
        )

    def load_bytes(self, step: Step, group: ThreadGroup, pointer: Array, size: int) -> Array:
        data = self._read(self._whole(step, group, pointer, size))
        is_uniform = len(pointer) == 1 and self.batch.allocations[pointer[0, 1]].copies is None
        return data[:1] if is_uniform else group.spread(data)

    def read_chunks(self, step: Step, threads: Array, pointers: Array) -> Array:
        return self._read(_Rows(step, threads, pointers, CHUNK_BYTES, CHUNK_BYTES))

    def store(self, step: Step, group: ThreadGroup, pointer: Array, value: Array) -> None:
        data = as_bytes(group.own_rows(value))
        self._write(self._whole(step, group, pointer, data.shape[1]), data)

    def store_matrix(self, step: Step, group: ThreadGroup, pointer: Array, value: Array) -> None:
        order, held = np.argsort(step.op.attrs["atom"].sources()), group.own_rows(value)
        runs = np.ascontiguousarray(held.reshape(-1, len(order))[:, order]).reshape(held.shape)
        self.store(step, group, pointer, group.spread(runs))

    def load_part(self, step: Step, group: ThreadGroup, pointer: Array, *operands: Array) -> Array:
        """A masked vector load. Inside a copy instruction, a misaligned one is not split into elements."""
        return (
            self.load(step, group, pointer) if self._is_copy else self.gather(step, group, pointer, *operands)
        )

    def gather(self, step: Step, group: ThreadGroup, pointer: Array, *operands: Array) -> Array:
        rows, wanted = self._each_element(step, group, pointer, operands)
        result = group.own_rows(operands[-1]).copy()
        if len(rows.threads):
            result[wanted] = _typed(self._read(rows), step.op.result.type.dtype)[:, 0]
        return group.spread(result)

    def scatter(self, step: Step, group: ThreadGroup, pointer: Array, *operands: Array) -> None:
        rows, wanted = self._each_element(step, group, pointer, operands)
        if len(rows.threads):
            self._write(rows, as_bytes(group.own_rows(operands[-1])[wanted][:, None]))

    def load_buffer(self, step: Step, group: ThreadGroup, *operands: Array) -> Array:
        type = step.op.result.type
        rows, wanted = self._in_buffer(step, group, type, *operands)
        data = np.zeros((*wanted.shape, rows.size), np.uint8)
        if len(rows.threads):
            data[wanted] = self._read(rows)
        return group.spread(_typed(data.reshape(len(data), -1), type.dtype))

    def store_buffer(self, step: Step, group: ThreadGroup, *operands: Array) -> None:
        rows, wanted = self._in_buffer(step, group, step.operands[-1].type, *operands[:-1])
        if len(rows.threads):
            self._write(rows, as_bytes(group.own_rows(operands[-1])).reshape(*wanted.shape, -1)[wanted])

    def atomic_buffer(self, step: Step, group: ThreadGroup, *operands: Array) -> Array:
        rows, _ = self._in_buffer(step, group, step.op.result.type, *operands[:-1])
        inside = group.part(np.isin(self.batch.threads, rows.threads))
        if not len(rows.threads):
            return np.zeros_like(operands[-1])
        old = self.atomic(step, inside, inside.spread(rows.pointers), operands[-1])
        return np.where(inside.mask[:, None], old, np.zeros_like(old))

    def atomic(self, step: Step, group: ThreadGroup, pointer: Array, *operands: Array) -> Array:
        type, (combine, order, scope) = (
            step.op.result.type,
            map(step.op.attrs.get, ("combine", "order", "scope")),
        )
        size, is_local = type.size * type.dtype.itemsize, scope == "workgroup"
        whole = self._whole(step, group, pointer, size)._replace(alignment=size)
        results = np.empty((len(whole.threads), type.size), carrier(type.dtype))
        for allocation, rows, places, kept in self._located(whole, "atomic"):
            storage, given = allocation.storage, [group.own_rows(each)[kept] for each in operands]
            self._check_initialised(allocation, rows, places)
            action: Action = "workgroup atomic" if is_local and allocation.space == "global" else "atomic"
            time = self._check_order(allocation, rows, places, action)
            results[kept], has_changed = update_in_turn(storage, places, type.dtype, str(combine), given)
            self.writes, self.signals = self.writes + has_changed, self.signals + has_changed
            acquires, releases = step.observes and order in ACQUIRING, order in RELEASING
            if time and (acquires or releases):
                threads, words = rows.threads + self.batch.first_thread, storage.words(places)
                self.batch.ordering.note_atomics(
                    time, threads, words, acquires=acquires, releases=releases, is_local=is_local
                )
        return group.spread(results)

    def transfer(
        self, run: AtomRun, thread: int, pointers: Array, data: Array | int, workgroup: int | None = None
    ) -> Array:
        """For a TMA copy: writes rows of bytes, perhaps to another workgroup, or reads rows of so many."""
        owner = thread if workgroup is None else workgroup * self.batch.grid.workgroup_size
        size = data if isinstance(data, int) else data.shape[1]
        rows, self.atom = _Rows(run.step, np.full(len(pointers), owner), pointers, size, 1), run
        if isinstance(data, int):
            data = self._read(rows)
        else:
            ((allocation, _, places, _),) = self._located(rows, "write")
            before = allocation.storage.read(places, size)
            allocation.storage.write(places, data)
            issued = rows._replace(threads=np.full(len(pointers), thread))
            self._check_order(allocation, issued, places, "write", Values(before, data, data))
        self.atom = None
        return data

    # Which bytes

    @property
    def _is_copy(self) -> bool:
        return self.atom is not None and self.atom.step.name == "copy"

    def _whole(self, step: Step, group: ThreadGroup, pointer: Array, size: int) -> _Rows:
        alignment = CHUNK_BYTES if self._is_copy else step.op.attrs.get("align", self._least_alignment(step))
        return _Rows(self._author(step), group.threads, group.own_rows(pointer), size, alignment)

    def _each_element(
        self, step: Step, group: ThreadGroup, pointer: Array, operands: tuple[Array, ...]
    ) -> tuple[_Rows, Array]:
        """The active elements and the mask, from (offsets, mask) or (stride, low, high) operands."""
        *where, vector = operands
        if len(where) == 3:
            elements = np.arange(vector.shape[1])
            where = [where[0] * elements, (where[1] <= elements) & (elements < where[2])]
        offsets, wanted = map(group.own_rows, where)
        (owners, elements), size = wanted.nonzero(), vector.itemsize
        pointers = group.own_rows(pointer).take(owners, axis=0)
        pointers[:, 0] += offsets[wanted] * size
        alignment = self._least_alignment(step)
        return _Rows(self._author(step), group.threads[owners], pointers, size, alignment, elements), wanted

    def _in_buffer(
        self, step: Step, group: ThreadGroup, type: Type, pointer: Array, offsets: Array, bound: Array
    ) -> tuple[_Rows, Array]:
        """The pieces of a buffer access that start below its bound, and their mask."""
        pieces, itemsize = offsets.shape[1], type.dtype.itemsize
        places = (
            group.own_rows(offsets).view(np.uint32) + np.arange(pieces) * itemsize + step.op.attrs["constant"]
        )
        wanted = places < group.own_rows(bound).view(np.uint32)
        owners = wanted.nonzero()[0]
        pointers = group.own_rows(pointer).take(owners, axis=0)
        pointers[:, 0] += places[wanted]
        return _Rows(step, group.threads[owners], pointers, type.size * itemsize // pieces, itemsize), wanted

    def _author(self, step: Step) -> Step:
        return self.atom.step if self.atom else step

    def _least_alignment(self, step: Step) -> int:
        return step.operands[0].type.dtype.itemsize if self.batch.grid.wave_size > 1 else 1

    def _located(
        self, rows: _Rows, action: Action
    ) -> Iterator[tuple[Allocation, _Rows, Array, Array | slice]]:
        """Yields each allocation with its accesses, their byte offsets and their indices in `rows`."""
        numbers = rows.pointers[:, 1]
        parts: list[tuple[_Rows, Array | slice]] = [(rows, slice(None))]
        if (numbers != numbers[0]).any():
            parts = [(rows.only(numbers == each), numbers == each) for each in np.unique(numbers)]
        for part, kept in parts:
            allocation, offsets = self.batch.allocations[part.pointers[0, 1]], part.pointers[:, 0]
            self._check_bounds(allocation, part, action)
            self._check_alignment(allocation, part, action)
            places = offsets + allocation.start
            if allocation.copies is not None:
                places += allocation.copies[part.threads]
            if allocation.space == "shared":
                self._count_conflicts(part, offsets + allocation.start, action)
            yield allocation, part, places, kept

    def _read(self, whole: _Rows) -> Array:
        data = np.empty((len(whole.threads), whole.size), np.uint8)
        for allocation, rows, places, kept in self._located(whole, "read"):
            self._check_order(allocation, rows, places, "read")
            self._check_initialised(allocation, rows, places)
            data[kept] = allocation.storage.read(places, rows.size)
        return data

    def _write(self, whole: _Rows, data: Array) -> None:
        self.writes += 1
        for allocation, rows, places, kept in self._located(whole, "write"):
            storage = allocation.storage
            before = None if storage.history is None else storage.read(places, rows.size)
            storage.write(places, data[kept])
            if before is not None:
                after = storage.read(places, rows.size)
                written = _with_nans_of(after, data[kept], whole.step.operands[-1].type.dtype)
                self._check_order(allocation, rows, places, "write", Values(before, written, after))

    # Checks

    def _check_bounds(self, allocation: Allocation, rows: _Rows, action: Action) -> None:
        offsets, size = rows.pointers[:, 0], rows.size
        if int(offsets.view(np.uint64).max()) + size > allocation.size:
            outside = (offsets < 0) | (offsets > allocation.size - size)
            where = f"are outside {allocation.name}, which has {allocation.size:,}"
        elif allocation.gaps and not self.atom:  # a copy's bound is one range, which takes in the gaps
            outside = allocation.gaps.touched_by(offsets, size)
            where = f"reach into a gap between the strided elements of {allocation.name}"
        else:
            return
        if outside.any():
            row = int(outside.argmax())
            first = int(offsets[row])
            self.batch.findings.stop(
                "out-of-bounds",
                f"bytes {first:,} to {first + size - 1:,} {where}",
                self.batch.site(f"{_VERBS[action][0]} them", rows.threads[row], rows.step.op),
            )

    def _check_alignment(self, allocation: Allocation, rows: _Rows, action: Action) -> None:
        offsets, batch = rows.pointers[:, 0], self.batch
        if rows.alignment > 1 and (excess := (offsets + allocation.address) & rows.alignment - 1).any():
            row = int((excess != 0).argmax())
            batch.findings.add(
                "misaligned",
                f"byte {offsets[row]:,} of {allocation.name} has an address that is {excess[row]} past a "
                f"multiple of {rows.alignment}, which this access needs",
                batch.site(f"{_VERBS[action][0]} it", rows.threads[row], rows.step.op),
            )

    def _check_initialised(self, allocation: Allocation, rows: _Rows, places: Array) -> None:
        found = allocation.storage.first_uninitialised(places, rows.size)
        if found is not None:
            row, byte = found
            self.batch.findings.add(
                "uninitialised",
                f"nothing has written byte {rows.pointers[row, 0] + byte:,} of {allocation.name}",
                self.batch.site("reads it", rows.threads[row], rows.step.op),
            )

    def _check_order(
        self,
        allocation: Allocation,
        rows: _Rows,
        places: Array,
        action: Action,
        values: Values | None = None,
    ) -> int:
        """Checks accesses for races. Returns their time, or 0 if no other thread can reach the memory."""
        history, batch = allocation.storage.history, self.batch
        if history is None:
            return 0
        time, flags = batch.ordering.tick(rows.step.op), self.atom.flags if self.atom else 0
        stamps = rows.threads + (batch.first_thread + (time << TIME_SHIFT) + flags)
        touch = Touch(action, rows.step.op, places, rows.size, stamps)
        for clash in history.access(touch, values):
            self._report(allocation, rows, action, clash, time)
        if self.atom and flags:
            self.atom.touches.append((history, touch))
        return time

    def _report(self, allocation: Allocation, rows: _Rows, action: Action, clash: Clash, time: int) -> None:
        batch, other_op = self.batch, self.batch.ordering.ops[time_of(clash.stamp)]
        where = f"byte {rows.pointers[clash.row, 0] + clash.byte:,} of {allocation.name}"
        this = batch.site(f"{_VERBS[action][0]} it", rows.threads[clash.row], rows.step.op)
        did = _VERBS[clash.action][1] + (" it by a copy" if other_op.name in _COPIES else " it")
        other = batch.grid.site(did, clash.stamp & THREAD, other_op)
        is_in_flight = clash.stamp >= IN_FLIGHT or clash.stamp >> CHANNEL_SHIFT & CHANNEL
        if is_in_flight and other_op.name in ("start_product", "tensor_product"):
            message = f"a product that has not been awaited may still {clash.action} {where}"
            batch.findings.add("product-in-flight", message, this, other)
        elif is_in_flight and this.workgroup == other.workgroup and time_of(clash.stamp) != time:
            message = f"a copy that has not been awaited may still {clash.action} {where}"
            batch.findings.add("copy-in-flight", message, this, other)
        elif this.workgroup == other.workgroup:
            needed = "barrier" if allocation.space == "shared" else "barrier for all memory"
            after = " after the copy's wait" if other_op.name == "copy" else ""
            batch.findings.add("race", f"no {needed}{after} orders two accesses to {where}", this, other)
        else:
            batch.findings.add("race", f"nothing orders two workgroups' accesses to {where}", this, other)

    def _count_conflicts(self, rows: _Rows, addresses: Array, action: Action) -> None:
        banks = self.batch.launch.banks
        if banks is not None and not (self.atom and self.atom.flags & BY_WAVE):
            issuers = (
                rows.threads if rows.elements is None else rows.threads + rows.elements * self.batch.size
            )
            banks.count(rows.step, action != "read", issuers, addresses, rows.size)
