"""A tensor argument of an operator that passes it on to a program as it is."""

import sys
from collections.abc import Collection
from math import inf, isfinite, prod
from numbers import Real
from typing import Any

from terrazzo.formats.dtypes import DType, float32, int32, int64
from terrazzo.host.tensors import adopt, like
from terrazzo.ops.arguments import FLOATS, shape_in

INDICES = (int32, int64)


def wants_gradient(*tensors: Any) -> bool:
    """Whether PyTorch's autograd is on, and is watching any of them."""
    for each in tensors:
        if getattr(each, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def refuse_gradient(tensor: Any, name: str, *, is_activation: bool = False) -> None:
    """Quantising freezes weights. For activations it would lose a gradient."""
    if wants_gradient(tensor):
        raise ValueError(
            f"{name} requires a gradient, which this operator does not have; "
            f"use torch.no_grad() or {name}.detach()"
        )
    if is_activation and getattr(tensor, "_hides_gradient", False) and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} was quantised from a tensor that requires a gradient, which tz.quantize does not have; "
            "use torch.no_grad(), or detach that tensor"
        )


class Input:
    """Checks the kind and the dtype. Its methods check the shape, and make results of the same kind."""

    def __init__(self, given: Any, name: str, dtypes: Collection[DType] = FLOATS) -> None:
        self.given, self.name = given, name
        self.tensor, self.library = adopt(given, name)
        reading = self.library.read(self.tensor, name)
        self.dtype, self.place, self.shape = reading[0].dtype, reading[0].place, shape_in(reading)
        self.strides = reading[1][1 + len(self.shape) :]
        if self.dtype not in dtypes:
            *others, last = map(str, dtypes)
            choices = f"{', '.join(others)} or {last}" if others else last
            raise TypeError(f"the dtype of {name} is {self.dtype}; it should be {choices}")

    def with_shape(self, *wanted: int | str) -> "Input":
        """A string names an axis of any size."""
        sizes = zip(self.shape, wanted, strict=False)
        if len(self.shape) != len(wanted) or any(size != each for size, each in sizes if type(each) is int):
            raise ValueError(
                f"{self.name} has shape {self.shape}; it should be [{', '.join(map(str, wanted))}]"
            )
        return self

    def with_axes(self, least: int) -> "Input":
        if len(self.shape) < least:
            axes = ("one axis", "two axes")[least - 1]
            raise ValueError(f"{self.name} has shape {self.shape}; it should have at least {axes}")
        return self

    def without_gradient(self) -> "Input":
        refuse_gradient(self.given, self.name)
        return self

    def is_prefix_of(self, other: "Input") -> bool:
        """Whether each index of this tensor is the very element that it is in `other`."""
        ours, theirs = (
            (each.library.address(each.tensor), each.place, each.dtype, each.strides)
            for each in (self, other)
        )
        return ours == theirs

    def merged(self, kept: int = 1, tensor: Any = None) -> Any:
        """This tensor, or a result, with all axes but the last `kept` as one. A view where there is one."""
        tensor = self.tensor if tensor is None else tensor
        shape = self.shape if tensor is self.tensor else shape_in(self.library.read(tensor, self.name))
        if len(shape) == kept + 1:
            return tensor
        split = len(shape) - kept
        return self.library.reshape(tensor, (prod(shape[:split]), *shape[split:]), self.name)

    def only_element(self) -> Any:
        """As a tensor of shape [1]."""
        if prod(self.shape) != 1:
            raise ValueError(f"{self.name} has shape {self.shape}; it should have one element")
        return self.merged(0)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self.library.empty(shape, dtype, self.place)

    def result(self, tensor: Any) -> Any:
        return like(self.given, tensor)


def finite_number(value: Any, name: str, least: float | None = None, most: float = float32.max) -> float:
    """Checks a scalar argument. By default it has to be finite in float32, in which kernels compute."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be a number")
    number = float(value)
    if not isfinite(number) or abs(number) > most or (least is not None and number < least):
        floor = "" if least is None else f", and at least {least:g}"
        raise ValueError(f"{name} is {value}; it should be finite{floor}{', in float32' * (most < inf)}")
    return number


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be True or False")
    return value
