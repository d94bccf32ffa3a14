import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from amd_assembly import CHIPS, assemble
from targets.orphans import assert_worker_ends

from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import decode, disassemble
from terrazzo.verify.amd.isa.instructions import EXEC, M0, TTMP, UNDECODED, VCC, Constant, Name, Register


def decoded(body, chip):
    return disassemble(read_code_object(assemble(body, chip, prologue=False)).kernel())[:-1]


def v(first, width=1, **flags):
    return Register("v", first, width, **flags)


def s(first, width=1):
    return Register("s", first, width)


OPERANDS = {
    "gfx942": {
        "v_fma_f32 v0, -|v1|, s2, -0.5 clamp": (
            (v(0), v(1, negated=True, absolute=True), s(2), Constant(-0.5)),
            {"clamp": 1},
        ),
        "v_add_f32_e64 v0, neg(1.0), -3": ((v(0), Constant(1.0, negated=True), Constant(-3)), {}),
        "s_and_b64 exec, vcc, 0x1234": ((s(EXEC, 2), s(VCC, 2), Constant(0x1234, literal=True)), {}),
        "s_add_u32 m0, ttmp3, src_scc": ((s(M0), s(TTMP + 3), Name("src_scc")), {}),
        "global_load_dwordx2 a[2:3], v[0:1], off offset:-8 nt": (
            (Register("a", 2, 2), v(0, 2), Name("off")),
            {"offset": -8, "nt": 1},
        ),
        "ds_read2_b32 v[0:1], v2 offset1:3": ((v(0, 2), v(2)), {"offset1": 3}),
        "v_pk_add_f32 v[0:1], v[2:3], v[4:5] neg_lo:[0,1]": ((v(0, 2), v(2, 2), v(4, 2)), {"neg_lo": (0, 1)}),
        "s_waitcnt vmcnt(33) lgkmcnt(2)": ((), {"vmcnt": 33, "lgkmcnt": 2}),
    },
    "gfx1250": {
        "s_mov_b64 s[0:1], 0x123456789a": ((s(0, 2), Constant(0x123456789A, literal=True)), {}),
        "tensor_load_to_lds s[0:3], s[4:11]": ((s(0, 4), s(4, 8)), {}),
        "tensor_store_from_lds s[16:19], s[20:27], s[28:31], ttmp[4:7] scope:SCOPE_DEV": (
            (s(16, 4), s(20, 8), s(28, 4), s(TTMP + 4, 4)),
            {"scope": "SCOPE_DEV"},
        ),
        "v_wmma_scale_f32_16x16x128_f8f6f4 v[0:7], v[8:23], v[24:39], v[0:7], v40, s1": (
            (v(0, 8), v(8, 16), v(24, 16), v(0, 8), v(40), s(1)),
            {},
        ),
    },
}


@pytest.mark.parametrize("chip", OPERANDS)
def test_operands_and_modifiers(chip):
    instructions = decoded("\n".join(OPERANDS[chip]), chip)
    assert [i.opcode for i in instructions] == [
        text.split()[0].removesuffix("_e64") for text in OPERANDS[chip]
    ]
    assert [(i.operands, i.modifiers) for i in instructions] == list(OPERANDS[chip].values())


def test_the_halves_of_a_dual_instruction():
    (dual,) = decoded("v_dual_mov_b32 v0, s1 :: v_dual_add_f32 v1, v2, v3", "gfx1201")
    assert [(half.opcode, half.operands, half.address) for half in dual.halves] == [
        ("v_mov_b32", (v(0), s(1)), dual.address),
        ("v_add_f32", (v(1), v(2), v(3)), dual.address),
    ]


def test_branch_targets():
    top, forward, back, end = decoded(
        "top: s_nop 0\ns_cbranch_scc0 end\ns_branch top\nend: s_nop 0", "gfx950"
    )
    assert (top.branch_target, forward.branch_target, back.branch_target) == (None, end.address, top.address)


@pytest.mark.parametrize(
    ("words", "opcode"),
    [
        *(((0xD72C0001, 0x0002020A | unused << 18), "v_mul_lo_u32") for unused in (0, 0x80)),
        *(
            (
                (0xCC350000, 0x00025328 | unused << 18, 0xCC330000, 0x04023108),
                "v_wmma_scale_f32_16x16x128_f8f6f4",
            )
            for unused in (0, 0x80, 0x100)
        ),
        *(((0xCC880064 | spare, 0x1A021108), "v_wmma_f32_32x16x128_f4") for spare in (0, 1 << 14)),
    ],
)
def test_every_assemblers_filling_of_unused_fields_decodes(words, opcode):
    (instruction,) = decode(struct.pack(f"<{len(words)}I", *words), "gfx1250")
    assert (instruction.opcode, instruction.words) == (opcode, words)


def test_banks_are_added_to_each_operand_by_its_role():
    body = """
        s_set_vgpr_msb 0xf9
        v_add_co_u32 v1, vcc_lo, v2, v3
        v_fma_f32 v1, v2, s0, v4
        ds_store_2addr_b32 v1, v2, v3
        buffer_store_b32 v1, v2, s[0:3], null offen
        global_store_b32 v1, v2, s[0:1]
        global_load_async_to_lds_b32 v1, v2, s[0:1]
        v_cmp_eq_u32 vcc_lo, v1, v2
        s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 0, 4), 0x9000
        v_mov_b32 v1, v2
    """
    banks = [
        [o.first >> 8 for o in instruction.operands if isinstance(o, Register) and o.file == "v"]
        for instruction in decoded(body, "gfx1250")
        if not instruction.opcode.startswith("s_")
    ]
    assert banks == [[3, 1, 2], [3, 1, 3], [1, 2, 3], [3, 1], [1, 2], [3, 1], [1, 2], [1, 2]]


def test_a_bank_is_unknown_only_where_paths_disagree_on_one_in_use():
    body = "s_cbranch_scc0 join\ns_set_vgpr_msb 1\njoin: v_mov_b32 v0, 0\nv_mov_b32 v0, v1"
    assert [instruction.banks for instruction in decoded(body, "gfx1250")[2:]] == [0, None]


@pytest.mark.parametrize("chip", CHIPS)
def test_random_words_decode_or_are_marked(chip):
    """About one in a thousand of these crashes LLVM."""
    code = random.Random(1).randbytes(20_000)
    instructions = decode(code + b"\1", chip, 256)
    assert b"".join(struct.pack(f"<{len(i.words)}I", *i.words) for i in instructions) == code
    assert instructions[-1].address + instructions[-1].size == 256 + len(code)
    assert 0 < sum(i.opcode == UNDECODED for i in instructions) < len(instructions)


def test_threads_get_their_own_answers():
    def texts(count):
        return {
            instruction.text for instruction in decode(struct.pack("<I", 0xBF800000 + count) * 500, "gfx942")
        }

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(texts, range(12))) == [{f"s_nop {count}"} for count in range(12)]


def test_the_worker_ends_when_python_is_killed(tmp_path):
    body = """
        from terrazzo.verify.amd import disassembler

        disassembler.decode(bytes(4), "gfx942")
        die_before(*disassembler._idle)
    """
    assert_worker_ends(tmp_path, body)
