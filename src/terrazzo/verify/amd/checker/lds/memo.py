"""Memoisation for the LDS analysis, since most instructions see the same arrays in every iteration."""

from collections.abc import Callable
from typing import Generic, TypeVar

from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.lds.values import Values
from terrazzo.verify.amd.checker.registers import numbers_in

__all__ = ["Memo"]

Answer = TypeVar("Answer")


class Memo(Generic[Answer]):
    """Caches a function of an instruction and of the values of the registers that `inputs_of` names."""

    def __init__(
        self, compute: Callable[[Effects, Values], Answer], inputs_of: Callable[[Effects], int]
    ) -> None:
        self._compute, self._inputs_of = compute, inputs_of
        self._numbers: dict[Effects, tuple[int, ...]] = {}
        self._answers: dict[tuple[object, ...], tuple[Answer, object]] = {}

    def __call__(self, effects: Effects, values: Values) -> Answer:
        if (numbers := self._numbers.get(effects)) is None:
            numbers = self._numbers[effects] = tuple(numbers_in(self._inputs_of(effects)))
        inputs = list(map(values.known.get, numbers))
        # Integers are not negative. An array is known by its identity, so the entry keeps it alive.
        key = (effects, *[value if type(value) is int else -id(value) for value in inputs])
        if (entry := self._answers.get(key)) is None:
            entry = self._answers[key] = self._compute(effects, values), inputs
        return entry[0]
