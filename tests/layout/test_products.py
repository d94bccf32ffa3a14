import itertools

import pytest
from hypothesis import given
from layout.support import attempt, layouts, offsets, quick, tileable_layouts

from terrazzo.layout import (
    Layout,
    LayoutError,
    blocked_product,
    column_major,
    complement,
    logical_product,
    raked_product,
    row_major,
)


def assert_repeats(result, block, pattern):
    places = offsets(complement(block, block.size * pattern.cosize))
    assert result[0] == block
    assert offsets(result[1]) == [places[index] for index in offsets(pattern)]


@quick
@given(tileable_layouts(), layouts(strides=(0, 1, 2, 3, 4, 6)))
def test_refused_or_right(block, pattern):
    if (result := attempt(logical_product, block, pattern)) is not None:
        assert_repeats(result, block, pattern)


@quick
@given(*[tileable_layouts(extents=(1, 2, 4), gaps=(1, 2), max_leaves=2)] * 2)
def test_powers_of_two_always_multiply_without_overlap(block, pattern):
    logical = logical_product(block, pattern)
    assert_repeats(logical, block, pattern)
    assert len(set(offsets(logical))) == block.size * pattern.size
    for regrouped in (blocked_product(block, pattern), raked_product(block, pattern)):
        assert regrouped.rank == max(block.rank, pattern.rank)
        assert sorted(offsets(regrouped)) == sorted(offsets(logical))


def test_blocked_keeps_copies_together_and_raked_interleaves_them():
    block, pattern = row_major(2, 5), column_major(3, 4)
    blocked, raked = blocked_product(block, pattern), raked_product(block, pattern)
    for y, x, down, across in itertools.product(range(2), range(5), range(3), range(4)):
        expected = block(y, x) + 10 * pattern(down, across)
        assert blocked(y + 2 * down, x + 5 * across) == expected
        assert raked(down + 3 * y, across + 4 * x) == expected


def test_by_integer_and_by_mode():
    assert str(logical_product(Layout((2, 2), (4, 1)), 6)) == "((2,2),(2,3)):((4,1),(2,8))"
    assert str(logical_product(Layout((2, 5), (1, 1)), (3, 4))) == "((2,3),(5,4)):((1,2),(1,5))"


def test_refusals_name_the_cause():
    with pytest.raises(LayoutError, match="overlap"):
        blocked_product(Layout((2, 2), (1, 1)), Layout(2))
    with pytest.raises(LayoutError, match="does not divide"):
        logical_product(Layout(4, 2), 3)
