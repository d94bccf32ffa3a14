"""Findings that a maintainer has accepted: those of an earlier run, and suppressed sites."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from terrazzo.verify.amd.checker.findings import RANKS, Accepted, Doubt, Finding, KernelReport
from terrazzo.verify.amd.isa.code_object import Source

SITE_DIGITS = 12
_SITE = re.compile(rf"\s*([0-9a-f]{{{SITE_DIGITS}}}|0x[0-9a-f]{{1,16}})(?:[\s:,;#]+(.*?))?\s*", re.IGNORECASE)
_MOST_BYTES = 1 << 30

BaselineSource = str | os.PathLike[str] | Mapping[str, Any]


class _Known(NamedTuple):
    site: str
    cause: str
    rank: int  # Its place in RANKS.


class Baseline:
    """The findings and doubts of an earlier run, by kernel and chip."""

    def __init__(self, report: Mapping[str, Any]) -> None:
        self._files = {kernel.get("file") for kernel in report["kernels"]}
        # For each kernel and chip, by file: hand-written kernels often share a name.
        self._known = defaultdict[tuple[str, str], dict[str | None, list[_Known]]](dict)
        for kernel in report["kernels"]:
            self._known[kernel["kernel"], kernel["chip"]][kernel.get("file")] = []
        for entry in (*report["findings"], *report["undecided"], *report["accepted"]):
            if (rank := entry.get("rank", "high")) not in RANKS:
                raise ValueError(f"a rank is {rank!r:.40}, and not one of {', '.join(RANKS)}")
            known = self._known[entry["kernel"], entry["chip"]].setdefault(entry.get("file"), [])
            known.append(_Known(str(entry["site"]), str(entry["cause"]), RANKS.index(rank)))

    @classmethod
    def of(cls, source: "BaselineSource | Baseline | None") -> "Baseline":
        if isinstance(source, Baseline):
            return source
        if source is None:
            source = dict.fromkeys(("kernels", "findings", "undecided", "accepted"), ())
        if not isinstance(source, str | os.PathLike | Mapping):
            raise TypeError(f"baseline is a {type(source).__name__}, but should be a path or a mapping")
        try:
            return cls(source if isinstance(source, Mapping) else json.loads(_read(source)))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            name = "given" if isinstance(source, Mapping) else os.fspath(source)
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"the baseline {name} is no report of the checker ({why}): "
                "write one with `terrazzo check --json FILE... > baseline.json`"
            ) from None

    def entries(self, source: Source, report: KernelReport) -> list[_Known]:
        """What the baseline has for a kernel in this file or, if it never saw the path, in the likest one."""
        file = None if isinstance(source, bytes) else os.fspath(source)
        known = self._known.get((report.name, report.chip), {})
        if file in self._files or not known:
            return known.get(file, [])
        sites = {entry.site for entry in report.findings} | {entry.site for entry in report.undecided}

        def likeness(other: str | None) -> tuple[int, int]:
            return _shared_ending(file, other), -len(sites ^ {entry.site for entry in known[other]})

        return known[max(known, key=likeness)]


def _shared_ending(*paths: str | None) -> int:
    """How many of their last parts two paths share, whichever system wrote them."""
    pairs = zip(*(reversed(PureWindowsPath(path or "").parts) for path in paths), strict=False)
    return len([*takewhile(lambda parts: parts[0] == parts[1], pairs)])


def _read(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise ValueError(f"it has over {_MOST_BYTES} bytes")
    return data


def suppressions(lines: Iterable[str], origin: str = "suppress") -> dict[str, str]:
    """Parses lines of a site or an address, then a justification. Skips blank lines and `#` comments."""
    found = {}
    for line in [lines] if isinstance(lines, str) else lines:
        if not isinstance(line, str):
            raise TypeError(f"{origin} has {line!r:.80}, but should have strings")
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if not (match := _SITE.fullmatch(line)):
            raise ValueError(
                f"{origin} has {line.strip()!r:.80}, but should have a finding's site ({SITE_DIGITS} hex "
                "digits) or the address of its second instruction (such as 0x4ad0), then any reason"
            )
        site = match[1].lower()
        found[hex(int(site, 16)) if site.startswith("0x") else site] = match[2] or ""
    return found


def read_suppressions(path: Path) -> dict[str, str]:
    try:
        return suppressions(_read(path).decode("utf-8-sig").splitlines(), str(path))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None


def accept(report: KernelReport, known: list[_Known], suppressed: Mapping[str, str]) -> KernelReport:
    """Moves the suppressed findings and doubts, and those that are `known`, to the report's `accepted`.

    A known entry stands for one finding, of no higher rank: that at its site or else one of its cause, so
    that a build with other registers brings nothing new, and one more repeat does.
    """
    if not known and not suppressed:
        return report
    entries: list[Finding | Doubt] = [*sorted(report.findings, key=lambda f: f.urgency), *report.undecided]
    accepted: dict[str, Accepted] = {}
    for key in ("site", "cause"):
        unused = defaultdict[str, list[_Known]](list)
        for each in sorted(known, key=lambda each: each.rank):
            unused[getattr(each, key)].append(each)
        for entry in entries:
            rank, alike = entry.urgency[0] if isinstance(entry, Finding) else 0, unused[getattr(entry, key)]
            if entry.site not in accepted and alike and alike[0].rank <= rank:
                del alike[0]
                accepted[entry.site] = Accepted(entry, "baseline")
        known = [each for alike in unused.values() for each in alike]
    for entry in entries:
        at = entry.second if isinstance(entry, Finding) else entry.instruction
        for site in filter(suppressed.__contains__, (hex(at.address), entry.site)):
            accepted[entry.site] = Accepted(entry, site, suppressed[site])
    return replace(
        report,
        findings=tuple(finding for finding in report.findings if finding.site not in accepted),
        undecided=tuple(doubt for doubt in report.undecided if doubt.site not in accepted),
        accepted=tuple(accepted.values()),
    )
