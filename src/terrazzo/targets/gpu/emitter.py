"""The LLVM emitter for GPU kernels: the part that all vendors share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import accumulate

from terrazzo.formats.dtypes import int32
from terrazzo.host.abi import ERROR_RECORD_WORDS, TensorMapSlots
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.targets.gpu.target import PRINT_LOG_BYTES, failure_sites, kernel_symbol, print_entry
from terrazzo.targets.llvm.emitter import Emitter, Module, memory_text
from terrazzo.targets.llvm.line_table import numbered_instructions, with_line_table


def as_word_type(type: Type) -> Type:
    """Retype a vector of narrow elements as 32-bit words, lest LLVM give each element its own register."""
    words, spare = divmod(type.size * type.dtype.bits, 32)
    is_narrow = type.is_vector and type.dtype.bits in (8, 16)
    return vector_type(int32, words) if is_narrow and not spare else type


class GpuEmitter(Emitter):
    """A vendor's subclass adds `definition`, `shuffle_word`, and the grid, barriers, copies and hints."""

    device_scope: str
    workgroup_scope: str
    private_pointer: str
    shared_array = "@shared"

    def __init__(self, kernel: Function, target: Target) -> None:
        super().__init__(Module())
        self.kernel, self.target = kernel, target
        self.sites = {op: number for number, op in enumerate(failure_sites(kernel), 1)}
        # For a line table: each operation's number, and the number that starts at each line of the text.
        self.numbers: Mapping[Op, int] = {}
        self.starts: dict[int, int] = {}

    def definition(self, symbol: str, parameters: str) -> str:
        """Wrap `self.text()` in the kernel's function, and define the array @shared and attributes #0."""
        raise NotImplementedError

    def shuffle_word(self, word: str, lane: str) -> str:
        raise NotImplementedError

    def permute_word(self, word: str, shuffle: Op) -> str | None:
        """Emit a constant permutation of lanes, if the chip has a cheaper way than `shuffle_word`."""
        return None

    def approximation(self, function: str) -> str:
        """Name the intrinsic for one of the target's `approximations`."""
        raise NotImplementedError

    def tensor_map_parameter(self, name: str) -> str:
        """Declare the parameter that the driver makes of a tensor map's slots."""
        raise NotImplementedError

    def enter(self) -> None:
        """Emit what the kernel computes once, before its body."""

    def module_text(self, symbol: str) -> str:
        parameters = [f"i64 %num_programs{axis}" for axis in range(3)]
        arguments, maps = TensorMapSlots.split(self.kernel.body.params, self.kernel.tensor_maps)
        parameters += [self.parameter(var, f"%argument{n}") for n, var in enumerate(arguments)]
        for number, (handle, *_) in enumerate(maps):
            self.values[handle] = f"%map{number}"
            parameters.append(self.tensor_map_parameter(self.values[handle]))
        self.enter()
        self.block(self.kernel.body)
        if self.numbers:
            self.lines = numbered_instructions(self.lines, self.starts)
        kernel = self.definition(symbol, ", ".join([*parameters, "ptr addrspace(1) %errors"]))
        if self.numbers:
            kernel = with_line_table(kernel, max(self.numbers.values()))
        return "\n".join([*self.module.definitions, kernel])

    def parameter(self, var: Var, slot: str) -> str:
        """Give a parameter its value, and return its declaration."""
        self.values[var] = slot if var.type.is_pointer else self.from_slot(var.type, slot)
        return f"{self.spell(var.type) if var.type.is_pointer else 'i64'} {slot}"

    def numbered_text(self, numbers: Mapping[Op, int]) -> str:
        """Write the module with a line table that gives each operation's number as its line."""
        self.numbers = numbers
        return self.module_text(kernel_symbol(self.kernel))

    def from_slot(self, type: Type, slot: str) -> str:
        if type.dtype.bits < 64:
            slot = self.let(f"trunc i64 {slot} to i{type.dtype.bits}")
        return self.let(f"bitcast i{type.dtype.bits} {slot} to {self.spell(type)}")

    def call_library(self, op: Op) -> str:
        raise CompileError(f"a GPU has no {op.name} of float64; convert with .to(tz.float32)", op.location)

    def block(self, block: Block) -> None:
        if not self.numbers:
            super().block(block)
            return
        outer = next(reversed(self.starts.values()), 0)
        for op in block.ops:
            self.starts[len(self.lines)] = self.numbers.get(op, outer)
            super().block(Block(ops=[op]))
        self.starts[len(self.lines)] = outer

    def spell(self, type: Type) -> str:
        spaces = {"global": "ptr addrspace(1)", "shared": "ptr addrspace(3)", "private": self.private_pointer}
        return spaces[type.space] if type.space else super().spell(type)

    def recast(self, value: str, source: Type, result: Type) -> str:
        if source == result:
            return value
        return self.let(f"bitcast {self.spell(source)} {value} to {self.spell(result)}")

    def with_lane(self, type: Type, vector: str, lane: int, value: str) -> str:
        element = self.spell(Type(type.dtype))
        return self.let(f"insertelement {self.spell(type)} {vector}, {element} {value}, i32 {lane}")

    def as_words(self, var: Var) -> Var:
        words = as_word_type(var.type)
        return self.bind(words, self.recast(self.values[var], var.type, words))

    # Values

    def jump(self, label: str, operands: list[Var]) -> None:
        super().jump(label, list(map(self.as_words, operands)))

    def receive(self, label: str, receivers: list[Var]) -> Callable[[], None]:
        packed = [Var(as_word_type(var.type)) for var in receivers]
        write_phis = super().receive(label, packed)
        for var, words in zip(receivers, packed, strict=True):
            self.values[var] = self.recast(self.values[words], words.type, var.type)
        return write_phis

    def emit_approximate(self, op: Op) -> str:
        intrinsic = self.approximation(op.attrs["function"])
        return self.each_lane(f"llvm.{intrinsic}", op)

    def emit_cast(self, op: Op) -> str:
        """Widen a lone integer as a scalar: AMD's backend in LLVM 22 can loop forever on the vector."""
        (source,), type = op.operands, op.result.type
        if type.shape != (1,) or type.dtype.bits != 64 or not type.dtype.is_integer:
            return super().emit_cast(op)
        lane = self.bind(Type(source.type.dtype), self.let(f"extractelement {self.typed(source)}, i32 0"))
        wide = super().emit_cast(Op("cast", [lane], [Var(Type(type.dtype))]))
        return self.let(f"insertelement {self.spell(type)} poison, i64 {wide}, i32 0")

    def emit_permute(self, op: Op) -> str:
        source, result, indices = op.operands[0].type, op.result.type, op.attrs["indices"]
        step = max(1, 32 // source.dtype.bits)
        firsts = [index // step for index in indices[::step]]
        whole_words = list(indices) == [first * step + n for first in firsts for n in range(step)]
        if as_word_type(source) is source or not whole_words:
            return super().emit_permute(op)
        words = list(map(self.as_words, op.operands))
        picked = super().emit_permute(Op("permute", words, [Var(as_word_type(result))], {"indices": firsts}))
        return self.recast(picked, as_word_type(result), result)

    def within_wave(self, lane: str) -> str:
        last = self.target.wave_size - 1
        return str(int(lane) & last) if lane.isdigit() else self.let(f"and i32 {lane}, {last}")

    def emit_wave_shuffle(self, op: Op) -> str:
        type, (value, lane) = op.result.type, (self.values[var] for var in op.operands)
        bits = type.size * type.dtype.bits
        count = -(-bits // 32)
        number = self.let(f"bitcast {self.spell(type)} {value} to i{bits}")
        if bits % 32:
            number = self.let(f"zext i{bits} {number} to i{32 * count}")
        words = self.let(f"bitcast i{32 * count} {number} to <{count} x i32>")
        lane = self.within_wave(lane)
        for n in range(count):
            own = self.let(f"extractelement <{count} x i32> {words}, i32 {n}")
            word = ("sources" in op.attrs and self.permute_word(own, op)) or self.shuffle_word(own, lane)
            words = self.let(f"insertelement <{count} x i32> {words}, i32 {word}, i32 {n}")
        number = self.let(f"bitcast <{count} x i32> {words} to i{32 * count}")
        if bits % 32:
            number = self.let(f"trunc i{32 * count} {number} to i{bits}")
        return self.let(f"bitcast i{bits} {number} to {self.spell(type)}")

    def emit_copy(self, op: Op) -> str | None:
        return self.emit_atom(op)

    # Memory. Each element is aligned to its size.

    def load_metadata(self, pointer: Type) -> str:
        return ""

    def read(self, type: Type, space: Type, pointer: str, align: int) -> str:
        words = as_word_type(type)
        value = self.load(words, pointer, self.spell(space), f"align {align}{self.load_metadata(space)}")
        return self.recast(value, words, type)

    def emit_load(self, op: Op) -> str:
        (pointer,), type = op.operands, op.result.type
        value = self.read(
            type, pointer.type, self.values[pointer], op.attrs.get("align", type.dtype.itemsize)
        )
        if op.attrs.get("invariant"):  # which lets a whole wave share one scalar load
            self.lines[-1] += ", !invariant.load !{}"
        return value

    def opaque(self, type: Type, value: str) -> str:
        """Return the result of a masked load, hidden from LLVM if the vendor's masks are branches."""
        return value

    def emit_if(self, op: Op) -> None:
        super().emit_if(op)
        for var in op.results if any(each.name == "load" for each in op.blocks[0].ops[-2:]) else ():
            self.values[var] = self.opaque(var.type, self.values[var])

    def emit_load_matrix(self, op: Op) -> str:
        words = Var(as_word_type(op.result.type))
        loaded = self.emit_atom(Op("atom", op.operands, [words], op.attrs))
        assert loaded is not None
        self.lines[-1] += self.load_metadata(op.operands[0].type)
        return self.recast(loaded, words.type, op.result.type)

    def emit_store_matrix(self, op: Op) -> None:
        pointer, var = op.operands
        self.emit_atom(Op("atom", [pointer, self.as_words(var)], [], op.attrs))

    def emit_store(self, op: Op) -> None:
        pointer, var = op.operands
        align = op.attrs.get("align", var.type.dtype.itemsize)
        self.store(self.as_words(var), self.values[pointer], self.spell(pointer.type), align)

    def emit_load_part(self, op: Op) -> str | None:
        """Load or store a masked vector, each active lane under its own branch."""
        pointer, *where, vector = op.operands
        element, values = Type(vector.type.dtype), self.values[vector]
        scalar, align = self.spell(element), element.dtype.itemsize
        for lane in range(vector.type.size):
            wanted, offset = self.locate_lane(where, lane)
            given = self.lane(vector, lane)
            before, taken, after = self.label, self.fresh("lane"), self.fresh("after")
            self.do(f"br i1 {wanted}, label %{taken}, label %{after}")
            self.start(taken)
            at = self.let(f"getelementptr {memory_text(element.dtype)}, {self.typed(pointer)}, i64 {offset}")
            if op.results:
                loaded = self.read(element, pointer.type, at, align)
            else:
                self.store(self.bind(element, given), at, self.spell(pointer.type), align)
            self.do(f"br label %{after}")
            self.start(after)
            if op.results:
                chosen = self.let(f"phi {scalar} [{loaded}, %{taken}], [{given}, %{before}]")
                chosen = self.opaque(element, chosen)
                values = self.with_lane(vector.type, values, lane, chosen)
        return values if op.results else None

    emit_store_part = emit_gather = emit_scatter = emit_load_part

    def locate_lane(self, where: list[Var], lane: int) -> tuple[str, str]:
        """Return a lane's predicate and offset. `where` is (offsets, mask) or (stride, low, high)."""
        if len(where) == 2:
            offset, wanted = (self.lane(var, lane) for var in where)
            return wanted, offset
        stride, low, high = (self.typed(var) for var in where)
        above, below = self.let(f"icmp sle {low}, {lane}"), self.let(f"icmp sgt {high}, {lane}")
        return self.let(f"and i1 {above}, {below}"), self.let(f"mul {stride}, {lane}")

    def atomic_scope(self, scope: str) -> str:
        names = {"workgroup": self.workgroup_scope, "device": self.device_scope}
        return f'syncscope("{names[scope]}")' if scope in names else ""

    def emit_alloc(self, op: Op) -> str:
        if op.result.type.space == "shared":
            array = f"ptr addrspace(3) {self.shared_array}"
            return self.let(f"getelementptr inbounds i8, {array}, i32 {op.attrs['offset']}")
        name, space = self.fresh("%slot"), self.private_pointer.removeprefix("ptr").replace(" ", ", ")
        self.allocas.append(
            f"  {name} = alloca [{op.attrs['size']} x {memory_text(op.result.type.dtype)}], align 16{space}"
        )
        return name

    def emit_prefetch(self, op: Op) -> None:
        pass

    # The grid, and the end of a thread

    def index_from(self, intrinsic: str, limit: int = (1 << 31) - 1) -> str:
        return self.let(f"zext i32 {self.let(f'call range(i32 0, {limit}) i32 @llvm.{intrinsic}()')} to i64")

    def emit_num_programs(self, op: Op) -> str:
        return f"%num_programs{op.attrs['axis']}"

    def emit_return(self, op: Op) -> None:
        self.do("ret void")

    def emit_fail(self, op: Op) -> None:
        if len(op.operands) >= ERROR_RECORD_WORDS:
            raise CompileError(
                f"on a GPU a message holds at most {ERROR_RECORD_WORDS - 1} values", op.location
            )
        self.record_failure(op)
        self.end_failure(op)

    def record_failure(self, failure: Op) -> None:
        """Write a failure's site and values to the error record, if that is still empty."""
        scope = f'syncscope("{self.device_scope}") monotonic monotonic'
        claim = self.let(f"cmpxchg ptr addrspace(1) %errors, i64 0, i64 {self.sites[failure]} {scope}")
        first, done = self.fresh("first"), self.fresh("done")
        is_first = self.let(f"extractvalue {{i64, i1}} {claim}, 1")
        self.do(f"br i1 {self.reports(failure, is_first)}, label %{first}, label %{done}")
        self.start(first)
        self.record_values(failure)
        self.do(f"br label %{done}")
        self.start(done)

    def record_values(self, failure: Op) -> None:
        for number, var in enumerate(failure.operands, 1):
            self.store(var, self.record_word(number), "ptr addrspace(1)", 8)

    def reports(self, failure: Op, is_first: str) -> str:
        """Return whether this thread writes a failure's values, given whether it claimed the record."""
        return is_first

    def end_failure(self, failure: Op) -> None:
        self.do("ret void")

    def emit_print(self, op: Op) -> None:
        """Claim room in the log, and write an entry there if it fits."""
        tag, sizes, _ = print_entry(op)
        space, write, done = "ptr addrspace(1)", self.fresh("write"), self.fresh("done")
        log = self.let(f"load {space}, {space} {self.record_word(ERROR_RECORD_WORDS)}, align 8")
        used = self.let(
            f'atomicrmw add {space} {log}, i64 {sum(sizes)} syncscope("{self.device_scope}") monotonic'
        )
        fits = self.let(f"icmp sle i64 {used}, {PRINT_LOG_BYTES - 8 - sum(sizes)}")
        self.do(f"br i1 {fits}, label %{write}, label %{done}")
        self.start(write)
        entry = self.let(f"getelementptr i8, {space} {log}, i64 {used}")
        offsets = accumulate(sizes[:-1], initial=8)
        first, *places = (self.let(f"getelementptr i8, {space} {entry}, i64 {at}") for at in offsets)
        self.do(f"store i64 {tag}, {space} {first}, align 8")
        for var, place, size in zip(op.operands, places, sizes[1:], strict=True):
            if var.type.is_pointer:  # to a tile's copy in shared memory
                operands = f"{space} align 8 {place}, {self.spell(var.type)} align 8 {self.values[var]}"
                self.do(f"call void @llvm.memcpy.p1.p3.i64({operands}, i64 {size}, i1 false)")
            else:
                self.store(var, place, space, 8)
        self.do(f"br label %{done}")
        self.start(done)

    def record_word(self, number: int) -> str:
        return self.let(f"getelementptr i64, ptr addrspace(1) %errors, i64 {number}")
