"""Codes, their scales, and the scheme that relates them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import float32
from terrazzo.ops.arguments import check_float, matrices_shape, shape_in
from terrazzo.ops.packing import copy_codes, empty_packed
from terrazzo.ops.quantization.kernels import convert_blocks
from terrazzo.runtime.tensors import Signature, adopt, like


class Held:
    """A tensor that is read once. Only its address can still change, as it does in `share_memory_()`."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.given = tensor
        adopted, self.library = adopt(tensor, name)
        self.signature, slots = self.library.read(adopted, name)
        self.tensor = self.library.alias(adopted)
        self.geometry = slots[1:]
        self.address = self.library.address_getter(self.tensor)

    def read(self) -> tuple[Signature, tuple[int, ...]]:
        return self.signature, (self.address(), *self.geometry)


@dataclass(frozen=True, eq=False)
class Form:
    """All that compiled code depends on in an operand. There is one object for each, which hashes quickly."""

    data: Signature
    scale: Signature | None = None
    scheme: Scheme | None = None
    is_free_of_nan: bool = False


form_of = cache(Form)


class QuantizedTensor:
    """`data` holds the codes, and `scale` one multiplier for each block of the last two axes. No copy is made."""

    def __init__(self, data: Any, scale: Any, scheme: str | Scheme) -> None:
        self._scheme = get_scheme(scheme)
        self._codes, self._scales = Held(data, "data"), Held(scale, "scale")
        self._shape = matrices_shape(self._codes.read(), "data")
        dtype, element = self._codes.signature.dtype, self._scheme.element
        if dtype is not element:
            raise TypeError(f"the dtype of data is {dtype}; for {scheme} it should be {element}")
        check_float(self._scales.signature.dtype, "the dtype of scale")
        given, wanted = shape_in(self._scales.read()), self._scheme.scale_shape(self._shape)
        if given != wanted:
            raise ValueError(
                f"scale has shape {given}; for {scheme} data of shape {self._shape} it should be {wanted}"
            )
        self._is_packed = False
        self._form = form_of(self._codes.signature, self._scales.signature, self._scheme)

    @property
    def data(self) -> Any:
        """The codes, in their ordinary order. A packed tensor gives a new copy each time."""
        if not self._is_packed:
            return self._codes.given
        codes, _ = self._scales.library.empty(self._shape, self._scheme.element)
        copy_codes(self._codes.tensor, codes)
        return like(self._scales.given, codes)

    @property
    def scale(self) -> Any:
        return self._scales.given

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def is_packed(self) -> bool:
        return self._is_packed

    @property
    def nbytes(self) -> int:
        """Of the codes and the scales."""
        parts = (self._codes, self._scales)
        return sum(prod(shape_in(each.read())) * each.signature.dtype.itemsize for each in parts)

    def dequantize(self) -> Any:
        """The values, in a new float32 tensor."""
        out, _ = self._kind.library.empty(self._shape, float32)
        convert_blocks(out, self._codes.tensor, self._scales.tensor, self._scheme, False)
        return like(self._kind.given, out)

    def packed(self) -> QuantizedTensor:
        """A lossless copy, laid out for this machine, that multiplies faster. It exists only in memory."""
        if self._is_packed:
            return self
        codes = empty_packed(self._shape, self._scheme.element)
        has_nan = copy_codes(self._codes.tensor, codes)
        scales = like(self._scales.given, self._scales.library.copy(self._scales.tensor))
        result = QuantizedTensor(codes, scales, self._scheme)
        result._is_packed = True
        result._form = form_of(result._form.data, result._form.scale, self._scheme, not has_nan)
        return result

    @property
    def _kind(self) -> Held:
        """The part whose library results come from."""
        return self._scales if self._is_packed else self._codes

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.data, self.scale, self._scheme.name, self._is_packed)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._scheme}, shape={self._shape}{', packed' if self._is_packed else ''})"


def _restore(data: Any, scale: Any, scheme: str, is_packed: bool) -> QuantizedTensor:
    tensor = QuantizedTensor(data, scale, scheme)
    return tensor.packed() if is_packed else tensor
