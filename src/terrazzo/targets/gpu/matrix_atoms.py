"""Matrix instructions that a wave runs together, built from a description of who holds what."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DType, float8_e8m0fnu, float32, float64, int32, uint8
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.ops import reductions
from terrazzo.lang.ops.dots import MX_BLOCK, e2m1_values
from terrazzo.lang.ops.grid import lane_id, wave_shuffle
from terrazzo.lang.ops.tile_layouts import mode_of, offsets_of, tile_layout
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.layout import Layout

SCALES = (float8_e8m0fnu, 4)


class Holding(NamedTuple):
    """For each bit of the lane and of the value index, lowest first: the bit of m, n or k that it is.

    `Holding("m0 m1", "k0")` says that lane l holds row l, and its value v is element v of that row.
    """

    lanes: str
    values: str

    def weights(self, **strides: int) -> tuple[list[int], list[int]]:
        """What each lane bit and each value bit adds to an offset with these strides. Other axes add 0."""
        lanes, values = ([strides.get(bit[0], 0) << int(bit[1:]) for bit in bits.split()] for bits in self)
        return lanes, values

    def layout(self, **strides: int) -> Layout:
        lanes, values = self.weights(**strides)
        return tile_layout(values, lanes)

    def place(self, **coordinates: int) -> tuple[int, int]:
        """The lane that holds this element, and its index there."""
        lane, value = (
            sum((coordinates.get(bit[0], 0) >> int(bit[1:]) & 1) << n for n, bit in enumerate(bits.split()))
            for bits in self
        )
        return lane, value


def bits(axis: str, first: int, last: int) -> str:
    """Names the bits of an axis from weight `first` up to, but not including, `last`."""
    return "".join(f"{axis}{bit} " for bit in range(first.bit_length() - 1, last.bit_length() - 1))


class _Lines(NamedTuple):
    """Where a lane finds the rows of a, or the columns of b, that its results need."""

    first_lane: Layout  # from this lane, to what it adds to each lane below
    # For each line: the lanes to read, and the place of each k in what they give together.
    reads: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


def _lines(held: Holding, result: Holding, axis: str, depth: int) -> _Lines:
    from_lanes, from_values = result.weights(**{axis: 1})
    count, reads = 1 << len(held.values.split()), []
    for line in sorted(set(offsets_of(from_values))):
        places = [held.place(k=k, **{axis: line}) for k in range(depth)]
        lanes = tuple(dict.fromkeys(lane for lane, _ in places))
        reads.append((lanes, tuple(lanes.index(lane) * count + value for lane, value in places)))
    return _Lines(mode_of([held.place(**{axis: weight})[0] for weight in from_lanes]), tuple(reads))


@function
def _fetch(values: Any, lines: _Lines) -> Any:
    first = lines.first_lane(lane_id())
    return [
        permute(concat(*[wave_shuffle(values, first + lane) for lane in lanes]), places)
        for lanes, places in lines.reads
    ]


@function
def _decode_e2m1(codes: Any) -> Any:
    """Two 4-bit floats in each byte, the first in the low half."""
    count = len(codes)
    nibbles = permute(codes & 15, [n // 2 + n % 2 * count for n in range(2 * count)], codes >> 4).to(int32)
    return e2m1_values(nibbles)


def _body(holdings: Sequence[Holding], depth: int, is_fp4: bool) -> Callable[..., Any]:
    a_held, b_held, result, *scales_held = holdings
    lines = _lines(a_held, result, "m", depth), _lines(b_held, result, "n", depth)
    scale_lines = tuple(
        _lines(held, result, axis, depth) for held, axis in zip(scales_held, "mn", strict=False)
    )
    along = [offsets_of(result.weights(**{axis: 1})[1]) for axis in "mn"]
    pairs = tuple(zip(*([sorted(set(each)).index(line) for line in each] for each in along), strict=True))

    @function
    def multiply(a: Any, b: Any, c: Any, *scales: Any) -> Any:
        """Floats are summed in float64 and rounded once. Chips differ from that in the last bits."""
        wide = float64 if c.dtype.is_float else c.dtype
        factors: list[Any] = []
        for side, codes in enumerate((a, b)):
            fetched = _fetch((_decode_e2m1(codes) if is_fp4 else codes).to(wide), lines[side])
            if scales:
                scaling = _fetch(scales[side].to(wide), scale_lines[side])
                fetched = [line * scale for line, scale in zip(fetched, scaling, strict=True)]
            factors = [*factors, fetched]
        sums = vector([reductions.sum(factors[0][row] * factors[1][column]) for row, column in pairs])
        return (c + sums).to(c.dtype)

    return multiply


def wave_atom(
    name: str,
    shape: tuple[int, int, int],
    dtype: DType,
    holdings: Sequence[Holding],
    llvm: Callable[[tuple[tuple[DType, int], ...]], str],
    feature: str,
    *,
    is_fp4: bool = False,
    block: tuple[int, int] = (1, 1),
) -> MatrixAtom:
    """`holdings` are those of a, b and c, then of the two scales if it has them. FP4 comes as uint8 pairs."""
    _, columns, depth = shape
    a, b, c = (1 << len(held.values.split()) for held in holdings[:3])
    total = (float32 if dtype.is_float or is_fp4 else int32, c)
    stored = uint8 if is_fp4 else dtype
    operands = ((stored, a >> is_fp4), (stored, b >> is_fp4), total, *(SCALES,) * len(holdings[3:]))
    layouts = (
        holdings[0].layout(m=depth, k=1),
        holdings[1].layout(k=columns, n=1),
        holdings[2].layout(m=columns, n=1),
    )
    scale_layout = None
    for held in holdings[3:4]:
        lanes, values = ([weight // MX_BLOCK for weight in mode] for mode in held.weights(m=depth, k=1))
        scale_layout = tile_layout(values, lanes)
    body = _body(holdings, depth, is_fp4)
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
        scale_layout=scale_layout,
    )
