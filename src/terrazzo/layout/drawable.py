"""Shows a layout as a table of text or as an SVG picture."""

from typing import NamedTuple, Protocol

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, Nested, as_static, flatten, product

MAX_THREAD_VALUES = 65536
MAX_TABLE_CELLS = 65536
MAX_SVG_CELLS = 16384
# Lower than for `svg()`: a notebook draws without being asked, and saves what it drew.
MAX_NOTEBOOK_CELLS = 4096

_FONT_SIZE = 12
_CHARACTER_WIDTH = 8
_LINE_HEIGHT = 14
_PADDING = 6
# Light enough for black text. There are eight, so that offsets that share a colour share their low bits.
_COLOURS = ("#f4b6ad", "#b5d8f0", "#f8dc9c", "#c9bdea", "#bfe2b0", "#f3c1de", "#a9e0d8", "#ddd0bd")
_BLANK = "#ffffff"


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


class Drawable:
    def table(self: OffsetMap, *, tile: tuple[int, int] | None = None) -> str:
        """The offsets as text, with mode 0 down the rows and the other modes across.

        With `tile=(rows, columns)`, `layout(thread, value)` is read as an offset in that row-major tile,
        and each cell names the thread and value that hold it.
        """
        return render_table(make_grid(self, tile, MAX_TABLE_CELLS))

    def svg(self: OffsetMap, *, tile: tuple[int, int] | None = None) -> str:
        """What `table` shows, as an SVG document coloured by offset or by thread."""
        return render_svg(make_grid(self, tile, MAX_SVG_CELLS))

    def _repr_svg_(self: OffsetMap) -> str | None:
        try:
            return render_svg(make_grid(self, None, MAX_NOTEBOOK_CELLS))
        except LayoutError:
            return None


def render_table(grid: Grid) -> str:
    header = [str(column) for column in range(grid.columns)]
    body = [["".join(cell.lines) for cell in row] for row in grid.rows]
    width = max((len(text) for row in (header, *body) for text in row), default=0)
    margin = len(str(max(len(body) - 1, 0)))

    def line(label: str, texts: list[str]) -> str:
        return f"{label:>{margin}} |" + "".join(f" {text:>{width}}" for text in texts)

    rule = "-" * (margin + 1) + "+" + "-" * ((width + 1) * grid.columns)
    return "\n".join([grid.title, line("", header), rule, *(line(str(i), row) for i, row in enumerate(body))])


def render_svg(grid: Grid) -> str:
    cells = [cell for row in grid.rows for cell in row]
    longest = max(len(str(grid.columns)), 2, *(len(line) for cell in cells for line in cell.lines))
    cell_width = longest * _CHARACTER_WIDTH + 2 * _PADDING
    cell_height = max((len(cell.lines) for cell in cells), default=1) * _LINE_HEIGHT + 2 * _PADDING
    left = len(str(len(grid.rows))) * _CHARACTER_WIDTH + 2 * _PADDING
    top = 2 * (_LINE_HEIGHT + _PADDING) + _PADDING
    title_width = len(grid.title) * _CHARACTER_WIDTH
    width = max(left + grid.columns * cell_width, _PADDING + title_width) + _PADDING
    height = top + len(grid.rows) * cell_height + _PADDING

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="{_FONT_SIZE}" '
        'text-anchor="middle">',
        # An opaque background keeps the labels readable in a dark notebook.
        f'<rect width="{width}" height="{height}" fill="{_BLANK}"/>',
        f'<text x="{_PADDING}" y="{_PADDING + _FONT_SIZE}" text-anchor="start">{grid.title}</text>',
    ]
    for column in range(grid.columns):
        x = left + column * cell_width + cell_width // 2
        parts.append(_text(x, top - _LINE_HEIGHT // 2 - 2, (str(column),)))
    for row, row_cells in enumerate(grid.rows):
        y = top + row * cell_height
        parts.append(_text(left // 2, y + cell_height // 2, (str(row),)))
        for column, cell in enumerate(row_cells):
            x = left + column * cell_width
            fill = _BLANK if cell.group is None else _COLOURS[cell.group % len(_COLOURS)]
            parts.append(
                f'<rect x="{x}" y="{y}" width="{cell_width}" height="{cell_height}" '
                f'fill="{fill}" stroke="#555"/>'
            )
            parts.append(_text(x + cell_width // 2, y + cell_height // 2, cell.lines))
    return "\n".join([*parts, "</svg>"])


def _text(x: int, y: int, lines: tuple[str, ...]) -> str:
    """SVG text centred on (x, y). Baselines are explicit, since not every viewer can centre vertically."""
    baseline = y - (len(lines) - 1) * _LINE_HEIGHT // 2 + _FONT_SIZE // 3
    return "".join(
        f'<text x="{x}" y="{baseline + index * _LINE_HEIGHT}">{line}</text>'
        for index, line in enumerate(lines)
    )
