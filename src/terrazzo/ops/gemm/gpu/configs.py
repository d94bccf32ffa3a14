"""The GEMM's configurations on each GPU. They are chosen from static figures; none has been timed."""

from itertools import product
from typing import NamedTuple

from terrazzo.ops.gemm.operands import DEPTH


class Config(NamedTuple):
    """One kernel, for up to `max_tokens`. A workgroup computes `tokens` x `rows` of the output."""

    max_tokens: int | None
    tokens: int
    rows: int
    threads: int
    stages: int
    # K is split until there are about this many workgroups. 0 never splits.
    workgroups: int = 0
    # Along the tokens and the rows. Its workgroups share their loads.
    cluster: tuple[int, int] = (1, 1)


# The shared memory that operands wider than 8 bits may take.
_KIBIBYTES = {"gfx942": 64, "gfx950": 160, "gfx1201": 64, "gfx1250": 320, "sm_90": 224}
# For 8-bit operands.
_TABLE = {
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
    "gfx1201": (
        Config(16, 16, 128, 256, 2, 96),
        Config(256, 64, 128, 256, 1, 64),
        Config(None, 128, 128, 256, 1),
    ),
    "gfx1250": (
        Config(16, 16, 128, 128, 4, 1024),
        Config(512, 64, 128, 128, 4, 512),
        Config(None, 128, 128, 128, 3),
    ),
    "sm_90": (
        Config(32, 32, 128, 256, 3, 396),
        Config(256, 64, 128, 256, 3, 264),
        Config(None, 128, 64, 256, 3),
    ),
}


def _fitted(
    config: Config, kibibytes: int, token_bytes: int, weight_bytes: int, product_bytes: int
) -> Config:
    """Wider operands take more registers and shared memory, so their tiles are smaller."""
    tokens, rows = min(config.tokens, 128 // product_bytes), min(config.rows, 256 // product_bytes)
    # Without a matrix instruction for float32, tz.dot takes a copy of both tiles.
    copied = 4 if product_bytes == 4 else 0
    token_size, row_size = (
        config.stages * (DEPTH * each + 16) + DEPTH * copied for each in (token_bytes, weight_bytes)
    )
    while tokens * token_size + rows * row_size > kibibytes << 10 and rows > 16:
        tokens, rows = (tokens // 2, rows) if tokens >= rows else (tokens, rows // 2)
    return config._replace(tokens=tokens, rows=rows, threads=min(config.threads, 256))


# By the chip, and the bytes of an element: of the tokens, of the weights, and of both in the product.
CONFIGS = {
    (chip, *sizes): tuple(
        configs
        if sizes[2] == 1
        else (_fitted(each, _KIBIBYTES[chip], *sizes) for each in (*configs[:2], configs[-1]))
    )
    for chip, configs in _TABLE.items()
    for sizes in product((1, 2, 4), repeat=3)
}
