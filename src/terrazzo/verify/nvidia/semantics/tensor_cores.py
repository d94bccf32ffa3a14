"""What `mma`, `wgmma` and `tcgen05.mma` share: element types, fragments, and each chip's rounding.

The fragments are those of the PTX ISA. Four adjacent lanes, a *quad*, share a row of A, C and D, or a column
of B, and each holds a run of adjacent elements of it in a register.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.narrow_floats import values_of
from terrazzo.verify.emulation.native.products import ACCUMULATOR
from terrazzo.verify.emulation.steps import Lanes, Steps
from terrazzo.verify.nvidia.native import matrix
from terrazzo.verify.nvidia.native.state import LANES
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.conversions import FORMATS
from terrazzo.verify.nvidia.semantics.rounding import rounded
from terrazzo.verify.nvidia.syntax import BITS, Operand

QUAD, IN_QUAD = np.divmod(np.arange(LANES), 4)
_PLAIN = {"f32": matrix.FLOAT32, "tf32": matrix.TF32, "f64": matrix.FLOAT64, "s32": matrix.INT32}
_PLAIN |= {"f16": matrix.FLOAT16, "bf16": matrix.BFLOAT16}
# The least normal exponent of each float type.
_EXPONENTS = {"f32": -126, "tf32": -126, "bf16": -126, "f16": -14, "e5m2": -14, "e4m3": -6, "e3m2": -2}
_EXPONENTS |= {"e2m3": 0, "e2m1": 0, "ue8m0": -127, "ue4m3": -6}


def _code_values(type: str, bits: int) -> np.ndarray:
    """The float32 value of each `bits`-wide container of a `type`. In a byte, FP4 is in bits 2 to 5."""
    codes = np.arange(1 << bits)
    if type not in _EXPONENTS:
        return np.array(codes - (codes >> bits - 1 << bits) * (type[0] == "s"), np.float32)
    values = values_of(FORMATS["e4m3"])[:128] if type == "ue4m3" else values_of(FORMATS[type])
    return np.asarray(values[(codes >> 2 if (type, bits) == ("e2m1", 8) else codes) % len(values)])


class Element(NamedTuple):
    type: str
    bits: int  # From one to the next.
    per_chunk: int  # In 16 bytes of shared memory, which may end in padding.

    @classmethod
    def of(cls, type: str, bits: int = 0) -> "Element":
        return cls(type, bits or BITS[type], 128 // (bits or BITS[type]))

    def unpack(self, to: int, data: Lanes, starts: Lanes, stride: Lanes | int, count: int = 0) -> None:
        """Decodes each lane's elements, by default those of one register, to places `stride` apart."""
        steps, count = data.steps, count or max(32 // self.bits, 1)
        values = _PLAIN[self.type] if self.type in _PLAIN else steps.table(_code_values, self.type, self.bits)
        stride = steps.constant(stride) if isinstance(stride, int) else stride
        steps.do(matrix.unpack, to, data, count, self.bits, values, starts, stride)


def _register(op: Operands, register: Operand, element: Element) -> Lanes:
    return op.bits(register, "f64" if element.bits == 64 else "b32")


def unpack_factor(op: Operands, to: int, fragment: Operand, element: Element, width: int, k: int) -> None:
    """Decodes A as [k][m], or B as [k][n]. Registers go down blocks of eight rows first, then along k."""
    run = max(32 // element.bits, 1)
    starts = op.steps.per_lane((IN_QUAD * run * width + QUAD).tolist())
    for at, register in enumerate(op.vector(fragment, width * k // (LANES * run))):
        along, down = divmod(at, width // 8)
        element.unpack(
            to + 4 * along * run * width + 8 * down, _register(op, register, element), starts, width
        )


def _accumulator(steps: Steps, m: int, n: int) -> tuple[Lanes, list[int]]:
    """The offset of each lane's first element, and of each element from that."""
    offsets = [8 * n * (at >> 1 & 1) + 8 * (at >> 2) + (at & 1) for at in range(m * n // LANES)]
    return steps.per_lane((QUAD * n + 2 * IN_QUAD).tolist()), offsets


def unpack_accumulator(op: Operands, fragment: Operand, type: str, m: int, n: int) -> None:
    (starts, offsets), element = _accumulator(op.steps, m, n), Element.of(type)
    offsets = offsets[:: 1 + (type == "f16")]
    for offset, register in zip(offsets, op.vector(fragment, len(offsets)), strict=True):
        element.unpack(ACCUMULATOR + offset, _register(op, register, element), starts, 1)


def result(first: int, offsets: Lanes, type: str, saturates: bool) -> Lanes:
    """The bits of one element of the accumulator in each lane."""
    if type == "f32":
        return offsets.steps.make(matrix.pack, first, offsets, 1)
    total = offsets.steps.make(matrix.pack, first, offsets, 0, rows=2).view("f64")
    if type == "s32":
        return total.to("i32") if saturates else total.to("i64").word(0)
    return rounded(total, type)


def write_accumulator(op: Operands, fragment: Operand, type: str, m: int, n: int) -> None:
    (starts, offsets), steps = _accumulator(op.steps, m, n), op.steps
    saturates, each = type == "s32" and bool(op.take("satfinite")), 1 + (type == "f16")
    for at, register in enumerate(op.vector(fragment, len(offsets) // each)):
        if type == "f32":  # It takes no temporaries that need to be used again.
            op.write(register, "b32", result(offsets[at], starts, type, saturates))
            continue
        kept = steps.temporary(2, "u64") if type == "f64" else steps.temporary(1)
        temporaries = steps.next_temporary
        values = [result(offset, starts, type, saturates) for offset in offsets[at * each :][:each]]
        value = pack(*values) if type == "f16" else values[0]
        for word in range(kept.width // 32):
            kept.word(word).assign(value.word(word))
        op.write(register, "f64" if type == "f64" else "b32", kept)
        steps.next_temporary = temporaries


def least_exponent(type: str) -> int:
    return _EXPONENTS.get(type, 0)


def rounding(
    chip: int, is_wgmma: bool, k: int, types: Sequence[str], scale: str = "", blocks: int = 0
) -> matrix.Product:
    """How a chip adds products, given the types of D, A and B. The caller sets the shape's m and n."""
    d, a, b = types
    is_ampere, bits = chip < 90, max(BITS[a], 8)
    run, group, kept = min((128 if is_ampere else 256) // bits, k), 1, 25 - is_ampere
    result_bits, zero = (10, -21 + is_ampere) if d == "f16" else (23, -133 + is_ampere)
    if d == "s32":  # Wide enough to be exact.
        run, kept, result_bits, zero = k, 40, 52, 0
    elif k == 64:
        run, group, kept, zero = 64, 16, 35, -139
    elif bits == 8 and (is_wgmma or chip == 89):
        kept, result_bits = 13, min(result_bits, 13)
    exponents = map(least_exponent, (a, b, scale, d))
    return matrix.Product(0, 0, k, 1, 0, blocks, run, group, kept, result_bits, zero, *exponents)


def accumulate(steps: Steps, product: matrix.Product) -> None:
    is_fixed = all(isinstance(each, int) for each in product)
    steps.do(matrix.accumulate, steps.in_rows(product) if is_fixed else steps.join(*product))
