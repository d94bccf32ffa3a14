"""Runs every analysis over a kernel."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from terrazzo.verify.amd.checker.baseline import SITE_DIGITS, Baseline, BaselineSource, accept, suppressions
from terrazzo.verify.amd.checker.declarations import check_declarations
from terrazzo.verify.amd.checker.findings import RULE_NAMES, Doubt, Finding, KernelReport, Report
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.forwarding import check_forwarding
from terrazzo.verify.amd.checker.in_flight import check_in_flight, check_scalar_forwarding, check_tensor_queue
from terrazzo.verify.amd.checker.lds import MOST_THREADS, check_lds
from terrazzo.verify.amd.checker.modes import modes_of
from terrazzo.verify.amd.checker.wait_states import check_gaps
from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel, Source, read_code_objects
from terrazzo.verify.amd.isa.disassembler import MAX_CODE_BYTES, disassemble
from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["check_code_object", "check_kernel", "rules_named"]


def check_code_object(
    source: Source,
    kernel_name: str | None = None,
    dynamic_lds: int | None = None,
    ignore: Iterable[str] = (),
    baseline: BaselineSource | Baseline | None = None,
    suppress: Iterable[str] = (),
    workgroup_size: int | None = None,
) -> Report:
    """Checks every kernel, or the named one, of a code object or a bundle, given by its path or its bytes.

    `dynamic_lds` is the bytes of LDS that the launch adds to the descriptor's. Without it, a kernel that
    declares none is taken to get what it needs, and any other to get nothing more. `ignore` names rules.
    What the `baseline` (the output of `terrazzo check --json`, or its path) has already, and the sites in
    `suppress`, move to the report's `accepted`. `workgroup_size` is the threads of a 1-D launch, and
    overrides the metadata.
    """
    if dynamic_lds is not None and (not isinstance(dynamic_lds, int) or dynamic_lds < 0):
        raise ValueError(f"dynamic_lds is {dynamic_lds!r}, but should be a count of bytes or None")
    ignored = rules_named(ignore)
    known, suppressed = Baseline.of(baseline), suppressions(suppress)
    kernels = [(kernel, found) for found in read_code_objects(source) for kernel in found.kernels]
    chosen = [(kernel, found) for kernel, found in kernels if kernel_name in (None, kernel.name)]
    if not chosen:
        names = ", ".join(dict.fromkeys(kernel.name for kernel, _ in kernels))
        unknown = f"kernel_name is {kernel_name!r}, but the kernels are: {names}"
        reason = unknown if names else "there is no kernel in it"
        raise ValueError(reason if isinstance(source, bytes) else f"{source}: {reason}")
    reports = []
    for kernel, found in chosen:
        report = check_kernel(launched_with(kernel, workgroup_size), dynamic_lds, code_object=found)
        report = replace(report, findings=tuple(f for f in report.findings if f.rule.name not in ignored))
        reports.append(accept(report, known.entries(source, report), suppressed))
    return Report(tuple(reports))


def launched_with(kernel: Kernel, workgroup_size: int | None) -> Kernel:
    if workgroup_size is None:
        return kernel
    if type(workgroup_size) is not int or not 1 <= workgroup_size <= MOST_THREADS:
        raise ValueError(f"workgroup_size is {workgroup_size!r}, but should be 1 to {MOST_THREADS} or None")
    return replace(kernel, metadata={**kernel.metadata, ".reqd_workgroup_size": [workgroup_size, 1, 1]})


def rules_named(names: Iterable[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - RULE_NAMES:
        raise ValueError(
            f"ignore has {min(map(repr, unknown))}, but the rules are: {', '.join(sorted(RULE_NAMES))}"
        )
    return chosen


def check_kernel(
    kernel: Kernel,
    dynamic_lds: int | None = None,
    instructions: Sequence[Instruction] | None = None,
    code_object: CodeObject | None = None,
) -> KernelReport:
    """Checks one kernel. Pass its `instructions` if they have been decoded already.

    Calls of other functions are followed only with the kernel's `code_object`.
    """
    return check_program(program_of(kernel, instructions, code_object), dynamic_lds)


def program_of(
    kernel: Kernel, instructions: Sequence[Instruction] | None, code_object: CodeObject | None
) -> Program:
    if not 4 <= len(kernel.code) <= MAX_CODE_BYTES:
        raise ValueError(
            f"{kernel.name} has {len(kernel.code)} bytes of code; the checker takes 4 to {MAX_CODE_BYTES}"
        )
    return Program(kernel, _from_entry(kernel, instructions or disassemble(kernel)), code_object)


def check_program(program: Program, dynamic_lds: int | None) -> KernelReport:
    kernel, modes = program.kernel, modes_of(program)
    reports = [
        *program.doubts,
        *check_declarations(program, dynamic_lds or 0),
        *check_in_flight(program, modes),
        *check_scalar_forwarding(program),
        *check_forwarding(program),
        *check_tensor_queue(program),
        *check_gaps(program),
        *check_lds(program, modes, dynamic_lds),
    ]
    # A function is checked once for each call of it. The likeliest of its equal findings stands for them.
    unique: dict[object, Finding] = {}
    for found in sorted((r for r in reports if isinstance(r, Finding)), key=lambda found: found.urgency):
        unique.setdefault(
            (found.rule, found.first and found.first.address, found.second.address, found.fix), found
        )
    findings = sorted(unique.values(), key=lambda found: (found.second.address, found.rule.name, found.fix))
    doubts = {r.instruction.address: r for r in reports if isinstance(r, Doubt)}
    seen = Counter[str]()

    def site(cause: str, *instructions: Instruction | None) -> str:
        text = "\n".join([kernel.name, kernel.chip, cause, *(each.text for each in instructions if each)])
        seen[text] += 1
        return hashlib.sha256(f"{text}\n{seen[text]}".encode(errors="replace")).hexdigest()[:SITE_DIGITS]

    return KernelReport(
        kernel.name,
        kernel.chip,
        len({program.instructions[index].address for index in program.reached}),
        tuple(replace(found, site=site(found.cause, found.first, found.second)) for found in findings),
        tuple(
            replace(doubt, site=site(doubt.cause, doubt.instruction)) for _, doubt in sorted(doubts.items())
        ),
    )


def _from_entry(kernel: Kernel, instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """Skips the trap that older compilers put first for firmware that cannot preload kernel arguments."""
    if instructions[0].opcode in ("s_trap", "s_endpgm"):
        for index, instruction in enumerate(instructions):
            if instruction.address == kernel.address + kernel.descriptor.skipped_bytes:
                return instructions[index:]
    return instructions
