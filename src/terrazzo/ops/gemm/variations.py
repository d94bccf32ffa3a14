"""Departures from the GEMM's shipped choices, which `tuning` tries. Each is right for any sizes."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.gemm.cpu.dispatch import Schedules
from terrazzo.ops.gemm.gpu.configs import Config

_ANY_TOKENS = 1 << 62


class CpuVariation(NamedTuple):
    """Moves the count of tokens at which panels take over. Streams cannot take more than they do."""

    panels_above: int

    @tz.function
    def of(self, shipped: Schedules) -> Schedules:
        most = self.panels_above if shipped.has_limbs else min(self.panels_above, shipped.most)
        return Schedules(most, *shipped[1:])


class GpuVariation(NamedTuple):
    """One of the chip's tiles, counted from the smallest, whatever the count of tokens."""

    tile: int
    more_stages: int = 0
    # Multiplies the number of workgroups that K is split among.
    splitting: int = 1

    @tz.function
    def of(self, shipped: tuple[Config, ...]) -> tuple[Config, ...]:
        limit, tokens, rows, threads, stages, workgroups, *rest = shipped[min(self.tile, len(shipped) - 1)]
        stages, workgroups = stages + self.more_stages, workgroups * self.splitting
        return (Config(limit and _ANY_TOKENS, tokens, rows, threads, stages, workgroups, *rest),)
