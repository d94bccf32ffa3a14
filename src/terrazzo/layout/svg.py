"""Draws a grid as SVG."""

from terrazzo.layout.grid import Grid

MAX_SVG_CELLS = 16384

_FONT_SIZE = 12
_CHARACTER_WIDTH = 8
_LINE_HEIGHT = 14
_PADDING = 6
# Light enough for black text. There are eight, so that offsets that share a colour share their low bits.
_COLOURS = ("#f4b6ad", "#b5d8f0", "#f8dc9c", "#c9bdea", "#bfe2b0", "#f3c1de", "#a9e0d8", "#ddd0bd")
_BLANK = "#ffffff"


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
    """Lines centred on (x, y). Baselines are placed here, since not every viewer can centre text upright."""
    baseline = y - (len(lines) - 1) * _LINE_HEIGHT // 2 + _FONT_SIZE // 3
    return "".join(
        f'<text x="{x}" y="{baseline + index * _LINE_HEIGHT}">{line}</text>'
        for index, line in enumerate(lines)
    )
