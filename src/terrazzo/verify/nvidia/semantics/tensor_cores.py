"""What `mma`, `wgmma` and `tcgen05.mma` share: element types, fragments, and each chip's rounding.

The fragments are those of the PTX ISA. Four adjacent lanes, a *quad*, share a row of A, C and D, or a column
of B, and each holds a run of adjacent elements of it in a register.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.narrow_floats import values_of
from terrazzo.verify.emulation.steps import Lanes, Steps, look_up
from terrazzo.verify.nvidia.native import matrix, panels
from terrazzo.verify.nvidia.native.state import LANES
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.conversions import FORMATS
from terrazzo.verify.nvidia.syntax import BITS, Operand

QUAD, IN_QUAD = np.divmod(np.arange(LANES), 4)
_PLAIN = {"tf32": panels.TF32, "bf16": panels.BFLOAT16, "f16": panels.FLOAT16}
_PLAIN |= {"e5m2": panels.E5M2, "e4m3": panels.E4M3}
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

    def decoding(self, steps: Steps) -> tuple[int, int, int]:
        """The last arguments of the steps that unpack a factor."""
        return (
            self.per_chunk,
            self.bits,
            _PLAIN.get(self.type) or steps.table(_code_values, self.type, self.bits),
        )


def _table(op: Operands, words: Sequence[Lanes]) -> int:
    return op.storage.table_of(tuple(each.row for each in words))


def unpack_words(op: Operands, to: Lanes, words: Sequence[Lanes], element: Element, height: int) -> None:
    """Decodes a fragment of A or B. Its registers go down blocks of eight rows first, then along k."""
    down = height // 8
    op.steps.do(
        panels.unpack_registers, to, _table(op, words), down, len(words) // down, *element.decoding(op.steps)
    )


def unpack_factor(op: Operands, to: int, fragment: Operand, element: Element, height: int, k: int) -> None:
    words = [op.bits(each, "b32") for each in op.vector(fragment, height * k * element.bits // (32 * LANES))]
    unpack_words(op, op.steps.constant(to), words, element, height)


def unpack_scales(places: Lanes, codes: Lanes, type: str, blocks: int) -> None:
    """Decodes the first bytes of each lane's word, to the scales of the row at its place in the panels."""
    steps = codes.steps
    for block in range(blocks):
        values = look_up(steps.table(_code_values, type, 8), codes.field(8 * block, 8))
        steps.do(panels.put, places + (panels.SCALES + 8 * block), values)


def unpack_accumulator(op: Operands, fragment: Operand, type: str, m: int, n: int) -> None:
    words = [op.bits(each, "b32") for each in op.vector(fragment, m * n * BITS[type] // (32 * LANES))]
    if type == "f16":
        words = [half for word in words for half in (word, word >> 16)]
    op.steps.do(panels.unpack_addend, _table(op, words), m, n)


def write_accumulator(op: Operands, fragment: Operand, type: str, m: int, n: int) -> None:
    count = m * n // LANES
    result = op.steps.make(panels.pack_result, m, n, rows=count)
    words = [result.word(at) for at in range(count)]
    if type == "f16":
        words = list(map(pack, words[::2], words[1::2]))
    for register, word in zip(op.vector(fragment, len(words)), words, strict=True):
        op.write(register, "b32", word)


def saturates(op: Operands, type: str) -> bool:
    return type == "s32" and bool(op.take("satfinite"))


def least_exponent(type: str) -> int:
    return _EXPONENTS.get(type, 0)


def rounding(
    chip: int, is_wgmma: bool, k: int, types: Sequence[str], scale: str = "", blocks: int = 0
) -> matrix.Product:
    """How a chip adds products, given the types of D, A and B. The caller sets the shape's m and n."""
    d, a, b = types
    is_ampere, bits = chip < 90, max(BITS[a], 8)
    run, group, kept = min((128 if is_ampere else 256) // bits, k), 1, 25 - is_ampere
    result_bits, zero = (matrix.HALF_BITS, -21 + is_ampere) if d == "f16" else (23, -133 + is_ampere)
    if d == "s32":  # Wide enough to be exact.
        run, group, kept, result_bits, zero = k, k, 40, matrix.WHOLE_BITS, 0
    elif k == 64:
        run, group, kept, zero = 64, 16, 35, -139
    elif bits == 8 and (is_wgmma or chip == 89):
        kept, result_bits = 13, min(result_bits, 13)
    exponents = map(least_exponent, (a, b, scale, d))
    return matrix.Product(
        0, 0, k, 1, d == "f16", 0, 0, blocks, run, group, kept, result_bits, zero, *exponents
    )


def accumulate(steps: Steps, product: matrix.Product) -> None:
    is_fixed = all(isinstance(each, int) for each in product)
    steps.do(matrix.accumulate, steps.in_rows(product) if is_fixed else steps.join(*product))
