import json
import sys
from pathlib import Path

import pytest
import tiers
from gpu_builds import with_tools
from typer.testing import CliRunner

from terrazzo.cli import app
from terrazzo.targets.nvidia import toolchain

EXAMPLES = Path(__file__).parents[2] / "examples"
SOURCE = """
from __future__ import annotations

import terrazzo as tz
from neighbour import FACTOR

print("loading")
SIZES = {"small": 64}

@tz.kernel
def scale(x: tz.Tensor, count: int, size: tz.Const[int] = 128) -> None:
    staged = tz.shared(size, x.dtype)
    staged[tz.thread_id() % size] = x[count]
    tz.barrier()
    x[tz.thread_id()] = staged[0] * FACTOR

@tz.program
def thrice(x: tz.Tensor) -> None:
    scale[1](x, 0, SIZES["small"])
    scale[2](x, 1, 256)
    scale[3](x, 2, 256)

@tz.kernel
def racy(x: tz.Tensor) -> None:
    x, staged = x.unchecked(), tz.shared(256, x.dtype)
    staged[tz.thread_id()] = x[tz.thread_id()]
    x[tz.thread_id()] = staged[255 - tz.thread_id()]

@tz.kernel
def double(x: tz.Tensor) -> None:
    x[tz.span(0, 1024)] *= 2

@tz.program
def idle() -> None:
    pass

SIZES["small"] = 32

if __name__ == "__main__":
    raise SystemExit("not as a script")
"""


@pytest.fixture
def file(tmp_path):
    with_tools("gfx950")
    (tmp_path / "neighbour.py").write_text("FACTOR = 3")
    (tmp_path / "mine.py").write_text(SOURCE)
    yield tmp_path / "mine.py"
    sys.modules.pop("neighbour", None)


def run(source, *arguments, target="gfx950"):
    command = ["compile", str(source), "--target", target, *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def kernels(*arguments, target="gfx950"):
    with_tools(target)
    result = run(*arguments, "--json", "--brief", target=target)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["kernels"]


def symbols_in(path):
    from terrazzo.verify.amd.isa.code_object import read_code_object

    return [kernel.name for kernel in read_code_object(path).kernels]


def test_linear_is_one_code_object_with_all_its_kernels(tmp_path):
    options = ["--scales", "e8m0", "--preshuffled", "--out-dtype", "f32", "--bias", "bf16"]
    reported = kernels("linear", *options, "-o", tmp_path / "linear.co", target="gfx1250")
    assert symbols_in(tmp_path / "linear.co") == [each["symbol"] for each in reported]
    gemms = [each for each in reported if "multiply_tiles" in each["symbol"]]
    assert 1 < len(gemms) < len(reported)
    for each in gemms:
        loop = each["main_loop"]
        assert loop["per_matrix_instruction"] == sum(loop["classes"].values()) / loop["classes"]["matrix"]


def test_a_program_gives_each_distinct_kernel_once_and_sees_the_whole_file(file):
    output = file.with_suffix(".co")
    reported = kernels(f"{file}:thrice", "x=f32[:]", "-o", output)
    assert [each["shared_bytes"] for each in reported] == [32 * 4, 256 * 4]
    assert symbols_in(output) == ["tz_scale_0", "tz_scale_1"]


def test_the_specialised_variants_are_built_on_request(file):
    output, arguments = file.with_suffix(".co"), (f"{file}:double", "x=f32[:]", "--specialized")
    (reported,) = kernels(*arguments, "-o", output)
    assert (
        symbols_in(output) == ["tz_double_specialized"] and "x aligned to 16 bytes" in reported["assumptions"]
    )
    assert run(*arguments, "--emit", "thread-ir").stdout.startswith("kernel @double")


def test_the_report(file):
    result = run(f"{file}:scale", "x=bf16[:]", "size=512")
    assert result.exit_code == 0 and result.stderr == "loading\n"
    for text in (
        "static figures",
        "tz_scale",
        "256 threads",
        "1,024 bytes",
        "limited by wave slots",
        "Outside loops",
        "LDS store",
        "Hazards: clean",
    ):
        assert text in result.stdout


@tiers.slow
def test_json_has_the_hot_path_of_the_specialised_variant():
    with_tools("gfx950")
    (general,) = json.loads(run(f"{EXAMPLES / '03_matmul.py'}:matmul", "--json").stdout)["kernels"]
    (loop,) = general["specialized"]["hot_path"]["loops"]
    (product,) = (line for line in loop["lines"] if "tz.dot" in line["text"])
    assert general["specialized"]["assumptions"] and not general["assumptions"]
    assert "LDS load" in product["accesses"] and product["remarks"][0].startswith("pipelining: ")


@pytest.mark.parametrize(
    ("stage", "landmark"),
    [
        ("ir", "kernel @scale"),
        ("thread-ir", "offset=0"),
        ("llvm", "define amdgpu_kernel"),
        ("asm", "s_endpgm"),
    ],
)
def test_each_stage_can_be_printed_or_written(file, stage, landmark):
    arguments = f"{file}:scale", "x=f32[:]", "--emit", stage
    assert run(*arguments, "-o", file.with_suffix(".txt")).stdout == ""
    text = file.with_suffix(".txt").read_text()
    assert landmark in text and run(*arguments).stdout == text + "\n"


def test_a_binary_with_a_hazard_is_no_success(file):
    pytest.importorskip("amd_assembly")
    result = run(f"{file}:racy", "x=f32[:]", "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["hazards"] == "findings"
    assert "hazards in tz_racy" in result.stderr and "add tz.barrier()" in result.stderr


def test_a_binary_that_cannot_be_checked_says_so(file, monkeypatch, caplog):
    def missing():
        raise ImportError("no AMDGPU disassembler")

    monkeypatch.setattr("terrazzo.verify.amd.isa.disassembler._take_worker", missing)
    result = run(f"{file}:racy", "x=f32[:]")
    assert result.exit_code == 0 and "Hazards: not checked" in result.stdout
    assert "not checked for hazards: no AMDGPU disassembler" in caplog.text


def test_an_example_gives_its_own_argument_types_and_runs_no_further():
    with_tools("gfx950")
    source = f"{EXAMPLES / '02_softmax.py'}:softmax"
    as_called, changed = (run(source, "--emit", "ir", *given) for given in ([], ["block=512"]))
    assert as_called.exit_code == 0 and as_called.stderr == ""
    assert "1024" in as_called.stdout and "512" in changed.stdout and "1024" not in changed.stdout


def test_the_loop_of_a_cubin_is_labelled_with_its_dialect(monkeypatch):
    source = f"{EXAMPLES / '03_matmul.py'}:matmul"
    has_disassembler = toolchain._disassembler() is not None
    (machine,) = kernels(source, target="sm_90")
    assert machine["main_loop"]["dialect"] == ("SASS" if has_disassembler else "PTX")
    monkeypatch.setattr(toolchain, "_disassembler", lambda: None)
    (virtual,) = kernels(source, target="sm_90")
    assert virtual["main_loop"]["dialect"] == "PTX"
    assert virtual["main_loop"]["multiply_adds"] == machine["main_loop"]["multiply_adds"] == 64**3 // 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("FILE", "write mine.py:NAME; it has scale, thrice, racy, double, idle"),
        ("FILE:SIZES", "no kernel or program named 'SIZES'"),
        ("FILE:idle", "idle launches no kernel"),
        ("FILE:scale", "scale needs x; add, say, 'x=f32[:,:]'"),
        ("FILE:scale x=3", "x is 3; it should be a PyTorch, NumPy or DLPack tensor"),
        ("FILE:scale x=f32[:] size=50000", "shared memory (LDS) takes 200,000 bytes; gfx950 has 163,840"),
        ("FILE:scale x=f32[:] --preshuffled", "linear's options do not apply"),
        ("FILE:scale x=f32[:] -o FILE", "which is the source"),
        ("absent.py:scale", "absent.py is not a file"),
        ("moe", "it should be linear, or FILE.py:NAME"),
        ("linear --target avx2", "--target is 'avx2'; it should be one of gfx942"),
        ("linear x=f32[:]", "linear takes options"),
        ("linear --weights fp7", "--weights is 'fp7'; it should be one of fp8-block128"),
        ("linear --weights bf16 --preshuffled", "--preshuffled needs quantised weights"),
        ("linear --weights bf16 --activations f32 --fnuz", "need a quantised operand"),
        ("linear --weights mxfp4 --activations bf16 --fnuz", "--fnuz needs an operand in an FP8 scheme"),
        ("linear --out-dtype i8", "--out-dtype is 'i8'"),
        ("linear -o FILE/out.co", "a folder that exists"),
    ],
)
def test_bad_input_is_named(file, arguments, message):
    result = run(*(word.replace("FILE", str(file)) for word in arguments.split()))
    assert result.exit_code == 2 and message in result.stderr
    assert file.read_text() == SOURCE


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", "bad.py:2 raised ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def", "line 1"),
    ],
)
def test_a_file_that_fails_is_bad_input(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    path = list(sys.path)
    result = run(f"{tmp_path / 'bad.py'}:kernel")
    assert result.exit_code == 2 and message in result.stderr and sys.path == path


@tiers.slow
def test_the_files_own_call_is_estimated(file):
    file.write_text(SOURCE.replace('SIZES["small"] = 32', "import numpy; double[3](numpy.ones(1024, 'f4'))"))
    (launch,) = json.loads(run(f"{file}:double", "--json").stdout)["estimate"]["launches"]
    assert launch["workgroups"] == 3 and 1 < launch["microseconds"] < 10
    assert "an estimate for MI355X" in run(f"{file}:double").stdout
    assert "estimate" not in run(f"{file}:double", "--brief").stdout.replace(str(file), "")
