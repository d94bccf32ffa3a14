"""Makes an operator of `torch.ops.terrazzo` from a function of `tz.ops` and a description of its results."""

import inspect
from collections.abc import Callable
from typing import Any, get_args, get_origin

import torch
from torch import Tensor

from terrazzo.formats import get_scheme
from terrazzo.host.scopes import prepare_host_work
from terrazzo.integrations.torch.arguments import DTypeOrNone, Factor, kind_of
from terrazzo.integrations.torch.parts import Parts, parts_of
from terrazzo.ops import QuantizedTensor
from terrazzo.ops.inputs import refuse_gradient

# A registration lasts as long as its library does.
LIBRARY: Any = torch.library.Library("terrazzo", "DEF")  # type: ignore[no-untyped-call]

# What `**options` stands for.
_QUANTIZER_OPTIONS = {
    "scale": Tensor | None,
    "min_amax": float | None,
    "max_amax": Factor,
    "scale_rounding": str | None,
    "code_rounding": str | None,
    "code_dtype": DTypeOrNone,
}


def _parameters(describe: Callable[..., Any]) -> list[inspect.Parameter]:
    *parameters, last = inspect.signature(describe).parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return [*parameters, last]
    options = _QUANTIZER_OPTIONS.items()
    return parameters + [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in options
    ]


def _result_type(annotation: Any) -> str:
    if get_origin(annotation) is tuple:
        return f"({', '.join(['Tensor'] * len(get_args(annotation)))})"
    return {None: "()", Tensor: "Tensor", Any: "Tensor[]"}[annotation]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_tensor_scale(scheme: str) -> bool:
    return get_scheme(scheme).extra == "tensor_scale"


class Operator:
    """`describe` gives the name, the arguments and the type of the results, and makes empty ones.

    Where it returns `Any`, the operator gives a list, with a QuantizedTensor's parts in its place.
    """

    def __init__(
        self, run: Callable[..., Any], describe: Callable[..., Any], has_gradient: bool = False
    ) -> None:
        self.name, self.run, self.describe = describe.__name__, run, describe
        parameters = _parameters(describe)
        self.kinds = {each.name: kind_of(each.annotation) for each in parameters}
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.fields = {
            name: (name, *(f"{name}_{suffix}" for suffix, _ in kind.more))
            for name, kind in self.kinds.items()
        }
        more = [field for fields in self.fields.values() for field in fields[1:]]
        self.flat_defaults = {name: self.defaults.get(name) for name in (*self.kinds, *more)}
        self.returns = _result_type(inspect.signature(describe).return_annotation)
        self.has_gradient = has_gradient

        LIBRARY.define(self._schema(), tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(self.name, self._real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"terrazzo::{self.name}", self._fake, lib=LIBRARY)
        if not has_gradient:  # so the request reaches the operator, which refuses it
            LIBRARY.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        self.overload = getattr(torch.ops.terrazzo, self.name).default

    def _schema(self) -> str:
        own, more = [], []
        for index, (name, kind) in enumerate(self.kinds.items()):
            default = f"={self.defaults[name]!r}" if name in self.defaults else ""
            own.append(f"{kind.type.replace('!', f'a{index}!')} {name}{default}")
            more += [f"{spelling} {name}_{suffix}=None" for suffix, spelling in kind.more]
        return f"{self.name}({', '.join(own + more)}) -> {self.returns}"

    def named(self, flat: tuple[Any, ...]) -> dict[str, Any]:
        """The dispatcher passes arguments by place, and leaves out the last if they have their defaults."""
        return self.flat_defaults | dict(zip(self.flat_defaults, flat, strict=False))

    def joined(self, named: dict[str, Any]) -> dict[str, Any]:
        return {
            name: kind.join(*[named[field] for field in self.fields[name]])
            if kind.more
            else kind.join(named[name])
            for name, kind in self.kinds.items()
        }

    def _real(self, *flat: Any) -> Any:
        named = self.named(flat)
        if torch.is_grad_enabled() and not self.has_gradient:
            self._refuse_gradients(named)
        return self._flattened(self.run(**self.joined(named)), named)

    def _fake(self, *flat: Any) -> Any:
        named = self.named(flat)
        if not self.has_gradient:
            self._refuse_gradients(named)
        return self._flattened(self.describe(**self.joined(named)), named)

    def _refuse_gradients(self, named: dict[str, Any]) -> None:
        for name, value in named.items():
            refuse_gradient(value, name)

    def _flattened(self, result: Any, named: dict[str, Any]) -> Any:
        if self.returns != "Tensor[]":
            return result
        first, *others = result if isinstance(result, tuple) else (result,)
        if not isinstance(first, QuantizedTensor):
            return [first, *others]
        data, scale, extra = parts_of(first)[:3]
        if named["scale"] is not None:  # it is the result's too, but a result may not be an argument
            prepare_host_work("copying a given scale")
            scale = scale.clone()
        return [data, scale, *([] if extra is None else [extra]), *others]

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what the function of `tz.ops` does, in Python that PyTorch can trace."""
        values = {**self.defaults, **dict(zip(self.kinds, args, strict=False)), **kwargs}
        if len(args) > len(self.kinds) or set(values) != set(self.kinds):
            raise TypeError(f"{self.name} takes the arguments {', '.join(self.kinds)}")
        named: dict[str, Any] = {}
        for name, kind in self.kinds.items():
            named.update(zip(self.fields[name], kind.split(values[name]), strict=True))
            if name == "x" and isinstance(values[name], QuantizedTensor):
                refuse_gradient(values[name], name, is_activation=True)
        results = self.overload(*[named[field] for field in self.flat_defaults])
        if self.returns != "Tensor[]":
            return results
        if (scheme := named.get("scheme")) is not None:
            count = 3 if _has_tensor_scale(scheme) and named["scale"] is None else 2
            results = [
                Parts(results[0], results[1], results[2] if count == 3 else None, scheme),
                *results[count:],
            ]
        return results[0] if len(results) == 1 else tuple(results)
