"""The source lines of a compile report: what each one costs, and what the passes remarked on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from terrazzo import lang
from terrazzo.diagnostics import printable
from terrazzo.ir.nodes import Function, Location

_LANGUAGE_FOLDER = Path(lang.__file__).parent


def shown_location(location: Location | None) -> Location | None:
    """Return the innermost line that is not in one of the language's own functions, without its callers."""
    while location and location.caller and Path(location.file).is_relative_to(_LANGUAGE_FOLDER):
        location = location.caller
    return location and location._replace(caller=None)


@dataclass
class SourceLine:
    source: str | None  # as "file:line"
    text: str
    instructions: int = 0
    # By kind, such as "global load" or "spill": how many instructions move each number of bytes a thread.
    accesses: dict[str, dict[int, int]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, location: Location | None) -> SourceLine:
        return cls(location.brief, location.text) if location else cls(None, "")

    def count(self, kind: str, width: int) -> None:
        """Count one more access. A width of 0 is unknown."""
        widths = self.accesses.setdefault(kind, {})
        widths[width] = widths.get(width, 0) + 1

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> list[str]:
        def counts(widths: dict[int, int]) -> str:
            listed = sorted(widths.items(), reverse=True)
            return ", ".join(f"{count} x {width} B" if width else str(count) for width, count in listed)

        accesses = "; ".join(f"{kind} {counts(widths)}" for kind, widths in sorted(self.accesses.items()))
        heading = f"{self.instructions or '':5}  {self.source or 'no line'}  {self.text}".rstrip()
        return [
            printable(each) for each in (heading, *(f"{'':9}{x}" for x in (accesses, *self.remarks) if x))
        ]


def remarked_lines(functions: Iterable[Function]) -> list[SourceLine]:
    """List the lines that have remarks, in order."""
    found = Counter(
        (shown_location(location), f"{kind}: {text}")
        for each in functions
        for kind, text, location in each.remarks
    )
    lines: dict[Location | None, SourceLine] = {}
    for (location, text), count in found.items():
        line = lines.setdefault(location, SourceLine.at(location))
        line.remarks.append(text if count == 1 else f"{text} ({count} times)")
    return [lines[location] for location in sorted(lines, key=lambda each: each or ())]
