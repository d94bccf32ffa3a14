"""Chooses a GEMM's configuration, its splits of K, and each workgroup's tile.

With `BLOCK_SCALED`, a rough count of cycles decides. By M alone, a grid may leave half of the chip idle, or
pay for a reduction that takes longer than it saves. The constants follow `tz.verify.estimate`.
"""

from typing import Any

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import BLOCK_SCALED, Config
from terrazzo.ops.gemm.gpu.mainloop import block_scaled
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix

# A split of fewer K blocks costs more to reduce than it saves.
MIN_SPLIT_BLOCKS = 4
# Of a compute unit, in cycles: bytes loaded in one, and a load's latency.
_LOAD_RATE, _LATENCY = 32, 1100
# Of the reduction: its launch, and the partial sums that the chip writes and reads back in a cycle.
_REDUCTION_CYCLES, _PARTIALS_RATE = 7000, 300
# A tile's start and end take about as long as this many K blocks.
_END_BLOCKS = 2


@tz.function
def costed_configs(x: Matrix, w: Matrix) -> tuple[Config, ...]:
    """The configurations whose cycles can be counted for these operands, which may be none."""
    found = block_scaled(x, w)
    return () if found is None else found.dense


@tz.function
def _tiles(x: Matrix, w: Matrix, config: Config) -> tz.Index:
    return tz.cdiv(x.rows, config.block_m) * tz.cdiv(w.rows, config.block_n)


@tz.function
def _cycles(x: Matrix, w: Matrix, config: Config, splits: tz.Index) -> tz.Index:
    target, (rows, columns) = tz.target(), config[1:3]
    own = BLOCK_SCALED[target.name]
    loaded, products = (rows + columns) * BLOCK_K, rows * columns * BLOCK_K
    resident = max((target.shared_bytes - 1) // (config.stages * config.k_blocks * loaded), 1)
    turns = tz.cdiv(_tiles(x, w, config) * splits, own.units)
    work = products // own.products_per_cycle + loaded // _LOAD_RATE
    # A single stage is refilled between two barriers, so only other workgroups hide its latency.
    alone = _LATENCY // (config.stages - 1) if config.stages > 1 else _LATENCY // config.k_blocks + work
    step = max(turns * work, tz.cdiv(turns, resident) * alone)
    reduction = _REDUCTION_CYCLES + splits * x.rows * w.rows // _PARTIALS_RATE if splits > 1 else 0
    return (tz.cdiv(x.K, BLOCK_K * splits) + _END_BLOCKS) * step + reduction


@tz.function
def splits_of(x: Matrix, w: Matrix, tiles: tz.Index, config: Config) -> tz.Index:
    """How many ways to split K, so that the grid has about `config.split_k_workgroups`."""
    blocks, wanted = tz.cdiv(x.K, BLOCK_K), max(1, config.split_k_workgroups // tiles)
    splits = max(1, tz.cdiv(blocks, max(MIN_SPLIT_BLOCKS, tz.cdiv(blocks, wanted))))
    if config in costed_configs(x, w) and _cycles(x, w, config, 1) <= _cycles(x, w, config, splits):
        return 1
    return splits


@tz.function
def choose(x: Matrix, w: Matrix, configs: tuple[Config, ...]) -> tz.Index:
    """The number of the configuration to launch: of those that take this M, the first or the quickest."""
    chosen = len(configs)
    least: tz.Index = 1 << 62
    for number, config in enumerate(configs):
        cycles: tz.Index = number
        if configs == costed_configs(x, w):
            cycles = _cycles(x, w, config, splits_of(x, w, _tiles(x, w, config), config))
        if (config.max_m is None or x.rows <= config.max_m) and cycles < least:
            chosen, least = number, cycles
    return chosen


@tz.function
def my_tile(rows: tz.Index, config: Config) -> tuple[tz.Index, tz.Index]:
    """This workgroup's tile, of `rows` by the grid's second axis. A spare one's row is `rows` or more."""
    if config.dies == 1:
        return tz.program_id(0), tz.program_id(1)
    counts: list[Any] = [tz.program_id(0), tz.program_id(1), tz.num_programs(0), tz.num_programs(1), rows]
    row, column, height, columns, live = [each.to(tz.uint32) for each in counts]
    number, total = column * height + row, live * columns
    (turn, die), (share, spare) = divmod(number, config.dies), divmod(total, config.dies)
    column, row = divmod(die * share + min(die, spare) + turn, max(live, 1))
    row = tz.where(number < total, row, live)
    return min(row.to(tz.int64), tz.num_programs(0)), min(column.to(tz.int64), tz.num_programs(1))
