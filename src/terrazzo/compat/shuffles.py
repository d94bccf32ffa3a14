"""The orders in which GPU libraries store weights and scales. Each is a transposition of a matrix's parts."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Shuffle(NamedTuple):
    """Rows split into `(-1, *rows)`, and their bytes into `(-1, *columns)`. `order` permutes those axes."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    order: tuple[int, ...]

    def _parts(self, codes: Tensor, name: str) -> list[int]:
        """The shape into which the matrices' bytes are split."""
        height, width = prod(self.rows), prod(self.columns)
        if codes.ndim < 2 or codes.shape[-2] % height or codes.shape[-1] * codes.itemsize % width:
            raise ValueError(
                f"{name} has shape {tuple(codes.shape)}; shuffled, its rows should be a multiple of "
                f"{height} in number, and of {width} bytes in length"
            )
        down, across = prod(codes.shape[:-1]) // height, codes.shape[-1] * codes.itemsize // width
        return [down, *self.rows, across, *self.columns]

    def apply(self, plain: Tensor, name: str) -> Tensor:
        return _permuted(plain, self._parts(plain, name), list(self.order))

    def undo(self, shuffled: Tensor, name: str) -> Tensor:
        parts, axes = self._parts(shuffled, name), range(len(self.order))
        return _permuted(shuffled, [parts[axis] for axis in self.order], [self.order.index(n) for n in axes])

    def padded_shape(self, rows: int, columns: int, row_multiple: int = 1) -> tuple[int, int]:
        height, width = max(row_multiple, prod(self.rows)), prod(self.columns)
        return rows + -rows % height, columns + -columns % width


def as_bytes(tensor: Tensor) -> Tensor:
    """View a tensor as contiguous bytes, since torch cannot copy or pad every narrow dtype."""
    return tensor.detach().contiguous().view(torch.uint8)


def _permuted(tensor: Tensor, parts: list[int], order: list[int]) -> Tensor:
    moved = as_bytes(tensor).view(parts).permute(order).clone(memory_format=torch.contiguous_format)
    return moved.view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize).view(tensor.dtype)


def padded(tensor: Tensor, rows: int, columns: int, byte: int = 0) -> Tensor:
    margins = 0, (columns - tensor.shape[-1]) * tensor.itemsize, 0, rows - tensor.shape[-2]
    return pad(as_bytes(tensor), margins, value=byte).view(tensor.dtype)


def weight_shuffle(rows: int = 16, row_bytes: int = 16) -> Shuffle:
    return Shuffle((rows,), (row_bytes,), (0, 2, 1, 3))


def gate_up_shuffle(rows: int, row_bytes: int) -> Shuffle:
    """The shuffle that interleaves an expert's gate rows and up rows, 16 of each in turn."""
    if rows % 32:
        raise ValueError(f"an expert has {rows} rows; interleaved, it should have a multiple of 32")
    return Shuffle((2, rows // 32, 16), (row_bytes,), (0, 2, 1, 3, 4, 5))


WEIGHTS = weight_shuffle()
# The swizzles of one-byte block scales.
GFX950_SCALES = Shuffle((2, 16), (2, 4), (0, 3, 5, 2, 4, 1))
NVIDIA_SCALES = Shuffle((4, 32), (4,), (0, 3, 2, 1, 4))
