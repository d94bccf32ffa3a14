"""Tensor memory, and the reference meaning of tensor atoms.

A product is computed at its start, in float64. Its accesses are stamped with the channel of its wave's matrix
unit, which only an arrival that `commits` brings into other clocks.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.host.tensors import numpy_dtype
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.hardware.tensor_atoms import TENSOR_ROWS, TensorProduct
from terrazzo.verify.simulator.accesses import AtomRun
from terrazzo.verify.simulator.arithmetic import Array, as_bytes, carrier
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.findings import Site
from terrazzo.verify.simulator.mbarriers import Mbarriers
from terrazzo.verify.simulator.memory import Allocation, Storage
from terrazzo.verify.simulator.ordering import BY_WAVE, CHANNEL_SHIFT, IN_FLIGHT, TIME_SHIFT
from terrazzo.verify.simulator.products import read_matrix
from terrazzo.verify.simulator.races import History
from terrazzo.verify.simulator.threads import ThreadGroup

_CELL_BYTES = 4
_FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


class TensorMemory:
    def __init__(self, barriers: Mbarriers) -> None:
        self.barriers, self.accesses, self.batch = barriers, barriers.accesses, barriers.batch
        # By a wave's first thread: when it last started a product, and where.
        self.latest: dict[int, tuple[int, Site]] = {}

    @cached_property
    def _memory(self) -> tuple[int, int]:
        """The number of the allocation, and the bytes of a row."""
        batch = self.batch
        count = next(
            step.op.attrs["count"] for step in batch.launch.code.steps if step.name == "tensor_reserve"
        )
        size = TENSOR_ROWS * count * _CELL_BYTES
        storage = Storage.fresh(len(batch.workgroups) * size)
        storage.history = History(len(storage.data), "shared", batch.ordering)
        copies = batch.workgroup_of * size
        batch.allocations.append(Allocation("tensor memory", "tensor", size, storage, 0, 0, copies))
        return len(batch.allocations) - 1, count * _CELL_BYTES

    def _pointers(self, rows: Array, columns: Array) -> Array:
        number, row_bytes = self._memory
        offsets = rows * row_bytes + columns * _CELL_BYTES
        return np.stack([offsets, np.full_like(offsets, number)], axis=1)

    def reserve(self, step: Step, group: ThreadGroup, word: Array) -> None:
        self.accesses.store(step, group, word, np.zeros((1, 1), np.int32))

    def free(self, step: Step, group: ThreadGroup, first: Array) -> None:
        clocks, size = self.batch.ordering.clocks, self.batch.grid.workgroup_size
        for wave, (time, site) in self.latest.items():
            own, column = wave - wave % size, clocks.column(wave, self.barriers.unit_of(wave))
            if group.mask[own] and clocks.times[own // self.batch.grid.wave_size, 0, column] <= time:
                message = "a workgroup ends, and frees its tensor memory, before it has waited for a product"
                self.batch.findings.add("product-in-flight", message, site)

    def load(self, step: Step, group: ThreadGroup, column: Array) -> Array:
        type, (quarters, lanes) = step.op.result.type, divmod(self.batch.thread_ids % TENSOR_ROWS, 32)
        rows, values = 32 * quarters + step.op.attrs["row"] + lanes // 4, np.arange(type.size)[None]
        offsets = values // 2 % 2 * 8 * self._memory[1] // _CELL_BYTES + values // 4 * 8 + values % 2
        pointers, fill = (
            self._pointers(rows, column[:, 0] + lanes % 4 * 2),
            np.zeros_like(values, carrier(type.dtype)),
        )
        return self.accesses.gather(step, group, pointers, offsets, values >= 0, fill)

    def multiply(self, step: Step, group: ThreadGroup, *operands: Array) -> None:
        ordering, size = self.batch.ordering, self.batch.grid.wave_size
        for row, thread in enumerate(group.threads.tolist()):
            channel, clock = self.barriers.unit_of(thread), ordering.clocks.times[thread // size]
            column = ordering.clocks.column(thread, channel)
            # The matrix unit follows its own earlier products, though the wave does not.
            seen, clock[:, column] = clock[:, column].copy(), IN_FLIGHT >> TIME_SHIFT
            run = AtomRun(step, BY_WAVE | channel << CHANNEL_SHIFT)
            self._multiply(run, thread, *(group.own_rows(each)[[row]] for each in operands))
            clock[:, column] = seen
            self.latest[thread - thread % size] = (
                len(ordering.ops) - 1,
                self.batch.site("started it", thread, step.op),
            )

    def _multiply(
        self, run: AtomRun, thread: int, a: Array, b: Array, column: Array, accumulates: Array, *scales: Array
    ) -> None:
        product: TensorProduct = run.step.op.attrs["product"]
        atom, sides, self.accesses.atom = product.atom, [], run
        for pointer, matrix, lines in ((a, product.a, TENSOR_ROWS), (b, product.b, product.columns)):
            readers = np.array([[thread]])
            (values,) = read_matrix(
                self.accesses, readers, pointer, matrix, (lines, product.steps), atom.operand_dtype
            )
            if atom.is_fp4:
                values = _FP4_VALUES[values.astype(np.int64)[:, :, None] >> [0, 4] & 15].reshape(lines, -1)
            sides.append(values)
        for side, pointer in zip(sides, scales, strict=False):
            assert atom.scale_dtype is not None
            lines, blocks = len(side), side.shape[1] // atom.scale_block
            side *= self._scales(run, thread, pointer, lines, blocks, atom.scale_dtype).repeat(
                atom.scale_block, 1
            )
        total, dtype = sides[0] @ sides[1].T, carrier(atom.accumulator_dtype)
        rows = self._pointers(np.arange(TENSOR_ROWS), column[0])
        if accumulates[0, 0]:
            total += self.accesses.transfer(run, thread, rows, product.columns * _CELL_BYTES).view(dtype)
        total = total if atom.accumulator_dtype.is_float else total.astype(np.int64)
        self.accesses.transfer(run, thread, rows, as_bytes(total.astype(dtype)))
        self.accesses.writes += 1

    def _scales(
        self, run: AtomRun, thread: int, pointer: Array, lines: int, blocks: int, dtype: DType
    ) -> Array:
        """Read scales as the chip does, giving [line, block]. It ignores the sign of an FP8 scale."""
        pointers = pointer.repeat(max(lines, TENSOR_ROWS) * blocks // CHUNK_BYTES, axis=0)
        pointers[:, 0] += np.arange(len(pointers)) * CHUNK_BYTES
        data = self.accesses.read_chunks(run.step, np.full(len(pointers), thread), pointers)
        chunks = data.view(numpy_dtype(dtype)).astype(np.float64).reshape(blocks // 4, -1, 32, 4, 4)
        scales: Array = np.abs(chunks.transpose(1, 3, 2, 0, 4).reshape(-1, blocks)[:lines])
        return scales
