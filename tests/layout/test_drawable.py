from xml.etree import ElementTree

import pytest
from layout.support import Symbol

from terrazzo.layout import Layout, LayoutError, Swizzle, composition, row_major


def table_cells(table):
    return [line.split("|")[1].split() for line in table.splitlines()[3:]]


def svg_cells(svg):
    """The text that lies inside each cell's rectangle, row by row."""
    root = ElementTree.fromstring(svg)
    rows = {}
    for box in root.findall("{*}rect")[1:]:
        x, y, width, height = (int(box.get(name)) for name in ("x", "y", "width", "height"))
        assert x + width <= int(root.get("width")) and y + height <= int(root.get("height"))
        inside = [
            text.text
            for text in root.findall("{*}text")
            if x < int(text.get("x")) < x + width and y < int(text.get("y")) < y + height
        ]
        rows.setdefault(y, []).append("".join(inside))
    return list(rows.values())


@pytest.mark.parametrize(
    ("layout", "tile", "expected"),
    [
        (Layout(3, -2), None, ["0 -2 -4"]),
        (row_major(2, 2, 2), None, ["0 2 1 3", "4 6 5 7"]),
        (composition(Swizzle(1, 0, 1), row_major(2, 2)), None, ["0 1", "3 2"]),
        (Layout((3, 2), (1, 3)), (2, 3), ["T0V0 T1V0 T2V0", "T0V1 T1V1 T2V1"]),
        (Layout((3, 2), (0, 2)), (2, 2), ["T0V0+2 .", "T0V1+2 ."]),
        (Layout((0, 3)), None, []),
    ],
)
def test_table_and_svg_show_the_same_cells(layout, tile, expected):
    rows = [row.split() for row in expected]
    assert table_cells(layout.table(tile=tile)) == rows
    assert svg_cells(layout.svg(tile=tile)) == rows


def test_notebooks_draw_only_what_is_small_and_static():
    assert row_major(64, 64)._repr_svg_() == row_major(64, 64).svg()
    assert row_major(64, 65)._repr_svg_() is None
    assert Layout(Symbol(4))._repr_svg_() is None


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (row_major(256, 257).table, "65536 cells"),
        (row_major(128, 129).svg, "16384 cells"),
        (row_major(10**12, 0).table, "cells"),
        (Layout(Symbol(4)).table, "run-time"),
        (lambda: Layout((10**9, 2), (0, 1)).table(tile=(1, 2)), "pairs"),
        (lambda: row_major(2, 2).svg(tile=(10**9, 10**9)), "cells"),
        (lambda: row_major(2, 4).table(tile=(2, 2)), "outside the 2x2 tile"),
        (lambda: Layout(4).table(tile=(2, 2)), "2 modes"),
    ],
)
def test_refusals_name_the_cause(draw, cause):
    with pytest.raises(LayoutError, match=cause):
        draw()
