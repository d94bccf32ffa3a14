"""An emitter that gives each lane of a vector an LLVM value of its own.

SPIR-V has vectors only of 2, 3, 4, 8 and 16 elements, and integers only of up to 64 bits. LLVM aborts on the
others, or writes an invalid module. Intel's compiler splits vectors into lanes anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from terrazzo.formats.dtypes import DType, bool_, int32, uint8
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.hardware.target import Target
from terrazzo.targets.gpu.emitter import GpuEmitter, as_word_type
from terrazzo.targets.llvm.emitter import Emitter, constant_text, element_text, memory_text

_WIDEST_ACCESS_BYTES = 16


@lru_cache(256)
def _split(value: str) -> Sequence[str]:
    return value.split("|")


def _element(type: Type) -> Type:
    return Type(type.dtype) if type.shape else type


class ScalarEmitter(GpuEmitter):
    """The value of a vector is those of its lanes, joined by "|", which LLVM's parser refuses."""

    def __init__(self, kernel: Function, target: Target) -> None:
        super().__init__(kernel, target)
        # The integer that each group of narrow lanes was cut from, so that joining them again is free.
        self._wholes: dict[tuple[str, ...], str] = {}

    def lane(self, var: Var, lane: int) -> str:
        return _split(self.values[var])[lane if var.type.shape else 0]

    def from_lanes(self, type: Type, lanes: Iterable[str]) -> str:
        return "|".join(lanes)

    def with_lane(self, type: Type, vector: str, lane: int, value: str) -> str:
        lanes = _split(vector)
        return "|".join([*lanes[:lane], value, *lanes[lane + 1 :]])

    def scalars(self, *variables: Var) -> list[Var]:
        """Return a variable for each lane of each of these."""
        return [self.bind(_element(var.type), each) for var in variables for each in _split(self.values[var])]

    def to_llvm_vector(self, dtype: DType, lanes: Sequence[str]) -> str:
        """Gather lanes into one LLVM value: a scalar if there is one, and else a vector of a legal size."""
        return Emitter.from_lanes(self, _legal_type(dtype, len(lanes)), lanes)

    def from_llvm_vector(self, type: Type, value: str) -> list[str]:
        return [Emitter.lane(self, self.bind(type, value), lane) for lane in range(type.size)]

    # Values

    def operation(self, op: Op) -> str | None:
        if op.name == "bitcast" or not SPECS[op.name].is_elementwise or not op.result.type.shape:
            return super().operation(op)
        result = Var(_element(op.result.type))
        columns = zip(*map(self.scalars, op.operands), strict=True)
        scalar_ops = (Op(op.name, list(each), [result], op.attrs, location=op.location) for each in columns)
        return "|".join(str(self.operation(each)) for each in scalar_ops)

    def emit_const(self, op: Op) -> str:
        value, type = op.attrs["value"], op.result.type
        lanes = value if isinstance(value, tuple) else [value] * type.size
        return "|".join(constant_text(each, _element(type)) for each in lanes)

    def emit_broadcast(self, op: Op) -> str:
        return "|".join([self.values[op.operands[0]]] * op.result.type.size)

    def emit_permute(self, op: Op) -> str:
        lanes = [lane for var in op.operands for lane in _split(self.values[var])]
        return "|".join(lanes[index] for index in op.attrs["indices"])

    def _where_index_is(self, index: Var, lane: int, then: Var, otherwise: str) -> str:
        if self.values[index].isdigit():
            return self.values[then] if int(self.values[index]) == lane else otherwise
        matches = self.let(f"icmp eq {self.typed(index)}, {lane}")
        return self.let(f"select i1 {matches}, {self.typed(then)}, {self.spell(then.type)} {otherwise}")

    def emit_extract(self, op: Op) -> str:
        vector, index = op.operands
        found = self.lane(vector, 0)
        for lane, each in enumerate(self.scalars(vector)[1:], 1):
            found = self._where_index_is(index, lane, each, found)
        return found

    def emit_insert(self, op: Op) -> str:
        vector, index, element = op.operands
        lanes = enumerate(_split(self.values[vector]))
        return "|".join(self._where_index_is(index, lane, element, each) for lane, each in lanes)

    def emit_bitcast(self, op: Op) -> str:
        (source,) = op.operands
        return self.recast(self.values[source], source.type, op.result.type)

    def recast(self, value: str, source: Type, result: Type) -> str:
        if source.is_pointer or source == result:
            return value
        had, wanted = source.dtype, result.dtype
        lanes = [self._bitcast(each, element_text(had), f"i{had.bits}") for each in _split(value)]
        if had.bits > wanted.bits:
            lanes = [part for each in lanes for part in self._cut(each, had.bits, wanted.bits)]
        elif had.bits < wanted.bits:
            groups = zip(*[iter(lanes)] * (wanted.bits // had.bits), strict=True)
            lanes = [self._wholes.get(each) or self._join(each, had.bits) for each in groups]
        return "|".join(self._bitcast(each, f"i{wanted.bits}", element_text(wanted)) for each in lanes)

    def _bitcast(self, value: str, source: str, result: str) -> str:
        return value if source == result else self.let(f"bitcast {source} {value} to {result}")

    def _cut(self, whole: str, bits: int, part_bits: int) -> tuple[str, ...]:
        count = bits // part_bits
        if part_bits == 1:
            masked = [self.let(f"and i{bits} {whole}, {1 << n}") for n in range(count)]
            parts = tuple(self.let(f"icmp ne i{bits} {each}, 0") for each in masked)
        else:
            vector = f"<{count} x i{part_bits}>"
            vector += f" {self._bitcast(whole, f'i{bits}', vector)}"
            parts = tuple(self.let(f"extractelement {vector}, i32 {n}") for n in range(count))
        self._wholes[parts] = whole
        return parts

    def _join(self, parts: Sequence[str], part_bits: int) -> str:
        whole, vector = f"i{len(parts) * part_bits}", f"<{len(parts)} x i{part_bits}>"
        value = "0" if part_bits == 1 else "zeroinitializer"
        for n, part in enumerate(parts):
            if part_bits == 1:
                bit = self.let(f"select i1 {part}, {whole} {1 << n}, {whole} 0")
                value = self.let(f"or {whole} {value}, {bit}")
            else:
                value = self.let(f"insertelement {vector} {value}, i{part_bits} {part}, i32 {n}")
        return value if part_bits == 1 else self._bitcast(value, vector, whole)

    def emit_wave_shuffle(self, op: Op) -> str:
        """Shuffle 32-bit words, or else each narrow lane in a word of its own."""
        (value, lane), type = op.operands, op.result.type
        source = self.within_wave(self.values[lane])
        count, spare = divmod(type.size * type.dtype.bits, 32)
        if not spare:
            words = vector_type(int32, count)
            lanes = _split(self.recast(self.values[value], type, words))
            return self.recast("|".join(self.shuffle_word(each, source) for each in lanes), words, type)
        widened = [self.let(f"zext {self.typed(each)} to i32") for each in self.scalars(value)]
        shuffled = [self.shuffle_word(each, source) for each in widened]
        return "|".join(self.let(f"trunc i32 {each} to i{type.dtype.bits}") for each in shuffled)

    # Control flow

    def jump(self, label: str, operands: list[Var]) -> None:
        Emitter.jump(self, label, self.scalars(*map(self.as_words, operands)))

    def receive(self, label: str, receivers: list[Var]) -> Callable[[], None]:
        packed = [as_word_type(var.type) for var in receivers]
        scalars = [Var(_element(type)) for type in packed for _ in range(type.size)]
        write_phis = Emitter.receive(self, label, scalars)
        phis = (self.values[var] for var in scalars)
        for var, type in zip(receivers, packed, strict=True):
            self.values[var] = self.recast("|".join(islice(phis, type.size)), type, var.type)
        return write_phis

    # Memory

    def _pieces(self, type: Type, pointer: str, space: str, align: int) -> Iterator[tuple[Type, str]]:
        """Cut an access into legal ones. Yield the type of each, and its address and alignment as text."""
        done, itemsize = 0, type.dtype.itemsize
        while done < type.size:
            count = min(1 << (type.size - done).bit_length() - 1, _WIDEST_ACCESS_BYTES // itemsize)
            step = f"getelementptr {memory_text(type.dtype)}, {space} {pointer}, i64 {done}"
            offset = align | done * itemsize
            place = f"{space} {self.let(step) if done else pointer}, align {offset & -offset}"
            yield _legal_type(type.dtype, count), place
            done += count

    def read(self, type: Type, space: Type, pointer: str, align: int) -> str:
        if type.dtype is bool_:
            stored = _split(self.read(type.with_dtype(uint8), space, pointer, align))
            return "|".join(self.let(f"icmp ne i8 {each}, 0") for each in stored)
        words, lanes = as_word_type(type), []
        for piece, place in self._pieces(words, pointer, self.spell(space), align):
            lanes += self.from_llvm_vector(piece, self.let(f"load {self.spell(piece)}, {place}"))
        return self.recast("|".join(lanes), words, type)

    def emit_load(self, op: Op) -> str:
        (pointer,), type = op.operands, op.result.type
        return self.read(type, pointer.type, self.values[pointer], op.attrs.get("align", type.dtype.itemsize))

    def store(self, var: Var, pointer: str, space: str = "ptr", align: int = 1) -> None:
        if var.type.dtype is bool_:
            stored = "|".join(self.let(f"zext {self.typed(each)} to i8") for each in self.scalars(var))
            var = self.bind(var.type.with_dtype(uint8), stored)
        lanes = iter(_split(self.values[var]))
        for piece, place in self._pieces(var.type, pointer, space, align):
            value = self.to_llvm_vector(piece.dtype, list(islice(lanes, piece.size)))
            self.do(f"store {self.spell(piece)} {value}, {place}")


def _legal_type(dtype: DType, count: int) -> Type:
    return vector_type(dtype, count) if count > 1 else Type(dtype)
