"""Builders for AMD's atoms: MFMA and WMMA, which lay out their operands by one rule, and buffer loads."""

from __future__ import annotations

import re
from typing import NamedTuple

from terrazzo.formats.dtypes import DType, float32, uint8
from terrazzo.ir.types import vector_type
from terrazzo.lang.hardware.atoms import CopyAtom, MatrixAtom, Operand
from terrazzo.targets.gpu.atoms import FragmentLayout, bits, e4m3_widening, read_chunk, wave_atom
from terrazzo.targets.llvm.text import type_text


class Instruction(NamedTuple):
    """An MFMA or WMMA. Lane l holds row l % M of a and the same column of b, in runs of adjacent k."""

    name: str  # includes the shape
    dtype: DType  # uint8 stands for pairs of FP4
    run: int  # adjacent k in one lane
    register_type: str  # of a and b, in the intrinsic
    intrinsic: str | None = None  # if it is not named as the instruction is


class Family(NamedTuple):
    """What a group of matrix instructions have in common."""

    feature: str
    wave_size: int
    result_run: int  # adjacent rows of c in one lane
    # The intrinsic's arguments, from {a}, {b}, {c}, {a_scale} and {b_scale}.
    arguments: str
    # What the lane bits above the row's, and the four bytes, select in a scale operand. x is not used.
    scales: FragmentLayout | None = None
    # How many independent atoms to interleave. One is enough where dependent atoms issue back to back.
    block: tuple[int, int] = (1, 1)
    # LLVM text that makes %{0}.guarded of a scale %{0}, in a form that the instruction cannot misread.
    scale_guard: str = ""


def _fragment(lane_axis: str, size: int, axis: str, length: int, run: int, wave_size: int) -> FragmentLayout:
    spread = run * wave_size // size
    return FragmentLayout(
        bits(lane_axis, 1, size) + bits(axis, run, spread), bits(axis, 1, run) + bits(axis, spread, length)
    )


def _text(instruction: Instruction, family: Family, operands: tuple[Operand, ...]) -> str:
    types = [type_text(vector_type(*operand)) for operand in operands]
    passed = [instruction.register_type] * 2 + [types[2], "i32", "i32"]
    names = dict(zip(("a", "b", "c", "a_scale", "b_scale"), passed[: len(types)], strict=False))
    casts = [f"%{name} = bitcast {types[n]} %{n} to {type}" for n, (name, type) in enumerate(names.items())]
    given = {name: f"{type} %{name}" for name, type in names.items()}
    for name in list(names)[3:]:
        casts.append(family.scale_guard.format(name))
        given[name] += ".guarded"
    arguments = family.arguments.format(**given)
    intrinsic = instruction.intrinsic or instruction.name.removeprefix("v_").replace("_", ".")
    call = f"%d = call {types[2]} @llvm.amdgcn.{intrinsic}({arguments})"
    return "\n".join([*casts, call, f"ret {types[2]} %d"])


def matrix_atoms(family: Family, *instructions: Instruction) -> tuple[MatrixAtom, ...]:
    def build(instruction: Instruction) -> MatrixAtom:
        name, dtype, run, *_ = instruction
        size, _, depth = map(int, re.findall(r"(\d+)x(\d+)x(\d+)", name)[0])
        fragments = [_fragment(axis, size, "k", depth, run, family.wave_size) for axis in "mn"]
        fragments.append(_fragment("n", size, "m", size, family.result_run, family.wave_size))
        if family.scales is not None:
            fragments += [
                FragmentLayout(bits(axis, 1, size) + family.scales.lanes, family.scales.values)
                for axis in "mn"
            ]
        return wave_atom(
            name,
            (size, size, depth),
            dtype,
            fragments,
            lambda operands: _text(instruction, family, operands),
            family.feature,
            is_fp4=dtype is uint8,
            block=family.block,
        )

    return tuple(map(build, instructions))


def buffer_resource(source: str, bound: str, flags: int) -> str:
    """LLVM text that defines %buffer. `flags` is the last word of the chip's descriptor of raw bytes."""
    return f"""
        %least = call i32 @llvm.smax.i32(i32 {bound}, i32 0)
        %records = zext i32 %least to i64
        %buffer = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc(
            ptr addrspace(1) {source}, i16 0, i64 %records, i32 {flags})"""


def buffer_load(name: str, flags: int, feature: str) -> CopyAtom:
    """Build a bounds-checked 16-byte load. A negative offset wraps around, so the bound stops it too."""
    text = f"""{buffer_resource("%0", "%2", flags)}
        %words = call <4 x i32> @llvm.amdgcn.raw.ptr.buffer.load(
            ptr addrspace(8) %buffer, i32 %1, i32 0, i32 0)
        %bytes = bitcast <4 x i32> %words to <16 x i8>
        ret <16 x i8> %bytes"""
    return CopyAtom(name, "registers", read_chunk, text, (feature,))


E4M3_TO_FLOAT32 = e4m3_widening(
    "v_cvt_pk_f32_fp8",
    float32,
    "amd-ocp-fp8",
    *(f"amdgcn.cvt.pk.f32.fp8(i32 %word, i1 {half})" for half in (0, 1)),
)
