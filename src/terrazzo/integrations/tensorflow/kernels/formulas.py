"""The table of elementwise ops. A formula maps vectors of float32, or of int64, to one result or several."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import terrazzo as tz


class Formula(NamedTuple):
    function: Any
    arity: int
    results: int
    takes_integers: bool


class Use(NamedTuple):
    """An op that a formula computes. `family` is the function of the glue that checks its shapes."""

    formula: int
    family: str
    attribute: str | None


FORMULAS: list[Formula] = []
USES: dict[str, Use] = {}


def _for(
    ops: str,
    family: str = "elementwise",
    *,
    results: int = 1,
    integers: bool = False,
    attribute: str | None = None,
) -> Callable[[Any], Any]:
    """Enter a formula for some ops. Its parameters are their inputs, and then the value of `attribute`."""

    def enter(python: Any) -> Any:
        USES.update(dict.fromkeys(ops.split(), Use(len(FORMULAS), family, attribute)))
        FORMULAS.append(Formula(tz.function(python), python.__code__.co_argcount, results, integers))
        return FORMULAS[-1].function

    return enter


# Arithmetic


@_for("Snapshot", integers=True)
def same(x: tz.Vector) -> Any:
    return x


@_for("ZerosLike", integers=True)
def zero(x: tz.Vector) -> Any:
    return tz.splat(0, len(x), x.dtype)


@_for("OnesLike", integers=True)
def one(x: tz.Vector) -> Any:
    return tz.splat(1, len(x), x.dtype)


@_for("Add AddV2", integers=True)
def add(x: tz.Vector, y: tz.Vector) -> Any:
    return x + y


USES["AddN"] = USES["Add"]._replace(family="add_all")
USES["BiasAdd"] = USES["Add"]._replace(family="bias_add", attribute="data_format")


@_for("Sub", integers=True)
def subtract(x: tz.Vector, y: tz.Vector) -> Any:
    return x - y


@_for("Mul", integers=True)
def multiply(x: tz.Vector, y: tz.Vector) -> Any:
    return x * y


@_for("Div RealDiv")
def divide(x: tz.Vector, y: tz.Vector) -> Any:
    return x / y


@_for("DivNoNan")
def divide_or_zero(x: tz.Vector, y: tz.Vector) -> Any:
    return tz.where(y == 0, 0.0, x / y)


@_for("MulNoNan")
def multiply_or_zero(x: tz.Vector, y: tz.Vector) -> Any:
    return tz.where(y == 0, 0.0, x * y)


@_for("Maximum", integers=True)
def maximum(x: tz.Vector, y: tz.Vector) -> Any:
    return tz.maximum(x, y)


@_for("Minimum", integers=True)
def minimum(x: tz.Vector, y: tz.Vector) -> Any:
    return tz.minimum(x, y)


@_for("SquaredDifference")
def squared_difference(x: tz.Vector, y: tz.Vector) -> Any:
    return (x - y) * (x - y)


@_for("Neg", integers=True)
def negate(x: tz.Vector) -> Any:
    return -x


@_for("Abs", integers=True)
def absolute(x: tz.Vector) -> Any:
    return tz.abs(x)


@_for("Sign")
def sign(x: tz.Vector) -> Any:
    return tz.where(x > 0, 1.0, tz.where(x < 0, -1.0, tz.abs(x)))


@_for("Square")
def square(x: tz.Vector) -> Any:
    return x * x


@_for("Reciprocal Inv")
def reciprocal(x: tz.Vector) -> Any:
    return 1 / x


@_for("Floor")
def floor(x: tz.Vector) -> Any:
    return tz.floor(x)


@_for("Ceil")
def ceil(x: tz.Vector) -> Any:
    return tz.ceil(x)


@_for("Rint Round")
def rint(x: tz.Vector) -> Any:
    return tz.rint(x)


# Functions


@_for("Sqrt")
def sqrt(x: tz.Vector) -> Any:
    return tz.sqrt(x)


@_for("Rsqrt")
def rsqrt(x: tz.Vector) -> Any:
    return tz.rsqrt(x)


@_for("Exp")
def exp(x: tz.Vector) -> Any:
    return tz.exp(x)


@_for("Expm1")
def expm1(x: tz.Vector) -> Any:
    return tz.expm1(x)


@_for("Log")
def log(x: tz.Vector) -> Any:
    return tz.log(x)


@_for("Log1p")
def log1p(x: tz.Vector) -> Any:
    return tz.log1p(x)


@_for("Sin")
def sin(x: tz.Vector) -> Any:
    return tz.sin(x)


@_for("Cos")
def cos(x: tz.Vector) -> Any:
    return tz.cos(x)


@_for("Tanh")
def tanh(x: tz.Vector) -> Any:
    return tz.tanh(x)


@_for("Sigmoid")
def sigmoid(x: tz.Vector) -> Any:
    return tz.sigmoid(x)


@_for("Erf")
def erf(x: tz.Vector) -> Any:
    return tz.erf(x)


@_for("Pow")
def power(x: tz.Vector, y: tz.Vector) -> Any:
    return tz.pow(x, y)


# Fitted to erfc(z) * exp(z * z) / t, in powers of t - 1/2, for z up to 10. The highest comes first.
_ERFC = (
    *(-0.0601533858, 0.0490458468, 0.0954738389, -0.103148808, -0.171870672),
    *(0.145749754, 0.558939123, 0.687160838, 0.510791372),
)


@_for("Erfc")
def erfc(x: tz.Vector) -> Any:
    t, series = 2 / (2 + tz.abs(x)), 0.0
    for coefficient in _ERFC:
        series = series * (t - 0.5) + coefficient
    tail = t * series * tz.exp(-x * x)
    return tz.where(x < 0, 2 - tail, tail)


@_for("Cast", "cast", attribute="Truncate")
def truncate(x: tz.Vector, bits: tz.Vector) -> Any:
    """Clear the lowest bits of the fraction."""
    count = bits.to(tz.int32)
    return tz.where(tz.isnan(x), x, (x.bitcast(tz.int32) >> count << count).bitcast(tz.float32))


# Comparisons and logic. A boolean is 0 or 1.


@_for("Equal", "equality", integers=True, attribute="incompatible_shape_error")
def equal(x: tz.Vector, y: tz.Vector) -> Any:
    return x == y


@_for("NotEqual", "equality", integers=True, attribute="incompatible_shape_error")
def not_equal(x: tz.Vector, y: tz.Vector) -> Any:
    return x != y


@_for("Less", integers=True)
def less(x: tz.Vector, y: tz.Vector) -> Any:
    return x < y


@_for("LessEqual", integers=True)
def less_equal(x: tz.Vector, y: tz.Vector) -> Any:
    return x <= y


@_for("Greater", integers=True)
def greater(x: tz.Vector, y: tz.Vector) -> Any:
    return x > y


@_for("GreaterEqual", integers=True)
def greater_equal(x: tz.Vector, y: tz.Vector) -> Any:
    return x >= y


@_for("IsNan")
def is_nan(x: tz.Vector) -> Any:
    return tz.isnan(x)


@_for("IsInf")
def is_infinite(x: tz.Vector) -> Any:
    return tz.abs(x) == math.inf


@_for("IsFinite")
def is_finite(x: tz.Vector) -> Any:
    return tz.abs(x) < math.inf


@_for("LogicalAnd")
def both(x: tz.Vector, y: tz.Vector) -> Any:
    return x * y


@_for("LogicalOr")
def either(x: tz.Vector, y: tz.Vector) -> Any:
    return x + y


@_for("LogicalNot")
def opposite(x: tz.Vector) -> Any:
    return 1 - x


@_for("SelectV2", integers=True)
def select(condition: tz.Vector, x: tz.Vector, y: tz.Vector) -> Any:
    return tz.where(condition != 0, x, y)


# Activations, and gradients. Where TensorFlow multiplies by a mask, so do these, and NaN stays.


@_for("Relu")
def relu(x: tz.Vector) -> Any:
    return tz.where(x < 0, 0.0, x)


@_for("Relu6")
def relu6(x: tz.Vector) -> Any:
    return tz.clamp(x, 0.0, 6.0)


@_for("LeakyRelu", attribute="alpha")
def leaky_relu(x: tz.Vector, alpha: tz.Vector) -> Any:
    return tz.where(x > 0, x, x * alpha)


@_for("Elu")
def elu(x: tz.Vector) -> Any:
    return tz.where(x < 0, tz.expm1(x), x)


@_for("Softplus")
def softplus(x: tz.Vector) -> Any:
    return tz.maximum(x, 0.0) + tz.log1p(tz.exp(-tz.abs(x)))


@_for("ReluGrad", "same_shapes")
def relu_gradient(dy: tz.Vector, x: tz.Vector) -> Any:
    return dy * tz.where(x > 0, 1.0, 0.0)


@_for("Relu6Grad", "same_shapes")
def relu6_gradient(dy: tz.Vector, x: tz.Vector) -> Any:
    return dy * tz.where((x > 0) & (x < 6), 1.0, 0.0)


@_for("LeakyReluGrad", "same_shapes", attribute="alpha")
def leaky_relu_gradient(dy: tz.Vector, x: tz.Vector, alpha: tz.Vector) -> Any:
    return tz.where(x > 0, dy, dy * alpha)


@_for("EluGrad", "same_shapes")
def elu_gradient(dy: tz.Vector, y: tz.Vector) -> Any:
    return tz.where(y < 0, (y + 1) * dy, dy)


@_for("SoftplusGrad", "same_shapes")
def softplus_gradient(dy: tz.Vector, x: tz.Vector) -> Any:
    return dy / (tz.exp(-x) + 1)


@_for("TanhGrad", "same_shapes")
def tanh_gradient(y: tz.Vector, dy: tz.Vector) -> Any:
    return dy * (1 - y * y)


@_for("SigmoidGrad", "same_shapes")
def sigmoid_gradient(y: tz.Vector, dy: tz.Vector) -> Any:
    return dy * y * (1 - y)


@_for("SqrtGrad", "same_shapes")
def sqrt_gradient(y: tz.Vector, dy: tz.Vector) -> Any:
    return tz.where(dy == 0, 0.0, 0.5 * dy / y)


@_for("RsqrtGrad", "same_shapes")
def rsqrt_gradient(y: tz.Vector, dy: tz.Vector) -> Any:
    return tz.where(dy == 0, 0.0, -0.5 * (dy * y) * (y * y))


@_for("ReciprocalGrad InvGrad", "same_shapes")
def reciprocal_gradient(y: tz.Vector, dy: tz.Vector) -> Any:
    return tz.where(dy == 0, 0.0, -dy * (y * y))


# Updates. The results are the new values of the variables, which come first.

USES["AssignAddVariableOp"] = USES["Add"]._replace(family="update")
USES["AssignSubVariableOp"] = USES["Sub"]._replace(family="update")


@_for("ResourceApplyGradientDescent", "update")
def descend(x: tz.Vector, rate: tz.Vector, gradient: tz.Vector) -> Any:
    return x - rate * gradient


@_for("ResourceApplyMomentum", "update", results=2, attribute="use_nesterov")
def momentum_step(x: Any, total: Any, rate: Any, gradient: Any, momentum: Any, nesterov: Any) -> Any:
    total = total * momentum + gradient
    return x - rate * tz.where(nesterov != 0, gradient + total * momentum, total), total


@_for("ResourceApplyKerasMomentum", "update", results=2, attribute="use_nesterov")
def keras_momentum_step(x: Any, step: Any, rate: Any, gradient: Any, momentum: Any, nesterov: Any) -> Any:
    step = step * momentum - rate * gradient
    return x + tz.where(nesterov != 0, step * momentum - rate * gradient, step), step


@_for("ResourceApplyAdagradV2", "update", results=2, attribute="update_slots")
def adagrad_step(x: Any, total: Any, rate: Any, epsilon: Any, gradient: Any, accumulates: Any) -> Any:
    total = tz.where(accumulates != 0, total + gradient * gradient, total)
    return x - rate * gradient / (tz.sqrt(total) + epsilon), total


@_for("ResourceApplyRMSProp", "update", results=3)
def rmsprop_step(
    x: Any, mean_square: Any, step: Any, rate: Any, rho: Any, momentum: Any, epsilon: Any, gradient: Any
) -> Any:
    mean_square += (gradient * gradient - mean_square) * (1 - rho)
    step = step * momentum + rate * gradient / tz.sqrt(mean_square + epsilon)
    return x - step, mean_square, step


@_for("ResourceApplyAdam", "update", results=3, attribute="use_nesterov")
def adam_step(
    x: Any,
    m: Any,
    v: Any,
    beta1_power: Any,
    beta2_power: Any,
    rate: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    gradient: Any,
    nesterov: Any,
) -> Any:
    m += (gradient - m) * (1 - beta1)
    v += (gradient * gradient - v) * (1 - beta2)
    direction = tz.where(nesterov != 0, gradient * (1 - beta1) + beta1 * m, m)
    rate *= tz.sqrt(1 - beta2_power) / (1 - beta1_power)
    return x - direction * rate / (tz.sqrt(v) + epsilon), m, v
