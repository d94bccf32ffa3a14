"""`precision="int8"`: how both operands become bytes, in K groups that each have a scale, for a byte atom.

Without VNNI, x86 sums byte products in int16 lanes, each of which takes alternate pairs of a group. Widening
after every product would halve the speed. Instead, where both operands have 8 bits, they are scaled so that
each lane's part of them has a bounded norm. By the Cauchy-Schwarz inequality no sum then overflows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float4_e2m1fn, int4
from terrazzo.ops.cpu_atoms import MADDUBS_DOTS, madd, shuffle_bytes
from terrazzo.ops.gemm.operands import Matrix, Scale
from terrazzo.ops.quantization.blocks import largest_magnitude, nearest_integer

MAX_GROUP = 32
# Rounding 16 values adds at most 2 to their norm, and 143 * 229 < 2**15. Weights get the larger share, since
# most of the activations' error is in groups with one outlier, which its own size limits.
_MAX_A_NORM, MAX_B_NORM = 141, 227
# The reciprocal of a smaller peak, times 127, would overflow.
_MIN_PEAK = 2.0**-119


class Encoding(NamedTuple):
    """A weight is `(unsigned - zero_point) * unit`. `unsigned` is `table[code]`, or `code ^ zero_point`."""

    table: tuple[int, ...] | None
    zero_point: int
    unit: float

    @tz.function
    def unpack_nibbles(self, cell: tz.Vector) -> list[tz.Vector]:
        """A cell's low nibbles and its high nibbles, as unsigned weights."""
        pairs = cell ^ 0x11 * self.zero_point if self.table is None else cell
        nibbles = [pairs & 15, pairs >> 4]
        if self.table is None:
            return nibbles
        return [shuffle_bytes(tz.vector(self.table * (len(cell) // 16), tz.uint8), each) for each in nibbles]


ENCODINGS = {
    int4: Encoding(None, 7, -1.0),  # negated, since int16 has -2**15 and not 2**15
    float4_e2m1fn: Encoding((12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), 12, 0.5),
    tz.int8: Encoding(None, 128, 1.0),
    tz.float8_e4m3fn: Encoding(None, 128, 1.0),  # once it has been rounded to int8
}


class Int8Format(NamedTuple):
    """The byte operands of `atom`, in which `group` values of a row share a scale."""

    atom: tz.MatrixAtom
    group: int
    encoding: Encoding
    is_4_bit: bool

    @tz.function
    def bounds_norms(self) -> bool:
        return self.atom.accumulator_dtype is tz.int16 and not self.is_4_bit

    @tz.function
    def zero_point(self) -> int:
        """What is added to the weights that the atom sees. A vector atom takes nibbles as they unpack."""
        is_unsigned = self.atom.operands[1][0] is tz.uint8 or (self.is_4_bit and self.atom.shape[0] == 1)
        return self.encoding.zero_point if is_unsigned else 0

    @tz.function
    def operand(self, unsigned: tz.Vector) -> tz.Vector:
        """A cell of unsigned weights as the atom's B operand."""
        return (unsigned - (self.encoding.zero_point - self.zero_point())).bitcast(self.atom.operands[1][0])


@tz.function
def format_for(w: Matrix, max_atom_m: int) -> Int8Format | None:
    """The format for the fastest byte atom with up to so many rows, or None if there is none for w."""
    target, group = tz.target(), min(w.group_size(), MAX_GROUP)
    if w.scheme is None or w.element() not in ENCODINGS or w.has_narrow_groups():
        return None
    for atom in (*target.atoms, MADDUBS_DOTS.get(target.vector_bytes)):
        if not isinstance(atom, tz.MatrixAtom) or atom.operand_dtype is not tz.int8:
            continue
        if atom.shape[0] <= max_atom_m and atom.shape[2] <= group:
            return Int8Format(atom, group, ENCODINGS[w.element()], w.element().bits == 4)
    return None


@tz.function
def norm_gain(squares: Sequence[tz.Value], bound: int) -> tz.Value:
    """The factor, at most 1, that bounds both int16 lanes' norms, given the sums of squares by `k % 4`."""
    low, high = squares[0] + squares[1], squares[2] + squares[3]
    larger = tz.where(low > high, low, high)
    return bound / tz.sqrt(tz.where(larger > bound**2, larger, bound**2))


@tz.function
def _fold(values: tz.Vector, lanes: int) -> tz.Vector:
    """Add a vector's halves until it has so many lanes."""
    half = len(values) // 2
    return values if half < lanes else _fold(values[:half] + values[half:], lanes)


@tz.function
def quantize_group(values: tz.Vector, format: Int8Format) -> tuple[tz.Vector, tz.Scalar]:
    """Round one group of A to int8. Returns the codes, and a scale that is NaN unless all are finite."""
    count, peaks = len(values), values
    if format.bounds_norms():  # a pair of products, with weights up to 255, must not saturate either
        peaks = tz.concat(values, values + tz.permute(values, [lane ^ 1 for lane in range(count)]))
    peak = tz.maximum(largest_magnitude(peaks), _MIN_PEAK)
    scaled = values * (127 / peak)
    gain: Scale = 1.0
    if format.bounds_norms():
        squares = _fold(scaled * scaled, 4)
        gain = norm_gain([squares[i] for i in range(4)], _MAX_A_NORM)
    codes = nearest_integer(scaled, gain).to(tz.int8)
    if format.is_4_bit:  # a cell's low nibbles, which are the even k, come first
        codes = tz.permute(codes, [k // 8 * 8 + k % 4 * 2 + k // 4 % 2 for k in range(count)])
    return codes, peak * format.encoding.unit / (127 * gain) + peak * 0.0


@tz.function
def compensation(codes: tz.Vector, format: Int8Format) -> tz.Scalar:
    """The word from which a group's sums start, so that the weights' zero point cancels."""
    pairs = codes.bitcast(tz.int16)
    sums = _fold((pairs << 8 >> 8) + (pairs >> 8), 2)
    if format.atom.accumulator_dtype is tz.int16:
        return (sums * -format.zero_point()).bitcast(tz.int32)[0]
    return (sums[0] + sums[1]).to(tz.int32) * -format.zero_point()


@tz.function
def widen(sums: tz.Vector) -> tz.Vector:
    """An atom's accumulator, with one lane for each result."""
    return madd(sums, 1) if sums.dtype is tz.int16 else sums
