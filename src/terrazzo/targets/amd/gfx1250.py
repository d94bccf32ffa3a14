"""gfx1250 (MI450)."""

import re
import struct

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float16, float32, int8, uint8
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CopyAtom
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd import hazards
from terrazzo.targets.amd.atoms import APPROXIMATIONS, E4M3_TO_FLOAT32, Family, buffer_load, transposed_load
from terrazzo.targets.amd.backend import TRIPLE, AmdBackend
from terrazzo.targets.gpu.atoms import (
    FragmentLayout,
    bfloat16_rounding,
    copy_for_thread,
    copy_tile,
    e4m3_widening,
)
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine

# The chip reads a constant 0 as "no scale", and takes a scalar register's first byte for all four
# (ROCm/rocm-systems PR 10347).
_IN_VECTOR_REGISTER = '%{0}.guarded = call i32 asm "", "=v,0"(i32 %{0}) nounwind willreturn memory(none)'


def _wmma(arguments: str, scales: FragmentLayout | None = None) -> Family:
    return Family("gfx1250", 32, 8, arguments, scales, scale_guard=_IN_VECTOR_REGISTER)


def _scaled(format: int) -> Family:
    operands = f"i32 {format}, {{a}}, i32 {format}, {{b}}, i16 0, {{c}}"
    scales = "i32 0, i32 0, {a_scale}, i32 0, i32 0, {b_scale}"
    return _wmma(f"{operands}, {scales}, i1 false, i1 false", FragmentLayout("x0", "k5 k6"))


_FP8_WMMA = _wmma("{a}, {b}, i16 0, {c}, i1 false, i1 false")
_FLOAT_WMMA = _wmma("i1 false, {a}, i1 false, {b}, i16 0, {c}, i1 false, i1 false")
_INTEGER_WMMA = _wmma("i1 true, {a}, i1 true, {b}, {c}, i1 false, i1 false, i1 false")
_SCALED = "wmma.scale.f32.16x16x128.f8f6f4"

_ATOMS = (
    _FP8_WMMA.atom("v_wmma_f32_16x16x128_fp8_fp8", float8_e4m3fn, 16, "<16 x i32>"),
    _FP8_WMMA.atom("v_wmma_f32_16x16x64_fp8_fp8", float8_e4m3fn, 16, "<8 x i32>"),
    _scaled(0).atom("v_wmma_scale_f32_16x16x128_f8f6f4_fp8", float8_e4m3fn, 16, "<16 x i32>", _SCALED),
    _scaled(4).atom("v_wmma_scale_f32_16x16x128_f8f6f4_fp4", uint8, 32, "<8 x i32>", _SCALED),
    _FLOAT_WMMA.atom("v_wmma_f32_16x16x32_bf16", bfloat16, 8, "<16 x bfloat>"),
    _FLOAT_WMMA.atom("v_wmma_f32_16x16x32_f16", float16, 8, "<16 x half>"),
    _FLOAT_WMMA.atom("v_wmma_f32_16x16x4_f32", float32, 2, "<2 x float>"),
    _INTEGER_WMMA.atom("v_wmma_i32_16x16x64_iu8", int8, 16, "<8 x i32>"),
    E4M3_TO_FLOAT32,
    e4m3_widening("v_cvt_pk_f16_fp8", float16, "gfx1250", "amdgcn.cvt.pk.f16.fp8(i16 %half{half})"),
    bfloat16_rounding("v_cvt_pk_bf16_f32", "gfx1250"),
)

# The descriptor's first group is {enable, LDS address, global address with 2 in its top bits}. Its second is
# one 256-bit number. Padding is counted in words: an interval of 2 << code, and an amount of code + 1.
# Extents are cut to the tile's, so that they fit the low halves of their fields, which straddle words.
# LLVM would do a signed minimum and maximum in one vector instruction.
_TENSOR_LOAD_TEXT = """
    %lds = ptrtoint ptr addrspace(3) %0 to i32
    %address = ptrtoint ptr addrspace(1) %1 to i64
    %typed = or i64 %address, -9223372036854775808
    %low = insertelement <4 x i32> <i32 1, i32 0, i32 0, i32 0>, i32 %lds, i32 1
    %halves = bitcast <4 x i32> %low to <2 x i64>
    %both = insertelement <2 x i64> %halves, i64 %typed, i32 1
    %first = bitcast <2 x i64> %both to <4 x i32>

    %twos = call i32 @llvm.cttz.i32(i32 %6, i1 false)
    %interval.code = sub i32 %twos, 3
    %interval = shl i32 %interval.code, 22
    %amount.words = lshr i32 %7, 2
    %amount.code = sub i32 %amount.words, 1
    %amount = shl i32 %amount.code, 25
    %pad.fields = or i32 %interval, %amount
    %pad.enabled = or i32 %pad.fields, 1048576
    %is.padded = icmp ne i32 %7, 0
    %pad = select i1 %is.padded, i32 %pad.enabled, i32 0
    %word0 = or i32 %pad, %8
    %most.rows = call i32 @llvm.umin.i32(i32 %3, i32 %5)
    %most.width = call i32 @llvm.umin.i32(i32 %4, i32 %6)
    %no.rows = icmp slt i32 %3, 0
    %no.width = icmp slt i32 %4, 0
    %rows = select i1 %no.rows, i32 0, i32 %most.rows
    %width = select i1 %no.width, i32 0, i32 %most.width
    %word1 = shl i32 %width, 16
    %word2 = shl i32 %rows, 16
    %word3 = shl i32 %6, 16
    %word5 = trunc i64 %2 to i32
    %stride.high = lshr i64 %2, 32
    %stride.word = trunc i64 %stride.high to i32
    %word6 = and i32 %stride.word, 65535
    %with0 = insertelement <8 x i32> zeroinitializer, i32 %word0, i32 0
    %with1 = insertelement <8 x i32> %with0, i32 %word1, i32 1
    %with2 = insertelement <8 x i32> %with1, i32 %word2, i32 2
    %with3 = insertelement <8 x i32> %with2, i32 %word3, i32 3
    %with4 = insertelement <8 x i32> %with3, i32 %5, i32 4
    %with5 = insertelement <8 x i32> %with4, i32 %word5, i32 5
    %second = insertelement <8 x i32> %with5, i32 %word6, i32 6
    call void @llvm.amdgcn.tensor.load.to.lds.d2(<4 x i32> %first, <8 x i32> %second, i32 0)
    ret void"""

# The instruction has no bounds, so lanes outside them store their own zeros.
_ASYNCHRONOUS_LOAD_TEXT = """
    entry:
      %bound = call i32 @llvm.smax.i32(i32 %3, i32 0)
      %inside = icmp ult i32 %2, %bound
      br i1 %inside, label %copy, label %clear
    copy:
      %offset = zext i32 %2 to i64
      %source = getelementptr i8, ptr addrspace(1) %1, i64 %offset
      call void @llvm.amdgcn.global.load.async.to.lds.b128(
          ptr addrspace(1) %source, ptr addrspace(3) %0, i32 0, i32 0)
      ret void
    clear:
      store <4 x i32> zeroinitializer, ptr addrspace(3) %0, align 16
      ret void"""

_REPLAY_MODE = "\ts_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1\n"
# The hardware fills no register as high as s64, and the no-op lets the write land before the access.
_FIRST_ACCESS = "\ts_mov_b64 s[64:65], 0\n\tv_nop\n\tglobal_prefetch_b8 v0, s[64:65] scope:SCOPE_SE\n"
_LEAST_SCALAR_REGISTERS = {".amdhsa_next_free_sgpr": 66, ".sgpr_count:": 68}  # the second includes VCC

# The opcodes of both halves of v_wmma_scale or v_wmma_scale16, and two encodings of a source.
_SCALED_WMMA = re.compile(rb"(?=..[\x35\x3a]\xcc......[\x33\x88]\xcc)", re.DOTALL)
_V0, _ZERO = 0x100, 0x80
_FLAGS_OFFSET, _XNACK_BITS = 48, 0x300


def add_entry_prologue(assembly: str) -> str:
    """Start a wave with a vector memory access outside any clause (LLVM PRs 208467 and 210874)."""
    entry = rf"(?m)^(\w+:\n)(?:{re.escape(_REPLAY_MODE)})?"
    assembly = re.sub(entry, rf"\1{_REPLAY_MODE}{_FIRST_ACCESS}", assembly, count=1)

    def raised(count: re.Match[str]) -> str:
        return f"{count[1]} {max(int(count[2]), _LEAST_SCALAR_REGISTERS[count[1]])}"

    return re.sub(rf"({'|'.join(map(re.escape, _LEAST_SCALAR_REGISTERS))}) +(\d+)", raised, assembly)


def encode_scaled_wmma(code: bytes, assembly: str) -> bytes:
    """Encode a scaled WMMA's unused source as 0 (LLVM PR 178404), for which the assembler has no syntax."""
    expected, fixed, found = assembly.count("\tv_wmma_scale"), bytearray(code), 0
    for match in _SCALED_WMMA.finditer(code) if expected else ():
        (sources,) = struct.unpack_from("<I", code, match.start() + 4)
        if match.start() % 4 == 0 and sources >> 18 & 0x1FF == _V0:
            struct.pack_into("<I", fixed, match.start() + 4, sources ^ (_V0 ^ _ZERO) << 18)
            found += 1
    if found != expected:
        raise CompileError(f"the assembler made {found} scaled WMMAs of the known form out of {expected}")
    return bytes(fixed)


def drop_xnack_mode(code: bytes, assembly: str) -> bytes:
    """Clear the XNACK mode in the ELF flags, since XNACK is always on (LLVM PR 204523)."""
    fixed = bytearray(code)
    (flags,) = struct.unpack_from("<I", code, _FLAGS_OFFSET)
    struct.pack_into("<I", fixed, _FLAGS_OFFSET, flags & ~_XNACK_BITS)
    return bytes(fixed)


_BACKEND = AmdBackend(
    Machine(TRIPLE, "gfx1250", ("-1024-addressable-vgprs",)),
    # These read the wrong half of an inline constant as LLVM 22 writes them (LLVM PRs 183487 and 209861).
    feature_fixups=("-fma-mix-bf16-insts", "-bf16-pk-insts", "-bf16-trans-insts"),
    assembly_fixups=(
        add_entry_prologue,
        hazards.separate_from_mode_writes,
        hazards.separate_from_wmma,
        hazards.separate_from_transcendentals,
        hazards.limit_tensor_copies,
    ),
    code_fixups=(encode_scaled_wmma, drop_xnack_mode),
)
GFX1250 = GpuTarget(
    name="gfx1250",
    backend=_BACKEND,
    features=frozenset({"gfx12", "gfx1250", "amd-ocp-fp8"}),
    wave_size=32,
    # The chip has 1,024, but LLVM 22 selects the banks above 256 wrongly (LLVM PR 186491).
    registers=256,
    shared_bytes=320 << 10,
    banks=Banks(64, 64),
    unit=Unit(
        simds=4, waves_per_simd=16, registers_per_lane=1024, register_granule=16, shared_bytes=320 << 10
    ),
    units=256,
    atoms=_ATOMS,
    approximations=APPROXIMATIONS,
    copy_atoms=(
        CopyAtom("tensor_load_to_lds", "tile", copy_tile, _TENSOR_LOAD_TEXT, ("gfx1250",), "tensorcnt"),
        CopyAtom(
            "global_load_async_to_lds_b128",
            "thread",
            copy_for_thread,
            _ASYNCHRONOUS_LOAD_TEXT,
            ("gfx1250",),
            "asynccnt",
            always_counts=False,
        ),
        buffer_load("buffer_load_b128", 0, "gfx1250"),
    ),
    matrix_loads=(
        transposed_load("ds_load_tr16_b128", 2, "r0 r1 r2 l3 l4", "l0 l1 l2", "ds.load.tr16.b128"),
        transposed_load("ds_load_tr8_b64", 1, "r0 r1 r2 l2 l4", "l0 l1 l3", "ds.load.tr8.b64"),
    ),
    max_cluster=16,
    has_buffers=True,
)
