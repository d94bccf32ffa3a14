"""Warpgroup atoms: asynchronous matrix products by several waves, with operands in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from terrazzo.lang.hardware.atoms import CHUNK_BYTES, MatrixAtom
from terrazzo.layout import Swizzle

# A matrix unit reads shared memory in groups of this many rows, each at most this wide.
GROUP_ROWS, MAX_ROW_BYTES = 8, 128
SWIZZLE_ALIGNMENT = GROUP_ROWS * MAX_ROW_BYTES
# One instruction spans at most this many rows of a or columns of b, and this many bytes of K.
MAX_LINES, K_BYTES = 256, 32


@dataclass(frozen=True, repr=False)
class WarpgroupAtom:
    """`a @ b + c` by `waves` waves, which run on while the matrix unit works. Only `tz.dot` uses one.

    Each wave holds its rows of c, and of a unless that is in shared memory, as for `wave_atom`. The result
    is any number of those atoms wide, up to `MAX_LINES` columns. b is always in shared memory.
    """

    name: str
    wave_atom: MatrixAtom
    waves: int
    # Whether an operand in shared memory may be contiguous along M or N, and not only along K.
    transposes: bool
    # If the unit sums with fewer bits than float32: the longest K to leave to it before adding in float32.
    promotes_every: int | None = None

    @property
    def threads(self) -> int:
        return self.waves * self.wave_atom.threads

    @property
    def rows(self) -> int:
        return self.waves * self.wave_atom.shape[0]

    def __repr__(self) -> str:
        return self.name


def row_swizzle(width: int, itemsize: int = 1) -> Swizzle:
    """The swizzle, of offsets in elements, that matrix units and TMA give rows of `width` bytes."""
    return Swizzle(
        max(width // CHUNK_BYTES, 1).bit_length() - 1, (CHUNK_BYTES // itemsize).bit_length() - 1, 3
    )


def _doubles(places: Sequence[int], first: int) -> bool:
    return all(2 * low == high for low, high in pairwise([first / 2, *places]))


class SharedMatrix(NamedTuple):
    """An operand in shared memory: `first`, and what each bit of its line and of its k adds, in bytes.

    A line is a row of a or a column of b. The address then goes through `row_swizzle(width)`.
    In memory, a *row* is `width` contiguous bytes. Longer ones continue in the next *panel*.
    """

    itemsize: int
    width: int
    lines: tuple[int, ...]
    ks: tuple[int, ...]
    first: int = 0

    @property
    def is_k_major(self) -> bool:
        return self.ks[0] == self.itemsize

    def offset(self, line: int, k: int) -> int:
        pairs = (line, self.lines), (k, self.ks)
        return sum(place for index, places in pairs for n, place in enumerate(places) if index >> n & 1)

    def starts(self, steps: int) -> list[int]:
        """The byte offset at which each instruction of a chain along K finds its part."""
        return [self.first + self.offset(0, step * K_BYTES // self.itemsize) for step in range(steps)]

    def _places(self) -> list[Sequence[int]]:
        """Split one instruction's bits: those within a row, of panels, of a group's rows, and of groups."""
        lines, ks, in_row, in_group = (
            count.bit_length() - 1
            for count in (MAX_LINES, K_BYTES // self.itemsize, self.width // self.itemsize, GROUP_ROWS)
        )
        across, down = (self.ks[:ks], self.lines[:lines])[:: 1 if self.is_k_major else -1]
        return [across[:in_row], across[in_row:], down[:in_group], down[in_group:]]

    @property
    def strides(self) -> tuple[int, int]:
        """The bytes from one panel to the next, and from one group of rows to the next; 0 if it has one."""
        _, panels, _, groups = self._places()
        return sum(panels[:1]), sum(groups[:1])

    @property
    def is_canonical(self) -> bool:
        """Whether a matrix unit can read this: each instruction starts in the first row of a group."""
        places, period = (*self.lines, *self.ks), GROUP_ROWS * self.width
        _, _, rows, _ = parts = self._places()
        firsts = self.itemsize, self.strides[0], self.width, self.strides[1]
        last_column = sum(place % period for place in (self.first, *places)) - sum(rows)
        return all(map(_doubles, parts, firsts)) and last_column < self.width and not self.first % CHUNK_BYTES


class Product(NamedTuple):
    """The attribute of a `start_product`: a chain of `steps` instructions along K, `columns` wide."""

    atom: WarpgroupAtom
    columns: int
    steps: int
    a: SharedMatrix | None  # None if it is in registers
    b: SharedMatrix
    accumulates: bool
    # Whether the last operand gives the result its registers. It does if the product accumulates.
    is_tied: bool
