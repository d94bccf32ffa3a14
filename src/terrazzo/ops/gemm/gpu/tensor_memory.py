"""The roles that multiply in a warp-specialised GEMM, on a chip with tensor memory.

One wave starts the products of each *run* of K blocks into one of two accumulators. Meanwhile the consumers
add the other, times its scales, to the tile in their registers. The matrix unit reads both operands in shared
memory, so if w has to be decoded, a further role does that into a second ring.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.mainloop import exact_dtypes
from terrazzo.ops.gemm.gpu.stages import TENSOR_ROWS, Problem, Stages, Work, consume, each_pass
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix

DECODED_STAGES = 2
# The unit rounds its sums towards zero. Over this many K blocks that costs at most about 3e-6.
_RUN_BLOCKS = 4
PRODUCERS = 64  # who share a warpgroup with the wave that starts the products
_OTHERS = 384  # consumers and decoders together
# Of consumers, decoders and producers, by the form of a tile that two warpgroups consume.
_REGISTERS = {"wide": (232, None, 40), "square": (216, None, 72), "decoded": (184, 96, 48)}


@tz.function
def is_block_scaled(x: Matrix, w: Matrix) -> bool:
    """Whether both operands are in one MX format or NVFP4, which the unit takes with their scales."""
    if False in [each.has_fine_scales() and each.element().is_float for each in (x, w)]:
        return False
    taken = [(each.operand_dtype, each.scale_dtype, each.scale_block) for each in tz.target().tensor_atoms]
    forms = [(each.data.dtype, each.scale.dtype, each.group_size()) for each in (x, w)]
    return forms[0] == forms[1] and forms[0] in taken


@tz.function
def can_multiply(w: Matrix, dtype: tz.DType) -> bool:
    """Whether these roles serve operands that go to the matrix unit as `dtype`."""
    has_atom = dtype in [each.operand_dtype for each in tz.target().tensor_atoms]
    return has_atom and (dtype.bits == 8 or dtype in exact_dtypes(w)) and not w.has_offset()


@tz.function
def decoders_for(config: Config, w: Matrix, dtype: tz.DType) -> int:
    """How many threads convert w's stages to the unit's type."""
    return _OTHERS - config.threads if tz.target().tensor_atoms and w.data.dtype is not dtype else 0


@tz.function
def _whole(view: tz.Tensor) -> tuple[tz.Span, ...]:
    return tuple(tz.span(0, size) for size in view.shape)


@tz.function
def _blocks_of(work: Work) -> Any:
    blocks: Any = work.end_block - work.first_block
    return blocks.to(tz.int32)


class _Rings(NamedTuple):
    """The rings between the roles, and each role's side of a pass."""

    stages: Stages
    loaded: tz.Ring
    decoded: tz.Ring | None
    sums: tz.Ring
    # Whether w gives the accumulators' rows.
    is_swapped: bool

    @tz.function
    def _has_run_scales(self) -> bool:
        """Whether each K block's sum has scales of its own."""
        return BLOCK_K in (self.stages.x.scale_block()[1], self.stages.w.scale_block()[1])

    @tz.function
    def _run_blocks(self) -> int:
        is_exact = self.stages.x.data.dtype is tz.int8
        return 1 if self._has_run_scales() else int(tz.int32.max) if is_exact else _RUN_BLOCKS

    @tz.function
    def decode(self, work: Work) -> None:
        assert self.decoded is not None
        for _ in range(_blocks_of(work), 0, -1):
            _, (b, codes, (scales, _)) = self.stages.sides(work, self.loaded.wait())
            (values,), fine_scales = self.decoded.acquire(), scales if b.matrix.has_fine_scales() else None
            values[_whole(values)] = b.decode(codes[_whole(codes)], fine_scales, values.dtype)
            self.decoded.commit()
            self.loaded.release()

    @tz.function
    def _start_block(self, work: Work, acc: tz.Accumulator, accumulate: Any) -> None:
        (_, x, (x_scales, _)), (_, w, (w_scales, _)) = self.stages.sides(work, self.loaded.wait())
        order = -1 if self.is_swapped else 1
        left, right = (x, w if self.decoded is None else self.decoded.wait()[0])[::order]
        scales: Any = (x_scales, w_scales)[::order] if self.stages.x.has_fine_scales() else None
        acc.dot(left[_whole(left)], right[_whole(right)].T, accumulate, scales)
        self.loaded.release()
        if self.decoded is not None:
            self.decoded.release()

    @tz.function
    def start(self, work: Work) -> None:
        left = _blocks_of(work)
        while left > 0:
            (acc,), count = (
                self.sums.acquire(),
                1 if self._has_run_scales() else min(left, self._run_blocks()),
            )
            for block in range(count):
                self._start_block(work, acc, block > 0)
            self.sums.commit()
            left -= count

    @tz.function
    def promote(self, work: Work) -> tz.Tile:
        """Sum a pass's runs into the float32 tile of `x @ w.T`."""
        (a, b), dtype, order = (
            self.stages.operands(work),
            self.stages.x.data.dtype,
            -1 if self.is_swapped else 1,
        )
        total, left = tz.zeros((a.size, b.size)[::order]), _blocks_of(work)
        while left > 0:
            factor: Any = 1.0
            if self._has_run_scales():
                sides = self.stages.sides(work, self.loaded.wait())[::order]
                by_row, by_column = [
                    tz.full(side.size, 1.0) * side.per_row(None if side.matrix.has_fine_scales() else scales)
                    for side, _, (scales, _) in sides
                ]
                factor = by_row[:, None] * by_column
                self.loaded.release()
            total = tz.fma(self.sums.wait()[0].load().to(tz.float32), factor, total)
            self.sums.release()
            left -= self._run_blocks()
        total = total.T if self.is_swapped else total
        return total * a.epilogue_scales(dtype)[:, None] * b.epilogue_scales(dtype)


@tz.function
def run_roles(stages: Stages, ring: tz.Ring, tiles: tz.TileScheduler, problem: Problem) -> None:
    """A persistent kernel's last statement."""
    config, dtype = stages.config, stages.x.data.dtype
    is_swapped = config.block_m < TENSOR_ROWS or stages.w.scale_block() == (1, BLOCK_K)
    shape = TENSOR_ROWS, config.block_m if is_swapped else config.block_n
    sums = tz.Ring((shape, tz.int32 if dtype is tz.int8 else tz.float32, "tensor"), stages=2)
    decoded = tz.Ring(((config.block_n, BLOCK_K), dtype), stages=DECODED_STAGES) if config.decoders else None
    rings = _Rings(stages, ring, decoded, sums, is_swapped)
    form = "decoded" if config.decoders else "wide" if config.block_n > TENSOR_ROWS else "square"
    registers = _REGISTERS[form] if config.threads > TENSOR_ROWS else (None, None, None)
    wave = tz.target().wave_size
    roles = (
        (consume, (rings.promote,), config.threads, registers[0]),
        (each_pass, (rings.decode,), config.decoders, registers[1]),
        (each_pass, (stages.load, ring), PRODUCERS if any(stages.scale_shapes()) else wave, registers[2]),
        (each_pass, (rings.start,), wave, registers[2]),
    )
    tz.run_roles(
        *[
            tz.Role(loop, tiles, problem, *side, threads=count, registers=most)
            for loop, side, count, most in roles
            if count
        ]
    )
