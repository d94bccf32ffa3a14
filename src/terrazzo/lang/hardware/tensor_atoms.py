"""Tensor atoms: matrix products that one thread starts, from shared memory into tensor memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from terrazzo.formats.dtypes import DType, float32, int32, uint8
from terrazzo.lang.hardware.warpgroups import K_BYTES, SharedMatrix

# Tensor memory has this many rows and columns of 32-bit cells. Wave w of a warpgroup reaches quarter w.
TENSOR_ROWS, TENSOR_COLUMNS = 128, 512
MIN_PRODUCT_COLUMNS = 16
# Block scales go to tensor memory in *chunks*: a cell's worth for each of TENSOR_ROWS lines.
CELL_SCALES, CHUNK_COLUMNS = 4, 4
CHUNK_SCALES = TENSOR_ROWS * CELL_SCALES


@dataclass(frozen=True, repr=False)
class TensorAtom:
    """`a @ b`, added to an accumulator or replacing it. An operand of uint8 holds pairs of FP4."""

    name: str
    operand_dtype: DType
    # Of a block-scaled atom: the scales' type, and how many values along K share one.
    scale_dtype: DType | None = None
    scale_block: int = 0

    @property
    def is_fp4(self) -> bool:
        return self.operand_dtype is uint8

    @property
    def accumulator_dtype(self) -> DType:
        return float32 if self.operand_dtype.is_float or self.is_fp4 else int32

    @property
    def transposes(self) -> bool:
        """Whether an operand may be contiguous along M or N, and not only along K."""
        return not self.is_fp4

    @property
    def scales_per_step(self) -> int:
        """How many scales of each line one instruction takes."""
        return self.scale_block and (K_BYTES << self.is_fp4) // self.scale_block

    def __repr__(self) -> str:
        return self.name


class TensorProduct(NamedTuple):
    """The attribute of a `tensor_product`: a chain of `steps` instructions along K, `columns` wide."""

    atom: TensorAtom
    columns: int
    steps: int
    a: SharedMatrix
    b: SharedMatrix

    @property
    def scale_chunks(self) -> tuple[int, int]:
        """How many chunks of scales a and b have, for each `CELL_SCALES` along K."""
        return 1, -(-self.columns // TENSOR_ROWS)

    @property
    def scale_columns(self) -> int:
        """The columns of tensor memory that all its scales take."""
        return self.steps * self.atom.scales_per_step // CELL_SCALES * sum(self.scale_chunks) * CHUNK_COLUMNS
