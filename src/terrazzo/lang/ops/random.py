"""Counter-based random numbers: Philox4x32-10, with the seed as its key and the offset as its counter."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import float32, int32, uint32, uint64
from terrazzo.lang.core.promotion import cast, is_constant, operand
from terrazzo.lang.core.values import Value, describe, emit
from terrazzo.lang.errors import CompileError

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
# The largest float32 whose product with 2**31 is below 1.
_TO_UNIT = (1 - 2.0**-24) / 2**31


def _halves(wide: Value) -> tuple[Value, Value]:
    return wide.to(uint32), (wide >> 32).to(uint32)


def _words(value: Any, what: str) -> tuple[Value, Value]:
    """The low and the high word of an integer, in 64-bit two's complement."""
    value = operand(value)
    is_integer = (
        type(value) is int and -(2**63) <= value < 2**64 if is_constant(value) else value.dtype.is_integer
    )
    if not is_integer:
        raise CompileError(f"{what} is {describe(value)}; it should be an integer of at most 64 bits")
    return _halves(cast(value % 2**64 if is_constant(value) else value, uint64))


def philox(counter: tuple[Value, ...], key: tuple[Value, ...]) -> tuple[Value, ...]:
    """Encrypt four uint32 words with a key of two."""
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(word.to(uint64) * factor) for word, factor in zip(counter[::2], _MULTIPLIERS, strict=True)
        )
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = tuple(word + step for word, step in zip(key, _KEY_STEPS, strict=True))
    return counter


def _uniform(word: Value) -> Any:
    signed = word.bitcast(int32)
    return (signed ^ (signed >> 31)).to(float32) * _TO_UNIT


def randint4x(seed: Any, offsets: Any) -> tuple[Any, ...]:
    """Four independent results for each offset, at the cost of one. The first is that of `tz.randint`."""
    zero = cast(0, uint32)
    return philox((*_words(offsets, "offsets"), zero, zero), _words(seed, "seed"))


def rand4x(seed: Any, offsets: Any) -> tuple[Any, ...]:
    """Four independent results for each offset. The first is that of `tz.rand`."""
    return tuple(map(_uniform, randint4x(seed, offsets)))


def randn4x(seed: Any, offsets: Any) -> tuple[Any, ...]:
    """Four independent results for each offset. The first is that of `tz.randn`."""
    uniforms = rand4x(seed, offsets)
    pairs = uniforms[:2], uniforms[2:]
    return tuple(emit("box_muller", (a, b), a.type, phase=phase) for a, b in pairs for phase in (0.0, 0.25))


def randint(seed: Any, offsets: Any) -> Any:
    """A random uint32 for each offset. Seeds and offsets are integers of up to 64 bits, and broadcast."""
    return randint4x(seed, offsets)[0]


def rand(seed: Any, offsets: Any) -> Any:
    """A random float32 for each offset, uniform from 0 up to but not including 1."""
    return rand4x(seed, offsets)[0]


def randn(seed: Any, offsets: Any) -> Any:
    """A random float32 for each offset, normal with mean 0 and variance 1."""
    return randn4x(seed, offsets)[0]
