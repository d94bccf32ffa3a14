"""The warp-specialised mainloop, for chips with TMA and warpgroup matrix instructions.

Workgroups are persistent. In each, a producer fills a ring with K blocks of x and w and their scales, and
runs on into the next tile while the consumers, which multiply them, are in their epilogue.
The matrix unit reads x from the ring. It reads w there too, unless w has to be decoded: w is then its first
operand, which may be in registers, and the result is transposed.
"""

from math import prod
from typing import Any, NamedTuple, Protocol

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.mainloop import BlockScales, OperandTile, mma_dtype, multiply_block
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix
from terrazzo.ops.packing import SQUARE

WARPGROUP = 128
# Two consumer warpgroups take the registers that the producer's gives up.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40
# This many N tiles sweep all of M before the next ones start, so that they stay in L2.
_GROUP_N = 16
# Shared memory for the mbarriers, and for the gaps that align the buffers.
_SPARE_BYTES = 2048
# A tile of fewer rows is stored straight from registers.
_MIN_TMA_STORE_ROWS = 128


class Work(NamedTuple):
    """One pass of the mainloop: the tile at (m0, n0) over a range of K blocks, of one member of a stack w."""

    m0: tz.Index
    n0: tz.Index
    first_block: tz.Index
    end_block: tz.Index
    member: tz.Index | None = None


class Problem(Protocol):
    """What a persistent kernel computes: a grid of tiles, each from one or more passes of the mainloop."""

    def tile_counts(self) -> tuple[tz.Index, tz.Index]: ...

    def passes(self, row: tz.Index, column: tz.Index) -> list[Work]: ...

    def store(self, row: tz.Index, column: tz.Index, products: list[tz.Tile]) -> None: ...


# Choosing a configuration


@tz.function
def _atom_for(dtype: tz.DType) -> Any:
    atoms = [each for each in tz.target().warpgroup_atoms if each.wave_atom.operand_dtype is dtype]
    return (*atoms, None)[0]


@tz.function
def unit_dtype(x: Matrix, w: Matrix, precision: str) -> tz.DType:
    """The type that the matrix unit is given. FP8 is widened if the unit would sum it too roughly."""
    dtype = mma_dtype(x, w)
    atom = _atom_for(dtype)
    return tz.float16 if atom is not None and atom.promotes_every and precision != "fast" else dtype


@tz.function
def k_run_for(x: Matrix, w: Matrix, dtype: tz.DType) -> int:
    """The `OperandTile.k_run` of both operands: a word of w's codes, if x is converted anyway."""
    return 4 * w.codes_per_element() if dtype not in (x.data.dtype, w.data.dtype) else 0


@tz.function
def _scale_shapes(x: Matrix, w: Matrix, config: Config, is_aligned: bool) -> list[tuple[int, ...] | None]:
    """The shapes in a stage of x's scales, w's scales and w's offsets. One scale for all of w joins x's."""
    of_x = None if x.scale_block()[1] is None or x.has_fine_scales() else (config.block_m,)
    height, width = w.scale_block()
    of_w: tuple[int, ...] | None = None if width is None else (config.block_n,)
    if w.has_fine_scales():
        of_w = config.block_n, BLOCK_K // w.group_size()
    elif width is not None and is_aligned and height >= config.block_n:
        of_w = None if of_x else (1,)
    return [of_x, of_w, of_w if w.has_offset() else None]


@tz.function
def stores_by_tma(config: Config, out: tz.Tensor) -> bool:
    """Whether a kernel has room for its output tile in shared memory, and gains by it."""
    step = out.layout.stride[-1]
    is_contiguous = tz.Layout(2, step).is_static and step == 1
    return is_contiguous and config.block_m >= _MIN_TMA_STORE_ROWS and out.dtype.bits == 16


@tz.function
def _fit(config: Config, x: Matrix, w: Matrix, out: tz.Tensor | None, precision: str) -> Config:
    """Give a configuration as many of its stages as shared memory has room for."""
    x_row = BLOCK_K * unit_dtype(x, w, precision).itemsize
    w_row = BLOCK_K * w.data.dtype.itemsize // w.codes_per_element()
    scales = sum(4 * prod(shape) for shape in _scale_shapes(x, w, config, False) if shape)
    room = tz.target().shared_bytes - _SPARE_BYTES
    if out is not None and stores_by_tma(config, out):
        room -= config.block_m * config.block_n * out.dtype.itemsize
    stages = min(config.stages, room // (config.block_m * x_row + config.block_n * w_row + scales))
    return Config(*config[:4], stages, config.split_k_workgroups, config.cluster, precision, True)


@tz.function
def persistent_configs(
    configs: tuple[Config, ...], x: Matrix, w: Matrix, precision: str, out: tz.Tensor | None = None
) -> tuple[Config, ...]:
    """Fit configurations to the operands and the output. There are none if this mainloop cannot serve."""
    dtype = unit_dtype(x, w, precision)
    # The unit reads x as it lies in memory, so x's offsets and coarse 4-bit scales have no place.
    is_plain = not x.has_offset() and (x.has_fine_scales() or x.codes_per_element() == 1)
    if not (tz.target().has_tma and _atom_for(dtype) is not None and is_plain):
        return ()
    # Decoded weights, and a scale for each of their rows, take registers that taller tiles need.
    is_light = dtype.bits == 8 and w.scale_block() != (1, BLOCK_K)
    *kept, last = [each for each in configs if is_light or each.block_m <= WARPGROUP]
    return tuple(_fit(each, x, w, out, precision) for each in (*kept, Config(None, *last[1:])))


# The kernel


class _Mainloop(NamedTuple):
    """What both roles know. `is_aligned` says that each `n0` is a multiple of `block_n`."""

    x: Matrix
    w: Matrix
    config: Config
    k_run: int
    is_aligned: bool

    @tz.function
    def _operands(self, work: Work) -> tuple[OperandTile, OperandTile]:
        w = self.w if work.member is None else self.w.member(work.member)
        return (
            OperandTile(self.x, work.m0, self.config.block_m, False),
            OperandTile(w, work.n0, self.config.block_n, self.is_aligned, self.k_run),
        )

    @tz.function
    def _w_tile(self) -> tuple[int, int]:
        """The rows of w that share a row of its data, and the width of a K block's tile of that data."""
        panel = 1 if self.w.packing is None else SQUARE
        return panel, panel * BLOCK_K // self.w.codes_per_element()

    @tz.function
    def _scale_shapes(self) -> list[tuple[int, ...] | None]:
        return _scale_shapes(self.x, self.w, self.config, self.is_aligned)

    @tz.function
    def ring(self) -> tz.Ring:
        """A cluster takes neighbours along N, so each workgroup loads a part of x's tile for all."""
        config, (panel, width) = self.config, self._w_tile()
        xs = tz.TensorMap(self.x.data, (config.block_m, BLOCK_K), multicast=0)
        ws = tz.TensorMap(self.w.data, (config.block_n // panel, width), swizzled=panel == 1)
        scales = [(shape, tz.float32) for shape in self._scale_shapes() if shape]
        return tz.Ring(xs, ws, *scales, stages=config.stages)

    @tz.function
    def _load_scales(self, a: OperandTile, b: OperandTile, k_block: tz.Index) -> list[Any]:
        (of_x, _), of_w, shapes = a.load_scales(k_block), b.load_scales(k_block), self._scale_shapes()
        if shapes[1] is None and of_w[0] is not None:
            of_x = of_x * of_w[0]
        elif shapes[1] == (b.size,):
            of_w = b.per_row(of_w[0]), b.per_row(of_w[1])
        return [each for each, shape in zip((of_x, *of_w), shapes, strict=True) if shape]

    @tz.function
    def _read_scales(self, buffers: list[tz.Tensor]) -> tuple[BlockScales, BlockScales]:
        scales: list[Any] = []
        for shape in self._scale_shapes():
            if shape is None:
                scales = [*scales, None]
            else:
                index = 0 if shape == (1,) else tuple(tz.span(0, size) for size in shape)
                scales, buffers = [*scales, buffers[0][index]], buffers[1:]
        return (scales[0], None), (scales[1], scales[2])

    @tz.function
    def load(self, ring: tz.Ring, work: Work) -> None:
        """The producer's side of a pass."""
        (a, b), (panel, width) = self._operands(work), self._w_tile()
        member = () if work.member is None else (work.member,)
        for k_block in range(work.first_block, work.end_block):
            corners = (work.m0, k_block * BLOCK_K), (*member, work.n0 // panel, k_block * width)
            ring.put(*corners, *self._load_scales(a, b, k_block))

    @tz.function
    def multiply(self, ring: tz.Ring, work: Work) -> tz.Tile:
        """The consumers' side of a pass, which gives the float32 tile of `x @ w.T`."""
        (a, b), dtype, config = self._operands(work), self.x.data.dtype, self.config
        is_swapped = self.w.data.dtype is not dtype or a.size < _atom_for(dtype).rows
        order = -1 if is_swapped else 1
        acc = tz.zeros((a.size, b.size)[::order], tz.int32 if dtype is tz.int8 else tz.float32)
        blocks: Any = work.end_block - work.first_block
        # It counts down, since ptxas would compute a bound, divisions and all, anew in each iteration.
        blocks = blocks.to(tz.int32)
        while blocks > 0:
            blocks -= 1
            x_stage, w_stage, *buffers = ring.wait()
            if self.w.packing is not None:  # a column of squares is a plain matrix of 16 columns
                shape = b.size, (SQUARE, BLOCK_K // self.w.codes_per_element() // SQUARE)
                w_stage = w_stage.unchecked().with_layout(tz.Layout(shape, (SQUARE, (1, SQUARE * b.size))))
            sides = list(zip((a, b), (x_stage, w_stage), self._read_scales(buffers), strict=True))
            acc = multiply_block(acc, *sides[::order], dtype, BLOCK_K, config.precision)
            ring.release()
        acc = acc.T if is_swapped else acc
        return acc * a.epilogue_scales(dtype)[:, None] * b.epilogue_scales(dtype)


@tz.function
def _produce(loop: _Mainloop, ring: tz.Ring, tiles: tz.TileScheduler, problem: Problem) -> None:
    for turn in range(tiles.turns):
        for work in problem.passes(*tiles[turn]):
            loop.load(ring, work)


@tz.function
def _consume(loop: _Mainloop, ring: tz.Ring, tiles: tz.TileScheduler, problem: Problem) -> None:
    for turn in range(tiles.turns):
        tile = tiles[turn]
        problem.store(*tile, [loop.multiply(ring, work) for work in problem.passes(*tile)])


@tz.function
def set_workgroup(config: Config) -> None:
    """A persistent kernel's first statement. The producer has a warpgroup beside `config.threads`."""
    tz.set_workgroup(config.threads + WARPGROUP, (config.cluster[1],))


@tz.function
def run(x: Matrix, w: Matrix, problem: Problem, config: Config, k_run: int, is_aligned: bool = True) -> None:
    """A persistent kernel's last statement. x has the unit's type, and both have whole, aligned rows."""
    loop = _Mainloop(x, w, config, k_run, is_aligned)
    shared = loop, loop.ring(), tz.TileScheduler(*problem.tile_counts(), _GROUP_N, axis=1), problem
    registers = (_CONSUMER_REGISTERS, _PRODUCER_REGISTERS) if config.threads > WARPGROUP else (None, None)
    producers = WARPGROUP if any(loop._scale_shapes()) else tz.target().wave_size
    tz.run_roles(
        tz.Role(_consume, *shared, threads=config.threads, registers=registers[0]),
        tz.Role(_produce, *shared, threads=producers, registers=registers[1]),
    )


@tz.function
def grid_for(rows: tz.Index, columns: tz.Index, config: Config) -> tz.Index:
    """In a program: the grid of a persistent kernel for at most this many tiles."""
    cluster = config.cluster[1]
    return tz.persistent_grid(rows * tz.cdiv(columns, cluster) * cluster, cluster)
