"""`tz.quantize`, and the output of every operator that can quantise its result."""

from dataclasses import replace
from math import inf
from numbers import Real
from typing import Any, TypedDict, Unpack

import terrazzo as tz
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import float8_e4m3fn, float8_e4m3fnuz, float32
from terrazzo.host.operands import FLOATS, Operand, as_operand, either, surely
from terrazzo.host.tensors import as_dtype
from terrazzo.ops.checks import DTypeLike, finite_number, one_element, one_of, result_dtype
from terrazzo.ops.quantization.blocks import CODE_ROUNDINGS, SCALE_ROUNDINGS, Recipe
from terrazzo.ops.quantization.kernels import Blocks, quantize_program
from terrazzo.ops.quantized_tensor import DetachedOperand, QuantizedOperand


class Options(TypedDict, total=False):
    """The keyword arguments of `tz.quantize`. None means the default."""

    scale: Operand | None
    min_amax: float | None
    max_amax: float | Operand | None
    scale_rounding: str | None
    code_rounding: str | None
    code_dtype: DTypeLike | None


@tz.operator(ignores_gradient="weight options")
def quantize(weight: Operand, scheme: str | Scheme, **options: Unpack[Options]) -> QuantizedOperand:
    """Quantise a tensor, in blocks of its last two axes.

    A block's scale is its largest magnitude, amax, over the format's, or 1 if amax is 0. Each code is the
    nearest to `value / scale`, computed in float32. A block that is not finite becomes NaN throughout.

    Args:
        weight: [..., N, K], in float32, bfloat16 or float16.
        scheme: A `Scheme` or its name, such as "fp8-block128".
        **options: Any of these keyword arguments.

            - `scale`: the scales to use, instead of computing any.
            - `min_amax`, `max_amax`: bounds on amax. `max_amax` may also be a float32 tensor of one element.
            - `scale_rounding`: "up", "floor", "even" or "ceil", how to round scales to powers of two.
            - `code_rounding`: "nearest", or for integer codes "toward-zero".
            - `code_dtype`: float8_e4m3fnuz, in place of float8_e4m3fn.

    Returns:
        A `QuantizedTensor` of the same shape. It has no gradient.
    """
    out = allocate_output(weight.check(...), weight.shape, None, get_scheme(scheme), options)
    quantize_program(weight, out)
    return DetachedOperand._make(result_of(out)) if weight.requires_grad else result_of(out)


def _recipe(scheme: Scheme, options: dict[str, Any]) -> Recipe:
    """Check the options that were given, and gather those that are compiled in."""
    if "scale" in options and (unused := options.keys() & {"min_amax", "max_amax", "scale_rounding"}):
        raise ValueError(f"{min(unused)} is given, but so is scale, and then no scale is computed")
    if "scale_rounding" in options:
        one_of(options["scale_rounding"], "scale_rounding", SCALE_ROUNDINGS)
        if scheme.scale is not float32 and not scheme.scale.is_power_of_two:
            raise ValueError(f"scale_rounding is given, but the scales of {scheme} are {scheme.scale}")
    code_rounding = options.get("code_rounding", "nearest")
    one_of(code_rounding, "code_rounding", CODE_ROUNDINGS[: 1 if scheme.element.is_float else 2])
    if "code_dtype" in options:
        choices = (scheme.element, float8_e4m3fnuz)[: 1 + (scheme.element is float8_e4m3fn)]
        if (element := as_dtype(options["code_dtype"], "code_dtype", choices)) not in choices:
            raise TypeError(f"code_dtype is {element}; for {scheme} it should be {either(choices)}")
        scheme = replace(scheme, element=element)
    low, high = options.get("min_amax"), options.get("max_amax")
    low = None if low is None else finite_number(low, "min_amax", 0)
    high = finite_number(high, "max_amax", low or 2.0**-126, inf) if isinstance(high, Real) else None
    scales: Any = "given" if "scale" in options else "computed"
    return Recipe(scheme, low, high, options.get("scale_rounding"), code_rounding, scales)


def allocate_output(
    x: Operand,
    shape: tuple[int, ...],
    out_dtype: DTypeLike | None,
    scheme: str | Scheme | None,
    options: Options,
) -> Blocks:
    """Allocate a result of `shape` beside `x`: floats if `scheme` is None, and else codes and scales."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{min(unknown)} is not an option; those are {', '.join(Options.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None}
    if scheme is None:
        if given:
            raise ValueError(f"{min(given)} is given, but there is no scheme to quantise in")
        return Blocks(x.empty(shape, result_dtype(out_dtype, x.dtype)))
    scheme = get_scheme(scheme)
    if out_dtype is not None:
        raise ValueError("out_dtype is given, but so is scheme, which decides the result's dtype")
    recipe, extra, ceiling = _recipe(scheme, given), None, None
    x.check(..., "N", "K")
    if surely(shape[-1] % scheme.codes_per_byte != 0):
        raise ValueError(f"{x.name} has shape {x.shape}; for {scheme} its last size should be even")
    if "scale" in given:
        dtypes = FLOATS if scheme.scale is float32 else (scheme.scale,)
        scale = as_operand(given["scale"], "scale").check(*scheme.scale_shape(shape), dtypes=dtypes)
    else:
        scale = x.empty(scheme.scale_shape(shape), scheme.scale)
        extra = x.empty(scheme.extra_shape(shape), float32) if scheme.extra == "tensor_scale" else None
    if "max_amax" in given and recipe.max_amax is None:
        ceiling = one_element(as_operand(given["max_amax"], "max_amax"), (float32,))
    return Blocks(x.empty(scheme.data_shape(shape), recipe.scheme.storage), scale, recipe, extra, ceiling)


def flatten_output(out: Blocks, x: Operand) -> Blocks:
    """The output for `x` as a matrix, with its leading axes merged."""
    if out.recipe is None:
        return Blocks(out.data.flatten())
    scheme = out.recipe.scheme
    if x.ndim > 2 and (scheme.block[0] != 1 or out.extra is not None):
        raise ValueError(
            f"{x.name} has shape {x.shape}; for {scheme}, whose scales span rows, it should be a matrix"
        )
    return out._replace(data=out.data.flatten(), scale=out.scale.flatten())


def result_of(out: Blocks) -> Any:
    """What an operator returns for its output: an Operand, or a QuantizedOperand."""
    if out.recipe is None:
        return out.data
    return QuantizedOperand(out.data, out.scale, get_scheme(out.recipe.scheme.name), out.extra)
