"""`tz.ops.rms_norm`."""

from typing import Any, Unpack

from terrazzo.formats import Scheme
from terrazzo.ops.inputs import Input, finite_number
from terrazzo.ops.quantization.results import Options, Result
from terrazzo.ops.rowwise.norms.program import rms_norm_program


def rms_norm(
    x: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    out_dtype: Any = None,
    scheme: str | Scheme | None = None,
    **options: Unpack[Options],
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis, computed in float32.

    With a `residual`, it normalises `x + residual`, rounded to the residual's dtype, and returns the pair
    (result, that sum). The result has `out_dtype`, by default x's. With a `scheme`, and any options of
    `tz.quantize`, it is a QuantizedTensor of the float32 values.
    """
    values, eps = Input(x, "x").with_axes(1).without_gradient(), finite_number(eps, "eps", 0)
    gains = (
        None
        if weight is None
        else Input(weight, "weight").with_shape(values.shape[-1]).without_gradient().tensor
    )
    result = Result(values, values.shape, out_dtype, scheme, options)
    if residual is None:
        rms_norm_program(values.merged(), gains, eps, None, None, *result.for_rows())
        return result.finished()
    addend = Input(residual, "residual").with_shape(*values.shape).without_gradient()
    total = values.empty(values.shape, addend.dtype)
    rms_norm_program(
        values.merged(), gains, eps, addend.merged(), values.merged(1, total), *result.for_rows()
    )
    return result.finished(), values.result(total)
