"""A warp's matrix instructions: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`.

The fragments are those of the PTX ISA. Four adjacent lanes, a *quad*, share a row of A, C and D, or a column
of B, and each holds a run of adjacent elements of it in a register.
"""

import re
from collections.abc import Sequence

import numpy as np

from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.narrow_floats import values_of
from terrazzo.verify.emulation.native import products
from terrazzo.verify.emulation.native.products import ACCUMULATOR, SCALES, UNUSED
from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported
from terrazzo.verify.nvidia.native import matrix
from terrazzo.verify.nvidia.native.state import LANES
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.conversions import FORMATS
from terrazzo.verify.nvidia.semantics.memory import load, store
from terrazzo.verify.nvidia.semantics.rounding import rounded
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.syntax import BITS, Operand

_N = 8
_QUAD, _IN_QUAD = np.divmod(np.arange(LANES), 4)
_SMALL_FLOATS, _WHOLE = "e4m3 e5m2 e3m2 e2m3 e2m1", "s8 u8 s4 u4"
_PLAIN = {"f32": matrix.FLOAT32, "tf32": matrix.FLOAT32, "f64": matrix.FLOAT64, "s32": matrix.INT32}
# For each kind that scales its blocks: the bits that an element takes, and the usual scales for each row.
_SCALED_KINDS = {"kind::mxf8f6f4": (8, 1), "kind::mxf4": (4, 2), "kind::mxf4nvf4": (4, 0)}


def code_values(type: str, bits: int) -> np.ndarray:
    """The float32 value of each `bits`-wide container of a `type`. In a byte, FP4 is in bits 2 to 5."""
    codes = np.arange(1 << bits)
    if type in _WHOLE.split():
        return (codes - (codes >> bits - 1 << bits) * (type[0] == "s")).astype(np.float32)
    if type == "ue4m3":
        return values_of(FORMATS["e4m3"])[codes & 0x7F]
    values = values_of(FORMATS[type])
    return values[(codes >> 2 if (type, bits) == ("e2m1", 8) else codes) % len(values)]


def _factor_layout(width: int, run: int, register: int) -> np.ndarray:
    """Offsets in A as [k][m], or B as [k][n]. Registers go down blocks of eight rows first, then along k."""
    along, down = divmod(register, width // 8)
    k = (4 * along + _IN_QUAD) * run + np.arange(run)[:, None]
    return (k * width + 8 * down + _QUAD).astype(np.uint32)


def _accumulator_layout(first: int, count: int) -> np.ndarray:
    element = np.arange(first, first + count)[:, None]
    return ((_QUAD + 8 * (element // 2)) * _N + 2 * _IN_QUAD + element % 2).astype(np.uint32)


def _scale_layout(width: int) -> np.ndarray:
    """Offsets of the scales, a byte for each block, in the first lanes of each quad."""
    offsets = np.arange(4)[:, None] * width + _QUAD + 8 * _IN_QUAD
    return np.where(width // 8 > _IN_QUAD, offsets, UNUSED - SCALES).astype(np.uint32)


def unpack(op: Operands, start: int, register: Operand, type: str, bits: int, layout: int) -> None:
    """Decodes one register of a fragment into the matrix at `start`."""
    value = op.bits(register, "f64" if bits == 64 else "b32")
    values = _PLAIN[type] if type in _PLAIN else op.steps.table(code_values, type, bits)
    op.steps.do(matrix.unpack, start, value & ~0x1FFF if type == "tf32" else value, bits, values, layout)


def accumulate(op: Operands, m: int, n: int, k: int, types: Sequence[str]) -> None:
    """Adds A times B to the accumulator. `types` are those of D, A and B."""
    op.steps.do(products.multiply, m, n, k)


def _scale(op: Operands, kind: str, m: int, k: int, operands: Sequence[Operand]) -> None:
    """Multiplies A and B by the scales that each one's {byte, thread} selector picks."""
    steps, given = op.steps, op.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    blocks, usual = int(given[-2]) if given else _SCALED_KINDS[kind][1], _SCALED_KINDS[kind][1]
    if blocks not in ((usual,) if usual else (2, 4)):
        raise Unsupported(f".{kind} does not take this .scale_vec")
    type = op.type("ue8m0" if usual else "ue8m0 ue4m3")
    for start, width, (data, selector) in (products.A, m, operands[:2]), (products.B, _N, operands[2:]):
        byte, thread = (op.read(each, "u16") for each in op.vector(selector, 2))
        is_wrong = (byte & blocks - 1 != 0) | (byte > 3) | (thread >= 32 // width)
        steps.fail_if(is_wrong, "unsupported", "a scale's byte or thread selector is out of range")
        scales = op.bits(data, "b32").from_lane(steps.lane + thread * (width // 8) & LANES - 1) >> byte * 8
        steps.do(
            matrix.unpack,
            SCALES,
            scales,
            8,
            steps.table(code_values, type, 8),
            steps.table(_scale_layout, width),
        )
        steps.do(products.scale, start, width, blocks, k // blocks)


def _result(total: Lanes, type: str, saturates: bool) -> Lanes:
    if type == "s32":
        return total.to("i32") if saturates else total.to("i64").word(0)
    return rounded(total, type)


@instruction("mma")
def _multiply(op: Operands) -> None:
    op.whole_warp()
    steps, shape = op.steps, op.need("m8n8k4", "m8n8k16", "m8n8k32", *(f"m16n8k{4 << at}" for at in range(5)))
    m, _, k = map(int, re.findall(r"\d+", shape))
    if (op.need("row", "col"), op.need("row", "col")) != ("row", "col"):
        raise Unsupported("it is emulated only with .row.col")
    kind, result = op.take("kind::f8f6f4", *_SCALED_KINDS), op.type("f16 f32 f64 s32")
    allowed = {"s32": _WHOLE, "f64": "f64"}.get(result, _SMALL_FLOATS if kind else "f16 bf16 tf32 e4m3 e5m2")
    factors, addend = (
        (op.type(allowed), op.type(allowed)),
        op.type("f16 f32" if result in ("f16", "f32") else result),
    )
    bits = _SCALED_KINDS.get(kind, (8,))[0] if kind else BITS[factors[0]]
    run = max(32 // bits, 1)
    if k % (4 * run) or k > (16 if bits == 64 else 8 * run) or (not kind and BITS[factors[1]] != bits):
        raise Unsupported(f"{shape} is not emulated for .{factors[0]} and .{factors[1]}")
    d, a, b, c, *scales = op.operands(8 if kind in _SCALED_KINDS and op.need("block_scale") else 4)

    for start, width, operand, type in (products.A, m, a, factors[0]), (products.B, _N, b, factors[1]):
        for at, register in enumerate(op.vector(operand, width * k // (LANES * run))):
            unpack(op, start, register, type, bits, steps.table(_factor_layout, width, run, at))
    count, each = m * _N // LANES, 1 + (addend == "f16")
    for at, register in enumerate(op.vector(c, count // each)):
        unpack(
            op, ACCUMULATOR, register, addend, BITS[addend], steps.table(_accumulator_layout, at * each, each)
        )
    if scales:
        _scale(op, kind, m, k, scales)
    accumulate(op, m, _N, k, (result, *factors))

    saturates = result == "s32" and bool(op.take("satfinite"))
    totals = [steps.make(matrix.pack, steps.table(_accumulator_layout, at, 1), rows=2) for at in range(count)]
    values = [_result(total.view("f64"), result, saturates) for total in totals]
    values = list(map(pack, values[::2], values[1::2])) if result == "f16" else values
    for register, value in zip(op.vector(d, len(values)), values, strict=True):
        op.write(register, "f64" if result == "f64" else "b32", value)


def _gathered(steps: Steps, words: Lanes, indices: np.ndarray) -> Lanes:
    """For each lane, the word at `indices[lane]` of some consecutive rows."""
    return words.from_lane(steps.per_lane(indices.tolist()))


def _transposed(word: Lanes) -> Lanes:
    """Transposes an 8x8 matrix of 16-bit elements, of which each quad holds a row."""
    steps = word.steps
    low, high = (_gathered(steps, word, 4 * (2 * _IN_QUAD + at) + _QUAD // 2) for at in (0, 1))
    return high.call("pick_bytes", low, steps.per_lane((0x05040100 + 0x02020202 * (_QUAD % 2)).tolist()))


def _matrices(op: Operands) -> tuple[int, bool, Lanes]:
    """Takes the modifiers of `ldmatrix` or `stmatrix`. Returns the count, `.trans`, and each lane's bytes."""
    op.whole_warp()
    op.need("m8n8")
    op.type("b16")
    count = int(op.need("x1", "x2", "x4")[1])
    return count, bool(op.take("trans")), op.steps.per_lane([16] * 8 * count)


@instruction("ldmatrix")
def _load_matrices(op: Operands) -> None:
    (count, transposes, counts), (d, a) = _matrices(op), op.operands(2)
    rows = load(op.address(a, op.take("shared", "shared::cta")), counts, 16)
    for at, register in enumerate(op.vector(d, count)):
        word = _gathered(op.steps, rows, LANES * _IN_QUAD + 8 * at + _QUAD)
        op.write(register, "b32", _transposed(word) if transposes else word)


@instruction("stmatrix")
def _store_matrices(op: Operands) -> None:
    (count, transposes, counts), (a, b), steps = _matrices(op), op.operands(2), op.steps
    words = [op.bits(each, "b32") for each in op.vector(b, count)]
    registers = steps.join(*(map(_transposed, words) if transposes else words))
    which, row = np.divmod(np.arange(LANES) % (8 * count), 8)
    data = steps.join(*(_gathered(steps, registers, LANES * which + 4 * row + at) for at in range(4)))
    store(op.address(a, op.take("shared", "shared::cta")), counts, 16, data)


@instruction("movmatrix")
def _move_matrix(op: Operands) -> None:
    op.whole_warp()
    op.need("m8n8")
    op.need("trans")
    op.type("b16")
    d, a = op.operands(2)
    op.write(d, "b32", _transposed(op.bits(a, "b32")))
