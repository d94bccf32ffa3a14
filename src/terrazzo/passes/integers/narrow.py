"""Narrowing: does 64-bit integer work in 32 bits wherever ranges show that the result is the same.

Indices are int64, which a GPU adds in two instructions, and compares and divides at much greater cost.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from terrazzo.formats.dtypes import DType, bool_, int32, uint32
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.types import Type
from terrazzo.passes.integers.ranges import COMPARISONS, Bounds, is_within, whole_range
from terrazzo.passes.integers.simplify import Folder

# The low word of these operations' results follows from the low words of their operands.
_WORDWISE = {"add", "sub", "mul", "and", "or", "xor", "select", "broadcast", "permute"}
# These depend on their operands' whole values.
_WHOLE = COMPARISONS | {"min", "max", "div", "rem", "shr"}
_MAX_DEPTH = 16


def narrow_integers(function: Function) -> None:
    """Narrow the scalars and vectors of a kernel in thread IR, in place."""
    _Narrower(function).run()


def _is_wide(var: Var) -> bool:
    return var.type.dtype.bits == 64 and var.type.dtype.is_integer and not var.type.is_pointer


def _word_for(ranges: Iterable[Bounds], dtypes: tuple[DType, ...] = (int32, uint32)) -> DType | None:
    """Return the first of these types that holds all the ranges."""
    ranges = list(ranges)
    return next((each for each in dtypes if all(is_within(one, whole_range(each)) for one in ranges)), None)


def _wrapped(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_wrapped, value))
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


class _Narrower(Folder):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.definitions: dict[Var, Op] = {}
        self.low_words: dict[Var, Var] = {}  # those that are visible here, oldest first
        self.small_sums: set[Op] = set()  # LLVM can turn a counter that does not wrap into pointers
        # The wide variable that each narrowed parameter or result of a control operation stands for.
        self.originals: dict[Var, Var] = {}
        self.shifted = {op.operands[0] for op in function.body.walk() if op.name == "shr"}

    def emit(self, name: str, operands: list[Var], type: Type, **attrs: Any) -> Var:
        result = super().emit(name, operands, type, **attrs)
        self.definitions[result] = self.ops[-1]
        return result

    def cast(self, var: Var, dtype: DType) -> Var:
        return var if var.type.dtype is dtype else self.emit("cast", [var], var.type.with_dtype(dtype))

    def low_word(self, var: Var, depth: int = _MAX_DEPTH) -> Var:
        """Return a wide integer's low 32 bits as an int32, computed in 32 bits as far back as possible."""
        if var not in self.low_words:
            self.low_words[var] = self._low_word(var, depth)
        return self.low_words[var]

    def _low_word(self, var: Var, depth: int) -> Var:
        op, type = self.definitions.get(var) if depth else None, var.type.with_dtype(int32)
        # Where a product's high word is wanted too, one instruction gives both.
        if op is None or (op.name == "mul" and var in self.shifted and not self.fits(var)):
            return self.cast(var, int32)
        if op.name == "const":
            return self.emit("const", [], type, value=_wrapped(op.attrs["value"]))
        if op.name == "cast" and not (source := op.operands[0]).type.dtype.is_float:
            return self.low_word(source, depth - 1) if _is_wide(source) else self.cast(source, int32)
        if op.name in _WORDWISE or (op.name == "shl" and self.ranges.bounds(op.operands[1])[1] < 32):
            operands = [self.low_word(each, depth - 1) if _is_wide(each) else each for each in op.operands]
            return self.emit(
                op.name, operands, type, **op.attrs, **{"in_range": True} if op in self.small_sums else {}
            )
        return self.cast(var, int32)

    def widen(self, word: Var, original: Var) -> None:
        """Replace a wide variable by the 32 bits that hold all of its value."""
        dtype = uint32 if self.ranges.bounds(original)[0] >= 0 else word.type.dtype
        self.replacements[original] = self.cast(self.cast(word, dtype), original.type.dtype)

    def fits(self, var: Var) -> bool:
        return _is_wide(var) and _word_for([self.ranges.bounds(var)]) is not None

    def rewrite(self, block: Block) -> None:
        count = len(self.low_words)
        super().rewrite(block)
        while len(self.low_words) > count:
            self.low_words.popitem()

    def receive(self, variables: list[Var]) -> None:
        for var in variables:
            if var in self.originals:
                self.widen(self.replacements.get(var, var), self.originals[var])
            elif self.fits(var):  # a kernel's parameter
                self.widen(self.cast(var, int32), var)

    def jump(self, op: Op) -> None:
        self.pass_words(op)
        super().jump(op)

    def pass_words(self, op: Op) -> None:
        pairs = zip(op.operands, op.receivers, strict=True)
        op.operands = [self.low_word(var) if to in self.originals else var for var, to in pairs]

    def control(self, op: Op, arm: int | None) -> None:
        for variables in (op.results, op.blocks[0].params):
            for number, var in enumerate(variables):
                if self.fits(var):
                    variables[number] = Var(var.type.with_dtype(int32))
                    self.originals[variables[number]] = var
        if op.name == "loop":
            self.pass_words(op)
        super().control(op, arm)

    def compute(self, op: Op, given: list[Bounds]) -> None:
        if not (op.results and op.operands and _is_wide(op.operands[0]) and self.narrowed(op, given)):
            self.definitions.update(dict.fromkeys(op.results, op))
            super().compute(op, given)

    def narrowed(self, op: Op, given: list[Bounds]) -> bool:
        """Replace an operation on wide operands, if it can be done on words. Return whether it was."""
        result, dtype = op.result, op.result.type.dtype
        if op.name == "cast" and dtype.is_integer and dtype.bits <= 32:
            self.replacements[result] = self.cast(self.low_word(op.operands[0]), dtype)
            return True
        if op.name == "add" and all(
            is_within(each, (0, (1 << 31) - 1)) for each in (*given, self.ranges.bounds(result))
        ):
            self.small_sums.add(op)
        if op.name == "mul" and self.fits(result):
            self.definitions[result] = op
            self.widen(self.low_word(result), result)
            return True
        if op.name not in _WHOLE and not (op.name == "cast" and dtype.is_float):
            return False
        if op.name in ("div", "rem"):  # unsigned division is cheaper, and the least int32 over -1 overflows
            word = _word_for([(given[0][0] - (given[0][0] < 0), given[0][1]), given[1]], (uint32, int32))
        else:
            word = _word_for(given)
        if word is None or (op.name == "shr" and given[1][1] >= 32):
            return False
        operands = [self.cast(self.low_word(var), word) for var in op.operands]
        if dtype is bool_ or dtype.is_float:
            self.replacements[result] = self.emit(op.name, operands, result.type, **op.attrs)
        else:
            self.widen(self.emit(op.name, operands, result.type.with_dtype(word)), result)
        return True
