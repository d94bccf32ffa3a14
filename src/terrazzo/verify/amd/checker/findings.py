"""The checker's findings and reports."""

from dataclasses import dataclass
from typing import Any

from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["RULE_NAMES", "Doubt", "Finding", "KernelReport", "Report", "Rule"]


RULE_NAMES: set[str] = set()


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


@dataclass(frozen=True)
class Finding:
    """A hazard: `second` runs too soon after `first`. A rule about one instruction has no `first`."""

    rule: Rule
    first: Instruction | None
    second: Instruction
    message: str
    fix: str

    def as_json(self) -> dict[str, Any]:
        return {
            "rule": self.rule.name,
            "message": self.message,
            "first": site_json(self.first),
            "second": site_json(self.second),
            "fix": self.fix,
            "source": self.rule.source,
        }

    def __str__(self) -> str:
        sites = [_line(instruction) for instruction in (self.first, self.second) if instruction]
        notes = [f"    fix: {self.fix}", f"    source: {self.rule.source}"]
        return "\n".join([f"  {self.rule.name}: {self.message}", *sites, *notes])


@dataclass(frozen=True)
class Doubt:
    """A place where the checker could not decide."""

    instruction: Instruction
    reason: str

    def as_json(self) -> dict[str, Any]:
        return {"reason": self.reason, "instruction": site_json(self.instruction)}

    def __str__(self) -> str:
        return f"  could not decide: {self.reason}\n{_line(self.instruction)}"


def _verdict(findings: object, undecided: object) -> str:
    return "findings" if findings else "could not decide" if undecided else "clean"


@dataclass(frozen=True)
class KernelReport:
    name: str
    chip: str
    instructions: int  # Those that the entry reaches.
    findings: tuple[Finding, ...]
    undecided: tuple[Doubt, ...]

    @property
    def verdict(self) -> str:
        return _verdict(self.findings, self.undecided)

    def describe(self, most: int | None = None) -> str:
        """A heading, then the findings and the doubts, with at most `most` of each rule."""
        count = len(self.findings)
        verdict = f"{count} finding{'s' * (count != 1)}" if count else self.verdict
        groups: dict[str, list[Finding | Doubt]] = {}
        for finding in self.findings:
            groups.setdefault(finding.rule.name, []).append(finding)
        groups["undecided"] = list(self.undecided)
        lines = [f"{self.name} ({self.chip}, {self.instructions} instructions): {verdict}"]
        for name, group in groups.items():
            lines += map(str, group[:most])
            if most is not None and len(group) > most:
                lines.append(f"  {name}: {len(group) - most} more")
        return "\n".join(lines)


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
        result: dict[str, list[dict[str, Any]]] = {"findings": [], "undecided": [], "kernels": []}
        for kernel in self.kernels:
            where = {"kernel": kernel.name, "chip": kernel.chip}
            result["findings"] += (where | finding.as_json() for finding in kernel.findings)
            result["undecided"] += (where | doubt.as_json() for doubt in kernel.undecided)
            result["kernels"].append(
                {**where, "instructions": kernel.instructions, "verdict": kernel.verdict}
            )
        return result

    def __str__(self) -> str:
        return "\n".join(kernel.describe() for kernel in self.kernels)
