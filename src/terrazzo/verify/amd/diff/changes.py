"""The differences between two builds of a code object, as text and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from terrazzo.verify.amd.checker.findings import Doubt, Finding, site_json
from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["Diff", "Edit", "KernelDiff"]


class Edit(NamedTuple):
    """A wait, a barrier or a no-op that was added, removed or changed."""

    old: Instruction | None
    new: Instruction | None
    before: Instruction | None  # The next instruction that does work.

    def as_json(self) -> dict[str, Any]:
        return {name: site_json(instruction) for name, instruction in self._asdict().items()}

    def __str__(self) -> str:
        sides = [side for side in (self.old, self.new) if side]
        sign = "~" if len(sides) == 2 else "+" if self.new else "-"
        context = f"    before {self.before.text}" if self.before else ""
        return f"  {sign} {sides[-1].address:#07x}  {' -> '.join(side.text for side in sides)}{context}"


@dataclass(frozen=True)
class KernelDiff:
    chip: str
    old_name: str | None  # None for a kernel that was added...
    new_name: str | None  # ...or removed.
    resources: Mapping[str, tuple[object, object]]  # These three hold only what changed, as (old, new).
    mix: Mapping[str, tuple[int, int]]
    edits: Sequence[Edit]
    others: Mapping[str, int]  # How many other instructions were "added", "removed" and "changed".
    gained: Sequence[Finding]
    lost: Sequence[Finding]
    kept: int
    undecided: Sequence[Doubt]  # In the new build.

    @property
    def status(self) -> str:
        if self.old_name is None or self.new_name is None:
            return "added" if self.new_name else "removed"
        changes = (self.old_name != self.new_name, self.resources, self.mix, self.edits, self.others)
        return "changed" if any(changes) else "unchanged"

    def as_json(self) -> dict[str, Any]:
        return {
            "kernel": self.new_name or self.old_name,
            "old_kernel": self.old_name,
            "chip": self.chip,
            "status": self.status,
            "resources": {name: {"old": old, "new": new} for name, (old, new) in self.resources.items()},
            "mix": {name: {"old": old, "new": new} for name, (old, new) in self.mix.items()},
            "waits_and_barriers": [edit.as_json() for edit in self.edits],
            "other_instructions": dict(self.others),
            "findings_gained": [finding.as_json() for finding in self.gained],
            "findings_lost": [finding.as_json() for finding in self.lost],
            "findings_kept": self.kept,
            "undecided": [doubt.as_json() for doubt in self.undecided],
        }

    def describe(self, most: int | None = None) -> str:
        """The kernel's changes as text, with at most `most` entries in each section."""
        names = " -> ".join(dict.fromkeys(filter(None, (self.old_name, self.new_name))))
        is_whole = self.status in ("added", "removed")
        sections: dict[str, Sequence[object]] = {
            "Resources": [
                f"  {name}: {' -> '.join(str(side) for side in sides if side is not None)}"
                for name, sides in self.resources.items()
            ],
            "Instruction mix": [
                f"  {name}: {old} -> {new} ({new - old:+})" for name, (old, new) in self.mix.items()
            ],
            "Waits, barriers and no-ops": self.edits,
            "Findings gained": self.gained,
            "Findings lost": self.lost,
            "Undecided": self.undecided,
        }
        lines = [f"{names} ({self.chip}): {self.status}"]
        for title, entries in sections.items():
            shown = entries if title == "Resources" else entries[:most]
            lines += [f"{title} ({len(entries)}):", *map(str, shown)] if entries else []
            lines += [f"  and {len(entries) - len(shown)} more"] if len(shown) < len(entries) else []
        if self.status == "changed":
            counts = ", ".join(f"{count} {verb}" for verb, count in self.others.items())
            lines.append(f"Other instructions: {counts or 'the same'}")
        if self.kept and not is_whole:
            lines.append(f"Findings in both builds: {self.kept}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Diff:
    kernels: Sequence[KernelDiff]
    elsewhere: Sequence[str]  # What changed outside the kernels.

    @property
    def verdict(self) -> str:
        """One of "findings" (some were gained), "could not decide" (about what changed) and "clean"."""
        if any(kernel.gained for kernel in self.kernels):
            return "findings"
        # A kernel that is the same may call a function that is not.
        undecided = any(k.undecided and (self.elsewhere or k.status != "unchanged") for k in self.kernels)
        return "could not decide" if undecided else "clean"

    def as_json(self) -> dict[str, Any]:
        kernels = [kernel.as_json() for kernel in self.kernels]
        return {"verdict": self.verdict, "kernels": kernels, "elsewhere": list(self.elsewhere)}

    def describe(self, most: int | None = None) -> str:
        return "\n".join([*(kernel.describe(most) for kernel in self.kernels), *self.elsewhere])

    def __str__(self) -> str:
        return self.describe()
