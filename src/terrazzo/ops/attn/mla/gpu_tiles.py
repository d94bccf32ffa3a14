"""Rows of queries or keys in a GPU's shared memory, and their product."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.rows import PACKED_CODES, SCALE_GROUP, VALUE_WIDTH, Rows, Run

# A thread moves this many adjacent values of a row: 16 bytes of floats.
RUN = 8
# Scores are summed over this many columns at a time.
FLOAT_CHUNK, _CODE_CHUNK = 64, 128


class Staged(NamedTuple):
    """The first `coded` columns stay as MXFP8, with zeros after them. The rest are decoded to `floats`."""

    codes: Any
    scales: Any
    floats: Any
    coded: int
    width: int

    @tz.function
    def write(self, row: Any, column: Any, run: Run) -> None:
        if self.coded:
            self.codes[row, tz.lanes(column, RUN)] = run.codes
            if column % SCALE_GROUP == 0:
                self.scales[row, column // SCALE_GROUP] = run.scale
        if self.floats is not None and column >= self.coded:
            self.floats[row, tz.lanes(column - self.coded, RUN)] = run.values

    @tz.function
    def _code_chunk(self, left: int) -> Any:
        rows, groups = (
            tz.span(0, self.codes.shape[0]),
            tz.span(left // SCALE_GROUP, _CODE_CHUNK // SCALE_GROUP),
        )
        return self.codes[rows, tz.span(left, _CODE_CHUNK)], self.scales[rows, groups]

    @tz.function
    def chunks(self) -> Any:
        """Each is a tile and its scales, or None."""
        return [self._code_chunk(left) for left in range(0, self.coded, _CODE_CHUNK)] + [
            (self.floats[tz.span(0, self.floats.shape[0]), tz.span(left, FLOAT_CHUNK)], None)
            for left in range(0, self.width - self.coded, FLOAT_CHUNK)
        ]


@tz.function
def coded_columns(rows: Rows) -> int:
    """How many of a row's columns are MXFP8."""
    if rows.scales is None or rows.data.dtype is not tz.float8_e4m3fn:
        return 0
    return VALUE_WIDTH if rows.rope is None else PACKED_CODES


@tz.function
def allocate(rows: int, width: int, coded: int, dtype: tz.DType, padding: int) -> Staged:
    """`padding` follows each row, and counts floats."""
    codes, scales, floats = None, None, None
    if coded:
        codes = tz.shared((rows, width + padding * dtype.itemsize), tz.float8_e4m3fn).unchecked()
        scales = tz.shared((rows, width // SCALE_GROUP), tz.float8_e8m0fnu).unchecked()
    if coded < width:
        floats = tz.shared((rows, width - coded + padding), dtype).unchecked()
    return Staged(codes, scales, floats, coded, width)


@tz.function
def product(queries: Any, keys: Any) -> Any:
    """Of two lists of chunks, as [query, key].

    Codes and floats have a sum each: an AMD chip forwards an accumulator only between like instructions.
    """
    of_codes, of_floats = None, None
    for (a, a_scales), (b, b_scales) in zip(queries, keys, strict=True):
        if a_scales is None:
            of_floats = tz.dot(a, b.T, of_floats)
        else:
            of_codes = tz.dot_mx(a, a_scales, b.T, b_scales, of_codes)
    return of_floats if of_codes is None else of_codes if of_floats is None else of_codes + of_floats
