"""Where an emulated run is to stop, and what it shows there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from terrazzo.verify.emulation.native.rows import POISON

_WORDS_A_LINE, _LDS_LINES = 8, 16


class Breakpoint(NamedTuple):
    """Stops `run_code_object` before the instruction at `address`, when it is reached for the `visit`th time.

    Only the visits of `workgroup` and of its `wave` count, where those are given.
    """

    address: int
    workgroup: int | Sequence[int] | None = None
    wave: int | None = None
    visit: int = 1


@dataclass(frozen=True, eq=False)
class WaveState:
    """An AMD wave's registers and LDS, before the instruction at `address`. Print it for a summary.

    `sgprs` is uint32, `vgprs` and `agprs` are uint32 of [register, lane], and `lds` is uint8. `in_flight`
    names the registers whose loads no wait has covered: they hold their new values here, but not on a chip.
    """

    address: int
    instruction: str
    workgroup: tuple[int, int, int]
    wave: int
    exec: int
    vcc: int
    scc: bool
    m0: int
    sgprs: np.ndarray = field(repr=False)
    vgprs: np.ndarray = field(repr=False)
    agprs: np.ndarray = field(repr=False)
    lds: np.ndarray = field(repr=False)
    in_flight: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"workgroup {self.workgroup}, wave {self.wave}, before {self.address:#x}: {self.instruction}"
        yield f"exec {self.exec:#x}  vcc {self.vcc:#x}  scc {self.scc:d}  m0 {self.m0:#x}"
        if self.in_flight:
            yield f"in flight: {' '.join(self.in_flight)}"
        yield from (f"{f's{at}':<8}{text}" for at, text in _set_lines(self.sgprs))
        for file, registers in (("v", self.vgprs), ("a", self.agprs)):
            for at in np.flatnonzero((registers != POISON).any(1)):
                lanes = registers[at]
                is_uniform = (lanes == lanes[0]).all()
                rest = "in every lane" if is_uniform else f"{_hex(lanes[1:6])} ... {_hex(lanes[-1:])}"
                yield f"{f'{file}{at}':<8}{_hex(lanes[:1])} {rest}"
        lines = list(_set_lines(self.lds[: len(self.lds) & -4].view(np.uint32)))
        yield f"LDS: {len(self.lds)} bytes"
        yield from (f"{4 * at:<#8x}{text}" for at, text in lines[:_LDS_LINES])
        if len(lines) > _LDS_LINES:
            yield f"and {len(lines) - _LDS_LINES} more lines that are set"


def _hex(words: np.ndarray) -> str:
    return " ".join("--------" if word == POISON else f"{word:08x}" for word in words.tolist())


def _set_lines(words: np.ndarray) -> Iterator[tuple[int, str]]:
    """The first index and the text of each line of words in which any has been written."""
    for at in range(0, len(words), _WORDS_A_LINE):
        if ((line := words[at : at + _WORDS_A_LINE]) != POISON).any():
            yield at, _hex(line)
