"""The Intel backend: LLVM IR to a SPIR-V module, which the driver compiles for the GPU that it has."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from terrazzo.formats.dtypes import bool_, int16, int64, uint8
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import ACQUIRING, RELEASING
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.emitter import as_word_type
from terrazzo.targets.gpu.target import kernel_symbol
from terrazzo.targets.intel.atomics import AtomicEmitter
from terrazzo.targets.llvm.codegen import LlvmBackend, generate

# SPIR-V's scopes, and the bits of its memory semantics.
_SCOPES = {"system": 0, "device": 1, "workgroup": 2}
_ORDERS = {"acquire": 0x2, "release": 0x4, "acq_rel": 0x8}
_MEMORIES = {"shared": 0x100, "all": 0x300}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CALL = re.compile(r"call spir_func (.+?) @(\w+)\((.*)\)")


class IntelBackend(LlvmBackend):
    """Builds SPIR-V. LLVM has no assembler for its text, so the only stage is LLVM IR."""

    name, driver, suffix = "xpu", "intel", "spv"
    stages = ("llvm",)  # type: ignore[assignment]

    def render(self, function: Function, target: Target, symbol: str | None = None) -> str:
        return IntelEmitter(function, target).module_text(symbol or kernel_symbol(function))

    def translate(self, source: str) -> dict[str, str]:
        return {"llvm": source}

    def assemble(self, stages: Mapping[str, str]) -> tuple[bytes, Resources]:
        return generate(stages["llvm"], self.machine), Resources()

    def merge(self, assemblies: Sequence[str]) -> str:
        """Each module's own globals are named after its kernel. The others may each appear only once."""
        lines = "\n".join(assemblies).splitlines()
        common = dict.fromkeys(each for each in lines if each.startswith(("declare ", "attributes ", "!")))
        return "\n".join([*(each for each in lines if each not in common), *common, ""])

    def max_grid(self, threads: int) -> tuple[int, int, int]:
        """A dispatch counts the threads along the first axis in 32 bits."""
        return min((1 << 31) - 1, ((1 << 32) - 1) // threads), 65535, 65535


class IntelEmitter(AtomicEmitter):
    device_scope, workgroup_scope, private_pointer = "device", "workgroup", "ptr"

    def module_text(self, symbol: str) -> str:
        self.symbol, self.shared_array, self.lock = symbol, f'@"{symbol}.shared"', f'@"{symbol}.lock"'
        return super().module_text(symbol)

    def definition(self, symbol: str, parameters: str) -> str:
        threads, wave, size = self.kernel.threads, self.target.wave_size, self.kernel.report["shared_bytes"]
        shared = f"{self.shared_array} = internal addrspace(3) global [{size} x i8] undef"
        parameters = parameters.replace("ptr addrspace(1) %errors", "i64 %record")
        return f"""
{f"{shared}, align {SHARED_ALIGNMENT}" if size else ""}
{f"{self.lock} = internal addrspace(1) global i32 0, align 4" if self.sites else ""}
define spir_kernel void @"{symbol}"({parameters}) #0
    !reqd_work_group_size !{{i32 {threads}, i32 1, i32 1}} !intel_reqd_sub_group_size !{{i32 {wave}}} {{
{self.text()}
}}
attributes #0 = {{convergent nounwind}}
"""

    def enter(self) -> None:
        self.do("%errors = inttoptr i64 %record to ptr addrspace(1)")

    def parameter(self, var: Var, slot: str) -> str:
        """Take addresses as integers: a driver may refuse an empty tensor's, which is in no allocation."""
        if not var.type.is_pointer:
            return super().parameter(var, slot)
        self.values[var] = self.let(f"inttoptr i64 {slot} to {self.spell(var.type)}")
        return f"i64 {slot}"

    def declare(self, result: str, name: str, types: Sequence[str]) -> None:
        declaration = f"declare spir_func {result} @{name}({', '.join(types)}) #0"
        self.module.define(declaration, name, lambda _: declaration)

    def builtin(self, result: str, name: str, *arguments: str) -> str:
        """Call a function of OpenCL or SPIR-V by its mangled name, on arguments such as "i32 0"."""
        self.declare(result, name, [each.rpartition(" ")[0] for each in arguments])
        call = f"call spir_func {result} @{name}({', '.join(arguments)})"
        if result != "void":
            return self.let(call)
        self.do(call)
        return ""

    # Values

    def operation(self, op: Op) -> str | None:
        type = op.operands[0].type if op.operands else Type(int64)
        if op.name in _COMPARISONS and type == Type(bool_):  # SPIR-V's booleans are no numbers
            numbers = [self.bind(Type(uint8), self.let(f"zext {self.typed(v)} to i8")) for v in op.operands]
            return super().operation(Op(op.name, numbers, op.results))
        if op.name in ("min", "max") and type.is_scalar and type.dtype.is_float:
            return self.extreme(op.name, *op.operands)
        return super().operation(op)

    def let(self, instruction: str) -> str:
        if instruction.startswith("trunc ") and instruction.endswith(" to i1"):  # LLVM may mistype its mask
            _, type, value, *_ = instruction.split()
            instruction = f"icmp ne {type} {self.let(f'and {type} {value}, 1')}, 0"
        return super().let(instruction)

    def extreme(self, name: str, a: Var, b: Var) -> str:
        """The minimum or maximum that keeps NaN and orders zeros. LLVM's would become fmin or fmax."""
        text, bits, both = self.spell(a.type), f"i{a.type.dtype.bits}", f"{self.typed(a)}, {self.values[b]}"
        words = ", ".join(self.let(f"bitcast {self.typed(var)} to {bits}") for var in (a, b))
        tie = self.let(f"{'or' if name == 'min' else 'and'} {bits} {words}")
        wins = self.let(f"fcmp {'olt' if name == 'min' else 'ogt'} {both}")
        result = self.let(f"select i1 {wins}, {self.typed(a, b)}")
        for test, value in (("oeq", f"bitcast {bits} {tie} to {text}"), ("uno", f"fadd {both}")):
            holds = self.let(f"fcmp {test} {both}")
            result = self.let(f"select i1 {holds}, {text} {self.let(value)}, {text} {result}")
        return result

    def emit_atom(self, op: Op) -> str:
        """An atom's text takes and gives narrow vectors as 32-bit words, and may call `spir_func`s.

        But DPAS takes a as shorts. Intel's compiler would really join them into words, and part them again.
        """
        atom, arguments = op.attrs["atom"], []
        operands = list(map(self.as_words, op.operands))
        if isinstance(atom, MatrixAtom):
            a, shorts = op.operands[0], vector_type(int16, 2 * operands[0].type.size)
            operands[0] = self.bind(shorts, self.recast(self.values[a], a.type, shorts))
        for var in operands:
            lanes = [self.values[each] for each in self.scalars(var)]
            value = self.to_llvm_vector(var.type.dtype, lanes)
            arguments.append(f"{self.spell(var.type)} {value}")
        words = as_word_type(op.result.type)
        result, types = self.spell(words), ", ".join(each.rpartition(" ")[0] for each in arguments)
        for found in _CALL.finditer(atom.llvm):
            self.declare(found[1], found[2], [each.rpartition(" ")[0] for each in found[3].split(", ")])
        name = self.module.define(
            atom,
            f"{self.symbol}.atom",
            lambda name: f"define internal {result} {name}({types}) alwaysinline #0 {{\n{atom.llvm}\n}}",
        )
        lanes = self.from_llvm_vector(words, self.let(f"call {result} {name}({', '.join(arguments)})"))
        return self.recast(self.from_lanes(words, lanes), words, op.result.type)

    # The grid

    def emit_program_id(self, op: Op) -> str:
        return self.builtin("i64", "_Z12get_group_idj", f"i32 {op.attrs['axis']}")

    def emit_thread_id(self, op: Op) -> str:
        return self.builtin("i64", "_Z12get_local_idj", "i32 0")

    def emit_wave_id(self, op: Op) -> str:
        return self.let(f"zext i32 {self.builtin('i32', '_Z16get_sub_group_idv')} to i64")

    def shuffle_word(self, word: str, lane: str) -> str:
        shuffled = self.builtin("i32", "_Z17sub_group_shuffleij", f"i32 {word}", f"i32 {lane}")
        self.lines[-1] += " willreturn memory(read)"  # so that LLVM drops those of unused lanes
        return shuffled

    def any_in_workgroup(self, condition: str) -> str:
        return self.builtin("i1", "_Z16__spirv_GroupAnyib", f"i32 {_SCOPES['workgroup']}", f"i1 {condition}")

    # Memory

    def emit_barrier(self, op: Op) -> None:
        """A split barrier's wait is a full barrier, and its arrive is nothing."""
        if op.attrs["phase"] != "arrive":
            words = *[_SCOPES["workgroup"]] * 2, _ORDERS["acq_rel"] | _MEMORIES[op.attrs["memory"]]
            self.builtin("void", "_Z22__spirv_ControlBarrieriii", *(f"i32 {each}" for each in words))

    def fence(self, order: str, scope: str) -> None:
        words = _SCOPES[scope], _ORDERS[order] | _MEMORIES["all"]
        self.builtin("void", "_Z21__spirv_MemoryBarrierii", *(f"i32 {each}" for each in words))

    def emit_fence(self, op: Op) -> None:
        self.fence(op.attrs["order"], op.attrs["scope"])

    def emit_atomic(self, op: Op) -> str:
        """LLVM names no memory in an atomic's order, which then orders nothing. So fences do it."""
        order, scope = "relaxed" if "is_fenced" in op.attrs else op.attrs["order"], op.attrs["scope"]
        if order in RELEASING:
            self.fence("release", scope)
        old = super().emit_atomic(Op("atomic", op.operands, op.results, op.attrs | {"order": "relaxed"}))
        if order in ACQUIRING:
            self.fence("acquire", scope)
        return old

    def record_failure(self, failure: Op) -> None:
        """The record is in the host's memory, where an atomic faults. So a lock on the GPU guards it.

        A thread that finds the lock taken leaves the report to its holder.
        """
        locked, first, unlock, done = map(self.fresh, ("locked", "first", "unlock", "done"))
        exchange = f'atomicrmw xchg ptr addrspace(1) {self.lock}, i32 {{}} syncscope("device") monotonic'
        is_ours = self.let(f"icmp eq i32 {self.let(exchange.format(1))}, 0")
        self.do(f"br i1 {is_ours}, label %{locked}, label %{done}")
        self.start(locked)
        self.fence("acquire", "system")
        site = self.let("load volatile i64, ptr addrspace(1) %errors, align 8")
        self.do(f"br i1 {self.let(f'icmp eq i64 {site}, 0')}, label %{first}, label %{unlock}")
        self.start(first)
        self.record_values(failure)
        self.do(f"store volatile i64 {self.sites[failure]}, ptr addrspace(1) %errors, align 8")
        self.fence("release", "system")
        self.do(f"br label %{unlock}")
        self.start(unlock)
        self.let(exchange.format(0))
        self.do(f"br label %{done}")
        self.start(done)

    def emit_hint(self, op: Op) -> None:
        """The driver orders the instructions itself, and no copy is asynchronous."""

    emit_commit_copies = emit_await_copies = emit_hint
