"""The simulator runs an atom by its own layouts, so only an outside statement of them can show a fault."""

import pytest

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

# CUTLASS's, by k: from (lane, value) to m + 16k in a, and n + 8k in b. That of c gives m + 16n.
OPERANDS = {
    16: (
        tz.Layout(((4, 8), (2, 2, 2)), ((32, 1), (16, 8, 128))),
        tz.Layout(((4, 8), (2, 2)), ((16, 1), (8, 64))),
    ),
    32: (
        tz.Layout(((4, 8), (4, 2, 2)), ((64, 1), (16, 8, 256))),
        tz.Layout(((4, 8), (4, 2)), ((32, 1), (8, 128))),
    ),
}
RESULT = tz.Layout(((4, 8), (2, 2)), ((32, 1), (16, 8)))


def places(layout, width):
    return [divmod(layout(index), width) for index in range(layout.size)]


@pytest.mark.parametrize(
    "atom", [each for each in CHIPS["sm_90"].atoms if isinstance(each, tz.MatrixAtom)], ids=str
)
def test_fragments_are_those_of_cutlass(atom):
    (a, b, c), depth = atom.layouts, atom.shape[2]
    assert places(a, depth) == [(m, k) for k, m in places(OPERANDS[depth][0], 16)]
    assert places(b, 8) == places(OPERANDS[depth][1], 8)
    assert places(c, 8) == [(m, n) for n, m in places(RESULT, 16)]


def test_ldmatrix_is_that_of_cutlass():
    """From (value, lane) to the element, in the lanes' rows laid end to end."""
    expected = [
        tz.Layout(((2, 4), 32), ((1, 64), 2)),
        tz.Layout(((4, 4), 32), ((1, 128), 4)),
        tz.Layout(((2, 4), (4, 8)), ((8, 64), (16, 1))),
    ]
    for load, layout in zip(CHIPS["sm_90"].matrix_loads, expected, strict=True):
        assert load.sources() == [layout(index) for index in range(layout.size)]
