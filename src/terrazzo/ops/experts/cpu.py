"""The experts' layers on CPUs. Each is one launch that stages its tokens, and one that multiplies them."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.experts.operands import Layer, Routed, Variant
from terrazzo.ops.experts.sorting import most_runs
from terrazzo.ops.gemm import cpu_shares
from terrazzo.ops.gemm.cpu import Schedules, schedules_for
from terrazzo.ops.gemm.cpu_panels import WORKGROUP_TOKENS
from terrazzo.ops.gemm.operands import Matrix
from terrazzo.ops.packing import band_rows

PAIRS_AT_ONCE = 1 << 13
PADDING = 1

_STAGED_TOGETHER = 32
# Of the gate's rows, a workgroup takes one of these. Their bands divide evenly among any number of streams.
_GATE_SHARES = (384, 192, 96, 48)
_GATE_WORKGROUPS_PER_WORKER = 8
# The second layer's workgroups all have the same work, so few of them keep the workers busy.
_SUM_WORKGROUPS_PER_WORKER = 2
_PANEL_ROWS = 32


@tz.function
def _first_slot(run: Any, first_place: Any, schedules: Schedules) -> Any:
    return first_place + run * cpu_shares.most_padding(schedules)


@tz.kernel
def _stage(
    x: Matrix, routed: Routed, staging: Any, gathers: tz.Const[bool], schedules: tz.Const[Schedules]
) -> None:
    """The rows of x are tokens if it `gathers`, and else places."""
    run, start = tz.program_id(0), tz.program_id(1) * _STAGED_TOGETHER
    _, first, count = routed.runs.run(run)
    for token in range(start, min(start + _STAGED_TOGETHER, count)):
        row = routed.first_token + routed.token_and_slot(first + token)[0] if gathers else first + token
        cpu_shares.stage(x, row, staging, _first_slot(run, first, schedules), count, token, schedules)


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
    staging: Any,
    routed: Routed,
    layer: Layer,
    hidden: tz.Tensor,
    share: int,
    variant: tz.Const[Variant],
    schedules: tz.Const[Schedules],
) -> None:
    run, first_row, lanes = tz.program_id(1), tz.program_id(0) * share, band_rows()
    (expert, first, count), width = routed.runs.run(run), hidden.shape[1]
    w, rows = layer.weights.member(expert), min(share, width - first_row)
    shape = variant.halves(), WORKGROUP_TOKENS, max(_GATE_SHARES) + 2 * lanes
    products, slot = tz.shared(shape, tz.float32), _first_slot(run, first, schedules)
    for half in range(variant.halves()):
        early = half * width % lanes  # the up rows may start inside a band
        window = _Window(products.unchecked()[half], half * width + first_row - early)
        cpu_shares.multiply_share(w, staging, slot, count, window.top, early + rows, window, schedules)

    wanted = [products[half, :, half * width % lanes :][:, :rows] for half in range(variant.halves())]
    for token in range(count):
        weight = routed.weight(first + token) if variant.weighs_first else 1.0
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
        row = self.sums.unchecked()[self.tokens[token]]
        row[rows] = tz.fma(self.layer.biased(values, self.expert, rows), self.weights[token], row[rows])


@tz.kernel
def _combine(
    staging: Any,
    routed: Routed,
    layer: Layer,
    sums: tz.Tensor,
    out: tz.Tensor,
    share: int,
    variant: tz.Const[Variant],
    schedules: tz.Const[Schedules],
) -> None:
    """A workgroup owns some columns of the result, so it can add to them run by run, in a fixed order."""
    first_row = tz.program_id(0) * share
    rows = min(share, out.shape[1] - first_row)
    tokens, weights = [tz.private(WORKGROUP_TOKENS, dtype).unchecked() for dtype in (tz.int64, tz.float32)]
    for token in range(out.shape[0]):
        for start in range(first_row, first_row + rows, _PANEL_ROWS):
            sums[token, tz.lanes(start, _PANEL_ROWS)] = 0
    for run in range(routed.runs.count()):
        expert, first, count = routed.runs.run(run)
        for token in range(count):
            tokens[token] = routed.token_and_slot(first + token)[0]
            weights[token] = 1.0 if variant.weighs_first else routed.weight(first + token)
        w, results = layer.weights.member(expert), _Sums(sums, tokens, weights, layer, expert)
        slot = _first_slot(run, first, schedules)
        cpu_shares.multiply_share(w, staging, slot, count, first_row, rows, results, schedules)
    for token in range(out.shape[0]):
        for start in range(first_row, first_row + rows, _PANEL_ROWS):
            out[token, tz.lanes(start, _PANEL_ROWS)] = sums[token, tz.lanes(start, _PANEL_ROWS)]


@tz.function
def _stage_runs(x: Matrix, routed: Routed, staging: Any, gathers: bool, schedules: Schedules) -> None:
    longest = min(routed.runs.placed(), WORKGROUP_TOKENS)
    _stage[routed.runs.count(), tz.cdiv(longest, _STAGED_TOGETHER)](x, routed, staging, gathers, schedules)


class Schedule(NamedTuple):
    layers: tuple[Layer, Layer]
    stagings: Any
    sums: tz.Tensor
    run_length: Any = WORKGROUP_TOKENS

    @tz.function
    def activate(self, x: Matrix, routed: Routed, hidden: tz.Tensor, variant: Variant) -> None:
        layer, staging, runs = self.layers[0], self.stagings[0], routed.runs.count()
        schedules, width, share = schedules_for(x, layer.weights), hidden.shape[1], _GATE_SHARES[0]
        for smaller in _GATE_SHARES[1:]:
            if runs * tz.cdiv(width, share) < tz.num_workers() * _GATE_WORKGROUPS_PER_WORKER:
                share = smaller
        _stage_runs(x, routed, staging, True, schedules)
        _activate[tz.cdiv(width, share), runs](staging, routed, layer, hidden, share, variant, schedules)

    @tz.function
    def combine(self, hidden: Matrix, routed: Routed, out: tz.Tensor, variant: Variant) -> None:
        layer, staging, depth = self.layers[1], self.stagings[1], out.shape[1]
        schedules, workers = schedules_for(hidden, layer.weights), tz.num_workers()
        workgroups = 1 if workers == 1 else workers * _SUM_WORKGROUPS_PER_WORKER
        share = tz.cdiv(depth, workgroups * _PANEL_ROWS) * _PANEL_ROWS
        _stage_runs(hidden, routed, staging, False, schedules)
        _combine[tz.cdiv(depth, share)](staging, routed, layer, self.sums, out, share, variant, schedules)


@tz.function
def _allocate_staging(x: Matrix, w: Matrix, pairs: Any) -> Any:
    schedules = schedules_for(x, w)
    slots = _first_slot(most_runs(pairs, w.data.shape[0], WORKGROUP_TOKENS), pairs, schedules)
    return cpu_shares.allocate_staging(x, w, slots, schedules)


@tz.function
def prepare(x: Matrix, hidden: Matrix, layers: Any, tokens: Any, all_experts: Any) -> Schedule:
    """For up to `tokens` at a time, whose pairs are the rows of `hidden`."""
    stagings = [
        _allocate_staging(inputs, layer.weights, hidden.rows)
        for inputs, layer in zip((x, hidden), layers, strict=True)
    ]
    # Rows of whole panels need no masks.
    sums = tz.workspace((tokens, tz.cdiv(x.depth, _PANEL_ROWS) * _PANEL_ROWS), tz.float32)
    return Schedule(layers, stagings, sums)
