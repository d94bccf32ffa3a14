"""The AMD backend: the LLVM emitter, the chip's fix-ups, and the assembler and linker inside ziglang."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import bool_, float16, int32, int64
from terrazzo.ir.nodes import Fact, Function, Op, Var
from terrazzo.ir.types import INDEX, Type
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT
from terrazzo.targets.amd.arithmetic import ArithmeticEmitter
from terrazzo.targets.amd.hazards import AMD, LLVM_MAJOR
from terrazzo.targets.amd.lanes import select_permutation
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.assembly import Listing
from terrazzo.targets.gpu.target import kernel_symbol
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.codegen import LlvmBackend
from terrazzo.targets.llvm.emitter import HALVES, element_text, memory_text, shaped_text

TRIPLE = "amdgcn-amd-amdhsa"
# A feature fix-up for gfx11, on which LLVM 22 can drop an insertion into the half of a register.
NO_HALF_REGISTERS = "-real-true16"
_ZIG = ("ziglang", "ziglang/zig", "gpu")
_KERNELS_START, _KERNELS_END = "\t.amdgpu_metadata\n---\namdhsa.kernels:\n", "amdhsa.target:"
_MAX_SPILLED_REGISTERS_BY_PLACES = 500_000


@dataclass(frozen=True)
class AmdBackend(LlvmBackend):
    """Builds HSA code objects. The three kinds of fix-up correct LLVM 22's output for one chip."""

    feature_fixups: tuple[str, ...] = ()  # LLVM features to turn off
    assembly_fixups: tuple[Callable[[str], str], ...] = ()
    code_fixups: tuple[Callable[[bytes, str], bytes], ...] = ()  # given the code object and its assembly
    buffer_flags: int = 0  # the last word of the chip's descriptor of raw bytes

    name, driver, suffix = "rocm", "amd", "co"

    def toolchain(self) -> str:
        return f"{super().toolchain()}, ziglang {installed_tool(*_ZIG)[1]}"

    def render(self, function: Function, target: Target, symbol: str | None = None) -> str:
        return AmdEmitter(function, target, self.buffer_flags).module_text(symbol or kernel_symbol(function))

    def translate(self, source: str) -> dict[str, str]:
        if (major := codegen.llvm_major()) != LLVM_MAJOR:
            warn_once(
                "The hazard fix-ups for AMD GPUs were written for LLVM %d, and llvmlite has LLVM %d; "
                "run terrazzo check on the binaries, or install llvmlite 0.50.",
                LLVM_MAJOR,
                major,
            )
        assembly = self._generate(source)
        for fix in self.assembly_fixups:
            assembly = fix(assembly)
        return {"llvm": source, "asm": assembly}

    def _generate(self, source: str) -> str:
        machine = replace(self.machine, features=self.machine.features + self.feature_fixups)
        return codegen.generate(source, machine, "assembly").decode()

    def assemble(self, stages: Mapping[str, str]) -> tuple[bytes, Resources]:
        (zig, _), assembly = installed_tool(*_ZIG), stages["asm"]
        machine = ("-triple", TRIPLE, "-target-cpu", self.machine.cpu, "-mrelocation-model", "pic")
        syntax = ("-target-feature", NO_HALF_REGISTERS) * (NO_HALF_REGISTERS in self.feature_fixups)
        with work_folder() as folder:
            (folder / "kernel.s").write_text(assembly)
            assembler = ("clang", "-cc1as", *machine, "-filetype", "obj")  # the driver would look for ROCm
            run_tool("the assembler", folder, zig, *assembler, *syntax, "kernel.s", "-o", "kernel.o")
            linker = ("ld.lld", "-shared", "--no-undefined", "--threads=1")
            run_tool("the linker", folder, zig, *linker, "kernel.o", "-o", "kernel.co")
            code = (folder / "kernel.co").read_bytes()
        for fix in self.code_fixups:
            code = fix(code, assembly)
        return code, resources_of(assembly)

    def merge(self, assemblies: Sequence[str]) -> str:
        """Merged assembly has a single list of kernels, since not every loader reads a second one."""
        codes, entries, ending = [], [], ""
        for number, assembly in enumerate(assemblies):
            code, _, metadata = assembly.partition(_KERNELS_START)
            entry, _, ending = metadata.partition(_KERNELS_END)
            codes.append(re.sub(r"(?<![\w.])\.L", f".L{number}_", code))
            entries.append(entry)
        return "".join([*codes, _KERNELS_START, *entries, _KERNELS_END, ending])

    def max_grid(self, threads: int) -> tuple[int, int, int]:
        """A dispatch packet counts the threads along the first axis in 32 bits."""
        x, y, z = super().max_grid(threads)
        return min(x, ((1 << 32) - 1) // threads), y, z

    def check_compile_time(self, kernel: Function, target: Target, source: str) -> None:
        """LLVM's register allocator takes minutes to spill a large tile across many branches and accesses."""
        registers, places = (
            kernel.report["tile_registers"],
            source.count("br i1 ") + source.count(".ptr.buffer."),
        )
        is_slow = registers >= target.registers and registers * places > _MAX_SPILLED_REGISTERS_BY_PLACES
        if is_slow and not codegen.is_time_limit_raised():
            raise CompileError(
                f"a tile of {kernel.name} takes {registers} registers in each thread, which has "
                f"{target.registers} on {target.name}, and spilling it across {places:,} branches and "
                "accesses would take LLVM up to minutes; loop over smaller tiles, use more threads with "
                "tz.set_workgroup, or raise TERRAZZO_COMPILE_SECONDS"
            )

    def listing(self, code: bytes, assembly: str) -> Listing:
        return Listing(assembly, AMD)

    def numbered_listing(self, kernel: Function, target: Target, numbers: Mapping[Op, int]) -> Listing:
        """The fix-ups only add instructions, so this does without them."""
        source = AmdEmitter(kernel, target, self.buffer_flags).numbered_text(numbers)
        return Listing(self._generate(source), AMD)


def resources_of(assembly: str) -> Resources:
    """Read the first kernel's resources from the metadata, which is what the loader goes by."""
    metadata = assembly[assembly.rindex(".amdgpu_metadata") :]

    def field(name: str) -> int:
        found = re.search(rf"\.{name}: +(\d+)", metadata)
        return int(found[1]) if found else 0

    return Resources(
        vector_registers=field("vgpr_count"),
        accumulator_registers=field("agpr_count"),
        scalar_registers=field("sgpr_count"),
        spilled_registers=field("vgpr_spill_count"),
        spilled_scalar_registers=field("sgpr_spill_count"),
        private_bytes=field("private_segment_fixed_size"),
    )


# The masks of llvm.amdgcn.sched.barrier and sched.group.barrier.
_KINDS = {
    "vector": 0x2,
    "scalar": 0x4,
    "matrix": 0x8,
    "global_read": 0x20,
    "global_write": 0x40,
    "shared_read": 0x100,
    "shared_write": 0x200,
}
_TAKE_DPP = ("add", "min", "max", "minnum", "maxnum", "and", "or", "xor")
_DEVICE_SCOPE = 2 << 3  # in the cache policy of a buffer instruction on gfx12
_BARRIER_IDS = {"workgroup": -1, "cluster": -3}
_MAX_COUNT = 62  # a wait for 63, the most that a counter holds, is no wait at all
# CDNA's s_waitcnt: vmcnt is in bits 0-3 and 14-15, expcnt in 4-6, and lgkmcnt in 8-11.
_WAIT_FOR_LDS, _IGNORE_ALL_BUT_VMCNT = 0xC07F, 0x0F70
_GFX11_WAIT_FOR_LDS = 0xFC07  # lgkmcnt is in bits 4-9
# Scope !0 is that of direct copies to LDS, and !1 that of loads from it.
_SCOPES = """
!0 = !{!2}
!1 = !{!3}
!2 = distinct !{!2, !4, !"copies"}
!3 = distinct !{!3, !4, !"loads"}
!4 = distinct !{!4, !"shared"}"""


def _buffer_types(vector: Type, count: int) -> tuple[str, str, str]:
    """Spell one of a vector's `count` pieces for a buffer intrinsic, all of them, and its bits in memory."""
    bits = 8 * vector.dtype.itemsize * vector.size // count
    piece = f"<{bits // 32} x i32>" if count == 1 and bits > 32 else f"i{bits}"
    return (
        piece,
        f"<{count} x {piece}>" if count > 1 else piece,
        shaped_text(vector, memory_text(vector.dtype)),
    )


class AmdEmitter(ArithmeticEmitter):
    device_scope, workgroup_scope, private_pointer = "agent", "workgroup", "ptr addrspace(5)"

    def __init__(self, kernel: Function, target: Target, buffer_flags: int) -> None:
        super().__init__(kernel, target)
        self.buffer_flags = buffer_flags

    @property
    def is_gfx12(self) -> bool:
        """Whether the chip has a wait counter for each kind of access, and split barriers."""
        return "gfx12" in self.target.features

    @property
    def is_cdna(self) -> bool:
        return "cdna" in self.target.features

    def definition(self, symbol: str, parameters: str) -> str:
        kernel, target = self.kernel, self.target
        attributes = {
            "amdgpu-flat-work-group-size": f"{kernel.threads},{kernel.threads}",
            "uniform-work-group-size": "true",
        }
        if target.max_cluster > 1:
            sizes = kernel.cluster if kernel.cluster != (1, 1, 1) else (0, 0, 0)
            attributes["amdgpu-cluster-dims"] = ",".join(map(str, sizes))
        listed = " ".join(f'"{name}"="{value}"' for name, value in attributes.items())
        size = kernel.report["shared_bytes"]
        return f"""
@shared = internal addrspace(3) global [{size} x i8] poison, align {SHARED_ALIGNMENT}
define amdgpu_kernel void @"{symbol}"({parameters}) #1 !reqd_work_group_size !5 {{
{self.text()}
}}
attributes #0 = {{convergent nounwind}}
attributes #1 = {{convergent nounwind {listed}}}
!llvm.module.flags = !{{!6}}{_SCOPES}
!5 = !{{i32 {kernel.threads}, i32 1, i32 1}}
!6 = !{{i32 1, !"amdhsa_code_object_version", i32 500}}
"""

    def call(self, intrinsic: str, *arguments: str) -> None:
        self.do(f"call void @llvm.amdgcn.{intrinsic}({', '.join(arguments)})")

    def emit_thread_id(self, op: Op) -> str:
        return self.index_from("amdgcn.workitem.id.x", self.kernel.threads)

    def emit_program_id(self, op: Op) -> str:
        index = self.index_from(f"amdgcn.workgroup.id.{'xyz'[op.attrs['axis']]}")
        # On gfx12, y shares a register with z, and LLVM masks it only in kernels that read z.
        return self.let(f"and i64 {index}, 65535") if self.is_gfx12 and op.attrs["axis"] == 1 else index

    def module_text(self, symbol: str) -> str:
        """Read the wave's index at the kernel's entry, since LLVM moves no lane read out of a loop."""
        size, thread = self.target.wave_size, self.let("call i32 @llvm.amdgcn.workitem.id.x()")
        wave = self.let(f"udiv i32 {self.let(f'call i32 @llvm.amdgcn.readfirstlane(i32 {thread})')}, {size}")
        self.do(f"%wave = zext i32 {self.let(f'and i32 {wave}, {self.kernel.threads // size - 1}')} to i64")
        return super().module_text(symbol)

    def parameter(self, var: Var, slot: str) -> str:
        """Load only the low half of a small integer. LLVM would hold whole blocks of slots in registers."""
        fact = self.kernel.facts.get(var, Fact())
        if var.type != INDEX or fact.low < int32.min or fact.high > int32.max or not self.has_pipeline:
            return super().parameter(var, slot)
        word = self.let(f"load i32, ptr addrspace(4) {slot}, align 8, !invariant.load !{{}}")
        self.values[var] = self.let(f"{'sext' if fact.low < 0 else 'zext nneg'} i32 {word} to i64")
        return f"ptr addrspace(4) byref(i64) align 8 {slot}"

    @cached_property
    def has_pipeline(self) -> bool:
        """Whether the kernel's loops want many scalar registers, which is worth a few more loads."""
        return any("pipelined" in op.attrs for op in self.kernel.body.walk())

    def emit_wave_id(self, op: Op) -> str:
        return "%wave"

    def shuffle_word(self, word: str, lane: str) -> str:
        if lane.isdigit():
            return self.let(f"call i32 @llvm.amdgcn.readlane(i32 {word}, i32 {lane})")
        return self.let(
            f"call i32 @llvm.amdgcn.ds.bpermute(i32 {self.let(f'shl i32 {lane}, 2')}, i32 {word})"
        )

    @cached_property
    def unfoldable(self) -> set[Var]:
        """The values with a use into which LLVM must not fold DPP.

        From gfx11 on, LLVM 22 folds it into integer multiply-adds, which have no such form.
        """
        ops = () if self.is_cdna else self.kernel.body.walk()
        uses = ((op.name, var) for op in ops if op.name not in _TAKE_DPP for var in op.operands)
        return {var for name, var in uses if not (name == "mul" and var.type.dtype.is_float)}

    def permute_word(self, word: str, shuffle: Op) -> str | None:
        sources, alike = shuffle.attrs["sources"], shuffle.attrs["alike"]
        instructions = select_permutation(sources, alike, self.is_cdna, self.target.swaps_rows)
        for instruction in instructions:
            word = self.let(instruction.replace("%0", word))
        if instructions and "dpp" in instructions[0] and shuffle.result in self.unfoldable:
            word = self.let(f'call i32 asm "", "=v,0"(i32 {word}) nounwind memory(none)')
        return word if instructions else None

    def emit_load(self, op: Op) -> str:
        """Move an index that all threads load to a scalar register, where a buffer's descriptor needs it."""
        value, type = super().emit_load(op), op.result.type
        if (
            "by_all" in op.attrs
            and type.is_scalar
            and type.dtype.is_integer
            and op.operands[0].type.space == "global"
        ):
            return self.let(f"call {self.spell(type)} @llvm.amdgcn.readfirstlane({self.spell(type)} {value})")
        return value

    def buffer_operands(self, op: Op, itemsize: int, policy: int = 0) -> list[str]:
        """Return the intrinsic's last operands for a whole vector, or else for each of its elements."""
        pointer, offset, bound = op.operands[:3]
        records = self.let(f"zext {self.typed(bound)} to i64")
        fields = f"{self.typed(pointer)}, i16 0, i64 {records}, i32 {self.buffer_flags}"
        buffer = self.let(f"call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc({fields})")
        offsets = self.elements(offset) if offset.type.is_vector else [self.values[offset]]
        # LLVM makes the constant an immediate, on gfx1250 only if it is told that the sum does not wrap.
        sums = [
            self.let(f"add nuw i32 {each}, {op.attrs['constant'] + lane * itemsize}")
            for lane, each in enumerate(offsets)
        ]
        return [f"ptr addrspace(8) {buffer}, i32 {each}, i32 0, i32 {policy}" for each in sums]

    def elements(self, vector: Var) -> list[str]:
        return [self.let(f"extractelement {self.typed(vector)}, i32 {n}") for n in range(vector.type.size)]

    def emit_load_buffer(self, op: Op) -> str:
        type = op.result.type
        places = self.buffer_operands(op, type.dtype.itemsize)
        piece, all_pieces, stored = _buffer_types(type, len(places))
        result = "poison"
        for number, place in enumerate(places):
            loaded = self.let(f"call {piece} @llvm.amdgcn.raw.ptr.buffer.load({place})")
            is_all = len(places) == 1
            result = (
                loaded
                if is_all
                else self.let(f"insertelement {all_pieces} {result}, {piece} {loaded}, i32 {number}")
            )
        result = self.let(f"bitcast {all_pieces} {result} to {stored}")
        return self.let(f"icmp ne {stored} {result}, zeroinitializer") if type.dtype is bool_ else result

    def emit_store_buffer(self, op: Op) -> None:
        vector = op.operands[3]
        places = self.buffer_operands(op, vector.type.dtype.itemsize)
        piece, all_pieces, stored = _buffer_types(vector.type, len(places))
        value = self.values[vector]
        if vector.type.dtype is bool_:
            value = self.let(f"zext {self.typed(vector)} to {stored}")
        value = self.let(f"bitcast {stored} {value} to {all_pieces}")
        for number, place in enumerate(places):
            part = (
                value if len(places) == 1 else self.let(f"extractelement {all_pieces} {value}, i32 {number}")
            )
            self.call("raw.ptr.buffer.store", f"{piece} {part}", place)

    def emit_atomic_buffer(self, op: Op) -> str:
        type, is_device = op.result.type, self.is_gfx12 and op.attrs["scope"] == "device"
        (place,) = self.buffer_operands(op, 0, _DEVICE_SCOPE if is_device else 0)
        word = "<2 x half>" if type.dtype is float16 else element_text(type.dtype)
        value = self.let(f"bitcast {self.typed(op.operands[3])} to {word}")
        intrinsic = f"@llvm.amdgcn.raw.ptr.buffer.atomic.{'fadd' if type.dtype.is_float else 'add'}"
        old = self.let(f"call {word} {intrinsic}({word} {value}, {place})")
        return self.let(f"bitcast {word} {old} to {self.spell(type)}")

    def load_metadata(self, pointer: Type) -> str:
        """LLVM would wait for every direct copy before each load from LDS, unless told that they differ."""
        return ", !alias.scope !1, !noalias !0" if pointer.space == "shared" else ""

    def atomic_metadata(self, op: Op) -> str:
        """Float atomics are lost on fine-grained host memory, so LLVM loops unless told that this is none."""
        is_local = op.result.type.dtype.is_float and op.attrs["scope"] != "system"
        return ", !amdgpu.no.fine.grained.memory !{}" if is_local else ""

    def emit_atomic(self, op: Op) -> str:
        """Update 16-bit floats that no instruction takes, or an extreme in LDS, by compare-exchanges.

        LLVM's own loop starts with a plain load, which cannot be told from a race or an overrun.
        """
        (pointer, *_, value), type, combine = op.operands, op.result.type, op.attrs["combine"]
        is_half = type.is_scalar and type.dtype.bits == 16
        is_extreme = type.dtype.is_float and combine in ("min", "max")
        is_pair = type.is_vector and type.dtype.bits == 16 and not self.target.adds_float16_pairs
        if not (is_half or is_pair or (is_extreme and pointer.type.space == "shared")):
            return super().emit_atomic(op)
        word = Type(int64 if type.dtype.bits == 64 else int32)
        bits, number = self.spell(word), HALVES.get(type.dtype) or self.spell(type)
        lanes, lane = f"<{1 + is_half} x {number}>", "0"
        if is_pair:
            lanes = number = f"<2 x {number}>"
        if is_half:
            address = self.let(f"ptrtoint {self.typed(pointer)} to i32")
            lane = self.let(f"and i32 {self.let(f'lshr i32 {address}, 1')}, 1")
            step = self.let(f"sub i32 0, {lane}")
            pointer = self.bind(
                pointer.type, self.let(f"getelementptr i16, {self.typed(pointer)}, i32 {step}")
            )
        given = self.let(f"bitcast {self.typed(value)} to {number}")
        before, again, after = self.label, self.fresh("exchange"), self.fresh("after")
        self.do(f"br label %{again}")
        self.start(again)
        seen = self.fresh("%v")
        guess = self.let(f"phi {bits} [0, %{before}], [{seen}, %{again}]")
        numbers = self.let(f"bitcast {bits} {guess} to {lanes}")
        old = numbers if is_pair else self.let(f"extractelement {lanes} {numbers}, i32 {lane}")
        if combine == "add":
            given = self.let(f"fadd {number} {old}, {given}")
        elif is_extreme:
            given = self.let(f"call {number} @llvm.{combine}imum({number} {old}, {number} {given})")
        numbers = (
            given if is_pair else self.let(f"insertelement {lanes} {numbers}, {number} {given}, i32 {lane}")
        )
        words = [self.bind(word, each) for each in (guess, self.let(f"bitcast {lanes} {numbers} to {bits}"))]
        exchange = Op("atomic", [pointer, *words], [Var(word)], op.attrs | {"combine": "compare_exchange"})
        self.do(f"{seen} = freeze {bits} {super().emit_atomic(exchange)}")
        self.do(f"br i1 {self.let(f'icmp eq {bits} {seen}, {guess}')}, label %{after}, label %{again}")
        self.start(after)
        return self.let(f"bitcast {number} {old} to {self.spell(type)}")

    def emit_copy(self, op: Op) -> str | None:
        result = super().emit_copy(op)
        # The scope goes on the call, since inlining would give a scope inside the atom a new identity.
        if op.attrs["atom"].kind == "wave":
            self.lines[-1] += ", !alias.scope !0"
        return result

    def keep_order(self) -> None:
        """Emit a compiler fence: it costs no instruction, and LLVM moves no access across it."""
        self.do('fence syncscope("wavefront") acq_rel')

    def emit_commit_copies(self, op: Op) -> None:
        pass

    def emit_await_copies(self, op: Op) -> None:
        self.keep_order()
        for counter, allowed in op.attrs["counts"].items():
            count = min(allowed, _MAX_COUNT)
            if counter == "vmcnt":
                self.call("s.waitcnt", f"i32 {_IGNORE_ALL_BUT_VMCNT | count & 15 | count >> 4 << 14}")
            else:
                self.call(f"s.wait.{counter}", f"i16 {count}")
        self.keep_order()

    def emit_barrier(self, op: Op) -> None:
        phase, scope, memory = (op.attrs[name] for name in ("phase", "scope", "memory"))
        if not self.is_gfx12:  # the whole barrier stands in for its second half
            if phase != "arrive":
                self.release(scope, memory)
                self.call("s.barrier")
                self.acquire(scope, memory)
            return
        if phase != "wait":
            self.release(scope, memory)
            self.call("s.barrier.signal", f"i32 {_BARRIER_IDS['workgroup']}")
            if scope == "cluster":
                self.call("s.barrier.wait", f"i16 {_BARRIER_IDS['workgroup']}")
                self.signal_cluster()
        if phase != "arrive":
            self.call("s.barrier.wait", f"i16 {_BARRIER_IDS[scope]}")
            self.acquire(scope, memory)

    def signal_cluster(self) -> None:
        """Signal the cluster barrier from the workgroup's first wave."""
        is_first = self.let("icmp eq i64 %wave, 0")
        first, after = self.fresh("first"), self.fresh("after")
        self.do(f"br i1 {is_first}, label %{first}, label %{after}")
        self.start(first)
        self.call("s.barrier.signal", f"i32 {_BARRIER_IDS['cluster']}")
        self.do(f"br label %{after}")
        self.start(after)

    def hold_loads(self) -> None:
        """LLVM 22 sinks a load past fences and barriers, towards its use, but not past this seeming store."""
        self.do('call void asm sideeffect "", "~{memory}"() nounwind memory(inaccessiblemem: readwrite)')

    def emit_fence(self, op: Op) -> None:
        self.hold_loads()
        super().emit_fence(op)

    def release(self, scope: str, memory: str) -> None:
        self.hold_loads()
        if memory == "all":
            self.do(f'fence syncscope("{scope}") release')
            return
        self.keep_order()  # a workgroup's fence would wait for direct copies too
        if self.is_gfx12:
            self.call("s.wait.dscnt", "i16 0")
        else:
            self.call("s.waitcnt", f"i32 {_WAIT_FOR_LDS if self.is_cdna else _GFX11_WAIT_FOR_LDS}")

    def acquire(self, scope: str, memory: str) -> None:
        if memory == "all":
            self.do(f'fence syncscope("{scope}") acquire')
        else:
            self.keep_order()

    def reports(self, failure: Op, is_first: str) -> str:
        """Where all threads fail alike, a whole wave reports. Its check is then a plain scalar branch."""
        if "by_all" not in failure.attrs:
            return is_first
        lanes = f"i{self.target.wave_size}"
        return self.let(f"icmp ne {lanes} {self.let(f'call {lanes} @llvm.amdgcn.ballot(i1 {is_first})')}, 0")

    def end_failure(self, failure: Op) -> None:
        """A path that never returns is placed out of line, and is joined to no other."""
        if "by_all" not in failure.attrs:
            return super().end_failure(failure)
        self.call("endpgm")
        return self.do("unreachable")

    def emit_hint(self, op: Op) -> None:
        hint, mask = op.attrs["hint"], sum({_KINDS[kind] for kind in op.attrs["kinds"]})
        if hint == "fence":
            self.call("sched.barrier", f"i32 {mask}")
        elif hint == "group":
            self.call("sched.group.barrier", f"i32 {mask}", f"i32 {op.attrs['count']}", "i32 0")
        else:
            self.call("s.setprio", f"i16 {op.attrs['count']}")
