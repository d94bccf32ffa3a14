"""Builders for AMD's atoms: MFMA and WMMA, which lay out their operands by one rule, and buffer loads."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from terrazzo.formats.dtypes import DType, float32, uint8
from terrazzo.ir.types import vector_type
from terrazzo.lang.hardware.atoms import CopyAtom, MatrixAtom, MatrixLoad, Operand
from terrazzo.targets.gpu.atoms import FragmentLayout, bits, e4m3_widening, read_chunk, wave_atom
from terrazzo.targets.llvm.emitter import type_text

# The instruction set manuals give each 1 ulp.
APPROXIMATIONS = dict.fromkeys(("exp2", "log2", "reciprocal", "sqrt", "rsqrt"), 1.0)


class Family(NamedTuple):
    """What a group of MFMAs or WMMAs have in common."""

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
    steps_along_k: bool = False  # as in `MatrixAtom`

    def atom(self, name: str, dtype: DType, run: int, register_type: str, intrinsic: str = "") -> MatrixAtom:
        """Build the atom of an instruction, whose `name` includes its shape. uint8 stands for pairs of FP4.

        Lane l holds row l % M of a and the same column of b, in runs of `run` adjacent k. The intrinsic takes
        both as `register_type`; `intrinsic` is needed only if LLVM names it unlike the instruction.
        If a run is all of K, as on RDNA 3, the lanes from M up must repeat those below.
        """
        size, _, K = map(int, re.findall(r"(\d+)x(\d+)x(\d+)", name)[0])
        fragments = [self._fragment(axis, size, "k", K, run) for axis in "mn"]
        fragments.append(self._fragment("n", size, "m", size, self.result_run))
        if scales := self.scales:
            fragments += [FragmentLayout(bits(axis, 1, size) + scales.lanes, scales.values) for axis in "mn"]
        text = partial(self._text, intrinsic or name.removeprefix("v_").replace("_", "."), register_type)
        shape, is_fp4 = (size, size, K), dtype is uint8
        atom = wave_atom(name, shape, dtype, fragments, text, self.feature, is_fp4=is_fp4, block=self.block)
        return replace(atom, steps_along_k=self.steps_along_k)

    def _fragment(self, lane_axis: str, size: int, axis: str, length: int, run: int) -> FragmentLayout:
        spread = run * self.wave_size // size
        lanes = bits(lane_axis, 1, size) + bits(axis if run < length else "x", run, spread)
        return FragmentLayout(lanes, bits(axis, 1, run) + bits(axis, spread, length))

    def _text(self, intrinsic: str, register_type: str, operands: tuple[Operand, ...]) -> str:
        types = [type_text(vector_type(*operand)) for operand in operands]
        passed = [register_type] * 2 + [types[2], "i32", "i32"]
        names = dict(zip(("a", "b", "c", "a_scale", "b_scale"), passed[: len(types)], strict=False))
        casts = [f"%{name} = bitcast {types[n]} %{n} to {to}" for n, (name, to) in enumerate(names.items())]
        given = {name: f"{type} %{name}" for name, type in names.items()}
        for name in list(names)[3:]:
            casts.append(self.scale_guard.format(name))
            given[name] += ".guarded"
        call = f"%d = call {types[2]} @llvm.amdgcn.{intrinsic}({self.arguments.format(**given)})"
        return "\n".join([*casts, call, f"ret {types[2]} %d"])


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


def transposed_load(name: str, itemsize: int, lanes: str, values: str, intrinsic: str) -> MatrixLoad:
    """Build a transposing read of LDS. Its intrinsic gives 16-bit elements as such, and bytes as words."""
    count = 1 << len(values.split())
    words = f"<{count * itemsize // 4} x i32>"
    loaded = f"<{count} x i16>" if itemsize == 2 else words
    text = f"""
        %loaded = call {loaded} @llvm.amdgcn.{intrinsic}(ptr addrspace(3) %0)
        %words = bitcast {loaded} %loaded to {words}
        ret {words} %words"""
    return MatrixLoad(name, itemsize, tuple(lanes.split()), tuple(values.split()), text)


E4M3_TO_FLOAT32 = e4m3_widening(
    "v_cvt_pk_f32_fp8", float32, "amd-ocp-fp8", "amdgcn.cvt.pk.f32.fp8(i32 %word, i1 {half})"
)
