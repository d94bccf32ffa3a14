"""Simulated memory: allocations, their storage, and which bytes are initialised."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

import numpy as np

from terrazzo.host.regions import Region
from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.findings import authors_line
from terrazzo.verify.simulator.races import History

_serials = itertools.count()
_PLACE_BITS = 40


class Storage:
    """Bytes that several allocations may overlap in."""

    def __init__(self, data: Array, initialised: Array | None = None) -> None:
        self.data, self.initialised = data, initialised
        # None where nothing can race.
        self.history: History | None = None
        self._name = next(_serials) % (1 << 63 - _PLACE_BITS) << _PLACE_BITS
        self._windows: dict[tuple[int, int], Array] = {}

    @classmethod
    def fresh(cls, size: int) -> Storage:
        return cls(np.zeros(size, np.uint8), np.zeros(size, bool))

    def _window(self, array: Array, size: int) -> Array:
        """A sliding window over `array`, whose element n is the `size` bytes from byte n on."""
        key = id(array), size
        if key not in self._windows:
            kind = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
            self._windows[key] = np.ndarray(len(array) - size + 1, kind, array.data, strides=(1,))
        return self._windows[key]

    def read(self, places: Array, size: int) -> Array:
        return self._window(self.data, size)[places].view(np.uint8).reshape(-1, size)

    def write(self, places: Array, rows: Array) -> None:
        window = self._window(self.data, rows.shape[1])
        window[places] = rows.view(window.dtype)[:, 0]
        if self.initialised is not None:
            window = self._window(self.initialised, rows.shape[1])
            window[places] = np.ones(rows.shape[1], bool).view(window.dtype)

    def first_uninitialised(self, places: Array, size: int) -> tuple[int, int] | None:
        """The first access that reads an uninitialised byte, and that byte's offset within it."""
        if self.initialised is None:
            return None
        known = self._window(self.initialised, size)[places].view(bool)
        return None if known.all() else divmod(int(known.argmin()), size)

    def words(self, places: Array) -> Array:
        """Keys for these byte offsets that are unique across all storages."""
        return places + self._name


@dataclass(frozen=True)
class Gaps:
    """The gaps between a strided tensor's elements, which are out of bounds."""

    run: int  # adjacent bytes
    axes: tuple[tuple[int, int], ...]  # the sizes and byte strides that repeat a run, outermost first

    @classmethod
    def of(cls, region: Region) -> Gaps | None:
        """The gaps of `region`, or None if it has none, or if its axes overlap or interleave."""
        run = reach = itemsize = region.dtype.itemsize
        axes: list[tuple[int, int]] = []
        for stride, size in sorted(zip(map(abs, region.strides), region.shape, strict=True)):
            if stride == 0 or size < 2:
                continue
            if stride * itemsize < reach:
                return None
            if stride * itemsize == run:
                run *= size
            else:
                axes.insert(0, (size, stride * itemsize))
            reach += (size - 1) * stride * itemsize
        return cls(run, tuple(axes)) if axes else None

    def touched_by(self, offsets: Array, size: int) -> Array:
        outside = np.zeros(len(offsets), bool)
        for count, stride in self.axes:
            index, offsets = np.divmod(offsets, stride)
            outside |= index >= count
        return outside | (offsets + size > self.run)


@dataclass(eq=False)
class Allocation:
    """A tensor, a workspace, or a shared or private array. Pointers count bytes from its lowest."""

    name: str
    space: str
    size: int
    storage: Storage
    start: int
    # What alignment is judged by.
    address: int = 0
    # For each thread of the batch, what its own copy of a shared or private array adds to `start`.
    copies: Array | None = None
    gaps: Gaps | None = None


def array_name(op: Op) -> str:
    line = authors_line(op)
    kind = (
        "the compiler's own shared memory" if "transient" in op.attrs else f"the {op.result.type.space} array"
    )
    return f"{kind} of {line.brief}" if line else kind


def global_allocations(
    regions: Sequence[Region], initialised: MutableMapping[Region, Array]
) -> dict[Region, Allocation]:
    """An allocation for each region; overlapping ones share storage. `initialised` outlives the launch."""
    runs: list[list[Region]] = []
    end = 0
    for region in sorted(regions, key=lambda region: region.address):
        if region.address >= end:
            runs.append([])
        runs[-1].append(region)
        end = max(end, region.address + region.size)
    allocations = {}
    for run in runs:
        first = run[0]
        size = max(region.address + region.size for region in run) - first.address
        data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(first.address)), np.uint8)
        if first.is_uninitialised and first not in initialised:
            initialised[first] = np.zeros(size, bool)
        storage = Storage(data, initialised.get(first))
        for region in run:
            start = region.address - first.address
            allocations[region] = Allocation(
                region.name, "global", region.size, storage, start, region.address, gaps=Gaps.of(region)
            )
    return allocations


def region_of(address: int, regions: Sequence[Region]) -> Region:
    """The region that a kernel's pointer argument points into. An empty view may start outside it."""

    def misfit(region: Region) -> tuple[int, bool, int]:
        distance = max(0, region.address - address, address - (region.address + max(region.size, 1) - 1))
        return distance, address != region.first_element, -region.size

    return min(regions, key=misfit)
