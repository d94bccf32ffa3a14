"""Hopper's wgmma: its atoms, its matrix descriptors, and the inline PTX of a product (PTX ISA)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from terrazzo.formats.dtypes import int32
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import vector_type
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, MatrixAtom
from terrazzo.lang.hardware.warpgroups import Product, SharedMatrix, WarpgroupAtom
from terrazzo.targets.gpu.emitter import GpuEmitter
from terrazzo.targets.llvm.emitter import element_text

_SWIZZLE_MODES = {16: 0, 128: 1, 64: 2, 32: 3}
# A longer product makes each descriptor just before its use, since registers could not hold them all.
_MOST_HELD_DESCRIPTORS = 16


def wgmma(wave_atom: MatrixAtom) -> WarpgroupAtom:
    """Build the wgmma for an mma.sync's operands. Its FP8 form sums with only 13 bits of fraction."""
    dtype, element = wave_atom.operand_dtype, wave_atom.name.rpartition(".")[2]
    name = f"wgmma.{'f32' if dtype.is_float else 's32'}.{element}.{element}"
    return WarpgroupAtom(
        name, wave_atom, 4, dtype.bits == 16, 128 if dtype.is_float and dtype.bits == 8 else None
    )


def descriptor_fields(matrix: SharedMatrix) -> int:
    """Return a descriptor's leading and stride byte offsets and its swizzle mode, in their places."""
    panels, groups = matrix.strides
    leading, stride = (
        (panels, groups) if matrix.is_k_major or matrix.width > CHUNK_BYTES else (groups, panels)
    )
    return leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLE_MODES[matrix.width] << 62


def _address_field(emitter: GpuEmitter, pointer: Var) -> str:
    address = emitter.let(f"lshr i32 {emitter.let(f'ptrtoint {emitter.typed(pointer)} to i32')}, 4")
    return emitter.let(f"and i32 {address}, 16383")  # in a cluster, the higher bits name the workgroup


def descriptors(emitter: GpuEmitter, pointer: Var, starts: Sequence[int], fields: int) -> list[str]:
    """Emit the descriptors of the matrices that start this many bytes past a pointer."""
    address = _address_field(emitter, pointer)
    lows = (emitter.let(f"add i32 {address}, {fields % (1 << 32) + (start >> 4)}") for start in starts)
    return [
        emitter.let(f"or i64 {emitter.let(f'zext i32 {low} to i64')}, {fields >> 32 << 32}") for low in lows
    ]


def _registers(emitter: GpuEmitter, vector: Var) -> list[str]:
    element = element_text(vector.type.dtype)
    picks = (f"extractelement {emitter.typed(vector)}, i32 {n}" for n in range(vector.type.size))
    return [f"{element} {emitter.let(pick)}" for pick in picks]


def vector_assembly(
    emitter: GpuEmitter, text: str, result: Var, tied: Var | None, inputs: dict[str, str]
) -> str:
    """Emit PTX that writes a vector, whose registers start as those of `tied`. Inputs have constraints."""
    type, element = result.type, element_text(result.type.dtype)
    given = [] if tied is None else _registers(emitter, tied)
    constraints = [f"=&{'f' if type.dtype.is_float else 'r'}"] * type.size
    constraints += [*inputs.values(), *map(str, range(len(given))), "~{memory}"]
    fields, vector = f"{{{', '.join([element] * type.size)}}}", "poison"
    call = f'asm sideeffect "{text}", "{",".join(constraints)}"({", ".join([*inputs, *given])})'
    results = emitter.let(f"call {fields} {call} convergent")
    for n in range(type.size):
        value = emitter.let(f"extractvalue {fields} {results}, {n}")
        vector = emitter.let(f"insertelement {emitter.spell(type)} {vector}, {element} {value}, i32 {n}")
    return vector


def start_product(emitter: GpuEmitter, op: Op) -> str:
    """Emit a product as one statement, so that nothing writes its registers after its fence."""
    product: Product = op.attrs["product"]
    inputs, numbers = dict[str, str](), count(op.result.type.size)

    def passed(value: str, constraint: str) -> str:
        inputs[value] = constraint
        return f"${next(numbers)}"

    def in_memory(name: str, pointer: Var, matrix: SharedMatrix) -> list[tuple[str, str]]:
        """For each step: the PTX that makes its descriptor, if LLVM does not, and the operand."""
        starts, fields = matrix.starts(product.steps), descriptor_fields(matrix)
        if product.steps <= _MOST_HELD_DESCRIPTORS:
            return [
                ("", passed(f"i64 {each}", "l")) for each in descriptors(emitter, pointer, starts, fields)
            ]
        address, (high, low) = passed(f"i32 {_address_field(emitter, pointer)}", "r"), divmod(fields, 1 << 32)
        return [
            (f"add.u32 low, {address}, {low + (start >> 4)}; mov.b64 {name}, {{low, {high}}}; ", name)
            for start in starts
        ]

    def in_registers(vector: Var) -> str:
        words = emitter.bind(
            type := vector_type(int32, 4), emitter.recast(emitter.values[vector], vector.type, type)
        )
        return f"{{{', '.join(passed(each, 'r') for each in _registers(emitter, words))}}}"

    b, *a = op.operands[: len(op.operands) - product.is_tied]
    lefts = in_memory("a", a[0], product.a) if product.a else [("", in_registers(each)) for each in a]
    atom, totals = product.atom, ", ".join(f"${n}" for n in range(op.result.type.size))
    shape = f"m{atom.rows}n{product.columns}k{atom.wave_atom.shape[2]}"
    opcode = atom.name.replace("wgmma", f"wgmma.mma_async.sync.aligned.{shape}")
    options = ", 1, 1" * op.result.type.dtype.is_float  # the signs of a and b
    options += "".join(
        f", {int(not each.is_k_major)}" for each in (product.a, product.b) if each and atom.transposes
    )
    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for step, (left, right) in enumerate(zip(lefts, in_memory("b", b, product.b), strict=True)):
        operands = f"{{{totals}}}, {left[1]}, {right[1]}, {int(product.accumulates or step > 0)}"
        lines += [left[0] + right[0], f"{opcode} {operands}{options};"]
    text = "\\0A\\09".join([*lines, "wgmma.commit_group.sync.aligned; }"])
    return vector_assembly(emitter, text, op.result, op.operands[-1] if product.is_tied else None, inputs)


def await_products(emitter: GpuEmitter, op: Op) -> str | None:
    """The wait is tied to the result, since LLVM would otherwise be free to read that earlier."""
    if op.results:
        return vector_assembly(
            emitter, f"wgmma.wait_group.sync.aligned {op.attrs['pending']};", op.result, op.operands[0], {}
        )
    emitter.do(f"call void @llvm.nvvm.wgmma.wait_group.sync.aligned(i64 {op.attrs['pending']})")
    return None
