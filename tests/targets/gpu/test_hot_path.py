import json

import numpy as np
import pytest
import tiers
from gpu_builds import with_tools
from gpu_support import emulated
from ml_dtypes import bfloat16

import terrazzo as tz
from terrazzo.targets.gpu.assembly import Listing
from terrazzo.targets.nvidia import toolchain

THREADS, BLOCK = 128, 512


@tz.function
def load_row(x, row, cols):
    return x[row, cols]


@tz.kernel
def sum_rows(x: tz.Tensor, out: tz.Tensor, rows: int) -> None:
    tz.set_workgroup(THREADS)
    for start in range(0, x.shape[1], BLOCK):
        cols, total = tz.span(start, BLOCK), tz.zeros(BLOCK)
        for row in range(rows):
            total += load_row(x, row, cols)
        out[cols] = total + total.reshape(16, 32).T.reshape(BLOCK)


def arguments(rows, blocks=1):
    return np.ones((rows, blocks * BLOCK), np.float32), np.zeros(blocks * BLOCK, np.float32), rows


def reported(kernel, chip, *given):
    with_tools(chip)
    return kernel.report(chip)(*given)


def line_with(path, text):
    (line,) = (each for each in path.lines if text in each.text)
    return line


def source_of(function, offset):
    return f"test_hot_path.py:{function.python.__code__.co_firstlineno + offset}"


def check_lines(report):
    (outer,) = report.hot_path.loops
    (inner,) = outer.loops
    assert (outer.source, inner.source) == (source_of(sum_rows, 3), source_of(sum_rows, 5))
    load, store = line_with(inner, "return x[row, cols]"), line_with(outer, "out[cols] =")
    assert load.source == source_of(load_row, 2) and load.accesses == {"global load": {16: 1}}
    assert store.accesses["global store"] == {16: 1} and {"LDS load", "LDS store"} < store.accesses.keys()
    assert report.conversions == 1 and "conversion: " in store.remarks[0]
    for path in report.hot_path.walk():
        assert sum(line.instructions for line in path.lines) == path.mix.instructions


@pytest.mark.parametrize(
    "chip", ["gfx950", *(pytest.param(x, marks=tiers.slow) for x in ("gfx942", "gfx1250"))]
)
def test_the_hot_path_is_what_the_emulator_executes(chip):
    def executed(rows):
        with emulated(chip) as emulator:
            sum_rows[1](*arguments(rows))
        return emulator.instructions

    whole = reported(sum_rows, chip, *arguments(2))
    (general,) = whole.kernels
    report = general.specialized.report
    check_lines(report)
    inner = report.hot_path.loops[0].loops[0]
    assert executed(3) - executed(2) == inner.mix.instructions * THREADS // general.target.wave_size
    assert ".loc" not in general.specialized.binary.assembly
    text = str(whole)
    assert text.index("specialised") < text.index("global load 1 x 16 B") < text.index("for any arguments")
    stored = json.loads(json.dumps(report.as_dict()))["hot_path"]["loops"][0]["loops"][0]
    assert stored["mix"]["instructions"] == inner.mix.instructions


def test_ragged_paths_are_left_out():
    report = reported(sum_rows, "gfx950", *arguments(2)).kernels[0].report
    check_lines(report)
    inner = report.hot_path.loops[0].loops[0]
    assert 0 < inner.cold_instructions == report.main_loop.instructions - inner.mix.instructions


@pytest.mark.parametrize("dialect", ["PTX", pytest.param("SASS", marks=tiers.slow)])
def test_nvidia(dialect, monkeypatch):
    if dialect == "PTX":
        monkeypatch.setattr(toolchain, "_disassembler", lambda: None)
    elif toolchain._disassembler() is None:
        pytest.skip("no nvdisasm")
    report = reported(sum_rows, "sm_90", *arguments(2)).kernels[0].specialized.report
    assert report.hot_path.mix.dialect == dialect
    check_lines(report)


@tz.kernel
def crowded(x: tz.Tensor, steps: int) -> None:
    tz.set_workgroup(1024)
    tile = x[tz.span(0, 1 << 17)]
    for _ in range(steps):
        tile = tile * tz.max(tile)
    x[tz.span(0, 1 << 17)] = tile


@tiers.slow
@pytest.mark.parametrize("chip", ["gfx942", "sm_90"])
def test_spills_are_at_their_lines_and_a_line_table_moves_no_instruction(chip, monkeypatch):
    def line_numbers(listing, numbered):
        ours, theirs = (
            [each.opcode for each in side.instructions(set(side.blocks)) if "nop" not in each.opcode.lower()]
            for side in (listing, numbered)
        )
        assert ours == theirs
        return original(listing, numbered)

    original = Listing.line_numbers
    monkeypatch.setattr(Listing, "line_numbers", line_numbers)
    report = reported(crowded, chip, np.ones(1 << 17, np.float32), 2).kernels[0].specialized.report
    if report.main_loop.dialect == "PTX":
        pytest.skip("no nvdisasm")
    (loop,) = report.hot_path.loops
    assert report.resources.spilled_registers
    assert {"spill", "reload"} <= line_with(loop, "tz.max(tile)").accesses.keys()


@tz.kernel
def product(a: tz.Tensor, out: tz.Tensor) -> None:
    whole = tz.span(0, 16)
    out[whole, whole] = a[whole, whole] @ a[whole, whole]


def test_a_cpu_has_its_conversions_by_line():
    report = product.report("avx512-bf16")(np.ones((16, 16), bfloat16), np.ones((16, 16), np.float32))
    (line,) = report.remarks
    assert report.conversions and line.source == source_of(product, 3)
    assert line.remarks[0].startswith("conversion: 16x16 bfloat16") and line.remarks[0] in str(report)
