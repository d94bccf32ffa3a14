"""Float32 arithmetic that takes fewer instructions as a multiply-add, which rounds to the same result.

`v_fma_mix_f32` widens float16 operands for free, and `v_pk_fma_f32` subtracts two lanes at once. LLVM 22
selects neither for a vector's sum, difference or product.
"""

from collections import Counter
from typing import NamedTuple

from terrazzo.formats.dtypes import float16, float32
from terrazzo.ir.nodes import Function, Op, Var


class MultiplyAdd(NamedTuple):
    """`a * b + c`, with these signs on the product and on c. A missing b is 1, and a missing c is 0."""

    a: Var
    b: Var | None
    c: Var | None
    signs: tuple[int, int] = (1, 1)
    is_mixed: bool = False  # whether it goes lane by lane, to widen operands


def find_multiply_adds(kernel: Function, *, packs: bool) -> dict[Op, MultiplyAdd]:
    """Choose the operations to emit as multiply-adds. `packs`: the chip has `v_pk_fma_f32`."""
    ops = list(kernel.body.walk())
    uses = Counter(var for op in ops for var in op.operands)
    # A value that is used again would be widened anyway.
    widened = {
        op.result
        for op in ops
        if op.name == "cast" and op.operands[0].type.dtype is float16 and uses[op.result] == 1
    }
    products = {op.result: op.operands for op in ops if op.name == "mul" and "relaxed" in op.attrs}
    constants = {op.result for op in ops if op.name == "const"}
    found = {}
    for op in ops:
        if op.name in ("add", "sub", "mul", "fma") and op.result.type.dtype is float32:
            form = _as_multiply_add(op, products if "relaxed" in op.attrs else {})
            is_difference = op.name == "sub" and form.b is None and op.operands[1] not in constants
            if not widened.isdisjoint(form[:3]):
                found[op] = form._replace(is_mixed=True)
            elif packs and is_difference and op.result.type.size > 1:
                found[op] = form
    return found


def _as_multiply_add(op: Op, products: dict[Var, list[Var]]) -> MultiplyAdd:
    x, y, *addend = op.operands
    if op.name == "fma":
        return MultiplyAdd(x, y, addend[0])
    if op.name == "mul":
        return MultiplyAdd(x, y, None, (1, -1))  # adding -0 keeps the sign of a zero
    sign = -1 if op.name == "sub" else 1
    if x in products:
        return MultiplyAdd(products[x][0], products[x][1], y, (1, sign))
    a, b = products.get(y, (y, None))
    return MultiplyAdd(a, b, x, (sign, 1))
