"""The producer's side of a warp-specialised GEMM: its work, and the ring's stages that it fills.

A stage holds one K block of x and of w, which TMA copies, and that block's scales, as float32.
Where the matrix unit applies fine scales of both, they stay as they are, in the layout that it reads.
"""

from typing import Any, NamedTuple, Protocol

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.mainloop import BlockScales, OperandTile, Side
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix
from terrazzo.ops.packing import SQUARE

# The rows of an accumulator in tensor memory, and the fewest for which such a unit reads scales.
TENSOR_ROWS = 128


class Work(NamedTuple):
    """One pass of the mainloop: the tile at (m0, n0) over a range of K blocks, in any stack's `member`."""

    m0: tz.Index
    n0: tz.Index
    first_block: tz.Index
    end_block: tz.Index
    member: tz.Index = 0


class Problem(Protocol):
    """What a persistent kernel computes: a grid of tiles, each from one or more passes of the mainloop."""

    def tile_counts(self) -> tuple[tz.Index, tz.Index]: ...

    def passes(self, row: tz.Index, column: tz.Index) -> list[Work]: ...

    def store(self, row: tz.Index, column: tz.Index, products: list[tz.Tile]) -> None: ...


@tz.function
def scale_shapes(x: Matrix, w: Matrix, config: Config, is_aligned: bool) -> list[tuple[int, ...] | None]:
    """The shapes in a stage of x's scales, w's scales and w's offsets. One scale for all of w joins x's."""
    of_x = None if x.scale_block()[1] is None or x.has_fine_scales() else (config.block_m,)
    height, width = w.scale_block()
    of_w: tuple[int, ...] | None = None if width is None else (config.block_n,)
    if w.has_fine_scales():
        of_w = config.block_n, BLOCK_K // w.group_size()
    elif width and height and is_aligned and height >= min(config.block_n, BLOCK_K):
        of_w = None if of_x and height >= config.block_n else (tz.cdiv(config.block_n, height),)
    return [of_x, of_w, of_w if w.has_offset() else None]


@tz.function
def _without_sign(scales: tz.Tile) -> tz.Tile:
    """Turn negative FP8 scales into NaN, since the matrix unit would take their magnitudes."""
    if scales.dtype is not tz.float8_e4m3fn:
        return scales
    return tz.minimum(scales.bitcast(tz.uint8), 0x7F).bitcast(scales.dtype)


class Stages(NamedTuple):
    """What the roles know of the ring. `is_aligned` says that each `n0` is a multiple of `block_n`."""

    x: Matrix
    w: Matrix
    config: Config
    k_run: int
    is_aligned: bool

    @tz.function
    def operands(self, work: Work) -> tuple[OperandTile, OperandTile]:
        x, w = [each if each.data.ndim == 2 else each.member(work.member) for each in (self.x, self.w)]
        return (
            OperandTile(x, work.m0, self.config.block_m, False),
            OperandTile(w, work.n0, self.config.block_n, self.is_aligned, self.k_run),
        )

    @tz.function
    def _x_width(self) -> int:
        return BLOCK_K // self.x.codes_per_element()

    @tz.function
    def _w_tile(self) -> tuple[int, int]:
        """The rows of w that share a row of its data, and the width of a K block's tile of that data."""
        panel = 1 if self.w.packing is None else SQUARE
        return panel, panel * BLOCK_K // self.w.codes_per_element()

    @tz.function
    def scale_shapes(self) -> list[tuple[int, ...] | None]:
        return scale_shapes(self.x, self.w, self.config, self.is_aligned)

    @tz.function
    def ring(self) -> tz.Ring:
        """A cluster takes neighbours along N, so each workgroup loads a part of x's tile for all."""
        config, (panel, width) = self.config, self._w_tile()
        xs = tz.TensorMap(self.x.data, (config.block_m, self._x_width()), multicast=0)
        ws = tz.TensorMap(self.w.data, (config.block_n // panel, width), swizzled=panel == 1)
        scales: list[Any] = [(shape, tz.float32) for shape in self.scale_shapes() if shape]
        if self.x.has_fine_scales():
            shapes = [(max(rows, TENSOR_ROWS), BLOCK_K // self.x.group_size()) for rows in config[1:3]]
            scales = [(tz.scale_layout(shape), self.x.scale.dtype) for shape in shapes]
        return tz.Ring(xs, ws, *scales, stages=config.stages)

    @tz.function
    def _load_scales(self, a: OperandTile, b: OperandTile, k_block: tz.Index) -> list[Any]:
        (of_x, _), of_w, shapes = a.load_scales(k_block), b.load_scales(k_block), self.scale_shapes()
        if self.x.has_fine_scales():  # a short tile's scales repeat
            copies = tz.broadcast_to(of_x[None], (tz.cdiv(TENSOR_ROWS, a.size), *of_x.shape))
            of_x = copies.reshape(max(a.size, TENSOR_ROWS), of_x.shape[1])
            return [_without_sign(of_x), _without_sign(of_w[0])]
        if shapes[1] is None and of_w[0] is not None:
            of_x = of_x * of_w[0]
        elif shapes[1] == (b.size,):
            of_w = b.per_row(of_w[0]), b.per_row(of_w[1])
        return [each for each, shape in zip((of_x, *of_w), shapes, strict=True) if shape]

    @tz.function
    def _read_scales(self, buffers: list[tz.Tensor]) -> tuple[BlockScales, BlockScales]:
        scales: list[Any] = []
        for shape in self.scale_shapes():
            if shape is None:
                scales = [*scales, None]
            else:
                index = 0 if shape == (1,) else tuple(tz.span(0, size) for size in shape)
                scales, buffers = [*scales, buffers[0][index]], buffers[1:]
        return (scales[0], None), (scales[1], scales[2])

    @tz.function
    def sides(self, work: Work, buffers: tuple[tz.Tensor, ...]) -> list[Side]:
        """Each operand, with its matrix in a full stage, and its scales, or their buffer for the unit."""
        (x_stage, w_stage, *scales), rows = buffers, self.config.block_n
        if self.w.packing is not None:  # a column of squares is a plain matrix of 16 columns
            shape = rows, (SQUARE, BLOCK_K // self.w.codes_per_element() // SQUARE)
            w_stage = w_stage.unchecked().with_layout(tz.Layout(shape, (SQUARE, (1, SQUARE * rows))))
        pairs: Any = (
            [(each, None) for each in scales] if self.x.has_fine_scales() else self._read_scales(scales)
        )
        return list(zip(self.operands(work), (x_stage, w_stage), pairs, strict=True))

    @tz.function
    def load(self, ring: tz.Ring, work: Work) -> None:
        """Fill a stage for each K block of a pass."""
        (a, b), (panel, width) = self.operands(work), self._w_tile()
        of_x, of_w = [(work.member,) * (each.data.ndim - 2) for each in (self.x, self.w)]
        for k_block in range(work.first_block, work.end_block):
            corners = (*of_x, work.m0, k_block * self._x_width()), (*of_w, work.n0 // panel, k_block * width)
            ring.put(*corners, *self._load_scales(a, b, k_block))


@tz.function
def each_pass(tiles: tz.TileScheduler, problem: Problem, action: Any, *arguments: Any) -> None:
    """A role that calls `action(*arguments, work)` for each pass of each of its workgroup's tiles."""
    for turn in range(tiles.turns):
        for work in problem.passes(*tiles[turn]):
            action(*arguments, work)


@tz.function
def consume(tiles: tz.TileScheduler, problem: Problem, multiply: Any, *arguments: Any) -> None:
    """The role that stores each tile, from what `multiply(*arguments, work)` gives for its passes."""
    for turn in range(tiles.turns):
        tile = tiles[turn]
        problem.store(*tile, [multiply(*arguments, work) for work in problem.passes(*tile)])
