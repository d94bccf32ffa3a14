"""The `adapter` decorator, and the argument checks that the AITER and FBGEMM adapters share."""

import inspect
from collections.abc import Callable, Collection, Sequence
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


def refusal(name: str, value: Any, supported: str) -> ValueError:
    shown = "a tensor" if isinstance(value, Tensor) else f"{value!r:.80}"
    return ValueError(f"{name} is {shown}, which Terrazzo does not support; it should be {supported}")


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    if isinstance(value, Tensor) or value not in tuple(choices):
        raise refusal(name, value, " or ".join(map(repr, choices)))
    return value


def _check_outputs(tensors: dict[str, Any], outputs: list[str]) -> None:
    written = {name: tensors.pop(name) for name in outputs}
    if any(each is not None for each in written.values()):
        # Operators know pairs of FP4 codes only as bytes.
        read = {
            name: each.view(torch.uint8) if each is not None and each.itemsize == 1 else each
            for name, each in tensors.items()
        }
        prepare_writes(written, read)


def adapter(
    *, refuses: str = "", scheduling: str = "", writes: str = ""
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Declare an adapter's unused arguments and its outputs. The manual's table is tested against these.

    Args:
        refuses: Unsupported arguments, which have to be left at their defaults.
        scheduling: Tuning arguments, which are ignored, since they cannot change a result.
        writes: Outputs to check for aliasing here, because no operator sees them beside all the inputs.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        parameters = list(inspect.signature(function).parameters.values())
        refused = [(at, each) for at, each in enumerate(parameters) if each.name in refuses.split()]
        tensors = [
            (at, each.name, each.annotation)
            for at, each in enumerate(parameters)
            if each.annotation in (Tensor, Tensor | None) and each.name not in scheduling.split()
        ]

        names, outputs = [each.name for each in parameters], writes.split()

        @wraps(function)
        def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            for at, parameter in refused:
                value = args[at] if at < len(args) else kwargs.get(parameter.name, parameter.default)
                one_of(value, parameter.name, [parameter.default])
            for at, name, kind in tensors:
                value = args[at] if at < len(args) else kwargs.get(name)
                if not isinstance(value, kind) and (at < len(args) or name in kwargs):
                    raise TypeError(f"{name} is a {type(value).__name__}; it should be a PyTorch tensor")
            if outputs and not torch.compiler.is_compiling():
                given = dict(zip(names, args, strict=False)) | kwargs
                _check_outputs({name: given.get(name) for _, name, _ in tensors}, outputs)
            return function(*args, **kwargs)

        vars(checked).update(refuses=refuses.split(), scheduling=scheduling.split(), writes=outputs)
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
    return destination.copy_(result)
