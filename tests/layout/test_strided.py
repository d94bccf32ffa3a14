import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from layout.support import layouts, offsets, quick

from terrazzo.layout import Layout, LayoutError, coalesce, column_major, concatenate, row_major

NESTED = Layout((4, (2, 2)), (2, (1, 8)))


@quick
@given(layouts(extents=(1, 2, 3, 4, 0), max_leaves=4))
def test_offsets_size_and_cosize_match_the_definition(layout):
    expected = offsets(layout)
    assert [layout(index) for index in range(layout.size)] == expected
    assert layout.cosize == max(expected, default=-1) + 1


@quick
@given(layouts(extents=(1, 2, 3, 4, 0), max_leaves=4))
def test_coalesce_keeps_the_offsets_and_leaves_nothing_to_merge(layout):
    merged = coalesce(layout)
    assert offsets(merged) == offsets(layout)
    assert merged.depth <= 1
    assert coalesce(merged) == merged
    assert merged.rank == 1 or 1 not in merged.shape


def test_every_form_of_coordinate_agrees():
    assert NESTED(13) == NESTED(1, 3) == NESTED(1, (1, 1)) == NESTED((1, (1, 1))) == 11


def test_an_index_past_the_end_follows_the_last_leaf():
    assert Layout((2, 1), (1, 10))(5) == 21


def test_structure_and_text():
    assert (NESTED.rank, NESTED.depth, NESTED.is_static) == (2, 2, True)
    assert (Layout(8).rank, Layout(8).depth, Layout(8)[0]) == (1, 0, Layout(8, 1))
    assert NESTED[1] == NESTED[-1] == Layout((2, 2), (1, 8))
    assert concatenate(*NESTED) == NESTED
    assert str(NESTED) == "(4,(2,2)):(2,(1,8))"
    assert repr(Layout((4, (2,)))) == "Layout((4, (2,)), (1, (4,)))"
    assert (row_major().size, row_major()()) == (1, 0)


def test_compact_strides():
    assert Layout((2, (3, 4))).stride == column_major(2, (3, 4)).stride == (1, (2, 6))
    assert row_major(2, (3, 4)).stride == (12, (4, 1))


def test_layouts_are_immutable_values():
    assert len({Layout(4), Layout(4, 1), Layout((4,)), Layout(4, 2)}) == 3
    assert pickle.loads(pickle.dumps(NESTED)) == copy.deepcopy(NESTED) == NESTED
    with pytest.raises(AttributeError):
        NESTED.shape = 3


def test_numpy_integers_become_ints():
    layout = Layout((np.int8(100), np.uint64(100)))
    assert layout == Layout((100, 100))
    assert type(layout(np.int8(99), np.int8(99))) is int


@pytest.mark.parametrize("leaf", [True, 2.0, "2", None, [2], {2}, np.True_, np.float32(2), np.ones(2, int)])
def test_other_leaves_are_refused(leaf):
    for use in (lambda: Layout((2, leaf)), lambda: Layout((2, 2), (1, leaf)), lambda: NESTED(0, leaf)):
        with pytest.raises(TypeError, match="must be an integer"):
            use()


def test_malformed_arguments_are_refused():
    with pytest.raises(LayoutError, match="negative size"):
        row_major(2, -1)
    with pytest.raises(LayoutError, match="not nested like"):
        Layout((2, 2), (1, (2, 4)))
    with pytest.raises(LayoutError, match="does not have the modes"):
        NESTED(1, 1, 1)
    with pytest.raises(LayoutError, match="empty shape"):
        Layout((0, 2), (1, 1))(0)
    with pytest.raises(IndexError, match="no mode 2"):
        NESTED[2]


def test_nesting_limits():
    deep = wide = 1
    for _ in range(32):
        deep, wide = (deep,), (wide, wide)
    assert Layout(deep).depth == 32
    with pytest.raises(LayoutError, match="more than 32 deep"):
        Layout((deep,))
    with pytest.raises(LayoutError, match="more than 1024 entries"):
        Layout(wide)


def test_the_layer_imports_without_numpy():
    # A bare parent package keeps the other layers, which do use NumPy, out of the check.
    script = (
        "import importlib.util, sys\n"
        "sys.modules['terrazzo'] = importlib.util.module_from_spec(importlib.util.find_spec('terrazzo'))\n"
        "import terrazzo.layout\n"
        "print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
