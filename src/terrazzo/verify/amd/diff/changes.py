"""The differences between two builds of a code object, as text and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from terrazzo.diagnostics import printable
from terrazzo.verify.amd.checker.findings import Doubt, Finding, by_cause, folded, site_json
from terrazzo.verify.amd.isa.instructions import Instruction
from terrazzo.verify.amd.timing.devices import device_of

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
    # By the edit's place in `edits`: the lost findings that it mends, and the gained ones that it causes.
    mends: Mapping[int, Sequence[Finding]] = field(default_factory=dict)
    causes: Mapping[int, Sequence[Finding]] = field(default_factory=dict)
    loop_cycles: tuple[int | None, int | None] = (None, None)  # Estimates, for a pass of the main loop.

    @property
    def status(self) -> str:
        if self.old_name is None or self.new_name is None:
            return "added" if self.new_name else "removed"
        changes = (
            self.old_name != self.new_name,
            self.resources,
            self.mix,
            self.edits,
            self.others,
            self.gained,
            self.lost,
        )
        return "changed" if any(changes) else "unchanged"

    def as_json(self) -> dict[str, Any]:
        return {
            "kernel": self.new_name or self.old_name,
            "old_kernel": self.old_name,
            "chip": self.chip,
            "status": self.status,
            "resources": {name: {"old": old, "new": new} for name, (old, new) in self.resources.items()},
            "mix": {name: {"old": old, "new": new} for name, (old, new) in self.mix.items()},
            "waits_and_barriers": [
                edit.as_json()
                | {verb: [each.site for each in found] for verb, found in self._effects(at).items()}
                for at, edit in enumerate(self.edits)
            ],
            "other_instructions": dict(self.others),
            "estimated_loop_cycles": dict(zip(("old", "new"), self.loop_cycles, strict=True)),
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
            "Waits, barriers and no-ops": self._described_edits(),
            "Findings gained": self.gained if most is None else list(map(folded, by_cause(self.gained))),
            "Findings lost": self.lost if most is None else list(map(folded, by_cause(self.lost))),
            "Undecided": self.undecided,
        }
        counts = {"Findings gained": len(self.gained), "Findings lost": len(self.lost)}
        lines = [f"{printable(names)} ({self.chip}): {self.status}"]
        for title, entries in sections.items():
            shown = entries if title == "Resources" else entries[:most]
            lines += [f"{title} ({counts.get(title, len(entries))}):", *map(str, shown)] if entries else []
            lines += [f"  and {len(entries) - len(shown)} more"] if len(shown) < len(entries) else []
        if self.status == "changed":
            others = ", ".join(f"{count} {verb}" for verb, count in self.others.items())
            lines.append(f"Other instructions: {others or 'the same'}")
        if any(self.loop_cycles):
            old, new = (f"{cycles:,}" if cycles else "no loop" for cycles in self.loop_cycles)
            unchecked = (
                "" if device_of(self.chip).is_calibrated else ", with no measurements to check it against"
            )
            lines.append(f"Cycles of a pass of the main loop: {old} -> {new} (an estimate{unchecked})")
        if unexplained := len(self.lost) - sum(map(len, self.mends.values())) if not is_whole else 0:
            lines.append(f"Findings lost as other instructions moved or changed: {unexplained}")
        if self.kept and not is_whole:
            lines.append(f"Findings in both builds: {self.kept}")
        return "\n".join(lines)

    def _effects(self, at: int) -> dict[str, Sequence[Finding]]:
        return {"mends": self.mends.get(at, ()), "causes": self.causes.get(at, ())}

    def _described_edits(self) -> list[str]:
        """Each edit with what it mends or causes. Those that do either come first."""
        described = []
        for at, edit in enumerate(self.edits):
            described.append(lines := [str(edit)])
            for verb, findings in self._effects(at).items():
                for worst, *repeats in by_cause(findings):
                    more = f" and {len(repeats)} more" if repeats else ""
                    lines.append(
                        f"      {verb} {worst.cause} ({worst.rank}), at {worst.second.address:#x}{more}"
                    )
        return ["\n".join(lines) for lines in sorted(described, key=lambda lines: len(lines) == 1)]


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
