"""AMD's arithmetic and casts, in forms for which LLVM 22 selects fewer instructions. The bits are the same.

- `v_fma_mix_f32` widens float16 operands for free, and `v_pk_fma_f32` subtracts two lanes at once. So some
  sums, differences and products become multiply-adds.
- `v_cvt_f32_ubyte` reads any byte of a word, so two masks serve all eight of its nibbles.
"""

import operator
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from terrazzo.formats.dtypes import float16, float32
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.types import Type
from terrazzo.lang.hardware.target import Target
from terrazzo.targets.gpu.emitter import GpuEmitter

# LLVM would undo these forms if it could see their constants.
_HIDDEN = {"%minus.one": ("float", -1.0), "%minus.zero": ("float", -0.0), "%low.nibbles": ("i32", 0x0F0F0F0F)}

_Lanes = tuple[int, ...]
_FOLDED: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "cast": int,
    "gt": operator.gt,
    "select": lambda condition, a, b: a if condition else b,
}


class MultiplyAdd(NamedTuple):
    """`a * b + c`, with these signs on the product and on c. A missing b is 1, and a missing c is 0."""

    a: Var
    b: Var | None
    c: Var | None
    signs: tuple[int, int] = (1, 1)
    is_mixed: bool = False  # whether it goes lane by lane, to widen operands


def find_multiply_adds(kernel: Function, target: Target) -> dict[Op, MultiplyAdd]:
    """Choose the operations to emit as multiply-adds."""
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
    packs = not target.features.isdisjoint(("cdna", "gfx1250"))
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


def _constant_vectors(ops: list[Op]) -> dict[Var, _Lanes]:
    """Evaluate the constant integer vectors in which nothing is negative or wraps."""
    known: dict[Var, _Lanes] = {}
    for op in ops:
        if op.name == "const":
            value = op.attrs["value"]
            lanes = value if isinstance(value, tuple) else (value,) * op.result.type.size
        elif op.name in _FOLDED and all(var in known for var in op.operands):
            lanes = tuple(map(_FOLDED[op.name], *(known[var] for var in op.operands)))
        else:
            continue
        type = op.result.type
        if type.is_vector and not type.dtype.is_float and 0 <= min(lanes) <= max(lanes) <= type.dtype.max:
            known[op.result] = lanes
    return known


def find_nibble_conversions(kernel: Function) -> dict[Op, tuple[Var, _Lanes]]:
    """Find each cast of `words >> shifts & 15` that takes several nibbles, with its words and shifts."""
    ops = list(kernel.body.walk())
    known = _constant_vectors(ops)
    shifted = {
        op.result: (op.operands[0], shifts)
        for op in ops
        if op.name == "shr" and op.result.type.dtype.bits == 32
        if len({*(shifts := known.get(op.operands[1], ()))}) > 2 and {*shifts} <= {*range(0, 32, 4)}
    }
    nibbles = {
        op.result: shifted[op.operands[0]]
        for op in ops
        if op.name == "and" and op.operands[0] in shifted and {*known.get(op.operands[1], ())} == {15}
    }
    casts = (op for op in ops if op.name == "cast" and op.result.type.dtype is float32)
    return {op: nibbles[op.operands[0]] for op in casts if op.operands[0] in nibbles}


class ArithmeticEmitter(GpuEmitter):
    def __init__(self, kernel: Function, target: Target) -> None:
        super().__init__(kernel, target)
        self.multiply_adds, self.nibbles = find_multiply_adds(kernel, target), find_nibble_conversions(kernel)
        for name, (type, value) in _HIDDEN.items() if self.multiply_adds or self.nibbles else ():
            self.do(f'{name} = call {type} asm "", "=s,0"({type} {value}) nounwind willreturn memory(none)')

    def operation(self, op: Op) -> str | None:
        if (form := self.multiply_adds.get(op)) is None:
            return super().operation(op)
        type = op.result.type

        def term(var: Var | None, negative: str, sign: int) -> Var:
            if var is None:
                var, sign = self.bind(Type(type.dtype), negative), -sign
                if type.shape:
                    var = self.bind(type, self.emit_broadcast(Op("broadcast", [var], op.results)))
            return var if sign > 0 else self.bind(type, self.let(f"fneg {self.typed(var)}"))

        terms = form.a, term(form.b, "%minus.one", form.signs[0]), term(form.c, "%minus.zero", form.signs[1])
        if form.is_mixed:
            return self.each_lane("call float @llvm.fma.f32({})", *terms)
        return super().operation(Op("fma", list(terms), op.results))

    def approximation(self, function: str) -> str:
        name = {"log2": "log", "reciprocal": "rcp", "rsqrt": "rsq"}.get(function, function)
        return f"amdgcn.{name}.f32"

    def emit_cast(self, op: Op) -> str:
        if op in self.nibbles:
            return self.convert_nibbles(*self.nibbles[op])
        # LLVM would fuse a product's rounding to float16 into a multiply-add of +0, and lose -0's sign.
        is_constant = not self.values[op.operands[0]].startswith("%")
        if op.result.type.dtype is float16 and not self.kernel.fast_math and not is_constant:
            (floats,) = op.operands
            op = Op("cast", [self.bind(floats.type, self.opaque(floats))], op.results)
        return super().emit_cast(op)

    def convert_nibbles(self, words: Var, shifts: _Lanes) -> str:
        result, floats = "poison", self.spell(words.type.with_dtype(float32))
        for lane, shift in enumerate(shifts):
            word = self.let(f"extractelement {self.typed(words)}, i32 {lane}")
            spread = self.let(f"and i32 {self.let(f'lshr i32 {word}, {shift % 8}')}, %low.nibbles")
            spread = self.let(f"bitcast i32 {spread} to <4 x i8>")
            byte = self.let(f"extractelement <4 x i8> {spread}, i32 {shift // 8}")
            value = self.let(f"uitofp i8 {byte} to float")
            result = self.let(f"insertelement {floats} {result}, float {value}, i32 {lane}")
        return result

    def opaque(self, floats: Var) -> str:
        """Pass float32 values through empty inline assembly, which hides their origin from LLVM.

        `llvm.arithmetic.fence` is meant for this, but LLVM 22 cannot select it on a wave-uniform value.
        """
        return self.each_lane('call float asm "", "=v,0"({}) nounwind memory(none)', floats)
