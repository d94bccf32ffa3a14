"""Names the edit that mended a finding, or that brought one about."""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from terrazzo.verify.amd.checker.findings import Finding
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.isa.instructions import Instruction, waits_of

_RACES = ("lds-race", "lds-access-in-flight")


def attributed(
    findings: Sequence[Finding],
    program: Program | None,
    edits: Sequence[tuple[Instruction | None, Instruction | None]],
    moved: Mapping[int, int],
) -> dict[int, list[Finding]]:
    """Sorts one build's `findings` by the edit that keeps each out of the other build, which is `program`.

    That is the last wait, barrier or no-op of the fix's kind before the finding's second instruction. `edits`
    are pairs of `program`'s instruction and the first build's, and `moved` maps addresses into `program`.
    """
    if not (findings and edits and program):
        return {}
    edit_at = {ours.address: (at, ours, theirs) for at, (ours, theirs) in enumerate(edits) if ours}
    kept = sorted(moved)
    before = defaultdict[int, list[int]](list)
    for index, successors in program.successors.items():
        for successor in successors:
            before[program.instructions[successor].address].append(program.instructions[index].address)

    def edit_for(finding: Finding) -> int | None:
        # An instruction that has itself been moved gives way to its nearest outer neighbour that has not.
        below = bisect_right(kept, finding.first.address) - 1 if finding.first else -1
        above = bisect_left(kept, finding.second.address)
        if below < 0 or above == len(kept):
            return None
        start, stop = moved[kept[above]], moved[kept[below]]
        # The two accesses of a race may be several laps of a loop apart.
        work, seen = deque([start]), {start} if finding.rule.name in _RACES else {start, stop}
        while work:
            if (edit := edit_at.get(address := work.popleft())) and _helps(finding, *edit[1:]):
                return edit[0]
            work += (earlier := [each for each in before[address] if each not in seen])
            seen.update(earlier)
        return None

    found: dict[int, list[Finding]] = {}
    for finding in findings:
        if (at := edit_for(finding)) is not None:
            found.setdefault(at, []).append(finding)
    return found


def _helps(finding: Finding, ours: Instruction, theirs: Instruction | None) -> bool:
    if ours.opcode.startswith("s_barrier"):
        return finding.rule.name in _RACES
    if finding.counter is None:  # Any instruction is a wait state.
        return finding.rule.name != "lds-race" and (theirs is None or ours.opcode == "s_nop")
    left, before = (dict(waits_of(each)).get(finding.counter) if each else None for each in (ours, theirs))
    return left is not None and (before is None or left < before)
