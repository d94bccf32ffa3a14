import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.support import attempt, layouts, offsets, quick, small_layouts, tileable_layouts

from terrazzo.layout import (
    Layout,
    LayoutError,
    complement,
    logical_divide,
    row_major,
    tiled_divide,
    zipped_divide,
)


def assert_divides(result, layout, tile):
    starts = offsets(complement(tile, layout.size))
    assert (result.rank, result[0].size) == (2, tile.size)
    assert offsets(result) == [layout(start + index) for start in starts for index in offsets(tile)]


@pytest.mark.parametrize("shape", [(4, 3, 2), (6, 2, 1), (2, 2, 3), (1, 1, 7), (3, 1, 0)])
def test_every_small_tile_is_refused_or_right(shape):
    layout = Layout(shape, (1000, 1, 50))
    results = {tile: attempt(logical_divide, layout, tile) for tile in small_layouts((1, 2, 3), range(7))}
    accepted = {tile: result for tile, result in results.items() if result is not None}
    assert 0 < len(accepted) < len(results)
    for tile, result in accepted.items():
        assert_divides(result, layout, tile)


@quick
@given(layouts(extents=(1, 2, 4, 8)), tileable_layouts(extents=(1, 2, 4), gaps=(1, 2)))
def test_powers_of_two_always_divide(layout, tile):
    assert_divides(logical_divide(layout, tile), layout, tile)


@quick
@given(*[st.integers(1, 7)] * 4)
def test_the_three_groupings_address_the_same_tiles(rows, columns, height, width):
    matrix = row_major(rows, columns, 2)
    logical, zipped, tiled = (
        divide(matrix, (height, width)) for divide in (logical_divide, zipped_divide, tiled_divide)
    )
    assert zipped.shape == ((height, width), (-(-rows // height), -(-columns // width), 2))
    for row, column in itertools.product(range(rows), range(columns)):
        (down, y), (across, x) = divmod(row, height), divmod(column, width)
        expected = matrix(row, column, 1)
        assert logical((y, down), (x, across), 1) == expected
        assert zipped((y, x), (down, across, 1)) == expected
        assert tiled((y, x), down, across, 1) == expected


def test_known_results():
    assert str(logical_divide(Layout((4, 2, 3), (2, 1, 8)), Layout(4, 2))) == "((2,2),(2,3)):((4,1),(2,8))"
    divided = logical_divide(Layout((9, (4, 8)), (59, (13, 1))), (Layout(3, 3), Layout((2, 4), (1, 8))))
    assert str(divided) == "((3,3),((2,4),(2,2))):((177,59),((13,2),(26,1)))"


def test_a_nested_tiler():
    assert zipped_divide(Layout(((4, 6), 8)), ((2, 3), 4)).shape == (((2, 3), 4), ((2, 2), 2))


def test_an_empty_matrix_has_no_tiles():
    assert zipped_divide(row_major(0, 8), (4, 4)).shape == ((4, 4), (0, 2))


@pytest.mark.parametrize(
    ("tiler", "cause"), [(4, "only the last leaf"), (0, "empty"), (Layout((2, 2), (1, 1)), "overlap")]
)
def test_refusals_name_the_cause(tiler, cause):
    with pytest.raises(LayoutError, match=cause):
        logical_divide(row_major(6, 2), tiler)


def test_a_tiler_that_is_nested_too_deep():
    tiler = 2
    for _ in range(5000):
        tiler = (tiler,)
    with pytest.raises(LayoutError, match="deep"):
        zipped_divide(Layout(8), tiler)
