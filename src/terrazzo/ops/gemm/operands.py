"""The operands of a GEMM, as its kernels see them."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.packing import Packing, band_rows

# Products are summed at most this many at a time, and each such sum is scaled once. A scheme's blocks are
# this wide, or divide it, or span K. Short sums keep rounding errors small, and let integers fit 32 bits.
DEPTH = 128


class Matrix(NamedTuple):
    """[rows, K]: plain floats, or codes with a scale for each block. `packing` describes packed data.

    `depth` is K, in values. `extra` is the tensor that the scheme's `extra` names, or None. The tensors may
    have a leading axis, which `member` removes.
    """

    data: tz.Tensor
    scale: Any
    scheme: Scheme | None
    packing: Packing | None
    rows: Any
    depth: Any
    extra: Any = None

    @tz.function
    def element(self) -> tz.DType:
        """The format of one code, which may be half of an element of `data`."""
        return self.data.dtype if self.codes_per_element() == 1 else self.scheme.element

    @tz.function
    def codes_per_element(self) -> int:
        return 1 if self.scheme is None else self.scheme.codes_per_byte

    @tz.function
    def group(self) -> int:
        """How many consecutive values of one DEPTH share a scale."""
        return DEPTH if self.scheme is None else self.scheme.block[1] or DEPTH

    @tz.function
    def has_offset(self) -> bool:
        return self.extra is not None and self.scheme.extra == "offset"

    @tz.function
    def member(self, index: Any) -> "Matrix":
        """One matrix of a stack."""
        data, scale, extra = [
            None if each is None else each[index] for each in (self.data, self.scale, self.extra)
        ]
        return Matrix(data, scale, self.scheme, self.packing, self.rows, self.depth, extra)

    @tz.function
    def _of_block(self, tensor: tz.Tensor, row: Any, group: Any) -> Any:
        height, width = self.scheme.block
        return tensor.unchecked()[0 if height is None else row // height, 0 if width is None else group].to(
            tz.float32
        )

    @tz.function
    def scale_of(self, row: Any, group: Any) -> Any:
        """For the values from K = `group * self.group()` in a row, which exist. The tensor scale is in it."""
        if self.scheme is None:
            return 1.0
        scale = self._of_block(self.scale, row, group)
        return scale if self.extra is None or self.has_offset() else scale * self.extra.unchecked()[0, 0]

    @tz.function
    def offset_of(self, row: Any, group: Any) -> Any:
        return self._of_block(self.extra, row, group)

    @tz.function
    def scales_of(self, first_row: Any, count: int, group: Any) -> Any:
        """For `count` rows from a multiple of `count` that exists: a vector, or a scalar that they share."""
        if self.scheme is None or (self.scheme.block[0] or count) % count == 0:
            return self.scale_of(first_row, group)
        return tz.vector([self.scale_of(min(first_row + row, self.rows - 1), group) for row in range(count)])

    @tz.function
    def from_corner(self, row: Any, block: Any) -> "Matrix":
        """For prefetching: its data starts at this band's first row and this DEPTH, which need not exist."""
        rows = 1 if self.packing is None else band_rows()
        data = self.data.unchecked()[row // rows :, block * DEPTH * rows :]
        return Matrix(data, None, None, self.packing, 0, 0)


class Output(NamedTuple):
    data: tz.Tensor
    bias: Any

    @tz.function
    def store(self, token: Any, rows: Any, values: Any) -> None:
        """Adds the bias and rounds. Lanes past the last row are dropped."""
        self.data[token, rows] = values if self.bias is None else values + self.bias[rows]
