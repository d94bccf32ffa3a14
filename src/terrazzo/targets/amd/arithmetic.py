"""AMD's arithmetic and casts, in forms for which LLVM 22 selects fewer instructions. The bits are the same.

- `v_fma_mix_f32` widens float16 operands for free, and `v_pk_fma_f32` subtracts two lanes at once. So some
  sums, differences and products become multiply-adds.
- `v_cvt_f32_ubyte` reads any byte of a word, so two masks serve all eight of its nibbles.
"""

import operator
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from terrazzo.formats.dtypes import float16, float32, int32
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.hardware.target import Target
from terrazzo.targets.gpu.emitter import GpuEmitter

_PAIR = vector_type(float32, 2)

_T = TypeVar("_T")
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
    packs = "cdna" in target.features  # later chips issue two subtractions together
    found = {}
    for op in ops:
        if op.name in ("add", "sub", "mul", "fma") and op.result.type.dtype is float32:
            form = _as_multiply_add(op, products if "relaxed" in op.attrs else {})
            is_difference = op.name == "sub" and form.b is None and op.operands[1] not in constants
            if not widened.isdisjoint(form[:3]):
                found[op] = form._replace(is_mixed=True)
            elif packs and is_difference and op.result.type.size % 2 == 0:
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


class Nibble(NamedTuple):
    words: Var
    lane: int
    shift: int


def _permuted(permute: Op, lanes: dict[Var, tuple[_T, ...]]) -> tuple[_T, ...]:
    both = lanes[permute.operands[0]] + lanes[permute.operands[1]]
    return tuple(both[index] for index in permute.attrs["indices"])


def _constant_vectors(ops: list[Op]) -> dict[Var, _Lanes]:
    """Evaluate the constant integer vectors in which nothing is negative or wraps."""
    known: dict[Var, _Lanes] = {}
    for op in ops:
        if op.name == "const":
            value = op.attrs["value"]
            lanes = value if isinstance(value, tuple) else (value,) * op.result.type.size
        elif op.name == "permute" and all(var in known for var in op.operands):
            lanes = _permuted(op, known)
        elif op.name in _FOLDED and all(var in known for var in op.operands):
            lanes = tuple(map(_FOLDED[op.name], *(known[var] for var in op.operands)))
        else:
            continue
        type = op.result.type
        if type.is_vector and not type.dtype.is_float and 0 <= min(lanes) <= max(lanes) <= type.dtype.max:
            known[op.result] = lanes
    return known


def find_nibbles(kernel: Function) -> dict[Var, tuple[Nibble, ...]]:
    """Find the vectors that hold `words >> shifts & 15` for several shifts, and each lane's nibble."""
    ops = list(kernel.body.walk())
    known = _constant_vectors(ops)
    shifted: dict[Var, tuple[Nibble, ...]] = {}
    found: dict[Var, tuple[Nibble, ...]] = {}
    for op in ops:
        if op.name == "shr" and op.result.type.dtype.bits == 32:
            shifts = known.get(op.operands[1], ())
            if len({*shifts}) > 2 and {*shifts} <= {*range(0, 32, 4)}:
                shifted[op.result] = tuple(Nibble(op.operands[0], *each) for each in enumerate(shifts))
        elif op.name == "and" and op.operands[0] in shifted and {*known.get(op.operands[1], ())} == {15}:
            found[op.result] = shifted[op.operands[0]]
        elif op.name == "permute" and all(var in found for var in op.operands):
            found[op.result] = _permuted(op, found)
    return found


class ArithmeticEmitter(GpuEmitter):
    def __init__(self, kernel: Function, target: Target) -> None:
        super().__init__(kernel, target)
        self.multiply_adds, self.nibbles = find_multiply_adds(kernel, target), find_nibbles(kernel)
        self.minus_one, self.minus_zero = (
            self.hide(_PAIR, f"splat (float {value})", "s") for value in (-1.0, -0.0)
        )

    def hide(self, type: Type, value: str, register: str = "v") -> Var:
        """Pass a value through empty inline assembly, so that LLVM cannot see where it came from.

        `llvm.arithmetic.fence` is meant for this, but LLVM 22 cannot select it on a wave-uniform value.
        """
        spelled, effects = self.spell(type), "nounwind willreturn memory(none)"
        return self.bind(
            type, self.let(f'call {spelled} asm "", "={register},0"({spelled} {value}) {effects}')
        )

    def operation(self, op: Op) -> str | None:
        if (form := self.multiply_adds.get(op)) is None:
            return super().operation(op)
        # LLVM would turn a multiply-add with a constant that it can see back into a sum or a product.
        b, b_sign = (form.b, form.signs[0]) if form.b else (self.minus_one, -form.signs[0])
        c, c_sign = (form.c, form.signs[1]) if form.c else (self.minus_zero, -form.signs[1])
        # Whole vectors would be widened first, and would have a copy of the constant for each lane.
        width, lanes = 1 if form.is_mixed else 2, []
        for first in range(0, op.result.type.size, width):
            terms = [self.part(*each, first, width) for each in ((form.a, 1), (b, b_sign), (c, c_sign))]
            total = super().operation(Op("fma", terms, [Var(terms[0].type)]))
            lanes += [self.lane(self.bind(terms[0].type, str(total)), n) for n in range(width)]
        return self.from_lanes(op.result.type, lanes)

    def part(self, floats: Var, sign: int, first: int, width: int) -> Var:
        """Take a scalar or a pair from lane `first` on, with a sign. A constant pair repeats."""
        type = _PAIR if width == 2 else Type(float32)
        value = self.from_lanes(
            type, [self.lane(floats, (first + n) % floats.type.size) for n in range(width)]
        )
        return self.bind(type, value if sign > 0 else self.let(f"fneg {self.spell(type)} {value}"))

    def approximation(self, function: str) -> str:
        name = {"log2": "log", "reciprocal": "rcp", "rsqrt": "rsq"}.get(function, function)
        return f"amdgcn.{name}.f32"

    def emit_cast(self, op: Op) -> str:
        (source,), dtype = op.operands, op.result.type.dtype
        if dtype is float32 and source in self.nibbles:
            return self.from_lanes(op.result.type, map(self.convert_nibble, self.nibbles[source]))
        # LLVM would fuse a product's rounding to float16 into a multiply-add of +0, and lose -0's sign.
        is_constant = not self.values[source].startswith("%")
        if dtype is float16 and not self.kernel.fast_math and not is_constant:
            hidden = [self.hide(Type(float32), self.lane(source, n)) for n in range(source.type.size)]
            floats = self.from_lanes(source.type, [self.values[var] for var in hidden])
            op = Op("cast", [self.bind(source.type, floats)], op.results)
        return super().emit_cast(op)

    def convert_nibble(self, nibble: Nibble) -> str:
        shifted = self.let(f"lshr i32 {self.lane(nibble.words, nibble.lane)}, {nibble.shift % 8}")
        spread = self.hide(Type(int32), self.let(f"and i32 {shifted}, {0x0F0F0F0F}"))
        each_byte = self.let(f"bitcast {self.typed(spread)} to <4 x i8>")
        byte = self.let(f"extractelement <4 x i8> {each_byte}, i32 {nibble.shift // 8}")
        return self.let(f"uitofp i8 {byte} to float")
