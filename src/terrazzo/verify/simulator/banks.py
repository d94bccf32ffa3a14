"""Counts the cycles that accesses to shared memory lose to bank conflicts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from terrazzo.ir.nodes import Location
from terrazzo.lang.hardware.banks import WORD_BYTES, Banks
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.findings import authors_line

_WIDEST_ACCESS = 16
_IDLE = np.iinfo(np.int32).max
_PATTERNS_KEPT = 1 << 16


@dataclass(frozen=True)
class BankConflicts:
    """The shared-memory bank conflicts of one source line's reads or writes, summed over waves."""

    location: Location | None
    is_write: bool
    is_in_loop: bool
    instructions: int
    lost_cycles: int

    def __str__(self) -> str:
        kind = f"{'writes' if self.is_write else 'reads'}{' in a loop' * self.is_in_loop}"
        return f"{self.location}: {self.instructions:,} {kind} lose {self.lost_cycles:,} cycles"


def _lost_cycles(banks: Banks, pattern: bytes, width: int, is_write: bool) -> int:
    """The cycles that one instruction loses. `pattern` has each lane's word address, as an int32."""
    words = np.frombuffer(pattern, np.int32).tolist()
    addresses = {lane: word * WORD_BYTES for lane, word in enumerate(words) if word != _IDLE}
    return banks.conflicts(addresses, width, is_write)


class BankCounter:
    def __init__(self, banks: Banks, wave_size: int) -> None:
        self.wave_size = wave_size
        self.instructions = Counter[tuple[Step, bool]]()
        self.lost_cycles = Counter[tuple[Step, bool]]()
        self._lost = lru_cache(_PATTERNS_KEPT)(partial(_lost_cycles, banks))

    def count(self, step: Step, is_write: bool, issuers: Array, addresses: Array, size: int) -> None:
        """Counts a step's conflicts. An issuer is lane + wave size * the number of its instruction."""
        width = min(_WIDEST_ACCESS, size & -size)
        table = np.full((int(issuers.max()) // self.wave_size + 1, self.wave_size), _IDLE, np.int32)
        table.reshape(-1)[issuers] = addresses // WORD_BYTES
        lowest = table.min(axis=1, keepdims=True)
        # Moving every address by whole words changes no conflict.
        table = np.where(table == _IDLE, _IDLE, table - lowest)[lowest[:, 0] != _IDLE]
        patterns = Counter(table.view(f"V{4 * self.wave_size}")[:, 0].tolist())
        lost = sum(self._lost(pattern, width, is_write) * count for pattern, count in patterns.items())
        self.instructions[step, is_write] += len(table) * (size // width)
        self.lost_cycles[step, is_write] += lost * (size // width)

    def by_line(self) -> list[BankConflicts]:
        """The source lines that have bank conflicts, the worst first."""
        totals: dict[tuple[Location | None, bool, bool], tuple[int, int]] = {}
        for (step, is_write), instructions in self.instructions.items():
            line = authors_line(step.op), is_write, step.is_in_loop
            before = totals.get(line, (0, 0))
            totals[line] = before[0] + instructions, before[1] + self.lost_cycles[step, is_write]
        lines = [BankConflicts(*line, *counts) for line, counts in totals.items() if counts[1]]
        return sorted(lines, key=lambda line: -line.lost_cycles)
