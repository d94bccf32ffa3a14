"""The quantisers and their inverse, for every target and scheme. They read any source of `ops.rows`."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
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
from terrazzo.ops.rowwise.rows import THREADS, WIDTH, Stored, is_cpu, my_share, store_rows, workgroups_for

# The most workgroups that search a whole matrix for its largest magnitude.
_SEARCHERS = 1024


class Blocks(NamedTuple):
    """A quantised matrix. `extra` is the tensor that its scheme names so, and `ceiling` holds `max_amax`."""

    data: tz.Tensor
    scale: tz.Tensor
    recipe: Recipe
    extra: Any = None
    ceiling: Any = None

    @tz.function
    def shape(self) -> Any:
        return self.data.shape[0], self.data.shape[1] * self.recipe.scheme.codes_per_byte

    @tz.function
    def grouped(self, values: Any) -> Any:
        """A row's tile, with one row for each block that it meets."""
        width = self.recipe.scheme.block[1] or WIDTH
        return values.reshape(WIDTH // width, width)

    @tz.function
    def place(self, row: Any, start: Any) -> Any:
        """Where the scales of a row's tile are."""
        height, width = self.recipe.scheme.block
        down, across = 0 if height is None else row // height, 0 if width is None else start // width
        return down, tz.span(across, WIDTH // (width or WIDTH))

    @tz.function
    def tensor_scale(self, row: Any) -> Any:
        has_one = self.extra is not None and self.recipe.scheme.extra == "tensor_scale"
        return self.extra[min(row, self.extra.shape[0] - 1), 0] if has_one else None

    @tz.function
    def choose_scales(self, row: Any, start: Any, amax: Any) -> Any:
        ceiling = None if self.ceiling is None else self.ceiling[0]
        scales = scale_for(amax, self.recipe, ceiling, self.tensor_scale(row))
        self.scale[self.place(row, start)] = scales
        return scales

    @tz.function
    def write(self, row: Any, start: Any, values: Any, scales: Any) -> None:
        outer = self.tensor_scale(row)
        divisors = scales if outer is None else scales * outer
        codes = encode(self.grouped(values), divisors[:, None], self.recipe).reshape(WIDTH)
        if self.recipe.scheme.codes_per_byte == 1:
            self.data[row, tz.span(start, WIDTH)] = codes
        else:
            self.data[row, tz.span(start // 2, WIDTH // 2)] = pack_nibbles(codes)


class _Decoded(NamedTuple):
    """A quantised matrix as a source."""

    blocks: Blocks
    at: Any = 0

    @tz.function
    def row(self, index: Any) -> "_Decoded":
        return _Decoded(self.blocks, index)

    @tz.function
    def values(self, start: Any) -> Any:
        blocks, scheme = self.blocks, self.blocks.recipe.scheme
        if scheme.codes_per_byte == 1:
            codes = blocks.data[self.at, tz.span(start, WIDTH)]
        else:
            codes = unpack_nibbles(blocks.data[self.at, tz.span(start // 2, WIDTH // 2)])
        place, values = blocks.place(self.at, start), blocks.grouped(decode(codes, scheme))
        scales = blocks.scale[place].to(tz.float32)[:, None]
        if blocks.extra is None:
            values *= scales
        elif scheme.extra == "offset":
            values = tz.fma(values, scales, blocks.extra[place][:, None])
        else:
            values = values * scales * blocks.tensor_scale(self.at)
        return values.reshape(WIDTH)

    @tz.function
    def look_ahead(self, start: Any) -> None:
        """Writing takes most of the time."""


@tz.kernel
def _quantize_tiles(source: Any, out: Blocks, has_scales: tz.Const[bool]) -> None:
    """One pass, for scales that are known, and for blocks that lie within a tile."""
    tz.set_workgroup(THREADS)
    rows, columns = out.shape()
    first, last = my_share(rows)
    for index in range(first, last):
        row = source.row(index)
        for start in range(0, columns, WIDTH):
            row.look_ahead(start)
            values = row.values(start)
            if has_scales:
                scales = out.scale.load(out.place(index, start), 1.0).to(tz.float32)
            else:
                scales = out.choose_scales(index, start, largest_magnitude(out.grouped(values), 1))
            out.write(index, start, values, scales)


@tz.function
def _larger(a: Any, b: Any) -> Any:
    return tz.maximum(a.bitcast(tz.int32), b.bitcast(tz.int32)).bitcast(tz.float32)


@tz.kernel
def _quantize_rows(source: Any, out: Blocks, kept: tz.Tensor | None) -> None:
    """Two passes over each row. `kept` has a row for each workgroup, which saves computing values again."""
    tz.set_workgroup(THREADS)
    rows, columns = out.shape()
    first, last = my_share(rows)
    for index in range(first, last):
        row, amax = source.row(index), tz.zeros(1)
        for start in range(0, columns, WIDTH):
            values = row.values(start)
            if kept is not None:
                row.look_ahead(start)
                kept[tz.program_id(0), tz.span(start, WIDTH)] = values
            amax = _larger(amax, largest_magnitude(values))
        scales = out.choose_scales(index, 0, amax)
        for start in range(0, columns, WIDTH):
            if kept is None:
                row.look_ahead(start)
            values = row.values(start) if kept is None else kept[tz.program_id(0), tz.span(start, WIDTH)]
            out.write(index, start, values, scales)


@tz.kernel
def _quantize_panels(x: tz.Tensor, out: Blocks) -> None:
    """Two passes over each panel, which is as high as a block and as wide as a tile."""
    tz.set_workgroup(THREADS)
    block: Any = out.recipe.scheme.block
    (rows, columns), (height, width) = x.shape, block
    across = tz.cdiv(columns, WIDTH)
    first, last = my_share(tz.cdiv(rows, height) * across)
    for panel in range(first, last):
        top, start = panel // across * height, panel % across * WIDTH
        source = Stored(x, (0, WIDTH) if start + WIDTH < columns else (height, -start))
        amax = tz.zeros(WIDTH // width)
        for index in range(top, min(top + height, rows)):
            amax = _larger(amax, largest_magnitude(out.grouped(source.row(index).values(start)), 1))
        scales = out.choose_scales(top, start, amax)
        for index in range(top, min(top + height, rows)):
            source.row(index).look_ahead(start)
            out.write(index, start, source.row(index).values(start), scales)


@tz.kernel
def _search_rows(x: tz.Tensor, found: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    (first, last), amax = my_share(x.shape[0]), tz.zeros(1)
    for index in range(first, last):
        row = Stored(x).row(index)
        for start in range(0, x.shape[1], WIDTH):
            row.look_ahead(start)
            amax = _larger(amax, largest_magnitude(row.values(start)))
    found[tz.span(tz.program_id(0), 1)] = amax


@tz.kernel
def _scale_matrix(found: tz.Tensor, out: Blocks) -> None:
    tz.set_workgroup(THREADS)
    scheme, amax = out.recipe.scheme, largest_magnitude(found[tz.span(0, _SEARCHERS)][None, :], 1)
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
        found = tz.workspace(min(workgroups, _SEARCHERS), tz.float32)
        _search_rows[found.shape[0]](x, found)
        _scale_matrix[1](found, out)
        has_scales = scheme.block == (None, None)
    if has_scales or _lies_in_tiles(scheme):
        _quantize_tiles[workgroups](Stored(x), out, has_scales)
    elif scheme.block == (1, None):
        _quantize_rows[workgroups](Stored(x), out, None)
    else:
        panels = tz.cdiv(rows, scheme.block[0]) * tz.cdiv(columns, WIDTH)
        _quantize_panels[workgroups_for(panels, rows * columns)](x, out)


@tz.function
def deliver_rows(source: Any, out: tz.Tensor, scale: Any, extra: Any, ceiling: Any, recipe: Any) -> None:
    """In a program: stores the source's rows, as they are if `recipe` is None, and else quantised.

    Scales that depend on several rows cannot be fused, so those values go through a workspace.
    """
    if recipe is None:
        store_rows(source, out)
        return
    if ceiling is not None:
        _check_ceiling[1](ceiling)
    blocks = Blocks(out, scale, recipe, extra, ceiling)
    rows, columns = blocks.shape()
    workgroups = workgroups_for(rows, rows * columns)
    if recipe.is_static() or (_lies_in_tiles(recipe.scheme) and extra is None):
        _quantize_tiles[workgroups](source, blocks, recipe.is_static())
    elif recipe.scheme.block == (1, None):
        kept = tz.workspace((workgroups, columns), tz.float32) if is_cpu() else None
        _quantize_rows[workgroups](source, blocks, kept)
    else:
        values = tz.workspace((rows, columns), tz.float32)
        store_rows(source, values)
        _quantize_matrix(values, blocks)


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
        store_rows(_Decoded(blocks), floats)


@tz.program
def quantize_program(
    x: tz.Tensor,
    out: tz.Tensor,
    scale: tz.Tensor,
    extra: tz.Tensor | None,
    ceiling: tz.Tensor | None,
    recipe: tz.Const[Recipe],
) -> None:
    if ceiling is not None:
        _check_ceiling[1](ceiling)
    _convert_stack(x, Blocks(out, scale, recipe, extra, ceiling), True)


@tz.program
def convert_blocks(
    floats: tz.Tensor,
    codes: tz.Tensor,
    scales: tz.Tensor,
    scheme: tz.Const[Scheme],
    to_codes: tz.Const[bool],
    extra: tz.Tensor | None = None,
) -> None:
    """Quantises with no options, or dequantises, matrices or stacks of them."""
    _convert_stack(floats, Blocks(codes, scales, Recipe(scheme), extra), to_codes)
