"""The LLVM emitter for CPUs: a program with its kernels, or one whose kernels run on a device."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial

from terrazzo.formats.dtypes import DType, float32
from terrazzo.host import abi
from terrazzo.host.abi import ERRORS
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.passes.plan_memory import ALIGNMENT
from terrazzo.targets.cpu.paths import CpuTarget
from terrazzo.targets.llvm.codegen import Machine
from terrazzo.targets.llvm.emitter import Emitter, Module, memory_text, type_text

_STATUSES = {error.__name__: number for number, error in enumerate(ERRORS, 1)}

_CONTEXT_TYPE = f"%context = type {{ptr, ptr, ptr, ptr, ptr, ptr, ptr, i64, [{abi.MESSAGE_BYTES} x i8]}}"
_CONTEXT_FIELDS = [field[0] for field in abi.Context._fields_]

# Kernels run with IEEE defaults whatever the thread has set, such as flush-to-zero: otherwise subnormals
# would be lost, and results would depend on which thread took which workgroup.
_FLOAT_MODES = {
    "x86_64": """
define internal i64 @swap_float_mode(i64 %mode) alwaysinline #0 {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %old = load i32, ptr %slot
  %new = trunc i64 %mode to i32
  store i32 %new, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  %wide = zext i32 %old to i64
  ret i64 %wide
}""",
    "aarch64": """
define internal i64 @swap_float_mode(i64 %mode) alwaysinline #0 {
entry:
  %old = call i64 @llvm.aarch64.get.fpcr()
  %same = icmp eq i64 %old, %mode
  br i1 %same, label %done, label %set
set:
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  br label %done
done:
  ret i64 %old
}""",
}
_DEFAULT_FLOAT_MODE = {"x86_64": 0x1F80, "aarch64": 0}

_SUPPORT = f"""
declare i32 @snprintf(ptr, i64, ptr, ...)
declare noalias ptr @aligned_alloc(i64, i64)
declare void @free(ptr)

; The first failure gets the message buffer. Returns how many bytes of it this one may write.
define internal i64 @claim_error(ptr %context, i64 %status) cold noinline #0 {{
  %field = getelementptr %context, ptr %context, i32 0, i32 {_CONTEXT_FIELDS.index("status")}
  %pair = cmpxchg ptr %field, i64 0, i64 %status acq_rel acquire
  %first = extractvalue {{i64, i1}} %pair, 1
  %bytes = select i1 %first, i64 {abi.MESSAGE_BYTES}, i64 0
  ret i64 %bytes
}}"""

# Edges and strides go lane by lane, out of line: LLVM's masked loads are hundreds of instructions each.
_LANE_LOOP = """
define internal void {name}(ptr %lanes, ptr %memory, {params}, i64 %low, i64 %high) noinline #0 {{
entry:
  br label %next
next:
  %lane = phi i64 [%low, %entry], [%following, %test], [%following, %copy]
  %more = icmp slt i64 %lane, %high
  br i1 %more, label %test, label %done
test:
  %following = add i64 %lane, 1
  {locate}
  br i1 %wanted, label %copy, label %next
copy:
  %in_memory = getelementptr {element}, ptr %memory, i64 %offset
  %in_lanes = getelementptr {element}, ptr %lanes, i64 %lane
  %value = load {element}, ptr {source}, align 1
  store {element} %value, ptr {destination}, align 1
  br label %next
done:
  ret void
}}"""
_STRIDED = ("i64 %stride", "%offset = mul i64 %lane, %stride\n  %wanted = or i1 true, true")
_SCATTERED = (
    "ptr %offsets, ptr %mask",
    """%offset_at = getelementptr i64, ptr %offsets, i64 %lane
  %offset = load i64, ptr %offset_at
  %mask_at = getelementptr i8, ptr %mask, i64 %lane
  %flag = load i8, ptr %mask_at
  %wanted = icmp ne i8 %flag, 0""",
)


def emit_module(
    program: Function, target: CpuTarget, emitter: Callable[[Module, CpuTarget], CpuEmitter] | None = None
) -> str:
    """Write a program and its kernels as an LLVM module, which exports only `abi.ENTRY_SYMBOL`."""
    module = Module()
    body = _define_body(program, (emitter or CpuEmitter)(module, target))
    entry = CpuEmitter(module, target)
    arguments = entry.load_slots(program.body.params, "%arguments", 0)
    entry.do(f"store i64 0, ptr {entry.field('status')}")
    status = entry.with_default_float_mode(f"call i32 {body}({', '.join(['ptr %context', *arguments])})")
    if any(op.name == "workspace" for op in program.body.walk()):
        entry.do(f"call void {entry.service('release')}(ptr %context)")
    entry.do(f"ret i32 {status}")
    exported = f"define i32 @{abi.ENTRY_SYMBOL}(ptr %context, ptr %arguments) #0 {{\n{entry.text()}\n}}"
    return "\n".join([_prelude(target.machine), _SUPPORT, *module.definitions, exported])


def emit_offloaded(program: Function, host: CpuTarget) -> str:
    """Write a program that hands its launches to a device, numbered as in `program.with_kernels()`."""
    return emit_module(program, host, partial(_OffloadEmitter, program.with_kernels()))


def _prelude(machine: Machine) -> str:
    """Return the declarations that every CPU module starts with."""
    widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
    # With 64-byte registers a tile's copy is so short a loop that a call of memcpy takes longer.
    copies = ' "no-builtin-memcpy"' if "avx512f" in machine.features else ""
    attributes = f"attributes #0 = {{nounwind {widths}{copies}}}"
    return "\n".join([_CONTEXT_TYPE, attributes, _FLOAT_MODES[machine.architecture]])


def _define_body(function: Function, emitter: CpuEmitter) -> str:
    """Define the LLVM function for a program's or a kernel's own code, which returns a status."""

    def text(name: str) -> str:
        params = function.body.params
        emitter.values.update((var, f"%argument{number}") for number, var in enumerate(params))
        leading = ["ptr %context"]
        if function.kind == "kernel":
            leading += [f"ptr noalias align {ALIGNMENT} %scratch"]
            leading += [f"i64 %{kind}{axis}" for kind in ("program_id", "num_programs") for axis in range(3)]
        signature = ", ".join([*leading, *map(emitter.typed, params)])
        emitter.block(function.body)
        inlining = "alwaysinline" if function.kind == "kernel" else "noinline"
        return f"define internal i32 {name}({signature}) {inlining} #0 {{\n{emitter.text()}\n}}"

    return emitter.module.define(function, function.name, text)


def _define_workgroup_loop(module: Module, kernel: Function, target: CpuTarget) -> str:
    """Define the loop over workgroups `begin` to `end`. `data` holds the grid, then the arguments."""

    def text(name: str) -> str:
        body, emitter = _define_body(kernel, CpuEmitter(module, target)), CpuEmitter(module, target)
        sizes = [emitter.let(f"load i64, ptr {emitter.slot('%data', axis)}") for axis in range(3)]
        arguments = emitter.load_slots(kernel.body.params, "%data", 3)
        emitter.do("br label %next")
        emitter.start("next")
        emitter.do("%number = phi i64 [%begin, %entry], [%following, %next]")
        ids, rest = [], "%number"
        for size in sizes[:2]:
            ids.append(emitter.let(f"urem i64 {rest}, {size}"))
            rest = emitter.let(f"udiv i64 {rest}, {size}")
        grid = [f"i64 {each}" for each in (*ids, rest, *sizes)]
        status = emitter.let(
            f"call i32 {body}({', '.join(['ptr %context, ptr %scratch', *grid, *arguments])})"
        )
        emitter.do("%following = add i64 %number, 1")
        fine, more = emitter.let(f"icmp eq i32 {status}, 0"), emitter.let("icmp slt i64 %following, %end")
        emitter.do(f"br i1 {emitter.let(f'and i1 {fine}, {more}')}, label %next, label %done")
        emitter.mark_back_edge(kernel.body)
        emitter.start("done")
        emitter.do(f"ret i32 {status}")
        signature = "ptr %context, ptr %scratch, ptr %data, i64 %begin, i64 %end"
        return f"define internal i32 {name}({signature}) noinline #0 {{\n{emitter.text()}\n}}"

    return module.define((kernel, "workgroups"), f"{kernel.name}.workgroups", text)


def _define_task(module: Module, kernel: Function, target: CpuTarget) -> str:
    """Define the task that the context's parallel-for calls for a range of workgroups."""

    def text(name: str) -> str:
        loop, emitter = _define_workgroup_loop(module, kernel, target), CpuEmitter(module, target)
        scratch, size = "null", kernel.report["scratch_bytes"]
        if size:
            scratch = emitter.let(f"call ptr @aligned_alloc(i64 {ALIGNMENT}, i64 {size})")
            emitter.fail_if_null(scratch, f"i64 {size}")
        emitter.with_default_float_mode(
            f"call i32 {loop}(ptr %context, ptr {scratch}, ptr %data, i64 %begin, i64 %end)"
        )
        emitter.do(f"call void @free(ptr {scratch})")
        emitter.do("ret i32 0")
        signature = "ptr %context, ptr %data, i64 %begin, i64 %end"
        return f"define internal i32 {name}({signature}) #0 {{\n{emitter.text()}\n}}"

    return module.define((kernel, "task"), f"{kernel.name}.task", text)


class CpuEmitter(Emitter):
    def __init__(self, module: Module, target: CpuTarget) -> None:
        super().__init__(module)
        self.target = target
        self.lane_slots: dict[tuple[str, int], str] = {}

    def field(self, name: str) -> str:
        return self.let(f"getelementptr %context, ptr %context, i32 0, i32 {_CONTEXT_FIELDS.index(name)}")

    def service(self, name: str) -> str:
        return self.let(f"load ptr, ptr {self.field(name)}")

    def ask(self, result: str, service: str, *arguments: str) -> str:
        return self.let(f"call {result} {self.service(service)}({', '.join(['ptr %context', *arguments])})")

    def slot(self, slots: str, number: int) -> str:
        return self.let(f"getelementptr i64, ptr {slots}, i64 {number}")

    def load_slots(self, params: list[Var], slots: str, first: int) -> list[str]:
        return [
            f"{type_text(var.type)} {self.load(var.type, self.slot(slots, number))}"
            for number, var in enumerate(params, first)
        ]

    def with_default_float_mode(self, call: str) -> str:
        """Emit a call in the IEEE default float mode. The callee must be noinline to stay within it."""
        default = _DEFAULT_FLOAT_MODE[self.target.machine.architecture]
        saved = self.let(f"call i64 @swap_float_mode(i64 {default})")
        result = self.let(call)
        self.let(f"call i64 @swap_float_mode(i64 {saved})")
        return result

    def fail(self, error: str, template: str, values: list[str]) -> None:
        capacity = self.let(f"call i64 @claim_error(ptr %context, i64 {_STATUSES[error]})")
        arguments = ", ".join(
            [f"ptr {self.field('message')}, i64 {capacity}, ptr {self.module.string(template)}", *values]
        )
        self.let(f"call i32 (ptr, i64, ptr, ...) @snprintf({arguments})")
        self.do(f"ret i32 {_STATUSES[error]}")

    def start_unlikely(self, condition: str) -> str:
        """Start the block for when the condition holds, and return the label for when it does not."""
        unlikely, usual = self.fresh("unlikely"), self.fresh("usual")
        self.do(f"br i1 {condition}, label %{unlikely}, label %{usual}")
        self.start(unlikely)
        return usual

    def fail_if_null(self, pointer: str, size: str) -> None:
        usual = self.start_unlikely(self.let(f"icmp eq ptr {pointer}, null"))
        self.fail("MemoryError", "cannot allocate %lld bytes", [size])
        self.start(usual)

    def emit_fail(self, op: Op) -> None:
        template, values, operands = "", [], iter(op.operands)
        for part in op.attrs["parts"]:
            if part is not None:
                template += part.replace("%", "%%")
                continue
            var = next(operands)
            dtype, wide = var.type.dtype, "double" if var.type.dtype.is_float else "i64"
            template += {"float": "%g", "int": "%lld"}.get(dtype.kind, "%llu")
            widening = "fpext" if dtype is float32 else "sext" if dtype.kind == "int" else "zext"
            value = (
                self.values[var] if dtype.bits == 64 else self.let(f"{widening} {self.typed(var)} to {wide}")
            )
            values.append(f"{wide} {value}")
        self.fail(op.attrs["error"], template, values)

    def emit_return(self, op: Op) -> None:
        self.do("ret i32 0")

    def emit_print(self, op: Op) -> None:
        pointers = self.alloca(f"[{len(op.operands)} x ptr]")
        for number, var in enumerate(op.operands):
            pointer = self.values[var] if var.type.is_pointer else self.spill(var, number)
            self.do(f"store ptr {pointer}, ptr {self.slot(pointers, number)}")
        template = self.module.string(json.dumps(op.attrs["parts"]))
        self.do(f"call void {self.service('print')}(ptr %context, ptr {template}, ptr {pointers})")
        if "probe" in op.attrs:  # the debugger's user may have quit
            self.return_if_failed()

    def launch_data(self, op: Op, zeroed: bool = False) -> str:
        data = self.alloca(f"[{len(op.operands)} x i64]")
        for number, var in enumerate(op.operands):
            if zeroed:
                self.do(f"store i64 0, ptr {self.slot(data, number)}")
            self.store(var, self.slot(data, number))
        return data

    def emit_launch(self, op: Op) -> None:
        data = self.launch_data(op)
        across, down, deep = (self.values[var] for var in op.operands[:3])
        count = self.let(f"mul i64 {self.let(f'mul i64 {across}, {down}')}, {deep}")
        task = _define_task(self.module, op.attrs["kernel"], self.target)
        self.do(
            f"call void {self.service('parallel_for')}(ptr %context, ptr {task}, ptr {data}, i64 {count})"
        )
        self.return_if_failed()

    def return_if_failed(self) -> None:
        status = self.let(f"load i64, ptr {self.field('status')}")
        usual = self.start_unlikely(self.let(f"icmp ne i64 {status}, 0"))
        self.do(f"ret i32 {self.let(f'trunc i64 {status} to i32')}")
        self.start(usual)

    def emit_workspace(self, op: Op) -> str:
        name = self.module.string(f"the workspace of {op.location.brief}" if op.location else "workspace")
        pointer = self.ask("ptr", "allocate", self.typed(*op.operands), f"ptr {name}")
        self.fail_if_null(pointer, self.typed(*op.operands))
        return pointer

    def emit_alloc(self, op: Op) -> str:
        if "offset" in op.attrs:
            return self.let(f"getelementptr i8, ptr %scratch, i64 {op.attrs['offset']}")
        # A register that straddles two cache lines takes two accesses.
        type = f"[{op.attrs['size']} x {memory_text(op.result.type.dtype)}]"
        return self.alloca(type, self.target.vector_bytes)

    def emit_num_workers(self, op: Op) -> str:
        return self.ask("i64", "workers")

    def emit_program_id(self, op: Op) -> str:
        return f"%{op.name}{op.attrs['axis']}"

    emit_num_programs = emit_program_id

    # A workgroup is one thread.

    def emit_thread_id(self, op: Op) -> str:
        return "0"

    def emit_shuffle(self, op: Op) -> str:
        return self.values[op.operands[0]]

    def emit_barrier(self, op: Op) -> None:
        pass

    emit_hint = emit_barrier

    def spill(self, var: Var, role: int) -> str:
        """Copy a value to the stack. The copy lasts until the next spill with the same role."""
        key = (f"[{var.type.size} x {memory_text(var.type.dtype)}]", role)
        if key not in self.lane_slots:
            self.lane_slots[key] = self.alloca(key[0])
        self.store(var, self.lane_slots[key])
        return self.lane_slots[key]

    def emit_load_part(self, op: Op) -> str | None:
        pointer, *where, vector = op.operands
        lanes, is_strided, is_load = self.spill(vector, 0), len(where) == 3, bool(op.results)
        if is_strided:
            arguments = self.typed(*where)
        else:
            arguments = (
                f"ptr {self.spill(where[0], 1)}, ptr {self.spill(where[1], 2)}, i64 0, i64 {vector.type.size}"
            )
        loop = self.lane_loop(vector.type.dtype, is_strided, is_load)
        self.do(f"call void {loop}(ptr {lanes}, {self.typed(pointer)}, {arguments})")
        return self.load(vector.type, lanes) if is_load else None

    emit_store_part = emit_gather = emit_scatter = emit_load_part

    def lane_loop(self, dtype: DType, is_strided: bool, is_load: bool) -> str:
        params, locate = _STRIDED if is_strided else _SCATTERED
        source, destination = ("%in_memory", "%in_lanes") if is_load else ("%in_lanes", "%in_memory")
        fields = {"params": params, "locate": locate, "source": source, "destination": destination}
        element = f"i{8 * dtype.itemsize}"
        return self.module.define(
            (element, is_strided, is_load),
            "lanes",
            lambda name: _LANE_LOOP.format(name=name, element=element, **fields),
        )


class _OffloadEmitter(CpuEmitter):
    """Emits launches as calls of the context's `launch` service."""

    def __init__(self, kernels: list[Function], module: Module, target: CpuTarget) -> None:
        super().__init__(module, target)
        self.kernels = kernels

    def ask(self, result: str, service: str, *arguments: str) -> str:
        """A device's service has failed unless it clears the status, so no failure can pass for success."""
        self.do(f"store i64 {abi.DEVICE_FAILED}, ptr {self.field('status')}")
        answer = super().ask(result, service, *arguments)
        self.return_if_failed()
        return answer

    def emit_launch(self, op: Op) -> None:
        number = self.kernels.index(op.attrs["kernel"])
        self.ask("i64", "launch", f"i64 {number}", f"ptr {self.launch_data(op, zeroed=True)}")
