"""Quantisation schemes, as data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from terrazzo.formats.dtypes import (
    DType,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e8m0fnu,
    float32,
    int4,
    int8,
    uint8,
)


@dataclass(frozen=True, eq=False)
class Scheme:
    """A quantisation scheme: each `block` of `element` codes shares one scale. It equals its own name.

    A size of None spans the whole axis. `extra` names a third tensor that the scheme may have: an offset
    that is added to each value of a block, or a scale of the whole matrix.
    """

    name: str
    element: DType
    block: tuple[int | None, int | None]
    scale: DType
    extra: Literal["offset", "tensor_scale"] | None = None

    @property
    def codes_per_byte(self) -> int:
        """How many codes a byte holds. Where there are two, the first is in the low nibble."""
        return 8 // self.element.bits

    @property
    def storage(self) -> DType:
        """The dtype of the tensor that holds the codes."""
        return self.element if self.codes_per_byte == 1 else uint8

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the tensor that holds the codes for values of `shape`."""
        return (*shape[:-1], shape[-1] // self.codes_per_byte)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales for values of `shape`. Blocks at the edges are just shorter."""
        axes = zip(shape[-2:], self.block, strict=True)
        return (*shape[:-2], *(1 if block is None else -(-size // block) for size, block in axes))

    def extra_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.scale_shape(shape) if self.extra == "offset" else (*shape[:-2], 1, 1)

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
        Scheme("fp8-row", float8_e4m3fn, (1, None), float32),
        Scheme("fp8-tensor", float8_e4m3fn, (None, None), float32),
        Scheme("int8-row", int8, (1, None), float32),
        Scheme("int4-group128", int4, (1, 128), float32, "offset"),
        Scheme("int4-group32", int4, (1, 32), float32, "offset"),
        Scheme("mxfp8", float8_e4m3fn, (1, 32), float8_e8m0fnu),
        Scheme("mxfp4", float4_e2m1fn, (1, 32), float8_e8m0fnu),
        Scheme("nvfp4", float4_e2m1fn, (1, 16), float8_e4m3fn, "tensor_scale"),
    )
}
"""The quantisation schemes that `tz.quantize` offers, by name."""

# A GEMM sums 128 products at a time, so a group is that wide or divides it.
GROUP_WIDTHS = (128, 64, 32, 16)
# FP8 checkpoints may have blocks of any width. These groups are slow, and their scales take much memory.
_NARROW_WIDTHS = (8, 4, 2, 1)

# The same codes in groups of other widths, as published checkpoints have them. Integers may have offsets.
REGROUPED = {
    name: replace(SCHEMES[base], name=name, block=(1, width), extra=None if codes == "fp8" else "offset")
    for codes, base in (("fp8", "fp8-group128"), ("int8", "int8-row"), ("int4", "int4-group128"))
    for width in GROUP_WIDTHS + _NARROW_WIDTHS * (codes == "fp8")
    if (name := f"{codes}-group{width}") not in SCHEMES
}


def get_scheme(scheme: str | Scheme) -> Scheme:
    """The scheme of this name."""
    if not isinstance(scheme, str | Scheme):
        raise TypeError(f"scheme is {scheme!r}; it should be one of {', '.join(SCHEMES)}")
    known = SCHEMES if scheme in SCHEMES else REGROUPED
    if scheme not in known:
        raise ValueError(f"scheme is {scheme!r}; it should be one of {', '.join(SCHEMES)}")
    return known[str(scheme)]
