"""The result of an operator that can quantise it: its options, its memory, and what is returned."""

from dataclasses import replace
from math import inf
from numbers import Real
from typing import Any, TypedDict

from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import float8_e4m3fn, float8_e4m3fnuz, float32
from terrazzo.host.tensors import as_dtype
from terrazzo.ops.arguments import FLOATS, check_float
from terrazzo.ops.inputs import Input, finite_number
from terrazzo.ops.quantization.blocks import CODE_ROUNDINGS, SCALE_ROUNDINGS, Recipe
from terrazzo.ops.quantized_tensor import QuantizedTensor


class Options(TypedDict, total=False):
    """The keyword arguments of `tz.quantize`. None means the default."""

    scale: Any
    min_amax: float | None
    max_amax: Any
    scale_rounding: str | None
    code_rounding: str | None
    code_dtype: Any


def _check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r:.80}; it should be one of {', '.join(map(repr, choices))}")


def _recipe(scheme: Scheme, options: dict[str, Any]) -> Recipe:
    if "scale" in options and (unused := options.keys() & {"min_amax", "max_amax", "scale_rounding"}):
        raise ValueError(f"{min(unused)} is given, but so is scale, and then no scale is computed")
    if "scale_rounding" in options:
        _check_choice(options["scale_rounding"], "scale_rounding", SCALE_ROUNDINGS)
        if scheme.scale is not float32 and not scheme.scale.is_power_of_two:
            raise ValueError(f"scale_rounding is given, but the scales of {scheme} are {scheme.scale}")
    code_rounding = options.get("code_rounding", "nearest")
    _check_choice(code_rounding, "code_rounding", CODE_ROUNDINGS[: 1 if scheme.element.is_float else 2])
    if "code_dtype" in options:
        choices = (scheme.element, float8_e4m3fnuz)[: 1 + (scheme.element is float8_e4m3fn)]
        if (element := as_dtype(options["code_dtype"], "code_dtype", choices)) not in choices:
            raise TypeError(
                f"code_dtype is {element}; for {scheme} it should be {' or '.join(map(str, choices))}"
            )
        scheme = replace(scheme, element=element)
    low, high = options.get("min_amax"), options.get("max_amax")
    low = None if low is None else finite_number(low, "min_amax", 0)
    high = finite_number(high, "max_amax", low or 2.0**-126, inf) if isinstance(high, Real) else None
    return Recipe(
        scheme,
        low,
        high,
        options.get("scale_rounding"),
        code_rounding,
        "given" if "scale" in options else "computed",
    )


class Result:
    """New memory of `origin`'s kind for values of `shape`: floats if `scheme` is None, and else codes."""

    def __init__(
        self, origin: Input, shape: tuple[int, ...], out_dtype: Any, scheme: Any, options: Options
    ) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(
                f"{min(unknown)} is not an option; those are {', '.join(Options.__annotations__)}"
            )
        given = {name: value for name, value in options.items() if value is not None}
        self.origin, self.scheme = origin, None if scheme is None else get_scheme(scheme)
        self.scale = self.extra = self.ceiling = None
        self.recipe: Recipe | None = None
        if self.scheme is None:
            if given:
                raise ValueError(f"{min(given)} is given, but there is no scheme to quantise in")
            dtype = origin.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype", FLOATS)
            self.data = origin.empty(shape, check_float(dtype, "out_dtype"))
        elif out_dtype is not None:
            raise ValueError("out_dtype is given, but so is scheme, which decides the result's dtype")
        else:
            self._allocate_blocks(shape, _recipe(self.scheme, given), given)

    def _allocate_blocks(self, shape: tuple[int, ...], recipe: Recipe, options: dict[str, Any]) -> None:
        origin, scheme = self.origin.with_axes(2), recipe.scheme
        if shape[-1] % scheme.codes_per_byte:
            raise ValueError(
                f"{origin.name} has shape {origin.shape}; for {scheme} its last size should be even"
            )
        self.recipe, self.data = recipe, origin.empty(scheme.data_shape(shape), scheme.storage)
        if "scale" in options:
            scale = Input(options["scale"], "scale", FLOATS if scheme.scale is float32 else (scheme.scale,))
            self.scale = scale.with_shape(*scheme.scale_shape(shape)).tensor
        else:
            self.scale = origin.empty(scheme.scale_shape(shape), scheme.scale)
        if scheme.extra == "tensor_scale" and "scale" not in options:
            self.extra = origin.empty(scheme.extra_shape(shape), float32)
        if "max_amax" in options and recipe.max_amax is None:
            self.ceiling = Input(options["max_amax"], "max_amax", (float32,)).only_element()

    def for_matrices(self) -> tuple[Any, ...]:
        """A program's arguments `out, scale, extra, ceiling, recipe`."""
        return self.data, self.scale, self.extra, self.ceiling, self.recipe

    def for_rows(self) -> tuple[Any, ...]:
        """The same, with the leading axes merged."""
        scheme, origin = self.scheme, self.origin
        if scheme is None:
            return origin.merged(1, self.data), None, None, None, None
        if len(origin.shape) > 2 and (scheme.block[0] != 1 or self.extra is not None):
            raise ValueError(
                f"{origin.name} has shape {origin.shape}; for {scheme}, whose scales span rows, "
                "it should be a matrix"
            )
        scale = Input(self.scale, "scale", (*FLOATS, scheme.scale)).merged()
        return origin.merged(1, self.data), scale, self.extra, self.ceiling, self.recipe

    def finished(self) -> Any:
        result = self.origin.result
        if self.scheme is None:
            return result(self.data)
        extra = None if self.extra is None else result(self.extra)
        return QuantizedTensor(result(self.data), result(self.scale), self.scheme, tensor_scale=extra)
