import pytest
from hypothesis import given
from layout.support import attempt, layouts, offsets, quick, small_layouts, tileable_layouts

from terrazzo.layout import Layout, LayoutError, composition, row_major


def assert_composes(result, outer, inner):
    assert offsets(result) == [outer(index) for index in offsets(inner)]
    if inner.depth:
        assert [mode.size for mode in result] == [mode.size for mode in inner]


@quick
@given(layouts(extents=(1, 2, 3, 4, 6, 0)), layouts(extents=(1, 2, 3, 4, 0)))
def test_refused_or_right(outer, inner):
    if (result := attempt(composition, outer, inner)) is not None:
        assert_composes(result, outer, inner)


@pytest.mark.parametrize("shape", [(4, 3, 2), (6, 2, 1), (2, 2, 3), (5, 4, 2)])
def test_every_small_inner_layout_is_refused_or_right(shape):
    outer = Layout(shape, (1000, 1, 50))
    results = {inner: attempt(composition, outer, inner) for inner in small_layouts((2, 3, 4), range(9))}
    accepted = {inner: result for inner, result in results.items() if result is not None}
    assert 0 < len(accepted) < len(results)
    for inner, result in accepted.items():
        assert_composes(result, outer, inner)


@quick
@given(layouts(extents=(1, 2, 4, 8)), tileable_layouts(extents=(1, 2, 4), gaps=(1, 2, 4)))
def test_powers_of_two_always_compose(outer, inner):
    assert_composes(composition(outer, inner), outer, inner)


def test_known_results():
    assert str(composition(Layout((6, 2), (8, 2)), Layout((4, 3), (3, 1)))) == "((2,2),3):((24,2),8)"
    assert str(composition(Layout((10, 2), (16, 4)), Layout((5, 4), (1, 5)))) == "(5,(2,2)):(16,(80,4))"


def test_a_diagonal():
    assert composition(row_major(5, 7), Layout(5, 6)) == Layout(5, 8)


def test_by_mode_leaves_the_other_modes():
    assert composition(row_major(8, 8, 2), (Layout(4, 2), 3)) == Layout((4, 3, 2), (32, 2, 1))


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        (6, "does not divide"),
        (Layout((3, 3), (1, 1)), "carry"),
        (Layout(2, -1), "negative stride"),
        ((2, 2, 2), "has only 2"),
    ],
)
def test_refusals_name_the_cause(inner, cause):
    with pytest.raises(LayoutError, match=cause):
        composition(row_major(4, 3), inner)


def test_an_empty_outer_layout_composes_only_with_an_empty_one():
    assert composition(Layout((0, 4)), 0).size == 0
    with pytest.raises(LayoutError, match="empty"):
        composition(Layout((0, 4)), 2)


def test_wrong_types_are_refused():
    with pytest.raises(TypeError, match="must be a Layout"):
        composition((4, 3), 2)
    with pytest.raises(TypeError, match="tiler"):
        composition(Layout(4), 2.0)
