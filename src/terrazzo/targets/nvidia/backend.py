"""The NVIDIA backend: LLVM IR to PTX, and ptxas from there to a cubin."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from terrazzo.formats.dtypes import float16, int16
from terrazzo.ir.nodes import Function, Op
from terrazzo.ir.types import Type
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.warpgroups import SWIZZLE_ALIGNMENT
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.assembly import Dialect, Listing, matrix_shape
from terrazzo.targets.gpu.target import kernel_symbol
from terrazzo.targets.gpu.tools import run_tool, work_folder
from terrazzo.targets.llvm.codegen import LlvmBackend
from terrazzo.targets.nvidia import wgmma
from terrazzo.targets.nvidia.tcgen05 import Tcgen05Emitter
from terrazzo.targets.nvidia.toolchain import disassemble, find_ptxas, release_text

# The first release of CUDA that reads each version of the PTX ISA.
_FIRST_CUDA = {"ptx84": (12, 4), "ptx86": (12, 8), "ptx87": (12, 8), "ptx88": (12, 9)}
_HEADER_END = ".address_size 64\n"
_SHARED_ARRAY = re.compile(r"^\.extern \.shared .*\n", re.MULTILINE)


def capability_of(chip: str) -> int:
    """Return the compute capability of a chip such as sm_86, as 86."""
    return int(chip.removeprefix("sm_").rstrip("af"))


class NvidiaBackend(LlvmBackend):
    """Builds cubins. Its "asm" stage is PTX."""

    name, driver, suffix = "cuda", "nvidia", "cubin"
    has_dynamic_shared_memory = True  # no more than 48 KiB may be static

    @property
    def _oldest_cuda(self) -> tuple[int, int]:
        return _FIRST_CUDA[self.machine.features[0]]

    def toolchain(self) -> str:
        """Return the tools' versions. ptxas goes by its NVIDIA package's name, wherever it was found."""
        return f"{super().toolchain()}, nvidia-cuda-nvcc {find_ptxas(self._oldest_cuda).release}"

    def render(self, function: Function, target: Target, symbol: str | None = None) -> str:
        return NvidiaEmitter(function, target).module_text(symbol or kernel_symbol(function))

    def assemble(self, stages: Mapping[str, str], *extra: str) -> tuple[bytes, Resources]:
        ptxas, assembly = find_ptxas(self._oldest_cuda).path, stages["asm"]
        # ptxas would supply some of these itself, such as malloc.
        if undefined := re.search(r"^\.extern \.func\s+(?:\(.*?\)\s*)?([\w$]+)", assembly, re.MULTILINE):
            raise CompileError(f"the compiled code needs a symbol that does not exist: {undefined[1]}")
        with work_folder() as folder:
            (folder / "kernel.ptx").write_text(assembly)
            options = ("--verbose", "--gpu-name", self.machine.cpu, *extra)
            log = run_tool("ptxas", folder, ptxas, *options, "kernel.ptx", "-o", "kernel.cubin")
            return (folder / "kernel.cubin").read_bytes(), _resources_of(log)

    def merge(self, assemblies: Sequence[str]) -> str:
        """In PTX, labels are local to a kernel, and all kernels name the same dynamic shared memory."""
        header = assemblies[0].partition(_HEADER_END)[0] + _HEADER_END
        bodies = "".join(assembly.partition(_HEADER_END)[2] for assembly in assemblies)
        return "".join([header, *_SHARED_ARRAY.findall(bodies)[:1], _SHARED_ARRAY.sub("", bodies)])

    def forward_architecture(self) -> str:
        return "" if self.machine.cpu.endswith("a") else self.machine.cpu

    def oldest_drivers(self) -> tuple[str, ...]:
        return f"{find_ptxas(self._oldest_cuda).version[0]}.0", release_text(self._oldest_cuda)

    def driver_compiles(self, version: str, *, runs_binary: bool) -> bool:
        """A cubin needs a driver of its toolkit's major version, and PTX one that knows its ISA."""
        driver, ptxas = tuple(map(int, re.findall(r"\d+", version))), find_ptxas(self._oldest_cuda)
        if runs_binary and ptxas.version[0] <= driver[0]:
            return False
        if driver < self._oldest_cuda:
            raise RuntimeError(
                f"NVIDIA's driver is for {version}, and cannot load what {ptxas} builds; update it to CUDA "
                f"{release_text(self._oldest_cuda)}, or set TERRAZZO_PTXAS to a ptxas of CUDA {driver[0]}"
            )
        return True

    def listing(self, code: bytes, assembly: str) -> Listing:
        """Read SASS if there is a disassembler, and otherwise PTX."""
        sass = disassemble(code)
        return Listing(sass, SASS) if sass else Listing(assembly, PTX)

    def numbered_listing(self, kernel: Function, target: Target, numbers: Mapping[Op, int]) -> Listing:
        stages = self.translate(NvidiaEmitter(kernel, target).numbered_text(numbers))
        return self.listing(self.assemble(stages, "--generate-line-info")[0], stages["asm"])


def _resources_of(log: str) -> Resources:
    """Read a kernel's resources from the output of `ptxas --verbose`."""

    def figure(name: str) -> int:
        found = re.search(rf"(\d+) {name}", log)
        if found is None:
            raise CompileError(f"ptxas did not report the {name}: {log.strip()}")
        return int(found[1])

    serialized = re.search(
        r"instructions are serialized (.*?)(?: (?:in|for) (?:the )?function '|$)", log, re.MULTILINE
    )
    return Resources(
        serialized=serialized[1] if serialized else "",
        vector_registers=figure("registers"),
        spilled_registers=figure("bytes spill stores") // 4,
        private_bytes=figure("bytes stack frame"),
    )


_SCOPES = {"workgroup": "cta", "device": "gpu", "system": "sys"}


def _atomic_instruction(combine: str, type: Type, capability: int) -> str | None:
    """The operation and type of PTX's `atom`, or None for what takes a compare-exchange."""
    dtype = type.dtype
    if dtype.bits == 16:
        name = "f16" if dtype is float16 else "bf16"
        exists = combine == "add" and (dtype is float16 or capability >= 90)
        return f"add.noftz.{name}{'x2' * type.is_vector}" if exists else None
    if combine == "add":
        return f"add.{'f' if dtype.is_float else 'u'}{dtype.bits}"
    if combine in ("min", "max"):
        return None if dtype.is_float else f"{combine}.{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"
    return None if combine == "compare_exchange" else f"{combine.replace('exchange', 'exch')}.b{dtype.bits}"


class NvidiaEmitter(Tcgen05Emitter):
    device_scope, workgroup_scope, private_pointer = "device", "block", "ptr"

    def definition(self, symbol: str, parameters: str) -> str:
        return f"""
@shared = external addrspace(3) global [0 x i8], align {SWIZZLE_ALIGNMENT}
define ptx_kernel void @"{symbol}"({parameters}) #1 {{
{self.text()}
}}
attributes #0 = {{convergent nounwind}}
attributes #1 = {{convergent nounwind {self.attributes()}}}
"""

    def approximation(self, function: str) -> str:
        name = {"exp2": "ex2", "log2": "lg2", "reciprocal": "rcp"}.get(function, function)
        return f"nvvm.{name}.approx.ftz.f"

    def read(self, type: Type, space: Type, pointer: str, align: int) -> str:
        if space.space != "shared" or (type.size, type.dtype.bits, min(align, 2)) != (2, 8, 2):
            return super().read(type, space, pointer, align)
        # Unless a pair of bytes is hidden from LLVM, it loads them into two registers and joins them again.
        pair = super().read(Type(int16), space, pointer, align)
        return self.recast(self.let(f'call i16 asm "", "=h,0"(i16 {pair})'), Type(int16), type)

    def opaque(self, type: Type, value: str) -> str:
        """LLVM would move the value's uses into the load's branch, and the next load would wait for them."""
        bits = type.size * type.dtype.bits
        if type.is_pointer or (bits % 32 and bits != 16):
            return value
        word, register = ("i16", "h") if bits == 16 else ("i32", "r")
        count = -(-bits // 32)
        words = self.let(f"bitcast {self.spell(type)} {value} to <{count} x {word}>")
        for n in range(count):
            own = self.let(f"extractelement <{count} x {word}> {words}, i32 {n}")
            hidden = self.let(
                f'call {word} asm "", "={register},0"({word} {own}) nounwind willreturn memory(none)'
            )
            words = self.let(f"insertelement <{count} x {word}> {words}, {word} {hidden}, i32 {n}")
        return self.let(f"bitcast <{count} x {word}> {words} to {self.spell(type)}")

    def emit_program_id(self, op: Op) -> str:
        return self.index_from(f"nvvm.read.ptx.sreg.ctaid.{'xyz'[op.attrs['axis']]}")

    def shuffle_word(self, word: str, lane: str) -> str:
        return self.let(f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {word}, i32 {lane}, i32 31)")

    def permute_word(self, word: str, shuffle: Op) -> str | None:
        masks = {lane ^ source for lane, source in enumerate(shuffle.attrs["sources"]) if source is not None}
        if len(masks) != 1:
            return None
        return self.let(
            f"call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 {word}, i32 {masks.pop()}, i32 31)"
        )

    def emit_atomic(self, op: Op) -> str:
        """LLVM 22 drops the order and scope of all atomics but the compare-exchange (LLVM PR 179553)."""
        instruction = _atomic_instruction(
            op.attrs["combine"], op.result.type, capability_of(self.target.name)
        )
        if instruction is None:
            return super().emit_atomic(op)
        (pointer, value), type, scope = op.operands, op.result.type, op.attrs["scope"]
        order = "relaxed" if "is_fenced" in op.attrs else op.attrs["order"]
        bits = type.size * type.dtype.bits
        address = self.let(f"ptrtoint {self.typed(pointer)} to i64")
        word, register = (
            self.let(f"bitcast {self.typed(value)} to i{bits}"),
            {16: "h", 32: "r", 64: "l"}[bits],
        )
        text = f"atom.{order}.{_SCOPES[scope]}.{pointer.type.space}.{instruction} $0, [$1], $2;"
        constraints = f"={register},l,{register},~{{memory}}"
        old = self.let(
            f'call i{bits} asm sideeffect "{text}", "{constraints}"(i64 {address}, i{bits} {word})'
        )
        return self.let(f"bitcast i{bits} {old} to {self.spell(type)}")

    def emit_commit_copies(self, op: Op) -> None:
        self.do("call void @llvm.nvvm.cp.async.commit.group()")

    def emit_await_copies(self, op: Op) -> None:
        self.do(f"call void @llvm.nvvm.cp.async.wait.group(i32 {op.attrs['pending']})")

    def emit_start_product(self, op: Op) -> str:
        return wgmma.start_product(self, op)

    def emit_await_products(self, op: Op) -> str | None:
        return wgmma.await_products(self, op)

    def emit_hint(self, op: Op) -> None:
        """ptxas orders the instructions itself."""


def _ptx_shape(opcode: str) -> tuple[int, int, int]:
    m, n, k = matrix_shape(r"m(\d+)n(\d+)k(\d+)", opcode)
    return min(m, 16), n, k  # four warps share the 64 rows of a wgmma


def _sass_shape(opcode: str) -> tuple[int, int, int]:
    if "GMMA" in opcode:
        return 16, *matrix_shape(r"(\d+)x(\d+)x(\d+)", opcode)[1:]
    return matrix_shape(r"\.(16|8)(8)(\d+)", opcode)


def _ptx_width(opcode: str, operands: str) -> int:
    if opcode.startswith("cp."):
        size = re.search(r"\], *(\d+)", operands)
        return int(size[1]) if size else 0
    count, bits = re.search(r"\.[vx](\d)", opcode), re.search(r"\.[bfsu](\d+)$", opcode)
    element = 4 if "matrix" in opcode else int(bits[1]) // 8 if bits else 0
    return element * int(count[1] if count else 1)


def _sass_width(opcode: str, operands: str) -> int:
    if opcode.startswith(("LDSM", "STSM")):
        return 4 * int(opcode[-1] if opcode.endswith((".2", ".4")) else 1)
    bits = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return int(bits[1]) // 8 if bits else 4


PTX = Dialect(
    name="PTX",
    ignored=r"//.*",
    branch=r"(?:@\S+\s+)?bra\S*\s+([^\s;]+)",
    no_return=r"(bra|ret|exit)\b",
    classes=(
        ("matrix", r"mma\.|(wgmma|tcgen05)\.mma"),
        (
            "waits",
            r"bar\.|barrier|mbarrier|membar|fence|wgmma|tcgen05\.(commit|fence|wait)|cp\.async\S*(wait|commit)",
        ),
        ("global", r"cp\.async|(ld|st|atom|red)\S*\.(global|local)"),
        ("shared", r"(ld|st|atom|red)\S*\.shared|ldmatrix|stmatrix|shfl"),
        ("scalar", r"bra|ret|exit"),
    ),
    shape=_ptx_shape,
    accesses=(
        ("global to LDS", r"cp\.async\S*\.shared"),
        ("private load", r"ld\S*\.local"),
        ("private store", r"st\S*\.local"),
        ("global load", r"ld\S*\.global"),
        ("global store", r"st\S*\.global"),
        ("global atomic", r"(atom|red)\S*\.global"),
        ("LDS load", r"ld\S*\.shared"),
        ("LDS store", r"st\S*\.shared"),
        ("LDS atomic", r"(atom|red)\S*\.shared"),
    ),
    width=_ptx_width,
    label="PTX",
)
SASS = Dialect(
    name="SASS",
    ignored=r"//.*|/\*.*?\*/",
    branch=r"(?:@\S+\s+)?BRA\b.*`\((\S+)\)",
    no_return=r"BRA\s+`|EXIT\s*;|RET",
    classes=(
        ("matrix", r"(UTC)?[A-Z]G?MMA"),
        ("nops", r"NOP"),
        ("waits", r"BAR|DEPBAR|LDGDEPBAR|WARPGROUP|WARPSYNC|SYNCS|MEMBAR|FENCE|BSYNC|BSSY|UTCBAR"),
        ("global", r"LDG|STG|LDL|STL|ATOMG|RED\b|REDG|UTMA|UBLK"),
        ("shared", r"LDS|STS|ATOMS|SHFL"),
        ("scalar", r"U|R2UR|S2UR|BRA|EXIT"),
    ),
    shape=_sass_shape,
    accesses=(
        ("private load", r"LDL"),
        ("private store", r"STL"),
        ("global to LDS", r"LDGSTS"),
        ("global load", r"LDG\b"),
        ("global store", r"STG"),
        ("global atomic", r"ATOMG|REDG?\b"),
        ("LDS load", r"LDS"),
        ("LDS store", r"STS"),
        ("LDS atomic", r"ATOMS"),
    ),
    width=_sass_width,
    line_mark=r'\s*//## File ".*?", line (\d+)',
    label="SASS",
)
