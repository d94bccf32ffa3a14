"""The quantisers and their inverse, for every target and scheme. The quantisers read any `RowSource`."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.binder import flat_signature
from terrazzo.ops.quantization.blocks import (
    Recipe,
    decode,
    encode,
    largest_magnitude,
    pack_nibbles,
    plain_scale,
    scale_for,
    unpack_nibbles,
)
from terrazzo.ops.rowwise.rows import (
    THREADS,
    WIDTH,
    RowSource,
    Stored,
    launch_on_rows,
    my_columns,
    my_share,
    store_rows,
    tile_width,
    workgroups_for,
)

# How the C function of a program spells its last parameter, `out: Blocks`.
FLAT_OUTPUT = (
    "out=out.data, scale=out.scale, extra=out.extra, ceiling=out.ceiling, recipe: constant = out.recipe"
)


class Blocks(NamedTuple):
    """A quantised matrix that a kernel writes or reads; or, as an output with no recipe, plain floats.

    `extra` is the offsets or the tensor scale. `ceiling` is a tensor that holds a run-time `max_amax`.
    """

    data: Any
    scale: Any = None
    recipe: Any = None
    extra: Any = None
    ceiling: Any = None

    @tz.function
    def shape(self) -> tuple[tz.Index, tz.Index]:
        return self.data.shape[0], self.data.shape[1] * self.recipe.scheme.codes_per_byte

    @tz.function
    def grouped(self, values: tz.Tile) -> tz.Tile:
        """Reshape one tile of a row to [blocks, values of a block]."""
        width = self.recipe.scheme.block[1] or values.shape[0]
        return values.reshape(values.shape[0] // width, width)

    @tz.function
    def scale_index(self, row: tz.Index, start: tz.Index, blocks: int) -> tuple[tz.Index, tz.Span]:
        """The index of the scales of so many blocks, from this row and column on."""
        height, width = self.recipe.scheme.block
        down, across = 0 if height is None else row // height, 0 if width is None else start // width
        return down, tz.span(across, blocks)

    @tz.function
    def tensor_scale(self, row: tz.Index) -> tz.Scalar | None:
        has_one = self.extra is not None and self.recipe.scheme.extra == "tensor_scale"
        return self.extra[min(row, self.extra.shape[0] - 1), 0] if has_one else None

    @tz.function
    def choose_scales(self, row: tz.Index, start: tz.Index, amax: tz.Tile) -> Any:
        ceiling = None if self.ceiling is None else self.ceiling[0]
        scales = scale_for(amax, self.recipe, ceiling, self.tensor_scale(row))
        self.scale[self.scale_index(row, start, amax.shape[0])] = scales
        return scales

    @tz.function
    def write(self, row: tz.Index, start: tz.Index, values: tz.Tile, scales: tz.Tile) -> None:
        outer, width = self.tensor_scale(row), values.shape[0]
        divisors = scales if outer is None else scales * outer
        codes = encode(self.grouped(values), divisors[:, None], self.recipe).reshape(width)
        if self.recipe.scheme.codes_per_byte == 1:
            self.data[row, tz.span(start, width)] = codes
        else:
            self.data[row, tz.span(start // 2, width // 2)] = pack_nibbles(codes)


class Decoded(NamedTuple):
    """The dequantised rows of a matrix, as a `RowSource`."""

    blocks: Blocks
    at: tz.Index = 0

    @tz.function
    def row(self, index: tz.Index) -> "Decoded":
        return Decoded(self.blocks, index)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        blocks, scheme = self.blocks, self.blocks.recipe.scheme
        if scheme.codes_per_byte == 1:
            codes = blocks.data[self.at, tz.span(start, width)]
        else:
            codes = unpack_nibbles(blocks.data[self.at, tz.span(start // 2, width // 2)])
        values = blocks.grouped(decode(codes, scheme))
        index = blocks.scale_index(self.at, start, values.shape[0])
        scales = blocks.scale[index].to(tz.float32)[:, None]
        if blocks.extra is None:
            values *= scales
        elif scheme.extra == "offset":
            values = tz.fma(values, scales, blocks.extra[index][:, None])
        else:
            values = values * scales * blocks.tensor_scale(self.at)
        return values.reshape(width)

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch nothing, since the stores take most of the time."""


@tz.kernel
def _quantize_tiles(
    source: RowSource, out: Blocks, has_scales: tz.Const[bool], threads: tz.Const[int]
) -> None:
    """Quantise in one pass: for scales that are known, and for blocks that lie within a tile."""
    tz.set_workgroup(threads)
    (rows, columns), width = out.shape(), tile_width()
    (first, last), (left, step) = my_share(rows), my_columns(width)
    for index in range(first, last):
        row = source.row(index)
        for start in range(left, columns, step):
            row.look_ahead(start)
            values = row.values(start, width)
            blocks = out.grouped(values)
            if has_scales:
                scales = out.scale.load(out.scale_index(index, start, blocks.shape[0]), 1.0).to(tz.float32)
            else:
                scales = out.choose_scales(index, start, largest_magnitude(blocks, 1))
            out.write(index, start, values, scales)


@tz.function
def _max_magnitude(a: tz.Tile, b: tz.Tile) -> tz.Tile:
    """The larger of two magnitudes, with NaN above all."""
    return tz.maximum(a.bitcast(tz.int32), b.bitcast(tz.int32)).bitcast(tz.float32)


@tz.kernel
def _quantize_rows(source: RowSource, out: Blocks, kept: tz.Tensor | None, threads: tz.Const[int]) -> None:
    """Quantise with one scale a row, in two passes. `kept` caches the row of each workgroup between them."""
    tz.set_workgroup(threads)
    (rows, columns), width = out.shape(), tile_width()
    first, last = my_share(rows)
    for index in range(first, last):
        row, amax = source.row(index), tz.zeros(1)
        for start in range(0, columns, width):
            values = row.values(start, width)
            if kept is not None:
                row.look_ahead(start)
                kept[tz.program_id(0), tz.span(start, width)] = values
            amax = _max_magnitude(amax, largest_magnitude(values))
        scales = out.choose_scales(index, 0, amax)
        for start in range(0, columns, width):
            if kept is None:
                row.look_ahead(start)
            values = (
                row.values(start, width) if kept is None else kept[tz.program_id(0), tz.span(start, width)]
            )
            out.write(index, start, values, scales)


@tz.kernel
def _quantize_panels(x: tz.Tensor, out: Blocks) -> None:
    """Quantise 2-D blocks, in two passes over each panel that is a block high and a tile wide."""
    tz.set_workgroup(THREADS)
    (rows, columns), (height, block_width), width = x.shape, out.recipe.scheme.block, WIDTH
    across = tz.cdiv(columns, width)
    first, last = my_share(tz.cdiv(rows, height) * across)
    for panel in range(first, last):
        top, start = panel // across * height, panel % across * width
        source = Stored(x, (0, width) if start + width < columns else (height, -start))
        amax = tz.zeros(width // block_width)
        for index in range(top, min(top + height, rows)):
            blocks = out.grouped(source.row(index).values(start, width))
            amax = _max_magnitude(amax, largest_magnitude(blocks, 1))
        scales = out.choose_scales(top, start, amax)
        for index in range(top, min(top + height, rows)):
            source.row(index).look_ahead(start)
            out.write(index, start, source.row(index).values(start, width), scales)


@tz.kernel
def _partial_amax(x: tz.Tensor, found: tz.Tensor, threads: tz.Const[int]) -> None:
    tz.set_workgroup(threads)
    (first, last), amax, width = my_share(x.shape[0]), tz.zeros(1), tile_width()
    for index in range(first, last):
        row = Stored(x).row(index)
        for start in range(0, x.shape[1], width):
            row.look_ahead(start)
            amax = _max_magnitude(amax, largest_magnitude(row.values(start, width)))
    found[tz.span(tz.program_id(0), 1)] = amax


@tz.kernel
def _scale_from_amax(found: tz.Tensor, out: Blocks) -> None:
    tz.set_workgroup(THREADS)
    scheme, amax = out.recipe.scheme, tz.zeros(1)
    for start in range(0, found.shape[0], tile_width()):
        amax = _max_magnitude(amax, largest_magnitude(found[tz.span(start, tile_width())]))
    if scheme.block == (None, None):
        out.choose_scales(0, 0, amax)
    else:
        out.extra[0, tz.span(0, 1)] = plain_scale(amax, scheme.element.max * scheme.scale.max)


@tz.kernel
def _check_ceiling(ceiling: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    tz.require(ceiling[0] > 0, f"max_amax is {ceiling[0]}; it should be positive")


@tz.function
def _lies_in_tiles(scheme: Scheme) -> bool:
    return scheme.block[0] == 1 and scheme.block[1] is not None


@tz.function
def _quantize_matrix(x: tz.Tensor, out: Blocks) -> None:
    (rows, columns), scheme = x.shape, out.recipe.scheme
    workgroups, has_scales = workgroups_for(rows, rows * columns), out.recipe.is_static()
    if not has_scales and (scheme.block == (None, None) or out.extra is not None):
        found = tz.workspace(workgroups, tz.float32)
        launch_on_rows(_partial_amax, x.shape, x, found, whole_rows=True)
        _scale_from_amax[1](found, out)
        has_scales = scheme.block == (None, None)
    if has_scales or _lies_in_tiles(scheme):
        launch_on_rows(_quantize_tiles, x.shape, Stored(x), out, has_scales)
    elif scheme.block == (1, None):
        launch_on_rows(_quantize_rows, x.shape, Stored(x), out, None, whole_rows=True)
    else:
        panels = tz.cdiv(rows, scheme.block[0]) * tz.cdiv(columns, WIDTH)
        _quantize_panels[workgroups_for(panels, rows * columns)](x, out)


@tz.function
def store_or_quantize(
    source: RowSource, out: Blocks, *, is_narrow: bool = False, whole_rows: bool = False
) -> None:
    """In a program: store the source's rows, quantised if `out` has a recipe.

    Scales that depend on several rows cannot be fused, so those values go through a workspace. The options
    are those of `store_rows`; `is_narrow` is only for a result in floats.
    """
    recipe = out.recipe
    if recipe is None:
        store_rows(source, out.data, is_narrow=is_narrow, whole_rows=whole_rows)
        return
    if out.ceiling is not None:
        _check_ceiling[1](out.ceiling)
    rows, columns = out.shape()
    workgroups = workgroups_for(rows, rows * columns)
    if recipe.is_static() or (_lies_in_tiles(recipe.scheme) and out.extra is None):
        launch_on_rows(
            _quantize_tiles, (rows, columns), source, out, recipe.is_static(), whole_rows=whole_rows
        )
    elif recipe.scheme.block == (1, None):
        kept = None if tz.target().is_gpu else tz.workspace((workgroups, columns), tz.float32)
        launch_on_rows(_quantize_rows, (rows, columns), source, out, kept, whole_rows=True)
    else:
        values = tz.workspace((rows, columns), tz.float32)
        store_rows(source, values, whole_rows=whole_rows)
        _quantize_matrix(values, out)


@tz.function
def _convert_stack(floats: tz.Tensor, blocks: Blocks, to_codes: bool) -> None:
    if floats.ndim > 2:
        for index in range(floats.shape[0]):
            extra = None if blocks.extra is None else blocks.extra[index]
            member = Blocks(blocks.data[index], blocks.scale[index], blocks.recipe, extra, blocks.ceiling)
            _convert_stack(floats[index], member, to_codes)
    elif to_codes:
        _quantize_matrix(floats, blocks)
    else:
        store_rows(Decoded(blocks), floats)


@tz.program
@flat_signature(f"x, {FLAT_OUTPUT}")
def quantize_program(x: tz.Tensor, out: Blocks) -> None:
    if out.ceiling is not None:
        _check_ceiling[1](out.ceiling)
    _convert_stack(x, out, True)


@tz.program
def dequantize_program(
    floats: tz.Tensor,
    codes: tz.Tensor,
    scales: tz.Tensor,
    scheme: tz.Const[Scheme],
    to_codes: tz.Const[bool],
    extra: tz.Tensor | None = None,
) -> None:
    """Dequantise a matrix or a stack of them; or, with `to_codes`, quantise it with no options."""
    _convert_stack(floats, Blocks(codes, scales, Recipe(scheme), extra), to_codes)
