"""The reference meaning of warpgroup atoms, and the rules for the products that are in flight.

A product is computed at its start, in float64. Its reads stay in flight until it is awaited.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property, partial

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ir.nodes import Op, Var
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.hardware.warpgroups import (
    GROUP_ROWS,
    K_BYTES,
    Product,
    SharedMatrix,
    WarpgroupAtom,
    row_swizzle,
)
from terrazzo.lang.ops.tile_layouts import offsets_of, weights_of
from terrazzo.verify.simulator.accesses import Accesses, AtomRun
from terrazzo.verify.simulator.arithmetic import Array, carrier
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.copies import Copies
from terrazzo.verify.simulator.launches import Batch
from terrazzo.verify.simulator.ordering import BY_WAVE, IN_FLIGHT
from terrazzo.verify.simulator.threads import ThreadGroup


def _fragments(atom: WarpgroupAtom, operand: int, count: int) -> tuple[Array, Array]:
    """The row and the column of each thread's values, for `count` of a wave's a or c side by side."""
    wave = atom.wave_atom
    lanes, values = (np.array(offsets_of(weights_of(mode))) for mode in wave.layouts[operand])
    width = wave.shape[1 if operand else 2]
    rows, columns = np.divmod(lanes[:, None, None] + values, width)
    rows = rows + wave.shape[0] * np.arange(atom.waves)[:, None, None, None]
    both = np.broadcast_arrays(rows, columns + width * np.arange(count)[:, None])
    return both[0].reshape(atom.threads, -1), both[1].reshape(atom.threads, -1)


def read_matrix(
    accesses: Accesses,
    readers: Array,
    firsts: Array,
    matrix: SharedMatrix,
    shape: tuple[int, int],
    dtype: DType,
) -> Array:
    """Read an operand of (lines, steps) as the chip walks it, giving [product, line, k].

    Each product has a pointer in `firsts`, and a row of `readers`, the threads that share its chunks out.
    """
    assert accesses.atom is not None
    (panel_stride, group_stride), (lines, steps) = matrix.strides, shape
    height, length = (lines, K_BYTES // matrix.itemsize)[:: 1 if matrix.is_k_major else -1]
    groups, rows = np.divmod(np.arange(height)[:, None], GROUP_ROWS)
    panels, columns = np.divmod(np.arange(0, length * matrix.itemsize, CHUNK_BYTES), matrix.width)
    chunks = groups * group_stride + rows * matrix.width + panels * panel_stride + columns
    offsets = np.add.outer(matrix.starts(steps), chunks).ravel()
    addresses, swizzle = accesses.batch.address(firsts), row_swizzle(matrix.width)
    swizzled = addresses + offsets
    swizzled ^= swizzled >> swizzle.shift & (1 << swizzle.bits) - 1 << swizzle.base
    places = firsts.repeat(len(offsets), axis=0)
    places[:, 0] += (swizzled - addresses).ravel()
    threads = readers[:, np.arange(len(offsets)) % readers.shape[1]]
    data = accesses.read_chunks(accesses.atom.step, threads.ravel(), places).view(numpy_dtype(dtype))
    values = data.astype(np.float64).reshape(len(firsts), steps, height, length)
    by_line: Array = values.transpose((0, 2, 1, 3) if matrix.is_k_major else (0, 3, 1, 2))
    return by_line.reshape(len(firsts), lines, -1)


class Products:
    def __init__(self, batch: Batch, accesses: Accesses) -> None:
        self.batch, self.accesses, self.reads = batch, accesses, Copies(batch)
        # For each product and thread: how many the thread had started before it last started this one.
        self.turns: dict[Op, Array] = {}

    def start(self, step: Step, group: ThreadGroup, *operands: Array) -> Array:
        product: Product = step.op.attrs["product"]
        atom, (b, *a) = product.atom, map(group.own_rows, operands[: len(operands) - product.is_tied])
        self.accesses.atom = run = AtomRun(step, IN_FLIGHT | BY_WAVE)
        read = partial(
            read_matrix,
            self.accesses,
            group.threads.reshape(-1, atom.threads),
            dtype=atom.wave_atom.operand_dtype,
        )
        right = read(b[:: atom.threads], product.b, (product.columns, product.steps))
        if product.a:
            left = read(a[0][:: atom.threads], product.a, (atom.rows, product.steps))
        else:
            held = np.hstack(a).view(numpy_dtype(atom.wave_atom.operand_dtype))
            left = np.empty((len(right), atom.rows, right.shape[2]))
            left[:, *_fragments(atom, 0, product.steps)] = held.reshape(len(right), atom.threads, -1)
        self.accesses.atom = None
        self.reads.finish(run)
        self.turns[step.op] = np.where(group.mask, self.reads.committed, self.turns.get(step.op, -1))
        self.reads.commit(step, group)
        for reader in self._misuses[step.op][:1]:
            self._report(step.op, reader, group.threads[0])

        places, dtype = (
            _fragments(atom, 2, product.columns // atom.wave_atom.shape[1]),
            step.op.result.type.dtype,
        )
        sums = (left @ right.swapaxes(1, 2))[:, *places].reshape(len(b), -1)
        sums += group.own_rows(operands[-1]) if product.accumulates else 0
        return group.spread(
            (sums if dtype.is_float else sums.astype(np.int64)).astype(carrier(dtype), order="C")
        )

    def wait(self, step: Step, group: ThreadGroup, *total: Array) -> Array | None:
        self.reads.wait(step, group)
        finished = self.reads.committed - step.op.attrs["pending"]
        for source in self._sources[step.operands[0]] if total else ():
            is_late = group.mask & (self.turns.get(source, -1) >= np.maximum(finished, 0))
            if is_late.any():
                self._report(source, step.op, is_late.argmax())
        return total[0] if total else None

    def _report(self, product: Op, reader: Op, thread: int) -> None:
        self.batch.findings.add(
            "product-in-flight",
            "the result of a product is read before it has been awaited",
            self.batch.site("reads it", thread, reader),
            self.batch.site("started it", thread, product),
        )

    @cached_property
    def _sources(self) -> defaultdict[Var, set[Op]]:
        """For each variable, the products whose results it may hold, with no wait between."""
        steps, sources = self.batch.launch.code.steps, defaultdict[Var, set[Op]](set)
        passes = [
            pair
            for step in steps
            if step.name in ("jump", "loop")
            for pair in zip(step.operands, step.results, strict=True)
        ]
        pending = [(step.op.result, step.op) for step in steps if step.name == "start_product"]
        for var, product in pending:  # it grows
            if product not in sources[var]:
                sources[var].add(product)
                pending += [(receiver, product) for passed, receiver in passes if passed is var]
        return sources

    @cached_property
    def _misuses(self) -> defaultdict[Op, list[Op]]:
        """For each product, the operations that compute with its result in flight."""
        found = defaultdict[Op, list[Op]](list)
        for step in self.batch.launch.code.steps:
            if step.name not in ("jump", "loop", "start_product", "await_products"):
                for product in (each for var in step.operands for each in self._sources.get(var, ())):
                    found[product].append(step.op)
        return found
