"""The operands of a GEMM, as its kernels see them."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.packing import Packing, band_rows

# Products are summed this many at a time, and each such sum is scaled once. Every scheme's blocks are this
# wide. Short sums also keep rounding errors small, and let 16-bit integers accumulate in 32 bits.
DEPTH = 128


class Matrix(NamedTuple):
    """[rows, K]: plain floats, or codes with a scale for each block. `packing` describes packed data."""

    data: tz.Tensor
    scale: Any
    scheme: Scheme | None
    packing: Packing | None
    rows: Any
    depth: Any

    @tz.function
    def scale_of(self, row: Any, block: Any) -> Any:
        """For one DEPTH of a row that exists."""
        if self.scheme is None:
            return 1.0
        return self.scale.unchecked()[row // self.scheme.block[0], block].to(tz.float32)

    @tz.function
    def scales_of(self, first_row: Any, count: int, block: Any) -> Any:
        """For `count` rows from a multiple of `count` that exists: a vector, or a scalar that they share."""
        if self.scheme is None or self.scheme.block[0] % count == 0:
            return self.scale_of(first_row, block)
        return tz.vector([self.scale_of(min(first_row + row, self.rows - 1), block) for row in range(count)])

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
