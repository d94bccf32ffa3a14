"""The methods that show a layout, shared by plain and swizzled layouts."""

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.grid import OffsetMap, make_grid
from terrazzo.layout.svg import MAX_SVG_CELLS, render_svg
from terrazzo.layout.table import MAX_TABLE_CELLS, render_table

# Lower than for `svg()`: a notebook draws without being asked, and saves what it drew.
MAX_NOTEBOOK_CELLS = 4096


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
