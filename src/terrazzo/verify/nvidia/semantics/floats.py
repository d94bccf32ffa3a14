"""Float arithmetic. An approximate instruction is well within its bound, but has not a chip's bits."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from terrazzo.verify.emulation.arithmetic import copy_sign, largest, pack, sine, smallest
from terrazzo.verify.emulation.steps import Lanes, fma, is_nan, where
from terrazzo.verify.nvidia.operands import Operands, number
from terrazzo.verify.nvidia.semantics.rounding import (
    MODES,
    flushed,
    rectified,
    rounded,
    saturated,
    two_sum,
    with_error,
)
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.syntax import BITS

HALVES = "f16 f16x2 bf16 bf16x2"
FLOATS = f"f32 f64 {HALVES}"


def elements(bits: Lanes, type: str) -> list[Lanes]:
    """The one or two numbers in a register."""
    element = type.removesuffix("x2")
    if element == type:
        return [number(bits, type)]
    return [number(bits.word(0), element), number(bits.word(1) if element == "f32" else bits >> 16, element)]


def joined(parts: list[Lanes], type: str) -> Lanes:
    """The register that holds the bits of one or two numbers."""
    return parts[0] if len(parts) == 1 else parts[0].steps.join(*parts) if type == "f32x2" else pack(*parts)


def _elementwise(op: Operands, types: list[str], function: Callable[..., Lanes], mode: str = "rn") -> None:
    """Applies `function` to each element, with `.ftz`, `.sat` and `.relu`. `types` are the operands'."""
    (d, *sources), element = op.operands(len(types)), types[0].removesuffix("x2")
    flushes, saturates, rectifies = op.take("ftz"), op.take("sat"), op.name == "fma" and op.take("relu")
    values = [elements(op.bits(each, type), type) for each, type in zip(sources, types[1:], strict=True)]
    results = []
    for numbers in zip(*values, strict=True):
        value = function(*(flushed(each, element) if flushes else each for each in numbers))
        bits = rounded(
            saturated(value) if saturates else rectified(value) if rectifies else value, element, mode
        )
        results.append(rounded(flushed(number(bits, element), element), element) if flushes else bits)
    op.write(d, types[0], joined(results, types[0]))


def _fma_error(result: Lanes, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Boldo and Muller's error of a fused multiply-add."""
    product = a * b
    small, tiny = two_sum(c, fma(a, b, -product))
    large, rest = two_sum(product, small)
    return (large - result) + rest + tiny


# Each operation's number of sources, its function, and something with the sign of its result's error.
_ROUNDED: dict[str, tuple[int, Callable[..., Lanes], Callable[..., Lanes]]] = {
    "add": (2, operator.add, lambda _, a, b: two_sum(a, b)[1]),
    "sub": (2, operator.sub, lambda _, a, b: two_sum(a, -b)[1]),
    "mul": (2, operator.mul, lambda result, a, b: fma(a, b, -result)),
    "fma": (3, fma, _fma_error),
    "mad": (3, fma, _fma_error),
    "div": (2, operator.truediv, lambda result, a, b: fma(-result, b, a) * copy_sign(_one(b), b)),
    "rcp": (1, lambda a: 1.0 / a, lambda result, a: fma(-result, a, 1.0) * copy_sign(_one(a), a)),
    "sqrt": (1, lambda a: a.call("sqrt"), lambda result, a: fma(-result, result, a)),
}
_APPROXIMATE: dict[str, tuple[str, Callable[..., Lanes]]] = {
    "div": ("f32", lambda a, b: a * flushed(1.0 / b, "f32")),
    "rcp": ("f32 f64", lambda a: 1.0 / a),
    "sqrt": ("f32", lambda a: a.call("sqrt")),
    "rsqrt": ("f32 f64", lambda a: 1.0 / a.to("f64").call("sqrt")),
    "ex2": (f"f32 {HALVES}", lambda a: a.call("exp2")),
    "lg2": ("f32", lambda a: a.call("log2")),
    "tanh": (f"f32 {HALVES}", lambda a: a.call("tanh")),
    "sin": ("f32", lambda a: sine(a.to("f64") / math.tau)),
    "cos": ("f32", lambda a: sine(a.to("f64") / math.tau + 0.25)),
}


def _one(like: Lanes) -> Lanes:
    return like.steps.constant(1.0, like.kind)


def _exactly(name: str, type: str, mode: str, *numbers: Lanes) -> Lanes:
    """An operation's result, in a form that one rounding to `type` makes correct."""
    _, function, error_of = _ROUNDED[name]
    # Float32 has enough bits that a 16-bit sum or product may be rounded twice.
    if mode == "rn" and (type in ("f32", "f64") or function is not fma):
        return function(*numbers)
    wide = [each.to("f64") for each in numbers]
    result = function(*wide)
    error = error_of(result, *wide)
    if type == "f64":
        overflows = reduce(operator.and_, (abs(each) < math.inf for each in wide), abs(result) == math.inf)
        error = where(overflows & (wide[-1] != 0.0) if name in ("div", "rcp") else overflows, -result, error)
    if mode == "rm" and name in ("add", "sub", "fma", "mad"):  # An exact zero is negative in this mode.
        result = where(result == 0.0, -function(-wide[0], *wide[1:-1], -wide[-1]), result)
    return with_error(result, error, type, mode)


@instruction(" ".join(_ROUNDED | _APPROXIMATE), floats=True)
def _arithmetic(op: Operands) -> None:
    name = op.name
    if name not in _ROUNDED or (name in _APPROXIMATE and "approx" in op.unread):
        op.need("approx")
        allowed, function = _APPROXIMATE[name]
        _elementwise(op, [op.type(allowed)] * (2 + (name == "div")), function)
        return
    if name == "div" and op.take("full"):
        mode = "rn"
    else:
        mode = op.take(*MODES) or "rn" if name in ("add", "sub", "mul") else op.need(*MODES)
    type, count = op.type("f32 f64" if name in _APPROXIMATE else f"{FLOATS} f32x2"), _ROUNDED[name][0]
    # In mixed precision, all the sources but the last are narrow.
    narrow = op.take("f16", "bf16") if type == "f32" and name in ("add", "sub", "fma") else ""
    types = [type, *[narrow or type] * (count - 1), type]
    _elementwise(op, types, partial(_exactly, name, type.removesuffix("x2"), mode), mode)


@instruction("min max", floats=True)
def _extreme(op: Operands) -> None:
    type, keeps_nan, xors_signs, is_absolute = (
        op.type(FLOATS),
        op.take("NaN"),
        op.take("xorsign"),
        op.take("abs"),
    )

    def extreme(*numbers: Lanes) -> Lanes:
        values = [abs(each) if is_absolute else each for each in numbers]
        if keeps_nan:
            result = reduce(Lanes.minimum if op.name == "min" else Lanes.maximum, values)
        else:
            result = smallest(*values) if op.name == "min" else largest(*values)
        return copy_sign(result, numbers[0].bits ^ numbers[1].bits) if xors_signs else result

    _elementwise(op, [type] * len(op.operands(3, 4)), extreme)


@instruction("abs neg", floats=True)
def _change_sign(op: Operands) -> None:
    type, (d, a) = op.type(FLOATS), op.operands(2)
    if "ftz" in op.unread:
        _elementwise(op, [type] * 2, abs if op.name == "abs" else operator.neg)
        return
    bits, signs = op.bits(a, type), 0x80008000 if type.endswith("x2") else 1 << BITS[type] - 1
    op.write(d, type, bits & ~signs if op.name == "abs" else bits ^ signs)


@instruction("copysign")
def _copy_sign(op: Operands) -> None:
    type, (d, sign, magnitude) = op.type("f32 f64"), op.operands(3)
    op.write(d, type, copy_sign(op.read(magnitude, type), op.read(sign, type)))


_CLASSES: dict[str, Callable[[Lanes], Lanes]] = {
    "finite": lambda x: abs(x) < math.inf,
    "infinite": lambda x: abs(x) == math.inf,
    "number": lambda x: ~is_nan(x),
    "notanumber": is_nan,
    "normal": lambda x: (abs(x) < math.inf) & (flushed(x, x.kind) == x),  # Zero counts as normal.
    "subnormal": lambda x: abs(flushed(x, x.kind)) < abs(x),
}


@instruction("testp")
def _test(op: Operands) -> None:
    test, type, (d, a) = _CLASSES[op.need(*_CLASSES)], op.type("f32 f64"), op.operands(2)
    op.write(d, "pred", test(op.read(a, type)))
