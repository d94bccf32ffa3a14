"""A QuantizedTensor as the plain tensors and strings that PyTorch's dispatcher and compiler can carry."""

from ast import literal_eval
from typing import Any

import torch
from torch import Tensor

from terrazzo.formats import Scheme, get_scheme
from terrazzo.host.programs import is_dry_run
from terrazzo.host.tensors import FastKey, fast_keys, tensors_in, torch_library
from terrazzo.ops.packing import Packing
from terrazzo.ops.quantized_tensor import Held, QuantizedOperand, QuantizedTensor

# The attributes of a QuantizedTensor that only real tensors can give.
_READ_LATER = ("_codes", "_scales", "_extra", "_parts", "_origin", "_packing", "_key", "_scheme", "_shape")


class Parts(QuantizedTensor):
    """A QuantizedTensor that reads its tensors only when an operator runs, so they may be fake or meta.

    `layout` is None, or the text that describes packed codes.
    """

    def __init__(
        self, data: Tensor, scale: Tensor, extra: Tensor | None, scheme: str, layout: str | None = None
    ) -> None:
        self._stored, self._scheme_name, self._layout = (data, scale, extra), scheme, layout

    def __getattr__(self, name: str) -> Any:
        if name not in _READ_LATER:
            raise AttributeError(name)
        self._read()
        return getattr(self, name)

    def _read(self) -> None:
        (data, scale, extra), scheme = self._stored, self.scheme
        if self._layout is None:
            named = {} if extra is None else {scheme.extra or "offset": extra}
            QuantizedTensor.__init__(self, data, scale, scheme, **named)
        else:
            codes, scales, packing = Held(data, "data"), Held(scale, "scale"), _read_layout(self._layout)[1]
            self._hold(
                codes, scales, None if extra is None else Held(extra, "extra"), scheme, self.shape, packing
            )

    def __terrazzo_argument__(self) -> QuantizedOperand:
        if not is_dry_run():
            return super().__terrazzo_argument__()
        (data, scale, extra), packing = self._stored, self._layout and _read_layout(self._layout)[1]
        return QuantizedOperand._make((data, scale, self.scheme, extra, packing, *self.shape[-2:]))

    def _plain(self, index: int, name: str) -> Any:
        return self._stored[index] if self._layout is None else getattr(super(), name)

    @property
    def data(self) -> Any:
        return self._plain(0, "data")

    @property
    def scale(self) -> Any:
        return self._plain(1, "scale")

    @property
    def offset(self) -> Any:
        return self._plain(2, "offset") if self.scheme.extra == "offset" else None

    @property
    def tensor_scale(self) -> Any:
        return self._stored[2] if self.scheme.extra == "tensor_scale" else None

    @property
    def scheme(self) -> Scheme:
        return get_scheme(self._scheme_name)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self._stored[0].shape
        if self._layout is None:
            return (*leading, columns * self.scheme.codes_per_byte)
        return (*leading[:-1], *_read_layout(self._layout)[0])

    @property
    def is_packed(self) -> bool:
        return self._layout is not None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._stored if each is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._stored[0].is_meta:
            return Parts, parts_of(self)
        return super().__reduce__()

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.scheme}, shape={self.shape}{', packed' if self.is_packed else ''})"


def _read_layout(layout: str) -> tuple[tuple[int, int], Packing]:
    try:
        rows, depth, *facts = literal_eval(layout)
        return (int(rows), int(depth)), Packing(*facts)
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(f"{layout!r:.80} describes no packing") from None


def parts_of(tensor: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor | None, str, str | None]:
    """Take a QuantizedTensor apart into the arguments of `Parts`. Nothing is copied."""
    data, scale, extra = tensor._stored
    if not isinstance(data, Tensor):
        raise TypeError("a QuantizedTensor that PyTorch is to see should be made of PyTorch's tensors")
    return data, scale, extra, tensor._scheme_name, tensor._layout


def unpacked_parts(tensor: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales, and the offsets or the tensor scale, in their ordinary order."""
    extra = tensor.offset if tensor.scheme.extra == "offset" else tensor.tensor_scale
    return tensor.data, tensor.scale, extra


def member(stack: QuantizedTensor | Tensor, index: int) -> QuantizedTensor | Tensor:
    """One matrix of a stack, packed or not. Nothing is copied."""
    if isinstance(stack, Tensor):
        return stack[index]
    data, scale, extra, scheme, layout = parts_of(stack)
    return Parts(data[index], scale[index], None if extra is None else extra[index], scheme, layout)


def empty_parts(shape: tuple[int, ...], scheme: str | Scheme, device: Any, has_extra: bool) -> Parts:
    """An uninitialised quantised tensor, with the dtypes that `tz.quantize` gives."""
    scheme = get_scheme(scheme)
    data = torch.empty(scheme.data_shape(shape), dtype=getattr(torch, scheme.storage.name), device=device)
    scale = data.new_empty(scheme.scale_shape(shape), dtype=getattr(torch, scheme.scale.name))
    extra = data.new_empty(scheme.extra_shape(shape), dtype=torch.float32) if has_extra else None
    return Parts(data, scale, extra, scheme.name)


def _fast_key(tensor: Parts) -> FastKey:
    """Key on the tensors themselves, since each call of a PyTorch op makes a new Parts."""
    is_detached = tensor._hides_gradient and torch.is_grad_enabled()
    key: tuple[object, ...] = tensor._scheme_name, tensor._layout, is_detached
    addresses: tuple[int, ...] = ()
    for each in tensor._stored:
        if each is not None:
            form, at = torch_library().fast_key(each)
            key, addresses = (*key, form), addresses + at
    return key, addresses


fast_keys[Parts] = _fast_key
tensors_in[Parts] = lambda tensor: [each for each in tensor._stored if each is not None]
