"""Gathers FP8 rows of MLA through a warpgroup's registers, and dequantises them into swizzled buffers."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, Location, Rows, Widths, dequantize

# In each step a thread decodes this many adjacent values, and four threads fill a row of a 128-byte panel.
_VECTOR, _THREADS_PER_ROW = 16, 4
_STEP = _VECTOR * _THREADS_PER_ROW
# The values in one store to shared memory.
_CHUNK = 8
# The steps whose loads are in flight together.
_BATCH = 4


@tz.function
def own_rows(count: int) -> list[tz.Scalar]:
    """Those of a tile's rows that this thread decodes. Four lanes of two rows cover all the banks."""
    first = tz.thread_id().to(tz.int32) // _THREADS_PER_ROW
    return [first + each for each in range(0, count, tz.target().threads // _THREADS_PER_ROW)]


@tz.function
def _own_column() -> tz.Scalar:
    column: tz.Scalar = tz.thread_id().to(tz.int32) % _THREADS_PER_ROW * _VECTOR
    return column


@tz.function
def _store(buffer: tz.Tensor, row: tz.Index, step: int, values: tz.Vector) -> None:
    """Each step is a panel of the buffer, and all panels are swizzled alike."""
    (rows, columns), words = buffer.shape, values.bitcast(tz.uint32)
    flat = tz.Tensor(buffer.pointer, tz.Layout((rows * columns,), (1,))).unchecked()
    for k in tz.unrolled(0, _VECTOR, _CHUNK):
        place = buffer.layout(row, _own_column() + k) & -_CHUNK  # shows that the store is aligned
        chunk = words[k // 2 : (k + _CHUNK) // 2].bitcast(buffer.dtype)
        flat[tz.lanes(place + step * _STEP * rows, _CHUNK)] = chunk


class RowDecoder(NamedTuple):
    """The rows at the `locations` of this thread's `own_rows`, which fill buffers as a `tz.RowGather`'s do.

    Their codes and RoPE parts are aligned to 16 bytes.
    """

    source: Rows
    locations: list[Location]
    widths: Widths

    @tz.function
    def _read(self, page: tz.Index, slot: tz.Index, left: int) -> tuple[tz.Vector, tz.Scalar | None]:
        """One step's values and their scale. So that no load waits for a branch, masked rows read page 0."""
        source, location, column = self.source, (max(page, 0), slot), left + _own_column()
        aligned = Rows(source.data.aligned(), None, None if source.rope is None else source.rope.aligned())
        scale = None if source.scales is None or source.is_rope(left) else source.scale_at(location, column)
        return aligned.read(location, column, _VECTOR, self.widths, source.is_rope(left)), scale

    @tz.function
    def load(self, buffer: tz.Tensor, column: int, _: tz.Mbarrier) -> None:
        """Dequantise the rows from `column` on into a buffer."""
        rows, count = own_rows(buffer.shape[0]), buffer.shape[1] // _STEP
        for first in tz.unrolled(0, count, _BATCH):
            steps = range(first, min(first + _BATCH, count))
            read = [[self._read(*each, column + step * _STEP) for step in steps] for each in self.locations]
            for row, parts in zip(rows, read, strict=True):
                for step, (values, scale) in zip(steps, parts, strict=True):
                    _store(buffer, row, step, dequantize(values, scale, buffer.dtype))
        for row, (page, _slot) in zip(rows, self.locations, strict=True):
            if page == NO_PAGE:  # rare, and so cheaper than a select for every word
                for step in tz.unrolled(count):
                    _store(buffer, row, step, tz.splat(0, _VECTOR, buffer.dtype))
