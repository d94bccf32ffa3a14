"""What each kind of copy atom means."""

from typing import Any

from terrazzo.formats.dtypes import int64, uint8
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.copies import CHUNK_BYTES
from terrazzo.lang.ops.grid import lane_id, target
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.vectors import splat, vector
from terrazzo.lang.ops.views import Tensor


@function
def read_chunk(source: Tensor, offset: Any, bound: Any) -> Any:
    if 0 <= offset < bound:
        return source[lanes(offset, CHUNK_BYTES)]
    return splat(0, CHUNK_BYTES, uint8)


@function
def copy_for_thread(destination: Tensor, source: Tensor, offset: Any, bound: Any) -> None:
    destination[lanes(0, CHUNK_BYTES)] = read_chunk(source, offset, bound)


@function
def copy_for_wave(destination: Tensor, source: Tensor, offset: Any, bound: Any) -> None:
    destination[lanes(lane_id() * CHUNK_BYTES, CHUNK_BYTES)] = read_chunk(source, offset, bound)


@function
def copy_tile(
    destination: Tensor,
    source: Tensor,
    stride: Any,
    rows: Any,
    width: Any,
    tile_rows: Any,
    tile_width: Any,
    padding: Any,
    multicast: Any,
) -> None:
    """Multicast only merges requests: each workgroup gets what it asked for."""
    chunks, source = tile_width // CHUNK_BYTES, Tensor(source.pointer, source.modes)  # it masks offset -1
    for number in range(lane_id(), tile_rows * chunks, target().wave_size):
        row, start = number // chunks, number % chunks * CHUNK_BYTES
        columns = start + vector(range(CHUNK_BYTES), int64)
        chunk = source[where((row < rows) & (columns < width), row * stride + columns, -1)]
        destination[lanes(row * (tile_width + padding) + start, CHUNK_BYTES)] = chunk
