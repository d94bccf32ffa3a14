"""Rounds exact results to PTX's float types, in each of its modes.

A result that float64 cannot hold is given as its nearest float64 and an error, of which only the sign counts.
"""

from terrazzo.verify.emulation.arithmetic import copy_sign
from terrazzo.verify.emulation.steps import Lanes, is_nan, where
from terrazzo.verify.nvidia.operands import number
from terrazzo.verify.nvidia.syntax import BITS

MODES = ("rn", "rz", "rm", "rp")


def two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and its exact error (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _directed(nearest: Lanes, width: int, is_low: Lanes, is_high: Lanes, mode: str) -> Lanes:
    """Moves the bits of the nearest float by one place, if that float is on the wrong side for `mode`."""
    is_negative = nearest.field(width - 1, 1, signed=True).bits
    shrinks = where(is_negative, is_low if mode != "rm" else 0, is_high if mode != "rp" else 0)
    grows = where(is_negative, is_high if mode == "rm" else 0, is_low if mode == "rp" else 0)
    return nearest + (shrinks - grows).view("i32").to(nearest.kind)


def with_error(value: Lanes, error: Lanes, type: str, mode: str) -> Lanes:
    """Rounds to float64: by `mode` if that is the `type`, and otherwise to odd, so as to round only once."""
    is_low, is_high = error > 0.0, error < 0.0
    if type == "f64":
        return value if mode == "rn" else _directed(value.bits, 64, is_low, is_high, mode).view("f64")
    return (_directed(value.bits, 64, is_low, is_high, "rz") | ((is_low | is_high) & 1).to("u64")).view("f64")


def rounded(value: Lanes, type: str, mode: str = "rn") -> Lanes:
    """The bits of a float32 or float64 as a `type`. A NaN becomes the canonical one, but in float64."""
    if type == "f64":
        return value.to(type).bits
    if type == "f32":
        nearest = value.to(type).call("canonical").bits
    else:
        nearest = where(is_nan(value), 0x7FFF, value.call(f"to_{type}"))
    if mode == "rn" or value.kind == type:
        return nearest
    back = number(nearest, type).to(value.kind)
    return _directed(nearest, BITS[type], back < value, back > value, mode)


def flushed(x: Lanes, type: str) -> Lanes:
    """Makes a number of `type` zero, with its sign, if it is subnormal."""
    if type in ("f32", "bf16"):
        return x.call("flush", 0)
    least = 2.0**-14 if type == "f16" else 2.0**-1022
    return where(abs(x) < least, copy_sign(x.steps.constant(0.0, x.kind), x), x)


def saturated(x: Lanes) -> Lanes:
    """Clamps to [0, 1], as `.sat` does. NaN gives 0."""
    return where(x > 0.0, x.minimum(1.0), 0.0)


def rectified(x: Lanes) -> Lanes:
    return where(x <= 0.0, 0.0, x)
