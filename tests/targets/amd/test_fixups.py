"""Our gfx1250 output beside that of the newer LLVM in Triton."""

import io
import re

import pytest
import triton_kernels
from amd_assembly import assemble
from gpu_builds import BYTES, FLOATS, built, one_product, reverse, with_tools

from terrazzo.lang.errors import CompileError
from terrazzo.targets.amd.gfx1250 import encode_scaled_wmma
from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import disassemble

newer_llvm = pytest.importorskip("triton.backends.amd.compiler")
ELFFile = pytest.importorskip("elftools.elf.elffile").ELFFile
CHIP = "gfx1250"
TARGET = with_tools(CHIP)
UNUSED_SOURCE = 0x80 << 18  # in the second word. Elsewhere than in a scaled WMMA, it has no effect.


def text_section(code):
    return ELFFile(io.BytesIO(code)).get_section_by_name(".text").data()


def from_both(body):
    """The assembly of an LLVM kernel: ours, and the newer LLVM's."""
    module = f"""define amdgpu_kernel void @k(ptr addrspace(1) %p) {{
        %lane = call i32 @llvm.amdgcn.workitem.id.x()
        %at = getelementptr <16 x i32>, ptr addrspace(1) %p, i32 %lane
        {body}
        ret void
    }}"""
    flags = ("enable_fp_fusion", "disable_optimization", "canonicalize_gep", "dump_ir", "enable_timing")
    triple = newer_llvm.get_amd_codegen_target_triple(CHIP)
    options = {"flags": [], "disabled_passes": "", **dict.fromkeys(flags, False)}
    ours = TARGET.backend.translate(module)["asm"]
    return ours, newer_llvm.compile_amdgpu(module, triple, CHIP, "", **options)


def test_the_entry_the_flags_and_the_modes_are_tritons():
    ours, theirs = built(reverse, CHIP, FLOATS).code, triton_kernels.compiled("vector_add", CHIP).binary
    assert ELFFile(io.BytesIO(ours))["e_flags"] == ELFFile(io.BytesIO(theirs))["e_flags"]
    assert text_section(ours)[-384:] == text_section(theirs)[-384:]  # the padding for instruction prefetch
    ours, theirs = read_code_object(ours).kernel(), read_code_object(theirs).kernel()
    prologue = [each.words for each in disassemble(theirs)[:4]]
    assert disassemble(theirs)[3].opcode == "global_prefetch_b8"
    assert [each.words for each in disassemble(ours)[:4]] == prologue
    assert ours.metadata[".sgpr_count"] == theirs.metadata[".sgpr_count"]
    assert ours.descriptor.rsrc1 >> 6 == theirs.descriptor.rsrc1 >> 6  # all but the count of registers
    assert ours.descriptor.properties == theirs.descriptor.properties


@pytest.mark.parametrize("name", [atom.name for atom in TARGET.atoms if "wmma" in atom.name])
def test_the_newer_assembler_gives_the_same_words(name):
    binary = built(one_product, CHIP, *[BYTES] * 4, name)
    theirs = text_section(
        newer_llvm.assemble_amdgcn(binary.assembly.partition("\n")[2], CHIP, "-real-true16")
    )
    kernel = read_code_object(binary.code).kernel()
    instructions = disassemble(kernel)
    assert sum("wmma" in each.opcode for each in instructions) == 1
    for each in instructions:
        start = each.address - kernel.address
        ours, wanted = (int.from_bytes(code[start:][: each.size], "little") for code in (kernel.code, theirs))
        assert ours == wanted or ("wmma" not in each.opcode and ours ^ wanted == UNUSED_SOURCE << 32), (
            each.text
        )


def test_data_that_looks_like_a_scaled_wmma_is_never_patched_silently():
    text = "\tv_wmma_scale_f32_16x16x128_f8f6f4 v[0:7], v[8:23], v[8:23], v[0:7], v30, v31\n"
    code = assemble(text * 2, CHIP)
    assert sum(a != b for a, b in zip(encode_scaled_wmma(code, text * 2), code, strict=True)) == 2
    with pytest.raises(CompileError, match="2 scaled WMMAs of the known form out of 1"):
        encode_scaled_wmma(code, text)


def test_a_transcendental_waits_for_a_wmma_as_long_as_in_the_newer_llvm():
    both = from_both("""
        %a = load <16 x i32>, ptr addrspace(1) %at
        %d = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x128.fp8.fp8(
            <16 x i32> %a, <16 x i32> %a, i16 0, <8 x float> zeroinitializer, i1 false, i1 false)
        %first = extractelement <8 x float> %d, i32 0
        %power = call float @llvm.amdgcn.exp2.f32(float %first)
        store float %power, ptr addrspace(1) %at""")
    ours, theirs = (re.search(r"v_wmma.*v_exp", each, re.DOTALL)[0].count("v_nop") for each in both)
    assert ours == theirs == 4


def test_no_bfloat16_instruction_takes_an_inline_constant():
    ours, theirs = from_both("""
        %a = load <2 x bfloat>, ptr addrspace(1) %at
        %b = fadd <2 x bfloat> %a, <bfloat 1.0, bfloat 1.0>
        %first = extractelement <2 x bfloat> %b, i32 0
        %wide = fpext bfloat %first to float
        %factor = uitofp i32 %lane to float
        %sum = call float @llvm.fma.f32(float %wide, float %factor, float 1.0)
        store float %sum, ptr addrspace(1) %at""")
    with_constant = r"v_\w*bf16 .* 1\.0"
    assert re.search(with_constant, theirs) and not re.search(with_constant, ours)
