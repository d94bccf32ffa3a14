"""The checker on another compiler's binaries, whole and with each wait or barrier taken out."""

import functools
import random
import re

import pytest
import triton_kernels
from amd_assembly import CHIPS
from tiers import slow
from verify.amd.checker.source_trace import sources_are_safe

import terrazzo as tz
from terrazzo.verify.amd.checker import check_kernel
from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import decode, disassemble
from terrazzo.verify.amd.isa.instructions import Register

NO_OP = bytes.fromhex("000080bf")


@functools.cache
def decoded(name, chip):
    kernel = read_code_object(triton_kernels.compiled(name, chip).binary).kernel()
    return kernel, disassemble(kernel)


def without(name, chip, removed):
    return [decode(NO_OP, chip, i.address)[0] if i in removed else i for i in decoded(name, chip)[1]]


def is_flagged(name, chip, removed):
    return bool(check_kernel(decoded(name, chip)[0], None, without(name, chip, removed)).findings)


def emulates_rightly(name, chip, removed):
    launch, kernel = triton_kernels.launch(name, chip), decoded(name, chip)[0]
    binary = bytearray(launch.kernel.binary)
    for instruction in removed:
        at = launch.kernel.binary.index(kernel.code) + instruction.address - kernel.address
        binary[at : at + 4] = NO_OP
    shape = launch.grid, launch.kernel.block
    try:
        tz.verify.run_code_object(bytes(binary), name, *shape, launch.args, launch.kernel.dynamic_lds)
    except tz.verify.EmulationError:
        return False
    return launch.error() < launch.tolerance


@pytest.mark.parametrize("chip", CHIPS)
def test_tritons_binaries_decode_as_its_listings_say_and_check_clean(chip):
    for name in triton_kernels.NAMES:
        compiled = triton_kernels.compiled(name, chip)
        report = tz.verify.check_code_object(compiled.binary, dynamic_lds=compiled.dynamic_lds)
        assert report.clean, str(report)

        # The listing gives the true number of a banked register in a comment.
        lines = re.findall(
            r"^\t([a-z][^;\n]*)", re.sub(r"v[\d\[:\].lh]+ /\*(.*?)\*/", r"\1", compiled.assembly), re.M
        )
        listed = [(line.split()[0], [int(n) for n in re.findall(r"\b[va]\[?(\d+)", line)]) for line in lines]
        ours = [
            (
                i.text.split()[0],
                [
                    o.first
                    for h in i.halves or [i]
                    for o in h.operands
                    if isinstance(o, Register) and o.file != "s"
                ],
            )
            for i in decoded(name, chip)[1]
        ]
        assert [entry for entry in ours if entry[0] != "s_nop"] == [
            entry for entry in listed if entry[0] != "s_nop"
        ]


@slow
def test_an_address_computed_before_a_run_of_wmmas_raises_no_alarm():
    unaligned = "*fp16 *fp16 *bf16 i32 i32 i32", {"BLOCK": 64, "STEP": 64}
    compiled = triton_kernels.compile_for("gfx1250", triton_kernels.gemm_bf16, *unaligned)
    assert tz.verify.check_code_object(compiled.binary, dynamic_lds=compiled.dynamic_lds).clean


@pytest.mark.parametrize("chips", ["gfx942 gfx950 gfx1250", "gfx1100", "gfx1151"])
def test_each_removed_wait_is_flagged_or_was_redundant(chips):
    mutants = [
        (name, chip, wait)
        for chip in chips.split()
        for name in triton_kernels.NAMES
        for wait in decoded(name, chip)[1]
        if wait.opcode.startswith("s_wait")
    ]
    survivors = [(name, chip, wait) for name, chip, wait in mutants if not is_flagged(name, chip, [wait])]
    print(f"{len(mutants) - len(survivors)} of {len(mutants)} mutants are flagged")
    assert len(survivors) <= 0.05 * len(mutants)
    for name, chip, wait in survivors:
        if wait.opcode in ("s_wait_alu", "s_wait_xcnt"):  # The emulator reads sources at issue.
            assert sources_are_safe(without(name, chip, [wait])), (name, wait)
        else:
            assert emulates_rightly(name, chip, [wait]), (name, chip, wait)


def test_the_trace_that_clears_survivors_condemns_the_flagged():
    for name in ("softmax", "gemm_bf16"):
        waits = [i for i in decoded(name, "gfx1250")[1] if i.opcode in ("s_wait_alu", "s_wait_xcnt")]
        for wait in random.Random(0).sample(waits, 12):
            assert sources_are_safe(without(name, "gfx1250", [wait])) != is_flagged(
                name, "gfx1250", [wait]
            ), wait


@pytest.mark.parametrize("chip", ["gfx950", "gfx1250", "gfx1100"])
def test_the_checker_and_the_emulator_agree_on_removed_barriers(chip):
    flagged = 0
    # With no FP8 instructions, Triton spills its LDS addresses, which the checker does not follow.
    for name in ("softmax", "gemm_bf16", "attention" if chip == "gfx1100" else "gemm_fp8"):
        halves = [i for i in decoded(name, chip)[1] if i.opcode.startswith("s_barrier")]
        size = 2 if chip == "gfx1250" else 1
        for barrier in (halves[at : at + size] for at in range(0, len(halves), size)):
            flagged += (found := is_flagged(name, chip, barrier))
            assert found != emulates_rightly(name, chip, barrier), (name, barrier)
    assert flagged >= 4
