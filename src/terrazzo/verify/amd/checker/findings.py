"""The checker's findings and reports."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from terrazzo.diagnostics import printable
from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["RULE_NAMES", "Doubt", "Finding", "KernelReport", "Report", "Rule"]


RULE_NAMES: set[str] = set()
RANKS = ("high", "medium", "low")  # How likely a finding is to bite.
_LISTED_REPEATS = 6


@dataclass(frozen=True)
class Rule:
    name: str
    source: str

    def __post_init__(self) -> None:
        RULE_NAMES.add(self.name)


def site_json(instruction: Instruction | None) -> dict[str, Any] | None:
    return instruction and {"address": instruction.address, "text": instruction.text}


def _line(instruction: Instruction) -> str:
    return f"    {instruction.address:#07x}  {instruction.text}"


class Window(NamedTuple):
    """The cycles that a finding's two instructions need between them: typically, and under load."""

    typical: int
    slow: int

    def rank(self, cycles: int) -> str:
        return "high" if cycles < self.typical else "medium" if cycles < self.slow else "low"

    def less(self, cycles: int) -> "Window":
        return Window(max(0, self.typical - cycles), max(0, self.slow - cycles))


def cause_of(rule: str, *texts: str | None) -> str:
    """What repeats of a finding share: the rule, and the mnemonics of its instructions."""
    return f"{rule}: {' then '.join(text.split(' ')[0] for text in texts if text)}"


@dataclass(frozen=True)
class Finding:
    """A hazard: `second` runs too soon after `first`. A rule about one instruction has no `first`."""

    rule: Rule
    first: Instruction | None
    second: Instruction
    message: str
    fix: str
    rank: str = "high"
    cycles: int | None = None  # Between the two. None if they are past the window, or if there is none.
    window: Window | None = None
    counter: str | None = None  # The one to wait on, if a wait is the fix or a part of it.
    caveat: str = ""  # Why it ranks lower than its cycles say.
    site: str = ""  # A name for it that stays when code around it moves.

    @property
    def cause(self) -> str:
        return cause_of(self.rule.name, self.first and self.first.text, self.second.text)

    @property
    def urgency(self) -> tuple[int, float]:
        """A key that sorts the likeliest to bite first."""
        return RANKS.index(self.rank), float("inf") if self.cycles is None else self.cycles

    def lowered(self, rank: str, caveat: str) -> "Finding":
        """The finding at no higher a rank than `rank`."""
        return replace(self, rank=rank, caveat=caveat) if RANKS.index(rank) > self.urgency[0] else self

    def as_json(self) -> dict[str, Any]:
        return {
            "rule": self.rule.name,
            "message": self.message,
            "first": site_json(self.first),
            "second": site_json(self.second),
            "fix": self.fix,
            "source": self.rule.source,
            "rank": self.rank,
            "cycles": self.cycles,
            "cause": self.cause,
            "site": self.site,
        }

    def __str__(self) -> str:
        sites = [_line(instruction) for instruction in (self.first, self.second) if instruction]
        notes = {"fix": self.fix, "source": self.rule.source, "rank": self._why(), "site": self.site}
        lines = (f"    {name}: {note}" for name, note in notes.items() if note)
        return "\n".join([f"  {self.rule.name}: {self.message}", *sites, *lines])

    def _why(self) -> str:
        reasons = []
        if self.window and not self.window.slow:
            reasons.append("the second writes only after the first is long done")
        elif self.window:
            typical, slow = self.window
            apart = f"at least {slow}" if self.cycles is None else self.cycles
            needed = f"{typical} to {slow}" if 0 < typical < slow else f"up to {slow}"
            reasons.append(f"{apart} cycle{'s' * (apart != 1)} apart, where {needed} are needed")
        reasons += [self.caveat] if self.caveat else []
        return f"{self.rank} ({'; but '.join(reasons)})" if reasons else self.rank


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups the repeats of each cause. The groups, and the findings in each, come likeliest first."""
    groups: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: finding.urgency):
        groups.setdefault(finding.cause, []).append(finding)
    return list(groups.values())


def folded(group: list[Finding]) -> str:
    """The first finding of a group in full, and the addresses of its repeats."""
    worst, *repeats = group
    listed = ", ".join(f"{finding.second.address:#x}" for finding in repeats[:_LISTED_REPEATS])
    more = ", ..." * (len(repeats) > _LISTED_REPEATS)
    return f"{worst}\n    repeats: {len(repeats)} more, at {listed}{more}" if repeats else str(worst)


@dataclass(frozen=True)
class Doubt:
    """A place where the checker could not decide."""

    instruction: Instruction
    reason: str
    site: str = ""

    @property
    def cause(self) -> str:
        return cause_of("undecided", self.instruction.text)

    def as_json(self) -> dict[str, Any]:
        where = site_json(self.instruction)
        return {"reason": self.reason, "instruction": where, "cause": self.cause, "site": self.site}

    def __str__(self) -> str:
        site = f"\n    site: {self.site}" if self.site else ""
        return f"  could not decide: {self.reason}\n{_line(self.instruction)}{site}"


class Accepted(NamedTuple):
    """A finding or a doubt that no longer counts, since a baseline has it or its site is suppressed."""

    entry: Finding | Doubt
    by: str  # "baseline", or the suppression's site.
    justification: str = ""

    def as_json(self) -> dict[str, Any]:
        return self.entry.as_json() | {"accepted_by": self.by, "justification": self.justification}


def _verdict(findings: object, undecided: object) -> str:
    return "findings" if findings else "could not decide" if undecided else "clean"


@dataclass(frozen=True)
class KernelReport:
    name: str
    chip: str
    instructions: int  # Those that the entry reaches.
    findings: tuple[Finding, ...]
    undecided: tuple[Doubt, ...]
    accepted: tuple[Accepted, ...] = ()

    @property
    def verdict(self) -> str:
        return _verdict(self.findings, self.undecided)

    def describe(self, most: int | None = None) -> str:
        """A heading, then the findings, likeliest first, and the doubts.

        With `most`, repeats of a cause are folded into one entry, and a rule has at most so many entries.
        """
        count = len(self.findings)
        verdict = f"{count} finding{'s' * (count != 1)}" if count else self.verdict
        accepted = f", apart from {len(self.accepted)} accepted" if self.accepted else ""
        lines = [
            f"{printable(self.name)} ({self.chip}, {self.instructions} instructions): {verdict}{accepted}"
        ]
        shown, hidden = Counter[str](), Counter[str]()
        for group in by_cause(self.findings):
            shown[rule := group[0].rule.name] += 1
            if most is None:
                lines += map(str, group)
            elif shown[rule] <= most:
                lines.append(folded(group))
            else:
                hidden[rule] += len(group)
        lines += map(str, doubts := self.undecided[:most])
        hidden["undecided"] = len(self.undecided) - len(doubts)
        return "\n".join([*lines, *(f"  {name}: {more} more" for name, more in hidden.items() if more)])


@dataclass(frozen=True)
class Report:
    """The checker's result for one file: a report for each kernel."""

    kernels: tuple[KernelReport, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for kernel in self.kernels for finding in kernel.findings)

    @property
    def undecided(self) -> tuple[Doubt, ...]:
        return tuple(doubt for kernel in self.kernels for doubt in kernel.undecided)

    @property
    def accepted(self) -> tuple[Accepted, ...]:
        return tuple(accepted for kernel in self.kernels for accepted in kernel.accepted)

    @property
    def verdict(self) -> str:
        """One of "clean", "findings" and "could not decide"."""
        return _verdict(self.findings, self.undecided)

    @property
    def clean(self) -> bool:
        return self.verdict == "clean"

    def refusal(self) -> str:
        """The error text for hazards in a binary that Terrazzo compiled, with the author's remedies."""
        found = "\n".join(kernel.describe(3) for kernel in self.kernels if kernel.findings)
        return (
            f"the checker found hazards in {found}\n"
            "For a race in shared memory or a copy in flight, add tz.barrier() or tz.await_copies(); "
            "tz.simulate names the source lines. Any other finding is a fault of the compiler: please report "
            "it, and meanwhile try other tile sizes or another workgroup size."
        )

    def as_json(self) -> dict[str, list[dict[str, Any]]]:
        result: dict[str, list[dict[str, Any]]] = {
            "findings": [],
            "undecided": [],
            "accepted": [],
            "kernels": [],
        }
        for kernel in self.kernels:
            where = {"kernel": kernel.name, "chip": kernel.chip}
            result["findings"] += (where | finding.as_json() for finding in kernel.findings)
            result["undecided"] += (where | doubt.as_json() for doubt in kernel.undecided)
            result["accepted"] += (where | accepted.as_json() for accepted in kernel.accepted)
            result["kernels"].append(
                {**where, "instructions": kernel.instructions, "verdict": kernel.verdict}
            )
        return result

    def __str__(self) -> str:
        return "\n".join(kernel.describe() for kernel in self.kernels)
