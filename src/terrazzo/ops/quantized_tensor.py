"""`QuantizedTensor`, and `QuantizedOperand`, which is the form that operators and programs see it in."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.diagnostics import warn_once
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import DType, float8_e4m3fn, float8_e4m3fnuz, float8_e8m0fnu, float32, uint8
from terrazzo.host.devices import common_device
from terrazzo.host.dlpack import is_row_major
from terrazzo.host.operands import FLOATS, Operand, either
from terrazzo.host.tensors import (
    FastKey,
    adopt,
    fast_keys,
    is_numpy,
    libraries,
    like,
    numpy_dtype,
    tensors_in,
)
from terrazzo.ops.packing import (
    SHUFFLED,
    SQUARE,
    Packing,
    is_packed_for,
    launch_on_matrices,
    pack,
    pack_scales,
    shuffled_shape,
    unpack,
    unpack_scales,
)
from terrazzo.ops.quantization.kernels import dequantize_program

# Weights that were converted for gfx942 are in that chip's own FP8.
_STAND_INS = {float8_e4m3fn: float8_e4m3fnuz}
_SPELLINGS = {float8_e8m0fnu: ("uint8",), uint8: ("int8", "float4_e2m1fn_x2")}


class QuantizedOperand(NamedTuple):
    """A `QuantizedTensor` as the body of a `tz.operator` or a program sees it.

    In an operator its tensors are `tz.Operand`s, and in a program or a kernel they are `tz.Tensor`s. An
    operator returns `QuantizedOperand(data, scale, scheme)` to give its caller a `QuantizedTensor`.

    Attributes:
        data: The codes, which are in a target's own layout if `packing` is not None.
        scale: The scale of each block.
        scheme: The `Scheme`, a compile-time constant.
        extra: The offsets or the tensor scale, whichever the scheme has, or None.
        packing: None, or a compile-time constant that describes the layout of packed codes.
        rows: The size of the values' last axis but one.
        columns: The size of the values' last axis.
    """

    data: Any
    scale: Any = None
    scheme: Any = None
    extra: Any = None
    packing: Packing | None = None
    rows: Any = None
    columns: Any = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the values."""
        if self.scheme is None:
            return self.data.shape
        *leading, stored = self.data.shape
        if self.packing is not None:
            return (*leading[:-1], self.rows, self.columns)
        return (*leading, stored * get_scheme(self.scheme).codes_per_byte)

    @property
    def name(self) -> str:
        """The parameter that it came from, for error messages."""
        return self.data.name

    def empty(self, shape: Sequence[int], dtype: Any) -> Operand:
        """Allocate a tensor in the library that the caller's tensors are of, and on their device."""
        return (self.data if self.packing is None else self.scale).empty(shape, dtype)

    def unpacked(self) -> QuantizedOperand:
        """This operand in its ordinary layout. If it is packed, that takes a copy and logs a warning."""
        if self.packing is None:
            return self
        if not self.data.is_fake:
            warn_once("%s is packed, so it is unpacked on every call; pack only weights", self.name)
        data = self.empty(self.scheme.data_shape(self.shape), self.data.dtype)
        data.name = self.name
        if not self.data.is_fake:
            unpack(self.data, self.packing, data)
        parts = [self.scale, self.extra]
        for at, part in enumerate(parts[: 2 if self.scheme.extra == "offset" else 1]):
            if part is not None and self.packing.has_banded_scales:
                parts[at] = part.empty(self.scheme.scale_shape(self.shape))
                unpack_scales(part, parts[at])
        return self._replace(data=data, scale=parts[0], extra=parts[1], packing=None)

    def __terrazzo_result__(self) -> QuantizedTensor:
        if self.packing is not None:
            raise ValueError("an operator returned packed codes; it should return them unpacked")
        named = {} if self.extra is None else {get_scheme(self.scheme).extra or "offset": self.extra}
        return QuantizedTensor(self.data, self.scale, self.scheme, **named)


class DetachedOperand(QuantizedOperand):
    """Codes of a tensor that requires a gradient. That freezes weights, but activations would lose it."""

    _hides_gradient = True

    def __terrazzo_result__(self) -> QuantizedTensor:
        result = super().__terrazzo_result__()
        result._hides_gradient = True
        return result


def refuse_hidden_gradient(x: Any, name: str) -> None:
    """Raise if these activations were quantised from a tensor whose gradient would be lost."""
    if getattr(x, "_hides_gradient", False) and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} was quantised from a tensor that requires a gradient, which tz.quantize does not have; "
            "use torch.no_grad(), or detach that tensor"
        )


@tz.kernel
def _copy_row(source: tz.Tensor, destination: tz.Tensor) -> None:
    row, width = tz.program_id(0), 256
    for start in range(0, source.shape[1], width):
        destination[row, tz.span(start, width)] = source[row, tz.span(start, width)]


@tz.program
def copy_matrices(source: tz.Tensor, destination: tz.Tensor) -> None:
    """Copy GPU memory, which a DLPack tensor's library cannot be asked to do."""
    launch_on_matrices(_copy_row, source.shape[-2], (source, destination))


class Held:
    """A part of a QuantizedTensor, read once. Only its address can change, as in `share_memory_()`."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.given = tensor
        adopted, self.library = adopt(tensor, name)
        self.signature, slots = self.library.read(adopted, name)
        self.tensor = self.library.alias(adopted)
        self.geometry, self.shape = slots[1:], slots[1 : 1 + self.signature.ndim]
        self.address = self.library.address_getter(self.tensor)
        self.null_address = self.library.null_address(self.tensor)

    def shown(self) -> Any:
        """The tensor that was given, unless it has since been resized or pointed at other memory."""
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return self.tensor  # it cannot trace the reading of an address
        reading = self.signature, (self.address(), *self.geometry)
        is_ours = type(self.given) not in libraries or self.library.read(self.given, "it") == reading
        return self.given if is_ours else self.library.alias(self.tensor)

    def argument(self) -> Any:
        """The tensor to pass to an operator. Results take its kind, so a DLPack tensor goes as it came."""
        return self.tensor if type(self.given) in libraries else self.given

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A new tensor of the same library, on the same device."""
        return self.library.empty(shape, dtype, self.signature.device)

    def copy(self) -> Any:
        if self.signature.device is None:
            return like(self.given, self.library.copy(self.tensor))
        result = self.empty(self.shape, self.signature.dtype)
        copy_matrices(self.tensor, result)
        return like(self.given, result)


def _reinterpreted(tensor: Any, dtype: DType) -> Any:
    """View a tensor as `dtype`. Other libraries keep e8m0 scales and 4-bit pairs in other types."""
    if dtype not in _SPELLINGS:
        return tensor
    if str(getattr(tensor, "dtype", "")).removeprefix("torch.") not in _SPELLINGS[dtype]:
        return tensor
    torch: Any = sys.modules.get("torch")
    if torch is not None and torch.is_tensor(tensor):
        return tensor.view(getattr(torch, dtype.name))
    return tensor.view(numpy_dtype(dtype)) if is_numpy(tensor) else tensor


def _check_part(part: Held, name: str, dtypes: Sequence[DType], wanted: tuple[int, ...], owner: str) -> None:
    if part.signature.dtype not in dtypes:
        raise TypeError(f"the dtype of {name} is {part.signature.dtype}; it should be {either(dtypes)}")
    if part.shape != wanted:
        raise ValueError(f"{name} has shape {part.shape}; for {owner} it should be {wanted}")


@lru_cache(maxsize=4096)
def _token(*description: Any) -> object:
    """One object for equal descriptions, which is quicker to hash and compare than they are."""
    return object()


class QuantizedTensor:
    """Low-precision codes, with a scale for each block of the last two axes. The tensors are not copied.

    Args:
        data: The codes, [..., N, K]. 4-bit codes lie two to a byte, the first in the low nibble.
        scale: The multiplier of each block, in the shape that `scheme.scale_shape` gives.
        scheme: A `Scheme` or its name, such as "fp8-block128".
        offset: In groups of integers, what is added to each value of a block. It has the shape of `scale`.
        tensor_scale: In nvfp4, a second multiplier for each matrix, [..., 1, 1]; or for each row,
            [..., N, 1], where matrices with scales of their own were fused.
    """

    # Whether it was quantised from a tensor that requires a gradient. Such activations are refused.
    _hides_gradient = False

    def __init__(
        self, data: Any, scale: Any, scheme: str | Scheme, *, offset: Any = None, tensor_scale: Any = None
    ) -> None:
        scheme = get_scheme(scheme)
        codes = Held(_reinterpreted(data, scheme.storage), "data")
        scales = Held(_reinterpreted(scale, scheme.scale), "scale")
        stored, dtype = codes.shape, codes.signature.dtype
        if len(stored) < 2:
            raise ValueError(f"data has shape {stored}; it should have at least two axes")
        if dtype not in (scheme.storage, _STAND_INS.get(scheme.storage)):
            raise TypeError(f"the dtype of data is {dtype}; for {scheme} it should be {scheme.storage}")
        shape, owner = (*stored[:-1], stored[-1] * scheme.codes_per_byte), f"{scheme} data of shape {stored}"
        scale_dtypes = (*FLOATS, float8_e8m0fnu) if scheme.scale is float32 else (scheme.scale,)
        _check_part(scales, "scale", scale_dtypes, scheme.scale_shape(shape), owner)
        extra, devices = None, {"data": codes.signature.device, "scale": scales.signature.device}
        for name, given in (("offset", offset), ("tensor_scale", tensor_scale)):
            if given is not None:
                if name != scheme.extra:
                    raise ValueError(f"{name} is given, but {scheme} has none")
                extra = Held(given, name)
                is_by_row = name == "tensor_scale" and extra.shape[-2:-1] > (1,)
                wanted = (*shape[:-1], 1) if is_by_row else scheme.extra_shape(shape)
                _check_part(extra, name, FLOATS, wanted, owner)
                devices[name] = extra.signature.device
        common_device(devices)
        self._hold(codes, scales, extra, scheme, shape, None)

    @classmethod
    def from_shuffled(cls, data: Any, scale: Any, scheme: str | Scheme) -> QuantizedTensor:
        """Wrap [..., N, K] codes that AITER's `shuffle_weight(w, (16, 16))` has permuted. Not copied."""
        result = cls(data, scale, scheme)
        codes, shape = result._codes, result.scheme.data_shape(result.shape)
        if shape[-2] % SQUARE or shape[-1] % SQUARE:
            raise ValueError(f"data has shape {shape}; shuffled, N and K should be multiples of {SQUARE}")
        strides = codes.geometry[len(shape) :]
        if not is_row_major(shape, strides):
            raise ValueError(f"data has strides {strides}; shuffled, it should be contiguous")
        panels = Held(codes.library.reshape(codes.tensor, shuffled_shape(shape), "data"), "data")
        result._hold(panels, result._scales, None, result.scheme, result.shape, SHUFFLED)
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
        parts: list[Any] = [(each.signature, each.geometry, type(each.given)) for each in self._parts]
        self._key = _token(*parts, scheme.name, shape, packing)
        # What `integrations.torch` hands to PyTorch's dispatcher. Its compiler reads these attributes.
        self._stored = codes.tensor, scales.tensor, extra.tensor if extra else None
        self._scheme_name = scheme.name
        self._layout = None if packing is None else repr((*shape[-2:], *astuple(packing)))

    def __terrazzo_argument__(self) -> QuantizedOperand:
        is_detached = self._hides_gradient and sys.modules["torch"].is_grad_enabled()
        data, scale, extra = self._codes.argument(), self._scales.argument(), self._extra
        fields = data, scale, self._scheme, extra and extra.argument(), self._packing, *self._shape[-2:]
        return (DetachedOperand if is_detached else QuantizedOperand)._make(fields)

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
        """The scales, in their ordinary order. A packed tensor may give a new copy each time."""
        return self._by_block(self._scales)

    @property
    def offset(self) -> Any:
        """The offsets of a scheme of integers in groups, or None."""
        return self._by_block(self._extra) if self._extra and self._scheme.extra == "offset" else None

    @property
    def tensor_scale(self) -> Any:
        """The second level of scales of nvfp4, or None."""
        return self._extra.shown() if self._extra and self._scheme.extra == "tensor_scale" else None

    @property
    def scheme(self) -> Scheme:
        """The scheme, which compares equal to its name."""
        return self._scheme

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, which for 4-bit codes is twice as wide as `data`."""
        return self._shape

    @property
    def is_packed(self) -> bool:
        """Whether the codes are in a target's own layout, from `packed` or `from_shuffled`."""
        return self._packing is not None

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and the scales take, padding included."""
        return sum(prod(each.shape) * each.signature.dtype.itemsize for each in self._parts)

    def dequantize(self) -> Any:
        """Return the values, in a new float32 tensor."""
        out = self._origin.empty(self._shape, float32)
        dequantize_program(out, self.data, self.scale, self._scheme, False, self._extra_shown())
        return like(self._origin.given, out)

    def packed(self) -> QuantizedTensor:
        """Return a lossless copy in the current target's own layout, which multiplies faster.

        The layout exists only in memory: a pickle holds the ordinary one, and is packed again on loading.
        """
        if self._packing is not None and is_packed_for(self._packing, self._codes.signature.device):
            return self
        plain = Operand(self.data if self.is_packed else self._codes.tensor, "data")
        codes, packing = pack(plain, self._scales.library)
        parts = []
        for name in ("scale", *([str(self._scheme.extra)] if self._extra else [])):
            part = Held(getattr(self, name), name)
            if packing != SHUFFLED and self._scheme.block[0] == 1 and name != "tensor_scale":
                panels, packing = pack_scales(Operand(part.tensor, name), part.library, packing)
                parts.append(Held(like(part.given, panels), name))
            else:
                parts.append(Held(part.copy(), name))
        scales, extra = parts[0], parts[1] if self._extra else None
        result = object.__new__(QuantizedTensor)
        result._hold(Held(codes, "data"), scales, extra, self._scheme, self._shape, packing)
        result._hides_gradient = self._hides_gradient
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        (data, dtype), (scale, scale_dtype) = _picklable(self.data), _picklable(self.scale)
        extra = self._extra_shown()
        return _restore, (data, dtype, scale, self._scheme.name, self.is_packed, scale_dtype, extra)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._scheme}, shape={self._shape}{', packed' if self.is_packed else ''})"


def taken_apart(tensor: QuantizedTensor) -> tuple[list[Any], list[Any]]:
    """Return a tensor's parts as they lie in memory, and a description that JSON can hold."""
    packing = tensor._packing and astuple(tensor._packing)
    return [each.tensor for each in tensor._parts], [tensor.scheme.name, tensor.shape, packing]


def put_together(parts: Sequence[Any], description: Sequence[Any]) -> QuantizedTensor:
    """The inverse of `taken_apart`. Nothing is copied or checked."""
    scheme, shape, packing = description
    codes, scales, *extra = map(Held, parts, ("data", "scale", "extra"))
    if packing is not None:
        target, has_nan, has_banded_scales, decoding, is_requantized = packing
        packing = Packing(target, has_nan, has_banded_scales, tuple(decoding), is_requantized)
    result = object.__new__(QuantizedTensor)
    result._hold(codes, scales, extra[0] if extra else None, get_scheme(scheme), tuple(shape), packing)
    return result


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


def _fast_key(tensor: QuantizedTensor) -> FastKey:
    """A part whose memory was freed gives a key that matches none, so that the checks report it."""
    codes, scales, extra, key = tensor._codes, tensor._scales, tensor._extra, tensor._key
    addresses: tuple[int, ...] = codes.address(), scales.address()
    if addresses[0] == codes.null_address or addresses[1] == scales.null_address:
        key = object()
    if extra is not None:
        addresses += (extra.address(),)
        key = object() if addresses[2] == extra.null_address else key
    if tensor._hides_gradient:
        key = key, sys.modules["torch"].is_grad_enabled()
    return key, addresses


fast_keys[QuantizedTensor] = _fast_key
tensors_in[QuantizedTensor] = lambda tensor: [each.tensor for each in tensor._parts]
