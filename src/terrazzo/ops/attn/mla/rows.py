"""The formats of query and key rows. Both attention cores read rows only through `Rows`."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.packing import CACHE_LINE

# A row's first values are also the value that it stands for.
VALUE_WIDTH = 512
WIDTHS = (512, 576)
# A packed row is this many codes, their scales, and padding. Its other values lie in a second tensor.
PACKED_CODES, ROPE_WIDTH, SCALE_GROUP = 448, 64, 32


@tz.function
def _converted(values: Any, dtype: tz.DType) -> Any:
    """`values` has no more significant bits than `dtype`, so bfloat16 needs no rounding."""
    if dtype is tz.bfloat16 and values.dtype is not dtype:
        return values.to(tz.float32).bitcast(dtype)[1::2]
    return values.to(dtype)


@tz.function
def _row(tensor: tz.Tensor, page: Any, slot: Any) -> Any:
    return tensor.unchecked()[page] if tensor.ndim == 2 else tensor.unchecked()[page, slot]


class Run(NamedTuple):
    """A vector of a row's values. Rows with scales also give its codes, which are zeros in `rope`."""

    values: Any
    codes: Any = None
    scale: Any = None


class Rows(NamedTuple):
    """Each tensor is [pages, slots, columns], or [pages, columns] for pages of one row.

    `scales` has a byte for each SCALE_GROUP of `data`. `rope` replaces `data` from PACKED_CODES on.
    """

    data: tz.Tensor
    scales: Any
    rope: Any

    @tz.function
    def page_size(self) -> Any:
        return 1 if self.data.ndim == 2 else self.data.shape[1]

    @tz.function
    def size(self) -> Any:
        return self.data.shape[0] * self.page_size()

    @tz.function
    def dtype(self) -> tz.DType:
        """Of its widest values."""
        return self.data.dtype if self.scales is None else tz.bfloat16

    @tz.function
    def load(self, places: Any, column: Any, count: int, dtype: tz.DType) -> list[Run]:
        """One for each (page, slot). `count` divides `column` and SCALE_GROUP. Nothing is checked."""
        if self.rope is not None and column >= PACKED_CODES:
            runs = [_row(self.rope, *place)[tz.lanes(column - PACKED_CODES, count)] for place in places]
            codes, one = tz.splat(0, count, self.data.dtype), tz.splat(1, 1, tz.float8_e8m0fnu)[0]
            return [Run(_converted(run, dtype), codes, one) for run in runs]
        runs = [_row(self.data, *place)[tz.lanes(column, count)] for place in places]
        if self.scales is None:
            return [Run(_converted(run, dtype)) for run in runs]
        scales = [_row(self.scales, *place)[column // SCALE_GROUP] for place in places]
        return [
            Run(_converted(run * scale.to(tz.float32), dtype), run, scale)
            for run, scale in zip(runs, scales, strict=True)
        ]

    @tz.function
    def prefetch(self, page: Any, slot: Any, width: int) -> None:
        for tensor, columns in ((self.data, width), (self.rope, ROPE_WIDTH)):
            if tensor is not None:
                # The last column is on a line of its own, unless the row starts on one.
                for column in [*range(0, columns, CACHE_LINE // tensor.dtype.itemsize), columns - 1]:
                    tz.prefetch(_row(tensor, page, slot), column)


@tz.function
def rows_of(data: tz.Tensor, rope: Any, scales: Any) -> Rows:
    """From an operator's tensors, which may have an axis for their one head."""
    data, rope, scales = [
        each[:, :, 0] if each is not None and each.ndim == 4 else each for each in (data, rope, scales)
    ]
    if rope is not None:
        scales = data[:, PACKED_CODES:] if data.ndim == 2 else data[:, :, PACKED_CODES:]
    if scales is None:
        return Rows(data, None, None)
    codes = data.view(tz.float8_e4m3fn) if data.dtype is tz.uint8 else data
    return Rows(codes, scales.view(tz.float8_e8m0fnu), rope)
