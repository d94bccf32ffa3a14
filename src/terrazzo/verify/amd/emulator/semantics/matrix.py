"""MFMA and WMMA. The lane layouts are written here from AMD's figures, and the compiler's are not used.

In every operand a lane holds one row of A, or one column of B, C or D: that of `lane % size`. Its *group*,
`lane // size`, picks which k (or which rows of C and D): the groups take turns, a run of elements each.
An A of 32 rows on gfx1250 is two such operands of 16 rows, one after the other.
On gfx11 each group holds all of A and of B, and a 16-bit element of C or D has a register to itself.
"""

import operator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from terrazzo.verify.amd.emulator.native import matrix, products
from terrazzo.verify.amd.emulator.native.matrix import RUN
from terrazzo.verify.amd.emulator.native.products import ACCUMULATOR, SCALES, UNUSED
from terrazzo.verify.amd.emulator.operands import BITS, Operands
from terrazzo.verify.amd.emulator.semantics.table import expand, instruction
from terrazzo.verify.amd.isa.instructions import Constant, Register
from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.narrow_floats import bits_of, values_of
from terrazzo.verify.emulation.steps import Lanes, Unsupported

_WHOLE_WORDS = {"f32": matrix.FLOAT32, "xf32": matrix.FLOAT32, "f64": matrix.FLOAT64, "i32": matrix.INT32}
_FORMATS = {"f16": "float16", "bf16": "bfloat16", "i8": "int8"}
# By their numbers in cbsz and blgp, and their names in matrix_a_fmt and matrix_b_fmt.
_MIXED = {
    "FP8": "float8_e4m3fn",
    "BF8": "float8_e5m2",
    "FP6": "float6_e2m3fn",
    "BF6": "float6_e3m2fn",
    "FP4": "float4_e2m1fn",
}
_SCALE_FORMATS = {"E8": "float8_e8m0fnu", "E4M3": "float8_e4m3fn"}
_UNIT_SCALES = 0x7F7F7F7F
_RESULT_RUNS = {9: 4, 11: 1, 12: 8}  # By generation: the adjacent rows of C in one lane.


class _Product(NamedTuple):
    m: int
    size: int  # n, and the lanes in a group.
    depth: int
    inputs: tuple[str, str]
    accumulator: str
    result: str
    scale_block: int  # How many k share a scale; 0 for none.
    is_sparse: bool  # A holds two of every four k, and D is also the accumulator.

    def width(self, slot: int) -> int:
        """The rows of A, or the columns of B."""
        return self.size if slot else self.m


def _layout(lanes: int, size: int, elements: int, run: int, tiles: int = 1) -> np.ndarray:
    tile, element, lane = np.ogrid[:tiles, : elements // tiles, :lanes:RUN]
    along = (element // run * (lanes // size) + lane // size) * run + element % run
    return np.asarray((along * tiles + tile) * size + lane % size, np.uint32)


def _repeated_layout(lanes: int, depth: int) -> np.ndarray:
    return _layout(RUN, RUN, depth, depth).repeat(lanes // RUN, axis=-1)


def _wmma_scale_layout(blocks: int, width: int, half: int) -> np.ndarray:
    """The layout of a WMMA's scales: a byte for each block, in `width` lanes from that half of the wave."""
    block, lane = np.ogrid[:blocks, :32:RUN]
    row = lane - half * RUN
    return np.where((row >= 0) & (row < width), block * width + row, UNUSED - SCALES).astype(np.uint32)


def _format(op: Operands, name: str, slot: int) -> str:
    if name == "f8f6f4" and op.chip.generation == 9:
        name = dict(enumerate(_MIXED)).get(op.modifier(("cbsz", "blgp")[slot]), "")
    elif name == "f8f6f4":
        name = str(op.modifier(f"matrix_{'ab'[slot]}_fmt", "FP8")).rpartition("_")[2]
        name = name if name in _MIXED else ""
    elif name.startswith("iu"):
        return f"{'' if op.selector('neg_lo', slot) else 'u'}int{name[2:]}"
    elif op.selector("neg_lo", slot) or op.selector("neg_hi", slot):
        raise Unsupported("negated A and B operands are not emulated")
    if not name:
        raise Unsupported("this operand format is not emulated")
    return (_FORMATS | _MIXED | {"f4": _MIXED["FP4"], "fp8": op.chip.fp8, "bf8": op.chip.bf8}).get(name, name)


def _unpack_input(op: Operands, product: _Product, slot: int) -> None:
    steps, name = op.steps, _format(op, product.inputs[slot], slot)
    depth = product.depth // 2 if product.is_sparse and slot == 0 else product.depth
    repeats = op.chip.generation == 11
    elements = depth if repeats else depth * product.width(slot) // steps.lanes
    bits = int(name[-2:]) if name in _WHOLE_WORDS else bits_of(name)
    values = _WHOLE_WORDS[name] if name in _WHOLE_WORDS else steps.table(values_of, name)
    if op.register(1 + slot).width * 32 < elements * bits:
        raise Unsupported("an operand has fewer registers than its format needs")
    rows = op.rows(1 + slot)
    if name == "xf32":  # Only 10 bits of the mantissa take part.
        rows = steps.join(*(rows.word(at) & ~0x1FFF for at in range(elements)))
    if repeats:
        differences = (
            rows.word(at) ^ rows.word(at).from_lane(steps.lane & 15) for at in range(depth * bits // 32)
        )
        message = f"lanes 16 to 31 should hold the same {'AB'[slot]} as lanes 0 to 15"
        steps.fail_if(reduce(operator.or_, differences) != 0, "unsupported", message)
        layout = steps.table(_repeated_layout, steps.lanes, depth)
    else:
        run = min(elements, 128 // bits if bits >= 8 else 32)
        tiles = product.width(slot) // product.size
        layout = steps.table(_layout, steps.lanes, product.size, elements, run, tiles)
    steps.do(matrix.unpack, (products.A, products.B)[slot], rows, elements, bits, values, layout)


def _unpack_mfma_scales(op: Operands, product: _Product, slot: int) -> None:
    """Unpacks an MFMA's scales. Each lane holds that of its row, for the block of its lane group."""
    steps, (first, second) = op.steps, op.instruction.words[:2]
    for name in ("op_sel", "op_sel_hi"):
        op.modifier(name)
    first_bit = 8 * (first >> 11 + slot & 1 | (second >> 27 + slot & 1) << 1)
    if op.operand(4 + slot)[0] not in ("v", "a"):  # The chip takes its exponent (LLVM PR 158117).
        first_bit = 23
    scales = op.bits(4 + slot, "f32") >> first_bit
    values = steps.table(values_of, _SCALE_FORMATS["E8"])
    layout = steps.table(_layout, steps.lanes, product.size, 1, 1)
    steps.do(matrix.unpack, SCALES, scales, 1, 8, values, layout)


def _unpack_wmma_scales(op: Operands, product: _Product, slot: int) -> None:
    steps, blocks, operand = op.steps, product.depth // product.scale_block, op.operand(4 + slot)
    name = str(op.modifier(f"matrix_{'ab'[slot]}_scale_fmt", "E8")).rpartition("_")[2]
    width = product.width(slot)  # The scales of 32 rows fill the wave, and leave no half to choose.
    half = width == RUN and str(op.modifier(f"matrix_{'ab'[slot]}_scale")).endswith("1")
    if name not in _SCALE_FORMATS or (isinstance(operand, Constant) and (operand.value or name != "E8")):
        raise Unsupported("this kind of scale is not emulated")
    is_unit = isinstance(operand, Constant)
    scales = steps.join(_UNIT_SCALES, _UNIT_SCALES) if is_unit else op.rows(4 + slot, blocks // 4)
    if isinstance(operand, Register) and operand.file == "s":
        first_byte = (scales & 0xFF) * 0x01010101
        differ = (scales != first_byte) | (scales.word(blocks // 4 - 1) != first_byte)
        message = "a scalar register's scales are emulated only if they are all equal"
        steps.fail_if(differ, "unsupported", message)
    values = steps.table(values_of, _SCALE_FORMATS[name])
    layout = steps.table(_wmma_scale_layout, blocks, width, half)
    steps.do(matrix.unpack, SCALES, scales, blocks, 8, values, layout)


def _positions() -> np.ndarray:
    return np.arange(4, dtype=np.float32)


def _unpack_positions(op: Operands, product: _Product) -> None:
    """Unpacks a sparse A's indices: for each element, in its own lane, which of its four k it stands at."""
    steps = op.steps
    elements = product.depth // 2 * product.size // steps.lanes
    # The register has room for up to four sets of indices. abid picks one, unless cbsz is set.
    chosen, takes_first = op.modifier("abid"), op.modifier("cbsz") & 3
    indices = op.rows(3, 1) >> (0 if takes_first else 2 * elements * chosen % 32)
    layout = steps.table(_layout, steps.lanes, product.size, elements, elements)
    steps.do(matrix.unpack, SCALES, indices, elements, 2, steps.table(_positions), layout)


def _unpack_accumulator(op: Operands, index: int, type: str, elements: int, layout: int) -> None:
    steps, bits, numbers = op.steps, max(BITS[type], 32), _WHOLE_WORDS.get(type, matrix.FLOAT32)
    if not isinstance(op.operand(index), Register):
        rows, bits = op.read(index, type), 0
    elif type in _WHOLE_WORDS:
        rows = op.rows(index, elements * bits // 32)
    elif op.chip.generation == 11:
        words, first = op.rows(index, elements), 16 * op.selector("op_sel", 2)
        rows = steps.join(*(op.number(words.word(at) >> first, type) for at in range(elements)))
    else:
        words = op.rows(index, elements // 2)
        rows = steps.join(*(op.number(words.field(16 * at, 16), type) for at in range(elements)))
    if op.selector("neg_hi", 2) or op.selector("neg_lo", 2):
        signs = bool(op.selector("neg_hi", 2)), bool(op.selector("neg_lo", 2))
        rows = steps.join(*(op.with_sign(rows.word(at if bits else 0), 32, *signs) for at in range(elements)))
    steps.do(matrix.unpack, ACCUMULATOR, rows, elements, bits, numbers, layout)


def _multiply(product: _Product, op: Operands) -> None:
    steps, size, is_mfma = op.steps, product.size, op.chip.generation == 9
    if steps.lanes == 64 and not is_mfma:
        raise Unsupported("WMMA is emulated only in waves of 32 lanes")
    for slot in (0, 1):
        op.modifier(f"matrix_{'ab'[slot]}_reuse")
        _unpack_input(op, product, slot)
        if product.scale_block:
            (_unpack_mfma_scales if is_mfma else _unpack_wmma_scales)(op, product, slot)
            width, blocks = product.width(slot), product.depth // product.scale_block
            steps.do(products.scale, (products.A, products.B)[slot], width, blocks, product.scale_block)
    elements, run = (
        product.m * size // steps.lanes,
        1 if product.result == "f64" else _RESULT_RUNS[op.chip.generation],
    )
    layout = steps.table(_layout, steps.lanes, size, elements, run)
    _unpack_accumulator(op, 0 if product.is_sparse else 3, product.accumulator, elements, layout)
    if product.is_sparse:
        _unpack_positions(op, product)
        steps.do(matrix.multiply_sparse, size, product.depth)
    else:
        steps.do(products.multiply, product.m, size, product.depth)

    # Every lane is written, whatever EXEC is.
    op.mask, numbers = steps.all, _WHOLE_WORDS.get(product.result, matrix.FLOAT32)
    if product.result == "i32" and op.modifier("clamp"):
        numbers = matrix.SATURATED_INT32
    if product.result in _WHOLE_WORDS:
        steps.do(matrix.pack, op.rows(0, elements * BITS[product.result] // 32), elements, numbers, layout)
        return
    wide = steps.make(matrix.pack, elements, numbers, layout, rows=elements)
    halves: list[Lanes] = [op.encode(wide.word(at).view("f32"), product.result) for at in range(elements)]
    if op.chip.generation == 11:
        first = 16 * op.selector("op_sel", 2)
        op.mask = steps.constant(0xFFFF << first)
        op.put(0, steps.join(*(half << first for half in halves)), elements)
    else:
        op.put(0, steps.join(*map(pack, halves[::2], halves[1::2])), elements // 2)


_EIGHT_BITS = "{fp8,bf8}_{fp8,bf8}"
_SPARSE_BYTES = "{16x16x64,32x32x32,16x16x128,32x32x64}"
_OPCODES = f"""
    v_mfma_f32_{{16x16x4,32x32x2}}_f32  v_mfma_f32_{{16x16x8,32x32x4}}_xf32  v_mfma_f64_16x16x4_f64
    v_mfma_f32_{{16x16x16,32x32x8,16x16x32,32x32x16}}_{{f16,bf16}}
    v_mfma_f32_{{16x16x32,32x32x16}}_{_EIGHT_BITS}  v_mfma_i32_{{16x16x32,32x32x16,16x16x64,32x32x32}}_i8
    v_mfma{{,_scale}}_f32_{{16x16x128,32x32x64}}_f8f6f4
    v_wmma_f32_16x16x4_f32  v_wmma_{{f32,f16}}_16x16x{{16,32}}_f16  v_wmma_{{f32,bf16}}_16x16x{{16,32}}_bf16
    v_wmma_bf16f32_16x16x32_bf16  v_wmma_i32_16x16x{{16,64}}_iu8  v_wmma_i32_16x16x{{16,32}}_iu4
    v_wmma_f32_16x16x16_{_EIGHT_BITS}  v_wmma_{{f32,f16}}_16x16x{{64,128}}_{_EIGHT_BITS}
    v_wmma{{,_scale,_scale16}}_f32_{{16x16x128_f8f6f4,32x16x128_f4}}
    v_smfmac_f32_{{16x16x32,32x32x16,16x16x64,32x32x32}}_{{f16,bf16}}
    v_smfmac_f32_{_SPARSE_BYTES}_{_EIGHT_BITS}  v_smfmac_i32_{_SPARSE_BYTES}_i8
"""
for _opcode in expand(_OPCODES):
    _parts = _opcode.split("_")[2:]
    _block = {"scale": 32, "scale16": 16}.get(_parts[0], 0)
    _type, _shape, *_inputs = _parts[bool(_block) :]
    _m, _size, _depth = map(int, _shape.split("x"))
    _accumulator, _result = ("f32", "bf16") if _type == "bf16f32" else (_type, _type)
    _formats, _is_sparse = (_inputs[0], _inputs[-1]), _opcode.startswith("v_smfmac")
    _product = _Product(_m, _size, _depth, _formats, _accumulator, _result, _block, _is_sparse)
    instruction(_opcode)(partial(_multiply, _product))
