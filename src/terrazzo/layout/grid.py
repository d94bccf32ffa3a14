"""What a picture of a layout shows, whether it is then printed or drawn."""

from typing import NamedTuple, Protocol

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, as_static, product
from terrazzo.layout.nested import Nested, flatten

MAX_THREAD_VALUES = 65536


class OffsetMap(Protocol):
    @property
    def shape(self) -> Nested: ...

    @property
    def is_static(self) -> bool: ...

    def __call__(self, *coords: Nested) -> Integer: ...


class Cell(NamedTuple):
    lines: tuple[str, ...]
    # Cells of one group share a colour. None is a cell that nothing maps to.
    group: int | None


class Grid(NamedTuple):
    title: str
    columns: int
    rows: list[list[Cell]]


def make_grid(layout: OffsetMap, tile: tuple[int, int] | None, max_cells: int) -> Grid:
    """The offsets of `layout`, or with `tile`, the thread and value that hold each element of the tile."""
    if not layout.is_static:
        raise LayoutError(f"cannot show {layout}: it has run-time sizes or strides")
    modes = layout.shape if isinstance(layout.shape, tuple) else (layout.shape,)
    sizes = [product(flatten(mode)) for mode in modes]
    if tile is None:
        return _offset_grid(layout, sizes, max_cells)
    return _thread_value_grid(layout, sizes, tile, max_cells)


def _offset_grid(layout: OffsetMap, sizes: list[int], max_cells: int) -> Grid:
    rows, columns = (sizes[0], product(sizes[1:])) if len(sizes) > 1 else (1, product(sizes))
    _check_cells(layout, rows, columns, max_cells)
    offsets = [[layout(row + rows * column) for column in range(columns)] for row in range(rows)]
    return Grid(str(layout), columns, [[Cell((str(offset),), offset) for offset in row] for row in offsets])


def _thread_value_grid(layout: OffsetMap, sizes: list[int], tile: tuple[int, int], max_cells: int) -> Grid:
    if not isinstance(tile, tuple) or len(tile) != 2:
        raise TypeError(f"tile must be a pair (rows, columns), not {tile!r}")
    rows, columns = (as_static(size, "each size of tile") for size in tile)
    if rows < 0 or columns < 0:
        raise LayoutError(f"tile {tile} has a negative size")
    if len(sizes) != 2:
        raise LayoutError(f"a (thread, value) layout has 2 modes, but {layout} has {len(sizes)}")
    _check_cells(layout, rows, columns, max_cells)
    threads, values = sizes
    if threads * values > MAX_THREAD_VALUES:
        raise LayoutError(f"cannot show {layout}: it has more than {MAX_THREAD_VALUES} (thread, value) pairs")

    holders: list[list[tuple[int, int]]] = [[] for _ in range(rows * columns)]
    for pair in range(threads * values):
        thread, value = divmod(pair, values)
        offset = layout(thread, value)
        if not 0 <= offset < len(holders):
            raise LayoutError(
                f"{layout} puts value {value} of thread {thread} at offset {offset}, "
                f"outside the {rows}x{columns} tile"
            )
        holders[offset].append((thread, value))
    cells = [_holder_cell(pairs) for pairs in holders]
    title = f"{layout} on a {rows}x{columns} tile"
    return Grid(title, columns, [cells[row * columns : (row + 1) * columns] for row in range(rows)])


def _holder_cell(pairs: list[tuple[int, int]]) -> Cell:
    if not pairs:
        return Cell((".",), None)
    thread, value = pairs[0]
    others = f"+{len(pairs) - 1}" if len(pairs) > 1 else ""
    return Cell((f"T{thread}", f"V{value}{others}"), thread)


def _check_cells(layout: OffsetMap, rows: int, columns: int, max_cells: int) -> None:
    # An empty grid still has a label for each row or column.
    if max(rows, 1) * max(columns, 1) > max_cells:
        raise LayoutError(f"cannot show {layout}: {rows}x{columns} is more than {max_cells} cells")
