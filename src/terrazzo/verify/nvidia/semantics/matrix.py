"""A warp's matrix instructions: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`."""

import re
from collections.abc import Sequence

import numpy as np

from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported
from terrazzo.verify.nvidia.native import blocks, matrix, panels
from terrazzo.verify.nvidia.native.state import LANES, READS, THREAD
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics import tensor_cores
from terrazzo.verify.nvidia.semantics.memory import access, store
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.semantics.tensor_cores import IN_QUAD, QUAD, Element
from terrazzo.verify.nvidia.syntax import BITS, Operand

_N = 8
_SMALL_FLOATS, _WHOLE = "e4m3 e5m2 e3m2 e2m3 e2m1", "s8 u8 s4 u4"
# For each kind that scales its blocks: the bits that an element takes, and the usual scales for each row.
_SCALED_KINDS = {"kind::mxf8f6f4": (8, 1), "kind::mxf4": (4, 2), "kind::mxf4nvf4": (4, 0)}


def _unpack_scales(op: Operands, kind: str, m: int, operands: Sequence[Operand]) -> tuple[str, int]:
    """Decodes the scales that A's and B's {byte, thread} selectors pick. Returns their type and blocks."""
    steps, given = op.steps, op.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    count, usual = int(given[-2]) if given else _SCALED_KINDS[kind][1], _SCALED_KINDS[kind][1]
    if count not in ((usual,) if usual else (2, 4)):
        raise Unsupported(f".{kind} does not take this .scale_vec")
    type = op.type("ue8m0" if usual else "ue8m0 ue4m3")
    for to, width, (data, selector) in (panels.A, m, operands[:2]), (panels.B, _N, operands[2:]):
        byte, thread = (op.read(each, "u16") for each in op.vector(selector, 2))
        is_wrong = (byte & count - 1 != 0) | (byte > 3) | (thread >= 32 // width)
        steps.fail_if(is_wrong, "unsupported", "a scale's byte or thread selector is out of range")
        scales = op.bits(data, "b32").from_lane(steps.lane + thread * (width // 8) & LANES - 1) >> byte * 8
        # The first lanes of each quad have them.
        places = np.where(width // 8 > IN_QUAD, to + IN_QUAD * panels.PANEL + QUAD, panels.SPARE)
        tensor_cores.unpack_scales(steps.per_lane(places.tolist()), scales, type, count)
    return type, count


def _multiply_doubles(op: Operands, operands: Sequence[Operand], m: int, k: int) -> None:
    down = m // 8
    d, a, b, c = map(op.vector, operands, (2 * down, down * k // 4, k // 4, 2 * down))
    for at, (register, addend) in enumerate(zip(d, c, strict=True)):
        total = op.bits(addend, "f64")
        for rows, columns in zip(a[at // 2 :: down], b, strict=True):
            factors = op.bits(rows, "f64"), op.bits(columns, "f64")
            total = op.steps.make(matrix.add_doubles, total, *factors, at % 2, rows=2)
        op.write(register, "f64", total)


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

    if result == "f64":
        _multiply_doubles(op, (d, a, b, c), m, k)
        return
    for to, height, operand, type in (panels.A, m, a, factors[0]), (panels.B, _N, b, factors[1]):
        tensor_cores.unpack_factor(op, to, operand, Element.of(type, bits), height, k)
    tensor_cores.unpack_accumulator(op, c, addend, m, _N)
    scaling = _unpack_scales(op, kind, m, scales) if scales else ()
    product = tensor_cores.rounding(op.storage.module.target.number, False, k, (result, *factors), *scaling)
    saturates = tensor_cores.saturates(op, result)
    tensor_cores.accumulate(
        steps, product._replace(m=m, n=_N, adds_halves=addend == "f16", saturates=saturates)
    )
    tensor_cores.write_accumulator(op, d, result, m, _N)


def _gathered(steps: Steps, words: Lanes, indices: np.ndarray) -> Lanes:
    """For each lane, the word at `indices[lane]` of some consecutive rows."""
    return words.from_lane(steps.per_lane(indices.tolist()))


def _transposed(word: Lanes) -> Lanes:
    """Transposes an 8x8 matrix of 16-bit elements, of which each quad holds a row."""
    steps = word.steps
    low, high = (_gathered(steps, word, 4 * (2 * IN_QUAD + at) + QUAD // 2) for at in (0, 1))
    return high.call("pick_bytes", low, steps.per_lane((0x05040100 + 0x02020202 * (QUAD % 2)).tolist()))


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
    access(op.address(a, op.take("shared", "shared::cta")), counts, 16, READS, THREAD, 0)
    words = op.steps.make(blocks.load_quads, count, rows=count)
    for at, register in enumerate(op.vector(d, count)):
        op.write(register, "b32", _transposed(words.word(at)) if transposes else words.word(at))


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
