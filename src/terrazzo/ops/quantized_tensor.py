"""Codes, their scales, and the scheme that relates them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import float32
from terrazzo.ops.arguments import check_float, matrices_shape, shape_in
from terrazzo.ops.packing import Packing, pack, unpack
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
    packing: Packing | None = None


form_of = cache(Form)


class QuantizedTensor:
    """`data` holds the codes, and `scale` one multiplier for each block of the last two axes. No copy is made."""

    def __init__(self, data: Any, scale: Any, scheme: str | Scheme) -> None:
        scheme, codes, scales = get_scheme(scheme), Held(data, "data"), Held(scale, "scale")
        shape, dtype = matrices_shape(codes.read(), "data"), codes.signature.dtype
        if dtype is not scheme.element:
            raise TypeError(f"the dtype of data is {dtype}; for {scheme} it should be {scheme.element}")
        check_float(scales.signature.dtype, "the dtype of scale")
        given, wanted = shape_in(scales.read()), scheme.scale_shape(shape)
        if given != wanted:
            raise ValueError(
                f"scale has shape {given}; for {scheme} data of shape {shape} it should be {wanted}"
            )
        self._hold(codes, scales, scheme, shape, None)

    def _hold(
        self, codes: Held, scales: Held, scheme: Scheme, shape: tuple[int, ...], packing: Packing | None
    ) -> None:
        self._codes, self._scales, self._scheme, self._shape = codes, scales, scheme, shape
        self._form = form_of(codes.signature, scales.signature, scheme, packing)
        # The part whose kind of tensor results take. Packed codes are always NumPy's.
        self._origin = codes if packing is None else scales

    @property
    def data(self) -> Any:
        """The codes, in their ordinary order. A packed tensor gives a new copy each time."""
        if self._form.packing is None:
            return self._codes.given
        codes, _ = self._origin.library.empty(self._shape, self._scheme.element)
        unpack(self._codes.tensor, self._form.packing, codes)
        return like(self._origin.given, codes)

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
        return self._form.packing is not None

    @property
    def nbytes(self) -> int:
        """The memory that the codes and the scales take, padding included."""
        parts = (self._codes, self._scales)
        return sum(prod(shape_in(each.read())) * each.signature.dtype.itemsize for each in parts)

    def dequantize(self) -> Any:
        """The values, in a new float32 tensor."""
        out, _ = self._origin.library.empty(self._shape, float32)
        convert_blocks(out, self.data, self._scales.tensor, self._scheme, False)
        return like(self._origin.given, out)

    def packed(self) -> QuantizedTensor:
        """A lossless copy, laid out for this machine, that multiplies faster. It exists only in memory."""
        if self.is_packed:
            return self
        codes, packing = pack(self._codes.tensor, self._shape, self._scheme.element)
        scales = like(self._scales.given, self._scales.library.copy(self._scales.tensor))
        result = object.__new__(QuantizedTensor)
        result._hold(Held(codes, "data"), Held(scales, "scale"), self._scheme, self._shape, packing)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.data, self.scale, self._scheme.name, self.is_packed)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._scheme}, shape={self._shape}{', packed' if self.is_packed else ''})"


def _restore(data: Any, scale: Any, scheme: str, is_packed: bool) -> QuantizedTensor:
    tensor = QuantizedTensor(data, scale, scheme)
    return tensor.packed() if is_packed else tensor
