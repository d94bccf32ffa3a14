"""The MoE's two grouped GEMMs on CPUs. One launch packs a batch of blocks, and the next multiplies them."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.fused_moe.operands import Layer, Routing, Variant
from terrazzo.ops.fused_moe.sorting import max_blocks
from terrazzo.ops.gemm.cpu import dispatch
from terrazzo.ops.gemm.cpu.blocked import MC
from terrazzo.ops.gemm.cpu.dispatch import PackedGroups, Plan, plan_for
from terrazzo.ops.gemm.operands import Indexer, Matrix
from terrazzo.ops.packing import panel_rows

MAX_CHUNK_PAIRS = 1 << 14
# Rows of workspace are padded to a multiple of this.
PADDING = 1

# A batch has about this many elements for each worker, so that it is still in cache when it is read.
_BATCH_ELEMENTS = 1 << 19
_PACK_BLOCK_M = 32
# The choices of how much of N a workgroup of the first GEMM takes. Each divides evenly among a GEMV's panels.
_GEMM1_NC = (384, 192, 96, 48)
_GEMM1_WORKGROUPS_PER_WORKER = 12
# The second GEMM's workgroups all have the same work, so a few of them keep the workers busy.
_GEMM2_WORKGROUPS_PER_WORKER = 2
_GEMM2_NR = 32
# The tokens' sums lie scattered, so no hardware prefetcher finds them.
_PREFETCH_ROWS = 4


class _Batch(NamedTuple):
    """The sorted blocks from `start` to `end`, and the buffer in which their rows are packed."""

    routing: Routing
    packed: PackedGroups
    start: tz.Index
    end: tz.Index

    @tz.function
    def block(self, index: tz.Index, plan: Plan) -> list[tz.Scalar]:
        """A block's expert, its first sorted position, its M, and its first slot in `packed`."""
        expert, first, M = self.routing.sorted.block(self.start + index)
        earlier = first - self.routing.sorted.block(self.start)[1]
        return [expert, first, M, earlier + index * plan.max_padding()]


@tz.kernel
def _pack_kernel(x: Matrix, batch: _Batch, gathers: tz.Const[bool], plan: tz.Const[Plan]) -> None:
    """Pack part of a block. The rows of x are tokens if the kernel `gathers`, and else sorted positions."""
    (_, first, M, slot), routing = batch.block(tz.program_id(0), plan), batch.routing
    start = tz.program_id(1) * _PACK_BLOCK_M
    for m in range(start, min(start + _PACK_BLOCK_M, M)):
        row = routing.first_token + routing.token_and_slot(first + m)[0] if gathers else first + m
        dispatch.pack_row(x, row, batch.packed, slot, M, m, plan)


class _Packer(NamedTuple):
    """A buffer of `slots` packed rows, which each batch of one GEMM reuses."""

    packed: PackedGroups
    slots: tz.Index

    @tz.function
    def pack(self, x: Matrix, routing: Routing, start: tz.Index, gathers: bool, plan: Plan) -> _Batch:
        """In a program: pack as many blocks from `start` on as fit."""
        end, free = start, self.slots
        max_m: tz.Index = 0
        while end < routing.sorted.num_blocks():
            M = routing.sorted.block(end)[2]
            free -= M + plan.max_padding()
            if free < 0:
                break
            end, max_m = end + 1, max(max_m, M)
        batch = _Batch(routing, self.packed, start, end)
        _pack_kernel[end - start, tz.cdiv(max_m, _PACK_BLOCK_M)](x, batch, gathers, plan)
        return batch


@tz.function
def _allocate_packer(x: Matrix, w: Matrix, pairs: tz.Index, variant: Variant) -> _Packer:
    plan = plan_for(x, w, variant.precision)
    padding = plan.max_padding()
    needed = pairs + max_blocks(pairs, w.data.shape[0], MC) * padding
    slots = min(needed, max(MC + padding, _BATCH_ELEMENTS * tz.num_workers() // x.K))
    return _Packer(dispatch.allocate_groups(x, w, slots, plan), slots)


class _ScratchEpilogue(NamedTuple):
    """Keeps the results from column `n0` on in a scratch buffer."""

    scratch: tz.Tensor
    n0: tz.Index

    @tz.function
    def store(self, m: Indexer, n: Indexer, values: tz.Value) -> None:
        column = tz.lanes(n.start - self.n0, len(values)) if values.shape else n - self.n0  # type: ignore
        self.scratch[m, column] = values


@tz.kernel
def _gemm1_kernel(
    batch: _Batch,
    layer: Layer,
    hidden: tz.Tensor,
    block_n: int,
    variant: tz.Const[Variant],
    plan: tz.Const[Plan],
) -> None:
    """Compute `block_n` columns of one block's gate and up projections, and activate them."""
    n0, lanes = tz.program_id(1) * block_n, panel_rows()
    (expert, first, M, slot), N = batch.block(tz.program_id(0), plan), hidden.shape[1]
    w, nc = layer.weights.member(expert), min(block_n, N - n0)
    scratch = tz.shared((variant.halves(), MC, max(_GEMM1_NC) + 2 * lanes), tz.float32)
    for half in range(variant.halves()):
        skew = half * N % lanes  # the up projection may start inside a panel
        epilogue = _ScratchEpilogue(scratch.unchecked()[half], half * N + n0 - skew)
        dispatch.gemm_slice(w, batch.packed, slot, M, epilogue.n0, skew + nc, epilogue, plan)

    results = [scratch[half, :, half * N % lanes :][:, :nc] for half in range(variant.halves())]
    for m in range(M):
        weight = batch.routing.weight(first + m) if variant.weighs_first else 1.0
        for n in range(0, nc, lanes):
            halves = [
                layer.add_bias(
                    each[m, tz.lanes(n, lanes)] * weight, expert, tz.lanes(half * N + n0 + n, lanes)
                )
                for half, each in enumerate(results)
            ]
            hidden[first + m, tz.lanes(n0 + n, lanes)] = variant.activation.apply(halves)


class _CombineEpilogue(NamedTuple):
    """Adds a block's results, with the bias and the routing weights, to their tokens' rows of `acc`."""

    acc: tz.Tensor
    tokens: tz.Tensor
    weights: tz.Tensor
    layer: Layer
    expert: tz.Index

    @tz.function
    def store(self, m: Indexer, n: Indexer, values: tz.Value) -> None:
        row = self.acc[self.tokens[m]]
        tz.prefetch(self.acc, (self.tokens[m + _PREFETCH_ROWS], n.start if values.shape else n))  # type: ignore
        row[n] = tz.fma(self.layer.add_bias(values, self.expert, n), self.weights[m], row[n])


@tz.kernel
def _gemm2_kernel(
    batch: _Batch,
    layer: Layer,
    acc: tz.Tensor,
    out: tz.Tensor,
    block_n: int,
    variant: tz.Const[Variant],
    plan: tz.Const[Plan],
) -> None:
    """Add every block's down projection to `block_n` columns, in a fixed order and without atomics."""
    n0, routing = tz.program_id(0) * block_n, batch.routing
    nc = min(block_n, out.shape[1] - n0)
    tokens, weights = [tz.private(MC + _PREFETCH_ROWS, dtype).unchecked() for dtype in (tz.int64, tz.float32)]
    for token in range(out.shape[0] if batch.start == 0 else 0):
        for n in range(n0, n0 + nc, _GEMM2_NR):
            acc[token, tz.lanes(n, _GEMM2_NR)] = 0
    for index in range(batch.end - batch.start):
        expert, first, M, slot = batch.block(index, plan)
        tokens[tz.lanes(M, _PREFETCH_ROWS)] = 0
        for m in range(M):
            tokens[m] = routing.token_and_slot(first + m)[0]
            weights[m] = 1.0 if variant.weighs_first else routing.weight(first + m)
        w, epilogue = layer.weights.member(expert), _CombineEpilogue(acc, tokens, weights, layer, expert)
        dispatch.gemm_slice(w, batch.packed, slot, M, n0, nc, epilogue, plan)
    for token in range(out.shape[0] if batch.end == routing.sorted.num_blocks() else 0):
        for n in range(n0, n0 + nc, _GEMM2_NR):
            out[token, tz.lanes(n, _GEMM2_NR)] = acc[token, tz.lanes(n, _GEMM2_NR)]


class Schedule(NamedTuple):
    """The workspace and the launches of both GEMMs."""

    layers: tuple[Layer, ...]
    packers: list[_Packer]
    acc: tz.Tensor
    block_m: tz.Index = MC

    @tz.function
    def gemm1(self, x: Matrix, routing: Routing, hidden: tz.Tensor, variant: Variant) -> None:
        """Write each sorted position's activated projection of its token to `hidden`."""
        layer, N = self.layers[0], hidden.shape[1]
        plan = plan_for(x, layer.weights, variant.precision)
        done: tz.Index = 0
        while done < routing.sorted.num_blocks():
            batch = self.packers[0].pack(x, routing, done, True, plan)
            blocks, done, block_n = batch.end - done, batch.end, _GEMM1_NC[0]
            for smaller in _GEMM1_NC[1:]:
                if blocks * tz.cdiv(N, block_n) < (tz.num_workers() - 1) * _GEMM1_WORKGROUPS_PER_WORKER:
                    block_n = smaller
            # N is the slow axis, so a thread takes the same rows of each expert, which its NUMA node holds.
            _gemm1_kernel[blocks, tz.cdiv(N, block_n)](batch, layer, hidden, block_n, variant, plan)

    @tz.function
    def gemm2(self, hidden: Matrix, routing: Routing, out: tz.Tensor, variant: Variant) -> None:
        """Write each token's weighted sum of its down projections to `out`."""
        layer, N, workers = self.layers[1], out.shape[1], tz.num_workers()
        plan = plan_for(hidden, layer.weights, variant.precision)
        workgroups = 1 if workers == 1 else workers * _GEMM2_WORKGROUPS_PER_WORKER
        block_n = tz.cdiv(N, workgroups * _GEMM2_NR) * _GEMM2_NR
        done: tz.Index = 0
        while True:  # even with no blocks, the kernel has to write zeros
            batch = self.packers[1].pack(hidden, routing, done, False, plan)
            _gemm2_kernel[tz.cdiv(N, block_n)](batch, layer, self.acc, out, block_n, variant, plan)
            done = batch.end
            if done == routing.sorted.num_blocks():
                break


@tz.function
def prepare(
    x: Matrix,
    hidden: Matrix,
    layers: tuple[Layer, ...],
    tokens: tz.Index,
    experts: tz.Index,
    variant: Variant,
) -> Schedule:
    """In a program: allocate for chunks of up to `tokens`, whose pairs are the rows of `hidden`."""
    packers = [
        _allocate_packer(each, layers[i].weights, hidden.rows, variant) for i, each in enumerate((x, hidden))
    ]
    return Schedule(layers, packers, tz.workspace((tokens, x.K), tz.float32))
