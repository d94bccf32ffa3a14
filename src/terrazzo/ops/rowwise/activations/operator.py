"""`tz.ops.silu_mul`."""

from typing import Any, Unpack

from terrazzo.formats import Scheme
from terrazzo.ops.inputs import Input
from terrazzo.ops.quantization.results import Options, Result
from terrazzo.ops.rowwise.activations.program import silu_mul_program


def silu_mul(
    gate: Any,
    up: Any,
    *,
    out_dtype: Any = None,
    scheme: str | Scheme | None = None,
    **options: Unpack[Options],
) -> Any:
    """`gate * sigmoid(gate) * up`, computed in float32, for two float tensors of one shape.

    The result has `out_dtype`, by default gate's. With a `scheme`, and any options of `tz.quantize`,
    it is a QuantizedTensor of the float32 values.
    """
    gates = Input(gate, "gate").with_axes(1).without_gradient()
    ups = Input(up, "up").with_shape(*gates.shape).without_gradient()
    result = Result(gates, gates.shape, out_dtype, scheme, options)
    silu_mul_program(gates.merged(), ups.merged(), *result.for_rows())
    return result.finished()
