"""The GEMM's tile configurations for each GPU. They are chosen from static figures and from estimates."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix


class Config(NamedTuple):
    """A kernel for M up to `max_m`, in which a workgroup computes a `block_m` x `block_n` output tile."""

    max_m: int | None
    block_m: int
    block_n: int
    threads: int
    stages: int
    # K is split until the grid has about this many workgroups. 0 turns split-K off.
    split_k_workgroups: int = 0
    # The workgroups of a cluster, along M and N. They multicast their loads.
    cluster: tuple[int, int] = (1, 1)
    # That of `tz.dot`.
    precision: str = "exact"
    # Whether the mainloop is the warp-specialised one, in which `threads` counts only the consumers.
    is_persistent: bool = False
    # Its threads that only decode w, on a chip with tensor memory.
    decoders: int = 0
    # The K blocks of a stage, with `BLOCK_SCALED`. Copies through registers run only one stage ahead.
    k_blocks: int = 1
    # The chip deals workgroups out to this many dies, each with an L2 cache. Neighbouring tiles go to one.
    dies: int = 1
    # The K of a stage. Less than a K block serves only operands whose scales do not vary with K.
    block_k: int = BLOCK_K


# For a chip that has no row below. These fit 64 KiB of shared memory, and waves of 32 or 64.
DEFAULT = (
    Config(16, 16, 128, 256, 2, 96),
    Config(256, 64, 128, 256, 1, 64),
    Config(None, 128, 128, 256, 1),
)
_RDNA_UNITS = {"gfx1100": 48, "gfx1151": 20, "gfx1200": 16, "gfx1201": 32}
# For 8-bit operands, from the smallest M up. A chip has at least three, and the last has no `max_m`.
CONFIGS: dict[str, tuple[Config, ...]] = {
    "gfx942": (
        Config(16, 16, 128, 256, 2, 608),
        Config(1024, 64, 128, 256, 1, 608),
        Config(None, 256, 128, 512, 1),
    ),
    "gfx950": (
        Config(32, 32, 128, 256, 2, 768),
        Config(512, 64, 128, 256, 2, 512),
        Config(2048, 128, 128, 256, 2),
        Config(None, 256, 256, 512, 2),
    ),
    **dict.fromkeys(_RDNA_UNITS, DEFAULT),
    "gfx1250": (
        Config(16, 16, 128, 128, 4, 1024),
        Config(512, 64, 128, 128, 4, 512),
        Config(None, 128, 128, 128, 3),
    ),
    "xpu": (
        Config(16, 16, 128, 256, 1, 128),
        Config(256, 64, 128, 256, 1, 64),
        Config(None, 128, 128, 256, 1),
    ),
    # These three fit 99 KiB of shared memory.
    **{
        chip: (
            Config(32, 32, 128, 256, 3, 2 * units),
            Config(256, 64, 128, 256, 3, units),
            Config(None, 128, 128, 256, 3),
        )
        for chip, units in (("sm_80", 108), ("sm_89", 142), ("sm_120", 188))
    },
    "sm_100": (
        Config(32, 32, 128, 256, 3, 444),
        Config(256, 64, 128, 256, 3, 296),
        Config(None, 128, 64, 256, 3),
    ),
    "sm_90": (
        Config(32, 32, 128, 256, 3, 396),
        Config(256, 64, 128, 256, 3, 264),
        Config(None, 128, 64, 256, 3),
    ),
}
# For 16-bit MMAs, on the chips that decode each code once, on its way into shared memory. Their waves would
# each decode what they read, and on RDNA 3 both halves of a wave, on the units that also multiply.
DECODING = {
    chip: (
        Config(16, 16, 128, 256, 1, 2 * units),
        Config(256, 64, 128, 256, 1, units),
        Config(None, 128, 128, 256, 1),
    )
    for chip, units in _RDNA_UNITS.items()
} | {"xpu": (*CONFIGS["xpu"][:2], Config(None, 128, 256, 512, 1))}
# For sums that are never promoted with scales, which leaves registers for a larger tile, above an M of
# `_LARGE_M`. Its stages have 128 bytes of each row. FP8's atoms hold all of those at once, and would spill.
UNSCALED = dict.fromkeys(_RDNA_UNITS, Config(None, 256, 128, 256, 1))
_LARGE_M = 1024
# The chips whose largest tile spills if either operand has a scale for each row in each K block.
_NO_ROOM_FOR_ROW_SCALES = ("xpu",)


class BlockScaled(NamedTuple):
    """A chip's configurations for FP8 operands whose block scales wait in shared memory.

    Of the `dense` ones that take an M, `heuristics.choose` picks. `experts` are for each of the MoE's two
    GEMMs, by the mean rows of an expert. The second's K is short, so occupancy serves it best.
    """

    units: int
    products_per_cycle: int  # Of a compute unit.
    dense: tuple[Config, ...]
    experts: tuple[tuple[Config, Config], ...]


BLOCK_SCALED = {
    "gfx942": BlockScaled(
        304,
        2048,
        (
            Config(32, 16, 32, 128, 1, 608, k_blocks=4),
            Config(256, 32, 64, 256, 1, 608, k_blocks=2, dies=8),
            Config(3072, 64, 128, 256, 1, 608, dies=8),
            Config(None, 128, 256, 512, 1, dies=8),
        ),
        (
            (Config(10, 16, 64, 256, 1), Config(None, 64, 128, 256, 1, dies=8)),
            (Config(10, 16, 128, 256, 1), Config(None, 64, 128, 256, 1)),
        ),
    ),
    "gfx950": BlockScaled(
        256,
        4096,
        (
            Config(32, 16, 32, 128, 7, 512),
            Config(256, 32, 64, 256, 6, 256),
            Config(1024, 64, 128, 256, 4, 256),
            Config(3072, 128, 128, 512, 4, 256),
            Config(None, 256, 256, 512, 2),
        ),
        (
            (Config(10, 16, 64, 256, 5), Config(None, 64, 128, 256, 3)),
            (Config(10, 16, 128, 256, 1), Config(None, 64, 128, 256, 1)),
        ),
    ),
}
# For the warp-specialised mainloop. Each keeps as many of its stages as fit.
PERSISTENT = (
    Config(16, 16, 64, 128, 8, 132),
    Config(128, 64, 64, 128, 8, 132),
    Config(2048, 128, 128, 256, 6, 132, (1, 2)),
    Config(None, 256, 128, 256, 4, 0, (1, 2)),
)
# The MoE's, for few tokens an expert and for many. A tile's gate and up projections both take registers.
PERSISTENT_EXPERTS = Config(16, 16, 128, 256, 8), Config(None, 64, 128, 256, 8, 0, (1, 2))
# For batches and groups, by the mean rows of one.
PERSISTENT_STACKS = (
    *PERSISTENT_EXPERTS[:1],
    Config(96, 64, 128, 256, 8),
    Config(None, 128, 128, 256, 6, 0, (1, 2)),
)
# For a chip with tensor memory, where one side of a tile is an accumulator's 128 rows.
TENSOR = (
    Config(16, 16, 128, 128, 10, 148),
    Config(64, 64, 128, 256, 8, 148),
    Config(2048, 128, 128, 256, 8, 148, (1, 2)),
    Config(None, 128, 256, 256, 4, 0, (1, 2)),
)
TENSOR_EXPERTS = Config(16, 16, 128, 128, 10), Config(None, 128, 128, 256, 8, 0, (1, 2))
_NO_LIMIT = 1 << 62


@tz.function
def dense_configs() -> tuple[Config, ...]:
    return TENSOR if tz.target().tensor_atoms else PERSISTENT


@tz.function
def expert_configs() -> tuple[Config, ...]:
    return TENSOR_EXPERTS if tz.target().tensor_atoms else PERSISTENT_EXPERTS


@tz.function
def stack_configs() -> tuple[Config, ...]:
    return TENSOR_EXPERTS if tz.target().tensor_atoms else PERSISTENT_STACKS


@tz.function
def _shrink(config: Config, x: Matrix, w: Matrix, mma_bytes: int) -> Config:
    """Shrink an 8-bit configuration's tile until wider operands fit the registers and shared memory."""
    block_m, block_n = min(config.block_m, 128 // mma_bytes), min(config.block_n, 256 // mma_bytes)
    # Without a matrix instruction for float32, tz.dot takes a copy of both tiles.
    copy_bytes = BLOCK_K * 4 if mma_bytes == 4 else 0
    a_row, b_row = [config.stages * (BLOCK_K * each.data.dtype.itemsize + 16) + copy_bytes for each in (x, w)]
    for _ in tz.unrolled((block_m * block_n).bit_length()):
        if block_m * a_row + block_n * b_row > tz.target().shared_bytes and block_n > 16:
            block_m, block_n = (block_m // 2, block_n) if block_m >= block_n else (block_m, block_n // 2)
    return Config(config.max_m, block_m, block_n, min(config.threads, 256), *config[4:])


@tz.function
def decodes_once(x: Matrix, w: Matrix, mma_bytes: int) -> bool:
    """Whether codes are decoded on their way into shared memory.

    All scales then apply to sums, so each group takes a product of its own, and has to fill an MMA.
    """
    takes_groups = x.scale_block()[1] is None and not w.has_narrow_groups()
    has_few_scales = not x.has_fine_scales() and (takes_groups or not w.has_fine_scales())
    return mma_bytes == 2 and tz.target().name in DECODING and has_few_scales


@tz.function
def is_transposed(x: Matrix, w: Matrix, mma_bytes: int) -> bool:
    """Whether the mainloop computes `w @ x.T`, of which a lane has few rows, and so few of w's scales."""
    height, width = w.scale_block()
    return height == 1 and width is not None and x.scale_block()[1] is None and decodes_once(x, w, mma_bytes)


@tz.function
def fitted_configs(x: Matrix, w: Matrix, mma_bytes: int) -> tuple[Config, ...]:
    """The target's configurations, fitted to the operands and to MMA inputs of `mma_bytes`."""
    configs = CONFIGS.get(tz.target().name, DEFAULT)
    if decodes_once(x, w, mma_bytes):
        configs = DECODING[tz.target().name]
    elif mma_bytes > 1:
        configs = tuple(_shrink(each, x, w, mma_bytes) for each in (*configs[:2], configs[-1]))
    large, is_light = UNSCALED.get(tz.target().name), mma_bytes == 2 or x.element() is w.element() is tz.int8
    if large is not None and is_light and x.scale_block()[1] is w.scale_block()[1] is None:
        large = Config(*large[:-1], BLOCK_K // mma_bytes)
        return *configs[:-1], Config(_LARGE_M, *configs[-1][1:]), large
    # A scale for each row of w in each K block takes registers that the largest tiles need.
    transposes = is_transposed(x, w, mma_bytes)
    is_tight = (w.has_offset() or w.has_fine_scales()) if transposes else w.scale_block() == (1, BLOCK_K)
    has_row_scales = (1, BLOCK_K) in (x.scale_block(), w.scale_block())
    if is_tight or (has_row_scales and tz.target().name in _NO_ROOM_FOR_ROW_SCALES):
        block_m, block_n = configs[1][1:3]
        if w.has_offset() and decodes_once(x, w, mma_bytes):  # and so does the offsets' product
            block_n //= 2 if transposes else 4
        return configs[0], Config(None, block_m, block_n, 256, *configs[1][4:])
    return configs


class GpuOverride(NamedTuple):
    """An autotuning candidate: the chip's configuration number `tile`, for every M."""

    tile: int
    extra_stages: int = 0
    # Multiplies `Config.split_k_workgroups`.
    split_k_factor: int = 1

    @tz.function
    def apply(self, configs: tuple[Config, ...]) -> tuple[Config, ...]:
        base = configs[min(self.tile, len(configs) - 1)]
        stages, workgroups = base.stages + self.extra_stages, base.split_k_workgroups * self.split_k_factor
        fields: Any = base.max_m and _NO_LIMIT, *base[1:4], stages, workgroups, *base[6:]
        return (Config(*fields),)


def overrides_for(chip: str) -> list[GpuOverride]:
    """The candidates that the autotuner tries on a chip."""
    found = []
    configs = BLOCK_SCALED[chip].dense if chip in BLOCK_SCALED else CONFIGS.get(chip, DEFAULT)
    for tile, config in enumerate(configs):
        found += [GpuOverride(tile), GpuOverride(tile, extra_stages=1)]
        found += [GpuOverride(tile, split_k_factor=each) for each in (0, 2) if config.split_k_workgroups]
    return found
