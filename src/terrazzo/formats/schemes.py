"""Quantisation schemes, as data."""

from collections.abc import Sequence
from dataclasses import dataclass

from terrazzo.formats.dtypes import DType, float8_e4m3fn, float32


@dataclass(frozen=True, eq=False)
class Scheme:
    """Each `block` (rows, columns) of `element` codes shares one multiplier. Equal to its own name."""

    name: str
    element: DType
    block: tuple[int, int]
    scale: DType

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales for data of `shape`. Blocks at the edges are just shorter."""
        *leading, rows, columns = shape
        return (*leading, -(-rows // self.block[0]), -(-columns // self.block[1]))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Scheme):
            return vars(self) == vars(other)
        return isinstance(other, str) and other == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8-block128", float8_e4m3fn, (128, 128), float32),
        Scheme("fp8-group128", float8_e4m3fn, (1, 128), float32),
    )
}


def get_scheme(scheme: str | Scheme) -> Scheme:
    """The scheme of this name."""
    if not isinstance(scheme, str | Scheme):
        raise TypeError(f"scheme is {scheme!r}; it should be one of {', '.join(SCHEMES)}")
    if scheme not in SCHEMES:
        raise ValueError(f"scheme is {scheme!r}; it should be one of {', '.join(SCHEMES)}")
    return SCHEMES[str(scheme)]
