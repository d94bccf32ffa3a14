"""MFMA and WMMA instructions. They all lay out their operands by one rule."""

from __future__ import annotations

import re
from typing import NamedTuple

from terrazzo.formats.dtypes import DType, uint8
from terrazzo.ir.types import vector_type
from terrazzo.lang.hardware.atoms import MatrixAtom, Operand
from terrazzo.targets.gpu.matrix_atoms import Holding, bits, wave_atom
from terrazzo.targets.llvm.text import type_text


class Instruction(NamedTuple):
    """Lane l holds row l % size of a and that column of b. Its k come in runs, in turn with other lanes'."""

    name: str  # it holds the shape
    dtype: DType  # uint8 stands for pairs of FP4
    run: int
    register_type: str  # of a and b, in the intrinsic
    intrinsic: str | None = None  # if it is not named as the instruction is


class Family(NamedTuple):
    feature: str
    wave_size: int
    result_run: int  # adjacent rows of c in one lane
    # The intrinsic's arguments, from {a}, {b}, {c}, {a_scale} and {b_scale}.
    arguments: str
    # What the lane bits above the row's, and the four bytes, select in a scale operand. x is not used.
    scales: Holding | None = None
    # How many atoms should take turns. One is enough where an atom can follow one that it depends on at once.
    block: tuple[int, int] = (1, 1)
    # LLVM text that makes %{0}.guarded of a scale %{0}, in a form that the instruction cannot misread.
    scale_guard: str = ""


def _holding(lane_axis: str, size: int, axis: str, length: int, run: int, wave_size: int) -> Holding:
    spread = run * wave_size // size
    return Holding(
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
        holdings = [_holding(axis, size, "k", depth, run, family.wave_size) for axis in "mn"]
        holdings.append(_holding("n", size, "m", size, family.result_run, family.wave_size))
        if family.scales is not None:
            holdings += [
                Holding(bits(axis, 1, size) + family.scales.lanes, family.scales.values) for axis in "mn"
            ]
        return wave_atom(
            name,
            (size, size, depth),
            dtype,
            holdings,
            lambda operands: _text(instruction, family, operands),
            family.feature,
            is_fp4=dtype is uint8,
            block=family.block,
        )

    return tuple(map(build, instructions))
