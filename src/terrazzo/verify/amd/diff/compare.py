"""Pairs the kernels of two builds, and the instructions of each pair."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from terrazzo.verify.amd.checker import Doubt, Finding
from terrazzo.verify.amd.checker.check import check_program, launched_with, program_of
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.diff.attribution import attributed
from terrazzo.verify.amd.diff.changes import Diff, Edit, KernelDiff
from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel, Source, read_code_objects
from terrazzo.verify.amd.isa.disassembler import disassemble
from terrazzo.verify.amd.isa.instructions import Instruction
from terrazzo.verify.amd.isa.resources import resources_of
from terrazzo.verify.amd.timing.loops import loop_cycles

try:
    from rapidfuzz.distance import Indel
except ModuleNotFoundError:
    raise ImportError('rapidfuzz is missing: run pip install ".[gpu]" in the Terrazzo checkout') from None

__all__ = ["diff_code_objects"]

_ORDERING = ("s_wait", "s_barrier", "s_nop", "v_nop", "s_sleep")
_PADDING = ("s_code_end", "s_nop 0")
_MOST_INSTRUCTIONS = 100_000  # Aligning takes a bit for each pair of them.
_REGISTER_COUNT_BITS = 0x3FF  # Of RSRC1. They are shown as counts.

_Pair = tuple[Instruction | None, Instruction | None]


class _Build(NamedTuple):
    name: str | None = None
    resources: dict[str, object] | None = None
    instructions: Sequence[Instruction] = ()
    findings: Sequence[Finding] = ()
    undecided: Sequence[Doubt] = ()
    program: Program | None = None
    kernel: Kernel | None = None


def diff_code_objects(old: Source | None, new: Source | None, workgroup_size: int | None = None) -> Diff:
    """Compares two code objects or bundles, each given by its path or its bytes. None stands for no file.

    `workgroup_size` is as for `check_code_object`.
    """
    before, after = ([] if source is None else read_code_objects(source) for source in (old, new))
    pairs = _paired(*([kernel for found in side for kernel in found.kernels] for side in (before, after)))
    kernels = [
        _compare(chip, _build(first, before, workgroup_size), _build(second, after, workgroup_size))
        for chip, first, second in pairs
    ]
    parts = {"constants or variables": _data, "functions that are not kernels": _functions}
    elsewhere = [
        f"Outside the kernels, {name} changed"
        for name, part in parts.items()
        if before and after and list(map(part, before)) != list(map(part, after))
    ]
    return Diff(kernels, elsewhere)


def _data(found: CodeObject) -> dict[str, bytes]:
    return {name: contents for name, contents in found.data.items() if contents}


def _functions(found: CodeObject) -> dict[str, bytes]:
    return {name: found.read(at.start, at.stop - at.start) for name, at in found.callees.items()}


def _paired(old: list[Kernel], new: list[Kernel]) -> Iterator[tuple[str, Kernel | None, Kernel | None]]:
    for chip in dict.fromkeys(kernel.chip for kernel in old + new):
        removed, added = [kernel for kernel in old if kernel.chip == chip], []
        for kernel in (kernel for kernel in new if kernel.chip == chip):
            if same := next((other for other in removed if other.name == kernel.name), None):
                removed.remove(same)
                yield chip, same, kernel
            else:
                added.append(kernel)
        if len(removed) == len(added) == 1:  # It was renamed.
            yield chip, removed[0], added[0]
        else:
            yield from ((chip, kernel, None) for kernel in removed)
            yield from ((chip, None, kernel) for kernel in added)


def _build(kernel: Kernel | None, code_objects: Sequence[CodeObject], workgroup_size: int | None) -> _Build:
    if kernel is None:
        return _Build()
    instructions, descriptor = disassemble(kernel), kernel.descriptor
    home = next(found for found in code_objects if any(each is kernel for each in found.kernels))
    program = program_of(launched_with(kernel, workgroup_size), tuple(instructions), home)
    report = check_program(program, None)
    while instructions and (instructions[-1].text in _PADDING or instructions[-1].words == (0,)):
        instructions.pop()
    _, *called = program.functions.decoded.values()
    instructions += itertools.chain.from_iterable(called)
    if len(instructions) > _MOST_INSTRUCTIONS:
        raise ValueError(
            f"{kernel.name} has {len(instructions)} instructions; the limit is {_MOST_INSTRUCTIONS}"
        )
    resources: dict[str, object] = {
        "instructions": len(instructions),
        **resources_of(kernel),
        "RSRC1": hex(descriptor.rsrc1 & ~_REGISTER_COUNT_BITS),
        "RSRC2": hex(descriptor.rsrc2),
        "RSRC3": hex(descriptor.rsrc3),
        "properties": hex(descriptor.properties),
        **{f"argument at {a.offset}": f"{a.name} {a.kind}[{a.size}]".strip() for a in kernel.arguments},
    }
    return _Build(kernel.name, resources, instructions, report.findings, report.undecided, program, kernel)


def _compare(chip: str, old: _Build, new: _Build) -> KernelDiff:
    before, after = old.resources or {}, new.resources or {}
    both = bool(before and after)
    resources = {
        name: (before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
        and (both or not name.startswith(("argument", "RSRC", "properties")))
    }
    had, has = (Counter(i.opcode for i in build.instructions) for build in (old, new))
    changed = [opcode for opcode in had | has if had[opcode] != has[opcode]] if both else []
    changed.sort(key=lambda opcode: (-abs(had[opcode] - has[opcode]), opcode))
    mix = {opcode: (had[opcode], has[opcode]) for opcode in changed}

    pairs = list(_aligned(old.instructions, new.instructions)) if both else []
    moved = {first.address: second.address for first, second in pairs if first and second}
    edits, others = _edits(pairs, moved)
    lost, gained = _unmatched(old.findings, new.findings, moved, was_rewritten=bool(others))
    back = {address: origin for origin, address in moved.items()}
    mends = attributed(lost, new.program, [(edit.new, edit.old) for edit in edits], moved)
    causes = attributed(gained, old.program, [(edit.old, edit.new) for edit in edits], back)
    kept = len(new.findings) - len(gained)
    return KernelDiff(
        chip,
        old.name,
        new.name,
        resources,
        mix,
        edits,
        others,
        gained,
        lost,
        kept,
        new.undecided,
        mends,
        causes,
        (_loop_cycles(old), _loop_cycles(new)) if edits or others else (None, None),
    )


def _loop_cycles(build: _Build) -> int | None:
    return loop_cycles(build.kernel, build.instructions) if build.kernel else None


def _aligned(old: Sequence[Instruction], new: Sequence[Instruction]) -> Iterator[_Pair]:
    """Aligns two listings by opcode, so that another register allocation hides no other change."""
    numbers: dict[str, int] = {}
    names = ([i.text if i.opcode.startswith(_ORDERING) else i.opcode for i in side] for side in (old, new))
    tokens = [[numbers.setdefault(name, len(numbers)) for name in side] for side in names]
    at_old = at_new = 0
    for block in Indel.opcodes(*tokens).as_matching_blocks():
        removed, added = list(old[at_old : block.a]), list(new[at_new : block.b])
        for instruction in removed:  # A wait whose count changed is one edit, not two.
            same = next((other for other in added if other.opcode == instruction.opcode), None)
            added = [other for other in added if other is not same]
            yield instruction, same
        yield from zip(itertools.repeat(None), added)
        at_old, at_new = block.a + block.size, block.b + block.size
        yield from zip(old[block.a : at_old], new[block.b : at_new], strict=True)


def _edits(pairs: Sequence[_Pair], moved: dict[int, int]) -> tuple[list[Edit], dict[str, int]]:
    edits, others, working = [], Counter[str](), None
    for old, new in reversed(pairs):
        either = new or old
        assert either
        differs = not (old and new and _is_same(old, new, moved))
        if not either.opcode.startswith(_ORDERING):
            working = new or working
            others["changed" if old and new else "added" if new else "removed"] += differs
        elif differs:
            edits.append(Edit(old, new, working))
    return edits[::-1], {verb: others[verb] for verb in ("added", "removed", "changed") if others[verb]}


def _is_same(old: Instruction, new: Instruction, moved: dict[int, int]) -> bool:
    if old.branch_target is None or old.branch_target not in moved or new.branch_target is None:
        return old.words == new.words or old.text == new.text
    return moved[old.branch_target] == new.branch_target


def _unmatched(
    old: Sequence[Finding], new: Sequence[Finding], moved: dict[int, int], was_rewritten: bool
) -> tuple[list[Finding], list[Finding]]:
    """The findings lost and gained. They match by address or, in rewritten code, by their opcodes."""

    def opcodes(finding: Finding) -> Hashable:
        return finding.rule, finding.first and finding.first.opcode, finding.second.opcode

    old_sites = [(finding.rule, moved.get(finding.second.address)) for finding in old]
    new_sites = [(finding.rule, finding.second.address) for finding in new]
    lost, gained = _excess(old, old_sites, new_sites), _excess(new, new_sites, old_sites)
    if not was_rewritten:
        return lost, gained
    old_opcodes, new_opcodes = list(map(opcodes, lost)), list(map(opcodes, gained))
    return _excess(lost, old_opcodes, new_opcodes), _excess(gained, new_opcodes, old_opcodes)


def _excess(
    findings: Sequence[Finding], keys: Sequence[Hashable], others: Sequence[Hashable]
) -> list[Finding]:
    """The findings that remain after each key in `others` has cancelled one finding with that key."""
    left, excess = Counter(others), []
    for finding, key in zip(findings, keys, strict=True):
        left[key] -= 1
        if left[key] < 0:
            excess.append(finding)
    return excess
