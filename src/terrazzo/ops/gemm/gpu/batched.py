"""Batched and grouped GEMMs on every GPU, from the plain GEMM's tile."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.kernel import configs_for, feedable, product_tile
from terrazzo.ops.gemm.operands import Matrix, Output


@tz.function
def _bias_of(output: Output, member: Any) -> Any:
    return output.bias if output.bias is None or output.bias.ndim == 1 else output.bias[member]


@tz.kernel
def multiply_batch_tiles(x: Matrix, w: Matrix, output: Output, config: tz.Const[Config]) -> None:
    tz.set_workgroup(config.threads)
    down = tz.cdiv(x.rows, config.tokens).to(tz.uint32)
    member, tile = divmod(tz.program_id(0).to(tz.uint32), down)
    first_token, first_row = tile.to(tz.int64) * config.tokens, tz.program_id(1) * config.rows
    total = product_tile(x.member(member), w.member(member), first_token, first_row, config)
    tokens, rows = tz.span(first_token, config.tokens), tz.span(first_row, config.rows)
    Output(output.data[member], _bias_of(output, member)).store(tokens, rows, total)


@tz.function
def _find_tile(sizes: tz.Tensor, count: Any, height: int) -> Any:
    """This workgroup's group, first token and the group's end. The tokens of no group come last."""
    tile, start = tz.program_id(0), 0
    for group in range(sizes.shape[0]):
        size = sizes[group].to(tz.int64)
        tz.require(size >= 0, f"group_sizes[{group}] is {size}; it should not be negative")
        tz.require(size <= count - start, f"group_sizes add up to more than the {count} rows of x")
        if tile < tz.cdiv(size, height):
            return group, start + tile * height, start + size
        tile, start = tile - tz.cdiv(size, height), start + size
    return sizes.shape[0], start + tile * height, count


@tz.kernel
def multiply_group_tiles(
    x: Matrix, w: Matrix, output: Output, sizes: tz.Tensor, config: tz.Const[Config]
) -> None:
    tz.set_workgroup(config.threads)
    group, first_token, end = _find_tile(sizes, x.rows, config.tokens)
    if first_token >= end:
        return
    first_row = tz.program_id(1) * config.rows
    tokens, rows = tz.span(first_token, config.tokens), tz.span(first_row, config.rows)
    total = tz.zeros((config.tokens, config.rows))
    if group < sizes.shape[0]:
        total = product_tile(x, w.member(group), first_token, first_row, config)
        if output.bias is not None:
            total += _bias_of(output, group)[rows]
    output.data[:end][tokens, rows] = total


@tz.function
def _choose(x: Matrix, w: Matrix) -> tuple[Config, ...]:
    """A stack fills the chip with smaller tiles than one matrix does, so the largest are left out."""
    first, second, *_ = configs_for(x, w)
    return first, Config(None, *second[1:])


@tz.function
def multiply_batches(x: Matrix, w: Matrix, output: Output) -> None:
    x, w = feedable(x), feedable(w)
    for config in _choose(x, w):
        if config.max_tokens is None or x.rows <= config.max_tokens:
            grid = x.data.shape[0] * tz.cdiv(x.rows, config.tokens), tz.cdiv(w.rows, config.rows)
            multiply_batch_tiles[grid](x, w, output, config)
            break


@tz.function
def multiply_groups(x: Matrix, w: Matrix, output: Output, sizes: tz.Tensor) -> None:
    """The sizes stay on the GPU, so the grid allows for the most tiles that they could need."""
    x, w, groups = feedable(x), feedable(w), sizes.shape[0]
    for config in _choose(x, w):
        if config.max_tokens is None or x.rows <= config.max_tokens * groups:
            grid = tz.cdiv(x.rows, config.tokens) + groups + 1, tz.cdiv(w.rows, config.rows)
            multiply_group_tiles[grid](x, w, output, sizes, config)
            break
