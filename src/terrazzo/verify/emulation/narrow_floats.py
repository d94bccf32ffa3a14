"""Number formats of at most 16 bits, by their NumPy or ml_dtypes names."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.verify.emulation.steps import Lanes, is_nan, look_up, where


def _dtype(name: str) -> Any:
    return np.dtype(getattr(ml_dtypes, name, name))


@functools.cache
def limits_of(name: str) -> Any:
    return (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(_dtype(name))


def bits_of(name: str) -> int:
    return int(limits_of(name).bits)


@functools.cache
def values_of(name: str) -> np.ndarray:
    """The float32 value of each code of the format `name`."""
    dtype = _dtype(name)
    with np.errstate(invalid="ignore"):
        return np.array(np.arange(1 << bits_of(name), dtype=f"u{dtype.itemsize}").view(dtype), np.float32)


def decode(word: Lanes, first_bit: int, name: str) -> Lanes:
    return look_up(word.steps.table(values_of, name), word.field(first_bit, bits_of(name))).view("f32")


def encode(x: Lanes, name: str, saturates: Lanes) -> Lanes:
    """Rounds to a float format of at most 8 bits. Where `saturates`, no finite number overflows."""
    info, x = limits_of(name), x.to("f64")
    largest, infinite, nan = (
        int(np.array(value).astype(_dtype(name)).view(np.uint8))
        for value in (float(info.max), math.inf, math.nan)
    )
    magnitude = abs(x)
    exponent = (magnitude.word(1) >> 20).clamp(1023 + info.minexp, 1023 + info.maxexp)
    last_place = x.steps.join(0, exponent - info.nmant << 20, kind="f64")
    units = (magnitude / last_place).call("rint").minimum(256.0).to("u32")
    code = (exponent - (1023 + info.minexp) << info.nmant) + units
    overflow = where(saturates & (magnitude < math.inf), largest, infinite)
    code = where(code > largest, overflow, code)
    sign = x.field(63, 1) << info.bits - 1
    if name.endswith("fnuz"):  # It has no negative zero.
        sign = where(code == 0, 0, sign)
    return where(is_nan(x), nan if info.bits == 8 else largest, code | sign)
