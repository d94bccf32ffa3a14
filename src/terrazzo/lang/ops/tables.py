"""Run-time indices into sequences: a `tz.Table` as traced code sees it, and tuples of like items."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from terrazzo.ir.types import INDEX
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.control import branch, check
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import scalar_index
from terrazzo.lang.core.values import emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.views import Tensor
from terrazzo.layout import Layout, row_major


def _position(index: Any, length: Any, what: str) -> Any:
    """Check an index as Python does, and count a negative one from the end."""
    index = scalar_index(index, f"the index of a {what}")
    position = where(index < 0, index + length, index)
    is_inside = (position >= 0) & (position < length)
    check(is_inside, IndexError, "index ", index, f" is outside a {what} of length ", length)
    return position


def pick(items: Sequence[Any], index: Any) -> Any:
    """`items[index]` for a run-time index, by a binary search. The items merge as an `if`'s results do."""
    what = "list" if isinstance(items, list) else "tuple"
    if not items:
        raise CompileError(f"an empty {what} has no item to index")
    position = _position(index, len(items), what)

    def among(low: int, high: int) -> Any:
        middle = (low + high) // 2
        if middle == low:
            return items[low]
        return branch(position < middle, lambda: among(low, middle), lambda: among(middle, high))

    return among(0, len(items))


@dataclass(frozen=True, eq=False, repr=False)
class TableView(Record):
    """The form in which a `tz.Table` reaches a kernel or a program.

    `addresses`, `shape` and `strides` are the bitwise ORs of the columns of `rows`. Masking an entry with its
    column's OR changes nothing, but tells the compiler that the entry is as aligned and as small.
    """

    rows: Any  # int64, row-major: each tensor's address, sizes and strides
    tensors: Any  # stands for all the tensors' memory, in the analysis of what is read and written
    addresses: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...] | None  # None if all are row-major; the last is None if it is always 1

    @property
    def length(self) -> Any:
        return self.rows.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        row = self.rows.shifted(_position(index, self.length, "table") * (1 + 2 * len(self.shape)))

        def field(column: int, mask: Any) -> Any:
            return 1 if mask is None else emit("load", (row.address(column),), INDEX, invariant=True) & mask

        numbers = [field(*each) for each in enumerate((*self.shape, *(self.strides or ())), 1)]
        shape, strides = tuple(numbers[: len(self.shape)]), tuple(numbers[len(self.shape) :])
        pointer = emit("rebase", (self.tensors.pointer, field(0, self.addresses)), self.tensors.pointer.type)
        return Tensor(pointer, row_major(*shape) if shape and not strides else Layout(shape, strides))

    def __iter__(self) -> NoReturn:
        raise CompileError("cannot iterate over a table; loop over range(len(table))")

    def __repr__(self) -> str:
        return f"<table of {self.tensors.dtype} tensors>"
