import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.support import Symbol, layouts, offsets, quick

from terrazzo.layout import LayoutError, Swizzle, SwizzledLayout, composition, row_major, zipped_divide

SWIZZLES = [
    Swizzle(bits, base, shift)
    for bits in range(3)
    for base in range(3)
    for shift in range(-3, 4)
    if abs(shift) >= bits
]


def test_swizzles_match_the_bit_by_bit_definition_and_undo_themselves():
    for swizzle in SWIZZLES:
        for offset in range(256):
            expected = offset
            for low in range(swizzle.base, swizzle.base + swizzle.bits):
                high = low + abs(swizzle.shift)
                source, destination = (high, low) if swizzle.shift > 0 else (low, high)
                expected ^= (offset >> source & 1) << destination
            assert swizzle(offset) == expected
            assert swizzle(expected) == offset


@quick
@given(st.sampled_from(SWIZZLES), layouts())
def test_a_swizzled_layout_stays_under_its_cosize(swizzle, layout):
    swizzled = composition(swizzle, layout)
    assert swizzled == SwizzledLayout(swizzle, layout)
    values = [swizzled(index) for index in range(swizzled.size)]
    assert values == list(map(swizzle, offsets(layout)))
    assert max(values) < swizzled.cosize


def test_a_column_spreads_over_all_banks_without_padding():
    tile = composition(Swizzle(3, 3, 3), row_major(8, 64))
    assert {tile(row, 0) % 64 // 8 for row in range(8)} == set(range(8))
    assert tile.cosize == tile.size == 512


def test_composing_and_dividing_keep_the_swizzle():
    tile = composition(Swizzle(2, 0, 3), row_major(8, 8))
    assert zipped_divide(tile, (2, 4))((1, 2), (3, 1)) == tile(7, 6)
    assert composition(tile, (4, 4))(3, 2) == tile(3, 2)


def test_run_time_sizes_and_offsets():
    swizzle = Swizzle(2, 1, 2)
    hidden, known = (composition(swizzle, row_major(rows, 5)) for rows in (Symbol(7), 7))
    assert hidden(Symbol(6), Symbol(3)).value == known(6, 3)
    assert hidden.cosize.value == known.cosize


@pytest.mark.parametrize(
    ("fields", "cause"), [((3, 0, 2), "overlap"), ((-1, 0, 2), "negative"), ((1, 10**12, 1), "at most 63")]
)
def test_malformed_swizzles_are_refused(fields, cause):
    with pytest.raises(LayoutError, match=cause):
        Swizzle(*fields)


def test_the_fields_must_be_static():
    with pytest.raises(TypeError, match="static"):
        Swizzle(Symbol(1), 0, 1)
