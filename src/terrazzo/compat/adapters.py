"""The `adapter` decorator, and the argument checks that the AITER and FBGEMM adapters share."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from terrazzo.host.operands import prepare_writes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
# By annotation. In a bundle annotations are text.
_TENSOR_TYPES: dict[Any, Any] = {Tensor: Tensor, "Tensor": Tensor}
_TENSOR_TYPES |= dict.fromkeys((Tensor | None, "Tensor | None"), Tensor | None)


def refusal(name: str, value: Any, supported: str) -> ValueError:
    shown = "a tensor" if isinstance(value, Tensor) else f"{value!r:.80}"
    return ValueError(f"{name} is {shown}, which Terrazzo does not support; it should be {supported}")


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    if isinstance(value, Tensor) or value not in tuple(choices):
        raise refusal(name, value, " or ".join(map(repr, choices)))
    return value


def _check_outputs(tensors: dict[str, Any], outputs: list[str]) -> None:
    if any(tensors[name] is not None for name in outputs):
        # Operators know pairs of FP4 codes only as bytes.
        read = {
            name: each.view(torch.uint8) if each is not None and each.itemsize == 1 else each
            for name, each in tensors.items()
        }
        prepare_writes({name: read.pop(name) for name in outputs}, read)


def adapter(
    *,
    refuses: str = "",
    allows: Mapping[str, Collection[Any]] | None = None,
    scheduling: str = "",
    writes: str = "",
    fills: str = "",
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Declare an adapter's unused arguments and its outputs. The manual's table is tested against these.

    Args:
        refuses: Unsupported arguments, which have to be left at their defaults.
        allows: For arguments of which only some values are supported, those values.
        scheduling: Tuning arguments, which are ignored, since they cannot change a result.
        writes: Outputs to check for aliasing here, because no operator sees them beside all the inputs.
        fills: Outputs that may also be inputs, because they are written only once all inputs are read.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        parameters = list(inspect.signature(function).parameters.values())
        choices = {each.name: [each.default] for each in parameters if each.name in refuses.split()}
        supported = choices | dict(allows or {})
        limited = [(at, each) for at, each in enumerate(parameters) if each.name in supported]
        tensors = [
            (at, each.name, _TENSOR_TYPES[each.annotation])
            for at, each in enumerate(parameters)
            if each.annotation in _TENSOR_TYPES and each.name not in scheduling.split()
        ]

        names, outputs = [each.name for each in parameters], (writes or fills).split()
        kept_apart = [name for _, name, _ in tensors] if writes else outputs

        @wraps(function)
        def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            for at, parameter in limited:
                value = args[at] if at < len(args) else kwargs.get(parameter.name, parameter.default)
                one_of(value, parameter.name, supported[parameter.name])
            for at, name, kind in tensors:
                value = args[at] if at < len(args) else kwargs.get(name)
                if not isinstance(value, kind) and (at < len(args) or name in kwargs):
                    raise TypeError(f"{name} is a {type(value).__name__}; it should be a PyTorch tensor")
            if outputs and not torch.compiler.is_compiling():
                given = dict(zip(names, args, strict=False)) | kwargs
                _check_outputs({name: given.get(name) for name in kept_apart}, outputs)
            return function(*args, **kwargs)

        vars(checked).update(refuses=refuses.split(), scheduling=scheduling.split(), supported=supported)
        vars(checked).update(writes=writes.split(), fills=fills.split())
        return checked

    return decorate


def check_axes(tensor: Tensor, name: str, *axes: str) -> Sequence[int]:
    """Check a tensor's rank against named axes, and return its shape. A first "..." is any number."""
    is_open = axes[0] == "..."
    if tensor.ndim < len(axes) - 1 if is_open else tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it should be [{', '.join(axes)}]")
    return tensor.shape


def reshape_to(tensor: Tensor, name: str, *shape: int) -> Tensor:
    """Reshape a tensor whose axes the caller may have merged or split. A transposed shape is refused."""
    if tensor.shape == shape:
        return tensor
    given, wanted = ({1, *accumulate(reversed(each), mul)} for each in (tensor.shape, shape))
    if tensor.numel() != prod(shape) or not (given <= wanted or wanted <= given or 0 in wanted):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it should be {shape}")
    return tensor.reshape(shape)


def as_rows(tensor: Tensor, name: str) -> Tensor:
    *leading, columns = check_axes(tensor, name, "...", "K")
    return tensor if len(leading) == 1 else tensor.reshape(prod(leading), columns)


def copy_out(destination: Tensor | None, name: str, result: Tensor) -> Tensor:
    """Copy a result into the caller's output tensor, if there is one, and return where it now is."""
    if destination is None:
        return result
    if destination.shape != result.shape:
        raise ValueError(f"{name} has shape {tuple(destination.shape)}; it should be {tuple(result.shape)}")
    if destination.dtype != result.dtype:
        raise TypeError(f"the dtype of {name} is {destination.dtype}; it should be {result.dtype}")
    if result.itemsize > 1:
        return destination.copy_(result)
    destination.view(torch.uint8).copy_(result.view(torch.uint8))  # torch cannot copy every narrow dtype
    return destination


def fill(destination: Tensor, name: str, result: Tensor) -> Tensor:
    """`copy_out`, where the caller may have merged or split axes, and may hold 8-bit data as bytes."""
    if (
        result.itemsize == 1
        and torch.uint8 in (destination.dtype, result.dtype)
        and destination.itemsize == 1
    ):
        result = result.view(destination.dtype)
    if destination.numel() == result.numel():
        reshape_to(destination, name, *result.shape)
        result = result.reshape(destination.shape)
    return copy_out(destination, name, result)
