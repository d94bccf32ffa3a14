"""Thread IR to LLVM IR: everything that is the same on every target."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, bool_, float16, float32, float64
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.spec import ACQUIRING, LIBRARY_FUNCTIONS
from terrazzo.ir.types import Type

_MAX_PATHS = 1 << 18  # some tens of milliseconds
_SKIP_VECTORIZER = '!100 = distinct !{!100, !{!"llvm.loop.isvectorized", i32 1}}'

# For each operation, its spelling for floats, signed integers, and unsigned integers or booleans.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "neg": ("fneg", "", ""),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}
_INTRINSICS = {
    "min": ("minimum", "smin", "umin"),
    "max": ("maximum", "smax", "umax"),
    "fma": ("fmuladd", "", ""),
    "abs": ("fabs", "", ""),
    **{name: (name, "", "") for name in ("minnum", "maxnum", "sqrt", "floor", "ceil", "rint")},
}
_ATOMICS = {
    "add": ("fadd", "add", "add"),
    "min": ("fminimum", "min", "umin"),
    "max": ("fmaximum", "max", "umax"),
    "exchange": ("xchg", "xchg", "xchg"),
    **{name: ("", name, name) for name in ("and", "or", "xor")},
}
HALVES = {float16: "half", bfloat16: "bfloat"}
_COLUMNS = {"float": 0, "int": 1, "uint": 2, "bool": 2}
_FLOATS = {float32: "float", float64: "double"}


def element_text(dtype: DType) -> str:
    """Narrow floats are carried as integers, so that LLVM never converts them behind our back."""
    return _FLOATS.get(dtype) or f"i{dtype.bits}"


def shaped_text(type: Type, element: str) -> str:
    return f"<{type.size} x {element}>" if type.shape else element


def type_text(type: Type) -> str:
    return "ptr" if type.is_pointer else shaped_text(type, element_text(type.dtype))


def memory_text(dtype: DType) -> str:
    return "i8" if dtype.bits == 1 else element_text(dtype)


def overload_suffix(type: Type) -> str:
    """Return the part of an intrinsic's name that gives its type."""
    return f"{f'v{type.size}' if type.shape else ''}{'f' if type.dtype in _FLOATS else 'i'}{type.dtype.bits}"


def constant_text(value: Any, type: Type) -> str:
    element = element_text(type.dtype)
    if isinstance(value, tuple):
        return f"<{', '.join(f'{element} {constant_text(each, Type(type.dtype))}' for each in value)}>"
    text = f"0x{struct.pack('>d', value).hex()}" if type.dtype.is_float else str(int(value))
    return f"splat ({element} {text})" if type.shape else text


def string_text(text: str) -> str:
    """Spell the type and contents of a C string."""
    data = text.encode(errors="replace") + b"\0"
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data
    )
    return f'[{len(data)} x i8] c"{escaped}"'


class Module:
    """The definitions of one LLVM module."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.names: dict[object, str] = {}

    def define(self, key: object, stem: str, text_for: Callable[[str], str]) -> str:
        """Define a global once for each key, and return its name."""
        if key not in self.names:
            self.names[key] = f'@"{stem}.{len(self.names)}"'
            self.definitions.append(text_for(self.names[key]))
        return self.names[key]

    def string(self, text: str) -> str:
        return self.define(text, "text", lambda name: f"{name} = private constant {string_text(text)}")


class Emitter:
    """One function's instructions. A target adds an `emit_` method for each operation left to it."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.values: dict[Var, str] = {}
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.label = "entry"
        self.count = 0
        self.labels: dict[tuple[Op, str], str] = {}
        self.edges: defaultdict[str, list[tuple[str, list[str]]]] = defaultdict(list)

    def text(self) -> str:
        return "\n".join(["entry:", *self.allocas, *self.lines])

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"  {name} = {instruction}")
        return name

    def alloca(self, type: str, align: int = 16) -> str:
        name = self.fresh("%slot")
        self.allocas.append(f"  {name} = alloca {type}, align {align}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def spell(self, type: Type) -> str:
        return type_text(type)

    def typed(self, *variables: Var) -> str:
        return ", ".join(f"{self.spell(var.type)} {self.values[var]}" for var in variables)

    def bind(self, type: Type, value: str) -> Var:
        """Wrap an LLVM value in a variable, for the methods that take one."""
        var = Var(type)
        self.values[var] = value
        return var

    def block(self, block: Block) -> None:
        for op in block.ops:
            if (result := self.operation(op)) is not None:
                self.values[op.result] = result

    def operation(self, op: Op) -> str | None:
        """Emit an operation, and return its value if it has one that is not yet bound."""
        if op.name in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op.name][_COLUMNS[op.operands[0].type.dtype.kind]]
            instruction += (
                " contract arcp" if "relaxed" in op.attrs else " nuw nsw" * ("in_range" in op.attrs)
            )
            operands = ", ".join(self.values[var] for var in op.operands)
            return self.let(f"{instruction} {self.spell(op.operands[0].type)} {operands}")
        if op.name in _INTRINSICS:
            type = op.result.type
            name = f"@llvm.{_INTRINSICS[op.name][_COLUMNS[type.dtype.kind]]}.{overload_suffix(type)}"
            flags = " nnan" if "quiet" in op.attrs else ""
            return self.let(f"call{flags} {self.spell(type)} {name}({self.typed(*op.operands)})")
        emit = self.call_library if op.name in LIBRARY_FUNCTIONS else getattr(self, f"emit_{op.name}")
        return emit(op)

    # Values

    def lane(self, var: Var, lane: int) -> str:
        """One lane of a vector, or a scalar itself."""
        return (
            self.let(f"extractelement {self.typed(var)}, i32 {lane}") if var.type.shape else self.values[var]
        )

    def from_lanes(self, type: Type, lanes: Iterable[str]) -> str:
        result, element = "poison", element_text(type.dtype)
        for lane, value in enumerate(lanes):
            if type.is_scalar:
                return value
            result = self.let(f"insertelement {self.spell(type)} {result}, {element} {value}, i32 {lane}")
        return result

    def each_lane(self, function: str, op: Op) -> str:
        """Call a function of scalars on each lane of an elementwise operation's operands."""
        element = element_text(op.result.type.dtype)
        arguments = (
            ", ".join(f"{element} {self.lane(var, lane)}" for var in op.operands)
            for lane in range(op.result.type.size)
        )
        calls = (self.let(f"call {element} @{function}({each})") for each in arguments)
        return self.from_lanes(op.result.type, calls)

    def call_library(self, op: Op) -> str:
        """Call the C library's function of float64. Those of float32 have been legalized."""
        parameters = ", ".join(["double"] * len(op.operands))
        declaration = f"declare double @{op.name}({parameters}) nounwind willreturn memory(none)"
        self.module.define(declaration, op.name, lambda _: declaration)
        return self.each_lane(op.name, op)

    def emit_const(self, op: Op) -> str:
        return constant_text(op.attrs["value"], op.result.type)

    def emit_select(self, op: Op) -> str:
        return self.let(f"select {self.typed(*op.operands)}")

    def emit_bitcast(self, op: Op) -> str:
        return self.let(f"bitcast {self.typed(*op.operands)} to {self.spell(op.result.type)}")

    def emit_cast(self, op: Op) -> str:
        value, to = self.typed(*op.operands), self.spell(op.result.type)
        source, result = op.operands[0].type.dtype, op.result.type.dtype
        halves = shaped_text(op.result.type, "half")
        if source is float16:
            return self.let(f"fpext {halves} {self.let(f'bitcast {value} to {halves}')} to {to}")
        if result is float16:
            return self.let(f"bitcast {halves} {self.let(f'fptrunc {value} to {halves}')} to {to}")
        if source.is_float and not result.is_float:
            truncated = self.let(f"{'fptosi' if result.kind == 'int' else 'fptoui'} {value} to {to}")
            return self.let(f"freeze {to} {truncated}")
        if result.is_float and not source.is_float:
            instruction = "sitofp" if source.kind == "int" else "uitofp"
        elif result.bits > source.bits:
            instruction = ("fpext", "sext", "zext")[_COLUMNS[source.kind]]
        else:
            instruction = (
                "bitcast" if result.bits == source.bits else "fptrunc" if source.is_float else "trunc"
            )
        return self.let(f"{instruction} {value} to {to}")

    def emit_broadcast(self, op: Op) -> str:
        type = self.spell(op.result.type)
        first = self.let(f"insertelement {type} poison, {self.typed(*op.operands)}, i32 0")
        return self.let(
            f"shufflevector {type} {first}, {type} poison, <{op.result.type.size} x i32> zeroinitializer"
        )

    def emit_permute(self, op: Op) -> str:
        indices = ", ".join(f"i32 {index}" for index in op.attrs["indices"])
        return self.let(
            f"shufflevector {self.typed(*op.operands)}, <{op.result.type.size} x i32> <{indices}>"
        )

    def emit_extract(self, op: Op) -> str:
        return self.let(f"extractelement {self.typed(*op.operands)}")

    def emit_insert(self, op: Op) -> str:
        vector, index, element = op.operands
        return self.let(f"insertelement {self.typed(vector, element, index)}")

    def emit_atom(self, op: Op) -> str | None:
        atom, result = op.attrs["atom"], self.spell(op.result.type) if op.results else "void"
        params = ", ".join(self.spell(var.type) for var in op.operands)
        name = self.module.define(
            atom,
            "atom",
            lambda name: f"define internal {result} {name}({params}) alwaysinline #0 {{\n{atom.llvm}\n}}",
        )
        call = f"call {result} {name}({self.typed(*op.operands)})"
        if op.results:
            return self.let(call)
        self.do(call)
        return None

    # Memory. Nothing is taken to be aligned by default: NumPy arrays need not be. A bool takes a byte.

    def load(self, type: Type, pointer: str, space: str = "ptr", options: str = "align 1") -> str:
        if type.dtype is not bool_ or type.is_pointer:
            return self.let(f"load {self.spell(type)}, {space} {pointer}, {options}")
        stored = shaped_text(type, "i8")
        value = self.let(f"load {stored}, {space} {pointer}, {options}")
        return self.let(f"icmp ne {stored} {value}, zeroinitializer")

    def store(self, var: Var, pointer: str, space: str = "ptr", align: int = 1) -> None:
        value = self.typed(var)
        if var.type.dtype is bool_ and not var.type.is_pointer:
            stored = shaped_text(var.type, "i8")
            value = f"{stored} {self.let(f'zext {value} to {stored}')}"
        self.do(f"store {value}, {space} {pointer}, align {align}")

    def emit_offset(self, op: Op) -> str:
        return self.let(f"getelementptr {memory_text(op.result.type.dtype)}, {self.typed(*op.operands)}")

    def emit_rebase(self, op: Op) -> str:
        return self.let(f"inttoptr {self.typed(op.operands[1])} to {self.spell(op.result.type)}")

    def emit_address(self, op: Op) -> str:
        return self.let(f"ptrtoint {self.typed(*op.operands)} to i64")

    def emit_load(self, op: Op) -> str:
        return self.load(op.result.type, self.values[op.operands[0]])

    def emit_store(self, op: Op) -> None:
        self.store(op.operands[1], self.values[op.operands[0]])

    def emit_prefetch(self, op: Op) -> None:
        self.do(f"call void @llvm.prefetch.p0({self.typed(*op.operands)}, i32 0, i32 3, i32 1)")

    def atomic_scope(self, scope: str) -> str:
        return ""

    def atomic_metadata(self, op: Op) -> str:
        return ""

    def emit_atomic(self, op: Op) -> str:
        type, combine, order = op.result.type, op.attrs["combine"], op.attrs["order"]
        order = "monotonic" if order == "relaxed" or "is_fenced" in op.attrs else order
        (pointer, *values), scope = op.operands, self.atomic_scope(op.attrs["scope"])
        if combine == "compare_exchange":
            on_failure = "acquire" if order in ACQUIRING else "monotonic"
            pair = self.let(f"cmpxchg {self.typed(*op.operands)} {scope} {order} {on_failure}")
            return self.let(f"extractvalue {{{self.spell(type)}, i1}} {pair}, 0")
        carried = computed = self.spell(type)
        if type.dtype in HALVES and combine != "exchange":
            computed = shaped_text(type, HALVES[type.dtype])
        value = self.let(f"bitcast {self.typed(*values)} to {computed}")
        operation = (
            f"{_ATOMICS[combine][_COLUMNS[type.dtype.kind]]} {self.typed(pointer)}, {computed} {value}"
        )
        old = self.let(f"atomicrmw {operation} {scope} {order}{self.atomic_metadata(op)}")
        return self.let(f"bitcast {computed} {old} to {carried}")

    def emit_fence(self, op: Op) -> None:
        self.do(f"fence {self.atomic_scope(op.attrs['scope'])} {op.attrs['order']}")

    # Control flow

    def jump(self, label: str, operands: list[Var]) -> None:
        self.edges[label].append((self.label, [self.values[var] for var in operands]))
        self.do(f"br label %{label}")

    def receive(self, label: str, receivers: list[Var]) -> Callable[[], None]:
        """Start a block. Call the result to write its phis, once every jump to it is known."""
        self.start(label)
        first = len(self.lines)
        self.lines += [""] * len(receivers)
        self.values.update((var, self.fresh("%v")) for var in receivers)

        def write_phis() -> None:
            for number, var in enumerate(receivers):
                incoming = ", ".join(f"[{values[number]}, %{source}]" for source, values in self.edges[label])
                self.lines[first + number] = f"  {self.values[var]} = phi {self.spell(var.type)} {incoming}"

        return write_phis

    def label_of(self, op: Op, jump: str) -> str:
        return self.labels.setdefault((op, jump), self.fresh(jump))

    def finish(self, op: Op) -> None:
        if "diverges" not in op.attrs:
            self.receive(self.label_of(op, "leave"), op.results)()

    def emit_leave(self, op: Op) -> None:
        assert op.target is not None
        self.jump(self.label_of(op.target, op.name), op.operands)

    def emit_repeat(self, op: Op) -> None:
        assert op.target is not None
        self.emit_leave(op)
        self.mark_back_edge(op.target.blocks[0], op.receivers)

    def mark_back_edge(self, body: Block, carried: Sequence[Var] = ()) -> None:
        """Keep LLVM's vectoriser off the loop that the last branch closes, if it would take too long."""
        if _has_too_many_paths(body, carried):
            self.module.define(_SKIP_VECTORIZER, "loop", lambda _: _SKIP_VECTORIZER)
            self.lines[-1] += ", !llvm.loop !100"

    def emit_scope(self, op: Op) -> None:
        self.block(op.blocks[0])
        self.finish(op)

    def emit_if(self, op: Op) -> None:
        labels = self.fresh("then"), self.fresh("else")
        self.do(f"br {self.typed(*op.operands)}, label %{labels[0]}, label %{labels[1]}")
        for label, block in zip(labels, op.blocks, strict=True):
            self.start(label)
            self.block(block)
        self.finish(op)

    def emit_loop(self, op: Op) -> None:
        self.jump(self.label_of(op, "repeat"), op.operands)
        write_phis = self.receive(self.label_of(op, "repeat"), op.receivers)
        self.block(op.blocks[0])
        write_phis()
        self.finish(op)


def _has_too_many_paths(body: Block, carried: Iterable[Var]) -> bool:
    """Whether too many paths lead to a value in a loop that depends on nothing that the loop carries.

    To decide whether a value is uniform, LLVM's loop vectoriser follows every path through the operands, and
    remembers nothing. A chain in which each step uses the last one twice therefore takes exponential time,
    unless it starts from a value that varies, where the search ends.
    """
    paths: defaultdict[Var, int] = defaultdict(lambda: 1)
    varying = set(carried)
    in_scratch = 0  # LLVM may forward what is stored in shared or private memory to a load
    for op in body.walk():
        if op.results and not op.blocks and not varying.isdisjoint(op.operands):
            varying.update(op.results)
            continue
        count = sum(paths[var] for var in op.operands)
        if op.operands and op.operands[0].type.space in ("shared", "private"):
            if op.name == "store":
                in_scratch = max(in_scratch, count)
            elif op.name == "load":
                count += in_scratch
        if count > _MAX_PATHS:
            return True
        # The results of an `if` start with the paths of its condition, and gain those of each arm.
        paths.update(dict.fromkeys(op.results, max(count, 1)))
        for receiver, var in zip(op.receivers, op.operands, strict=True) if op.name == "leave" else ():
            paths[receiver] += paths[var]
            if var in varying:
                varying.add(receiver)
    return False
