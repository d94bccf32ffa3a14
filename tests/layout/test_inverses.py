import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.support import attempt, layouts, offsets, quick, small_layouts, tileable_layouts

from terrazzo.layout import Layout, LayoutError, complement, left_inverse, right_inverse

SMALL = small_layouts((1, 2, 3), (-1, 0, 1, 2, 3, 4, 6, 7))


def assert_complements(rest, layout, size):
    starts = offsets(rest)
    covered = sorted(start + offset for start in starts for offset in set(offsets(layout)))
    assert starts == sorted(starts)
    assert covered == list(range(len(covered)))
    assert len(covered) >= size


@quick
@given(tileable_layouts(), st.integers(1, 100))
def test_tileable_layouts_have_a_complement_and_a_left_inverse(layout, size):
    rest = complement(layout, size)
    assert_complements(rest, layout, size)
    span = layout.size * complement(layout).size
    assert layout.size * rest.size < size + span
    assert list(map(left_inverse(layout), offsets(layout))) == list(range(layout.size))


def test_complement_is_refused_or_right():
    for layout in SMALL:
        if (rest := attempt(complement, layout, 20)) is not None:
            assert_complements(rest, layout, 20)


def test_left_inverse_is_refused_or_right():
    for layout in SMALL:
        if (inverse := attempt(left_inverse, layout)) is not None:
            assert [offsets(inverse)[offset] for offset in offsets(layout)] == list(range(layout.size))


@quick
@given(layouts(extents=(1, 2, 3, 4, 0)))
def test_right_inverse_is_always_right(layout):
    inverse = right_inverse(layout)
    assert [offsets(layout)[index] for index in offsets(inverse)] == list(range(inverse.size))


def test_right_inverse_of_an_injective_layout_is_the_longest():
    for layout in SMALL:
        image = set(offsets(layout))
        if len(image) == layout.size and min(image) == 0:
            assert right_inverse(layout).size == next(n for n in itertools.count() if n not in image)


def test_known_results():
    assert complement(Layout((2, 2), (1, 6)), 24) == Layout((3, 2), (2, 12))
    assert complement(Layout(4, 2)) == Layout(2, 1)
    assert complement(Layout(4), 0).size == 0
    assert left_inverse(Layout((3, 4), (5, 1))) == Layout((5, 3), (3, 1))


@pytest.mark.parametrize(
    ("operation", "layout", "cause"),
    [
        (complement, Layout((4, 2), (1, 2)), "overlap"),
        (complement, Layout((4, 2), (1, 6)), "no multiple"),
        (complement, Layout(4, -1), "negative stride"),
        (complement, Layout(0), "empty"),
        (left_inverse, Layout((4, 2), (1, 0)), "overlap"),
        (left_inverse, Layout((2, 2), (2, 5)), "does not divide"),
    ],
)
def test_refusals_name_the_cause(operation, layout, cause):
    with pytest.raises(LayoutError, match=cause):
        operation(layout)
