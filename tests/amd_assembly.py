"""Assembles and links small AMD kernels from text, with the clang and the lld inside ziglang.

Importing this module skips the test where the `gpu` extra or a disassembler is absent.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

import pytest

for _package in ("elftools", "msgpack"):
    pytest.importorskip(_package)
ZIG = Path(pytest.importorskip("ziglang").__file__).with_name("zig")

from terrazzo.verify.amd.checker import check_code_object  # noqa: E402
from terrazzo.verify.amd.isa.disassembler import decode  # noqa: E402

try:
    decode(bytes(4), "gfx942")
except ImportError as error:
    pytest.skip(str(error), allow_module_level=True)

WAVE_SIZES = {
    "gfx942": 64,
    "gfx950": 64,
    "gfx1201": 32,
    "gfx1250": 32,
    "gfx1100": 32,
    "gfx1151": 32,
    "gfx1200": 32,
}
CHIPS = tuple(WAVE_SIZES)

PROLOGUES = {
    "gfx1250": """
        s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1
        s_mov_b64 s[64:65], 0
        v_nop
        global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE
    """
}


def kernel_text(body, chip, name="kernel", *, vgprs=128, agprs=0, lds=0, prologue=True, directives=None):
    """The code and the descriptor. s[0:1] is the kernarg pointer, v0 holds the packed thread ids, and the
    workgroup's ids are in s2, s3, s4 (gfx9, gfx11) or ttmp9 and ttmp7 (gfx12). `s_endpgm` is appended."""
    fields = {
        "next_free_vgpr": vgprs + agprs,
        "next_free_sgpr": 96,
        "group_segment_fixed_size": lds,
        "user_sgpr_kernarg_segment_ptr": 1,
        "system_sgpr_workgroup_id_y": 1,
        "system_sgpr_workgroup_id_z": 1,
        "system_vgpr_workitem_id": 2,
        "float_denorm_mode_32": 3,
    }
    fields |= {"accum_offset": vgprs} if WAVE_SIZES[chip] == 64 else {"wavefront_size32": 1}
    fields |= directives or {}
    lines = [".text", f".globl {name}", f".protected {name}", ".p2align 8", f".type {name},@function"]
    lines += [f"{name}:", PROLOGUES.get(chip, "") if prologue else "", body, "s_endpgm"]
    lines += [f".size {name}, .-{name}", ".rodata", ".p2align 6", f".amdhsa_kernel {name}"]
    lines += [f".amdhsa_{field} {value}" for field, value in fields.items()]
    return "\n".join([*lines, ".end_amdhsa_kernel", ""])


def metadata_text(chip, name, arguments, lds=0, threads=1024):
    """`arguments` has "*" for a pointer and a size in bytes for a value, as in "* * 4"."""
    entries, end = [], 0
    for argument in arguments.split():
        size = 8 if argument == "*" else int(argument)
        kind = "global_buffer, .address_space: global" if argument == "*" else "by_value"
        offset = -(-end // min(size, 8)) * min(size, 8)
        entries.append(f"{{.offset: {offset}, .size: {size}, .value_kind: {kind}}}")
        end = offset + size
    return f"""
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: {name}, .symbol: {name}.kd, .args: [{", ".join(entries)}], .kernarg_segment_size: {end},
     .kernarg_segment_align: 8, .group_segment_fixed_size: {lds}, .private_segment_fixed_size: 0,
     .wavefront_size: {WAVE_SIZES[chip]}, .sgpr_count: 96, .vgpr_count: 128,
     .max_flat_workgroup_size: {threads}}}
.end_amdgpu_metadata
"""


@functools.cache
def link(text, chip, linked=True, flags=()):
    """A whole assembly file, as the bytes of a code object."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.s").write_text(text)
        assembler = [
            "clang",
            "-target",
            "amdgcn-amd-amdhsa",
            f"-mcpu={chip}",
            *flags,
            "-c",
            "k.s",
            "-o",
            "k.o",
        ]
        for command in (assembler, ["ld.lld", "-shared", "k.o", "-o", "k.co"]):
            result = subprocess.run([ZIG, *command], cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
        return Path(folder, "k.co" if linked else "k.o").read_bytes()


def assemble(body, chip, name="kernel", *, arguments="", lds=0, threads=1024, wave_size=None, **options):
    """One kernel, as the bytes of a code object. See `kernel_text` and `metadata_text`."""
    flags = ()
    if wave_size == 64:
        flags, options["directives"] = ("-mwavefrontsize64",), {"wavefront_size32": 0}
    text = kernel_text(body, chip, name, lds=lds, **options)
    return link(text + metadata_text(chip, name, arguments, lds, threads), chip, flags=flags)


def checked(body, chip, **options):
    """The checker's report on one kernel. `threads` states the workgroup's size in its metadata."""
    return check_code_object(assemble(body, chip, **options))


def rules(body, chip, **options):
    """The names of the rules that the kernel breaks. The checker must be able to decide."""
    report = checked(body, chip, **options)
    assert not report.undecided, str(report)
    return [finding.rule.name for finding in report.findings]
