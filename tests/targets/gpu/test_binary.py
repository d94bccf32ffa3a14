import io
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
from gpu_builds import AMD_CHIPS, ASSEMBLED_CHIPS, FLOATS, built, hoard, lowered, reverse, with_tools

import terrazzo as tz
from terrazzo.ir.nodes import Function
from terrazzo.lang.errors import CompileError
from terrazzo.targets.gpu import tools
from terrazzo.targets.gpu.binary import Binary, build, kernel_symbols, link
from terrazzo.targets.registry import CHIPS

ELFFile = pytest.importorskip("elftools.elf.elffile").ELFFile
ONE_OF_EACH_VENDOR = ["gfx950", "sm_90"]


def read_code_object(code):
    from terrazzo.verify.amd.isa.code_object import read_code_object

    return read_code_object(code)


def machine_code(code, symbol):
    elf = ELFFile(io.BytesIO(code))
    if elf["e_machine"] == "EM_CUDA":
        return elf.get_section_by_name(f".text.{symbol}").data()
    return read_code_object(code).kernel(symbol).code


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_a_code_object_is_linked_and_describes_its_kernel(chip):
    binary = built(reverse, chip, FLOATS)
    assert ELFFile(io.BytesIO(binary.code))["e_type"] == "ET_DYN"
    kernel = read_code_object(binary.code).kernel(binary.symbol)
    assert kernel.chip == chip and kernel.descriptor.wave_size == CHIPS[chip].wave_size
    assert kernel.descriptor.lds_bytes == binary.shared_bytes == 4096 and binary.dynamic_shared_bytes == 0
    assert [each.offset for each in kernel.arguments] == list(range(0, kernel.descriptor.kernarg_bytes, 8))
    allocated = kernel.descriptor.vgprs + kernel.descriptor.agprs
    assert 0 <= allocated - binary.resources.vector_registers < CHIPS[chip].unit.register_granule


def test_a_cubin_leaves_shared_memory_to_the_launch():
    binary = built(reverse, "sm_90", FLOATS)
    assert machine_code(binary.code, binary.symbol)
    assert binary.dynamic_shared_bytes == 4096 and ".entry tz_reverse" in binary.assembly


@pytest.mark.parametrize("chip", ONE_OF_EACH_VENDOR)
def test_builds_repeat_whatever_the_folder_and_the_environment(chip, tmp_path, monkeypatch):
    first = built(reverse, chip, FLOATS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PTXAS_OPTIONS", "-O0")
    monkeypatch.setenv("LLD_VERSION", "another")
    assert built(reverse, chip, FLOATS) == first == Binary.from_bytes(first.to_bytes())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("chip", ASSEMBLED_CHIPS)
def test_one_file_holds_several_kernels_unchanged(chip):
    binaries = [built(reverse, chip, FLOATS, size, symbol=f"size{size}") for size in (256, 512)]
    binaries.append(built(hoard, chip, FLOATS, 16, 64))
    code = link(binaries, CHIPS[chip])
    for each in binaries:
        assert machine_code(code, each.symbol) == machine_code(each.code, each.symbol)
    if chip in AMD_CHIPS:
        assert [kernel.descriptor.lds_bytes for kernel in read_code_object(code).kernels] == [1024, 2048, 0]
        assert len(list(ELFFile(io.BytesIO(code)).get_section_by_name(".note").iter_notes())) == 1


def test_symbols_are_distinct():
    kernels = [Function(name, "kernel") for name in ("a", "_a", "a_0", "b", "é", "è")]
    assert kernel_symbols(kernels) == ["tz_a_1", "tz_a_2", "tz_a_0", "tz_b", "tz___0", "tz___1"]


@pytest.mark.parametrize("chip", ONE_OF_EACH_VENDOR)
def test_spills_are_counted(chip):
    roomy, cramped = (built(hoard, chip, FLOATS, 160, threads).resources for threads in (256, 1024))
    assert roomy.vector_registers >= 160 and roomy.spilled_registers == roomy.private_bytes == 0
    assert cramped.spilled_registers >= 160 - cramped.vector_registers > 0 and cramped.private_bytes


@pytest.mark.parametrize("shared_words", [0, 40_000])  # with few waves, LLVM would give each more
def test_gfx1250_stays_within_256_registers(shared_words):
    kernel, target = lowered(hoard, "gfx1250", FLOATS, 272, 128, shared_words), with_tools("gfx1250")
    binary = build(kernel, target)
    assert binary.resources.vector_registers == 256 and "s_set_vgpr_msb" not in binary.assembly
    with pytest.raises(CompileError, match=r"takes \d+ vector registers; on gfx1250 a thread can have 128"):
        build(kernel, replace(target, registers=128), source=binary.llvm_ir)


def test_a_workgroup_that_no_unit_holds_is_refused():
    target = with_tools("gfx950")
    small = replace(target, unit=replace(target.unit, shared_bytes=2048))
    with pytest.raises(CompileError, match="too little room in its shared memory"):
        build(lowered(reverse, "gfx950", FLOATS), small)


@pytest.mark.parametrize("chip", ONE_OF_EACH_VENDOR)
def test_an_undefined_symbol_is_refused(chip):
    kernel = lowered(reverse, chip, FLOATS)
    text = (
        CHIPS[chip].backend.render(kernel, CHIPS[chip]).replace("ret void", "call void @absent()\nret void")
    )
    with pytest.raises(CompileError, match=r"symbol.*absent"):
        build(kernel, with_tools(chip), source=f"{text}\ndeclare void @absent()")


@pytest.mark.parametrize(("chip", "role"), [("gfx950", "assembler"), ("sm_90", "ptxas")])
def test_a_tool_that_fails_is_named(chip, role):
    with pytest.raises(CompileError, match=f"{role} failed: .*(error|fatal)"):
        with_tools(chip).backend.assemble({"asm": "no such instruction\n"})


def test_a_tool_that_cannot_start_is_named(tmp_path):
    with pytest.raises(CompileError, match="cannot run the linker"):
        tools.run_tool("the linker", tmp_path, tmp_path / "absent")
    with pytest.raises(CompileError, match="the linker failed: it ended with status 1"):
        tools.run_tool("the linker", tmp_path, shutil.which("false"))


@pytest.mark.parametrize(("chip", "extra"), [("gfx950", "gpu")])
def test_a_missing_extra_is_named(chip, extra, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    kernel = lowered(reverse, chip, FLOATS)
    tools.installed_tool.cache_clear()
    monkeypatch.setattr(metadata, "distribution", absent)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        build(kernel, CHIPS[chip])


@tz.kernel
def softmax(x, out, block: tz.Const[int]):
    columns = tz.span(0, block)
    weights = tz.exp(x[columns] - tz.max(x[columns]))
    out[columns] = weights / tz.sum(weights)


def test_a_tile_that_would_take_minutes_to_spill_is_refused():
    with_tools("gfx942")
    x = np.zeros(8, np.float32)
    (kernel,) = softmax.report("gfx942")(x, x, 131_072).kernels
    with pytest.raises(tz.CompileError, match=r"takes 512 registers .* loop over smaller tiles"):
        _ = kernel.binary


@pytest.mark.parametrize(("seconds", "is_lifted"), [("120", False), ("121", True), ("0", True)])
def test_a_longer_time_limit_lifts_the_limit_on_spills(seconds, is_lifted, monkeypatch):
    kernel, target = lowered(reverse, "gfx942", FLOATS), with_tools("gfx942")
    kernel.report["tile_registers"] = 10**6
    monkeypatch.setenv("TERRAZZO_COMPILE_SECONDS", seconds)
    with nullcontext() if is_lifted else pytest.raises(CompileError, match="raise TERRAZZO_COMPILE_SECONDS"):
        assert machine_code(build(kernel, target).code, "tz_reverse")
