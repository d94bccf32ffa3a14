import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.support import attempt, layouts, offsets, quick, small_layouts

from terrazzo.layout import Layout, LayoutError, column_major, recast, row_major


def bits(layout, width):
    return sorted(offset * width + bit for offset in offsets(layout) for bit in range(width))


@quick
@given(layouts(), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4, 6]))
def test_refused_or_covers_the_same_bits(layout, old, new):
    if (result := attempt(recast, layout, old, new)) is not None:
        assert bits(result, new) == bits(layout, old)
        assert (result.rank, result.depth) == (layout.rank, layout.depth)


@pytest.mark.parametrize(("old", "new"), [(1, 2), (1, 4), (2, 1), (2, 3), (3, 2)])
def test_every_small_layout_is_refused_or_covers_the_same_bits(old, new):
    for layout in small_layouts((0, 1, 2, 3, 4), (-2, 0, 1, 2, 3, 4)):
        if (result := attempt(recast, layout, old, new)) is not None:
            assert bits(result, new) == bits(layout, old)


def test_matrices_recast_along_their_contiguous_mode_and_back():
    for outer, words, width in itertools.product((2, 3), (1, 2, 5), (4, 8, 16)):
        inner = words * 32 // width
        for narrow, wide in [
            (row_major(outer, inner), row_major(outer, words)),
            (column_major(inner, outer), column_major(words, outer)),
        ]:
            assert recast(narrow, width, 32) == wide
            assert recast(wide, 32, width) == narrow


def test_widths_that_do_not_divide_each_other():
    assert recast(row_major(2, 8), 6, 8) == row_major(2, 6)


def test_a_wide_element_may_span_leaves():
    assert recast(Layout((2, 4, 3), (1, 2, 16)), 8, 32) == Layout((1, 2, 3), (1, 1, 4))


@pytest.mark.parametrize(
    ("layout", "old", "new", "cause"),
    [
        (Layout(6), 8, 32, "groups of 4"),
        (Layout((4, 2), (1, 6)), 8, 32, "does not divide the stride"),
        (Layout(4, 2), 8, 16, "not adjacent"),
        (Layout(4, 2), 16, 8, "stride 1"),
        (Layout(4), 0, 8, "positive"),
    ],
)
def test_refusals_name_the_cause(layout, old, new, cause):
    with pytest.raises(LayoutError, match=cause):
        recast(layout, old, new)
