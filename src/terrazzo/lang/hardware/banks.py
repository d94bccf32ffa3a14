"""The banks of a GPU's shared memory, and the conflicts that an access has in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WORD_BYTES = 4


@dataclass(frozen=True)
class Banks:
    """Shared-memory banks, each of one word a cycle. They serve a wave in *phases*, groups of lanes."""

    count: int
    # Of reads of 8 and 16 bytes, where a chip has more for those.
    count_for_wide_reads: int
    # The lanes of each phase of a 16-byte read among the first 32, where they are not consecutive.
    wide_read_phases: tuple[tuple[int, ...], ...] = ()

    def _serving(self, size: int, is_write: bool) -> tuple[int, int, tuple[tuple[int, ...], ...]]:
        """The words that a lane moves, the banks that serve them, and the phases if they are listed."""
        words = -(-size // WORD_BYTES)
        count = self.count_for_wide_reads if words > 1 and not is_write else self.count
        return words, count, self.wide_read_phases if words == 4 and not is_write else ()

    def first_phase(self, size: int, is_write: bool) -> Sequence[int]:
        """The lanes among the first 32 that are served together with lane 0."""
        words, count, listed = self._serving(size, is_write)
        return listed[0] if listed else range(min(32, count // words))

    def conflicts(self, addresses: Mapping[int, int], size: int, is_write: bool) -> int:
        """The cycles that one instruction loses, given each active lane's address and the bytes it moves."""
        words, count, listed = self._serving(size, is_write)
        phase_of = {lane: number for number, lanes in enumerate(listed) for lane in lanes}
        touched = {
            (
                (lane // 32, phase_of[lane % 32]) if listed else lane // (count // words),
                address // WORD_BYTES + word,
            )
            for lane, address in addresses.items()
            for word in range(words)
        }
        cycles: dict[object, int] = {}
        for (phase, _), sharing in Counter((phase, word % count) for phase, word in touched).items():
            cycles[phase] = max(cycles.get(phase, 1), sharing)
        return sum(cycles.values()) - len(cycles)
