"""The atoms that NVIDIA's chips share. Each one's feature names the first chip that has it."""

from dataclasses import replace
from functools import partial
from typing import Any

from terrazzo.formats.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e8m0fnu,
    float16,
    float32,
    int8,
    int32,
    uint8,
)
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.values import Vector
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom, CopyAtom, MatrixAtom, MatrixLoad, Operand
from terrazzo.lang.ops.dots import SCALE_BLOCKS
from terrazzo.lang.ops.grid import lane_id, wave_shuffle
from terrazzo.lang.ops.maths import maximum, minimum
from terrazzo.targets.gpu.atoms import (
    FragmentLayout,
    bfloat16_rounding,
    bits,
    copy_for_thread,
    e4m3_widening,
    rounded_to_e4m3,
    wave_atom,
)
from terrazzo.targets.llvm.emitter import element_text, type_text
from terrazzo.targets.nvidia.pairs import BFLOAT16_WIDENING, PAIR_ATOMS

# By the scales' dtype, how operand n becomes a register. The instruction would not see the sign of an E4M3
# scale, so a negative one becomes NaN.
_SCALES_TEXT = {
    float8_e8m0fnu: """
        %bytes{n} = bitcast <{count} x i8> %{n} to i{bits}
        %scales{n} = zext i{bits} %bytes{n} to i32""",
    float8_e4m3fn: """
        %bytes{n} = bitcast <4 x i8> %{n} to i32
        %signs{n} = call i32 @llvm.nvvm.prmt(i32 %bytes{n}, i32 0, i32 u0xBA98)
        %spoilt{n} = or i32 %bytes{n}, %signs{n}
        %scales{n} = and i32 %spoilt{n}, u0x7F7F7F7F""",
}


def _mma_text(intrinsic: str, register_type: str, operands: tuple[Operand, ...]) -> str:
    """Write an MMA's LLVM body. The intrinsic takes and returns each register separately."""
    element, lines, arguments = element_text(operands[2][0]), [], []
    for number, operand in enumerate(operands[:3]):
        count, word = operand[0].bits * operand[1] // 32, element if number == 2 else "i32"
        passed = element if number == 2 else register_type
        lines.append(
            f"%words{number} = bitcast {type_text(vector_type(*operand))} %{number} to <{count} x {word}>"
        )
        for n in range(count):
            lines.append(f"%word{number}.{n} = extractelement <{count} x {word}> %words{number}, i32 {n}")
            lines.append(f"%register{number}.{n} = bitcast {word} %word{number}.{n} to {passed}")
            arguments.append(f"{passed} %register{number}.{n}")
    for number, (dtype, count) in enumerate(operands[3:], 3):
        lines.append(_SCALES_TEXT[dtype].format(n=number, count=count, bits=8 * count))
        arguments.append(f"i32 %scales{number}, i16 0, i16 0")  # the first bytes, of a quad's first lanes
    results, total, so_far = f"{{{', '.join([element] * 4)}}}", f"<4 x {element}>", "poison"
    lines.append(f"%d = call {results} @llvm.nvvm.mma.{intrinsic}({', '.join(arguments)})")
    for n in range(4):
        lines.append(f"%d{n} = extractvalue {results} %d, {n}")
        lines.append(f"%with{n} = insertelement {total} {so_far}, {element} %d{n}, i32 {n}")
        so_far = f"%with{n}"
    return "\n".join([*lines, f"ret {total} {so_far}"])


def _fragments(run: int) -> list[FragmentLayout]:
    """Lay out a, b and c. Four lanes share a row, and a register holds `run` adjacent k (PTX ISA)."""
    within, across, halves = bits("k", 1, run), bits("k", run, 4 * run), bits("k", 4 * run, 8 * run)
    return [
        FragmentLayout(f"{across} m0 m1 m2", f"{within} m3 {halves}"),
        FragmentLayout(f"{across} n0 n1 n2", within + halves),
        FragmentLayout("n1 n2 m0 m1 m2", "n0 m3"),
    ]


def _mma(
    name: str, dtype: DType, suffix: str, register_type: str = "i32", feature: str = "sm_80"
) -> MatrixAtom:
    run = 4 // dtype.itemsize
    text = partial(_mma_text, f"m16n8k{8 * run}.row.col.{suffix}", register_type)
    return wave_atom(name, (16, 8, 8 * run), dtype, _fragments(run), text, feature)


def block_scaled_mma(name: str, dtype: DType, scale_dtype: DType, suffix: str) -> MatrixAtom:
    """Build one of sm_120's mma with block scales. uint8 stands for pairs of FP4.

    Of each four lanes, the first has the scales of their row of a and column of b, and the second those of
    the row 8 below.
    """
    is_fp4 = dtype is uint8
    K = 32 << is_fp4
    blocks = bits("k", SCALE_BLOCKS[scale_dtype], K)
    fragments = _fragments(K // 8)
    fragments += [FragmentLayout("m3 x0 m0 m1 m2", blocks), FragmentLayout("x0 x1 n0 n1 n2", blocks)]
    text = partial(_mma_text, f"block.scale.m16n8k{K}.row.col.{suffix}", "i32")
    return wave_atom(
        name, (16, 8, K), dtype, fragments, text, "sm_120", is_fp4=is_fp4, scale_dtype=scale_dtype
    )


def _ldmatrix(itemsize: int, lanes: str, values: str, form: str = "") -> MatrixLoad:
    """Build an ldmatrix of four 8x8 matrices of 16-bit elements. Eight lanes give each one's rows."""
    four, so_far = "{i32, i32, i32, i32}", "poison"
    lines = [f"%d = call {four} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{form}.b16(ptr addrspace(3) %0)"]
    for n in range(4):
        lines.append(f"%d{n} = extractvalue {four} %d, {n}")
        lines.append(f"%with{n} = insertelement <4 x i32> {so_far}, i32 %d{n}, i32 {n}")
        so_far = f"%with{n}"
    text = "\n".join([*lines, f"ret <4 x i32> {so_far}"])
    return MatrixLoad(f"ldmatrix.x4{form}", itemsize, tuple(lanes.split()), tuple(values.split()), text)


def _redux(name: str) -> Atom:
    """Build the atom that gives each lane a reduction of an int32 over its whole warp."""

    @function
    def body(total: Vector) -> Any:
        for mask in (1, 2, 4, 8, 16):
            other = wave_shuffle(total, lane_id() ^ mask)
            total = total + other if name == "add" else (minimum if name == "min" else maximum)(total, other)
        return total

    text = f"""
        %own = extractelement <1 x i32> %0, i32 0
        %total = call i32 @llvm.nvvm.redux.sync.{name}(i32 %own, i32 -1)
        %result = insertelement <1 x i32> poison, i32 %total, i32 0
        ret <1 x i32> %result"""
    return Atom(f"redux.sync.{name}.s32", ((int32, 1),), (int32, 1), body, text, ("sm_80",))


def _stmatrix(load: MatrixLoad) -> MatrixLoad:
    """Build the inverse of an ldmatrix."""
    form, words = load.name.removeprefix("ldmatrix"), ", ".join(f"i32 %d{n}" for n in range(4))
    lines = [f"%d{n} = extractelement <4 x i32> %1, i32 {n}" for n in range(4)]
    lines.append(f"call void @llvm.nvvm.stmatrix.sync.aligned.m8n8{form}.b16(ptr addrspace(3) %0, {words})")
    return replace(load, name=f"stmatrix{form}", llvm="\n".join([*lines, "ret void"]))


# cp.async reads as many bytes as its last operand says, and fills the rest with zeros.
_CP_ASYNC_TEXT = """
    %positive = call i32 @llvm.umin.i32(i32 %2, i32 2147483647)
    %inside = icmp slt i32 %positive, %3
    %bytes = select i1 %inside, i32 16, i32 0
    %offset = zext i32 %positive to i64
    %source = getelementptr i8, ptr addrspace(1) %1, i64 %offset
    call void @llvm.nvvm.cp.async.cg.shared.global.16.s(
        ptr addrspace(3) %0, ptr addrspace(1) %source, i32 %bytes)
    ret void"""

CP_ASYNC = CopyAtom("cp.async", "thread", copy_for_thread, _CP_ASYNC_TEXT, ("sm_80",))
REDUX = {name: _redux(name) for name in ("add", "min", "max")}
LDMATRIX = (
    _ldmatrix(2, "r1 r2 l0 l1 l2", "r0 l3 l4"),
    _ldmatrix(1, "r2 r3 l0 l1 l2", "r0 r1 l3 l4"),
    _ldmatrix(2, "l1 l2 r0 r1 r2", "l0 l3 l4", ".trans"),
)
STMATRIX = tuple(map(_stmatrix, LDMATRIX))
COMMON_ATOMS = (
    _mma("mma.m16n8k16.bf16", bfloat16, "bf16"),
    _mma("mma.m16n8k16.f16", float16, "f32.f32", "<2 x half>"),
    _mma("mma.m16n8k32.s8", int8, "s8"),
    bfloat16_rounding("cvt.rn.bf16x2.f32", "sm_80"),
    BFLOAT16_WIDENING,
    *PAIR_ATOMS,
)
FP8_MMA = _mma("mma.m16n8k32.e4m3", float8_e4m3fn, "f32.e4m3.e4m3.f32", feature="sm_89")
_FP8_WIDENING = e4m3_widening(
    "cvt.rn.f16x2.e4m3x2", float16, "sm_89", "nvvm.e4m3x2.to.f16x2.rn(i16 %half{half})"
)
# The instruction drops the sign of a NaN, which other targets keep, so the floats' signs are copied in.
_FP8_ROUNDING_TEXT = (
    "".join(
        f"""
    %x{n} = extractelement <4 x float> %0, i32 {n}
    %bits{n} = bitcast float %x{n} to i32"""
        for n in range(4)
    )
    + """
    %low = call i16 @llvm.nvvm.ff.to.e4m3x2.rn(float %x1, float %x0)
    %high = call i16 @llvm.nvvm.ff.to.e4m3x2.rn(float %x3, float %x2)
    %half = insertelement <2 x i16> poison, i16 %low, i32 0
    %halves = insertelement <2 x i16> %half, i16 %high, i32 1
    %codes = bitcast <2 x i16> %halves to i32
    %tops01 = call i32 @llvm.nvvm.prmt(i32 %bits0, i32 %bits1, i32 u0x73)
    %tops23 = call i32 @llvm.nvvm.prmt(i32 %bits2, i32 %bits3, i32 u0x73)
    %tops = call i32 @llvm.nvvm.prmt(i32 %tops01, i32 %tops23, i32 u0x5410)
    %signs = and i32 %tops, u0x80808080
    %signed = or i32 %codes, %signs
    %result = bitcast i32 %signed to <4 x i8>
    ret <4 x i8> %result"""
)
_FP8_ROUNDING = Atom(
    "cvt.rn.satfinite.e4m3x2.f32",
    ((float32, 4),),
    (float8_e4m3fn, 4),
    rounded_to_e4m3,
    _FP8_ROUNDING_TEXT,
    ("sm_89",),
)
FP8_CONVERSIONS = (_FP8_WIDENING, _FP8_ROUNDING)
FP8_ATOMS = (FP8_MMA, *FP8_CONVERSIONS)
