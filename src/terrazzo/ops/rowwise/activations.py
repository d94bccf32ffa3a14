"""The gated activations of MLPs: `tz.ops.silu_mul`, which is SwiGLU's, and its rarer relatives."""

import math
from collections.abc import Callable
from typing import NamedTuple, Unpack

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.binder import flat_signature
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import DTypeLike, finite_number, one_of, result_dtype
from terrazzo.ops.quantization.kernels import FLAT_OUTPUT, Blocks, store_or_quantize
from terrazzo.ops.quantization.operator import Options, allocate_output, flatten_output, result_of
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.ops.rowwise.rows import Stored, store_rows

_LOG2_E = math.log2(math.e)
# Adding this leaves the nearest integer in a float's low bits, with the bias of an exponent.
_ROUNDER = 1.5 * 2**23 + 127
# The polynomial nearest to 2**f between -1/2 and 1/2, from the highest power down.
_POWER_OF_TWO = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)


@tz.function
def silu(x: tz.Tile, alpha: float | None = None) -> tz.Tile:
    """`x * sigmoid(alpha * x)`. Its exponential is added to 1, so it skips `tz.exp`'s gradual underflow."""
    scaled = x if alpha is None else alpha * x
    limited = tz.where(scaled < 87.0, scaled, 87.0)
    limited = tz.where(limited > -89.0, limited, -89.0)
    rounded = tz.fma(limited, -_LOG2_E, _ROUNDER)
    fraction, power = tz.fma(limited, -_LOG2_E, _ROUNDER - rounded), _POWER_OF_TWO[0]
    for coefficient in _POWER_OF_TWO[1:]:
        power = tz.fma(power, fraction, coefficient)
    return x / tz.fma(power, (rounded.bitcast(tz.int32) << 23).bitcast(tz.float32), 1.0)


@tz.function
def gelu_tanh(x: tz.Value) -> tz.Value:
    """GELU's approximation by tanh, written with `(1 + tanh(y)) / 2 == sigmoid(2 * y)`."""
    return x * tz.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


_ACTIVATIONS: dict[str, Callable[..., tz.Value]] = {"silu": silu, "gelu_tanh": gelu_tanh}


class _Gated(NamedTuple):
    """`activation(gate) * up`, as a `RowSource`. `swiglu` is the alpha of silu, and an offset of `up`."""

    gate: Stored
    up: Stored
    activation: Callable[..., tz.Value] = silu
    limit: float | None = None
    swiglu: tuple[float, float] | None = None

    @tz.function
    def row(self, at: tz.Index) -> "_Gated":
        return _Gated(self.gate.row(at), self.up.row(at), self.activation, self.limit, self.swiglu)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        gate, up = self.gate.values(start, width).to(tz.float32), self.up.values(start, width)
        if self.limit is not None:
            gate, up = tz.minimum(gate, self.limit), tz.clamp(up.to(tz.float32), -self.limit, self.limit)
        if self.swiglu is None:
            return self.activation(gate) * up
        return self.activation(gate, self.swiglu[0]) * (up.to(tz.float32) + self.swiglu[1])

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        self.gate.look_ahead(start)
        self.up.look_ahead(start)


@tz.program
@flat_signature(f"gate, up, {FLAT_OUTPUT}")
def silu_mul_program(gate: tz.Tensor, up: tz.Tensor, out: Blocks) -> None:
    store_or_quantize(_Gated(Stored(gate), Stored(up)), out, is_narrow=True)


@tz.operator(ignores_gradient="options")
def silu_mul(
    gate: Operand,
    up: Operand,
    *,
    out_dtype: DTypeLike | None = None,
    scheme: str | Scheme | None = None,
    **options: Unpack[Options],
) -> Operand | QuantizedOperand:
    """The SwiGLU activation `gate * sigmoid(gate) * up`, computed in float32.

    Args:
        gate: [..., D], in float32, bfloat16 or float16.
        up: A float tensor of the same shape.
        out_dtype: The dtype of a float result; by default that of `gate`.
        scheme: A quantisation scheme. With one, the float32 values are quantised in the same pass.
        **options: With a `scheme`, the options of `tz.quantize`.

    Returns:
        A new tensor [..., D], or with a `scheme` a `QuantizedTensor`.
    """
    up.check(*gate.check(..., "D").shape)
    out = allocate_output(gate, gate.shape, out_dtype, scheme, options)
    silu_mul_program(gate.flatten(), up.flatten(), flatten_output(out, gate))
    return result_of(out)


@tz.program
def _gated_program(
    gate: tz.Tensor,
    up: tz.Tensor,
    limit: float | None,
    swiglu: tuple[float, float] | None,
    out: tz.Tensor,
    activation: tz.Const[str],
) -> None:
    store_rows(_Gated(Stored(gate), Stored(up), _ACTIVATIONS[activation], limit, swiglu), out, is_narrow=True)


@tz.operator
def gated_activation(
    gate: Operand,
    up: Operand,
    activation: str,
    limit: float | None = None,
    *,
    alpha: float = 1.0,
    offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
) -> Operand:
    """`activation(gate) * up`, for "silu" or "gelu_tanh". `limit` clamps the inputs, as in `tz.ops.moe`.

    With `alpha` or `offset`, "silu" is gpt-oss's `gate * sigmoid(alpha * gate) * (up + offset)`.
    """
    up.check(*gate.check(..., "D").shape)
    out = gate.empty(gate.shape, result_dtype(out_dtype, gate.dtype))
    limit = None if limit is None else finite_number(limit, "limit", 0)
    numbers = finite_number(alpha, "alpha"), finite_number(offset, "offset")
    swiglu = None if numbers == (1, 0) else numbers
    one_of(activation, "activation", _ACTIVATIONS if swiglu is None else ["silu"])
    _gated_program(gate.flatten(), up.flatten(), limit, swiglu, out.flatten(), activation)
    return out
