"""Rows of any width and dtype as vectors of float32, and the arithmetic that prefill and decode share."""

from collections.abc import Sequence
from typing import TypeVar

import terrazzo as tz
from terrazzo.ops.gemm.cpu.microkernel import Accumulators
from terrazzo.ops.packing import panel_rows

_Size = TypeVar("_Size", bound=tz.Index)


@tz.function
def padded(size: _Size, multiple: int) -> _Size:
    return (size + multiple - 1) // multiple * multiple  # type: ignore[return-value]


@tz.function
def at(start: tz.Index) -> tz.Lanes:
    """The lanes of one register of float32."""
    return tz.lanes(start, panel_rows())


@tz.function
def filled(value: tz.Scalar | float) -> tz.Vector:
    return tz.splat(value, panel_rows(), tz.float32)


@tz.function
def load(row: tz.Tensor, start: tz.Index, count: int) -> tz.Vector:
    """Up to `count` values of an unchecked row as a register of float32, with zeros after them."""
    if count >= panel_rows():
        return row[at(start)].to(tz.float32)
    return tz.concat(row[tz.lanes(start, count)].to(tz.float32), filled(0)[count:])


@tz.function
def store(row: tz.Tensor, start: int, count: int, values: tz.Vector) -> None:
    """Store up to `count` of the values in an unchecked row."""
    row[tz.lanes(start, len(values[:count]))] = values[:count]


@tz.function
def convert(row: tz.Tensor, out: tz.Tensor, width: int) -> tz.Vector:
    """Copy a row as whole registers of float32. The result is 0 if the row is finite, or else has a NaN."""
    probe = filled(0)
    for start in tz.unrolled(0, width, panel_rows()):
        out[at(start)] = values = load(row, start, width - start)
        probe = tz.fma(values, 0.0, probe)
    return probe


@tz.function
def outer(acc: Accumulators, a: Sequence[tz.Value], b: Sequence[tz.Value]) -> Accumulators:
    """Add `a[i] * b[j]` to each `acc[i][j]`. All of b stays in registers, and one of a at a time."""
    return [[tz.fma(a[i], b[j], total) for j, total in enumerate(row)] for i, row in enumerate(acc)]


@tz.function
def larger(score: tz.Value, best: tz.Value) -> tz.Value:
    """A maximum in one instruction. It passes over a score of NaN, whose own weight still spoils the row."""
    return tz.where(score > best, score, best)
