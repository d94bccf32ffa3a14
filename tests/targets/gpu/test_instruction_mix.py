from collections import Counter

import pytest

from terrazzo.targets.amd.hazards import AMD
from terrazzo.targets.gpu.assembly import Listing
from terrazzo.targets.nvidia.backend import PTX, SASS

MFMA = "v_mfma_f32_32x32x16_fp8_fp8 a[0:15], v[0:1], v[2:3], a[0:15]"


def main_loop(assembly, dialect):
    return Listing(assembly, dialect).main_loop()


def counts(loop):
    return {name: count for name, count in loop.classes.items() if count}


def test_amd_classes_and_blocks_that_lie_outside_the_loops_span():
    loop = main_loop(
        f"""
kernel:
    s_load_dword s0, s[0:1], 0x0
.LBB0_1:  ; the header
    {MFMA}
    ds_read_b128 v[0:3], v4
    .loc 1 2 3
    s_cbranch_scc1 .LBB0_4
.LBB0_2:
    s_waitcnt vmcnt(0)
    s_barrier
    s_nop 3
    v_add_f32_e32 v0, v0, v0
    s_cbranch_vccz .LBB0_1
    global_store_dword v0, v1, s[0:1]
    s_endpgm
.LBB0_4:
    buffer_load_dword v0, v1, s[0:3], 0 offen
    s_branch .LBB0_2
""",
        AMD,
    )
    assert counts(loop) == {
        "matrix": 1,
        "vector": 1,
        "scalar": 3,
        "shared": 1,
        "global": 1,
        "waits": 2,
        "nops": 1,
    }
    assert loop.per_matrix_instruction() == 10
    assert loop.per_matrix_instruction((16, 16, 32)) == 5


def amd_loop(label, *body):
    return "\n".join([f".LBB0_{label}:", *body, f"s_cbranch_scc1 .LBB0_{label}"])


@pytest.mark.parametrize(
    ("text", "instructions"),
    [
        (amd_loop(1, MFMA, MFMA, amd_loop(2, MFMA)), 2),
        (amd_loop(1, MFMA, amd_loop(2, "v_nop")), 4),
        (amd_loop(1, MFMA) + "\n" + amd_loop(2, MFMA, MFMA, "v_nop"), 4),
        (amd_loop(1, MFMA, "v_nop") + "\n" + amd_loop(2, MFMA), 2),
        (amd_loop(1, "v_nop") + "\n" + amd_loop(2, "v_nop", "v_nop"), 3),
        (f".LBB0_1:\n{MFMA}\ns_add_pc_i64 .LBB0_1-.Lpost_addpc0", 2),
    ],
)
def test_which_loop_is_the_main_one(text, instructions):
    assert main_loop(text, AMD).instructions == instructions


def test_a_backward_jump_need_not_be_a_loop():
    assert main_loop(f"s_branch .LBB0_2\n.LBB0_1:\n{MFMA}\ns_endpgm\n.LBB0_2:\ns_branch .LBB0_1", AMD) is None


def test_ptx():
    loop = main_loop(
        """
.visible .entry k()
{
    .reg .b32 %r<9>;
$L__BB0_1:  // the header
    cp.async.cg.shared.global [%r1], [%rd1], 16, %r2;
    cp.async.wait_group 1;
    ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r5];
    mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32
        {%r1, %r2, %r3, %r4},
        {%r5, %r6};
    fma.rn.f32 %r1, %r2, %r3, %r4;
    @%p1 bra $L__BB0_1;
    ret;
}""",
        PTX,
    )
    assert counts(loop) == {"matrix": 1, "vector": 1, "scalar": 1, "shared": 1, "global": 1, "waits": 1}
    assert loop.multiply_adds == 16 * 8 * 32


def test_sass():
    loop = main_loop(
        """
.L_x_0:
    /*0010*/       HMMA.16816.F32 R4, R8, R12, R4 ;
    /*0020*/       QGMMA.64x128x32.F32.E4M3.E4M3 R24, gdesc[UR4], R24 ;
    /*0030*/  @!P0 LDGSTS.E.BYPASS.128 [R3], desc[UR8][R4.64] ;
    /*0040*/   @P1 EXIT ;
    /*0050*/       LDS.128 R8, [R2] ;
    /*0060*/       BRA P2, `(.L_x_0) ;
    /*0070*/       EXIT ;
.L_x_1:
    /*0080*/       BRA `(.L_x_1);""",
        SASS,
    )
    assert counts(loop) == {"matrix": 2, "scalar": 2, "shared": 1, "global": 1}
    assert loop.multiply_adds == 16 * 8 * 16 + 16 * 128 * 32


@pytest.mark.parametrize("chip", ["gfx942", "gfx1250"])
def test_the_loop_is_the_one_that_llvm_annotates(chip):
    import triton_kernels

    assembly = triton_kernels.compiled("gemm_bf16", chip).assembly
    is_inside, opcodes = False, []
    for line in assembly.splitlines():
        if line.startswith((".LBB", "; %bb.")):
            is_inside = "Loop" in line
        elif is_inside and line.startswith("\t") and line[1].isalpha():
            opcodes.append(line.split()[0])
    if opcodes[-2].startswith("s_cbranch") and opcodes[-1] == "s_branch":
        opcodes.pop()  # the way out, which no round takes
    assert main_loop(assembly, AMD).opcodes == Counter(opcodes) and len(opcodes) > 20


@pytest.mark.parametrize(
    ("dialect", "instruction", "access"),
    [
        (AMD, "global_load_dwordx4 v[0:3], v4, s[0:1]", ("global load", 16)),
        (AMD, "buffer_load_ushort v0, v1, s[0:3], 0 offen", ("global load", 2)),
        (AMD, "buffer_load_dword v1, s[0:3], 0 offen lds", ("global to LDS", 4)),
        (AMD, "global_load_async_to_lds_b128 v0, v[2:3], off", ("global to LDS", 16)),
        (AMD, "tensor_load_to_lds s[0:3], s[4:11]", ("global to LDS", 0)),
        (AMD, "global_store_d16_hi_b8 v[0:1], v2, off", ("global store", 1)),
        (AMD, "global_atomic_pk_add_f16 v0, v1, s[0:1]", ("global atomic", 0)),
        (AMD, "ds_read2st64_b64 v[0:3], v4 offset1:1", ("LDS load", 16)),
        (AMD, "ds_read_b64_tr_b16 v[0:1], v4", ("LDS load", 8)),
        (AMD, "ds_store_2addr_b32 v0, v1, v2", ("LDS store", 8)),
        (AMD, "ds_bpermute_b32 v0, v1, v2", None),
        (AMD, "v_readlane_b32 s0, v1, 3", ("lane read", 4)),
        (PTX, "ld.param.b64 %rd1, [k_param_0];", None),
        (SASS, "/*0010*/ LDGDEPBAR ;", None),
        (AMD, "scratch_load_dword v0, v1, off", ("private load", 4)),
        (PTX, "@%p1 ld.global.nc.v4.b32 {%r1, %r2, %r3, %r4}, [%rd1];", ("global load", 16)),
        (
            PTX,
            "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%r1, %r2, %r3, %r4}, [%r5];",
            ("LDS load", 16),
        ),
        (PTX, "cp.async.cg.shared.global [%r1], [%rd1+32], 16, %r2;", ("global to LDS", 16)),
        (PTX, "st.shared.b16 [%r1], %rs1;", ("LDS store", 2)),
        (SASS, "/*0010*/ @P0 LDG.E.U16 R0, desc[UR4][R2.64] ;", ("global load", 2)),
        (SASS, "/*0010*/ LDSM.16.MT88.4 R4, [R2] ;", ("LDS load", 16)),
        (SASS, "/*0010*/ STL.64 [R1], R2 ;", ("private store", 8)),
    ],
)
def test_kinds_and_widths_of_accesses(dialect, instruction, access):
    listing = Listing(instruction, dialect)
    assert listing.access(listing.blocks[0].instructions[0]) == access
