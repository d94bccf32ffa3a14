"""The experts' layers on CPUs. A launch stages a batch of runs, and the next multiplies them all."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.fused_moe.operands import Layer, Routed, Variant
from terrazzo.ops.fused_moe.sorting import most_runs
from terrazzo.ops.gemm.cpu import grouped as cpu_shares
from terrazzo.ops.gemm.cpu.blocked import WORKGROUP_TOKENS
from terrazzo.ops.gemm.cpu.dispatch import Schedules, schedules_for
from terrazzo.ops.gemm.operands import Matrix
from terrazzo.ops.packing import band_rows

PAIRS_AT_ONCE = 1 << 14
PADDING = 1

# A batch has about this many elements for each worker, so that it is still in a cache when it is read.
_BATCH_ELEMENTS = 1 << 19
_STAGED_TOGETHER = 32
# Of the gate's rows, a workgroup takes one of these. Their bands divide evenly among any number of streams.
_GATE_SHARES = (384, 192, 96, 48)
_GATE_WORKGROUPS_PER_WORKER = 12
# The second layer's workgroups all have the same work, so few of them keep the workers busy.
_SUM_WORKGROUPS_PER_WORKER = 2
_PANEL_ROWS = 32


class _Batch(NamedTuple):
    """The runs from `start` to `end`, and where they are staged."""

    routed: Routed
    staging: Any
    start: Any
    end: Any

    @tz.function
    def run(self, number: Any, schedules: Schedules) -> Any:
        """The expert, the first place, the count of tokens, and the first slot."""
        expert, first, count = self.routed.runs.run(self.start + number)
        earlier = first - self.routed.runs.run(self.start)[1]
        return expert, first, count, earlier + number * cpu_shares.max_padding(schedules)


@tz.kernel
def _stage(x: Matrix, batch: _Batch, gathers: tz.Const[bool], schedules: tz.Const[Schedules]) -> None:
    """The rows of x are tokens if it `gathers`, and else places."""
    (_, first, count, slot), routed = batch.run(tz.program_id(0), schedules), batch.routed
    start = tz.program_id(1) * _STAGED_TOGETHER
    for token in range(start, min(start + _STAGED_TOGETHER, count)):
        row = routed.first_token + routed.token_and_slot(first + token)[0] if gathers else first + token
        cpu_shares.stage(x, row, batch.staging, slot, count, token, schedules)


class _Window(NamedTuple):
    """Keeps the products for the rows from `top` on."""

    products: tz.Tensor
    top: Any

    @tz.function
    def store(self, token: Any, rows: Any, values: Any) -> None:
        place = tz.lanes(rows.start - self.top, len(values)) if values.shape else rows - self.top
        self.products[token, place] = values


@tz.kernel
def _activate(
    batch: _Batch,
    layer: Layer,
    hidden: tz.Tensor,
    share: int,
    variant: tz.Const[Variant],
    schedules: tz.Const[Schedules],
) -> None:
    first_row, lanes = tz.program_id(0) * share, band_rows()
    (expert, first, count, slot), width = batch.run(tz.program_id(1), schedules), hidden.shape[1]
    w, rows = layer.weights.member(expert), min(share, width - first_row)
    shape = variant.halves(), WORKGROUP_TOKENS, max(_GATE_SHARES) + 2 * lanes
    products = tz.shared(shape, tz.float32)
    for half in range(variant.halves()):
        early = half * width % lanes  # the up rows may start inside a band
        window = _Window(products.unchecked()[half], half * width + first_row - early)
        cpu_shares.multiply_share(w, batch.staging, slot, count, window.top, early + rows, window, schedules)

    wanted = [products[half, :, half * width % lanes :][:, :rows] for half in range(variant.halves())]
    for token in range(count):
        weight = batch.routed.weight(first + token) if variant.weighs_first else 1.0
        for start in range(0, rows, lanes):
            halves = [
                layer.biased(
                    each[token, tz.lanes(start, lanes)] * weight,
                    expert,
                    tz.lanes(half * width + first_row + start, lanes),
                )
                for half, each in enumerate(wanted)
            ]
            hidden[first + token, tz.lanes(first_row + start, lanes)] = variant.activation.apply(halves)


class _Sums(NamedTuple):
    """Adds a run's results, weighted, to those of their tokens."""

    sums: tz.Tensor
    tokens: tz.Tensor
    weights: tz.Tensor
    layer: Layer
    expert: Any

    @tz.function
    def store(self, token: Any, rows: Any, values: Any) -> None:
        row = self.sums[self.tokens[token]]
        row[rows] = tz.fma(self.layer.biased(values, self.expert, rows), self.weights[token], row[rows])


@tz.kernel
def _combine(
    batch: _Batch,
    layer: Layer,
    sums: tz.Tensor,
    out: tz.Tensor,
    share: int,
    variant: tz.Const[Variant],
    schedules: tz.Const[Schedules],
) -> None:
    """A workgroup owns some columns of the result, so it can add to them run by run, in a fixed order."""
    first_row, routed = tz.program_id(0) * share, batch.routed
    rows = min(share, out.shape[1] - first_row)
    tokens, weights = [tz.private(WORKGROUP_TOKENS, dtype).unchecked() for dtype in (tz.int64, tz.float32)]
    for token in range(out.shape[0] if batch.start == 0 else 0):
        for start in range(first_row, first_row + rows, _PANEL_ROWS):
            sums[token, tz.lanes(start, _PANEL_ROWS)] = 0
    for run in range(batch.end - batch.start):
        expert, first, count, slot = batch.run(run, schedules)
        for token in range(count):
            tokens[token] = routed.token_and_slot(first + token)[0]
            weights[token] = 1.0 if variant.weighs_first else routed.weight(first + token)
        w, results = layer.weights.member(expert), _Sums(sums, tokens, weights, layer, expert)
        cpu_shares.multiply_share(w, batch.staging, slot, count, first_row, rows, results, schedules)
    for token in range(out.shape[0] if batch.end == routed.runs.in_use() else 0):
        for start in range(first_row, first_row + rows, _PANEL_ROWS):
            out[token, tz.lanes(start, _PANEL_ROWS)] = sums[token, tz.lanes(start, _PANEL_ROWS)]


class _Stager(NamedTuple):
    staging: Any
    slots: Any

    @tz.function
    def stage(self, x: Matrix, routed: Routed, start: Any, gathers: bool, schedules: Schedules) -> _Batch:
        """As many runs from `start` on as there is room for."""
        end, free, longest = start, self.slots, 0
        while end < routed.runs.in_use():
            count = routed.runs.run(end)[2]
            free -= count + cpu_shares.max_padding(schedules)
            if free < 0:
                break
            end, longest = end + 1, max(longest, count)
        batch = _Batch(routed, self.staging, start, end)
        _stage[end - start, tz.cdiv(longest, _STAGED_TOGETHER)](x, batch, gathers, schedules)
        return batch


@tz.function
def _allocate_stager(x: Matrix, w: Matrix, pairs: Any) -> _Stager:
    schedules = schedules_for(x, w)
    padding = cpu_shares.max_padding(schedules)
    needed = pairs + most_runs(pairs, w.data.shape[0], WORKGROUP_TOKENS) * padding
    slots = min(needed, max(WORKGROUP_TOKENS + padding, _BATCH_ELEMENTS * tz.num_workers() // x.depth))
    return _Stager(cpu_shares.allocate_staging(x, w, slots, schedules), slots)


class Schedule(NamedTuple):
    layers: tuple[Layer, ...]
    stagers: Any
    sums: tz.Tensor
    run_length: Any = WORKGROUP_TOKENS

    @tz.function
    def activate(self, x: Matrix, routed: Routed, hidden: tz.Tensor, variant: Variant) -> None:
        layer, width, done = self.layers[0], hidden.shape[1], 0
        schedules = schedules_for(x, layer.weights)
        while done < routed.runs.in_use():
            batch = self.stagers[0].stage(x, routed, done, True, schedules)
            runs, done, share = batch.end - done, batch.end, _GATE_SHARES[0]
            for smaller in _GATE_SHARES[1:]:
                if runs * tz.cdiv(width, share) < (tz.num_workers() - 1) * _GATE_WORKGROUPS_PER_WORKER:
                    share = smaller
            _activate[tz.cdiv(width, share), runs](batch, layer, hidden, share, variant, schedules)

    @tz.function
    def combine(self, hidden: Matrix, routed: Routed, out: tz.Tensor, variant: Variant) -> None:
        layer, depth, done = self.layers[1], out.shape[1], 0
        schedules, workers = schedules_for(hidden, layer.weights), tz.num_workers()
        workgroups = 1 if workers == 1 else workers * _SUM_WORKGROUPS_PER_WORKER
        share = tz.cdiv(depth, workgroups * _PANEL_ROWS) * _PANEL_ROWS
        while True:  # with no runs, it still writes zeros
            batch = self.stagers[1].stage(hidden, routed, done, False, schedules)
            _combine[tz.cdiv(depth, share)](batch, layer, self.sums, out, share, variant, schedules)
            done = batch.end
            if done == routed.runs.in_use():
                break


@tz.function
def prepare(x: Matrix, hidden: Matrix, layers: Any, tokens: Any, all_experts: Any) -> Schedule:
    """For up to `tokens` at a time, whose pairs are the rows of `hidden`."""
    stagers = [
        _allocate_stager(inputs, layer.weights, hidden.rows)
        for inputs, layer in zip((x, hidden), layers, strict=True)
    ]
    sums = tz.workspace((tokens, x.depth), tz.float32)
    return Schedule(layers, stagers, sums)
