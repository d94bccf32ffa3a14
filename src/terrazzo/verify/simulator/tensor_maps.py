"""TMA: copies of boxes between shared memory and the tensors that a launch's maps describe."""

from __future__ import annotations

import numpy as np

from terrazzo.host.abi import TensorMapSlots
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.verify.simulator.accesses import AtomRun
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.copies import Copies
from terrazzo.verify.simulator.mbarriers import Mbarriers
from terrazzo.verify.simulator.threads import ThreadGroup

_LINE_BYTES = 128


def _moved(pointer: Array, thread: int, offsets: Array) -> Array:
    pointers: Array = pointer[[thread % len(pointer)]].repeat(len(offsets), axis=0)
    pointers[:, 0] += offsets
    return pointers


class TensorCopies:
    def __init__(self, barriers: Mbarriers) -> None:
        self.barriers, self.accesses, self.batch = barriers, barriers.accesses, barriers.batch
        self.stores = Copies(self.batch)

    def _chunks(
        self, step: Step, thread: int, place: Array, indices: tuple[Array, ...]
    ) -> tuple[Array, Array, Array]:
        """For each chunk of a box: its pointer in shared memory, its offset, and its bytes in the tensor."""
        described: TensorMapSlots = self.batch.launch.tensor_maps[step.operands[0]]
        first, *outer = (int(each[thread % len(each), 0]) for each in reversed(indices))
        size, swizzle = described.itemsize, described.swizzle
        offsets = np.arange(0, described.rows * described.columns * size, CHUNK_BYTES)
        row, column = np.divmod(offsets, described.columns * size)
        column += first * size
        lengths = np.where(column < 0, 0, np.clip(described.sizes[0] * size - column, 0, CHUNK_BYTES))
        for axis, start in enumerate(outer):
            index = start + row * (axis == 0)
            lengths[(index < 0) | (index >= described.sizes[axis + 1])] = 0
            column += index * described.strides[axis]
        address = int(self.batch.address(place)[thread % len(place), 0])
        period = max(_LINE_BYTES, 8 * swizzle)
        if first * size % CHUNK_BYTES or address % period:
            self.batch.findings.stop(
                "misaligned",
                f"a tensor map's tile starts at byte {first * size:,} of its rows, and at {address:,} in "
                f"shared memory; they should be multiples of {CHUNK_BYTES} and {period}",
                self.batch.site("copies it", thread, step.op),
            )
        offsets ^= offsets // _LINE_BYTES % max(swizzle // CHUNK_BYTES, 1) * CHUNK_BYTES
        return _moved(place, thread, offsets), column, lengths

    def load(
        self, step: Step, group: ThreadGroup, tensor: Array, place: Array, word: Array, *others: Array
    ) -> None:
        masks, *indices = others
        for thread in group.threads.tolist():
            places, offsets, lengths = self._chunks(step, thread, place, tuple(indices))
            data, reads = np.zeros((len(places), CHUNK_BYTES), np.uint8), AtomRun.of_engine(step)
            for length in set(lengths.tolist()) - {0}:
                pointers = _moved(tensor, thread, offsets[lengths == length])
                data[lengths == length, :length] = self.accesses.transfer(reads, thread, pointers, length)
            mask = int(masks[thread % len(masks), 0])
            members: list[int | None] = [n for n in range(mask.bit_length()) if mask >> n & 1]
            for barrier in (self.barriers.at(step, word, thread, member) for member in members or [None]):
                writes = AtomRun.of_engine(step)
                self.accesses.transfer(writes, thread, places, data, barrier.workgroup)
                for history, touch in reads.touches:
                    self.barriers.land(barrier, history, touch)
                self.barriers.land(barrier, *writes.touches[0], data.size)

    def store(self, step: Step, group: ThreadGroup, tensor: Array, place: Array, *indices: Array) -> None:
        for thread in group.threads.tolist():
            if any(each[thread % len(each), 0] < 0 for each in indices):
                site = self.batch.site("stores it", thread, step.op)
                self.batch.findings.stop("out-of-bounds", "a TMA store's corner cannot be negative", site)
            places, offsets, lengths = self._chunks(step, thread, place, indices)
            if (inside := lengths > 0).any():
                data = self.accesses.transfer(
                    reads := AtomRun.of_engine(step), thread, places[inside], CHUNK_BYTES
                )
                self.stores.finish(reads)
                # No wait in the kernel covers these writes, so they stay in flight.
                self.accesses.transfer(
                    AtomRun.of_engine(step), thread, _moved(tensor, thread, offsets[inside]), data
                )
