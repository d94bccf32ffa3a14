"""The simulator's findings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from terrazzo.ir.nodes import Location, Op

Kind = Literal[
    "out-of-bounds",
    "misaligned",
    "uninitialised",
    "race",
    "copy-in-flight",
    "product-in-flight",
    "divergent-barrier",
    "divergent-wave",
    "multicast",
    "endless-loop",
    "deadlock",
    "phase",
]

_PACKAGE = Path(__file__).parents[2]
_OPERATORS = _PACKAGE / "ops"
_FINDINGS_SHOWN = 8


def _calls(location: Location | None) -> Iterator[Location]:
    while location is not None:
        yield location
        location = location.caller


def authors_line(op: Op) -> Location | None:
    """The innermost source line of `op` outside the language itself. Operators count as user code."""
    for location in _calls(op.location):
        file = Path(location.file)
        if not file.is_relative_to(_PACKAGE) or file.is_relative_to(_OPERATORS):
            return location
    return op.location


@dataclass(frozen=True)
class Site:
    """What one thread did, and at which line. `location.caller` leads to the calls that reached it."""

    action: str
    workgroup: tuple[int, int, int]
    thread: int
    location: Location | None

    def __str__(self) -> str:
        lines, how = [f"  thread {self.thread} of workgroup {self.workgroup} {self.action}"], "at"
        for location in _calls(self.location):
            lines += [f"    {how} {location}", f"      {location.text}"]
            how = "called from"
        return "\n".join(lines)


@dataclass(frozen=True)
class Finding:
    """One bug that the simulator found. The first site shows it; a second is the conflicting access."""

    kind: Kind
    kernel: str
    message: str
    sites: tuple[Site, ...]

    def __str__(self) -> str:
        return "\n".join([f"{self.kind} in {self.kernel}: {self.message}", *map(str, self.sites)])


class SimulationError(RuntimeError):
    """Raised when a simulated launch has bugs, which `findings` lists."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(tuple(findings))
        self.findings = tuple(findings)

    def __str__(self) -> str:
        left_out = len(self.findings) - _FINDINGS_SHOWN
        shown = "\n\n".join(map(str, self.findings[:_FINDINGS_SHOWN]))
        return shown + (f"\n\nand {left_out} more in `.findings`" if left_out > 0 else "")


class Findings:
    """The findings of one launch: the first of each kind, for each line or pair of lines."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self._first: dict[object, Finding] = {}

    @property
    def all(self) -> list[Finding]:
        return list(self._first.values())

    def add(self, kind: Kind, message: str, *sites: Site) -> None:
        key = (kind, frozenset(site.location for site in sites))
        self._first.setdefault(key, Finding(kind, self.kernel, message, sites))

    def stop(self, kind: Kind, message: str, *sites: Site) -> NoReturn:
        """Records a finding after which the launch cannot go on, and raises."""
        self.add(kind, message, *sites)
        raise SimulationError(self.all)
