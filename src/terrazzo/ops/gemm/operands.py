"""The operands of a GEMM, as its kernels see them."""

from typing import Any, NamedTuple

import terrazzo as tz

# Products are summed this many at a time, and each such sum is scaled once. Every scheme's blocks are this
# wide. Short sums also keep rounding errors small, and let 16-bit integers accumulate in 32 bits.
DEPTH = 128


class Matrix(NamedTuple):
    """Rows of K elements: plain floats, or codes with a scale for each block."""

    data: tz.Tensor
    scale: tz.Tensor | None
    # A block has 2**this rows.
    block_height_log2: int

    @tz.function
    def scales_of_row(self, row: Any) -> Any:
        """The row's scale for each DEPTH of K; None if it has none. The row has to exist."""
        return None if self.scale is None else self.scale.unchecked()[row >> self.block_height_log2]


@tz.function
def scale_at(scales: Any, block: Any) -> Any:
    return 1.0 if scales is None else scales[block].to(tz.float32)
