"""Prints a grid as text."""

from terrazzo.layout.grid import Grid

MAX_TABLE_CELLS = 65536


def render_table(grid: Grid) -> str:
    header = [str(column) for column in range(grid.columns)]
    body = [["".join(cell.lines) for cell in row] for row in grid.rows]
    width = max((len(text) for row in (header, *body) for text in row), default=0)
    margin = len(str(max(len(body) - 1, 0)))

    def line(label: str, texts: list[str]) -> str:
        return f"{label:>{margin}} |" + "".join(f" {text:>{width}}" for text in texts)

    rule = "-" * (margin + 1) + "+" + "-" * ((width + 1) * grid.columns)
    return "\n".join([grid.title, line("", header), rule, *(line(str(i), row) for i, row in enumerate(body))])
