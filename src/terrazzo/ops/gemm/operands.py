"""The operands of a GEMM, as its kernels see them."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.formats.schemes import GROUP_WIDTHS
from terrazzo.ops.packing import PADDING, Packing, band_rows
from terrazzo.ops.shuffling import SQUARE

# Products are summed at most this many at a time, and each such sum is scaled once. A scheme's blocks are
# this wide, or divide it, or span K. Short sums keep rounding errors small, and let integers fit 32 bits.
DEPTH = 128


@tz.function
def require_shape(name: str, tensor: Any, wanted: tuple[Any, ...]) -> None:
    if tensor is not None:
        tz.require(tensor.shape == wanted, f"{name} has shape {tensor.shape}; it should be {wanted}")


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
        return (
            self.scheme.element
            if self.scheme is not None and self.codes_per_element() > 1
            else self.data.dtype
        )

    @tz.function
    def codes_per_element(self) -> int:
        return 1 if self.scheme is None else self.scheme.codes_per_byte

    @tz.function
    def group(self) -> int:
        """How many consecutive values of one DEPTH share a scale."""
        return self._block()[1] or DEPTH

    @tz.function
    def has_narrow_groups(self) -> bool:
        """Whether scales change within the shortest run of K that inner loops take."""
        return self.group() < GROUP_WIDTHS[-1]

    @tz.function
    def has_offset(self) -> bool:
        return self.scheme is not None and self.scheme.extra == "offset" and self.extra is not None

    @tz.function
    def is_column_major(self) -> bool:
        """Whether it is known to be the transpose of a float matrix with unit stride."""
        stride = self.data.layout.stride[-2]
        return self.scheme is None and tz.Layout(2, stride).is_static and stride == 1

    @tz.function
    def may_be_column_major(self) -> bool:
        """Whether it holds floats whose stride along K is not known to be 1, as in `linear(x, matrix.T)`."""
        return self.scheme is None and not tz.Layout(2, self.data.layout.stride[-1]).is_static

    @tz.function
    def as_column_major(self) -> "Matrix":
        """The same matrix, for code that has found its stride along N to be 1."""
        strides = self.data.layout.stride
        layout = tz.Layout(self.data.shape, (*strides[:-2], 1, strides[-1]))
        return Matrix(tz.Tensor(self.data.pointer, layout), *self[1:])

    @tz.function
    def is_int8_throughout(self) -> bool:
        """Whether a row is integers under one scale."""
        return self.element() is tz.int8 and self._block()[1] is None

    @tz.function
    def member(self, index: Any) -> "Matrix":
        """One matrix of a stack."""
        scale, extra = [None if each is None else each[index] for each in (self.scale, self.extra)]
        return Matrix(self.data[index], scale, self.scheme, self.packing, self.rows, self.depth, extra)

    @tz.function
    def _block(self) -> tuple[int | None, int | None]:
        return (None, None) if self.scheme is None else self.scheme.block

    @tz.function
    def _is_banded(self) -> bool:
        return self.packing is not None and self.packing.has_banded_scales

    @tz.function
    def _of_row(self, tensor: tz.Tensor, row: Any, group: Any) -> Any:
        height, width = self._block()
        row, group = 0 if height is None else row // height, 0 if width is None else group
        if self._is_banded():
            row, group = row // band_rows(), group * band_rows() + row % band_rows()
        return tensor.unchecked()[row, group]

    @tz.function
    def of_rows(self, tensor: tz.Tensor, first_row: Any, count: int, group: Any) -> Any:
        """From the scales or the offsets, as stored: a vector, or a scalar that the rows share.

        `first_row` exists, and is a multiple of `count`.
        """
        if (self._block()[0] or count) % count == 0:
            return self._of_row(tensor, first_row, group)
        if self._is_banded() and count == band_rows():
            start = 0 if self._block()[1] is None else group * count
            return tensor.unchecked()[first_row // count, tz.lanes(start, count)]
        return tz.vector(
            [self._of_row(tensor, min(first_row + row, self.rows - 1), group) for row in range(count)]
        )

    @tz.function
    def has_tensor_scale(self) -> bool:
        return self.extra is not None and not self.has_offset()

    @tz.function
    def tensor_scales(self, first_row: Any, count: int) -> Any:
        """The tensor scale of `count` rows: a vector, or a scalar. Fused matrices store one for each row."""
        if not self.has_tensor_scale():
            return 1.0
        column, last = self.extra.unchecked()[:, 0], self.extra.shape[0] - 1
        if count == 1:
            return column[min(first_row, last)].to(tz.float32)
        if last == 0:
            return tz.splat(column[0].to(tz.float32), count)
        return tz.vector([column[min(first_row + row, last)] for row in range(count)]).to(tz.float32)

    @tz.function
    def tensor_scale_tile(self, first_row: Any, count: int) -> Any:
        """`tensor_scales` as a tile, for a matrix that has them."""
        rows = tz.minimum(tz.span(first_row, count), self.extra.shape[0] - 1)
        return self.extra.unchecked()[rows, 0].to(tz.float32)

    @tz.function
    def scale_of(self, row: Any, group: Any) -> Any:
        """For the values from K = `group * self.group()` in a row, which exist. The tensor scale is in it."""
        return self.scales_of(row, 1, group)

    @tz.function
    def scales_along(self, row: Any, first: Any, count: int) -> Any:
        """For `count` values of a row from a multiple of `count`: a vector, or a scalar that they share."""
        starts = [min(first + k, self.depth - 1) for k in range(0, count, self.group())]
        scales = [self.scale_of(row, start // self.group()) for start in starts]
        return scales[0] if len(scales) == 1 else tz.vector([scales[k // self.group()] for k in range(count)])

    @tz.function
    def offset_of(self, row: Any, group: Any) -> Any:
        return self._of_row(self.extra, row, group).to(tz.float32)

    @tz.function
    def scales_of(self, first_row: Any, count: int, group: Any) -> Any:
        """For `count` rows from a multiple of `count` that exists: a vector, or a scalar that they share."""
        return self.block_scales(first_row, count, group) * self.tensor_scales(first_row, count)

    @tz.function
    def block_scales(self, first_row: Any, count: int, group: Any) -> Any:
        """`scales_of` without the tensor scale, which a loop over K loads only once."""
        return (
            1.0 if self.scheme is None else self.of_rows(self.scale, first_row, count, group).to(tz.float32)
        )

    @tz.function
    def from_corner(self, row: Any, block: Any) -> "Matrix":
        """For prefetching: its data starts at this band's first row and this DEPTH, which need not exist."""
        rows = 1 if self.packing is None else band_rows()
        data = self.data.unchecked()[row // rows :, block * (DEPTH // self.codes_per_element()) * rows :]
        return Matrix(data, None, self.scheme, self.packing, 0, 0)

    @tz.function
    def checked(self, name: str, *leading: Any) -> "Matrix":
        """Requires the shapes that `rows` and `depth` call for, after the `leading` sizes of a stack."""
        values, lanes = (*leading, self.rows, self.depth), band_rows()
        rows, columns = self.rows, self.depth // self.codes_per_element()
        if self.packing is not None and tz.target().wave_size > 1:
            rows, columns = tz.cdiv(rows, SQUARE), tz.cdiv(columns, SQUARE) * SQUARE**2
        elif self.packing is not None:
            rows, columns = tz.cdiv(rows, lanes), tz.cdiv(columns, PADDING) * PADDING * lanes
        if self.scheme is not None:
            scales = self.scheme.scale_shape(values)
            scales = (*leading, rows, scales[-1] * lanes) if self._is_banded() else scales
            require_shape(f"the scale of {name}", self.scale, scales)
            extras = scales if self.has_offset() else self.scheme.extra_shape(values)
            if self.has_tensor_scale() and self.extra.shape[-2] > 1:
                extras = (*leading, self.rows, 1)
            require_shape(f"the {self.scheme.extra} of {name}", self.extra, extras)
        if self.codes_per_element() > 1:
            tz.require(self.depth % 2 == 0, f"K is {self.depth}; for the 4-bit {name} it should be even")
        require_shape(name, self.data, (*leading, rows, columns))
        return self


class Output(NamedTuple):
    data: tz.Tensor
    bias: Any

    @tz.function
    def store(self, token: Any, rows: Any, values: Any) -> None:
        """Adds the bias and rounds. Lanes past the last row are dropped."""
        self.data[token, rows] = values if self.bias is None else values + self.bias[rows]
