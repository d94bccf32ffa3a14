"""Blackwell's tcgen05: its atoms, its instruction descriptors, and the PTX of tensor memory (PTX ISA)."""

from __future__ import annotations

from math import prod

from terrazzo.formats.dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    int8,
    uint8,
)
from terrazzo.ir.nodes import Op
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.hardware.tensor_atoms import (
    CELL_SCALES,
    CHUNK_COLUMNS,
    CHUNK_SCALES,
    TENSOR_ROWS,
    TensorAtom,
    TensorProduct,
)
from terrazzo.lang.hardware.warpgroups import GROUP_ROWS
from terrazzo.targets.nvidia.warps import WarpEmitter
from terrazzo.targets.nvidia.wgmma import descriptor_fields, descriptors, vector_assembly

TENSOR_ATOMS = (
    TensorAtom("tcgen05.f16", float16),
    TensorAtom("tcgen05.f16", bfloat16),
    TensorAtom("tcgen05.i8", int8),
    TensorAtom("tcgen05.f8f6f4", float8_e4m3fn),
    TensorAtom("tcgen05.f8f6f4", float8_e5m2),
    TensorAtom("tcgen05.mxf8f6f4", float8_e4m3fn, float8_e8m0fnu, 32),
    TensorAtom("tcgen05.mxf4", uint8, float8_e8m0fnu, 32),
    TensorAtom("tcgen05.mxf4nvf4", uint8, float8_e4m3fn, 16),
)
_FORMATS = {float16: 0, bfloat16: 1, int8: 1, float8_e4m3fn: 0, float8_e5m2: 1, uint8: 1}

# A matrix descriptor is wgmma's, with a version. A chunk of scales is unswizzled rows of 16 bytes.
_VERSION = 1 << 46
_SCALE_FIELDS = _VERSION | GROUP_ROWS * CHUNK_BYTES >> 4 << 32
_ROW_SHIFT = 16  # in an address of tensor memory
_AFTER_SYNC, _BEFORE_SYNC = (f"tcgen05.fence::{side}_thread_sync" for side in ("after", "before"))


def instruction_descriptor(product: TensorProduct, first_scale: int = 0) -> int:
    """Encode a product's types and shape. `first_scale` is the byte of a cell at which its scales start."""
    atom = product.atom
    fields = {
        7: _FORMATS[atom.operand_dtype],
        10: _FORMATS[atom.operand_dtype],
        15: not product.a.is_k_major,
        16: not product.b.is_k_major,
        17: product.columns >> 3,
        24: TENSOR_ROWS >> 4,
    }
    if atom.scale_dtype is None:
        fields[4] = 1 if atom.accumulator_dtype is float32 else 2
    else:
        fields |= {4: first_scale, 23: atom.scale_dtype is float8_e8m0fnu, 29: first_scale}
    return sum(value << bit for bit, value in fields.items())


class Tcgen05Emitter(WarpEmitter):
    """The part of NVIDIA's emitter for tensor memory. Each access brings its own fences."""

    def emit_tensor_reserve(self, op: Op) -> None:
        text = f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {op.attrs['count']}"
        self.ptx(text, self.shared_address(op.operands[0]))
        self.ptx("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned")
        self.ptx(_BEFORE_SYNC)

    def emit_tensor_free(self, op: Op) -> None:
        self.ptx(_AFTER_SYNC)
        text = f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {op.attrs['count']}"
        self.ptx(text, self.typed(op.operands[0]))

    def emit_tensor_load(self, op: Op) -> str:
        """The load and its wait are one statement, lest LLVM read the registers between them."""
        size, count = self.target.wave_size, op.result.type.size
        quarter = self.let(f"and i32 {self.let(f'trunc i64 {self.wave} to i32')}, {TENSOR_ROWS // size - 1}")
        rows = self.let(f"mul i32 {quarter}, {size << _ROW_SHIFT}")
        rows = self.let(f"add i32 {rows}, {op.attrs['row'] << _ROW_SHIFT}")
        address = self.let(f"add {self.typed(op.operands[0])}, {rows}")
        registers = ", ".join(f"${n}" for n in range(count))
        load = f"tcgen05.ld.sync.aligned.16x256b.x{count // 4}.b32 {{{registers}}}, [${count}]"
        text = f"{_AFTER_SYNC}; " * op.attrs["is_first"] + f"{load}; tcgen05.wait::ld.sync.aligned;"
        text += f" {_BEFORE_SYNC};" * op.attrs["is_last"]
        return vector_assembly(self, text, op.result, None, {f"i32 {address}": "r"})

    def copy_scales(self, op: Op) -> list[list[str]]:
        """Copy a product's scales to tensor memory. Return a's and b's columns, for each cell along K."""
        product: TensorProduct = op.attrs["product"]
        *pointers, first = op.operands[4:]
        cells, used = range(product.steps * product.atom.scales_per_step // CELL_SCALES), 0
        found: list[list[str]] = [[] for _ in cells]
        # b's come first, so that they start at a multiple of their width.
        for pointer, chunks in zip(pointers[::-1], product.scale_chunks[::-1], strict=True):
            starts = range(0, len(cells) * chunks * CHUNK_SCALES, CHUNK_SCALES)
            for number, source in enumerate(descriptors(self, pointer, starts, _SCALE_FIELDS)):
                column, used = f"i32 {self.let(f'add {self.typed(first)}, {used}')}", used + CHUNK_COLUMNS
                self.ptx("tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], $1", column, f"i64 {source}")
                if number % chunks == 0:
                    found[number // chunks].insert(0, column)
        return found

    def emit_tensor_product(self, op: Op) -> None:
        product: TensorProduct = op.attrs["product"]
        atom, (column, accumulates) = product.atom, map(self.typed, op.operands[2:4])
        lefts, rights = (
            descriptors(self, pointer, matrix.starts(product.steps), descriptor_fields(matrix) | _VERSION)
            for pointer, matrix in zip(op.operands, (product.a, product.b), strict=False)
        )
        if op.attrs["fences"]:
            self.emit_proxy_fence(op)
        self.ptx(_AFTER_SYNC)
        text = f"tcgen05.mma.cta_group::1.kind::{atom.name.partition('.')[2]}"
        scales: list[list[str]] = [[]]
        if atom.scale_block:
            text += f".block_scale.block{atom.scale_block} [$0], $1, $2, $3, [$5], [$6], $4"
            scales = self.copy_scales(op)
        else:
            text += " [$0], $1, $2, $3, $4"
        for step, (a, b) in enumerate(zip(lefts, rights, strict=True)):
            cell, byte = divmod(step * atom.scales_per_step, CELL_SCALES)
            shape, adds = instruction_descriptor(product, byte), "i1 true" if step else accumulates
            self.ptx(text, column, f"i64 {a}", f"i64 {b}", f"i32 {shape}", adds, *scales[cell])

    def emit_mbarrier_arrive(self, op: Op) -> None:
        if "commits" not in op.attrs:
            return super().emit_mbarrier_arrive(op)
        if op.attrs["releases"]:
            self.ptx("fence.acq_rel.cta")
            self.do("call void @llvm.nvvm.bar.warp.sync(i32 -1)")
        operands, form = [f"i1 {self.elected_lane()}", self.shared_address(op.operands[0])], "b64 [$1]"
        if op.attrs["scope"] == "cluster":
            operands.append(f"i16 {(1 << prod(self.kernel.cluster)) - 1}")
            form = "multicast::cluster.b64 [$1], $2"
        return self.ptx(
            f"@$0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.{form}", *operands
        )
