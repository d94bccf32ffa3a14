"""Finds the regions that meet a given one, among thousands."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

from terrazzo.host.regions import Region

_Item = TypeVar("_Item")


class RegionIndex(Generic[_Item]):
    """A region lies in a cell of the grid whose step is the next power of two above its size."""

    def __init__(self) -> None:
        self._regions: dict[_Item, Region] = {}
        self._grids: defaultdict[int, dict[int, dict[_Item, None]]] = defaultdict(dict)

    def __iter__(self) -> Iterator[_Item]:
        return iter(self._regions)

    def add(self, item: _Item, region: Region) -> None:
        self._regions[item], level = region, region.size.bit_length()
        self._grids[level].setdefault(region.address >> level, {})[item] = None

    def remove(self, item: _Item) -> None:
        region = self._regions.pop(item)
        level = region.size.bit_length()
        grid, cell = self._grids[level], region.address >> level
        del grid[cell][item]
        if not grid[cell]:
            del grid[cell]

    def meeting(self, region: Region) -> list[_Item]:
        found = []
        for level, grid in self._grids.items():
            # One that starts in the cell before may reach into this one.
            cells = range((region.address >> level) - 1, (region.address + region.size >> level) + 1)
            for cell in cells if len(cells) < len(grid) else [each for each in grid if each in cells]:
                found += [item for item in grid.get(cell, ()) if self._regions[item].meets(region)]
        return found
