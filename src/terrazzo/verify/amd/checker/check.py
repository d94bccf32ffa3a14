"""Runs every analysis over a kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from terrazzo.verify.amd.checker.declarations import check_declarations
from terrazzo.verify.amd.checker.findings import RULE_NAMES, Doubt, Finding, KernelReport, Report
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.in_flight import check_in_flight, check_scalar_forwarding, check_tensor_queue
from terrazzo.verify.amd.checker.lds import check_lds
from terrazzo.verify.amd.checker.modes import modes_of
from terrazzo.verify.amd.checker.wait_states import check_gaps
from terrazzo.verify.amd.isa.code_object import Kernel, Source, read_code_objects
from terrazzo.verify.amd.isa.disassembler import disassemble
from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["check_code_object", "check_kernel", "rules_named"]

_MAX_CODE_BYTES = 16 << 20


def check_code_object(
    source: Source, kernel_name: str | None = None, dynamic_lds: int | None = None, ignore: Iterable[str] = ()
) -> Report:
    """Checks every kernel, or the named one, of a code object or a bundle, given by its path or its bytes.

    `dynamic_lds` is the bytes of LDS that the launch adds to the descriptor's. Without it, a kernel that
    declares none is taken to get what it needs, and any other to get nothing more. `ignore` names rules.
    """
    if dynamic_lds is not None and (not isinstance(dynamic_lds, int) or dynamic_lds < 0):
        raise ValueError(f"dynamic_lds is {dynamic_lds!r}, but should be a count of bytes or None")
    ignored = rules_named(ignore)
    kernels = [kernel for found in read_code_objects(source) for kernel in found.kernels]
    chosen = [kernel for kernel in kernels if kernel_name in (None, kernel.name)]
    if not chosen:
        names = ", ".join(dict.fromkeys(kernel.name for kernel in kernels))
        unknown = f"kernel_name is {kernel_name!r}, but the kernels are: {names}"
        reason = unknown if names else "there is no kernel in it"
        raise ValueError(reason if isinstance(source, bytes) else f"{source}: {reason}")
    reports = (check_kernel(kernel, dynamic_lds) for kernel in chosen)
    return Report(
        tuple(
            replace(r, findings=tuple(f for f in r.findings if f.rule.name not in ignored)) for r in reports
        )
    )


def rules_named(names: Iterable[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - RULE_NAMES:
        raise ValueError(
            f"ignore has {min(map(repr, unknown))}, but the rules are: {', '.join(sorted(RULE_NAMES))}"
        )
    return chosen


def check_kernel(
    kernel: Kernel, dynamic_lds: int | None = None, instructions: Sequence[Instruction] | None = None
) -> KernelReport:
    """Checks one kernel. Pass its `instructions` if they have been decoded already."""
    if not 4 <= len(kernel.code) <= _MAX_CODE_BYTES:
        raise ValueError(
            f"{kernel.name} has {len(kernel.code)} bytes of code; the checker takes 4 to {_MAX_CODE_BYTES}"
        )
    program = Program(kernel, _from_entry(kernel, instructions or disassemble(kernel)))
    modes = modes_of(program)
    reports = [
        *program.doubts,
        *check_declarations(program, dynamic_lds or 0),
        *check_in_flight(program, modes),
        *check_scalar_forwarding(program),
        *check_tensor_queue(program),
        *check_gaps(program),
        *check_lds(program, modes, dynamic_lds),
    ]
    findings = sorted((r for r in reports if isinstance(r, Finding)), key=lambda found: found.second.address)
    doubts = sorted((r for r in reports if isinstance(r, Doubt)), key=lambda doubt: doubt.instruction.address)
    return KernelReport(kernel.name, kernel.chip, len(program.reached), tuple(findings), tuple(doubts))


def _from_entry(kernel: Kernel, instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """Skips the trap that older compilers put first for firmware that cannot preload kernel arguments."""
    if instructions[0].opcode in ("s_trap", "s_endpgm"):
        for index, instruction in enumerate(instructions):
            if instruction.address == kernel.address + kernel.descriptor.skipped_bytes:
                return instructions[index:]
    return instructions
