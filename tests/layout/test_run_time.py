"""Each operation on run-time leaves, against the same operation on their values."""

import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.support import Symbol, attempt, hide, layouts, offsets, quick, small_layouts, substitute

from terrazzo.layout import (
    Layout,
    LayoutError,
    blocked_product,
    coalesce,
    column_major,
    complement,
    composition,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    recast,
    right_inverse,
    row_major,
    tiled_divide,
    zipped_divide,
)

DECIDABLE = {
    "coalesce": lambda m, n: coalesce(column_major(m, 1, n)),
    "compose a strided vector": lambda m, n: composition(Layout(m, n), row_major(2, n)),
    "compose by mode": lambda m, n: composition(row_major(m, n), (2, Layout(3, 2))),
    "compose within static modes": lambda m, n: composition(row_major(4, n), Layout((2, m), (1, 4))),
    "transpose": lambda m, n: composition(row_major(m, n), Layout((n, m), (m, 1))),
    "complement up to a size": lambda m, n: complement(Layout(2, 2), n),
    "complement of a matrix": lambda m, n: complement(row_major(m, n), 100),
    "left inverse": lambda m, n: left_inverse(row_major(m, n)),
    "right inverse": lambda m, n: right_inverse(row_major(m, n)),
    "left inverse in three modes": lambda m, n: left_inverse(row_major(m, n, 4)),
    "right inverse in three modes": lambda m, n: right_inverse(row_major(3, m, n)),
    "complement in three modes": lambda m, n: complement(Layout((m, 2, n)), 100),
    "divide three modes as one": lambda m, n: logical_divide(column_major(m, n, m), 4),
    "divide": lambda m, n: logical_divide(column_major(m, n), 4),
    "divide across modes": lambda m, n: logical_divide(row_major(4, n, m), 2),
    "divide by a run-time tile": lambda m, n: logical_divide(Layout(m, 3), n),
    "divide into columns": lambda m, n: logical_divide(row_major(m, n), m),
    "zipped divide": lambda m, n: zipped_divide(row_major(m, n), (4, Layout(2, 2))),
    "tiled divide": lambda m, n: tiled_divide(row_major(m, n), (2, 4)),
    "product": lambda m, n: logical_product(row_major(m, n), 3),
    "blocked product": lambda m, n: blocked_product(row_major(2, 2), row_major(m, n)),
    "raked product": lambda m, n: raked_product(row_major(m, n), row_major(2, 3)),
    "narrow": lambda m, n: recast(Layout((m, n), (16, 1)), 32, 8),
    "widen": lambda m, n: recast(row_major(m, 8), 8, 32),
}

UNDECIDABLE = {
    "compose": lambda m, n: composition(row_major(m, n), 4),
    "compose with a run-time size": lambda m, n: composition(row_major(4, 4), n),
    "complement": lambda m, n: complement(Layout(4, n), 64),
    "left inverse": lambda m, n: left_inverse(Layout((m, 4), (1, 8))),
    "right inverse": lambda m, n: right_inverse(Layout((m, 4), (n, 1))),
    "divide": lambda m, n: logical_divide(row_major(m, n), 4),
    "widen": lambda m, n: recast(row_major(m, n), 8, 32),
    "widen a stride": lambda m, n: recast(Layout((m, 4), (n, 1)), 8, 32),
}


@pytest.mark.parametrize("operation", DECIDABLE.values(), ids=DECIDABLE)
def test_operations_that_need_no_value(operation):
    for m, n in [(1, 1), (1, 6), (5, 1), (4, 8), (7, 5)]:
        assert offsets(substitute(operation(Symbol(m), Symbol(n)))) == offsets(operation(m, n))


@pytest.mark.parametrize("operation", UNDECIDABLE.values(), ids=UNDECIDABLE)
def test_operations_that_need_the_value_are_refused(operation):
    with pytest.raises(LayoutError, match="run-time value"):
        operation(Symbol(8), Symbol(4))


@pytest.mark.parametrize("hidden", [{2}, {4}, {2, 4}])
def test_hiding_leaves_never_changes_a_result(hidden):
    others = [Layout(2), Layout(4), Layout(2, 2), Layout(3, 4), Layout((2, 2), (2, 1))]
    for layout in small_layouts((1, 2, 4), (0, 1, 2, 4)):
        cases = [(operation, layout) for operation in (coalesce, complement, left_inverse, right_inverse)]
        for operation in (composition, logical_divide, logical_product):
            cases += [(operation, layout, other) for other in others]
        for operation, *operands in cases:
            symbols = {}
            result = attempt(operation, *(hide(operand, hidden, symbols) for operand in operands))
            if result is not None:
                assert offsets(substitute(result)) == offsets(operation(*operands))


@quick
@given(layouts(extents=(1, 2, 3, 0)), st.sets(st.sampled_from([0, 1, 2, 3, -4]), min_size=1))
def test_offsets_size_and_cosize(layout, hidden):
    symbolic = hide(layout, hidden, {})
    assert [substitute(symbolic(Symbol(index))) for index in range(layout.size)] == offsets(layout)
    assert substitute((symbolic.size, symbolic.cosize)) == (layout.size, layout.cosize)


def test_offsets_take_few_operations():
    i, j, n = Symbol(1, "i"), Symbol(2, "j"), Symbol(8, "n")
    assert row_major(n, n)(i, j).text == "((i * n) + j)"
    assert row_major(n, n)(0, j) is j
    assert Layout((4, 1, n), (8, 3, 1))(i).text == "(((i % 4) * 8) + (i // 4))"
    assert Layout((2, 4, 4), (0, 0, 1))(i).text == "(i // 8)"


def test_run_time_leaves_are_equal_only_to_themselves():
    n = Symbol(4)
    assert row_major(n, n) == row_major(n, n)
    assert len({Layout(n), Layout(n), Layout(Symbol(4)), Layout(4)}) == 3
    assert not Layout(n).is_static
    assert (str(row_major(2, n)), repr(Layout(n))) == ("(2,?):(?,1)", "Layout(?, 1)")


def test_strides_with_other_factors_are_not_merged():
    m, n = Symbol(3), Symbol(3)
    stride = column_major(m, 4, 1).stride[2]
    assert coalesce(Layout((m, 2), (4, stride))).rank == 1
    assert coalesce(Layout((n, 2), (4, stride))).rank == 2
    assert coalesce(Layout((m, 2), (2, stride))).rank == 2


def test_remembering_factors_keeps_no_value_alive():
    n = Symbol(3)
    # As in a trace, where each value leads to all the others.
    n.trace = row_major(2, n, 4)
    reference = weakref.ref(n)
    del n
    gc.collect()
    assert reference() is None
