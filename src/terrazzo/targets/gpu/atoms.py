"""Builders and reference bodies for the atoms of every GPU: matrix instructions, conversions and copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import nan
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint8,
)
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Scalar, Vector
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, Atom, MatrixAtom
from terrazzo.lang.ops import indices, reductions
from terrazzo.lang.ops.dots import SCALE_BLOCKS, e2m1_values
from terrazzo.lang.ops.grid import lane_id, target, wave_shuffle
from terrazzo.lang.ops.tile_layouts import mode_of, offsets_of, tile_layout
from terrazzo.lang.ops.vectors import concat, permute, splat, vector
from terrazzo.lang.ops.views import Tensor
from terrazzo.layout import Layout
from terrazzo.passes.legalize import casts
from terrazzo.targets.llvm.emitter import type_text


class FragmentLayout(NamedTuple):
    """How a wave holds a matrix operand: the bit of m, n or k that each lane bit and value bit selects.

    Bits are listed from the lowest.
    `FragmentLayout("m0 m1", "k0")` says that lane l holds row l, and its value v is element v of that row.
    """

    lanes: str
    values: str

    def weights(self, **strides: int) -> tuple[list[int], list[int]]:
        """Return the offset that each lane bit and each value bit adds. An axis with no stride adds 0."""
        lanes, values = ([strides.get(bit[0], 0) << int(bit[1:]) for bit in bits.split()] for bits in self)
        return lanes, values

    def layout(self, **strides: int) -> Layout:
        lanes, values = self.weights(**strides)
        return tile_layout(values, lanes)

    def place(self, **coordinates: int) -> tuple[int, int]:
        """Return the lane that holds the element at these coordinates, and its value index."""
        lane, value = (
            sum((coordinates.get(bit[0], 0) >> int(bit[1:]) & 1) << n for n, bit in enumerate(bits.split()))
            for bits in self
        )
        return lane, value


def bits(axis: str, first: int, last: int) -> str:
    """Name the bits of an axis from weight `first` up to, but not including, `last`."""
    return "".join(f"{axis}{bit} " for bit in range(first.bit_length() - 1, last.bit_length() - 1))


class _Lines(NamedTuple):
    """Where a lane finds the rows of a, or the columns of b, that its results need."""

    first_lane: Layout  # from this lane, to what it adds to each lane below
    # For each line: the lanes to read, and the place of each k in what they give together.
    reads: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


def _lines(held: FragmentLayout, result: FragmentLayout, axis: str, K: int) -> _Lines:
    from_lanes, from_values = result.weights(**{axis: 1})
    count, reads = 1 << len(held.values.split()), []
    for line in sorted(set(offsets_of(from_values))):
        places = [held.place(k=k, **{axis: line}) for k in range(K)]
        lanes = tuple(dict.fromkeys(lane for lane, _ in places))
        reads.append((lanes, tuple(lanes.index(lane) * count + value for lane, value in places)))
    return _Lines(mode_of([held.place(**{axis: weight})[0] for weight in from_lanes]), tuple(reads))


@function
def _fetch(values: Vector, lines: _Lines) -> Any:
    first = lines.first_lane(lane_id())
    return [
        permute(concat(*[wave_shuffle(values, first + lane) for lane in lanes]), places)
        for lanes, places in lines.reads
    ]


@function
def _decode_e2m1(codes: Vector) -> Any:
    """Decode the two FP4 values in each byte, the low nibble first."""
    count = len(codes)
    nibbles = permute(codes & 15, [n // 2 + n % 2 * count for n in range(2 * count)], codes >> 4).to(int32)
    return e2m1_values(nibbles)


def _body(fragments: Sequence[FragmentLayout], K: int, is_fp4: bool) -> Callable[..., Any]:
    a_held, b_held, result, *scales_held = fragments
    lines = _lines(a_held, result, "m", K), _lines(b_held, result, "n", K)
    scale_lines = tuple(_lines(held, result, axis, K) for held, axis in zip(scales_held, "mn", strict=False))
    along = [offsets_of(result.weights(**{axis: 1})[1]) for axis in "mn"]
    pairs = tuple(zip(*([sorted(set(each)).index(line) for line in each] for each in along), strict=True))

    @function
    def multiply(a: Vector, b: Vector, c: Vector, *scales: Vector) -> Any:
        """Floats are summed in float64 and rounded once. Chips differ from that in the last bits."""
        wide = float64 if c.dtype.is_float else c.dtype
        factors: list[Any] = []
        for side, codes in enumerate((a, b)):
            fetched = _fetch((_decode_e2m1(codes) if is_fp4 else codes).to(wide), lines[side])
            if scales:
                is_negative = scales[side].dtype is float8_e4m3fn and scales[side].bitcast(uint8) >= 0x80
                scaling = _fetch(where(is_negative, nan, scales[side].to(wide)), scale_lines[side])
                fetched = [line * scale for line, scale in zip(fetched, scaling, strict=True)]
            factors = [*factors, fetched]
        sums = vector([reductions.sum(factors[0][row] * factors[1][column]) for row, column in pairs])
        return (c + sums).to(c.dtype)

    return multiply


def wave_atom(
    name: str,
    shape: tuple[int, int, int],
    dtype: DType,
    fragments: Sequence[FragmentLayout],
    llvm: Callable[[tuple[tuple[DType, int], ...]], str],
    feature: str,
    *,
    is_fp4: bool = False,
    block: tuple[int, int] = (1, 1),
    scale_dtype: DType = float8_e8m0fnu,
) -> MatrixAtom:
    """Build a wave-wide matrix atom from the layouts of a, b, c and any scales. FP4 is in uint8 pairs."""
    _, columns, K = shape
    a, b, c, *scales = (1 << len(held.values.split()) for held in fragments)
    total = (float32 if dtype.is_float or is_fp4 else int32, c)
    stored = uint8 if is_fp4 else dtype
    operands = (
        (stored, a >> is_fp4),
        (stored, b >> is_fp4),
        total,
        *((scale_dtype, each) for each in scales),
    )
    layouts = (
        fragments[0].layout(m=K, k=1),
        fragments[1].layout(k=columns, n=1),
        fragments[2].layout(m=columns, n=1),
    )
    scale_block, scale_layouts = SCALE_BLOCKS[scale_dtype], list[Layout | None]((None, None))
    for side, held in enumerate(fragments[3:]):
        lanes, values = ([weight // scale_block for weight in mode] for mode in held.weights(m=K, n=K, k=1))
        scale_layouts[side] = tile_layout(values, lanes)
    body = _body(fragments, K, is_fp4)
    return MatrixAtom(
        name,
        operands,
        total,
        body,
        llvm(operands),
        (feature,),
        shape=shape,
        layouts=layouts,
        block=block,
        scale_layout=scale_layouts[0],
        b_scale_layout=scale_layouts[1],
        scale_block=scale_block,
    )


# Conversions


def _in_language(name: str, *arguments: Any) -> Any:
    """Call a portable conversion directly, since `.to()` would select the atom again."""
    return getattr(casts, name)(*arguments)


@function
def _rounded_to_bfloat16(values: Vector) -> Any:
    return _in_language("narrow", values, bfloat16)


def bfloat16_rounding(name: str, feature: str) -> Atom:
    text = """
        %rounded = fptrunc <2 x float> %0 to <2 x bfloat>
        %codes = bitcast <2 x bfloat> %rounded to <2 x i16>
        ret <2 x i16> %codes"""
    return Atom(name, ((float32, 2),), (bfloat16, 2), _rounded_to_bfloat16, text, (feature,))


@function
def rounded_to_e4m3(values: Vector) -> Any:
    return _in_language("narrow", values, float8_e4m3fn)


def e4m3_widening(
    name: str, dtype: DType, feature: str, call: str, before: str = "", factor: float = 1.0
) -> Atom:
    """Build an atom that widens four E4M3 codes, and multiplies them by `factor`.

    `call` converts %half{half}, which is half of %word. `before` may prepare its operands.
    """

    @function
    def body(codes: Vector) -> Any:
        values = _in_language("widen", codes) * factor
        return values if dtype is float32 else _in_language("narrow", values, dtype)

    element = {float32: "float", float16: "half", bfloat16: "bfloat"}[dtype]
    result = type_text(vector_type(dtype, 4))
    text = f"""
        %word = bitcast <4 x i8> %0 to i32
        %halves = bitcast i32 %word to <2 x i16>
        %half0 = extractelement <2 x i16> %halves, i32 0
        %half1 = extractelement <2 x i16> %halves, i32 1{before.format(half=0)}{before.format(half=1)}
        %low = call <2 x {element}> @llvm.{call.format(half=0)}
        %high = call <2 x {element}> @llvm.{call.format(half=1)}
        %all = shufflevector <2 x {element}> %low, <2 x {element}> %high,
            <4 x i32> <i32 0, i32 1, i32 2, i32 3>
        %result = bitcast <4 x {element}> %all to {result}
        ret {result} %result"""
    return Atom(name, ((float8_e4m3fn, 4),), (dtype, 4), body, text, (feature,))


# The reference body of each kind of copy atom


@function
def read_chunk(source: Tensor, offset: Scalar, bound: Scalar) -> Any:
    if 0 <= offset < bound:
        return source[indices.lanes(offset, CHUNK_BYTES)]
    return splat(0, CHUNK_BYTES, uint8)


@function
def copy_for_thread(destination: Tensor, source: Tensor, offset: Scalar, bound: Scalar) -> None:
    destination[indices.lanes(0, CHUNK_BYTES)] = read_chunk(source, offset, bound)


@function
def copy_for_wave(destination: Tensor, source: Tensor, offset: Scalar, bound: Scalar) -> None:
    destination[indices.lanes(lane_id() * CHUNK_BYTES, CHUNK_BYTES)] = read_chunk(source, offset, bound)


@function
def copy_tile(
    destination: Tensor,
    source: Tensor,
    stride: Scalar,
    rows: Scalar,
    width: Scalar,
    tile_rows: Scalar,
    tile_width: Scalar,
    padding: Scalar,
    multicast: Scalar,
) -> None:
    """Copy a 2-D tile. Multicast only merges requests, so the reference body ignores it."""
    chunks, source = tile_width // CHUNK_BYTES, Tensor(source.pointer, source.modes)  # it masks offset -1
    for number in range(lane_id(), tile_rows * chunks, target().wave_size):
        row, start = number // chunks, number % chunks * CHUNK_BYTES
        columns = start + vector(range(CHUNK_BYTES), int64)
        chunk = source[where((row < rows) & (columns < width), row * stride + columns, -1)]
        destination[indices.lanes(row * (tile_width + padding) + start, CHUNK_BYTES)] = chunk
