"""`tz.ops.rope`."""

from typing import Any

from terrazzo.ops.inputs import INDICES, Input, flag
from terrazzo.ops.rowwise.rotary.program import rope_program


def rope(x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: bool = False) -> Any:
    """Rotates the first R features of each head of x, [..., H, D], into a new tensor, and copies the rest.

    `cos` and `sin` are tables, [P, R / 2], and `positions`, [...], picks a row of them for each token.
    Feature i pairs with i + R / 2, as in Llama; or, if `interleaved`, feature 2i with 2i + 1.
    """
    heads = Input(x, "x").with_axes(2).without_gradient()
    cosines = Input(cos, "cos").with_shape("P", "R / 2").without_gradient()
    sines = Input(sin, "sin").with_shape(*cosines.shape).without_gradient()
    places = Input(positions, "positions", INDICES).with_shape(*heads.shape[:-2])
    out, interleaved = heads.empty(heads.shape, heads.dtype), flag(interleaved, "interleaved")
    rope_program(
        heads.merged(2), cosines.tensor, sines.tensor, places.merged(0), heads.merged(2, out), interleaved
    )
    return heads.result(out)
