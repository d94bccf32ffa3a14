"""The types of IR values."""

from dataclasses import dataclass, replace
from math import prod

from terrazzo.formats.dtypes import DType, bool_, int64
from terrazzo.layout import Layout


@dataclass(frozen=True)
class Type:
    """A scalar, a vector in one thread's registers, a tile spread over a workgroup, or a pointer."""

    dtype: DType
    shape: tuple[int, ...] = ()
    is_tile: bool = False
    # Of a tile: (thread, value) -> offset in the row-major tile. None until named or assigned.
    layout: Layout | None = None
    # Of a pointer: "global", "shared" or "private".
    space: str | None = None

    @property
    def is_pointer(self) -> bool:
        return self.space is not None

    @property
    def is_scalar(self) -> bool:
        return not self.shape and self.space is None

    @property
    def is_vector(self) -> bool:
        return bool(self.shape) and not self.is_tile

    @property
    def size(self) -> int:
        return prod(self.shape)

    def with_dtype(self, dtype: DType) -> "Type":
        return self if dtype is self.dtype else Type(dtype, self.shape, self.is_tile, self.layout, self.space)

    def with_layout(self, layout: Layout | None) -> "Type":
        return replace(self, layout=layout)

    def __str__(self) -> str:
        if self.space:
            return f"{self.space}<{self.dtype}>"
        if not self.shape:
            return str(self.dtype)
        layout = f", {self.layout}" if self.layout is not None else ""
        kind = "tile" if self.is_tile else "vector"
        return f"{kind}<{'x'.join(map(str, self.shape))} {self.dtype}{layout}>"


def vector_type(dtype: DType, lanes: int) -> Type:
    return Type(dtype, (lanes,))


def tile_type(dtype: DType, shape: tuple[int, ...], layout: Layout | None = None) -> Type:
    return Type(dtype, shape, True, layout) if shape else Type(dtype)


def pointer_type(dtype: DType, space: str = "global") -> Type:
    return Type(dtype, space=space)


BOOL = Type(bool_)
INDEX = Type(int64)
