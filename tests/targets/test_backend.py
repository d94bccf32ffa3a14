"""The `Backend` interface: a backend without LLVM, a chip in one file, and no tests of a vendor's name."""

import ast
import ctypes
import json
import marshal
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from gemm_support import random_quantized, worst_row
from gpu_builds import FLOATS, built, reverse, with_tools
from lang.generated import load_source
from targets.gfx1102 import GFX1102
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.cli import app
from terrazzo.lang.hardware.banks import Banks
from terrazzo.runtime.devices import HostDevice, use_device
from terrazzo.targets import registry
from terrazzo.targets.amd.hazards import LLVM_MAJOR
from terrazzo.targets.backend import Backend, Resources
from terrazzo.targets.cpu.paths import PATHS
from terrazzo.targets.gpu.target import GpuTarget, Unit, kernel_symbol
from terrazzo.targets.llvm import codegen


class PythonBackend(Backend):
    """Renders straight-line float32 kernels as Python functions, and assembles those into bytecode."""

    name, suffix, stages, comment = "python", "pyc", ("python",), "#"

    def toolchain(self):
        return f"marshal {marshal.version}"

    def render(self, function, target, symbol=None):
        statements = {
            "const": "{result} = {value}",
            "cast": "{result} = {0}",
            "add": "{result} = {0} + {1}",
            "mul": "{result} = {0} * {1}",
            "program_id": "{result} = workgroup",
            "thread_id": "{result} = thread",
            "offset": "{result} = {0} + 4 * {1}",
            "load": "{result} = c_float.from_address({0}).value",
            "store": "c_float.from_address({0}).value = {1}",
            "return": "return",
        }
        names = {var: f"v{number}" for number, var in enumerate(function.body.params)}
        lines = [f"def {symbol or kernel_symbol(function)}(workgroup, thread, {', '.join(names.values())}):"]
        for op in function.body.ops:
            result = names.setdefault(op.result, f"v{len(names)}") if op.results else None
            operands = [names[var] for var in op.operands]
            lines.append("    " + statements[op.name].format(*operands, result=result, **op.attrs))
        return "\n".join(lines) + "\n"

    def assemble(self, stages):
        return marshal.dumps(compile(stages["python"], "kernel", "exec")), Resources()


class PythonDevice(HostDevice):
    def run(self, launch):
        kernel, names = launch.kernel, {"c_float": ctypes.c_float}
        exec(marshal.loads(kernel.binary.code), names)
        arguments = [
            struct.unpack("d", struct.pack("Q", slot))[0] if var.type.dtype is tz.float64 else slot
            for var, slot in zip(kernel.function.body.params, launch.arguments, strict=True)
        ]
        for workgroup, thread in np.ndindex(launch.grid[0], kernel.threads):
            names[kernel.binary.symbol](workgroup, thread, *arguments)


TOY = GpuTarget(
    name="toy",
    backend=PythonBackend(),
    features=frozenset(),
    wave_size=4,
    registers=64,
    shared_bytes=1024,
    banks=Banks(32, 32),
    unit=Unit(simds=1, waves_per_simd=8, registers_per_lane=512, register_granule=1, shared_bytes=1024),
    units=1,
    atoms=(),
    copy_atoms=(),
    threads=8,
)
AXPY = """
import terrazzo as tz

@tz.kernel
def axpy(x: tz.Tensor, y: tz.Tensor, a: float):
    x, y, at = x.unchecked(), y.unchecked(), tz.program_id(0) * tz.target().threads + tz.thread_id()
    y[at] = a * x[at] + y[at]

@tz.program
def twice(x: tz.Tensor, y: tz.Tensor):
    axpy[2](x, y, 3.0)
    clear[1](x)

@tz.kernel
def clear(x: tz.Tensor):
    x.unchecked()[tz.thread_id()] = 0.0
"""


@pytest.fixture
def new_chips():
    for chip in (TOY, GFX1102):
        registry.register(chip)
    yield
    del registry.CHIPS["toy"], registry.CHIPS["gfx1102"]


def test_the_compile_command_takes_a_backend_without_llvm(new_chips, tmp_path):
    (source := tmp_path / "axpy.py").write_text(AXPY)

    def run(*options):
        return CliRunner().invoke(
            app, ["compile", f"{source}:twice", "x=f32[:]", "y=f32[:]", "-t", "toy", *options]
        )

    before = codegen.compilations
    report = json.loads(run("--json", "-o", str(tmp_path / "out.pyc")).stdout)
    assert (report["toolchain"], report["hazards"]) == (TOY.backend.toolchain(), "not checked")
    assert [kernel["symbol"] for kernel in report["kernels"]] == ["tz_axpy", "tz_clear"]
    assert marshal.loads((tmp_path / "out.pyc").read_bytes()).co_names == ("tz_axpy", "tz_clear")
    assert "Registers    not reported" in run().stdout
    assert run("--emit", "asm").stdout.startswith("def tz_axpy(workgroup, thread, ")
    refused = run("--emit", "llvm")
    assert refused.exit_code == 2 and "toy has no llvm stage" in refused.stderr
    assert codegen.compilations == before


def test_a_device_runs_the_binaries_of_a_backend_without_llvm(tmp_path):
    x, y = np.arange(32, dtype=np.float32).reshape(2, 16)
    expected = 3 * x + y
    with use_device(PythonDevice(TOY)):
        load_source(tmp_path, AXPY)["twice"](x, y)
    assert (y == expected).all() and not x[:8].any() and x[8:].all()


def test_linear_simulates_and_compiles_for_a_chip_defined_in_one_file(new_chips):
    rng = np.random.default_rng(0)
    x, w = random_quantized(rng, (5, 256), "fp8-group128"), random_quantized(rng, (40, 256))
    with tz.simulate("gfx1102"):
        assert worst_row(tz.ops.linear(x, w, out_dtype=np.float32), x, w) < 1e-5

    class Builder(HostDevice):
        def run(self, launch):
            binaries.append(launch.kernel.binary)

    binaries = []
    with use_device(Builder(with_tools("gfx1102"))):
        tz.ops.linear(x, w, out_dtype=np.float32)
    assert all(each.code.startswith(b"\x7fELF") and "--gfx1102" in each.assembly for each in binaries)
    assert any("v_wmma_f32_16x16x16_bf16" in each.assembly for each in binaries)


def test_chips_are_found_by_their_files():
    shipped = ["gfx942", "gfx950", "gfx1201", "gfx1250", "sm_90"]
    assert [name for name in registry.CHIPS if name in shipped] == shipped
    assert all(name == chip.name for name, chip in registry.CHIPS.items())


def test_a_name_is_registered_once(new_chips):
    with pytest.raises(ValueError, match="already a target named toy"):
        registry.register(TOY)


@pytest.mark.parametrize("name", [*PATHS, *registry.CHIPS])
def test_every_target_has_every_member_of_the_protocol(name):
    target = registry.target_named(name)
    assert [
        each
        for each in (*vars(tz.Target), *tz.Target.__annotations__)
        if each[0] != "_" and not hasattr(target, each)
    ] == []
    assert target.is_gpu == (name not in PATHS) == (target.backend.driver is not None)
    assert (target.find_atom("vpdpbusd") is not None) == (name in ("avx512-bf16", "amx"))


def test_a_cpu_program_goes_through_the_same_steps():
    target = PATHS["neon"]
    stages = target.backend.translate(reverse.report("neon")(FLOATS).llvm_ir)
    assert tuple(stages) == target.backend.stages and "terrazzo_program:" in stages["asm"]
    assert target.backend.assemble(stages)[0].startswith(b"\x7fELF")


def test_the_hazard_fixups_are_for_the_installed_llvm(monkeypatch, caplog):
    assert codegen.llvm_major() == LLVM_MAJOR, "review targets/amd/hazards.py and each chip's fix-ups"
    monkeypatch.setattr(codegen, "llvm_major", lambda: LLVM_MAJOR + 1)
    built(reverse, "gfx942", FLOATS)
    assert f"written for LLVM {LLVM_MAJOR}, and llvmlite has LLVM {LLVM_MAJOR + 1}" in caplog.text


VENDORS_OWN = ("targets/amd/", "targets/nvidia/", "verify/amd/", "host/devices.py", "runtime/gpus/driver.py")
VENDOR_NAME = re.compile(r"amd|nvidia|rocm|cuda|hip|gfx\d*|sm_\d*")


def vendor_tests(source):
    """Yield the lines that test a vendor's or a chip's name, or take a wave size for a kind of chip."""

    def names_a_vendor(node):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(names_a_vendor, node.elts))
        return isinstance(node, ast.Constant) and VENDOR_NAME.fullmatch(str(node.value))

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            is_guilty = any(map(names_a_vendor, sides)) or re.search(
                r"target\S*\.wave_size \S+ 1$", ast.unparse(node)
            )
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith":
            is_guilty = any(map(names_a_vendor, node.args))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
            is_guilty = re.search(r"(Amd|Nvidia)(Backend|Emitter)", ast.unparse(node))
        else:
            is_guilty = isinstance(node, ast.MatchValue) and names_a_vendor(node.value)
        if is_guilty:
            yield node.lineno


def test_only_a_vendors_own_code_tests_for_its_name():
    samples = ['a == "amd"', 'a in ("x", "gfx950")', 'a.startswith("sm_")', "tz.target().wave_size > 1"]
    assert all(list(vendor_tests(each)) == [1] for each in samples)
    root = Path(tz.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    suspects = re.compile(rf"""["']({VENDOR_NAME.pattern})["']|\.wave_size|Amd|Nvidia""")
    found = [
        f"{name}:{line}"
        for name, source in sources.items()
        if not name.startswith(VENDORS_OWN) and suspects.search(source)
        for line in vendor_tests(source)
    ]
    assert not found, f"ask the target or its backend for a capability in {' '.join(found)}"
