"""Atomics on floats, which core SPIR-V lacks, as loops of compare-exchanges on whole words."""

from __future__ import annotations

from terrazzo.formats.dtypes import DType, bfloat16, float16, float32, int32, int64
from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.types import Type
from terrazzo.targets.intel.exits import VotingEmitter


class AtomicEmitter(VotingEmitter):
    def emit_atomic(self, op: Op) -> str:
        (pointer, *_, value), type = op.operands, op.result.type
        if not type.dtype.is_float:
            return super().emit_atomic(op)
        word, is_half = Type(int64 if type.dtype.bits == 64 else int32), type.size * type.dtype.bits == 16
        if is_half:
            pointer, shift = self._word_around(pointer)
        again, done, seen = self.fresh("again"), self.fresh("done"), Var(word)
        self.jump(again, [self.bind(word, "0")])
        write_phis = self.receive(again, [seen])
        if is_half:
            old = self.let(f"trunc i32 {self.let(f'lshr {self.typed(seen)}, {shift}')} to i16")
        else:
            old = self.recast(self.values[seen], word, type)
        pairs = zip(self.scalars(self.bind(type, old)), self.scalars(value), strict=True)
        new = self.from_lanes(type, [self._combined(op.attrs["combine"], *each) for each in pairs])
        if is_half:
            change = self.let(f"zext i16 {self.let(f'xor i16 {old}, {new}')} to i32")
            new = self.let(f"xor {self.typed(seen)}, {self.let(f'shl i32 {change}, {shift}')}")
        else:
            new = self.recast(new, type, word)
        attrs = op.attrs | {"combine": "compare_exchange"}
        found = super().emit_atomic(Op("atomic", [pointer, seen, self.bind(word, new)], [Var(word)], attrs))
        self.edges[again].append((self.label, [found]))
        self.do(f"br i1 {self.let(f'icmp eq {self.typed(seen)}, {found}')}, label %{done}, label %{again}")
        write_phis()
        self.start(done)
        return old

    def _word_around(self, pointer: Var) -> tuple[Var, str]:
        """Return the address of the word that holds a 16-bit element, and the element's first bit in it."""
        offset = self.let(f"and i64 {self.let(f'ptrtoint {self.typed(pointer)} to i64')}, 2")
        start = self.let(f"getelementptr i8, {self.typed(pointer)}, i64 {self.let(f'sub i64 0, {offset}')}")
        return self.bind(pointer.type, start), self.let(
            f"shl i32 {self.let(f'trunc i64 {offset} to i32')}, 3"
        )

    def _combined(self, combine: str, old: Var, value: Var) -> str:
        if combine == "exchange":
            return self.values[value]
        dtype = old.type.dtype
        if dtype.bits > 16:
            return str(self.operation(Op(combine, [old, value], [Var(old.type)])))
        wide = Type(float32)
        operands = [self.bind(wide, self._widened(each)) for each in (old, value)]
        return self._narrowed(self.bind(wide, self._combined(combine, *operands)), dtype)

    def _widened(self, var: Var) -> str:
        if var.type.dtype is float16:
            return self.emit_cast(Op("cast", [var], [Var(Type(float32))]))
        word = self.let(f"shl i32 {self.let(f'zext {self.typed(var)} to i32')}, 16")
        return self.let(f"bitcast i32 {word} to float")

    def _narrowed(self, var: Var, dtype: DType) -> str:
        """Round to the nearest, and to even in a tie."""
        if dtype is not bfloat16:
            return self.emit_cast(Op("cast", [var], [Var(Type(dtype))]))
        word = self.let(f"bitcast {self.typed(var)} to i32")
        is_odd = self.let(f"and i32 {self.let(f'lshr i32 {word}, 16')}, 1")
        rounded = self.let(f"add i32 {self.let(f'add i32 {word}, {is_odd}')}, 32767")
        kept = self.let(
            f"select i1 {self.let(f'fcmp uno {self.typed(var)}, 0.0')}, i32 {word}, i32 {rounded}"
        )
        return self.let(f"trunc i32 {self.let(f'lshr i32 {kept}, 16')} to i16")
