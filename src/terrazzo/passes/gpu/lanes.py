"""Constant permutations of a wave's lanes, which chips do faster than shuffles from computed lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from terrazzo.formats.dtypes import int32
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import cast
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.ops.grid import lane_id
from terrazzo.lang.ops.tile_layouts import bits_of


def lane_bits() -> int:
    """Return how many bits of a thread's index are its lane."""
    return len(bits_of(current().target.wave_size))


def permute_lanes(
    value: Value,
    source: Callable[[Any], Any],
    *,
    is_needed: Callable[[int], Any] = lambda lane: True,
    alike: int = 0,
) -> Any:
    """Trace `value` as lane `source(lane)` holds it. The whole wave has to be here.

    Two promises let more instructions match: a lane for which `is_needed` is false may get anything, and
    lanes that differ only in the bits `alike` hold the same value.
    """
    lanes = range(current().target.wave_size)
    sources = tuple(source(lane) % len(lanes) if is_needed(lane) else None for lane in lanes)
    traced = cast(source(lane_id().to(int32)), int32)
    return emit("wave_shuffle", (value, traced), value.type, sources=sources, alike=alike)
