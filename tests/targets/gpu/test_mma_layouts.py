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
    64: (
        tz.Layout(((4, 8), (8, 2, 2)), ((128, 1), (16, 8, 512))),
        tz.Layout(((4, 8), (8, 2)), ((64, 1), (8, 256))),
    ),
}
# From a lane to the row of a, and the column of b, whose scales it gives: SM120's SFALayout and SFBLayout.
SCALED_LINES = tz.Layout((2, 2, 8), (8, 0, 1)), tz.Layout((4, 8), (0, 1))
ATOMS = [each for each in CHIPS["sm_120"].atoms if isinstance(each, tz.MatrixAtom)]
RESULT = tz.Layout(((4, 8), (2, 2)), ((32, 1), (16, 8)))


def places(layout, width):
    return [divmod(layout(index), width) for index in range(layout.size)]


@pytest.mark.parametrize("atom", ATOMS, ids=str)
def test_fragments_are_those_of_cutlass(atom):
    (a, b, c), depth = atom.layouts, atom.shape[2]
    assert places(a, depth) == [(m, k) for k, m in places(OPERANDS[depth][0], 16)]
    assert places(b, 8) == places(OPERANDS[depth][1], 8)
    assert places(c, 8) == [(m, n) for n, m in places(RESULT, 16)]


@pytest.mark.parametrize("atom", [each for each in ATOMS if each.is_scaled], ids=str)
def test_scales_are_those_of_cutlass(atom):
    blocks = atom.shape[2] // atom.scale_block
    for layout, lines in zip((atom.scale_layout, atom.b_scale_layout), SCALED_LINES, strict=True):
        assert places(layout, blocks) == [(lines(lane), byte) for byte in range(blocks) for lane in range(32)]


def test_ldmatrix_is_that_of_cutlass():
    """From (value, lane) to the element, in the lanes' rows laid end to end."""
    expected = [
        tz.Layout(((2, 4), 32), ((1, 64), 2)),
        tz.Layout(((4, 4), 32), ((1, 128), 4)),
        tz.Layout(((2, 4), (4, 8)), ((8, 64), (16, 1))),
    ]
    for load, layout in zip(CHIPS["sm_90"].matrix_loads, expected, strict=True):
        assert load.sources() == [layout(index) for index in range(layout.size)]
