"""`tz.Table`: any number of tensors as one argument, which a kernel indexes at run time."""

from __future__ import annotations

from collections.abc import Iterable
from ctypes import c_int64
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import int64
from terrazzo.host.binder import TensorView
from terrazzo.host.devices import common_device
from terrazzo.host.dlpack import is_row_major
from terrazzo.host.programs import TableSlot
from terrazzo.host.scopes import PRIVATE, use_scope
from terrazzo.host.tensors import Signature, adopt, libraries, region_of, signature_of
from terrazzo.lang.ops.tables import TableView
from terrazzo.runtime.streams.dispatch import copy

MAX_TENSORS = 1 << 16
_VECTOR_BYTES = 16  # no kernel asks for more alignment


class Table:
    """Tensors of one dtype, rank and device, but of any sizes, as one argument of a kernel or a program.

    There, `table[i]` takes a run-time index and gives a tensor, and `len(table)` is a run-time value.
    A table keeps its tensors alive, and copies their addresses to their device once, so reuse it.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._given = list(islice(tensors, MAX_TENSORS + 1))
        if not 1 <= len(self._given) <= MAX_TENSORS:
            count = f"over {MAX_TENSORS:,}" if self._given else "no"
            raise ValueError(f"the table has {count} tensors; it should have 1 to {MAX_TENSORS:,}")
        names = [f"tensors[{number}]" for number in range(len(self._given))]
        adopted = list(map(adopt, self._given, names))
        readings = [library.read(each, name) for (each, library), name in zip(adopted, names, strict=True)]
        signatures, rows = [each for each, _ in readings], [row for _, row in readings]
        first = signatures[0]
        common_device({name: each.device for name, each in zip(names, signatures, strict=True)})
        for name, signature, row in zip(names, signatures, rows, strict=True):
            _check_entry(name, signature, row[0], first)
        self._tensors = [library.alias(each) for each, library in adopted]
        self._addresses = [row[0] for row in rows]

        described = np.array([(c_int64(row[0]).value, *row[1:]) for row in rows], np.int64)  # XPU sets bit 63
        if first.device is not None:
            with use_scope(PRIVATE):  # at once, even while a stream is current or a graph records
                on_device = adopted[0][1].empty(described.shape, int64, first.device)
                copy(on_device, described)
            described = on_device
        slot = TableSlot(adopt(described, "the table")[1].address(described))
        slot.regions = [region_of("", *reading, False) for reading in readings]
        memory = TensorView(signature_of(first.dtype, 0, True, first.device), (slot,), self._tensors)

        addresses, *masks = (reduce(or_, column) for column in zip(*rows, strict=True))
        alignment = (addresses | _VECTOR_BYTES) & -(addresses | _VECTOR_BYTES)
        shape, strides = masks[: first.ndim], masks[first.ndim :]
        if all(each.has_unit_stride for each in signatures):
            strides[-1:] = [None] * bool(strides)
        is_dense = all(is_row_major(each.shape, each.strides) for each in slot.regions)
        self._view = TableView(described, memory, -alignment, (*shape,), None if is_dense else (*strides,))

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, index: Any) -> Any:
        return self._given[index]

    def __terrazzo_argument__(self) -> TableView:
        if [libraries[type(each)].address(each) for each in self._tensors] != self._addresses:
            raise ValueError("a tensor of this table has been given other memory; make the table again")
        return self._view

    def __reduce__(self) -> Any:
        return Table, (self._given,)  # the copies of the tensors have other addresses

    def __repr__(self) -> str:
        return f"<table of {len(self)} {self._view.tensors.signature.dtype} tensors>"


def _check_entry(name: str, signature: Signature, address: int, first: Signature) -> None:
    if signature.dtype is not first.dtype:
        raise TypeError(f"the dtype of {name} is {signature.dtype}; it should be the first's, {first.dtype}")
    if signature.ndim != first.ndim:
        raise ValueError(f"{name} has {signature.ndim} axes; it should have {first.ndim}, as the first has")
    if address % signature.dtype.itemsize:
        raise ValueError(f"{name} is at address {address:#x}; it should be at a multiple of its element size")
