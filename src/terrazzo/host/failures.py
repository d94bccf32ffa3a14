"""Turns a kernel's failure on a device into the exception that the CPU would have raised."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.formats.dtypes import DTYPES, DType
from terrazzo.ir.nodes import Op
from terrazzo.ir.spec import ERRORS
from terrazzo.targets.cpu.abi import MESSAGE_BYTES

_ERRORS = {error.__name__: error for error in ERRORS}


class Failure(NamedTuple):
    """What a `fail` operation raises. Each None among the parts stands for a value."""

    error: str
    parts: Sequence[str | None]
    dtypes: Sequence[str]

    @classmethod
    def of(cls, op: Op) -> Failure:
        return cls(op.attrs["error"], op.attrs["parts"], [var.type.dtype.name for var in op.operands])

    def with_values(self, values: Sequence[float]) -> Exception:
        shown = (_shown(value, DTYPES[name]) for value, name in zip(values, self.dtypes, strict=True))
        text = "".join(next(shown) if part is None else part for part in self.parts)
        return _ERRORS[self.error](text.encode()[: MESSAGE_BYTES - 1].decode(errors="replace"))

    def with_words(self, words: Sequence[int]) -> Exception:
        """Each value is in the low bytes of a word, as in an error record."""
        pairs = zip(words, self.dtypes, strict=False)
        return self.with_values([_from_word(word, DTYPES[name]) for word, name in pairs])


def raise_first(failures: Sequence[BaseException]) -> None:
    """The others become notes on it."""
    if failures:
        first, *others = failures
        for other in others:
            first.add_note(
                "\n".join([f"Also {type(other).__name__}: {other}", *getattr(other, "__notes__", ())])
            )
        raise first


def _from_word(word: int, dtype: DType) -> float:
    data = word.to_bytes(8, "little")[: dtype.itemsize]
    if dtype.is_float:
        return float(*struct.unpack("<d" if dtype.bits == 64 else "<f", data))
    return int.from_bytes(data, "little", signed=dtype.kind == "int")


def _shown(value: float, dtype: DType) -> str:
    """As C's printf shows it."""
    if not dtype.is_float:
        return str(int(value))
    return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else f"{float(value):g}"
