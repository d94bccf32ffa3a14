"""The operands and the epilogue of `out = x @ w.T + bias`, as traced code sees them.

`x` is the A operand, [M, K], and `w` is the B operand, [N, K]. `m`, `n` and `k` index those axes.
"""

from typing import Any, NamedTuple, Protocol, TypeAlias

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.formats.schemes import GROUP_WIDTHS
from terrazzo.ops.packing import (
    CACHE_LINE,
    PADDING,
    SQUARE,
    Packing,
    packed_cell,
    panel_rows,
    transposed_cell,
)

# Mainloops sum this many products, then promote the sum with its scales. A scheme's blocks divide BLOCK_K or
# span K. Short sums keep rounding errors small, and let integers fit 32 bits.
BLOCK_K = 128

# A tensor or None. Other compile-time facts say which, in ways that mypy cannot follow.
OptionalTensor: TypeAlias = tz.Tensor | Any
# A scale factor: a constant, a scalar that several rows share, or a vector or tile with one for each.
Scale: TypeAlias = float | tz.Value
# What selects an element, a vector or a tile along one axis.
Indexer: TypeAlias = tz.Index | tz.Lanes | tz.Span


@tz.function
def require_shape(name: str, tensor: tz.Tensor | None, wanted: tuple[tz.Index, ...]) -> None:
    if tensor is not None:
        tz.require(tensor.shape == wanted, f"{name} has shape {tensor.shape}; it should be {wanted}")


class Matrix(NamedTuple):
    """A GEMM operand of [rows, K] values: plain floats, or quantised codes with block scales.

    `packing` describes pre-packed data. `extra` holds the offsets or the tensor scale, if the scheme has
    them. The tensors may have a leading batch axis, which `member` indexes.
    """

    data: tz.Tensor
    scale: OptionalTensor
    scheme: Scheme | None
    packing: Packing | None
    rows: tz.Index
    K: tz.Index
    extra: OptionalTensor = None

    @tz.function
    def element(self) -> tz.DType:
        """The format of one code, which may be half of an element of `data`."""
        return self.scheme.element if self.scheme and self.codes_per_element() > 1 else self.data.dtype

    @tz.function
    def codes_per_element(self) -> int:
        return 1 if self.scheme is None else self.scheme.codes_per_byte

    @tz.function
    def scale_block(self) -> tuple[int | None, int | None]:
        """The rows and the columns that share a scale. None stands for a whole axis."""
        return (None, None) if self.scheme is None else self.scheme.block

    @tz.function
    def group_size(self) -> int:
        """How many consecutive values of a K block share a scale."""
        return self.scale_block()[1] or BLOCK_K

    @tz.function
    def has_fine_scales(self) -> bool:
        """Whether scales change within a K block, so that they apply to the values and not to their sum."""
        return self.group_size() < BLOCK_K

    @tz.function
    def has_narrow_groups(self) -> bool:
        """Whether scales change within the shortest K step of an MMA, or of the CPU's inner loops."""
        return self.group_size() < GROUP_WIDTHS[-1]

    @tz.function
    def has_offset(self) -> bool:
        return self.scheme is not None and self.scheme.extra == "offset" and self.extra is not None

    @tz.function
    def offset_group(self) -> int:
        """How many consecutive values share an offset, or 0 if there are no offsets."""
        return self.group_size() if self.has_offset() else 0

    @tz.function
    def has_tensor_scale(self) -> bool:
        return self.extra is not None and not self.has_offset()

    @tz.function
    def _has_packed_scales(self) -> bool:
        return self.packing is not None and self.packing.has_banded_scales

    @tz.function
    def is_requantized(self) -> bool:
        return self.packing is not None and self.packing.is_requantized

    @tz.function
    def cell_layout(self) -> tz.Layout:
        """The map from (row, k) to a lane of a cell, if the matrix is packed for a CPU."""
        return transposed_cell(self.data.dtype) if self.is_requantized() else packed_cell(self.data.dtype)

    @tz.function
    def is_rowwise_int8(self) -> bool:
        """Whether the codes are int8, with one scale for all of a row."""
        return self.element() is tz.int8 and self.scale_block()[1] is None

    @tz.function
    def is_column_major(self) -> bool:
        """Whether the matrix holds floats whose row stride is known at compile time to be 1."""
        stride = self.data.layout.stride[-2]
        return self.scheme is None and tz.Layout(2, stride).is_static and stride == 1

    @tz.function
    def may_be_column_major(self) -> bool:
        """Whether the matrix holds floats whose K stride is not known to be 1, as in `linear(x, w.T)`."""
        return self.scheme is None and not tz.Layout(2, self.data.layout.stride[-1]).is_static

    @tz.function
    def as_column_major(self) -> "Matrix":
        """The matrix with a compile-time row stride of 1, for a caller that has checked the stride."""
        strides = self.data.layout.stride
        layout = tz.Layout(self.data.shape, (*strides[:-2], 1, strides[-1]))
        return Matrix(tz.Tensor(self.data.pointer, layout), *self[1:])

    @tz.function
    def member(self, index: tz.Index) -> "Matrix":
        """One matrix of a batch."""
        scale, extra = [None if each is None else each[index] for each in (self.scale, self.extra)]
        return Matrix(self.data[index], scale, self.scheme, self.packing, self.rows, self.K, extra)

    @tz.function
    def _load_entry(self, table: tz.Tensor, row: tz.Index, group: tz.Index) -> tz.Scalar:
        height, width = self.scale_block()
        row, group = 0 if height is None else row // height, 0 if width is None else group
        if self._has_packed_scales():
            row, group = row // panel_rows(), group * panel_rows() + row % panel_rows()
        return table.unchecked()[row, group]

    @tz.function
    def load_group(self, table: tz.Tensor, first_row: tz.Index, count: int, group: tz.Index) -> Any:
        """Load one K group's scales or offsets for `count` rows, as a float32 vector or a shared scalar.

        `first_row` is inside the matrix, and a multiple of `count`. Rows past the end clamp to the last.
        """
        if (self.scale_block()[0] or count) % count == 0:
            return self._load_entry(table, first_row, group).to(tz.float32)
        if self._has_packed_scales() and count == panel_rows():
            start = 0 if self.scale_block()[1] is None else group * count
            stored = table.unchecked()[first_row // count, tz.lanes(start, count)]
            if stored.dtype.is_power_of_two and self.packing is not None and not self.packing.has_nan:
                return tz.maximum(stored.bitcast(tz.uint8).to(tz.int32) << 23, 1 << 22).bitcast(tz.float32)
            return stored.to(tz.float32)
        entries = [self._load_entry(table, min(first_row + i, self.rows - 1), group) for i in range(count)]
        return tz.vector(entries).to(tz.float32)

    @tz.function
    def prefetch_scales(self, first_row: tz.Index, k_block: tz.Index) -> None:
        """Prefetch a packed panel's scales for one K block. Neither needs to exist."""
        if self._has_packed_scales() and self.scale_block()[1] is not None:
            count = BLOCK_K // self.group_size() * panel_rows()
            for offset in tz.unrolled(0, count, CACHE_LINE // self.scale.dtype.itemsize):
                tz.prefetch(self.scale, (first_row // panel_rows(), k_block * count + offset))

    @tz.function
    def block_scales(self, first_row: tz.Index, count: int, group: tz.Index) -> Scale:
        """Load the block scales of `count` rows, without the tensor scale, which loops over K hoist."""
        return 1.0 if self.scheme is None else self.load_group(self.scale, first_row, count, group)

    @tz.function
    def tensor_scales(self, first_row: tz.Index, count: int) -> Scale:
        """Load the tensor scale of `count` rows. A matrix fused from several stores one for each row."""
        if not self.has_tensor_scale():
            return 1.0
        column, last = self.extra.unchecked()[:, 0], self.extra.shape[0] - 1
        if count == 1:
            return column[min(first_row, last)].to(tz.float32)
        if last == 0:
            return tz.splat(column[0].to(tz.float32), count)
        return tz.vector([column[min(first_row + row, last)] for row in range(count)]).to(tz.float32)

    @tz.function
    def tensor_scale_tile(self, first_row: tz.Index, count: int) -> tz.Tile:
        """Load `tensor_scales` as a tile. The matrix must have a tensor scale."""
        rows = tz.minimum(tz.span(first_row, count), self.extra.shape[0] - 1)
        return self.extra.unchecked()[rows, 0].to(tz.float32)

    @tz.function
    def scales(self, first_row: tz.Index, count: int, group: tz.Index) -> Scale:
        """Load the whole scale of one K group of `count` rows: the block scale times the tensor scale."""
        return self.block_scales(first_row, count, group) * self.tensor_scales(first_row, count)

    @tz.function
    def promotion_scales(self, first_row: tz.Index, count: int, k_block: tz.Index) -> Scale:
        """Load the scales that apply to a K block's dot products. Fine scales go into the values instead."""
        if self.has_fine_scales():
            return self.tensor_scales(first_row, count)
        return self.scales(first_row, count, k_block)

    @tz.function
    def checked(self, name: str, *batch: tz.Index) -> "Matrix":
        """Require the shapes that `rows` and `K` imply, after any `batch` sizes, and return the matrix."""
        values: tuple[Any, ...] = (*batch, self.rows, self.K)
        rows, columns, lanes = self.rows, self.K // self.codes_per_element(), panel_rows()
        if self.packing is not None and tz.target().is_gpu:
            rows, columns = tz.cdiv(rows, SQUARE), tz.cdiv(columns, SQUARE) * SQUARE**2
        elif self.packing is not None:
            rows, columns = tz.cdiv(rows, lanes), tz.cdiv(columns, PADDING) * PADDING * lanes
        if self.scheme is not None:
            scales: tuple[tz.Index, ...] = self.scheme.scale_shape(values)
            scales = (*batch, rows, scales[-1] * lanes) if self._has_packed_scales() else scales
            require_shape(f"the scale of {name}", self.scale, scales)
            extras = scales if self.has_offset() else self.scheme.extra_shape(values)
            if self.has_tensor_scale() and self.extra.shape[-2] > 1:
                extras = (*batch, self.rows, 1)
            require_shape(f"the {self.scheme.extra} of {name}", self.extra, extras)
        if self.codes_per_element() > 1:
            tz.require(self.K % 2 == 0, f"K is {self.K}; for the 4-bit {name} it should be even")
        require_shape(name, self.data, (*batch, rows, columns))
        return self


class AnyEpilogue(Protocol):
    """Where a GEMM's float32 results go."""

    def store(self, m: Indexer, n: Indexer, values: tz.Value) -> None: ...


class Epilogue(NamedTuple):
    """The default epilogue: add the bias, round, and store the elements that lie inside `out`."""

    out: tz.Tensor
    bias: tz.Tensor | None

    @tz.function
    def add_bias(self, values: tz.Value, n: Indexer) -> Any:
        return values if self.bias is None else values + self.bias[n]

    @tz.function
    def store(self, m: Indexer, n: Indexer, values: tz.Value) -> None:
        self.out[m, n] = self.add_bias(values, n)

    @tz.function
    def member(self, index: tz.Index) -> "Epilogue":
        """The epilogue of one GEMM of a batch or group. Tensors without a batch axis are shared."""
        out = self.out[index] if self.out.ndim == 3 else self.out
        return Epilogue(out, self.bias if self.bias is None or self.bias.ndim == 1 else self.bias[index])
