"""Base classes of modules: those whose weights keep their dtype, and those that a `tz.Graph` can record."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from terrazzo.host.tensors import fast_keys, tensors_in
from terrazzo.integrations.torch.parts import Parts, parts_of, unpacked_parts
from terrazzo.ops import QuantizedTensor


class _Weight(QuantizedTensor):
    """A QuantizedTensor with the attributes that adapter libraries, such as PEFT, read from a weight."""

    # The dtype of its values, as `dequantize` gives them.
    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return device_of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, super().__reduce__()


fast_keys[_Weight], tensors_in[_Weight] = fast_keys[QuantizedTensor], tensors_in[QuantizedTensor]


def _as_weight(tensor: QuantizedTensor) -> _Weight:
    weight, packed = object.__new__(_Weight), tensor.packed()
    vars(weight).update(vars(packed))
    return weight


def _unpickled(restore: Callable[..., QuantizedTensor], arguments: tuple[Any, ...]) -> _Weight:
    return _as_weight(restore(*arguments))


def ready(weight: Any, name: str, axes: int) -> Any:
    """Check a module's weight, and pack it if it is quantised and has memory."""
    if not isinstance(weight, QuantizedTensor | Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}; it should be a QuantizedTensor or a tensor")
    if len(weight.shape) != axes:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}; it should have {axes} axes")
    return weight if isinstance(weight, Tensor) or device_of(weight).type == "meta" else _as_weight(weight)


def device_of(weight: QuantizedTensor | Tensor) -> torch.device:
    return (weight if isinstance(weight, Tensor) else parts_of(weight)[0]).device


def frozen(tensor: Tensor | None) -> nn.Parameter | None:
    """Wrap a tensor as a parameter with no gradient. One that is a parameter already stays as it is."""
    if tensor is None or isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, requires_grad=False)


def _keys(name: str, weight: QuantizedTensor) -> tuple[str, str, str]:
    """A weight's keys in a state dict, as in Hugging Face's FP8 checkpoints. `scale_inv` multiplies."""
    return name, f"{name}_scale_inv", f"{name}_{weight.scheme.extra}"


def _converted(weight: QuantizedTensor, convert: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    """Move a weight with `convert`, which is given bytes, so that it cannot change the dtypes."""
    data, scale, extra = (
        None if each is None else convert(each.contiguous().view(torch.uint8)).view(each.dtype)
        for each in unpacked_parts(weight)
    )
    assert data is not None and scale is not None
    moved: QuantizedTensor = ready(Parts(data, scale, extra, weight.scheme.name), "weight", data.ndim)
    return moved


class StoredWeights(nn.Module):
    """A module whose weights, the attributes that `stored` names, change device but never dtype.

    A QuantizedTensor among them is no parameter, so code that would take its codes without its scales fails.
    It is in the state dict, in its ordinary order.
    """

    stored: ClassVar[tuple[str, ...]] = ("weight",)

    def _quantized(self) -> dict[str, QuantizedTensor]:
        weights = {name: getattr(self, name) for name in self.stored}
        return {name: each for name, each in weights.items() if isinstance(each, QuantizedTensor)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def destination(weight: Any) -> torch.device:
            return fn(torch.empty(0, dtype=torch.uint8, device=device_of(weight))).device

        def convert(tensor: Tensor) -> Tensor:
            if not any(tensor is each or tensor is each.grad for each in floats):
                return fn(tensor)
            if (device := destination(tensor)) == tensor.device:
                return tensor
            return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

        floats = [each for name in self.stored if isinstance(each := getattr(self, name), Tensor)]
        for name, weight in self._quantized().items():
            if destination(weight) != device_of(weight):
                setattr(self, name, _converted(weight, fn))
        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in self._quantized().items():
            for key, part in zip(_keys(prefix + name, weight), unpacked_parts(weight), strict=True):
                if part is not None:
                    destination[key] = part.contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for name, weight in self._quantized().items():
            keys = _keys(prefix + name, weight)
            needed = keys[: 2 if parts_of(weight)[2] is None else 3]
            given = {key: state_dict.pop(key) for key in keys if key in state_dict}
            if not given:
                missing_keys.extend(needed)
            elif not given.keys() >= set(needed):
                error_msgs.append(f"{' and '.join(needed)} can only be loaded together")
            else:
                is_assigned = local_metadata.get("assign_to_params_buffers", False)
                try:
                    setattr(self, name, _loaded(weight, [given.get(key) for key in keys], is_assigned))
                except (TypeError, ValueError) as error:
                    error_msgs.append(f"{keys[0]}: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _loaded(old: QuantizedTensor, parts: list[Any], is_assigned: bool) -> QuantizedTensor:
    if not all(each is None or isinstance(each, Tensor) for each in parts):
        raise TypeError("it and its scales should be tensors")
    if tuple(parts[0].shape) != (wanted := old.scheme.data_shape(old.shape)):
        raise ValueError(f"it has shape {list(parts[0].shape)}, not {list(wanted)}")
    if not is_assigned and device_of(old).type != "meta":
        parts = [None if each is None else each.to(device_of(old)) for each in parts]
    data, scale, extra = parts
    loaded: QuantizedTensor = ready(Parts(data, scale, extra, old.scheme.name), "it", len(old.shape))
    return loaded


class Recordable(nn.Module):
    """A module whose `forward` makes only calls that a `tz.Graph` can record, as a model's graph does."""
