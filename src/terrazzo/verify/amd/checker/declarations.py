"""Checks a kernel against what its descriptor declares, and against what its chip asks of an entry."""

from collections.abc import Iterator

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import union
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.registers import agprs_as_vgprs, names_of, registers_from
from terrazzo.verify.amd.isa.instructions import FLAT_SCRATCH

__all__ = ["LDS_SIZE", "check_declarations"]

_DESCRIPTOR = "LLVM, AMDGPUUsage: Kernel Descriptor"
_REGISTERS = Rule("registers-beyond-descriptor", _DESCRIPTOR)
_SCRATCH = Rule("scratch-beyond-descriptor", _DESCRIPTOR)
LDS_SIZE = Rule("lds-beyond-descriptor", _DESCRIPTOR)
_PROLOGUE = Rule(
    "entry-prologue", "LLVM, SIInsertWaitcnts: RequiresInitialUnclausedVmem (PRs 208467, 210874)"
)

_SGPR_GRANULE = 16
_ENTRY_ACCESSES = ("global_prefetch_b8", "global_wb")  # LLVM began with the second.


def check_declarations(program: Program, dynamic_lds: int) -> Iterator[Finding]:
    descriptor, chip = program.kernel.descriptor, program.chip
    sgprs = -(-descriptor.sgprs // _SGPR_GRANULE) * _SGPR_GRANULE
    # AGPRs are the VGPRs past the declared ones, so a kernel may name those that it uses as no AGPR.
    vgprs, used = descriptor.vgprs, union(program.effects[index].touches for index in program.reached)
    not_vgprs = registers_from("v", vgprs + descriptor.agprs) | agprs_as_vgprs(used, vgprs)
    limits = (
        ("VGPRs", vgprs, not_vgprs, "vgpr or .amdhsa_accum_offset"),
        ("AGPRs", descriptor.agprs, registers_from("a", descriptor.agprs), "vgpr"),
        ("SGPRs", sgprs, registers_from("s", sgprs) & ~registers_from("s", FLAT_SCRATCH), "sgpr"),
    )
    for file, count, beyond, directive in limits:
        if used & beyond:
            index = max(program.reached, key=lambda index: program.effects[index].touches & beyond)
            names = names_of(program.effects[index].touches & beyond)
            message = f"{names} is beyond the kernel's {count} {file}"
            fix = f"raise .amdhsa_next_free_{directive if chip.has_agprs else directive[:4]}"
            yield Finding(_REGISTERS, None, program.instructions[index], message, fix)

    if (lds := descriptor.lds_bytes + dynamic_lds) > chip.lds_bytes:
        message = f"the kernel has {lds} bytes of LDS, and {chip.name} gives a workgroup {chip.lds_bytes}"
        yield Finding(LDS_SIZE, None, program.instructions[0], message, "use less LDS")

    if not descriptor.scratch_bytes and not descriptor.has_dynamic_stack:
        for index in program.reached:
            if (instruction := program.instructions[index]).opcode.startswith("scratch_"):
                fix = "set .amdhsa_private_segment_fixed_size"
                yield Finding(_SCRATCH, None, instruction, "the kernel declares no scratch memory", fix)
                break

    if chip.name == "gfx1250":
        yield from _check_prologue(program)


def _check_prologue(program: Program) -> Iterator[Finding]:
    """Checks that the first VMEM instruction is a dummy outside any clause, beside a `v_nop`."""
    missing = [_ENTRY_ACCESSES, ("v_nop",)]
    for index in program.blocks[0]:
        instruction = program.instructions[index]
        if matched := [opcodes for opcodes in missing if instruction.opcode in opcodes]:
            missing.remove(matched[0])
        elif instruction.opcode == "s_clause" or not program.effects[index].kind & (kinds.SALU | kinds.NOP):
            break
    if missing and not any(doubt.instruction is instruction for doubt in program.doubts):
        message = "the kernel's work begins before the sequence that gfx1250 needs at an entry"
        fix = "begin with `s_mov_b64 s[64:65], 0`, `v_nop`, `global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE`"
        yield Finding(_PROLOGUE, None, instruction, message, fix, rank="medium")
