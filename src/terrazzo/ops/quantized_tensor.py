"""Codes, their scales, and the scheme that relates them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import astuple
from math import prod
from typing import Any

import numpy as np

from terrazzo.diagnostics import warn_once
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import DType, float8_e4m3fn, float8_e4m3fnuz, float8_e8m0fnu, float32, uint8
from terrazzo.host.dlpack import is_row_major
from terrazzo.host.places import common_place
from terrazzo.host.tensors import Signature, adopt, glances, libraries, like, numpy_dtype, tensors_in
from terrazzo.ops.arguments import FLOATS, Form, Operand, as_matrix, matrices_shape, shape_in
from terrazzo.ops.packing import SHUFFLED, Packing, is_packed_for, pack, pack_scales, unpack, unpack_scales
from terrazzo.ops.quantization.kernels import convert_blocks
from terrazzo.ops.shuffling import SQUARE, shuffled_shape
from terrazzo.ops.stacks import copy_matrices

# Weights that were converted for gfx942 are in that chip's own FP8.
_STAND_INS = {float8_e4m3fn: float8_e4m3fnuz}
_SPELLINGS = {float8_e8m0fnu: ("uint8",), uint8: ("int8", "float4_e2m1fn_x2")}


class Held:
    """A tensor that is read once. Only its address can still change, as it does in `share_memory_()`."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.given = tensor
        adopted, self.library = adopt(tensor, name)
        self.signature, slots = self.library.read(adopted, name)
        self.tensor = self.library.alias(adopted)
        self.geometry = slots[1:]
        self.address = self.library.address_getter(self.tensor)
        self.null_address = self.library.null_address(self.tensor)

    def shown(self) -> Any:
        """The tensor that was given, unless it has since been resized or pointed at other memory."""
        is_ours = type(self.given) not in libraries or self.library.read(self.given, "it") == self.read()
        return self.given if is_ours else self.library.alias(self.tensor)

    def read(self) -> tuple[Signature, tuple[int, ...]]:
        return self.signature, (self.address(), *self.geometry)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A new tensor of the same library, in the same place."""
        return self.library.empty(shape, dtype, self.signature.place)

    def copy(self) -> Any:
        if self.signature.place is None:
            return like(self.given, self.library.copy(self.tensor))
        result = self.empty(shape_in(self.read()), self.signature.dtype)
        copy_matrices(self.tensor, result)
        return like(self.given, result)


def _reinterpreted(tensor: Any, dtype: DType) -> Any:
    """Other libraries keep e8m0 scales as bytes, and pairs of 4-bit codes in several dtypes."""
    name = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if name not in _SPELLINGS.get(dtype, ()):
        return tensor
    torch: Any = sys.modules.get("torch")
    if torch is not None and torch.is_tensor(tensor):
        return tensor.view(getattr(torch, dtype.name))
    return tensor.view(numpy_dtype(dtype)) if isinstance(tensor, np.ndarray) else tensor


def _beside(scales: Any, codes: Any) -> Any:
    """Packed codes lie in NumPy's memory. Beside PyTorch's scales, this is PyTorch's view of them."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(codes, np.ndarray) or not torch.is_tensor(scales):
        return codes
    return torch.from_numpy(codes.view(np.uint8)).view(getattr(torch, codes.dtype.name))


def _check_part(part: Held, name: str, dtypes: Sequence[DType], wanted: tuple[int, ...], owner: str) -> None:
    if part.signature.dtype not in dtypes:
        choices = " or ".join([", ".join(map(str, dtypes[:-1])), str(dtypes[-1])]).removeprefix(" or ")
        raise TypeError(f"the dtype of {name} is {part.signature.dtype}; it should be {choices}")
    if shape_in(part.read()) != wanted:
        raise ValueError(f"{name} has shape {shape_in(part.read())}; for {owner} it should be {wanted}")


class QuantizedTensor:
    """`data` holds the codes, and `scale` a multiplier for each block of the last two axes. Not copied.

    4-bit codes lie two to a byte, the first in the low nibble. In int4-group128, `offset` is added to each
    value of a block. In nvfp4, `tensor_scale` multiplies each matrix, [..., 1, 1]; or each row, [..., N, 1],
    where matrices with scales of their own were fused.
    """

    # Whether it was quantised from a tensor that requires a gradient. Such activations are refused.
    _hides_gradient = False

    def __init__(
        self, data: Any, scale: Any, scheme: str | Scheme, *, offset: Any = None, tensor_scale: Any = None
    ) -> None:
        scheme = get_scheme(scheme)
        codes = Held(_reinterpreted(data, scheme.storage), "data")
        scales = Held(_reinterpreted(scale, scheme.scale), "scale")
        stored, dtype = matrices_shape(codes.read(), "data"), codes.signature.dtype
        if dtype not in (scheme.storage, _STAND_INS.get(scheme.storage)):
            raise TypeError(f"the dtype of data is {dtype}; for {scheme} it should be {scheme.storage}")
        shape, owner = (*stored[:-1], stored[-1] * scheme.codes_per_byte), f"{scheme} data of shape {stored}"
        scale_dtypes = (*FLOATS, float8_e8m0fnu) if scheme.scale is float32 else (scheme.scale,)
        _check_part(scales, "scale", scale_dtypes, scheme.scale_shape(shape), owner)
        extra, places = None, {"data": codes.signature.place, "scale": scales.signature.place}
        for name, given in (("offset", offset), ("tensor_scale", tensor_scale)):
            if given is not None:
                if name != scheme.extra:
                    raise ValueError(f"{name} is given, but {scheme} has none")
                extra = Held(given, name)
                is_by_row = name == "tensor_scale" and shape_in(extra.read())[-2:-1] > (1,)
                wanted = (*shape[:-1], 1) if is_by_row else scheme.extra_shape(shape)
                _check_part(extra, name, FLOATS, wanted, owner)
                places[name] = extra.signature.place
        common_place(places)
        self._hold(codes, scales, extra, scheme, shape, None)

    @classmethod
    def from_shuffled(cls, data: Any, scale: Any, scheme: str | Scheme) -> QuantizedTensor:
        """Wraps [..., N, K] codes that AITER's `shuffle_weight(w, (16, 16))` has permuted. Not copied."""
        result = cls(data, scale, scheme)
        codes, shape = result._codes, result.scheme.data_shape(result.shape)
        if shape[-2] % SQUARE or shape[-1] % SQUARE:
            raise ValueError(f"data has shape {shape}; shuffled, N and K should be multiples of {SQUARE}")
        strides = codes.geometry[len(shape) :]
        if not is_row_major(shape, strides):
            raise ValueError(f"data has strides {strides}; shuffled, it should be contiguous")
        bands = Held(codes.library.reshape(codes.tensor, shuffled_shape(shape), "data"), "data")
        result._hold(bands, result._scales, None, result.scheme, result.shape, SHUFFLED)
        return result

    def _hold(
        self,
        codes: Held,
        scales: Held,
        extra: Held | None,
        scheme: Scheme,
        shape: tuple[int, ...],
        packing: Packing | None,
    ) -> None:
        self._codes, self._scales, self._extra = codes, scales, extra
        self._scheme, self._shape, self._packing = scheme, shape, packing
        self._parts = [codes, scales] if extra is None else [codes, scales, extra]
        # The part whose kind of tensor results take. Packed codes may be of any.
        self._origin = codes if packing is None else scales
        parts = [(each.signature, each.geometry, type(each.given)) for each in self._parts]
        self._key = repr((parts, scheme.name, shape, packing))  # a string keeps its hash
        # What `integrations.torch` hands to PyTorch's dispatcher. Its compiler reads these attributes.
        data = codes.tensor if packing in (None, SHUFFLED) else _beside(scales.tensor, codes.tensor)
        self._stored = data, scales.tensor, extra.tensor if extra else None
        self._scheme_name = scheme.name
        self._layout = None if packing is None else repr((*shape[-2:], *astuple(packing)))

    @property
    def data(self) -> Any:
        """The codes, in their ordinary order. A packed tensor gives a new copy each time."""
        if self._packing is None:
            return self._codes.shown()
        codes = self._origin.empty(self._scheme.data_shape(self._shape), self._codes.signature.dtype)
        unpack(self._codes.tensor, self._packing, codes)
        return like(self._origin.given, codes)

    def _by_block(self, part: Held) -> Any:
        if self._packing is None or not self._packing.has_banded_scales:
            return part.shown()
        plain = part.empty(self._scheme.scale_shape(self._shape), part.signature.dtype)
        unpack_scales(part.tensor, plain)
        return like(part.given, plain)

    def _extra_shown(self) -> Any:
        return self.offset if self._scheme.extra == "offset" else self.tensor_scale

    @property
    def scale(self) -> Any:
        """Like `data`, that of a packed tensor may be a new copy."""
        return self._by_block(self._scales)

    @property
    def offset(self) -> Any:
        """None if there is none."""
        return self._by_block(self._extra) if self._extra and self._scheme.extra == "offset" else None

    @property
    def tensor_scale(self) -> Any:
        """None if there is none."""
        return self._extra.shown() if self._extra and self._scheme.extra == "tensor_scale" else None

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values."""
        return self._shape

    @property
    def is_packed(self) -> bool:
        return self._packing is not None

    @property
    def nbytes(self) -> int:
        """The memory that the codes and the scales take, padding included."""
        return sum(prod(shape_in(each.read())) * each.signature.dtype.itemsize for each in self._parts)

    def dequantize(self) -> Any:
        """The values, in a new float32 tensor."""
        out = self._origin.empty(self._shape, float32)
        convert_blocks(out, self.data, self.scale, self._scheme, False, self._extra_shown())
        return like(self._origin.given, out)

    def packed(self) -> QuantizedTensor:
        """A lossless copy, laid out for this target, that multiplies faster. It exists only in memory."""
        if self._packing is not None and is_packed_for(self._packing, self._codes.signature.place):
            return self
        plain = Held(self.data, "data") if self.is_packed else self._codes
        codes, packing = pack(plain.tensor, plain.library, plain.signature, shape_in(plain.read()))
        parts = []
        for name in ("scale", *([str(self._scheme.extra)] if self._extra else [])):
            part = Held(getattr(self, name), name)
            if packing != SHUFFLED and self._scheme.block[0] == 1 and name != "tensor_scale":
                banded, packing = pack_scales(part.tensor, part.library, packing)
                parts.append(Held(like(part.given, banded), name))
            else:
                parts.append(Held(part.copy(), name))
        scales, extra = parts[0], parts[1] if self._extra else None
        result = object.__new__(QuantizedTensor)
        result._hold(Held(codes, "data"), scales, extra, self._scheme, self._shape, packing)
        return result._hiding_gradient() if self._hides_gradient else result

    def _hiding_gradient(self) -> QuantizedTensor:
        self._hides_gradient, self._key = True, f"{self._key}, hides a gradient"
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        (data, dtype), (scale, scale_dtype) = _picklable(self.data), _picklable(self.scale)
        extra = self._extra_shown()
        return _restore, (data, dtype, scale, self._scheme.name, self.is_packed, scale_dtype, extra)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._scheme}, shape={self._shape}{', packed' if self.is_packed else ''})"


def _picklable(tensor: Any) -> tuple[Any, Any]:
    """torch cannot unpickle its own FP8 tensors, so they go as bytes, with their dtype beside them."""
    if hasattr(tensor, "untyped_storage") and tensor.itemsize == 1:
        return tensor.view(sys.modules["torch"].uint8), tensor.dtype
    return tensor, None


def _restore(
    data: Any,
    dtype: Any,
    scale: Any,
    scheme: str,
    is_packed: bool,
    scale_dtype: Any = None,
    extra: Any = None,
) -> QuantizedTensor:
    scale = scale if scale_dtype is None else scale.view(scale_dtype)
    named = {} if extra is None else {str(get_scheme(scheme).extra): extra}
    tensor = QuantizedTensor(data if dtype is None else data.view(dtype), scale, scheme, **named)
    return tensor.packed() if is_packed else tensor


def _glance(tensor: QuantizedTensor) -> tuple[object, tuple[int, ...]]:
    codes, scales = tensor._codes.address(), tensor._scales.address()
    has_memory = codes != tensor._codes.null_address and scales != tensor._scales.null_address
    if tensor._extra is None:
        return tensor._key if has_memory else object(), (codes, scales)
    extra = tensor._extra.address()
    return tensor._key if has_memory and extra != tensor._extra.null_address else object(), (
        codes,
        scales,
        extra,
    )


glances[QuantizedTensor] = _glance
tensors_in[QuantizedTensor] = lambda tensor: [each.tensor for each in tensor._parts]


def read_operand(tensor: Any, name: str, *, as_rows: bool = False, unpacked: bool = False) -> Operand:
    """`as_rows` asks for a matrix that is not packed, with the leading axes merged; `unpacked` keeps them."""
    if isinstance(tensor, QuantizedTensor):
        held, scheme, shape = [*tensor._parts], tensor.scheme, tensor.shape
        origin, packing = tensor._origin, tensor._packing
        if as_rows and len(shape) > 2 and (scheme.block[0] != 1 or tensor.tensor_scale is not None):
            raise ValueError(
                f"{name} has shape {shape}; in {scheme}, whose scales span rows, it should be a matrix"
            )
        if (as_rows or unpacked) and packing is not None:
            warn_once("%s is packed, so it is unpacked on every call; pack only weights", name)
            plain = (tensor.data, tensor.scale, tensor._extra_shown())
            held, packing = [Held(each, name) for each in plain[: len(held)]], None
    else:
        held, scheme, packing = [origin := Held(tensor, name)], None, None
        shape = shape_in(origin.read())
    parts = [(each.tensor, each.library.read(each.tensor, name)) for each in held]
    if as_rows:
        parts = [
            as_matrix(part, each.library, reading, name)
            for each, (part, reading) in zip(held, parts, strict=True)
        ]
    is_copy = any(part is not each.tensor for each, (part, _) in zip(held, parts, strict=True))
    signatures, slots = zip(*(reading for _, reading in parts), strict=True)
    form = Form(signatures[0], signatures[1] if scheme else None, scheme, packing, *signatures[2:])
    was_unpacked = getattr(tensor, "is_packed", False) and packing is None
    return Operand(form, shape, sum(slots, ()), origin.given, origin.library, parts, is_copy or was_unpacked)
